"""Computes logprobs and entropies from hidden states, in float32, for the wanted tokens alone.

The wanted tokens are moved to the front of each device's part of a row. Both passes then loop over as many chunks as
hold them, so neither has more than one chunk's logits in memory, and one program serves any number of wanted tokens.

The backward pass computes each chunk's logits again. `scores_and_loss` avoids that, for a loss in which each token
has a term of its own: it takes a chunk's gradient while its logits are still there.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from trainer_jax.kernels.block_sizes import head_chunk
from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import laid_out, sharding

# The logit of a token that the sampler did not keep. With minus infinity, the entropy would be zero times infinity.
EXCLUDED = -1e20

# Takes logprobs and entropies, and the tokens' columns. Returns for each token a loss that depends on no other token.
TokenLoss = Callable[[tuple[Array, Array], Mapping[str, Array]], Array]


class Scoring(NamedTuple):
    """The head's static settings."""

    mesh: Mesh
    temperature: float
    entropy_learns: bool
    """Whether the loss may depend on the entropy. If not, the backward pass skips the entropy's gradient."""
    cap: float | None = None
    """If set, each logit becomes `cap * tanh(logit / cap)`, before the temperature applies."""


class _Sums(NamedTuple):
    """What a token's scores need from its logits. A logit's weight is `exp(logit - maximum)`."""

    maximum: Array
    total: Array
    """The sum of the weights."""
    weighted: Array
    """The sum of `weight * (logit - maximum)`."""
    of_target: Array
    """The target's logit."""

    @property
    def log_prob(self) -> Array:
        return self.of_target - self.maximum - jnp.log(self.total)

    @property
    def entropy(self) -> Array:
        return jnp.log(self.total) - self.weighted / self.total


def _sums_in_two_passes(logits: Array, is_target: Array) -> _Sums:
    maximum = logits.max(-1)
    shifted = logits - maximum[..., None]
    weights = jnp.exp(shifted)
    return _Sums(maximum, weights.sum(-1), (weights * shifted).sum(-1), jnp.where(is_target, logits, 0).sum(-1))


def _sums_in_one_pass(logits: Array, is_target: Array) -> _Sums:
    """Read the logits only once, by rescaling the partial sums whenever the maximum rises."""

    def join(first: _Sums, second: _Sums) -> _Sums:
        maximum = jnp.maximum(first.maximum, second.maximum)

        def rescaled(part: _Sums) -> tuple[Array, Array]:
            shift = part.maximum - maximum
            return jnp.exp(shift) * part.total, jnp.exp(shift) * (part.weighted + shift * part.total)

        total, weighted = map(jnp.add, rescaled(first), rescaled(second))
        return _Sums(maximum, total, weighted, first.of_target + second.of_target)

    of_each = _Sums(logits, jnp.ones_like(logits), jnp.zeros_like(logits), jnp.where(is_target, logits, 0))
    of_none = _Sums._make(np.array([EXCLUDED, 0, 0, 0], np.float32))
    sums: _Sums = jax.lax.reduce(of_each, of_none, join, [logits.ndim - 1])
    return sums


def _sums(logits: Array, is_target: Array) -> _Sums:
    # On a GPU, reading the logits is what takes the time.
    return jax.lax.platform_dependent(logits, is_target, cuda=_sums_in_one_pass, default=_sums_in_two_passes)


class _Logits(NamedTuple):
    """A chunk's logits, as [rows, context parts, tokens, vocab]."""

    whole: Array
    kept: Array
    """The same, with `EXCLUDED` for the tokens that the sampler did not keep."""
    is_target: Array


class _Chunks(NamedTuple):
    """The head's inputs as [chunks, rows, context parts, tokens, ...], with the wanted tokens first."""

    hidden: Array
    targets: Array
    kept: Array | None
    needed: Array
    """How many chunks hold wanted tokens."""


