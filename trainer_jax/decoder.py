"""The decoder of every supported family. What a family has follows from which parameters exist."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from bridge.architecture import Architecture
from trainer_jax.precision import Precision
from trainer_jax.rope import Rotation, rotate, rotation
from trainer_jax.sharding import sharding

Params = dict[str, Array]  # Named as in bridge.names.
Hidden = Float[Array, "rows tokens embed"]

# Logits exist for this many tokens of a row at a time.
HEAD_CHUNK = 256


class Linear(nnx.Module):
    def __init__(self, params: Mapping[str, Array], name: str) -> None:
        self.weight = nnx.Param(params[f"{name}.weight"])
        self.bias = nnx.Param(params[f"{name}.bias"]) if f"{name}.bias" in params else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = jnp.einsum("...i,oi->...o", x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, params: Mapping[str, Array], name: str, epsilon: float) -> None:
        self.weight = nnx.Param(params[f"{name}.weight"])
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        wide = x.astype(jnp.float32)
        normal = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return normal.astype(x.dtype) * self.weight[...]


class Attention(nnx.Module):
    def __init__(self, params: Mapping[str, Array], model: Architecture) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(params, f"layers.{name}") for name in ("query", "key", "value", "output")
        )
        self.query_norm, self.key_norm = (
            RMSNorm(params, f"layers.{name}_norm", model.rms_norm_eps) if model.qk_norm else None
            for name in ("query", "key")
        )
        self.head_dim = model.head_dim

    def __call__(self, x: Hidden, by: Rotation, visible: Bool[Array, "rows 1 tokens tokens"]) -> Hidden:
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_dim) for project in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        mixed = jax.nn.dot_product_attention(rotate(query, by), rotate(key, by), value, mask=visible)
        return self.output(mixed.reshape(*x.shape[:2], -1))


class Layer(nnx.Module):
    def __init__(self, params: Mapping[str, Array], model: Architecture) -> None:
        self.attention_norm = RMSNorm(params, "layers.attention_norm", model.rms_norm_eps)
        self.attention = Attention(params, model)
        self.mlp_norm = RMSNorm(params, "layers.mlp_norm", model.rms_norm_eps)
        self.gate, self.up, self.down = (Linear(params, f"layers.{name}") for name in ("gate", "up", "down"))

    def __call__(self, x: Hidden, by: Rotation, visible: Bool[Array, "rows 1 tokens tokens"]) -> Hidden:
        x = x + self.attention(self.attention_norm(x), by, visible)
        normal = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(normal)) * self.up(normal))


class Decoder(nnx.Module):
    """A view of `params`, built inside the function that is differentiated.

    The plain dictionary is what gets optimised and saved, so checkpoints do not depend on these classes.
    """

    def __init__(self, params: Mapping[str, Array], model: Architecture, precision: Precision, mesh: Mesh) -> None:
        self.embedding = nnx.Param(params["embedding.weight"])
        self.layers = Layer(params, model)  # All of them, stacked.
        self.final_norm = RMSNorm(params, "final_norm", model.rms_norm_eps)
        self.head = None if model.tie_word_embeddings else nnx.Param(params["head.weight"])
        self.model, self.precision, self.mesh = model, precision, mesh

    def _gather(self, weight: Array) -> Array:
        """FSDP: a weight is whole on each device only while in use, and travels in the compute dtype."""
        return jax.lax.with_sharding_constraint(self.precision.apply(weight), sharding(self.mesh))

    def _by_rows(self, x: Array) -> Array:
        return jax.lax.with_sharding_constraint(x, sharding(self.mesh, "batch"))

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        positions: Int[Array, "rows tokens"],
        segments: Int[Array, "rows tokens"],
        branches: Int[Array, "rows tokens"],
    ) -> Hidden:
        """A token sees itself and the earlier tokens of its segment that are on its own branch or on branch 0."""
        by = rotation(self.model.rope, self.model.head_dim, positions)
        related = (branches[:, :, None] == branches[:, None, :]) | (branches[:, None, :] == 0)
        visible = jnp.tril(related & (segments[:, :, None] == segments[:, None, :]))[:, None]

        def run(x: Hidden, layer: Layer) -> tuple[Hidden, None]:
            return self._by_rows(jax.tree.map(self._gather, layer)(x, by, visible)), None

        x = self._by_rows(self.precision.apply(self.embedding[...][tokens]))
        # Only each layer's input is kept for the backward pass, which computes the rest again.
        x, _ = jax.lax.scan(jax.checkpoint(run, prevent_cse=False), x, self.layers)
        return jax.tree.map(self._gather, self.final_norm)(x)

    def logits(self, hidden: Hidden) -> Float[Array, "rows tokens vocab"]:
        head = self._gather((self.embedding if self.head is None else self.head)[...])
        return self._by_rows(jnp.einsum("rte,ve->rtv", hidden, head, preferred_element_type=jnp.float32))

    def log_probs(
        self, hidden: Hidden, targets: Int[Array, "rows tokens"], temperature: float
    ) -> Float[Array, "rows tokens"]:
        """Of each target. Neither pass holds more than one chunk's logits."""
        rows, length = targets.shape
        size = min(HEAD_CHUNK, length)

        def chunks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
            return padded.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

        def score(chunk: tuple[Array, Array]) -> Array:
            logits = self.logits(chunk[0]) / temperature
            return jnp.take_along_axis(logits, chunk[1][..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

        scores = jax.lax.map(jax.checkpoint(score, prevent_cse=False), (chunks(hidden), chunks(targets)))
        return scores.swapaxes(0, 1).reshape(rows, -1)[:, :length]
