"""A ratio means something only if both sides do the same work, and Tandem's side is the real trainer's."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

from benchmarks import bare, compile_step, torch_step, training_step, workloads
from benchmarks.shapes import PUBLISHED
from bridge.architecture import read_architecture
from trainer_jax.algorithms import AlgorithmSettings
from trainer_jax.mesh import MeshShape
from trainer_jax.settings import TrainerSettings
from trainer_jax.sharding import arrange

SMALL = PUBLISHED["Qwen3-0.6B"] | {
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
GROUPS = workloads.uneven_responses(2, 0.02)


def test_the_bare_step_has_the_real_defaults():
    assert TrainerSettings().model_dump().items() >= bare.TRAINER.items()
    assert AlgorithmSettings(name="grpo").filled().model_dump().items() >= bare.GRPO.items()
    for config in PUBLISHED.values():
        real, ours = read_architecture(config), bare.architecture(config)
        fields = ours._asdict() | {"experts": ours.experts and ours.experts._asdict()}
        assert fields.items() >= real.model_dump(exclude={"rope"}).items()
        assert real.rope.model_dump().items() >= ours.rope._asdict().items()


def test_the_bare_step_runs_without_tandems_other_dependencies():
    absent = ["pydantic", "jaxtyping", "grpc", "safetensors", "transformers", "torch", "orbax", "xxhash", "zstandard"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
from benchmarks import training_step
print(training_step.tandem({SMALL}, {GROUPS}, 1, tokens_per_microbatch=1024)[1])
"""
    assert "plain attention, rows of 1024" in subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.fixture(scope="module")
def learner():
    mesh = arrange(MeshShape(1, 1, 1, 1), jax.devices())
    return bare.assemble(bare.architecture(SMALL), mesh, "cpu", None, 2**33)[0]


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_each_peer_takes_the_step_that_tandem_takes(learner, layout, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)  # It would need a C++ compiler.
    model, step = torch_step.make_step(SMALL, GROUPS, layout, 128)
    weights, theirs = model.state_dict(), {}
    for name, weight in model.named_parameters():
        weight.data.copy_(weight.bfloat16())
        weight.register_post_accumulate_grad_hook(lambda weight, name=name: theirs.update({name: weight.grad.clone()}))

    def stacked(tensors):
        return {row.name: np.stack([tensors[name] for name in row.tensors]).reshape(row.shape) for row in learner.table}

    learner.params = stacked(weights)
    gradient, sums = learner.gradient(bare.items(GROUPS, SMALL["vocab_size"]))
    assert step() == pytest.approx(sums["loss"], abs=1e-6)
    for name, expected in stacked(theirs).items():
        np.testing.assert_allclose(gradient[name], expected, atol=1e-4 * abs(expected).max())


def test_operations_are_those_that_torch_counts_but_for_the_hidden_half_of_attention():
    from torch.utils.flop_counter import FlopCounterMode

    model, _ = torch_step.make_step(SMALL, GROUPS, "padded", 128)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 200, dtype=int)).logits.sum().backward()
    hidden_half = 2 * 12 * 64 * 200**2 / 2
    counted = training_step.operations(SMALL, [([0], [[0] * 200])])
    assert counted == pytest.approx(counter.get_total_flops() - hidden_half, rel=0.01)


@pytest.mark.parametrize(
    ("case", "platform", "mesh", "calls"),
    [
        ("8b-v5e-16", "tpu", (1, 2, 2, 2), ["tpu_custom_call"]),
        ("30b-a3b-v5p-32", "tpu", (1, 1, 2, 2, 2), ["tpu_custom_call", "ragged_dot"]),
        ("8b-h100-8", "cuda", (1, 2, 2, 2), ["triton"]),
    ],
)
def test_the_whole_step_lowers_for_each_accelerator(case, platform, mesh, calls):
    traced, *_ = compile_step.trace(case, arrange(MeshShape(*mesh), jax.devices()))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert all(call in program for call in calls)
