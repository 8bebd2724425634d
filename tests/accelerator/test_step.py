"""The trainer on a GPU or TPU: `python -m benchmarks.accelerator tests`, or `pytest --noconftest tests/accelerator`.

The other tests' conftest hides any accelerator. These then interpret the GPU's kernel on short rows.
"""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.random_model import random_model
from benchmarks.shapes import PUBLISHED
from benchmarks.tandem_step import make_trainer
from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.saver import Saver
from bridge.hf.model_folder import read_companions
from bridge.models.architecture import read_architecture
from tests.support.gradients import policy_gradient
from trainer_jax.kernels.gpu.cudnn import cudnn
from trainer_jax.kernels.gpu.flash import Tiling, flash
from trainer_jax.kernels.selection import AttentionTrial, choose_attention, kernels_for
from trainer_jax.parallel.mesh import MeshShape

PLATFORM = jax.default_backend()
DEVICES = 1 if PLATFORM == "cpu" else jax.device_count()
KERNELS = kernels_for(PLATFORM) or [flash(Tiling(32, 16, interpret=True))]
FLOAT32_KERNELS = kernels_for(PLATFORM, "float32") or [flash(Tiling(32, 32, interpret=True))]
BLOCK = KERNELS[0].block
SIZES = {"num_hidden_layers": 2, "vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "dense": PUBLISHED["Qwen3-0.6B"] | SIZES,
    "experts": PUBLISHED["Qwen3-30B-A3B"] | SIZES | {"num_experts": 8, "num_experts_per_tok": 2},
}
MODELS["experts"] |= {"moe_intermediate_size": 128}

pytestmark = [pytest.mark.accelerator, pytest.mark.slow]


def make_samples(model="dense"):
    """Two groups that fill one micro-batch, so that each trainer compiles one program."""
    scale = BLOCK / 4096
    groups = workloads.uneven_responses(1, scale) + workloads.long_prompts(1, scale)
    samples = workloads.samples(groups, SIZES["vocab_size"])
    if model == "experts":  # The routing is replayed, or else rounding would send some tokens to other experts.
        for sample in samples:
            first = np.array(sample.tokens)[:, None] + np.arange(SIZES["num_hidden_layers"])
            sample.rollout_routed_experts = (np.stack([first, first + 3], -1) % 8).astype(np.int16)
    return samples


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: random_model(config, root) for name, config in MODELS.items()}


@pytest.fixture(scope="module")
def build(models):
    def trainer(model="dense", **changes):
        # This algorithm has no clip, at whose edge rounding would switch a token's gradient on or off.
        usual = {"algorithm": "dppo", "compute": "bfloat16", "kernels": KERNELS, "learning_rate": 1e-3}
        usual |= {"mesh": {"fsdp": DEVICES}, "tokens_per_microbatch": 8 * BLOCK, "fused_attention": False}
        return make_trainer(models[model], **usual | changes)

    return trainer


def first_that_passes(kernels, trial):
    """This spares the time that a choice among them all would take."""
    return next(kernel for kernel in kernels if choose_attention(replace(trial, given=(kernel,))).kernel)


def on_host(tree):
    return jax.tree.map(np.array, tree)


def assert_close(found, expected, tolerance):
    for name, array in expected.items():
        assert np.linalg.norm(found[name] - array) < tolerance * np.linalg.norm(array), name


@pytest.mark.parametrize(
    ("head_dim", "shared", "dtype"), [(128, 2, "bfloat16"), (64, 1, "bfloat16"), (128, 2, "float32")]
)
def test_the_kernel_gives_the_plain_values_and_gradients(head_dim, shared, dtype):
    kernels = FLOAT32_KERNELS if dtype == "float32" else KERNELS
    model = read_architecture(MODELS["dense"] | {"head_dim": head_dim, "num_key_value_heads": shared})
    trial = AttentionTrial.of(model, MeshShape(1, DEVICES, 1, 1), dtype)
    assert trial.deviation(first_that_passes(kernels, trial)) < trial.tolerance / 2


