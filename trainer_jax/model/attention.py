"""The forward pass of grouped-query attention."""

import jax
import jax.numpy as jnp
from flax import nnx

from bridge.models.attention import GroupedQueryAttention
from bridge.models.layer_kind import Norm
from bridge.models.layers import LayerSpec
from trainer_jax.kernels.attention import Attend, attention_for
from trainer_jax.model.linear import Hidden, Linear, optional_norm
from trainer_jax.model.rope import Rotation, rotate, rotation
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch


class Attention(nnx.Module):
    def __init__(self, weights: Weights, mixer: GroupedQueryAttention, layer: LayerSpec, norm: Norm) -> None:
        self.query = Linear(weights, "layers.query")
        self.key = Linear(weights, "layers.key")
        self.value = Linear(weights, "layers.value")
        self.output = Linear(weights, "layers.output")
        self.query_norm = optional_norm(weights, "layers.query_norm", norm)
        self.key_norm = optional_norm(weights, "layers.key_norm", norm)
        self.sinks = weights.get("layers.sinks.weight")
        self.mixer = mixer
        self.spec = mixer.kernel_spec(layer.window)
        self.rope = layer.rope

    def prepare(self, batch: Microbatch, runtime: Runtime) -> tuple[Rotation | None, Attend]:
        """Compute what depends on the micro-batch but not on the weights. All layers like this one share the result."""
        angles = rotation(self.rope, self.spec.key_width, batch.positions) if self.rope else None
        return angles, attention_for(self.spec, batch.ends, batch.positions, runtime.mesh, runtime.kernel)

    def __call__(self, x: Hidden, prepared: tuple[Rotation | None, Attend]) -> Hidden:
        angles, attend = prepared
        by_head = (*x.shape[:2], -1, self.spec.key_width)
        query = self.query(x).reshape(*x.shape[:2], self.spec.query_heads, -1)
        gate = None
        if self.mixer.output_gate:
            query, gate = jnp.split(query, 2, axis=-1)
        query = self.query_norm(query)
        key = self.key_norm(self.key(x).reshape(by_head))
        value = self.value(x).reshape(by_head)
        if angles is not None:
            query, key = rotate(query, angles), rotate(key, angles)
        sinks = [] if self.sinks is None else [self.sinks[...].astype(jnp.float32)]
        attended = attend(query, key, value, *sinks)
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        return self.output(attended.reshape(*x.shape[:2], -1))
