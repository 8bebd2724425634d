"""The forward pass of grouped-query attention."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bridge.models.attention import GroupedQueryAttention
from bridge.models.layer_kind import Norm
from bridge.models.layers import LayerSpec
from trainer_jax.kernels.attention import Attend, attention_for
from trainer_jax.model.kinds.rope import Rotation, rotate, rotation
from trainer_jax.model.linear import Hidden, Linear, normalised, optional_norm
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch


class Prepared(NamedTuple):
    """What all the layers with the same attention share within one micro-batch."""

    angles: Rotation | None
    attend: Attend
    shared_kv: tuple[Array, ...] = ()
    """The keys and values of layers that share them, in float32 so that their gradients are summed in it."""


class Attention(nnx.Module):
    def __init__(self, weights: Weights, mixer: GroupedQueryAttention, layer: LayerSpec, norm: Norm) -> None:
        self.query = Linear(weights, "layers.query")
        self.key = Linear(weights, "layers.key") if "layers.key.weight" in weights else None
        self.value = Linear(weights, "layers.value") if "layers.value.weight" in weights else None
        self.output = Linear(weights, "layers.output")
        self.query_norm = optional_norm(weights, "layers.query_norm", norm)
        self.key_norm = optional_norm(weights, "layers.key_norm", norm)
        self.sinks = weights.get("layers.sinks.weight")
        self.mixer = mixer
        self.spec = mixer.kernel_spec(layer.window)
        self.rope = layer.rope
        self.epsilon = norm.epsilon

    def prepare(self, batch: Microbatch, runtime: Runtime) -> Prepared:
        """Compute what depends on the micro-batch but not on the weights. All layers like this one share the result."""
        angles = rotation(self.rope, self.spec.key_width, batch.positions) if self.rope else None
        return Prepared(angles, attention_for(self.spec, batch.ends, batch.positions, runtime.mesh, runtime.kernel))

    def keys_and_values(self, x: Hidden, prepared: Prepared) -> tuple[Array, ...]:
        """Return the keys, already rotated, and the values, each as [rows, tokens, heads, width]."""
        if prepared.shared_kv or self.key is None:
            return tuple(each.astype(x.dtype) for each in prepared.shared_kv)
        by_head = (*x.shape[:2], -1, self.spec.key_width)
        key = self.key(x).reshape(by_head)
        value = key if self.value is None else self.value(x).reshape(by_head)
        if self.mixer.value_norm:
            value = normalised(value, self.epsilon).astype(x.dtype)
        key = self.key_norm(key)
        return key if prepared.angles is None else rotate(key, prepared.angles), value

    def __call__(self, x: Hidden, prepared: Prepared) -> Hidden:
        query = self.query(x).reshape(*x.shape[:2], self.spec.query_heads, -1)
        gate = None
        if self.mixer.output_gate:
            query, gate = jnp.split(query, 2, axis=-1)
        query = self.query_norm(query)
        if prepared.angles is not None:
            query = rotate(query, prepared.angles)
        sinks = [] if self.sinks is None else [self.sinks[...].astype(jnp.float32)]
        attended = prepared.attend(query, *self.keys_and_values(x, prepared), *sinks)
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        return self.output(attended.reshape(*x.shape[:2], -1))
