import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu

from bridge.models.experts import Experts
from tests.support.tiers import repeat
from trainer_jax.kernels.choice import choosing
from trainer_jax.kernels.experts import mlps as experts
from trainer_jax.kernels.experts.grouped import expert_kernels_for, hopper, megablox, plain_kernel, ragged_dot
from trainer_jax.kernels.experts.mixing import run_experts
from trainer_jax.kernels.experts.trial import ExpertsTrial, choose_expert_kernel
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange


def trial_of(*kernels, dtype="float32", clamped=False, pairs=96, hidden_size=16, size=24):
    return ExpertsTrial("cpu", dtype, None, clamped, 5, hidden_size, size, pairs, 2, kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "clamped", "hidden_size"), [("float32", False, 256), repeat("bfloat16", True, 320)])
def test_megablox_matches_the_formula_when_interpreted(dtype, clamped, hidden_size):
    """The interpreter leaves NaN in the rows that the kernel does not write."""
    trial = trial_of(dtype=dtype, clamped=clamped, hidden_size=hidden_size, size=128)
    assert trial.deviation(megablox(32, interpret=True)) < (1e-5 if dtype == "float32" else 0.02)


@pytest.fixture
def two_cores(monkeypatch):
    """The kernel for the weights' gradient asks the default device for its number of cores."""
    with monkeypatch.context() as patch:
        module = "jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu.jax"
        patch.setattr(module, SimpleNamespace(**vars(jax) | {"devices": lambda: [SimpleNamespace(core_count=2)]}))
        yield


@pytest.fixture
def gpu_interpreter(monkeypatch, two_cores):
    """JAX 0.10's interpreter knows no layouts of registers and no transposed operands, so those are copied."""
    real_wgmma = mosaic_gpu.wgmma

    def wgmma(total, *operands):
        def multiply(*copies):
            for copy, operand in zip(copies, operands, strict=True):
                copy[...] = operand[...]
            real_wgmma(total, *copies)

        pallas.run_scoped(multiply, *(mosaic_gpu.SMEM(each.shape, each.dtype) for each in operands))

    if jax.__version_info__ < (0, 11):
        monkeypatch.setattr(mosaic_gpu, "layout_cast", lambda x, layout: x)
        monkeypatch.setattr(mosaic_gpu, "transpose_ref", lambda ref, order: ref[...].transpose(order))
        monkeypatch.setattr(mosaic_gpu, "wgmma", wgmma)
    with force_gpu_interpret_mode():
        yield


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.usefixtures("gpu_interpreter")
@pytest.mark.parametrize("inputs_first", [False, True])
def test_the_hopper_kernel_matches_a_product_for_each_group_when_interpreted(inputs_first):
    """One group is empty, one spans two blocks, and the last rows are padding. Small integers round to themselves."""
    random, sizes = np.random.default_rng(0), np.array([37, 0, 130, 9])
    is_pair = np.arange(256)[:, None] < sizes.sum()
    x, d_y = (random.integers(-1, 2, (256, features)) * is_pair for features in (64, 128))
    weight = random.integers(-1, 2, (4, 64, 128))
    groups = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])
    padding = (0, 256 - sizes.sum()), (0, 0)
    y = np.pad(np.concatenate([x[rows] @ own for rows, own in zip(groups, weight, strict=True)]), padding)
    d_x = np.pad(np.concatenate([d_y[rows] @ own.T for rows, own in zip(groups, weight, strict=True)]), padding)
    d_weight = np.stack([x[rows].T @ d_y[rows] for rows in groups])

    def product(x, weight):
        return hopper(128).product(x, weight if inputs_first else weight.mT, jnp.asarray(sizes), inputs_first)

    found, backward = jax.vjp(product, jnp.bfloat16(x), jnp.bfloat16(weight))
    for ours, expected in zip((found, *backward(jnp.bfloat16(d_y))), (y, d_x, d_weight), strict=True):
        np.testing.assert_array_equal(np.float32(ours), expected)


