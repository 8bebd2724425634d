"""The kernels, interpreted on the CPU. `tests/accelerator` runs them on their own devices."""

import logging
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version

from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.layer_kind import AttentionSpec
from tests.support.algorithm_formulas import assert_same
from tests.support.cudnn import pretend_to_have_an_h100
from tests.support.gradients import policy_gradient
from tests.support.tiers import repeat
from trainer_jax.kernels.attention import Row, attention_for, blockwise
from trainer_jax.kernels.choice.trial import TOLERANCE
from trainer_jax.kernels.gpu.cudnn import cudnn
from trainer_jax.kernels.gpu.flash import Tiling, flash, visits
from trainer_jax.kernels.selection import AttentionTrial, choose_attention, kernels_for
from trainer_jax.kernels.tiled import BLOCK, TILED
from trainer_jax.kernels.tpu.flash import tpu_flash
from trainer_jax.kernels.tpu.splash import splash
from trainer_jax.model.scans import REMAT
from trainer_jax.packing import Item, pack
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange

KERNELS = {"flash": flash(Tiling(32, 16, interpret=True)), "splash": splash(128, interpret=True), "plain": None}
KERNELS["TPU flash"] = tpu_flash(128, interpret=True)
KERNELS["plain in blocks"] = blockwise(100)
KERNELS["tiled"] = TILED._replace(least_width=0)
SMALL = read_architecture(PUBLISHED["Qwen3-0.6B"] | {"num_attention_heads": 2, "num_key_value_heads": 1})
LARGE = AttentionSpec(query_heads=16, key_heads=8, key_width=128, value_width=128, scale=128**-0.5)


def mesh_of(*shape):
    return arrange(MeshShape(*shape or (1, 1, 1, 1)), jax.devices())


def trial_of(kernels, dtype="bfloat16", model=SMALL):
    return AttentionTrial.of(model, MeshShape(1, 1, 1, 1), dtype, given=kernels)


def packed(groups, rows, width):
    """Pack prompts and responses of these lengths. Returns the micro-batch, and each sequence's row and columns."""
    items = [
        Item([n] * (prompt + length), {"mask": np.ones(length)})
        for n, (prompt, lengths) in enumerate(groups, 1)
        for length in lengths
    ]
    [(batch, places)] = pack(items, rows, width, ["mask"])
    prompts = [
        np.flatnonzero((batch.tokens[row] == items[n].tokens[0]) & (batch.columns["mask"][row] == 0))
        for n, (row, _) in places.items()
    ]
    return batch, [(row, np.r_[prompt, at]) for prompt, (row, at) in zip(prompts, places.values(), strict=True)]


@pytest.mark.parametrize("shape", [repeat((1, 1, 1, 1)), (1, 2, 2, 2)])
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_are_those_of_torch_on_each_sequence_alone(name, shape):
    groups = [(150, [130, 1, 40]), (1, [70]), (9, [20, 20])] + [(300, [60, 70])] * (shape[1] - 1)
    (batch, sequences), random = packed(groups, shape[1], 460), np.random.default_rng(0)
    spec = AttentionSpec(query_heads=6, key_heads=2, key_width=24, value_width=24, scale=24**-0.5)
    given, *inputs = (random.normal(size=(*batch.ends.shape, heads, 24)).astype("float32") for heads in (6, 6, 2, 2))
    tensors, expected = [torch.tensor(each, requires_grad=True) for each in inputs], torch.zeros(given.shape)
    for row, columns in sequences:
        own = (each[row, columns].transpose(0, 1) for each in tensors)
        mixed = torch.nn.functional.scaled_dot_product_attention(*own, is_causal=True, enable_gqa=True)
        expected[row, columns] = mixed.transpose(0, 1)
    real = expected.detach().numpy() != 0
    assert 0.8 < real.mean() < 1

    @jax.jit
    def ours(ends, positions, *inputs):
        out, backward = jax.vjp(attention_for(spec, ends, positions, mesh_of(*shape), KERNELS[name]), *inputs)
        return out * real, *backward(given * real)

    theirs = expected.detach(), *torch.autograd.grad(expected, tensors, torch.tensor(given))
    for found, wanted in zip(ours(batch.ends, batch.positions, *inputs), theirs, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)


