"""Work is counted from the packed arrays, as `benchmarks.balance` does, and not by the code that evens it out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.balance import MODELS, count_rows, items_of, microbatches, shard_visits, slowest_over_mean
from benchmarks.workloads import uneven_responses
from bridge.models.layer_kind import AttentionSpec
from tests.support.tiers import repeat
from trainer_jax.balancing import Pieces, deal_blocks, even_rows
from trainer_jax.kernels.attention import Kernel, attention_for, blockwise
from trainer_jax.kernels.gpu.flash import Tiling, flash, visits
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange

WIDTH = 16384
SPEC = AttentionSpec(query_heads=2, key_heads=1, key_width=16, value_width=8, scale=0.25)


@pytest.fixture(scope="module")
def uneven():
    return items_of(uneven_responses(64))


def context_mesh(shards):
    return arrange(MeshShape(1, 1, shards, 1), jax.devices())


# The columns are those of first fit alone: five micro-batches and a quarter, and three quarters of one.
@pytest.mark.parametrize(("devices", "limit", "columns"), [(8, 1.05, 5.25 * WIDTH), (64, 1.15, 0.75 * WIDTH)])
def test_rows_have_even_work_without_more_padding(uneven, devices, limit, columns):
    counts = count_rows(microbatches(uneven, devices, WIDTH))
    assert counts.widths.sum() == devices * columns
    assert counts.tokens.sum() < 1.03 * count_rows(microbatches(uneven, 1, WIDTH)).tokens.sum()
    assert slowest_over_mean(counts.pairs) < 1.15
    for per_token, per_pair in MODELS.values():
        assert slowest_over_mean(per_token * counts.tokens + per_pair * counts.pairs) <= limit
        assert slowest_over_mean(per_token * counts.widths + per_pair * counts.pairs) <= limit


def test_a_group_spreads_over_idle_rows_unless_they_would_mostly_copy_its_prompt():
    def tokens_by_row(prompt, response):
        items = items_of([([1] * prompt, [[2] * response] * 4)])
        return count_rows(microbatches(items, 4, 128)).tokens.tolist()

    assert tokens_by_row(prompt=6, response=20) == [[25] * 4]
    assert tokens_by_row(prompt=21, response=5) == [[40, 0, 0, 0]]


@given(st.lists(st.tuples(*map(st.integers, (0, 1, 0), (3, 50, 4))), min_size=1, max_size=20), st.integers(0, 30))
def test_no_row_overflows_with_its_copies_of_prefixes(pieces, spare):
    rows, tokens, prefixes = np.array(pieces).T
    prefix_tokens = np.array([0, 1, 7, 20, 60])

    def widest(rows):
        return max(tokens[rows == row].sum() + prefix_tokens[np.unique(prefixes[rows == row])].sum() for row in rows)

    width = widest(rows) + spare
    sizes, prefix_sizes = (np.stack([each, 500 * each**2], 1) for each in (tokens, prefix_tokens))
    assert widest(even_rows(Pieces(rows, sizes, prefixes, prefix_sizes), 4, width)) <= width


@pytest.mark.parametrize("block", [128, 512])
def test_context_shards_visit_even_numbers_of_blocks(uneven, block):
    for rows in [batch.ends[0] for batch in microbatches(uneven, 1, WIDTH)], [np.full(WIDTH, WIDTH)]:
        contiguous, dealt = (np.array([shard_visits(ends, block, 8, deal) for ends in rows]) for deal in (False, True))
        assert slowest_over_mean(dealt) <= 1.1 < slowest_over_mean(contiguous)
        assert dealt.sum() == contiguous.sum()


@given(st.integers(1, 8), st.integers(1, 11), st.randoms(use_true_random=True))
def test_each_device_is_dealt_one_block_of_each_round(devices, rounds, random):
    width = 2 * devices * rounds
    ends = np.array([random.randint(column + 1, min(column + 9, width)) for column in range(width)])
    dealt = deal_blocks(ends, np.arange(0, width, 2), 2, None, devices)
    assert np.sort(dealt, 0).T.ravel().tolist() == list(range(devices * rounds))


def test_attention_gives_each_shard_the_visits_that_the_benchmark_counts(uneven):
    def plan(spec, row):
        return visits(Tiling(128, 128), row, None)[0].counts[:, 1].sum(), jnp.zeros(len(row.columns))

    def attend(spec, plan, query, key, value):
        """Return the shard's visits in the feature that has the shard's number."""
        total, zeros = plan
        return zeros[:, None, None] + total * (jnp.arange(8) == jax.lax.axis_index("context"))

    @jax.jit
    def by_shard(ends):
        ones = jnp.ones((1, WIDTH, 1, 8))
        return attention_for(SPEC, ends, ends, context_mesh(8), Kernel("counting", 128, plan, attend))(ones, ones, ones)

    ends = microbatches(uneven[:64], 1, WIDTH)[0].ends
    assert np.max(np.asarray(by_shard(ends)), (0, 1, 2)).tolist() == shard_visits(ends[0], 128, 8, dealt=True).tolist()


# A shard has fewer blocks than there are shards, or more, or a last block that is not whole.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shards", "queries", "window"),
    [(8, 24, None), (4, 45, 50), repeat(4, 64, None), repeat(3, 37, None), repeat(8, 80, None), repeat(2, 56, None)],
)
def test_dealt_queries_give_the_values_and_gradients_of_one_device(shards, queries, window):
    width, spec = shards * queries, SPEC._replace(window=window, sinks=True)
    groups = [([1] * 20, [[2] * (width // 2), [3] * 9]), ([4] * 3, [[5] * (width // 2 - 36)])]
    [batch] = microbatches(items_of(groups), 1, width)
    assert batch.ends.shape == (1, width)
    random = np.random.default_rng(0)
    shapes = [(1, width, 2, 8), (1, width, 2, 16), (1, width, 1, 16), (1, width, 1, 8), (2,)]
    arrays = [random.normal(size=shape).astype("float32") for shape in shapes]

    def both_passes(mesh, kernel, ends, positions, d_output, *inputs):
        output, backward = jax.vjp(attention_for(spec, ends, positions, mesh, kernel), *inputs)
        return output, *backward(d_output)

    run = jax.jit(both_passes, static_argnums=(0, 1))
    found = run(context_mesh(shards), flash(Tiling(8, 8, interpret=True)), batch.ends, batch.positions, *arrays)
    for each, wanted in zip(found, run(context_mesh(1), None, batch.ends, batch.positions, *arrays), strict=True):
        np.testing.assert_allclose(each, wanted, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("shards", "window", "skips", "exchanges"),
    [(4, None, True, 2), (4, 100, True, 2), (4, 32, True, 0), (4, None, False, 0), (1, None, True, 0)],
)
def test_queries_travel_only_where_their_work_is_uneven(shards, window, skips, exchanges):
    def forward(ends, x):
        kernel = blockwise(8)._replace(skips_blocks=skips)
        return attention_for(SPEC._replace(window=window), ends, ends, context_mesh(shards), kernel)(x, x, x)

    traced = jax.make_jaxpr(forward)(np.ones((1, 128), "int32"), np.ones((1, 128, 1, 16), "float32"))
    assert str(traced).count("all_to_all") == exchanges
