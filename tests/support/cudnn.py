"""A stand-in for cuDNN's attention on a CPU. It replaces only the two custom calls, so JAX's code around them runs.

It follows the documented contract: a causal mask starts at the top left, a window holds a query's own key, the
statistics are natural logarithms, and the backward pass takes its weights from the statistics and the output that it is
given. What the contract leaves open is NaN here: the results past a sequence's length, and those of an empty sequence.
"""

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library
from jax.interpreters import mlir


def _scores(query, key, query_lengths, key_lengths, *, scale, mask_type, sliding_window_length, layout, **_):
    """Return the masked scores as [batch, heads, queries, keys]."""
    assert library.has_padding(mask_type)
    assert layout == library.AttentionLayout.BTNH.value
    queries, keys = jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])
    seen = (queries < query_lengths[:, None, None]) & (keys < key_lengths[:, None, None])
    if mask_type == library.MaskType.PADDING_CAUSAL:
        seen &= keys <= queries
    if sliding_window_length:
        seen &= keys > queries - sliding_window_length
    return jnp.where(seen[:, None], scale * jnp.einsum("bqhw,bkhw->bhqk", query, key), -jnp.inf)


def _for_every_head(query, key, value):
    repeated = (each.repeat(query.shape[2] // each.shape[2], 2) for each in (key, value))
    return [each.astype(jnp.float32) for each in (query, *repeated)]


def _within(lengths, x):
    return jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None], x, jnp.nan)


def _forward(query, key, value, bias, query_lengths, key_lengths, *_, **options):
    dtype = query.dtype
    query, key, value = _for_every_head(query, key, value)
    scores = _scores(query, key, query_lengths, key_lengths, **options)
    largest = scores.max(-1, keepdims=True)  # It is infinite for a query that sees nothing, which then gives NaN.
    log_total = largest + jnp.log(jnp.exp(scores - largest).sum(-1, keepdims=True))
    return jnp.einsum("bhqk,bkhw->bqhw", jnp.exp(scores - log_total), value).astype(dtype), log_total[..., 0]


def _backward(query, key, value, bias, query_lengths, key_lengths, *others, **options):
    *_, log_total, output, d_output = (each.astype(jnp.float32) for each in others)
    dtype, key_heads = query.dtype, key.shape[2]
    query, key, value = _for_every_head(query, key, value)
    weights = jnp.exp(_scores(query, key, query_lengths, key_lengths, **options) - log_total[..., None])
    d_weights = jnp.einsum("bqhw,bkhw->bhqk", d_output, value)
    d_scores = options["scale"] * weights * (d_weights - (output * d_output).sum(-1).mT[..., None])
    d_query = jnp.einsum("bhqk,bkhw->bqhw", d_scores, key)
    by_head = jnp.einsum("bhqk,bqhw->bkhw", d_scores, query), jnp.einsum("bhqk,bqhw->bkhw", weights, d_output)
    d_key, d_value = (each.reshape(*each.shape[:2], key_heads, -1, each.shape[3]).sum(3) for each in by_head)
    gradients = _within(query_lengths, d_query), _within(key_lengths, d_key), _within(key_lengths, d_value)
    return [each.astype(dtype) for each in gradients]


def pretend_to_have_an_h100(monkeypatch):
    """Make JAX's checks of the installed cuDNN and of the device pass."""
    monkeypatch.setattr(library, "check_cudnn_version", lambda: 92400)
    monkeypatch.setattr(library, "check_compute_capability", lambda least: float(least) <= 9)


def stand_in_for_cudnn(monkeypatch):
    """Make cuDNN's calls run on a CPU. Unlike cuDNN they take float32 too, so that tests can be exact."""
    pretend_to_have_an_h100(monkeypatch)
    check = library.check_layout

    def check_as_bfloat16(query, key, value, *others):
        check(*(each.astype(jnp.bfloat16) for each in (query, key, value)), *others)

    monkeypatch.setattr(library, "check_layout", check_as_bfloat16)
    mlir.register_lowering(library._dot_product_attention_fwd_p, mlir.lower_fun(_forward), platform="cpu")
    mlir.register_lowering(library._dot_product_attention_bwd_p, mlir.lower_fun(_backward), platform="cpu")
