"""What is particular to the TPU's kernel. `test_attention.py` compares it with torch, as it does the others."""

import math
import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from benchmarks.shapes import PUBLISHED
from bridge.models.architecture import read_architecture
from bridge.models.layer_kind import AttentionSpec
from tests.support.tiers import repeat
from trainer_jax.engine.memory import Budget
from trainer_jax.kernels.attention import Row, blockwise
from trainer_jax.kernels.selection import kernels_for
from trainer_jax.kernels.tpu.flash import LOOPED_BITS, tpu_flash
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.settings import TrainerSettings

BLOCK = 128
SPEC = AttentionSpec(query_heads=4, key_heads=2, key_width=24, value_width=16, scale=0.2)
# Each row is a list of prompts' lengths, with those of their responses.
ROWS = {
    "plain": [(0, [768])],
    "packed": [(0, [length]) for length in (200, 1, 55, 300, 212)],
    "shared": [(0, [70]), (150, [290, 3, 140]), (15, [60, 40])],
}
COLUMNS = {
    "all": np.arange(768),
    "zigzag": np.r_[640:768, 128:256],
    "jumps within a block": np.r_[0:50, 690:768],
    "past the row's end": np.r_[700:956],
}


def row_and_mask(groups, columns, window):
    """Lay out the groups, and say from each sequence's own columns which keys these queries see."""
    ends, positions, seen = [], [], np.zeros((1024, 768), bool)
    for prompt, responses in groups:
        shared = len(ends) + np.arange(prompt)
        ends += [len(ends) + prompt + sum(responses)] * prompt
        positions += range(prompt)
        for length in responses:
            own = np.r_[shared, len(ends) + np.arange(length)]
            distance = np.arange(len(own))[:, None] - np.arange(len(own))
            seen[np.ix_(own, own)] = (distance >= 0) & (distance < (window or len(own)))
            ends += [len(ends) + length] * length
            positions += range(prompt, prompt + length)
    return Row(np.int32(ends), np.int32(positions), np.int32(columns)), seen[columns]


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("columns", COLUMNS)
def test_the_grids_have_a_step_for_each_live_block_and_for_no_other(columns, window):
    make_plan = jax.jit(tpu_flash(BLOCK).plan, static_argnums=0)
    for groups in ROWS.values():
        row, seen = row_and_mask(groups, COLUMNS[columns], window)
        is_live = seen.reshape(-1, BLOCK, 768 // BLOCK, BLOCK).any((1, 3))
        plan = jax.device_get(make_plan(SPEC._replace(window=window), row))
        for visits, wanted in [(plan.holding_queries, is_live), (plan.holding_keys, is_live.T)]:
            steps = np.stack(np.divmod(visits.pairs[: visits.steps], 2**LOOPED_BITS), 1)
            assert steps.tolist() == np.argwhere(wanted).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "columns", "spec"),
    [
        ("shared", "zigzag", SPEC._replace(window=170, sinks=True)),
        repeat("shared", "jumps within a block", SPEC._replace(key_heads=4, value_width=160)),
        repeat("packed", "past the row's end", SPEC._replace(key_heads=1, window=1, sinks=True)),
        repeat("plain", "zigzag", SPEC._replace(query_heads=2)),
    ],
)
def test_values_and_gradients_are_the_formulas_for_queries_from_anywhere_in_the_row(name, columns, spec):
    row, seen = row_and_mask(ROWS[name], COLUMNS[columns], spec.window)
    random = np.random.default_rng(0)
    shapes = [
        (len(seen), spec.query_heads, spec.value_width),
        (len(seen), spec.query_heads, spec.key_width),
        (768, spec.key_heads, spec.key_width),
        (768, spec.key_heads, spec.value_width),
        *[(spec.query_heads,)] * spec.sinks,
    ]
    d_output, *inputs = (random.normal(size=shape).astype("float32") for shape in shapes)

    def both_passes(kernel, row):
        plan = kernel.plan(spec, row)
        output, backward = jax.vjp(lambda *arrays: kernel.attend(spec, plan, *arrays), *inputs)
        return output, *backward(d_output)

    # This interpreter copies blocks as a TPU does, fills unwritten memory with NaN, and refuses to read out of bounds.
    on_a_tpu = tpu_flash(BLOCK, tpu.InterpretParams())
    found, wanted = (jax.jit(both_passes, static_argnums=0)(each, row) for each in (on_a_tpu, blockwise(BLOCK)))
    for ours, formula in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, formula, atol=2e-5, rtol=1e-5, equal_nan=False)


def lowered_mask_bytes(kernel, spec, width):
    """Lower both passes for a TPU, and count the bytes of the integers that the three kernels read."""

    def total(row, *arrays):
        return kernel.attend(spec, kernel.plan(spec, row), *arrays).sum()

    row = Row(*[jax.ShapeDtypeStruct((width,), "int32")] * 3)
    heads = spec.query_heads, spec.key_heads, spec.key_heads
    arrays = [jax.ShapeDtypeStruct((width, each, spec.key_width), "bfloat16") for each in heads]
    text = jax.jit(jax.grad(total, (1, 2, 3))).trace(row, *arrays).lower(lowering_platforms=("tpu",)).as_text()
    calls = [line.rpartition(" : ")[2].partition("->")[0] for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == 3
    operands = re.findall(r"tensor<([\dx]+)xi(\d+)>", "".join(calls))
    return sum(math.prod(map(int, shape.split("x"))) * int(bits) // 8 for shape, bits in operands)


@pytest.mark.parametrize("window", [None, 4096])
def test_the_mask_of_a_row_of_32k_takes_under_200_megabytes(window):
    spec = AttentionSpec(query_heads=16, key_heads=8, key_width=128, value_width=128, scale=0.1, window=window)
    assert lowered_mask_bytes(kernels_for("tpu")[0], spec, 2**15) < 2e8


@pytest.mark.parametrize("choice", [0, 1])
def test_the_memory_plan_counts_the_mask_of_the_kernel_in_use(choice):
    kernel = kernels_for("tpu")[choice]
    model = read_architecture(PUBLISHED["Qwen3-0.6B"])
    [spec] = model.attention_specs
    on_a_gpu = Budget(model, MeshShape(1, 1, 1, 1), TrainerSettings(), 0, "gpu", True)
    on_a_tpu = on_a_gpu._replace(platform="tpu", dense_mask=kernel.dense_mask)
    with_mask, without = (sum(each.activations(2**15, "full").values()) for each in (on_a_tpu, on_a_gpu))
    # The kernels that hold queries share their operands, which the lowered count takes twice.
    assert 0.7 < (with_mask - without) / lowered_mask_bytes(kernel, spec._replace(window=4096), 2**15) < 1.01


@pytest.mark.slow
def test_the_trainer_plans_for_a_stored_mask_if_it_falls_back_on_a_kernel_with_one(make_trainer):
    kernels = [tpu_flash(), blockwise(8)._replace(dense_mask=True)]  # The first cannot run on a CPU.
    plan = make_trainer("qwen3", options={"kernels": kernels}).plan
    assert plan.runtime.kernel is kernels[1]
    assert plan.budget.dense_mask
