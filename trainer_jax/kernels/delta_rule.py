"""The gated delta rule over packed rows, in chunks, so that time and memory are linear in the row.

Each head has a state S of [key width, value width]. A token takes the state of its parent, which is the token before
it in its own sequence, and computes

    S = exp(log_decay) * S
    S = S + outer(key, write),  where write = strength * (value - key @ S)
    output = query @ S

Within a chunk, one triangular system gives every token's `write` at once (Yang et al., "Gated Delta Networks", 2024).
Only the states pass from chunk to chunk.

Sequences may start anywhere in a chunk, so packing needs no padding for this. Two states are carried: that of the last
column, and that of the last shared prefix, from which each of the prefix's responses continues.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bridge.models.gated_delta import CHUNK

_exact_product = partial(jnp.matmul, precision="highest")


class Chunks(NamedTuple):
    """How the tokens of each chunk depend on each other, and on the two carried states."""

    ancestors: Bool[Array, "chunks rows token earlier"]
    """Whether `earlier` is `token` itself, or comes before it in its sequence."""
    sources: Bool[Array, "chunks rows state token"]
    """The carried state from which the token's sequence entered the chunk. One that starts in the chunk has none."""
    handed_on: Bool[Array, "chunks rows state token"]
    """The token whose state becomes this carried state. If there is none, the carried state stays as it is."""


def _in_chunks(x: Array, fill: int = 0) -> Array:
    """Rearrange [rows, tokens, ...] as [chunks, rows, CHUNK, ...]. The last chunk is filled up with `fill`."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % CHUNK), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
    return x.reshape(len(x), -1, CHUNK, *x.shape[2:]).swapaxes(0, 1)


def plan_chunks(parents: Int[Array, "rows tokens"], ends: Int[Array, "rows tokens"]) -> Chunks:
    """Work out the dependencies of a micro-batch's tokens from its `parents` and `ends`."""
    rows, tokens = parents.shape
    branches_off = (parents >= 0) & (parents != jnp.arange(tokens) - 1)
    ends_a_prefix = jnp.zeros((rows, tokens), bool).at[jnp.arange(rows)[:, None], parents].max(branches_off)

    parents, ends, ends_a_prefix = _in_chunks(parents, -1), _in_chunks(ends), _in_chunks(ends_a_prefix)
    place = jnp.arange(CHUNK)
    first_column = CHUNK * jnp.arange(len(parents))[:, None, None]
    ancestors = (place <= place[:, None]) & ((first_column + place)[..., None] < ends[..., None, :])

    has_parent = parents >= 0
    enters = jnp.stack([has_parent & (parents == first_column - 1), has_parent & (parents < first_column - 1)], 2)
    sources = (ancestors[:, :, None] & enters[:, :, :, None]).any(-1)

    last_prefix_end = jnp.where(ends_a_prefix, place, -1).max(-1)
    handed_on = jnp.stack([jnp.full_like(last_prefix_end, CHUNK - 1), last_prefix_end], 2)[..., None] == place
    return Chunks(ancestors, sources, handed_on)


def _invert_by_halves(lower: Float[Array, "matrices size size"]) -> Float[Array, "matrices size size"]:
    size = lower.shape[-1]
    if size == 1:
        return jnp.ones_like(lower)
    half = size // 2
    diagonal = jnp.stack([lower[:, :half, :half], lower[:, half:, half:]], 1)
    inverses = _invert_by_halves(diagonal.reshape(-1, half, half)).reshape(diagonal.shape)
    top, bottom = jnp.unstack(inverses, axis=1)
    corner = -_exact_product(_exact_product(bottom, lower[:, half:, :half]), top)
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