def attention_of_one_sequence(spec, query, key, value, sinks=None):
    """The definition, in torch, on arrays of [tokens, heads, width]."""
    key, value = (each.repeat_interleave(spec.query_heads // spec.key_heads, 1) for each in (key, value))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (distance >= 0) & (distance < (spec.window or len(query)))
    weights = (spec.scale * torch.einsum("qhw,khw->hqk", query, key)).exp() * seen
    total = weights.sum(-1, keepdim=True) + (sinks.exp()[:, None, None] if spec.sinks else 0)
    return torch.einsum("hqk,khw->qhw", weights / total, value)


# The prompts and responses below are longer than the window, and no multiples of it.
FULL_SPEC = AttentionSpec(query_heads=4, key_heads=2, key_width=24, value_width=16, scale=0.11, window=37, sinks=True)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("plain", FULL_SPEC),
        ("plain in blocks", FULL_SPEC._replace(value_width=40)),
        ("tiled", FULL_SPEC),
        pytest.param("TPU flash", FULL_SPEC, marks=pytest.mark.slow),
        repeat("splash", FULL_SPEC),
        ("flash", FULL_SPEC._replace(value_width=40)),
        repeat("flash", FULL_SPEC._replace(value_width=160, window=70, sinks=False)),
        repeat("flash", FULL_SPEC._replace(key_width=192, value_width=128, scale=0.07, window=None, sinks=False)),
        repeat("flash", FULL_SPEC._replace(window=None)),
        repeat("flash", FULL_SPEC._replace(window=1, sinks=False)),
    ],
)
def test_scale_window_sinks_and_value_width_follow_their_definition(name, spec):
    batch, sequences = packed([(90, [50, 1, 45, 20]), (60, [80, 70])], 2, 216)
    random = np.random.default_rng(0)
    shapes = [(4, spec.value_width), (4, spec.key_width), (2, spec.key_width), (2, spec.value_width)]
    d_output, *inputs = (random.normal(size=(2, 216, *shape)).astype("float32") for shape in shapes)
    if spec.sinks:
        inputs.append(np.float32([-1, 0.5, 2, 4]))
    tensors = [torch.tensor(each, requires_grad=True) for each in inputs]
    expected = torch.zeros(d_output.shape)
    for row, columns in sequences:
        arrays = [each[row, columns] for each in tensors[:3]]
        expected[row, columns] = attention_of_one_sequence(spec, *arrays, *tensors[3:])
    is_token = expected.detach().numpy() != 0

    @jax.jit
    def ours(ends, positions, *inputs):
        attend = attention_for(spec, ends, positions, mesh_of(1, 2, 2, 2), KERNELS[name])
        output, backward = jax.vjp(attend, *inputs)
        return output * is_token, *backward(d_output * is_token)

    theirs = expected.detach(), *torch.autograd.grad(expected, tensors, torch.tensor(d_output))
    for found, wanted in zip(ours(batch.ends, batch.positions, *inputs), theirs, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5, rtol=1e-5)


def test_sinks_must_be_given_if_the_spec_has_them():
    batch, _ = packed([(2, [2])], 1, 8)
    attend = attention_for(FULL_SPEC, batch.ends, batch.positions, mesh_of(), None)
    with pytest.raises(ValueError, match="sinks = True, but got 0"):
        attend(np.ones((1, 8, 4, 24)), np.ones((1, 8, 2, 24)), np.ones((1, 8, 2, 16)))


@pytest.mark.slow
def test_a_kernel_is_checked_on_every_layers_spec_even_if_the_window_is_long():
    last = SMALL.layers[-1].model_copy(update={"window": 4096})
    model = SMALL.model_copy(update={"layers": (*SMALL.layers[:-1], last)})
    right = blockwise(8)
    by_columns = right._replace(
        name="a window in columns", plan=lambda spec, row: row._replace(positions=jax.numpy.arange(len(row.ends)))
    )
    choice = choose_attention(trial_of([by_columns, right], "float32", model))
    assert choice.kernel is right
    assert "a window in columns is off by" in choice.problems[0]


