"""Matrix products by oneDNN. torch's default for float32 is MKL, which reaches half its rate on some processors."""

import torch
from torch import Tensor

FEW_ROWS = 128


def _product(first: Tensor, second: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], "")
    return product


def linear(layer: torch.nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`. A packed copy of `weight` would be faster, but stale after the next update."""
    if x.dtype != torch.float32 or not x.numel() or not torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    # oneDNN rearranges its second operand on each call. For a few rows, transposing the result costs less than that.
    y = _product(weight, rows).T.contiguous() if len(rows) <= FEW_ROWS else _product(rows, weight)
    y = y.view(*x.shape[:-1], -1)
    return y if bias is None else y + bias
