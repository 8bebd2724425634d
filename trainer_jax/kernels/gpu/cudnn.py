"""Attention by cuDNN. It computes a packed row in `pieces`, whose results are merged by their log-sum-exps.

Pieces are copied into padded batches, since cuDNN's packed layout does not serve as JAX offers it. That layout has a
fixed number of sequences, and statistics for each as if it filled the row. It gives keys and values the same offsets,
which is wrong if their widths differ. JAX 0.10 also miscomputes those offsets for grouped heads.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as library  # JAX's public function rounds the log-sum-exp.
from jax.ad_checkpoint import checkpoint_name

from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import RESIDUAL, Kernel, Row, pad_axis
from trainer_jax.kernels.block_sizes import CUDNN_SCRATCH_ARRAYS
from trainer_jax.kernels.gpu.pieces import Kind, Pieces, cut, kinds_for

Sums = TypeVar("Sums")

# The log-sum-exp of no scores. It is finite, so that a difference of two is never NaN.
NOTHING = -1e30
# The only unequal widths of keys and values that cuDNN documents. Any others are padded to the larger one.
UNEQUAL_WIDTHS = (192, 128)
# A row whose only sequence fills this share of it needs no copies. It is computed whole, its padding included.
PLAIN_SHARE = 0.9


class Plan(NamedTuple):
    pieces: list[Pieces]
    is_alone: Array
    is_plain: Array
    """Whether the row is computed whole."""


class Batch(NamedTuple):
    """Pieces of one shape, which are one call of cuDNN."""

    kind: Kind
    queries: Array
    """The columns of each piece's queries, as [pieces, queries]. Those of its padding lie beyond the row."""
    keys: Array
    lengths: tuple[Array, Array]

    def options(self, scale: float) -> dict[str, Any]:
        window = self.kind.window
        return {
            "scale": scale,
            "mask_type": library.MaskType.PADDING_CAUSAL if self.kind.causal else library.MaskType.PADDING,
            "sliding_window_length": window if window and window < self.keys.shape[1] else None,
        }

    def of_queries(self, x: Array) -> Array:
        return x.at[self.queries].get(mode="fill", fill_value=0)

    def of_keys(self, x: Array) -> Array:
        return x.at[self.keys].get(mode="fill", fill_value=0)

    def forward(self, scale: float, query: Array, key: Array, value: Array) -> tuple[Array, Array]:
        """Return each piece's output and log-sum-exp. Past its length they hold anything."""
        inputs = self.of_queries(query), self.of_keys(key), self.of_keys(value)
        output, log_total = library.dot_product_attention(
            *inputs, q_seqlen=self.lengths[0], kv_seqlen=self.lengths[1], return_residual=True, **self.options(scale)
        )
        return output, log_total.mT

    def backward(self, scale: float, query: Array, key: Array, value: Array, *of_row: Array) -> list[Array]:
        """Return each piece's terms of the gradients. `of_row` has the log-sum-exp, the output and its gradient.

        These are the merged ones, so that cuDNN recomputes the weights of the whole softmax. JAX's own backward rule
        would take the piece's, so this calls the primitive behind it.
        """
        log_total, output, d_output = map(self.of_queries, of_row)
        unused = jnp.zeros(0, query.dtype)
        bias, offsets, page_tables = unused, (unused, unused), (unused, unused)
        options = self.options(scale) | {"seed": 0, "dropout_rate": 0.0, "variadic_args": (False, False)}
        options["layout"] = library.AttentionLayout.BTNH.value
        if "score_mod" in inspect.signature(library.dot_product_attention).parameters:  # Newer versions have it.
            options["score_mod"] = None
        inputs = self.of_queries(query), self.of_keys(key), self.of_keys(value)
        gradients: list[Array] = library._dot_product_attention_bwd_p_wrapper.bind(
            *inputs, bias, *self.lengths, *offsets, *page_tables, log_total.mT, output, d_output, **options
        )
        return gradients


class WholeRow(Batch):
    """A row as one causal sequence."""

    @classmethod
    def of(cls, kind: Kind, tokens: int) -> Batch:
        columns, lengths = jnp.arange(tokens)[None], jnp.full(1, tokens, jnp.int32)
        return cls(kind, columns, columns, (lengths, lengths))

    def of_queries(self, x: Array) -> Array:
        return x[None]

    of_keys = of_queries


def _over_batches(kind: Kind, pieces: Pieces, add: Callable[[Batch, Sums], Sums], sums: Sums) -> Sums:
    """Update `sums` with each batch of these pieces."""
    tokens = len(pieces.queries.firsts)

    def add_batch(place: int, number: Array, sums: Sums) -> Sums:
        shape = kind.shapes[place]
        queries, keys = pieces.batch(place, shape.batch, number)
        # cuDNN before 9.25 does not support empty sequences, so an empty piece computes one token of zeros.
        lengths = jnp.maximum(queries.lengths, 1), jnp.maximum(keys.lengths, 1)
        columns = queries.columns(shape.queries, kind.step, tokens), keys.columns(shape.keys, kind.step, tokens)
        return add(Batch(kind, *columns, lengths), sums)

    for place, shape in enumerate(kind.shapes):
        sums = jax.lax.fori_loop(0, pieces.batches(place, shape.batch), partial(add_batch, place), sums)
    return sums


def _may_be_whole(spec: AttentionSpec, multiple: int, tokens: int) -> bool:
    """Say whether a row can be computed whole. cuDNN gets only widths of the kind on which it is checked."""
    return not spec.sinks and tokens % multiple == 0