@jax.custom_jvp
def _inverse(lower: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """Invert the identity plus a strictly lower triangular matrix, whose size is a power of two.

    This needs only matrix products, so unlike a library's solver it can be sharded on any device.
    """
    # Only the last batch axis grows, so the others stay sharded as they are.
    return jnp.vectorize(_invert_by_halves, signature="(n,a,b)->(n,a,b)")(lower)


@_inverse.defjvp
def _inverse_jvp(inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*inputs)
    return inverse, -inverse @ tangents[0] @ inverse


class _Chunk(NamedTuple):
    """What the scan needs of one chunk."""

    query: Float[Array, "rows key_heads token key_width"]
    key: Float[Array, "rows key_heads token key_width"]
    value: Float[Array, "rows heads token value_width"]
    solver: Float[Array, "rows heads token earlier"]
    """Turns the values, less what the carried states predict of them, into the writes."""
    reads: Float[Array, "rows heads state token"]
    """How much of each carried state is left at each token."""
    writes: Float[Array, "rows heads state token"]
    """How much of each token's write is left in each state that is handed on."""
    keeps: Float[Array, "rows heads state earlier_state"]
    """How much of each carried state is left in each state that is handed on."""


# The two states lie one above the other, so that one product reads or writes both.
States = Float[Array, "rows heads states_and_key_width value_width"]


@jax.checkpoint  # The backward pass then keeps only the states of each chunk.
def _advance(states: States, chunk: _Chunk) -> tuple[States, tuple[Array, Array]]:
    """Carry the states over one chunk. Also returns what its queries read from them, and its tokens' writes."""
    group = chunk.value.shape[1] // chunk.key.shape[1]

    def for_each_state(vectors: Array, factors: Array) -> Float[Array, "rows heads token states_and_key_width"]:
        vectors = vectors.repeat(group, 1)
        return jnp.concatenate([vectors * each[..., None] for each in jnp.unstack(factors, axis=2)], -1)

    writes = chunk.solver @ (chunk.value - for_each_state(chunk.key, chunk.reads) @ states)
    written = for_each_state(chunk.key, chunk.writes).mT @ writes
    last_column, last_prefix = jnp.split(states, 2, axis=2)
    shares = jnp.unstack(chunk.keeps[..., None], axis=2)
    kept = jnp.concatenate([share[:, :, :1] * last_column + share[:, :, 1:] * last_prefix for share in shares], 2)
    return kept + written, (for_each_state(chunk.query, chunk.reads) @ states, writes)


def gated_delta_rule(
    chunks: Chunks,
    query: Float[Array, "rows tokens key_heads key_width"],
    key: Float[Array, "rows tokens key_heads key_width"],
    value: Float[Array, "rows tokens heads value_width"],
    log_decay: Float[Array, "rows tokens heads"],
    strength: Float[Array, "rows tokens heads"],
) -> Float[Array, "rows tokens heads value_width"]:
    """Return each token's output. Each head of queries and keys serves a group of value heads. All is in float32."""
    rows, tokens, heads, value_width = value.shape
    *_, key_heads, key_width = key.shape
    inputs = query, key, value, log_decay, strength
    query, key, value, log_decay, strength = (_in_chunks(each).swapaxes(2, 3) for each in inputs)
    ancestors, sources, handed_on = (each[:, :, None] for each in chunks)

    # The decay from the chunk's start to each token, and then from each token to each of its descendants.
    log_decayed = jnp.where(ancestors, log_decay[..., None, :], 0).sum(-1)
    between = jnp.exp(jnp.where(ancestors, log_decayed[..., None] - log_decayed[..., None, :], -jnp.inf))

    def decayed_scores(vectors: Array) -> Array:
        return (vectors @ key.mT).repeat(heads // key_heads, 2) * between

    solver = _inverse(jnp.tril(strength[..., None] * decayed_scores(key), -1)) * strength[..., None, :]
    reads = sources * jnp.exp(log_decayed)[..., None, :]
    surviving_writes = _exact_product(handed_on.astype(between.dtype), between)
    unchanged = ~handed_on.any(-1)[..., None] & jnp.eye(2, dtype=bool)
    keeps = _exact_product(handed_on.astype(reads.dtype), reads.mT) + unchanged

    empty = jnp.zeros((rows, heads, 2 * key_width, value_width))
    each_chunk = _Chunk(query, key, value, solver, reads, surviving_writes, keeps)
    _, (from_states, writes) = jax.lax.scan(_advance, empty, each_chunk)
    output = from_states + decayed_scores(query) @ writes
    return output.transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, value_width)[:, :tokens]