def _logits(scoring: Scoring, head: Array, chunks: _Chunks, chunk: Array) -> _Logits:
    logits = jnp.einsum("rpte,ve->rptv", chunks.hidden[chunk], head, preferred_element_type=jnp.float32)
    if scoring.cap:
        logits = scoring.cap * jnp.tanh(logits / scoring.cap)
    logits = laid_out(logits, scoring.mesh, "batch", "tokens", None, "vocab") / scoring.temperature
    kept = logits if chunks.kept is None else _only_kept(scoring, logits, chunks.kept[chunk])
    return _Logits(logits, kept, jnp.arange(len(head)) == chunks.targets[chunk][..., None])


def _only_kept(scoring: Scoring, logits: Array, ids: Array) -> Array:
    def mark(is_kept: Array, ids: Array) -> Array:
        return is_kept.at[ids].set(True, mode="drop", wrap_negative_indices=False)

    axes = "batch", "tokens", None, "vocab"
    keeps_all = laid_out(jnp.broadcast_to(ids[..., :1] < 0, logits.shape), scoring.mesh, *axes)
    is_kept = laid_out(jax.vmap(jax.vmap(jax.vmap(mark)))(keeps_all, ids), scoring.mesh, *axes)
    return jnp.where(is_kept, logits, EXCLUDED)


def _logit_gradient(scoring: Scoring, logits: _Logits, sums: _Sums, d_log_prob: Array, d_entropy: Array) -> Array:
    """Return the gradient of a chunk's products with the head."""
    sums, d_log_prob, d_entropy = jax.tree.map(lambda each: each[..., None], (sums, d_log_prob, d_entropy))
    log_probs = logits.kept - sums.maximum - jnp.log(sums.total)
    # Each logit's gradient has a term of minus its probability times this.
    factor = d_log_prob + d_entropy * (log_probs + sums.entropy) if scoring.entropy_learns else d_log_prob
    d_logits = (jnp.where(logits.is_target, d_log_prob, 0) - jnp.exp(log_probs) * factor) / scoring.temperature
    if scoring.cap:
        d_logits *= 1 - jnp.square(logits.whole * (scoring.temperature / scoring.cap))
    return d_logits


class _Gradients(NamedTuple):
    """The gradients from the chunks so far."""

    head: Array
    """Each device keeps a sum of its own, so that the devices exchange it once and not for each chunk."""
    hidden: Array

    @classmethod
    def zeros(cls, head: Array, chunks: _Chunks) -> "_Gradients":
        return cls(jnp.zeros((*chunks.targets.shape[1:3], *head.shape)), jnp.zeros_like(chunks.hidden))

    def add(self, mesh: Mesh, head: Array, chunks: _Chunks, chunk: Array, d_logits: Array) -> "_Gradients":
        d_logits = d_logits.astype(head.dtype)
        d_head = jnp.einsum("rptv,rpte->rpve", d_logits, chunks.hidden[chunk], preferred_element_type="float32")
        d_hidden = self.hidden.at[chunk].set(jnp.einsum("rptv,ve->rpte", d_logits, head))
        return _Gradients(laid_out(self.head + d_head, mesh, "batch", "tokens", "vocab"), d_hidden)

    def of_head(self, mesh: Mesh) -> Array:
        """Add up the devices' sums, and return the total with the stored weight's sharding.

        Each sum travels in the compute dtype, and the device that stores a shard adds what it gets in float32.
        """
        axes = MESH_AXES["embed"]
        if all(mesh.shape[axis] == 1 for axis in axes):
            return self.head.sum((0, 1))

        def on_device(own: Array) -> Array:
            received = jax.lax.all_to_all(own[0].astype(self.hidden.dtype), axes, 2, 0, tiled=True)
            total: Array = jax.lax.psum(received.sum(0, dtype=jnp.float32), "data")
            return total

        sums, shards = sharding(mesh, "batch", "tokens", "vocab").spec, sharding(mesh, "vocab", "embed").spec
        return jax.shard_map(on_device, mesh=mesh, in_specs=sums, out_specs=shards, check_vma=False)(self.head)


