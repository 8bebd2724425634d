"""For a GPU or TPU host with only jax, flax, optax and pytest: `pytest --noconftest -m accelerator tests/accelerator`.

The other tests' conftest hides any accelerator, and these then interpret the GPU's kernel on short rows.
"""

import jax
import numpy as np
import pytest

from benchmarks import bare, workloads
from benchmarks.shapes import PUBLISHED
from trainer_jax.attention.choice import TOLERANCE, deviation, kernels_for
from trainer_jax.attention.flash import Tiling, flash
from trainer_jax.mesh import MeshShape
from trainer_jax.sharding import arrange, device_memory

PLATFORM = jax.default_backend()
KERNEL = (kernels_for(PLATFORM) or [flash(Tiling(32, 16, interpret=True))])[0]
SMALL = PUBLISHED["Qwen3-0.6B"] | {"num_hidden_layers": 2, "vocab_size": 512, "hidden_size": 128}
SMALL |= {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}

pytestmark = [pytest.mark.accelerator, pytest.mark.parametrize("platform", [PLATFORM])]


@pytest.fixture
def mesh():
    return arrange(MeshShape(1, 1 if PLATFORM == "cpu" else jax.device_count(), 1, 1), jax.devices())


@pytest.mark.parametrize(("head_dim", "shared"), [(128, 2), (64, 1)])
def test_the_kernel_gives_the_plain_values_and_gradients(platform, mesh, head_dim, shared):
    model = bare.architecture(SMALL | {"head_dim": head_dim, "num_key_value_heads": shared})
    assert deviation(KERNEL, mesh, model, "bfloat16") < TOLERANCE / 2


def test_the_steps_gradient_is_that_of_plain_attention_in_float32(platform, mesh):
    model, scale = bare.architecture(SMALL), KERNEL.block / 2048
    items = bare.items(workloads.uneven_responses(1, scale) + workloads.long_prompts(1, scale), model.vocab_size)

    def gradient(platform, kernel):
        learner, _ = bare.assemble(
            model, mesh, platform, kernel, device_memory(), tokens_per_microbatch=12 * KERNEL.block
        )
        bare.randomise(learner)
        return learner.gradient(items).gradient

    with jax.default_matmul_precision("highest"):
        exact = gradient("cpu", None)
    for name, found in gradient("gpu", KERNEL).items():
        assert np.linalg.norm(found - exact[name]) < 0.05 * np.linalg.norm(exact[name]), name
