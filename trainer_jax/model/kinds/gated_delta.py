"""The forward pass of Gated DeltaNet."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.layer_kind import Norm
from bridge.models.layers import LayerSpec
from trainer_jax.kernels.delta_rule import Chunks, gated_delta_rule, plan_chunks
from trainer_jax.model.linear import Hidden, Linear, RMSNorm
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import laid_out, sharding

ByHead = Float[Array, "rows tokens key_heads features"]


class Sequences(NamedTuple):
    """What the layer needs to know about the sequences in a micro-batch."""

    chunks: Chunks
    earlier: list[Int[Array, "rows tokens"]]
    """The columns of the tokens 1, 2, ... places back in each token's sequence, or -1 before the sequence's start."""
    mesh: Mesh


def _take_columns(x: Array, columns: Int[Array, "rows tokens"], fill: int) -> Array:
    """Take these columns of each row of `x`. The column -1 gives `fill`."""

    def of_row(row: Array, columns: Array) -> Array:
        return row.at[columns].get(mode="fill", fill_value=fill, wrap_negative_indices=False)

    return jax.vmap(of_row)(x, columns)


def _convolved(x: ByHead, taps: Float[Array, "features 1 taps"], earlier: list[Array]) -> ByHead:
    """Convolve each feature over the last tokens of its own sequence, and apply SiLU."""
    *earlier_taps, own_tap = taps.reshape(*x.shape[2:], -1).transpose(2, 0, 1)
    total = x * own_tap
    for tap, columns in zip(reversed(earlier_taps), earlier, strict=True):
        total += _take_columns(x, columns, 0) * tap
    return jax.nn.silu(total)


def _unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def _rule_on_devices(mesh: Mesh, heads: str) -> Callable[..., Array]:
    """Return `gated_delta_rule` such that each device runs it on its own row, and its part of the axis `heads`.

    Left to itself, XLA would split the chunks along the context axis, and exchange them all in each step of the scan.
    """
    of_chunks, by_head = sharding(mesh, None, "batch").spec, sharding(mesh, "batch", None, heads).spec
    specs = of_chunks, *[by_head] * 5
    return jax.shard_map(gated_delta_rule, mesh=mesh, in_specs=specs, out_specs=by_head, check_vma=False)


class GatedDelta(nnx.Module):
    """Projects to queries, keys and values, an output gate z, a write strength b and a decay a, and runs the rule."""

    def __init__(self, weights: Weights, mixer: GatedDeltaNet, layer: LayerSpec, norm: Norm) -> None:
        names = ("qkvz", "ba") if mixer.grouped_projections else ("qkv", "z", "b", "a")
        self.inputs = nnx.List([Linear(weights, f"layers.delta_{name}") for name in names])
        self.convolution = weights["layers.delta_convolution.weight"]
        self.log_rate = weights["layers.delta_decay.log_rate"]
        self.decay_bias = weights["layers.delta_decay.bias"]
        self.norm = RMSNorm(weights, "layers.delta_norm", Norm(norm.epsilon))  # This one is never zero-centered.
        self.output = Linear(weights, "layers.delta_output")
        self.spec = mixer

    def prepare(self, batch: Microbatch, runtime: Runtime) -> Sequences:
        parents, ends = (laid_out(each, runtime.mesh, "batch") for each in (batch.parents, batch.ends))
        earlier: list[Array] = []
        for _ in range(self.spec.linear_conv_kernel_dim - 1):
            earlier.append(_take_columns(parents, earlier[-1], -1) if earlier else parents)
        return Sequences(plan_chunks(parents, ends), earlier, runtime.mesh)

    def __call__(self, x: Hidden, sequences: Sequences) -> Hidden:
        spec, mesh = self.spec, sequences.mesh
        query, key, value, z, b, a = (laid_out(each, mesh, "batch", "tokens", "heads") for each in self._project(x))
        # The recurrence needs whole rows, so the devices of the context axis divide the heads instead of the tokens.
        # If there are too few heads for that, each of them computes all.
        divides = spec.linear_num_key_heads % MeshShape(**mesh.shape).parts("recurrent_heads") == 0
        heads = "recurrent_heads" if divides else "heads"
        query, key, value, b, a = (
            laid_out(each, mesh, "batch", None, heads).astype(jnp.float32) for each in (query, key, value, b, a)
        )
        taps = jnp.split(self.convolution[...], [spec.key_features, 2 * spec.key_features])
        query, key, value = (
            _convolved(each, own, sequences.earlier) for each, own in zip((query, key, value), taps, strict=True)
        )
        b, a = (jax.lax.collapse(each, 2) for each in (b, a))
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(a + self.decay_bias[...])
        output = _rule_on_devices(mesh, heads)(
            sequences.chunks,
            _unit_length(query) * spec.linear_key_head_dim**-0.5,
            _unit_length(key),
            value.reshape(*a.shape, -1),
            log_decay,
            jax.nn.sigmoid(b),
        )
        output = laid_out(output.astype(x.dtype), mesh, "batch", "tokens", "heads")
        gated = self.norm(output) * jax.nn.silu(z.reshape(output.shape).astype(jnp.float32))
        return self.output(gated.astype(x.dtype).reshape(*x.shape[:2], -1))

    def _project(self, x: Hidden) -> list[ByHead]:
        """Return q, k, v, z, b and a. A key head's features include those of all the value heads that it serves."""
        spec = self.spec
        by_head = (*x.shape[:2], spec.linear_num_key_heads, -1)
        products = [linear(x) for linear in self.inputs]
        if spec.grouped_projections:
            qkvz, ba = (each.reshape(by_head) for each in products)
            width = spec.linear_key_head_dim
            query, key, value_and_z = jnp.split(qkvz, [width, 2 * width], -1)
            return [query, key, *jnp.split(value_and_z, 2, -1), *jnp.split(ba, 2, -1)]
        qkv, *others = products
        parts = jnp.split(qkv, [spec.key_features, 2 * spec.key_features], -1)
        return [each.reshape(by_head) for each in (*parts, *others)]