def _gathered(mesh: Mesh, head: Array, dtype: Any) -> Array:
    # Without the first constraint, XLA may gather the float32 array and cast it afterwards.
    return laid_out(laid_out(head.astype(dtype), mesh, "vocab", "embed"), mesh, "vocab")


def _no_sums(chunks: _Chunks) -> _Sums:
    zeros = jnp.zeros(chunks.targets.shape)
    return _Sums(zeros, zeros + 1, zeros, zeros)


def _with_chunk(sums: _Sums, chunk: Array, of_chunk: _Sums) -> _Sums:
    return _Sums(*(whole.at[chunk].set(part) for whole, part in zip(sums, of_chunk, strict=True)))


def _forward(scoring: Scoring, head: Array, chunks: _Chunks) -> tuple[Any, Any]:
    head = _gathered(scoring.mesh, head, chunks.hidden.dtype)

    def score(chunk: Array, sums: _Sums) -> _Sums:
        logits = _logits(scoring, head, chunks, chunk)
        return _with_chunk(sums, chunk, _sums(logits.kept, logits.is_target))

    sums = jax.lax.fori_loop(0, chunks.needed, score, _no_sums(chunks))
    is_likeliest = (sums.of_target == sums.maximum).astype(jnp.float32)
    return (sums.log_prob, sums.entropy, is_likeliest), (head, chunks, sums)


def _backward(scoring: Scoring, saved: Any, d_outputs: Any) -> tuple[Array, Any]:
    head, chunks, sums = saved

    def add_chunk(chunk: Array, gradients: _Gradients) -> _Gradients:
        of_chunk = jax.tree.map(lambda each: each[chunk], (sums, *d_outputs[:2]))
        d_logits = _logit_gradient(scoring, _logits(scoring, head, chunks, chunk), *of_chunk)
        return gradients.add(scoring.mesh, head, chunks, chunk, d_logits)

    gradients = jax.lax.fori_loop(0, chunks.needed, add_chunk, _Gradients.zeros(head, chunks))
    d_chunks = chunks._replace(hidden=gradients.hidden, targets=None, kept=None, needed=None)
    return gradients.of_head(scoring.mesh), d_chunks


_differentiable = jax.custom_vjp(lambda *inputs: _forward(*inputs)[0], nondiff_argnums=(0,))
_differentiable.defvjp(_forward, _backward)


def _both_passes(
    scoring: Scoring, head: Array, chunks: _Chunks, loss: TokenLoss, columns: Mapping[str, Array]
) -> tuple[_Sums, tuple[Array, Array]]:
    """Return the sums, and the gradients of the whole loss for the head and the hidden states."""
    head = _gathered(scoring.mesh, head, chunks.hidden.dtype)

    def add_chunk(chunk: Array, so_far: tuple[_Sums, _Gradients]) -> tuple[_Sums, _Gradients]:
        all_sums, gradients = so_far
        logits = _logits(scoring, head, chunks, chunk)
        sums = _sums(logits.kept, logits.is_target)
        own_columns = {name: column[chunk] for name, column in columns.items()}
        d_scores = jax.grad(lambda scores: loss(scores, own_columns).sum())((sums.log_prob, sums.entropy))
        d_logits = _logit_gradient(scoring, logits, sums, *d_scores)
        return _with_chunk(all_sums, chunk, sums), gradients.add(scoring.mesh, head, chunks, chunk, d_logits)

    sums, gradients = jax.lax.fori_loop(0, chunks.needed, add_chunk, (_no_sums(chunks), _Gradients.zeros(head, chunks)))
    return sums, (gradients.of_head(scoring.mesh), gradients.hidden)


@jax.custom_vjp
def _with_gradients(value: Array, inputs: Any, gradients: Any) -> Array:
    """Return the number `value`, as a function of `inputs` that has these `gradients`."""
    return value


