"""Flash attention for TPUs, in Pallas. Its grid has one step for each pair of blocks in which a query sees a key.

JAX's splash attention needs a stored mask for a shared prompt, and its grid has a fixed size. Here the grid is as long
as the row needs, and each step works out its mask from a few numbers for each token.

Each kernel holds one block, of queries or of keys, while it loops over blocks of the other kind. Scores are
[held tokens, looped tokens]. Arrays are [heads, tokens, width].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import RESIDUAL, Kernel, Row, visible

# The width of a TPU's vector registers. A number for each held token is repeated across it.
LANES = 128
# The score of a sink that takes no weight. A masked key scores far less, so a query that sees no key gets zeros.
NO_SINK = -1e30
MASKED = -1e38
# A pair of blocks is one number, since a TPU has little scalar memory. Its low bits are the looped block.
LOOPED_BITS = 16


class Visits(NamedTuple):
    """The steps of a kernel's grid."""

    pairs: Array
    """The pair of blocks of each step, in order of the held block. Only the first `steps` are used."""
    steps: Array
    is_visited: Array
    """Whether each held token is in any pair. The kernel writes nothing for the others."""


class Plan(NamedTuple):
    holding_queries: Visits
    holding_keys: Visits
    queries: dict[str, Array]
    """What the mask needs to know of each query."""
    keys: dict[str, Array]
    """The same of each key."""


def _visits(is_live: Array, block: int) -> Visits:
    held, looped = jnp.nonzero(is_live, size=is_live.size)
    return Visits(held << LOOPED_BITS | looped, is_live.sum(), is_live.any(1).repeat(block))


def _plan(block: int, spec: AttentionSpec, row: Row) -> Plan:
    def live_blocks(columns: Array) -> Array:
        is_seen = visible(row._replace(columns=columns), spec.window).any(0)
        return is_seen.reshape(-1, block).any(1)

    is_live = jax.lax.map(live_blocks, row.columns.reshape(-1, block))
    queries = {"column": row.columns}
    keys = {"column": jnp.arange(len(row.ends)), "end": row.ends}
    if spec.window is not None:
        queries["window_start"] = row.positions.at[row.columns].get(mode="clip") - (spec.window - 1)
        keys["position"] = row.positions
    return Plan(_visits(is_live, block), _visits(is_live.T, block), queries, keys)


def _held(pair: Array) -> Array:
    return pair >> LOOPED_BITS


def _looped(pair: Array) -> Array:
    return pair & (2**LOOPED_BITS - 1)


def _in_lanes(x: Array) -> Array:
    return jnp.broadcast_to(x[..., None], (*x.shape, LANES))


def _widened(x: Array, width: int) -> Array:
    """Repeat [tokens, LANES] to [tokens, width]."""
    return jnp.tile(x, (1, pl.cdiv(width, LANES)))[:, :width]


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _dot_transposed(a: Array, b: Array) -> Array:
    return jax.lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _masked(scores: Array, queries: dict[str, Any], keys: dict[str, Any]) -> Array:
    """Apply the rule of `visible` to one block of scores."""

    def spread(numbers: Any) -> Array:
        is_looped = numbers.shape[0] == 1
        return jnp.broadcast_to(numbers[...], scores.shape) if is_looped else _widened(numbers[...], scores.shape[1])

    column = spread(queries["column"])
    is_seen = (spread(keys["column"]) <= column) & (column < spread(keys["end"]))
    if "position" in keys:
        is_seen &= spread(queries["window_start"]) <= spread(keys["position"])
    return jnp.where(is_seen, scores, MASKED)


def _first_and_last(pairs: Any) -> tuple[Array, Array]:
    """Say whether this step is the first, and whether it is the last, that holds its block."""
    step, last_step = pl.program_id(1), pl.num_programs(1) - 1
    held = _held(pairs[step])
    is_first = (step == 0) | (_held(pairs[jnp.maximum(step - 1, 0)]) != held)
    is_last = (step == last_step) | (_held(pairs[jnp.minimum(step + 1, last_step)]) != held)
    return is_first & (pl.program_id(2) == 0), is_last & (pl.program_id(2) == pl.num_programs(2) - 1)


