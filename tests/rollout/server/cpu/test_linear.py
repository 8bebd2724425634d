import pytest
import torch

from rollout.server.cpu.linear import linear


@pytest.mark.parametrize("shape", [(1,), (33,), (0,), (2, 5), (), (2, 100)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_product_is_the_formulas_with_the_weights_as_they_are_now(shape, has_bias):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*shape, 48)[..., ::2], torch.randn(40, 24), torch.randn(40) if has_bias else None
    for _ in range(2):
        expected = x.double() @ weight.double().T + (bias if has_bias else 0)
        torch.testing.assert_close(linear(None, x, weight, bias), expected.float())
        weight.mul_(-2)