@pytest.mark.parametrize(
    ("platform", "capability", "number", "call"),
    [
        pytest.param("tpu", None, 0, "tpu_custom_call", marks=pytest.mark.slow),
        repeat("tpu", None, 1, "tpu_custom_call"),
        repeat("cuda", "9.0", 1, "mosaic_gpu"),
    ],
)
@pytest.mark.usefixtures("two_cores")
def test_the_grouped_kernels_lower_with_the_sizes_of_gpt_oss(platform, capability, number, call):
    kernel = expert_kernels_for(platform, "bfloat16", capability)[number]
    mesh = arrange(MeshShape(1, 1, 1, 1), jax.devices())
    shapes = [(4, 2880, 5760), (4, 5760), (4, 2880, 2880), (4, 2880)]
    weights = experts.ClampedExperts._make(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)

    def total(x, weights):
        y = run_experts(x, jnp.zeros((1, 1000, 4), int), jnp.ones((1, 1000, 4)), weights, mesh, kernel)
        return y.astype("float32").sum()

    traced = jax.jit(jax.grad(total, (0, 1))).trace(jax.ShapeDtypeStruct((1, 1000, 2880), "bfloat16"), weights)
    assert traced.lower(lowering_platforms=(platform,)).as_text().count(f"custom_call @{call}") >= 5


OWN_HANDLER = """
import signal
import jax
from trainer_jax.kernels.experts.grouped import hopper

signal.signal(signal.SIGTERM, lambda *_: print("saving"))
x, weight = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(128, 64), (2, 64, 64)])
jax.eval_shape(lambda *inputs: hopper(128).product(*inputs, jax.numpy.array([5, 9]), True), x, weight)
signal.raise_signal(signal.SIGTERM)
print(signal.alarm(0), "seconds until an alarm")
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_the_hopper_kernel_leaves_sigterm_to_the_programs_own_handler():
    ended = subprocess.run([sys.executable, "-c", OWN_HANDLER], capture_output=True, text=True, check=True)
    assert ended.stdout.splitlines() == ["saving", "0 seconds until an alarm"]
    assert "SIGTERM received" not in ended.stderr


def one_row_off(x, weight, sizes, inputs_first):
    """Give one row to the wrong expert."""
    return ragged_dot(x, weight, sizes.at[sizes.argmax()].add(-1).at[sizes.argmax() - 1].add(1), inputs_first)


def halved_gradient(x, weight, sizes, inputs_first):
    return ragged_dot(x, (weight + jax.lax.stop_gradient(weight)) / 2, sizes, inputs_first)


@pytest.mark.slow
@pytest.mark.parametrize("product", [halved_gradient, repeat(one_row_off)])
def test_a_wrong_kernel_is_never_chosen(product):
    right = plain_kernel("tpu")
    wrong = right._replace(name="wrong", product=product)
    assert choose_expert_kernel(trial_of(wrong, right, dtype="bfloat16"), stored="wrong") is right


@pytest.mark.slow
@pytest.mark.matrix
def test_kernels_that_pass_are_timed_and_a_resumed_run_keeps_its_own(caplog):
    caplog.set_level("INFO")
    kernels = plain_kernel("tpu"), plain_kernel("cpu")
    assert choose_expert_kernel(trial_of(*kernels, clamped=True)) in kernels
    assert "Times for experts" in caplog.text
    assert "could not be timed" not in caplog.text
    assert choose_expert_kernel(trial_of(*kernels), stored=kernels[1].name) is kernels[1]


def test_a_gpu_without_a_grouped_kernel_runs_no_trial(monkeypatch, caplog):
    monkeypatch.delattr(choosing, "choose")
    trial = replace(trial_of(dtype="bfloat16"), platform="gpu", capability="8.0")
    assert (choose_expert_kernel(trial).name, caplog.text) == (plain_kernel("gpu").name, "")
    assert choose_expert_kernel(trial, stored=hopper(128).name).name == plain_kernel("gpu").name
    assert "(128 columns) for experts, but these devices have only a loop of plain products" in caplog.text


def test_if_no_candidate_passes_a_warning_gives_the_reasons(monkeypatch, caplog):
    monkeypatch.setattr(ExpertsTrial, "deviation", lambda *_: 0.5)
    assert choose_expert_kernel(trial_of(megablox(32))).name == plain_kernel("cpu").name
    assert "unchecked, since Megablox (32 rows) is off by 0.5" in caplog.text


def test_a_trial_has_one_devices_part_of_a_layer():
    spec, mesh = Experts(count=128, per_token=8, size=768), MeshShape(1, 2, 2, 2, 4)
    trial = ExpertsTrial.of(spec, 2048, mesh, "bfloat16", 8192)
    assert (trial.experts, trial.size, trial.pairs, trial.per_token) == (32, 384, 4096 * 8, 2)


@pytest.mark.parametrize(("dtype", "capability"), [("float32", "9.0"), ("bfloat16", "8.0"), ("bfloat16", "10.0")])
def test_only_hopper_cards_in_bfloat16_try_the_hopper_kernel(dtype, capability):
    assert [kernel.name for kernel in expert_kernels_for("gpu", dtype, capability)] == [plain_kernel("gpu").name]