@pytest.mark.skipif(PLATFORM != "gpu", reason="cuDNN needs a GPU")
def test_cudnn_gives_the_plain_values_and_gradients_with_a_window_sinks_and_narrower_values():
    [spec] = read_architecture(MODELS["dense"]).attention_specs
    spec = spec._replace(window=200, sinks=True, value_width=64)
    trial = AttentionTrial(PLATFORM, "bfloat16", ((spec, 1),), 1, 2048, 256)
    assert trial.deviation(cudnn()) < trial.tolerance / 2


@pytest.fixture(scope="module")
def float32_gradient(build):
    @cache
    def of(model):
        with jax.default_matmul_precision("highest"):
            return on_host(policy_gradient(build(model, compute="float32"), make_samples(model)).gradient)

    return of


@pytest.mark.parametrize("model", MODELS)
def test_the_steps_gradient_is_that_of_plain_attention_in_float32(build, float32_gradient, model):
    exact = float32_gradient(model)
    trial = AttentionTrial.of(read_architecture(MODELS[model]), MeshShape(1, DEVICES, 1, 1), "bfloat16")
    kernel = first_that_passes(KERNELS, trial)
    trainer = build(model, fused_attention=True, kernels=[kernel])
    assert trainer.plan.runtime.kernel is kernel
    assert_close(on_host(policy_gradient(trainer, make_samples(model)).gradient), exact, 0.05)


@pytest.mark.matrix
@pytest.mark.skipif(jax.device_count() < 2, reason="A pipeline needs two devices")
def test_two_pipeline_stages_in_bfloat16_give_the_float32_gradient(build, float32_gradient):
    exact = float32_gradient("dense")
    assert_close(policy_gradient(build(mesh={"pipeline": 2, "fsdp": 1}), make_samples()).gradient, exact, 0.05)


@pytest.fixture(scope="module")
def offloaded(build):
    """A trainer with its optimizer in host memory, after one step."""
    trainer = build(offload_optimizer=True)
    assert not trainer.step(make_samples())["skipped"]
    return trainer


def memory_kinds(tree):
    return {array.sharding.memory_kind for array in jax.tree.leaves(tree) if array.ndim}


def test_offloaded_moments_stay_on_the_host_and_give_adams_first_update(build, offloaded):
    assert memory_kinds(offloaded.state["optimizer"]) == {"pinned_host"}
    before, after = on_host(build().state["params"]), on_host(offloaded.state)
    mu, nu = after["optimizer"]["mu"], after["optimizer"]["nu"]
    gradient = {name: array / (1 - 0.9) for name, array in mu.items()}
    assert_close(nu, {name: (1 - 0.999) * array**2 for name, array in gradient.items()}, 1e-3)
    update = {name: -1e-3 * array / (abs(array) + 1e-8) for name, array in gradient.items()}
    assert_close({name: after["params"][name] - before[name] for name in before}, update, 1e-3)


def test_a_trainer_that_leaves_the_device_and_returns_has_the_same_bits(build):
    trainer = build()
    before = on_host(trainer.state)
    trainer.move("pinned_host")
    assert memory_kinds(trainer.state) == {"pinned_host"}
    trainer.move("device")
    assert memory_kinds(trainer.state) == {"device"}
    jax.tree.map(np.testing.assert_array_equal, on_host(trainer.state), before)


def test_a_checkpoint_restores_every_bit_and_the_next_step_is_the_same(build, models, offloaded, tmp_path):
    saved, saver = on_host(offloaded.state), Saver(tmp_path, keep=1)
    saver.save(Info(step=1, dtypes={}), read_companions(models["dense"]), offloaded.state)
    saver.wait()
    results = []
    for offload in (True, False):
        trainer = build(resume_from=Checkpoint(tmp_path / "1"), offload_optimizer=offload)
        assert memory_kinds(trainer.state["optimizer"]) == {"pinned_host" if offload else "device"}
        jax.tree.map(np.testing.assert_array_equal, on_host(trainer.state), saved)
        trainer.step(make_samples(), step=2)
        results.append(
            {name: array - saved["params"][name] for name, array in on_host(trainer.state["params"]).items()}
        )
    # Not to the bit, since a GPU adds up the embedding's gradient in no fixed order.
    assert_close(*results, 0.01)
