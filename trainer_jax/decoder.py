"""The decoder of every supported family. What a family has follows from which parameters exist."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from bridge.architecture import Architecture
from bridge.names import logical_axes
from trainer_jax.memory import HEAD_CHUNK
from trainer_jax.precision import Precision
from trainer_jax.rope import Rotation, rotate, rotation
from trainer_jax.sharding import sharding

Params = dict[str, Array]  # Named as in bridge.names.
Hidden = Float[Array, "rows tokens embed"]

# What the backward pass keeps of a layer, besides its input. A gathered weight is never kept.
REMAT = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    # Within a layer, only what comes from activations has more than two axes.
    "none": lambda primitive, *inputs, **_: any(each.ndim > 2 for each in inputs),
}


def _laid_out(x: Array, mesh: Mesh, *axes: str | None) -> Array:
    return jax.lax.with_sharding_constraint(x, sharding(mesh, *axes))


class Linear(nnx.Module):
    def __init__(self, params: Mapping[str, Array], name: str) -> None:
        self.weight = nnx.Param(params[f"{name}.weight"])
        self.bias = nnx.Param(params[f"{name}.bias"]) if f"{name}.bias" in params else None
        self.lora_a, self.lora_b = (
            nnx.Param(params[key]) if key in params else None for key in (f"{name}.lora_a", f"{name}.lora_b")
        )

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = jnp.einsum("...i,oi->...o", x, self.weight[...])
        if self.lora_a is not None and self.lora_b is not None:
            y += jnp.einsum("...r,or->...o", jnp.einsum("...i,ri->...r", x, self.lora_a[...]), self.lora_b[...])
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
    def __init__(self, params: Mapping[str, Array], model: Architecture, mesh: Mesh) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(params, f"layers.{name}") for name in ("query", "key", "value", "output")
        )
        self.query_norm, self.key_norm = (
            RMSNorm(params, f"layers.{name}_norm", model.rms_norm_eps) if model.qk_norm else None
            for name in ("query", "key")
        )
        self.head_dim, self.mesh = model.head_dim, mesh

    def __call__(self, x: Hidden, by: Rotation, visible: Bool[Array, "rows 1 tokens tokens"]) -> Hidden:
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_dim) for project in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        # Context parallelism: a device keeps its own queries, and gathers the keys and values of the whole row.
        query = _laid_out(rotate(query, by), self.mesh, "batch", "tokens", "heads")
        key, value = (_laid_out(each, self.mesh, "batch", None, "kv_heads") for each in (rotate(key, by), value))
        mixed = jax.nn.dot_product_attention(query, key, value, mask=visible)
        return self.output(mixed.reshape(*x.shape[:2], -1))


class Layer(nnx.Module):
    def __init__(self, params: Mapping[str, Array], model: Architecture, mesh: Mesh) -> None:
        self.attention_norm = RMSNorm(params, "layers.attention_norm", model.rms_norm_eps)
        self.attention = Attention(params, model, mesh)
        self.mlp_norm = RMSNorm(params, "layers.mlp_norm", model.rms_norm_eps)
        self.gate, self.up, self.down = (Linear(params, f"layers.{name}") for name in ("gate", "up", "down"))

    def __call__(self, x: Hidden, by: Rotation, visible: Bool[Array, "rows 1 tokens tokens"]) -> Hidden:
        x = x + self.attention(self.attention_norm(x), by, visible)
        normal = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(normal)) * self.up(normal))


class Decoder(nnx.Module):
    """A view of `params` and `frozen`, built inside the function that is differentiated.

    The plain dictionary is what gets optimised and saved, so checkpoints do not depend on these classes.
    """

    def __init__(
        self,
        params: Mapping[str, Array],
        frozen: Mapping[str, Array],
        model: Architecture,
        precision: Precision,
        mesh: Mesh,
        remat: str = "full",
        lora_scale: float = 0,
    ) -> None:
        self.weights = nnx.data({**frozen, **params})
        self.learning, self.model, self.precision, self.mesh = frozenset(params), model, precision, mesh
        self.remat, self.lora_scale = remat, lora_scale

    def _cast(self, name: str, weight: Array) -> Array:
        return self.precision.apply(weight) if name in self.learning else weight.astype(self.precision.compute)

    def _gather(self, name: str, weight: Array | None = None) -> Array:
        """FSDP: a weight's `embed` axis is whole only while it is in use, and it travels in the compute dtype."""
        weight = self._cast(name, self.weights[name] if weight is None else weight)
        if name.endswith(".lora_b"):
            weight *= self.lora_scale
        axes = (None if axis == "embed" else axis for axis in logical_axes(self.model)[name][-weight.ndim :])
        return _laid_out(weight, self.mesh, *axes)

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        positions: Int[Array, "rows tokens"],
        segments: Int[Array, "rows tokens"],
        branches: Int[Array, "rows tokens"],
    ) -> Hidden:
        """A token sees itself and the earlier tokens of its segment that are on its own branch or on branch 0."""
        by, mesh = rotation(self.model.rope, self.model.head_dim, positions), self.mesh
        related = (branches[:, :, None] == branches[:, None, :]) | (branches[:, None, :] == 0)
        visible = jnp.tril(related & (segments[:, :, None] == segments[:, None, :]))
        visible = _laid_out(visible, mesh, "batch", "tokens")[:, None]

        def run(x: Hidden, weights: Params) -> tuple[Hidden, None]:
            layer = Layer({name: self._gather(name, weight) for name, weight in weights.items()}, self.model, mesh)
            return _laid_out(layer(x, by, visible), mesh, "batch", "tokens"), None

        x = _laid_out(self._cast("embedding.weight", self.weights["embedding.weight"][tokens]), mesh, "batch", "tokens")
        layers = {name: weight for name, weight in self.weights.items() if name.startswith("layers.")}
        x, _ = jax.lax.scan(jax.checkpoint(run, prevent_cse=False, policy=REMAT[self.remat]), x, layers)
        return RMSNorm({"norm.weight": self._gather("final_norm.weight")}, "norm", self.model.rms_norm_eps)(x)

    def values(self, hidden: Hidden) -> Float[Array, "rows tokens"]:
        """The critic's. They are no logits, and know no temperature."""
        return jnp.einsum("rte,e->rt", hidden, self._gather("value_head.weight"), preferred_element_type=jnp.float32)

    def logits(self, hidden: Float[Array, "rows tokens ... embed"]) -> Float[Array, "rows tokens ... vocab"]:
        head = self._gather("embedding.weight" if self.model.tie_word_embeddings else "head.weight")
        logits = jnp.einsum("...e,ve->...v", hidden, head, preferred_element_type=jnp.float32)
        return _laid_out(logits, self.mesh, "batch", "tokens", *[None] * (logits.ndim - 3), "vocab")

    def log_probs(
        self, hidden: Hidden, targets: Int[Array, "rows tokens"], temperature: float, entropy_learns: bool = False
    ) -> tuple[Float[Array, "rows tokens"], Float[Array, "rows tokens"]]:
        """Of each target, and the entropy. Neither pass holds more than one chunk's logits on a device."""
        rows, parts = len(targets), self.mesh.shape["context"]
        length = targets.shape[1] // parts
        size = min(HEAD_CHUNK, length)

        def chunks(x: Array) -> Array:
            x = x.reshape(rows, parts, length, *x.shape[2:])
            padded = jnp.pad(x, [(0, 0), (0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 3)])
            return jnp.moveaxis(padded.reshape(rows, parts, -1, size, *x.shape[3:]), 2, 0)

        def score(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
            logits = self.logits(chunk[0]) / temperature
            shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
            weights = jnp.exp(shifted)
            total = weights.sum(-1)
            entropy = jnp.log(total) - (weights * shifted).sum(-1) / total
            chosen = jnp.take_along_axis(shifted, chunk[1][..., None], -1)[..., 0] - jnp.log(total)
            return chosen, entropy if entropy_learns else jax.lax.stop_gradient(entropy)

        scores = jax.lax.map(jax.checkpoint(score, prevent_cse=False), (chunks(hidden), chunks(targets)))
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, 0, 2).reshape(rows, parts, -1)[..., :length].reshape(rows, -1), scores
        )
