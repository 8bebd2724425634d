"""Flash attention for NVIDIA GPUs, in Pallas. It visits only the blocks in which some query sees some key.

Each program holds one large block, of queries or of keys, and loops over small blocks of the other kind. Scores are
kept in base 2. The backward pass is two kernels without atomics, so its result is the same every time.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import RESIDUAL, Kernel, Row, pad_axis

# The score of a masked key. It is finite, so that a query which sees nothing in its first blocks gives no NaN.
MASKED = -1e30
# How much of a block of keys a block of queries sees.
ALL_SEEN, SOME_SEEN, NONE_SEEN = 0, 1, 2
# A `Tiling` is meant for heads of up to this width.
USUAL_WIDTH = 128
# Triton multiplies no matrices with a shorter side.
LEAST_BLOCK = 16


class Tiling(NamedTuple):
    """The sizes of the held and the looped blocks in tokens, and Triton's launch options."""

    held: int = 128
    looped: int = 64
    warps: int = 8
    stages: int = 3
    interpret: bool = False

    def for_width(self, width: int) -> "Tiling":
        """Shorten the blocks for wider heads than usual, so that they take no more shared memory."""
        if width <= USUAL_WIDTH:
            return self
        held, looped = (max(size * USUAL_WIDTH // width, LEAST_BLOCK) for size in (self.held, self.looped))
        return self._replace(held=held, looped=looped)


class Visits(NamedTuple):
    """Which looped blocks each held block visits."""

    order: Any
    """The looped blocks' numbers: first those that need no mask, and then those that do."""
    counts: Any
    """How many need no mask, and how many are visited in all."""
    ends: Any
    columns: Any
    """The queries' places in the row."""
    positions: Any
    """The keys' positions in their sequences, or None without a window."""
    window_starts: Any
    """The first position in each query's window, or None without a window."""


def visits(tiling: Tiling, row: Row, window: int | None) -> tuple[Visits, Visits]:
    """Plan the visits of the kernels that hold queries, and of the kernel that holds keys.

    With a window, a block in which one sequence or response ends and the next begins may get needless visits.
    """
    ends, columns = row.ends, row.columns
    positions = window_starts = None
    if window is not None:
        positions = row.positions
        window_starts = positions.at[columns].get(mode="clip") - (window - 1)

    def visibility(queries: int, keys: int) -> Array:
        """Classify each pair of blocks of these sizes, as [query blocks, key blocks]."""
        first_query = columns[::queries, None]
        last_query = columns[queries - 1 :: queries, None]
        first_key = jnp.arange(0, len(ends), keys)
        block_ends = ends.reshape(-1, keys)
        some_seen = (first_key <= last_query) & (first_query < block_ends.max(1))
        all_seen = (first_key + keys - 1 <= first_query) & (last_query < block_ends.min(1))
        if positions is not None and window_starts is not None:
            block_positions = positions.reshape(-1, keys)
            block_starts = window_starts.reshape(-1, queries)
            some_seen &= block_starts.min(1, keepdims=True) <= block_positions.max(1)
            all_seen &= block_starts.max(1, keepdims=True) <= block_positions.min(1)
        return jnp.where(all_seen, ALL_SEEN, jnp.where(some_seen, SOME_SEEN, NONE_SEEN))

    def ordered(seen: Array) -> Visits:
        counts = jnp.stack([(seen == ALL_SEEN).sum(1), (seen != NONE_SEEN).sum(1)], 1)
        return Visits(jnp.argsort(seen, 1), counts, ends, columns, positions, window_starts)

    return ordered(visibility(tiling.held, tiling.looped)), ordered(visibility(tiling.looped, tiling.held).T)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def _loop(plan: Visits, block: Array, size: int, step: Callable[..., Any], carry: Any) -> Any:
    """Call `step(tokens, masked, carry)` for each looped block that this held block visits."""

    def visit(masked: bool, number: Array, carry: Any) -> Any:
        return step(pl.ds(plan.order[block, number] * size, size), masked, carry)

    unmasked = plan.counts[block, 0]
    carry = jax.lax.fori_loop(0, unmasked, partial(visit, False), carry)
    return jax.lax.fori_loop(unmasked, plan.counts[block, 1], partial(visit, True), carry)


def _mask(scores: Array, plan: Visits, queries: Any, keys: Any, keys_first: bool = False) -> Array:
    query_axis, key_axis = (1, 0) if keys_first else (0, 1)
    query = jnp.expand_dims(plan.columns[queries], key_axis)
    key = jnp.expand_dims(keys.start + jnp.arange(keys.size), query_axis)
    end = jnp.expand_dims(plan.ends[keys], query_axis)
    seen = (key <= query) & (query < end)
    if plan.positions is not None:
        window_start = jnp.expand_dims(plan.window_starts[queries], key_axis)
        seen &= window_start <= jnp.expand_dims(plan.positions[keys], query_axis)
    return jnp.where(seen, scores, MASKED)


def _forward(tiling: Tiling, scale: float, plan: Visits, *refs: Any) -> None:
    q, k, v, sinks, out, log_total = refs
    block, head = pl.program_id(0), pl.program_id(1)
    held = pl.ds(block * tiling.held, tiling.held)
    key_head = jax.lax.div(head, q.shape[1] // k.shape[1])
    query = q[held, head, :]

    def step(keys: Any, masked: bool, carry: Any) -> Any:
        output, maximum, total = carry
        scores = _dot(query, k[keys, key_head, :].T) * (scale * math.log2(math.e))
        if masked:
            scores = _mask(scores, plan, held, keys)
        new_maximum = jnp.maximum(maximum, scores.max(1))
        weights = jnp.exp2(scores - new_maximum[:, None])
        rescale = jnp.exp2(maximum - new_maximum)
        output = output * rescale[:, None] + _dot(weights.astype(v.dtype), v[keys, key_head, :])
        return output, new_maximum, total * rescale + weights.sum(1)

    maximum, total = jnp.full(tiling.held, MASKED), jnp.zeros(tiling.held)
    if sinks is not None:  # A sink is a first key whose value is zero.
        maximum, total = jnp.full(tiling.held, sinks[head] * math.log2(math.e)), jnp.ones(tiling.held)
    start = jnp.zeros((tiling.held, v.shape[2]), jnp.float32), maximum, total
    output, maximum, total = _loop(plan, block, tiling.looped, step, start)
    out[held, head, :] = (output / total[:, None]).astype(out.dtype)
    log_total[head, held] = maximum + jnp.log2(total)


def _query_gradient(tiling: Tiling, scale: float, plan: Visits, *refs: Any) -> None:
    q, k, v, d_out, log_total, delta, d_q = refs
    block, head = pl.program_id(0), pl.program_id(1)
    held = pl.ds(block * tiling.held, tiling.held)
    key_head = jax.lax.div(head, q.shape[1] // k.shape[1])
    query = q[held, head, :]
    d_output = d_out[held, head, :]
    offset = log_total[head, held][:, None]
    baseline = delta[head, held][:, None]

    def step(keys: Any, masked: bool, total: Array) -> Array:
        key = k[keys, key_head, :]
        scores = _dot(query, key.T) * (scale * math.log2(math.e))
        if masked:
            scores = _mask(scores, plan, held, keys)
        d_scores = jnp.exp2(scores - offset) * (_dot(d_output, v[keys, key_head, :].T) - baseline)
        return total + _dot(d_scores.astype(key.dtype), key)

    total = _loop(plan, block, tiling.looped, step, jnp.zeros(query.shape, jnp.float32))
    d_q[held, head, :] = (total * scale).astype(d_q.dtype)


def _key_gradients(tiling: Tiling, scale: float, plan: Visits, *refs: Any) -> None:
    q, k, v, d_out, log_total, delta, d_k, d_v = refs
    block, key_head = pl.program_id(0), pl.program_id(1)
    group = q.shape[1] // k.shape[1]
    held = pl.ds(block * tiling.held, tiling.held)
    key = k[held, key_head, :]
    value = v[held, key_head, :]

    def step(head: Array, queries: Any, masked: bool, totals: Any) -> Any:
        d_key, d_value = totals
        query = q[queries, head, :]
        d_output = d_out[queries, head, :]
        scores = _dot(key, query.T) * (scale * math.log2(math.e))
        if masked:
            scores = _mask(scores, plan, queries, held, keys_first=True)
        weights = jnp.exp2(scores - log_total[head, queries][None])
        d_scores = weights * (_dot(value, d_output.T) - delta[head, queries][None])
        return d_key + _dot(d_scores.astype(query.dtype), query), d_value + _dot(weights.astype(v.dtype), d_output)

    def each_head(head: Array, totals: Any) -> Any:
        return _loop(plan, block, tiling.looped, partial(step, head), totals)

    zeros = jnp.zeros(key.shape, jnp.float32), jnp.zeros(value.shape, jnp.float32)
    d_key, d_value = jax.lax.fori_loop(key_head * group, (key_head + 1) * group, each_head, zeros)
    d_k[held, key_head, :] = (d_key * scale).astype(d_k.dtype)
    d_v[held, key_head, :] = d_value.astype(d_v.dtype)


def _launch(kernel: Callable[..., None], tiling: Tiling, scale: float, *outputs: Any) -> Callable[..., Any]:
    """Make a call with results like `outputs`, and with one program for each held block and head of the first."""
    return pl.pallas_call(
        partial(kernel, tiling, scale),
        out_shape=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outputs],
        grid=(outputs[0].shape[0] // tiling.held, outputs[0].shape[1]),
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=tiling.interpret,
        name=f"flash{kernel.__name__}",
    )


def _attend(
    tiling: Tiling, scale: float, plans: Any, q: Array, k: Array, v: Array, sinks: Array | None
) -> tuple[Array, Any]:
    totals = jax.ShapeDtypeStruct((q.shape[1], len(q)), jnp.float32)
    outputs = jax.ShapeDtypeStruct((*q.shape[:2], v.shape[2]), q.dtype)
    results = _launch(_forward, tiling, scale, outputs, totals)(plans[0], q, k, v, sinks)
    out, log_total = (checkpoint_name(each, RESIDUAL) for each in results)
    return out, (plans, q, k, v, sinks, out, log_total)


def _backward(tiling: Tiling, scale: float, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    plans, q, k, v, sinks, out, log_total = saved
    delta = (out.astype(jnp.float32) * d_out).sum(-1).T
    inputs = q, k, v, d_out, log_total, delta
    [d_q] = _launch(_query_gradient, tiling, scale, q)(plans[0], *inputs)
    d_k, d_v = _launch(_key_gradients, tiling, scale, k, v)(plans[1], *inputs)
    d_sinks = None
    if sinks is not None:
        probabilities = jnp.exp2(sinks[:, None] * math.log2(math.e) - log_total)
        d_sinks = -(probabilities * delta).sum(1)
    return None, d_q, d_k, d_v, d_sinks


_differentiable = jax.custom_vjp(lambda *inputs: _attend(*inputs)[0], nondiff_argnums=(0, 1))
_differentiable.defvjp(_attend, _backward)


def _padded_width(spec: AttentionSpec) -> int:
    """Return the width of the keys or of the values, whichever is greater, after padding."""
    return pl.next_power_of_2(max(spec.key_width, spec.value_width))


def flash(tiling: Tiling) -> Kernel:
    """Make the kernel with this tiling."""

    def plan(spec: AttentionSpec, row: Row) -> tuple[Visits, Visits]:
        return visits(tiling.for_width(_padded_width(spec)), row, spec.window)

    def attend(
        spec: AttentionSpec, plans: Any, query: Array, key: Array, value: Array, sinks: Array | None = None
    ) -> Array:
        # The sides of Triton's arrays are powers of two.
        padded = [
            pad_axis(each, -1, max(pl.next_power_of_2(each.shape[-1]), LEAST_BLOCK)) for each in (query, key, value)
        ]
        sinks = None if sinks is None else sinks.astype(jnp.float32)
        output = _differentiable(tiling.for_width(_padded_width(spec)), spec.scale, plans, *padded, sinks)
        return output[..., : spec.value_width]

    return Kernel(f"flash attention with blocks of {tiling.held} in {tiling.stages} stages", tiling.held, plan, attend)