def _forward_kernel(pairs: Any, mask: Any, inputs: Any, outputs: Any, scratch: Any) -> None:
    query, key, value, sink = inputs
    output, log_total = outputs
    mixed, greatest, total = scratch
    is_first, is_last = _first_and_last(pairs)

    @pl.when(is_first)
    def start_with_the_sink() -> None:
        mixed[...] = jnp.zeros_like(mixed)
        greatest[...] = jnp.broadcast_to(sink[...], greatest.shape)
        total[...] = jnp.ones_like(total)

    scores = _masked(_dot_transposed(query[...], key[...]), *mask)
    new_greatest = jnp.maximum(greatest[...], scores.max(1, keepdims=True))
    weights = jnp.exp(scores - _widened(new_greatest, scores.shape[1]))
    decay = jnp.exp(greatest[...] - new_greatest)
    greatest[...] = new_greatest
    total[...] = decay * total[...] + weights.sum(1, keepdims=True)
    mixed[...] = _widened(decay, mixed.shape[1]) * mixed[...] + _dot(weights, value[...])

    @pl.when(is_last)
    def write() -> None:
        output[...] = (mixed[...] * _widened(1 / total[...], mixed.shape[1])).astype(output.dtype)
        log_total[...] = greatest[...] + jnp.log(total[...])


def _add_up(pairs: Any, outputs: Any, sums: Any, terms: Sequence[Array]) -> None:
    """Sum each of the `terms` in float32 over the steps that hold one block, and then write the sums."""
    is_first, is_last = _first_and_last(pairs)

    @pl.when(is_first)
    def clear() -> None:
        for each in sums:
            each[...] = jnp.zeros_like(each)

    for each, term in zip(sums, terms, strict=True):
        each[...] += term

    @pl.when(is_last)
    def write() -> None:
        for output, each in zip(outputs, sums, strict=True):
            output[...] = each[...].astype(output.dtype)


def _query_gradient_kernel(pairs: Any, mask: Any, inputs: Any, outputs: Any, sums: Any) -> None:
    query, key, value, d_output, log_total, mean_d_weight = inputs
    scores = _masked(_dot_transposed(query[...], key[...]), *mask)
    weights = jnp.exp(scores - jnp.expand_dims(log_total[0], -1))
    d_weights = _dot_transposed(d_output[...], value[...])
    d_scores = weights * (d_weights - jnp.expand_dims(mean_d_weight[0], -1))
    _add_up(pairs, outputs, sums, [_dot(d_scores, key[...])])


def _key_gradient_kernel(pairs: Any, mask: Any, inputs: Any, outputs: Any, sums: Any) -> None:
    query, key, value, d_output, log_total, mean_d_weight = inputs
    scores = _masked(_dot_transposed(key[...], query[...]), *mask)
    weights = jnp.exp(scores - log_total[...])
    d_weights = _dot_transposed(value[...], d_output[...])
    d_scores = weights * (d_weights - mean_d_weight[...])
    _add_up(pairs, outputs, sums, [_dot(d_scores, query[...]), _dot(weights, d_output[...])])


class _Grid(NamedTuple):
    """The grid of one kernel: the held heads, the visits, and the looped heads that belong to one held head."""

    block: int
    interpret: Any
    plan: Plan
    query_heads: int
    key_heads: int
    holds_keys: bool = False

    @property
    def group(self) -> int:
        return self.query_heads // self.key_heads

    def query_at(self, head: Array, step: Array, member: Array, pairs: Any) -> tuple[Array, Array]:
        """Return the head and the block of one step's queries."""
        if self.holds_keys:
            return head * self.group + member, _looped(pairs[step])
        return head, _held(pairs[step])

    def key_at(self, head: Array, step: Array, member: Array, pairs: Any) -> tuple[Array, Array]:
        """Return the head and the block of one step's keys."""
        if self.holds_keys:
            return head, _held(pairs[step])
        return jax.lax.div(head, self.group), _looped(pairs[step])

    def vectors(self, at: Callable[..., Any], x: Any) -> pl.BlockSpec:
        """Take one block from [heads, tokens, width]."""
        return pl.BlockSpec((None, self.block, x.shape[2]), lambda *step: (*at(*step), 0))

    def query_numbers(self) -> pl.BlockSpec:
        """Take one block from [heads, 1, queries]."""

        def index(*step: Any) -> tuple[Array, int, Array]:
            head, block = self.query_at(*step)
            return head, 0, block

        return pl.BlockSpec((None, 1, self.block), index)

    def mask_operand(self, numbers: dict[str, Array], is_held: bool) -> tuple[dict[str, Array], dict[str, Any]]:
        """Lay the numbers of held tokens down the scores' rows, or those of looped tokens along their columns."""
        if is_held:
            spec = pl.BlockSpec((self.block, LANES), lambda head, step, member, pairs: (_held(pairs[step]), 0))
        else:
            spec = pl.BlockSpec((1, self.block), lambda head, step, member, pairs: (0, _looped(pairs[step])))
        arrays = {name: _in_lanes(x) if is_held else x[None] for name, x in numbers.items()}
        return arrays, dict.fromkeys(numbers, spec)

    def run(
        self,
        kernel: Callable[..., None],
        inputs: Sequence[Array],
        other_specs: Sequence[pl.BlockSpec],
        outputs: Sequence[Any],
        scratch_widths: Sequence[int],
    ) -> list[Array]:
        """Run `kernel` on queries, keys, values and other inputs. Its outputs belong to the held tokens."""
        visits = self.plan.holding_keys if self.holds_keys else self.plan.holding_queries
        held_at = self.key_at if self.holds_keys else self.query_at
        held_heads, members = (self.key_heads, self.group) if self.holds_keys else (self.query_heads, 1)
        queries, queries_specs = self.mask_operand(self.plan.queries, is_held=not self.holds_keys)
        keys, keys_specs = self.mask_operand(self.plan.keys, is_held=self.holds_keys)
        query, key, value, *_ = inputs
        specs = [self.vectors(self.query_at, query), self.vectors(self.key_at, key), self.vectors(self.key_at, value)]
        results = pl.pallas_call(
            kernel,
            out_shape=[[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs]],
            grid_spec=tpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(held_heads, visits.steps, members),
                in_specs=[[queries_specs, keys_specs], [*specs, *other_specs]],
                out_specs=[[self.vectors(held_at, each) for each in outputs]],
                scratch_shapes=[[tpu.VMEM((self.block, width), jnp.float32) for width in scratch_widths]],
            ),
            compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
            interpret=self.interpret,
        )(visits.pairs, [queries, keys], list(inputs))
        return [jnp.where(visits.is_visited[:, None], each, 0) for each in results[0]]


