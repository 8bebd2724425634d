"""A ratio means something only if both sides do the same work."""

import jax
import numpy as np
import pytest
import torch

from benchmarks import compile_step, timing, torch_step, workloads
from benchmarks.random_model import random_model
from benchmarks.shapes import TINY
from benchmarks.tandem_step import make_trainer
from bridge.hf.model_folder import ModelFolder
from tests.support.gradients import policy_gradient
from tests.support.tiers import repeat
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange

GROUPS = workloads.uneven_responses(2, 0.02)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def totals(scratch):
    return policy_gradient(make_trainer(random_model(TINY, scratch)), workloads.samples(GROUPS, TINY["vocab_size"]))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_each_peer_takes_the_step_that_tandem_takes(scratch, totals, layout):
    folder = ModelFolder(random_model(TINY, scratch))
    model, step = torch_step.make_step(TINY, GROUPS, layout, 128)
    theirs = {}
    for name, weight in model.named_parameters():
        weight.data.copy_(torch.from_numpy(folder.read(name).astype("float32")))
        weight.register_post_accumulate_grad_hook(lambda weight, name=name: theirs.update({name: weight.grad.clone()}))
    assert step() == pytest.approx(totals.sums["loss"], abs=1e-6)
    for row in folder.checked_parameters():
        expected = np.stack([theirs[name] for name in row.tensors]).reshape(row.shape)
        np.testing.assert_allclose(totals.gradient[row.name], expected, atol=1e-4 * abs(expected).max())


def test_flex_attention_gets_bfloat16_queries_and_keys_under_autocast(monkeypatch):
    seen = []

    def kernel(query, key, value, **_):
        seen.append((query.dtype, key.dtype, value.dtype))
        return query

    monkeypatch.setattr("transformers.integrations.flex_attention.compile_friendly_flex_attention", kernel)
    model, _ = torch_step.make_step(TINY, GROUPS, "packed", 128)
    model.set_attn_implementation("flex_attention")
    with torch.autocast("cpu", torch.bfloat16):  # A ready mask, since transformers would compile to make one.
        model(torch.zeros(1, 8, dtype=int), attention_mask={"full_attention": None}, use_cache=False)
    assert seen == [(torch.bfloat16,) * 3] * TINY["num_hidden_layers"]


def test_operations_are_those_that_torch_counts_but_for_the_hidden_half_of_attention():
    from torch.utils.flop_counter import FlopCounterMode

    model, _ = torch_step.make_step(TINY, GROUPS, "padded", 128)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 200, dtype=int)).logits.sum().backward()
    hidden_half = 2 * 12 * 64 * 200**2 / 2
    counted = timing.operations(TINY, [([0], [[0] * 200])])
    assert counted == pytest.approx(counter.get_total_flops() - hidden_half, rel=0.01)


@pytest.mark.parametrize(
    ("case", "platform", "mesh", "calls"),
    [
        repeat("8b-v5e-16", "tpu", (1, 2, 2, 2), ["tpu_custom_call"]),
        ("30b-a3b-v5p-32", "tpu", (1, 1, 2, 2, 2), ["tpu_custom_call", "call @gmm", "call @tgmm"]),
        ("8b-h100-8", "cuda", (1, 2, 2, 2), ["triton"]),
    ],
)
def test_the_whole_step_lowers_for_each_accelerator(case, platform, mesh, calls):
    traced, *_ = compile_step.trace(case, arrange(MeshShape(*mesh), jax.devices()))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert all(call in program for call in calls)