def _forward(
    spec: AttentionSpec, multiple: int, plan: Plan, query: Array, key: Array, value: Array, sinks: Array
) -> tuple[Array, Any]:
    kinds = kinds_for(len(query), spec.window, multiple)

    def merge(is_first: bool, batch: Batch, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        output, log_total = sums
        part, log_part = batch.forward(spec.scale, query, key, value)
        log_before = batch.of_queries(log_total)
        log_after = jnp.logaddexp(log_before, log_part)
        merged = part * jnp.exp(log_part - log_after)[..., None]
        if not is_first:
            merged += batch.of_queries(output) * jnp.exp(log_before - log_after)[..., None]
        output = output.at[batch.queries].set(merged.astype(output.dtype), mode="drop", unique_indices=True)
        return output, log_total.at[batch.queries].set(log_after, mode="drop", unique_indices=True)

    def in_pieces() -> tuple[Array, Array]:
        # A sink is a first key whose value is zero.
        sums = jnp.zeros((*query.shape[:2], value.shape[2]), query.dtype), jnp.broadcast_to(sinks, query.shape[:2])
        for number, kind in enumerate(kinds):
            sums = _over_batches(kind, plan.pieces[number], partial(merge, number == 0), sums)
        return sums

    def whole() -> tuple[Array, Array]:
        output, log_total = WholeRow.of(kinds[0], len(query)).forward(spec.scale, query, key, value)
        return output[0], log_total[0]

    may_be_whole = _may_be_whole(spec, multiple, len(query))
    results = jax.lax.cond(plan.is_plain, whole, in_pieces) if may_be_whole else in_pieces()
    output, log_total = checkpoint_name(results, RESIDUAL)
    return output, (plan, query, key, value, sinks, output, log_total)


def _backward(spec: AttentionSpec, multiple: int, saved: Any, d_output: Array) -> tuple[Array | None, ...]:
    plan, query, key, value, sinks, output, log_total = saved
    kinds = kinds_for(len(query), spec.window, multiple)
    inputs = spec.scale, query, key, value, log_total, output, d_output

    def add(batch: Batch, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_query, d_key, d_value = sums
        of_query, of_key, of_value = batch.backward(*inputs)
        return (
            d_query.at[batch.queries].add(of_query, mode="drop", unique_indices=True),
            d_key.at[batch.keys].add(of_key.astype(jnp.float32), mode="drop"),
            d_value.at[batch.keys].add(of_value.astype(jnp.float32), mode="drop"),
        )

    def in_pieces() -> list[Array]:
        # A query is in at most three pieces. With a window, a prefix's key is in a piece for each response.
        sums = jnp.zeros_like(query), jnp.zeros(key.shape, jnp.float32), jnp.zeros(value.shape, jnp.float32)
        for kind, pieces in zip(kinds, plan.pieces, strict=True):
            sums = _over_batches(kind, pieces, add, sums)
        return [each.astype(query.dtype) for each in sums]

    def whole() -> list[Array]:
        return [each[0] for each in WholeRow.of(kinds[0], len(query)).backward(*inputs)]

    may_be_whole = _may_be_whole(spec, multiple, len(query))
    gradients = jax.lax.cond(plan.is_plain, whole, in_pieces) if may_be_whole else in_pieces()
    if not spec.sinks:
        return None, *gradients, None
    d_sinks = -(jnp.exp(sinks - log_total) * (output.astype(jnp.float32) * d_output).sum(-1)).sum(0)
    return None, *gradients, d_sinks


_differentiable = jax.custom_vjp(lambda *inputs: _forward(*inputs)[0], nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward, _backward)


def _attend_alone(spec: AttentionSpec, query: Array, key: Array, value: Array, sinks: Array | None) -> Array:
    """Compute each token's output as if it saw only itself."""
    key, value = (each.repeat(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if sinks is None:
        return value
    scores = spec.scale * (query.astype(jnp.float32) * key).sum(-1)
    return (jax.nn.sigmoid(scores - sinks)[..., None] * value).astype(value.dtype)


def cudnn(multiple: int = 128) -> Kernel:
    """Make the kernel. It pads pieces to multiples of `multiple` tokens."""

    def plan(spec: AttentionSpec, row: Row) -> Plan:
        if len(row.columns) != len(row.ends):
            raise NotImplementedError("it needs whole rows, and trainer.mesh.context divides them")
        pieces, is_alone = cut(row.ends, kinds_for(len(row.ends), spec.window, multiple))
        has_one_piece = sum(each.bounds[-1] for each in pieces) == 1
        return Plan(pieces, is_alone, has_one_piece & (row.ends[0] >= max(2, PLAIN_SHARE * len(row.ends))))

    def attend(
        spec: AttentionSpec, plan: Plan, query: Array, key: Array, value: Array, sinks: Array | None = None
    ) -> Array:
        inputs = [query, key, value]
        if (spec.key_width, spec.value_width) != UNEQUAL_WIDTHS:
            width = max(spec.key_width, spec.value_width)
            inputs = [pad_axis(each, -1, width + -width % 8) for each in inputs]
        logits = jnp.full(query.shape[1], NOTHING, jnp.float32) if sinks is None else sinks.astype(jnp.float32)
        output = _differentiable(spec, multiple, plan, *inputs, logits)[..., : spec.value_width]
        return jnp.where(plan.is_alone[:, None, None], _attend_alone(spec, query, key, value, sinks), output)

    return Kernel("cuDNN attention", 1, plan, attend, scratch_arrays=CUDNN_SCRATCH_ARRAYS)