def _forward(
    block: int, interpret: Any, plan: Plan, query: Array, key: Array, value: Array, sinks: Array
) -> tuple[Array, tuple[Any, ...]]:
    grid = _Grid(block, interpret, plan, len(query), len(key))
    heads, tokens, _ = query.shape
    outputs = [
        jax.ShapeDtypeStruct((heads, tokens, value.shape[2]), query.dtype),
        jax.ShapeDtypeStruct((heads, tokens, LANES), jnp.float32),
    ]
    sink_spec = pl.BlockSpec((None, 1, LANES), lambda head, *_: (head, 0, 0))
    inputs = query, key, value, _in_lanes(sinks[:, None])
    output, log_total = grid.run(_forward_kernel, inputs, [sink_spec], outputs, [value.shape[2], LANES, LANES])
    output, log_total = checkpoint_name((output, log_total[..., 0]), RESIDUAL)
    return output, (plan, query, key, value, sinks, output, log_total)


def _backward(block: int, interpret: Any, residuals: tuple[Any, ...], d_output: Array) -> tuple[Any, ...]:
    plan, query, key, value, sinks, output, log_total = residuals
    mean_d_weight = (output.astype(jnp.float32) * d_output).sum(2)
    inputs = query, key, value, d_output, log_total[:, None], mean_d_weight[:, None]

    def gradients(kernel: Callable[..., None], of: Sequence[Array], holds_keys: bool) -> list[Array]:
        grid = _Grid(block, interpret, plan, len(query), len(key), holds_keys)
        specs = grid.vectors(grid.query_at, d_output), grid.query_numbers(), grid.query_numbers()
        return grid.run(kernel, inputs, specs, of, [each.shape[2] for each in of])

    [d_query] = gradients(_query_gradient_kernel, [query], holds_keys=False)
    d_key, d_value = gradients(_key_gradient_kernel, [key, value], holds_keys=True)
    # A sink's weight is at most 1. The limit matters only to queries that no step visits, whose `log_total` is 0.
    sink_weights = jnp.exp(jnp.minimum(sinks[:, None] - log_total, 0))
    return None, d_query, d_key, d_value, -(sink_weights * mean_d_weight).sum(1)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(block: int, interpret: Any, plan: Plan, query: Array, key: Array, value: Array, sinks: Array) -> Array:
    output, _ = _forward(block, interpret, plan, query, key, value, sinks)
    return output


_attention.defvjp(_forward, _backward)


def tpu_flash(block: int = 512, interpret: Any = False) -> Kernel:
    """Make the kernel for blocks of this many tokens, which must be a multiple of `LANES`."""

    def attend(
        spec: AttentionSpec, plan: Plan, query: Array, key: Array, value: Array, sinks: Array | None = None
    ) -> Array:
        scaled = (query.astype(jnp.float32) * spec.scale).astype(query.dtype)
        heads_first = [each.swapaxes(0, 1) for each in (scaled, key, value)]
        sinks = jnp.full(query.shape[1], NO_SINK) if sinks is None else sinks
        return _attention(block, interpret, plan, *heads_first, sinks.astype(jnp.float32)).swapaxes(0, 1)

    return Kernel("flash attention for TPUs", block, partial(_plan, block), attend)
