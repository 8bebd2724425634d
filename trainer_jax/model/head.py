"""Computes logprobs and entropies from hidden states, in float32, for the wanted tokens alone.

The wanted tokens are moved to the front of each device's part of a row. Both passes then loop over as many chunks as
hold them, so neither has more than one chunk's logits in memory, and one program serves any number of wanted tokens.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from trainer_jax.kernels.block_sizes import head_chunk
from trainer_jax.parallel.sharding import laid_out

# The logit of a token that the sampler did not keep. With minus infinity, the entropy would be zero times infinity.
EXCLUDED = -1e20


class Scoring(NamedTuple):
    """The head's static settings."""

    mesh: Mesh
    temperature: float
    entropy_learns: bool
    """Whether the loss may depend on the entropy. If not, the backward pass skips the entropy's gradient."""
    cap: float | None = None
    """If set, each logit becomes `cap * tanh(logit / cap)`, before the temperature applies."""


def _logits(scoring: Scoring, head: Array, hidden: Array, targets: Array) -> tuple[Array, Array]:
    """Return the logits of a chunk [rows, context parts, tokens], and a mask of its targets among them."""
    logits = jnp.einsum("rpte,ve->rptv", hidden, head, preferred_element_type=jnp.float32)
    if scoring.cap:
        logits = scoring.cap * jnp.tanh(logits / scoring.cap)
    logits = laid_out(logits, scoring.mesh, "batch", "tokens", None, "vocab") / scoring.temperature
    return logits, jnp.arange(len(head)) == targets[..., None]


def _only_kept(scoring: Scoring, logits: Array, kept: Array | None, chunk: Array) -> Array:
    """Exclude from a chunk's logits the tokens that the sampler did not keep."""
    if kept is None:
        return logits
    ids = kept[chunk]

    def mark(is_kept: Array, ids: Array) -> Array:
        return is_kept.at[ids].set(True, mode="drop", wrap_negative_indices=False)

    axes = "batch", "tokens", None, "vocab"
    keeps_all = laid_out(jnp.broadcast_to(ids[..., :1] < 0, logits.shape), scoring.mesh, *axes)
    is_kept = laid_out(jax.vmap(jax.vmap(jax.vmap(mark)))(keeps_all, ids), scoring.mesh, *axes)
    return jnp.where(is_kept, logits, EXCLUDED)


def _forward(
    scoring: Scoring, head: Array, hidden: Array, targets: Array, kept: Array | None, chunks: Array
) -> tuple[Any, Any]:
    head = head.astype(hidden.dtype)

    def score(chunk: Array, results: Any) -> Any:
        logits, is_target = _logits(scoring, head, hidden[chunk], targets[chunk])
        logits = _only_kept(scoring, logits, kept, chunk)
        maximum = logits.max(-1)
        shifted = logits - maximum[..., None]
        weights = jnp.exp(shifted)
        total = weights.sum(-1)
        of_target = jnp.where(is_target, shifted, 0).sum(-1)
        log_prob = of_target - jnp.log(total)
        entropy = jnp.log(total) - (weights * shifted).sum(-1) / total
        is_likeliest = (of_target == 0).astype(jnp.float32)
        of_chunk = log_prob, entropy, is_likeliest, maximum, total
        return [result.at[chunk].set(part) for result, part in zip(results, of_chunk, strict=True)]

    zeros = [jnp.zeros(targets.shape)] * 5
    log_prob, entropy, is_likeliest, maximum, total = jax.lax.fori_loop(0, chunks, score, zeros)
    return (log_prob, entropy, is_likeliest), (head, hidden, targets, kept, chunks, entropy, maximum, total)


