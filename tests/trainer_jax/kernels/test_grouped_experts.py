from functools import partial

import jax
import numpy as np
import pytest
import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from trainer_jax.kernels import experts
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange


def mixing(grouped, count, tokens=96, embed=16, size=24, kind=experts.GatedExperts):
    random = np.random.default_rng(0)
    x, gates = random.normal(size=(1, tokens, embed)), random.random((1, tokens, 2))
    if kind is experts.GatedExperts:
        weights = kind._make(random.normal(size=(count, *shape)) / 4 for shape in [(size, embed)] * 2 + [(embed, size)])
    else:  # About one product in six lies beyond the limit.
        scales = {(embed, 2 * size): 1.2, (2 * size,): 1, (size, embed): 0.004, (embed,): 0.2}
        weights = kind._make(random.normal(size=(count, *shape)) * scale for shape, scale in scales.items())
    mix = partial(experts.run_experts, mesh=arrange(MeshShape(1, 1, 1, 1), jax.devices()), grouped_mlp=grouped)

    def total(x, gates, weights, chosen):
        return (mix(x, chosen, gates, weights) ** 2).sum()

    return jax.jit(jax.value_and_grad(total, (0, 1, 2))), (x, gates, weights)


@pytest.mark.parametrize("grouped", [experts.ragged, experts.tiled])
def test_a_grouped_product_is_the_plain_sum_over_experts(grouped):
    (ours, inputs), random = mixing(grouped, 5), np.random.default_rng(1)
    for odds in ([1] * 6, [0, 0, 0, 0, 0, 1], [9, 30, 0, 1, 0, 5], [1, 0, 0, 0, 0, 0]):
        chosen = random.choice(np.arange(-1, 5), (1, 96, 2), p=np.divide(odds, sum(odds)))
        x, gates, gate, up, down = leaves = [torch.tensor(each, requires_grad=True) for each in jax.tree.leaves(inputs)]
        each = torch.nn.functional.silu(x[0] @ gate.mT) * (x[0] @ up.mT) @ down.mT
        picked = each[chosen[0], torch.arange(96)[:, None]] * (gates[0] * torch.tensor(chosen[0] >= 0))[..., None]
        total = picked.sum(1).square().sum()
        expected = [total.detach(), *torch.autograd.grad(total, leaves)]
        for found, wanted in zip(jax.tree.leaves(ours(*inputs, chosen)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("grouped", [experts.ragged, experts.tiled])
def test_clamped_experts_match_transformers(grouped):
    ours, inputs = mixing(grouped, 5, kind=experts.ClampedExperts)
    chosen = np.random.default_rng(1).choice([0, 1, 3, 4], (1, 96, 2))
    x, gates, *weights = leaves = [torch.tensor(each, requires_grad=True) for each in jax.tree.leaves(inputs)]
    config = GptOssConfig(hidden_size=16, intermediate_size=24, num_local_experts=5, experts_implementation="eager")
    named = dict(zip(["gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"], weights, strict=True))
    mixed = torch.func.functional_call(GptOssExperts(config), named, (x[0], torch.tensor(chosen[0]), gates[0]))
    total = mixed.square().sum()
    expected = [total.detach(), *torch.autograd.grad(total, leaves)]
    for found, wanted in zip(jax.tree.leaves(ours(*inputs, chosen)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-4)


def test_the_work_follows_the_chosen_experts_and_not_all():
    def flops(count):
        ours, inputs = mixing(experts.tiled, count, 1024, 128, 128)
        return ours.lower(*inputs, np.zeros((1, 1024, 2), int)).cost_analysis()["flops"]

    assert flops(64) < 1.2 * flops(4)