_with_gradients.defvjp(
    lambda value, inputs, gradients: (value, gradients),
    lambda gradients, scale: (None, tuple(scale.astype(each.dtype) * each for each in gradients), None),
)


class _Order:
    """Moves the wanted tokens to the front of each device's part of a row, and back."""

    def __init__(self, mesh: Mesh, wanted: Bool[Array, "rows tokens"]) -> None:
        self._mesh = mesh
        self._wanted = wanted.reshape(len(wanted), mesh.shape["context"], -1)
        self._wanted_first = jnp.argsort(~self._wanted, -1)
        self._chunk_size = head_chunk(self._wanted.shape[-1])
        self._take = jax.vmap(jax.vmap(partial(jnp.take, axis=0, mode="clip")))

    def to_chunks(self, x: Array) -> Array:
        """Rearrange [rows, tokens, ...] as [chunks, rows, parts, chunk_size, ...]."""
        rows, parts, length = self._wanted.shape
        x = self._take(x.reshape(rows, parts, length, *x.shape[2:]), self._wanted_first)
        x = jnp.pad(x, [(0, 0), (0, 0), (0, -length % self._chunk_size), *[(0, 0)] * (x.ndim - 3)])
        x = jnp.moveaxis(x.reshape(rows, parts, -1, self._chunk_size, *x.shape[3:]), 2, 0)
        return laid_out(x, self._mesh, None, "batch", "tokens")

    def from_chunks(self, x: Array) -> Array:
        """Return [rows, tokens], with zeros where a token is not wanted."""
        rows, parts, _ = self._wanted.shape
        x = self._take(jnp.moveaxis(x, 0, 2).reshape(rows, parts, -1), self._wanted.cumsum(-1) - 1)
        return jnp.where(self._wanted, x, 0).reshape(rows, -1)

    def chunks(self, hidden: Array, targets: Array, kept: Array | None) -> _Chunks:
        needed = -(-self._wanted.sum(-1).max() // self._chunk_size)
        hidden, targets, kept = jax.tree.map(self.to_chunks, (hidden, targets, kept))
        return _Chunks(hidden, targets, kept, needed)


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
    order = _Order(scoring.mesh, wanted)
    scores = _differentiable(scoring, head.astype(jnp.float32), order.chunks(hidden, targets, kept))
    return tuple(map(order.from_chunks, scores))


def log_probs(
    scoring: Scoring, head: Array, hidden: Array, targets: Array, wanted: Array, kept: Array | None = None
) -> tuple[Array, Array]:
    """Return the logprobs and the entropies of `token_scores`."""
    log_prob, entropy, _ = token_scores(scoring, head, hidden, targets, wanted, kept)
    return log_prob, entropy


def scores_and_loss(
    scoring: Scoring,
    head: Array,
    hidden: Array,
    targets: Array,
    wanted: Array,
    kept: Array | None,
    loss: TokenLoss,
    columns: Mapping[str, Float[Array, "rows tokens"]],
) -> tuple[tuple[Array, Array], Array]:
    """Return the results of `log_probs`, and the sum of `loss` over the wanted tokens. Only the sum has a gradient."""

    def of_wanted(scores: tuple[Array, Array], columns: Mapping[str, Array]) -> Array:
        return jnp.where(columns["is_wanted"], loss(scores, columns), 0)

    order = _Order(scoring.mesh, wanted)
    head, chunks = head.astype(jnp.float32), order.chunks(hidden, targets, kept)
    columns = {**columns, "is_wanted": wanted}
    constants = jax.lax.stop_gradient((head, chunks))
    sums, gradients = _both_passes(scoring, *constants, of_wanted, jax.tree.map(order.to_chunks, columns))
    scores = order.from_chunks(sums.log_prob), order.from_chunks(sums.entropy)
    return scores, _with_gradients(of_wanted(scores, columns).sum(), (head, chunks.hidden), gradients)