@pytest.mark.matrix
@pytest.mark.slow
def test_the_check_in_bfloat16_notices_a_window_that_is_one_key_too_long():
    right = blockwise(128)
    wrong = right._replace(attend=lambda spec, *inputs: right.attend(spec._replace(window=spec.window + 1), *inputs))
    spec = LARGE._replace(key_width=16, value_width=16, scale=0.25, window=4096)
    assert AttentionTrial("cpu", "bfloat16", ((spec, 1),), 1, 128, 16).deviation(wrong) > 2 * TOLERANCE


LENGTHS = st.integers(1, 10)


@given(st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, min_size=1, max_size=3)), min_size=1, max_size=3), st.booleans())
def test_flash_visits_exactly_the_blocks_that_hold_something_and_masks_those_that_need_it(groups, second_half):
    batch, sequences = packed(groups, 1, 128)
    seen, columns = np.eye(128, dtype=bool), np.arange(64) + 64 * second_half
    for _, own in sequences:
        seen[np.ix_(own, own)] |= np.tri(len(own), dtype=bool)
    plans = jax.jit(visits, static_argnums=(0, 2))(Tiling(8, 4), Row(batch.ends[0], batch.positions[0], columns), None)
    for plan, mask in zip(jax.device_get(plans), (seen[columns], seen[columns].T), strict=True):
        blocks = mask.reshape(len(mask) // 8, 8, -1, 4).swapaxes(1, 2)
        for row, order, (whole, some) in zip(blocks, plan.order, plan.counts, strict=True):
            assert sorted(order[:whole]) == np.flatnonzero(row.all((1, 2))).tolist()
            assert sorted(order[:some]) == np.flatnonzero(row.any((1, 2))).tolist()


@pytest.mark.parametrize("window", [1, 5, 12, 13, 30])
def test_flash_skips_the_blocks_outside_a_window_that_counts_positions(window):
    batch, sequences = packed([(41, [48, 40])], 1, 128)  # No block holds parts of two responses.
    seen = np.zeros((128, 128), bool)
    for _, own in sequences:
        seen[np.ix_(own, own)] |= np.tri(len(own), dtype=bool) & ~np.tri(len(own), k=-window, dtype=bool)
    row = Row(batch.ends[0], batch.positions[0], np.arange(128))
    plans = jax.jit(visits, static_argnums=(0, 2))(Tiling(8, 4), row, window)
    for plan, mask in zip(jax.device_get(plans), (seen, seen.T), strict=True):
        blocks = mask.reshape(16, 8, -1, 4).swapaxes(1, 2)
        for held, order, (whole, some) in zip(blocks, plan.order, plan.counts, strict=True):
            assert sorted(order[:whole]) == np.flatnonzero(held.all((1, 2))).tolist()
            assert sorted(order[:some]) == np.flatnonzero(held.any((1, 2))).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "remat"),
    [
        ("flash", {"fsdp": 1}, "matmuls"),
        ("TPU flash", {"fsdp": 2, "context": 2}, "full"),
        repeat("splash", {"fsdp": 2, "context": 2}, "full"),
    ],
)
def test_the_trainers_gradient_is_the_same_with_a_kernel(make_trainer, make_samples, name, mesh, remat):
    fused = make_trainer("qwen3", mesh=mesh, remat=remat, options={"kernels": [KERNELS[name]]})
    plain = make_trainer("qwen3", fused_attention=False, options={"kernels": [KERNELS[name]]})
    assert (fused.plan.runtime.kernel, plain.plan.runtime.kernel) == (KERNELS[name], None)
    assert_same(*(policy_gradient(each, make_samples("qwen3")).gradient for each in (fused, plain)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "remat"),
    [({"fsdp": 1}, "matmuls"), repeat({"fsdp": 1}, "none"), repeat({"fsdp": 1, "context": 2}, "full")],
)
def test_a_cpu_uses_tiled_attention_by_default_and_has_the_same_gradient(make_trainer, make_samples, mesh, remat):
    tiled = make_trainer("qwen3", mesh=mesh, remat=remat, tokens_per_microbatch=TILED.least_width)
    plain = make_trainer("qwen3", fused_attention=False)
    assert (tiled.plan.runtime.kernel, plain.plan.runtime.kernel) == (TILED, None)
    samples = make_samples("qwen3") + make_samples("qwen3", seed=1)
    assert sum(sample.response_length for sample in samples) > 256  # Otherwise the row would be narrowed.
    assert_same(*(policy_gradient(each, samples).gradient for each in (tiled, plain)))


