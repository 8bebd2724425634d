"""Attention for a CPU, as loops that XLA compiles. They visit only the tiles in which some query sees some key.

A packed row of short samples has few such tiles, and a tile's scores stay in the processor's cache.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float, Int

from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import RESIDUAL, Kernel, Row, visible

BLOCK = 64
# In a narrower row there is too little to skip to repay the longer compilation.
LEAST_WIDTH = 384
# The score of a key that the query does not see. It is finite, so that a difference of two is never NaN.
HIDDEN = -1e30

# The queries of all heads that share a key head are rows of one matrix.
Blocks = Float[Array, "blocks kv_heads rows width"]


class Plan(NamedTuple):
    row: Row
    order: Int[Array, "query_blocks key_blocks"]
    """For each block of queries, the blocks of keys, with those that it must visit first."""
    visits: Int[Array, "query_blocks"]
    """How many blocks of keys each block of queries must visit."""


def _plan(spec: AttentionSpec, row: Row) -> Plan:
    columns = row.columns.reshape(-1, BLOCK)
    has_begun = jnp.arange(0, len(row.ends), BLOCK) <= columns[:, -1:]
    has_not_ended = columns[:, :1] < row.ends.reshape(-1, BLOCK).max(-1)
    needed = has_begun & has_not_ended
    return Plan(row, jnp.argsort(~needed, -1), needed.sum(-1))


def _scores(spec: AttentionSpec, row: Row, queries: Array, keys: Array, query: Array, key: Array) -> Array:
    """Return the scores of the blocks with the numbers `queries` and `keys`, as [kv_heads, rows, keys]."""
    row = row._replace(columns=row.columns.reshape(-1, BLOCK)[queries])
    seen = visible(row, spec.window, keys * BLOCK + jnp.arange(BLOCK))
    return jnp.where(jnp.tile(seen, (query.shape[1] // BLOCK, 1)), query @ key.mT * spec.scale, HIDDEN)


def _forward(spec: AttentionSpec, plan: Plan, query: Blocks, key: Blocks, value: Blocks, sinks: Blocks) -> Any:
    """Compute the softmax online. `sinks` has the score of a further key for each row, whose value is zero."""

    def attend_block(inputs: Any) -> tuple[Array, Array]:
        queries, query, sinks = inputs

        def add_tile(visit: Array, sums: Any) -> Any:
            maximum, total, output = sums
            keys = plan.order[queries, visit]
            scores = _scores(spec, plan.row, queries, keys, query, key[keys])
            new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_maximum)
            decay = jnp.exp(maximum - new_maximum)
            return new_maximum, decay * total + weights.sum(-1, keepdims=True), decay * output + weights @ value[keys]

        start = sinks, jnp.ones_like(sinks), jnp.zeros((*query.shape[:-1], value.shape[-1]))
        maximum, total, output = jax.lax.fori_loop(0, plan.visits[queries], add_tile, start)
        return output / total, maximum + jnp.log(total)

    results = jax.lax.map(attend_block, (jnp.arange(len(query)), query, sinks))
    output, log_total = checkpoint_name(results, RESIDUAL)
    return output, (plan, query, key, value, sinks, output, log_total)


def _backward(spec: AttentionSpec, saved: Any, d_output: Blocks) -> tuple[Array | None, ...]:
    plan, query, key, value, sinks, output, log_total = saved
    mean_d_weight = (output * d_output).sum(-1, keepdims=True)

    def add_block(sums: Any, inputs: Any) -> Any:
        queries, query, d_output, log_total, mean_d_weight = inputs
        # XLA is slow at a batch of products whose left side is transposed. So these two are transposed outside the
        # loop, which sums the transposed gradients of the keys and values.
        query_transposed, d_output_transposed = query.mT, d_output.mT

        def add_tile(visit: Array, gradients: Any) -> Any:
            d_query, d_key, d_value = gradients
            keys = plan.order[queries, visit]
            weights = jnp.exp(_scores(spec, plan.row, queries, keys, query, key[keys]) - log_total)
            d_scores = weights * (d_output @ value[keys].mT - mean_d_weight) * spec.scale
            d_key = _added(d_key, keys, query_transposed @ d_scores)
            d_value = _added(d_value, keys, d_output_transposed @ weights)
            return d_query + d_scores @ key[keys], d_key, d_value

        d_query, *sums = jax.lax.fori_loop(0, plan.visits[queries], add_tile, (jnp.zeros_like(query), *sums))
        return sums, d_query

    blocks = jnp.arange(len(query)), query, d_output, log_total, mean_d_weight
    (d_key, d_value), d_query = jax.lax.scan(add_block, [jnp.zeros_like(key.mT), jnp.zeros_like(value.mT)], blocks)
    return None, d_query, d_key.mT, d_value.mT, -jnp.exp(sinks - log_total) * mean_d_weight


def _added(blocks: Array, number: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[number] + part, number, 0)


_differentiable = jax.custom_vjp(lambda *inputs: _forward(*inputs)[0], nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward)


def _to_blocks(x: Float[Array, "tokens heads width"], kv_heads: int) -> Blocks:
    by_head = x.astype(jnp.float32).reshape(-1, BLOCK, *x.shape[1:]).swapaxes(1, 2)
    return by_head.reshape(len(by_head), kv_heads, -1, x.shape[-1])


def _attend(spec: AttentionSpec, plan: Plan, query: Array, key: Array, value: Array, sinks: Any = HIDDEN) -> Array:
    tokens, heads, _ = query.shape
    sinks = jnp.broadcast_to(sinks, (tokens, heads))[..., None]
    output = _differentiable(spec, plan, *map(partial(_to_blocks, kv_heads=key.shape[1]), (query, key, value, sinks)))
    by_token = output.reshape(len(output), heads, BLOCK, -1).swapaxes(1, 2)
    return by_token.reshape(tokens, heads, -1).astype(query.dtype)


TILED = Kernel("tiled attention", BLOCK, _plan, _attend, least_width=LEAST_WIDTH)
