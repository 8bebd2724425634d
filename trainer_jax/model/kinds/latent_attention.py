"""The forward pass of multi-head latent attention. It expands each latent into every head's key and value."""

import jax.numpy as jnp
from flax import nnx

from bridge.models.latent_attention import LatentAttention
from bridge.models.layer_kind import Norm
from bridge.models.layers import LayerSpec
from trainer_jax.kernels.attention import Attend, attention_for
from trainer_jax.model.kinds.rope import Rotation, rotate, rotation
from trainer_jax.model.linear import Hidden, Linear, RMSNorm, optional_norm
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch


class MultiHeadLatentAttention(nnx.Module):
    def __init__(self, weights: Weights, mixer: LatentAttention, layer: LayerSpec, norm: Norm) -> None:
        if layer.rope is None:
            raise ValueError("A layer of latent attention needs RoPE.")
        self.sizes = mixer
        self.rope = layer.rope
        self.spec = mixer.kernel_spec(layer.window)
        self.query_down = Linear(weights, "layers.query_down") if mixer.q_lora_rank else nnx.identity
        # These two norms take the model's epsilon, as in vLLM. transformers gives them 1e-6 whatever the config says.
        self.query_latent_norm = optional_norm(weights, "layers.query_latent_norm", norm)
        self.key_value_latent_norm = RMSNorm(weights, "layers.key_value_latent_norm", norm)
        self.query = Linear(weights, "layers.query")
        self.key_value_down = Linear(weights, "layers.key_value_down")
        self.key_value = Linear(weights, "layers.key_value")
        self.output = Linear(weights, "layers.output")

    def prepare(self, batch: Microbatch, runtime: Runtime) -> tuple[Rotation, Attend]:
        """Compute what depends on the micro-batch but not on the weights. All layers like this one share the result."""
        angles = rotation(self.rope, self.sizes.qk_rope_head_dim, batch.positions)
        return angles, attention_for(self.spec, batch.ends, batch.positions, runtime.mesh, runtime.kernel)

    def __call__(self, x: Hidden, prepared: tuple[Rotation, Attend]) -> Hidden:
        angles, attend = prepared
        by_head = (*x.shape[:2], self.spec.query_heads, -1)
        query = self.query(self.query_latent_norm(self.query_down(x))).reshape(by_head)
        plain_query, rotary_query = jnp.split(query, [self.sizes.qk_nope_head_dim], axis=-1)
        query = jnp.concatenate([plain_query, rotate(rotary_query, angles)], axis=-1)

        latent, rotary_key = jnp.split(self.key_value_down(x), [self.sizes.kv_lora_rank], axis=-1)
        key_and_value = self.key_value(self.key_value_latent_norm(latent)).reshape(by_head)
        plain_key, value = jnp.split(key_and_value, [self.sizes.qk_nope_head_dim], axis=-1)
        for_every_head = jnp.broadcast_to(rotate(rotary_key[:, :, None], angles), rotary_query.shape)
        key = jnp.concatenate([plain_key, for_every_head], axis=-1)

        return self.output(attend(query, key, value).reshape(*x.shape[:2], -1))