def test_tiled_attention_visits_only_the_tiles_in_which_a_key_is_seen():
    batch, sequences = packed([(150, [130, 1, 40]), (1, [70]), (9, [20, 20])], 1, 512)
    seen = np.eye(512, dtype=bool)
    for _, own in sequences:
        seen[np.ix_(own, own)] |= np.tri(len(own), dtype=bool)
    plan = jax.jit(TILED.plan, static_argnums=0)(LARGE, Row(batch.ends[0], batch.positions[0], np.arange(512)))
    has_any = seen.reshape(-1, BLOCK, 512 // BLOCK, BLOCK).any((1, 3))
    for wanted, order, count in zip(has_any, np.asarray(plan.order), plan.visits.tolist(), strict=True):
        assert order[:count].tolist() == np.flatnonzero(wanted).tolist()


@pytest.mark.parametrize("name", ["flash", "TPU flash", repeat("splash")])
def test_rounding_to_bfloat16_passes_the_check_with_room_to_spare(name):
    assert 0 < trial_of([]).deviation(KERNELS[name]) < TOLERANCE / 4


@pytest.mark.slow
def test_a_kernel_that_is_wrong_or_cannot_run_is_passed_over_and_plain_attention_comes_with_a_warning(caplog):
    right = KERNELS["flash"]
    wrong = [
        right._replace(
            name="causal", plan=lambda spec, row: right.plan(spec, row._replace(ends=row.ends * 0 + len(row.ends)))
        ),
        right._replace(name="forward", attend=lambda s, p, q, k, v: right.attend(s, p, q, jax.lax.stop_gradient(k), v)),
        right._replace(name="nan", attend=lambda *inputs: right.attend(*inputs).at[70, 0, 0].set(np.nan)),
        flash(Tiling()),  # For a GPU.
    ]
    with caplog.at_level(logging.WARNING):
        assert choose_attention(trial_of([wrong[-1], right])).kernel is right
        assert not caplog.text
        assert choose_attention(trial_of(wrong)).kernel is None
    assert (caplog.text.count("is off by"), caplog.text.count("stages failed")) == (3, 1)


@pytest.mark.parametrize(("platform", "target"), [("cuda", "xla.gpu.triton"), ("tpu", "tpu_custom_call")])
def test_each_platforms_kernel_lowers_for_it_on_a_mesh(platform, target):
    kernel, mesh = kernels_for(platform.replace("cuda", "gpu"))[0], mesh_of(1, 2, 2, 2)
    inputs = [jax.ShapeDtypeStruct((2, 4096, heads, 128), "bfloat16") for heads in (16, 8, 8)]
    gradient = jax.grad(lambda ends, *inputs: attention_for(LARGE, ends, ends, mesh, kernel)(*inputs).sum(), (1, 2, 3))
    traced = jax.jit(gradient).trace(jax.ShapeDtypeStruct((2, 4096), "int32"), *inputs)
    assert traced.lower(lowering_platforms=(platform,)).as_text().count(target) == 3


def live_kernel_calls(operation):
    """JAX leaves a Pallas call in the program even if nothing uses its results. XLA removes it."""
    if operation.name == "stablehlo.custom_call":
        has_effect = "has_side_effect" in operation.attributes and operation.attributes["has_side_effect"].value
        is_live = has_effect or any(list(result.uses) for result in operation.results)
        return is_live and any(name in operation.attributes["call_target_name"].value for name in ("triton", "cudnn"))
    inner = (each.operation for region in operation.regions for block in region for each in block)
    return sum(map(live_kernel_calls, inner))


@pytest.mark.parametrize("name", ["flash", "cuDNN"])
def test_keeping_attentions_output_spares_the_backward_pass_a_gpus_forward_kernel(monkeypatch, name):
    pretend_to_have_an_h100(monkeypatch)
    kernel = kernels_for("gpu")[0] if name == "flash" else cudnn()
    inputs = [jax.ShapeDtypeStruct((1, 512, heads, 128), "bfloat16") for heads in (16, 8, 8)]

    def total(ends, *inputs):
        return (attention_for(LARGE, ends, ends, mesh_of(), kernel)(*inputs) ** 2).sum()

    def calls(function):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct((1, 512), "int32"), *inputs)
        return live_kernel_calls(traced.lower(lowering_platforms=("cuda",)).compiler_ir().operation)

    def both_passes(remat):
        return jax.value_and_grad(jax.checkpoint(total, policy=REMAT[remat]), (1, 2, 3))

    assert calls(both_passes("attention")) == calls(jax.value_and_grad(total, (1, 2, 3))) < calls(both_passes("full"))


