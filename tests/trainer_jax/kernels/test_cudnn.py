"""Attention by cuDNN, with a stand-in for its two calls. `tests/accelerator` runs the real ones."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.models.layer_kind import AttentionSpec
from tests.support.algorithm_formulas import assert_same
from tests.support.cudnn import pretend_to_have_an_h100, stand_in_for_cudnn
from tests.support.gradients import policy_gradient
from tests.support.tiers import repeat
from trainer_jax.kernels.attention import attention_for
from trainer_jax.kernels.choice.rows import checked_rows, packed_rows
from trainer_jax.kernels.gpu.cudnn import cudnn
from trainer_jax.kernels.gpu.pieces import cut, kinds_for
from trainer_jax.kernels.selection import CHECKED_WIDTH, AttentionTrial, choose_attention
from trainer_jax.packing import Item, pack
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange

SPEC = AttentionSpec(query_heads=4, key_heads=2, key_width=16, value_width=16, scale=0.3)
WIDTH = 96
LENGTHS = st.integers(1, 3) | st.integers(1, 45)
GROUPS = st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, min_size=1, max_size=5)), min_size=1, max_size=6)


def trial_of(spec, dtype="float32", context=1, given=()):
    return AttentionTrial("cpu", dtype, ((spec, 1),), context, 128, 16, given)


def seen_by_ancestry(parents, window):
    """Each token sees itself and its ancestors, as far as the window reaches."""
    seen = np.zeros((len(parents), len(parents)), int)
    for query in range(len(parents)):
        key = query
        while key >= 0 and seen[query].sum() < (window or len(parents)):
            seen[query, key] = 1
            key = parents[key]
    return seen


@pytest.mark.parametrize("window", [None, repeat(1), 7, repeat(30)])
def test_each_visible_pair_of_any_packed_row_is_in_exactly_one_piece_that_fits_its_shape(window):
    kinds = kinds_for(WIDTH, window, 2)
    cut_row = jax.jit(lambda ends: cut(ends, kinds))

    def pairs_in_pieces(ends):
        all_pieces, is_alone = jax.device_get(cut_row(ends))
        counts = np.diag(is_alone).astype(int)
        for kind, (queries, keys, bounds) in zip(kinds, all_pieces, strict=True):
            uses = np.zeros(WIDTH, int)
            for piece in range(bounds[-1]):
                shape = kind.shapes[np.searchsorted(bounds, piece, "right") - 1]
                assert 0 < queries.lengths[piece] <= shape.queries
                assert 0 < keys.lengths[piece] <= shape.keys
                i, j = np.arange(queries.lengths[piece])[:, None], np.arange(keys.lengths[piece])
                at = queries.firsts[piece] + kind.step * i, keys.firsts[piece] + kind.step * j
                counts[at] += (j <= i) & (i - j < (kind.window or WIDTH)) if kind.causal else 1
                uses[at[0]] += 1
            assert uses.max() <= 1
        return counts

    @given(GROUPS, st.booleans())
    def check(groups, without_first_tokens):
        items = [
            Item([number] * (prompt + length), {"mask": np.ones(length)})
            for number, (prompt, lengths) in enumerate(groups)
            for length in lengths
        ]
        for batch, _ in pack(items, 2, WIDTH):
            for ends, parents in zip(batch.ends, batch.parents, strict=True):
                if without_first_tokens:  # This is how a multi-token layer sees the row.
                    ends = np.where(parents < 0, np.arange(WIDTH, dtype=np.int32) + 1, ends)
                    parents = np.where((parents < 0) | (parents[parents] < 0), -1, parents)
                np.testing.assert_array_equal(pairs_in_pieces(ends), seen_by_ancestry(parents, window))

    check()


@pytest.mark.parametrize("window", [None, 128, CHECKED_WIDTH // 8])
def test_the_checked_rows_use_every_shape_and_several_batches_of_one(window):
    kinds = kinds_for(CHECKED_WIDTH, window, 128)
    cut_row = jax.jit(lambda ends: cut(ends, kinds))
    rows = [jax.device_get(cut_row(row.ends)) for row in checked_rows(CHECKED_WIDTH)]
    assert any(is_alone.any() for _, is_alone in rows)
    for number, kind in enumerate(kinds):
        most = np.max([np.diff(all_pieces[number].bounds) for all_pieces, _ in rows], 0)
        assert most.all()
        assert most[0] > kind.shapes[0].batch


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"value_width": 12},
        repeat({"window": 16}),
        repeat({"sinks": True, "key_heads": 1}),
        repeat({"key_width": 192, "value_width": 128, "scale": 0.07, "key_heads": 4}),
    ],
)
def test_values_and_gradients_are_those_of_the_formula_on_every_kind_of_row(monkeypatch, changes):
    stand_in_for_cudnn(monkeypatch)
    assert trial_of(SPEC._replace(**changes)).deviation(cudnn(8)) < 1e-5


@pytest.mark.matrix
@pytest.mark.slow
def test_rounding_to_bfloat16_passes_the_check_with_room_to_spare(monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    trial = trial_of(SPEC._replace(key_width=128, value_width=128, scale=0.09), "bfloat16")
    assert 0 < trial.deviation(cudnn(32)) < trial.tolerance / 4


@pytest.mark.matrix
@pytest.mark.slow
def test_the_trainers_gradient_is_that_of_plain_attention(monkeypatch, make_trainer, make_samples):
    stand_in_for_cudnn(monkeypatch)
    kernel = cudnn(64)
    fused = make_trainer("qwen3", mesh={"fsdp": 2, "tensor": 2}, remat="attention", options={"kernels": [kernel]})
    assert fused.plan.runtime.kernel is kernel
    plain = make_trainer("qwen3", fused_attention=False)
    assert_same(*(policy_gradient(each, make_samples("qwen3")).gradient for each in (fused, plain)))


def test_only_a_row_that_one_sequence_nearly_fills_is_computed_whole():
    plan = jax.jit(partial(cudnn().plan, SPEC))
    groups = [[(1, [100])], [(9, [85])], [(9, [70])], [(9, [85, 2])], [(1, [95]), (2, [2])]]
    assert [bool(plan(*packed_rows(each, 100)).is_plain) for each in groups] == [True, True, False, False, False]


def test_it_steps_aside_for_context_shards():
    choice = choose_attention(trial_of(SPEC, context=2, given=(cudnn(),)))
    assert choice == (None, ["cuDNN attention failed: it needs whole rows, and trainer.mesh.context divides them"])


@pytest.mark.parametrize(("window", "kinds", "width"), [(None, 2, 4096), repeat(512, 3, 4096), repeat(None, 2, 2501)])
def test_on_gpus_it_lowers_to_cudnns_calls_with_each_devices_heads_and_the_lengths(monkeypatch, window, kinds, width):
    pretend_to_have_an_h100(monkeypatch)
    spec = AttentionSpec(16, 8, key_width=192, value_width=128, scale=0.07, window=window)
    mesh = arrange(MeshShape(1, 2, 1, 1)._replace(tensor=2), jax.devices())
    inputs = [jax.ShapeDtypeStruct((2, width, *shape), "bfloat16") for shape in [(16, 192), (8, 192), (8, 128)]]
    gradient = jax.grad(lambda ends, *inputs: attention_for(spec, ends, ends, mesh, cudnn())(*inputs).sum(), (1, 2, 3))
    traced = jax.jit(gradient).trace(jax.ShapeDtypeStruct((2, width), "int32"), *inputs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()

    def described(call):
        mask, length = re.search(r"mask_type\\22: \\22(\w+).*sliding_window_length\\22: (\d+)", call).groups()
        operands = re.findall(r"tensor<(\w+)>", re.search(r": \((.*?)\) ->", call)[1])
        return "Backward" in call, mask, int(length), *operands

    expected = set()
    assert len(kinds_for(width, window, 128)) == kinds
    for kind in kinds_for(width, window, 128):
        for batch, queries, keys in kind.shapes:
            mask = "PADDING_CAUSAL" if kind.causal else "PADDING", kind.window if (kind.window or keys) < keys else 0
            arrays = f"{batch}x{queries}x8x192xbf16", f"{batch}x{keys}x4x192xbf16", f"{batch}x{keys}x4x128xbf16"
            lengths, output = [f"{batch}xi32"] * 2, f"{batch}x{queries}x8x128xbf16"
            expected.add((False, *mask, *arrays, *lengths))
            expected.add((True, *mask, *arrays, f"{batch}x8x{queries}xf32", output, output, *lengths))
    assert {described(line) for line in text.splitlines() if "__cudnn$fmhaSoftmax" in line} == expected