def _backward(scoring: Scoring, saved: Any, d_outputs: Any) -> tuple[Array | None, ...]:
    head, hidden, targets, kept, chunks, *statistics = saved

    def add_chunk(chunk: Array, gradients: Any) -> Any:
        d_head, d_hidden = gradients
        logits, is_target = _logits(scoring, head, hidden[chunk], targets[chunk])
        d_log_prob, d_entropy = (each[chunk][..., None] for each in d_outputs[:2])
        entropy, maximum, total = (each[chunk][..., None] for each in statistics)
        log_probs = _only_kept(scoring, logits, kept, chunk) - maximum - jnp.log(total)
        # Each logit's gradient has a term of minus its probability times this.
        factor = d_log_prob + d_entropy * (log_probs + entropy) if scoring.entropy_learns else d_log_prob
        d_logits = (jnp.where(is_target, d_log_prob, 0) - jnp.exp(log_probs) * factor) / scoring.temperature
        if scoring.cap:
            d_logits *= 1 - jnp.square(logits * (scoring.temperature / scoring.cap))
        d_logits = d_logits.astype(head.dtype)
        # Each device keeps a sum of its own, so that the devices exchange it once and not for each chunk.
        d_head += jnp.einsum("rptv,rpte->rpve", d_logits, hidden[chunk], preferred_element_type="float32")
        d_hidden = d_hidden.at[chunk].set(jnp.einsum("rptv,ve->rpte", d_logits, head))
        return laid_out(d_head, scoring.mesh, "batch", "tokens", "vocab"), d_hidden

    zeros = jnp.zeros((*targets.shape[1:3], *head.shape)), jnp.zeros_like(hidden)
    d_head, d_hidden = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return d_head.sum((0, 1)), d_hidden, None, None, None


_differentiable = jax.custom_vjp(lambda *inputs: _forward(*inputs)[0], nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward)


def token_scores(
    scoring: Scoring,
    head: Float[Array, "vocab embed"],
    hidden: Float[Array, "rows tokens embed"],
    targets: Int[Array, "rows tokens"],
    wanted: Bool[Array, "rows tokens"],
    kept: Int[Array, "rows tokens kept"] | None = None,
) -> tuple[Float[Array, "rows tokens"], ...]:
    """Return each target's logprob, the entropy of its distribution, and 1 if no token is likelier than the target.

    All are zero where a token is not wanted.

    `kept` lists the tokens among which each target was sampled, padded with -1. The distribution is renormalised over
    them, or is over the whole vocabulary if the list is empty.
    """
    rows = len(targets)
    parts = scoring.mesh.shape["context"]
    length = targets.shape[1] // parts
    chunk_size = head_chunk(length)
    wanted = wanted.reshape(rows, parts, length)
    wanted_first = jnp.argsort(~wanted, -1)
    take = jax.vmap(jax.vmap(partial(jnp.take, axis=0, mode="clip")))

    def to_chunks(x: Array) -> Array:
        """Rearrange [rows, tokens, ...] as [chunks, rows, parts, chunk_size, ...], with the wanted tokens first."""
        x = take(x.reshape(rows, parts, length, *x.shape[2:]), wanted_first)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % chunk_size), *[(0, 0)] * (x.ndim - 3)])
        x = jnp.moveaxis(x.reshape(rows, parts, -1, chunk_size, *x.shape[3:]), 2, 0)
        return laid_out(x, scoring.mesh, None, "batch", "tokens")

    def from_chunks(x: Array) -> Array:
        x = take(jnp.moveaxis(x, 0, 2).reshape(rows, parts, -1), wanted.cumsum(-1) - 1)
        return jnp.where(wanted, x, 0).reshape(rows, -1)

    chunks = -(-wanted.sum(-1).max() // chunk_size)
    head = head.astype(jnp.float32)
    kept = None if kept is None else to_chunks(kept)
    scores = _differentiable(scoring, head, to_chunks(hidden), to_chunks(targets), kept, chunks)
    return tuple(map(from_chunks, scores))


def log_probs(
    scoring: Scoring, head: Array, hidden: Array, targets: Array, wanted: Array, kept: Array | None = None
) -> tuple[Array, Array]:
    """Return the logprobs and the entropies of `token_scores`."""
    log_prob, entropy, _ = token_scores(scoring, head, hidden, targets, wanted, kept)
    return log_prob, entropy