def test_flash_lowers_for_a_gpu_with_a_window_sinks_and_wide_heads():
    spec = LARGE._replace(key_width=512, value_width=512, window=1024, sinks=True)
    inputs = [jax.ShapeDtypeStruct((1, 4096, heads, 512), "bfloat16") for heads in (16, 8, 8)]
    inputs.append(jax.ShapeDtypeStruct((16,), "bfloat16"))

    def total(ends, *inputs):
        return attention_for(spec, ends, ends, mesh_of(), kernels_for("gpu")[0])(*inputs).sum()

    traced = jax.jit(jax.grad(total, (1, 2, 3, 4))).trace(jax.ShapeDtypeStruct((1, 4096), "int32"), *inputs)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("xla.gpu.triton") == 3


@pytest.fixture
def without_triton(monkeypatch):
    """As a JAX that has removed Pallas's Triton backend."""
    monkeypatch.delitem(sys.modules, "trainer_jax.kernels.gpu.flash")
    monkeypatch.delattr("jax.experimental.pallas.triton")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)


def test_a_kernel_that_cannot_be_imported_is_rejected_with_the_reason(without_triton, caplog):
    assert choose_attention(trial_of(kernels_for("gpu")[:1])).kernel is None
    assert kernels_for("gpu")[1].name == "cuDNN attention"
    assert "cannot load it: import of jax.experimental.pallas.triton" in caplog.text


def test_without_a_kernel_the_trainer_starts_only_if_the_longest_sample_fits(without_triton, make_trainer):
    recipe = {"kernels": kernels_for("gpu")[:1], "capacity": 16 * 2**20}
    assert make_trainer(options=recipe | {"longest": 129}).plan.runtime.kernel is None
    with pytest.raises(UserError, match=r"pallas\.triton.*a sample of 512 tokens\. Rows of up to 256 tokens would fit"):
        make_trainer(options=recipe)


def test_float32_refuses_a_kernel_that_multiplies_in_tf32():
    exact = blockwise(32)

    def attend(spec, plan, *arrays):
        return exact.attend(spec, plan, *(jax.lax.reduce_precision(each, 8, 10) for each in arrays))

    choice = choose_attention(trial_of([exact._replace(name="TF32", attend=attend), exact], "float32"))
    assert choice.kernel is exact
    assert "TF32 is off by" in choice.problems[0]


def test_plain_attention_never_holds_all_the_scores_of_a_long_row():
    inputs = [jax.ShapeDtypeStruct((1, 16384, heads, 128), "bfloat16") for heads in (16, 8, 8)]
    gradient = jax.grad(
        lambda ends, *inputs: attention_for(LARGE, ends, ends, mesh_of(), None)(*inputs).sum(), (1, 2, 3)
    )
    program = jax.jit(gradient).lower(jax.ShapeDtypeStruct((1, 16384), "int32"), *inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16384**2 * 16 * 4 / 8


@pytest.mark.parametrize("extra", ["trainer", "cuda", "tpu"])
def test_no_extra_installs_a_jax_newer_than_the_tested_ones(extra):
    root = Path(__file__).parents[3]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    [allowed] = (each.specifier for each in map(Requirement, extras[extra]) if each.name == "jax")
    pins = (line.split()[0] for line in (root / "constraints.txt").read_text().splitlines())
    tested = [Version(pin.removeprefix("jax==")) for pin in pins if pin.startswith("jax==")]
    assert all(version in allowed for version in tested)
    major, minor, patch = max(tested).release
    assert not list(allowed.filter([f"{major}.{minor}.{patch + 1}", f"{major}.{minor + 1}.0"]))
