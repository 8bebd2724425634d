"""The decoder of every supported family. What a family has follows from which parameters exist."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from bridge.names import logical_axes
from trainer_jax import head
from trainer_jax.attention.kernel import RESIDUAL, Attend, Kernel, attention_for
from trainer_jax.packing import Microbatch
from trainer_jax.precision import Precision
from trainer_jax.rope import Rotation, rotate, rotation
from trainer_jax.sharding import laid_out

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from bridge.architecture import Architecture

    Hidden = Float[Array, "rows tokens embed"]

Params = dict[str, Array]  # Named as in bridge.names.

# What the backward pass keeps of a layer, besides its input. A gathered weight is never kept.
REMAT = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(RESIDUAL),
    ),
    # Within a layer, only what comes from activations has more than two axes.
    "none": lambda primitive, *inputs, **_: any(each.ndim > 2 for each in inputs),
}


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
    def __init__(self, params: Mapping[str, Array], model: Architecture) -> None:
        self.query, self.key, self.value, self.output = (
            Linear(params, f"layers.{name}") for name in ("query", "key", "value", "output")
        )
        self.query_norm, self.key_norm = (
            RMSNorm(params, f"layers.{name}_norm", model.rms_norm_eps) if model.qk_norm else None
            for name in ("query", "key")
        )
        self.head_dim = model.head_dim

    def __call__(self, x: Hidden, by: Rotation, attend: Attend) -> Hidden:
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_dim) for project in (self.query, self.key, self.value)
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        mixed = attend(rotate(query, by), rotate(key, by), value)
        return self.output(mixed.reshape(*x.shape[:2], -1))


class Layer(nnx.Module):
    def __init__(self, params: Mapping[str, Array], model: Architecture) -> None:
        self.attention_norm = RMSNorm(params, "layers.attention_norm", model.rms_norm_eps)
        self.attention = Attention(params, model)
        self.mlp_norm = RMSNorm(params, "layers.mlp_norm", model.rms_norm_eps)
        self.gate, self.up, self.down = (Linear(params, f"layers.{name}") for name in ("gate", "up", "down"))

    def __call__(self, x: Hidden, by: Rotation, attend: Attend) -> Hidden:
        x = x + self.attention(self.attention_norm(x), by, attend)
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
        remat: Callable[[int], str] = lambda width: "full",
        lora_scale: float = 0,
        kernel: Kernel | None = None,
    ) -> None:
        self.weights = nnx.data({**frozen, **params})
        self.learning, self.model, self.precision, self.mesh = frozenset(params), model, precision, mesh
        self.remat, self.lora_scale, self.kernel = remat, lora_scale, kernel

    def _cast(self, name: str, weight: Array) -> Array:
        return self.precision.apply(weight) if name in self.learning else weight.astype(self.precision.compute)

    def _gather(self, name: str, weight: Array | None = None) -> Array:
        """FSDP: a weight's `embed` axis is whole only while it is in use, and it travels in the compute dtype."""
        weight = self._cast(name, self.weights[name] if weight is None else weight)
        if name.endswith(".lora_b"):
            weight *= self.lora_scale
        axes = (None if axis == "embed" else axis for axis in logical_axes(self.model)[name][-weight.ndim :])
        return laid_out(weight, self.mesh, *axes)

    def __call__(
        self, tokens: Int[Array, "rows tokens"], positions: Int[Array, "rows tokens"], ends: Int[Array, "rows tokens"]
    ) -> Hidden:
        by, mesh = rotation(self.model.rope, self.model.head_dim, positions), self.mesh
        attend, policy = attention_for(ends, mesh, self.kernel), REMAT[self.remat(tokens.shape[1])]

        def run(x: Hidden, weights: Params) -> tuple[Hidden, None]:
            layer = Layer({name: self._gather(name, weight) for name, weight in weights.items()}, self.model)
            return laid_out(layer(x, by, attend), mesh, "batch", "tokens"), None

        x = laid_out(self._cast("embedding.weight", self.weights["embedding.weight"][tokens]), mesh, "batch", "tokens")
        layers = {name: weight for name, weight in self.weights.items() if name.startswith("layers.")}
        x, _ = jax.lax.scan(jax.checkpoint(run, prevent_cse=False, policy=policy), x, layers)
        return RMSNorm({"norm.weight": self._gather("final_norm.weight")}, "norm", self.model.rms_norm_eps)(x)

    @property
    def head(self) -> Float[Array, "vocab embed"]:
        return self._gather("embedding.weight" if self.model.tie_word_embeddings else "head.weight")

    def log_probs(self, batch: Microbatch, temperature: float, entropy_learns: bool = False) -> tuple[Array, Array]:
        """Of each trained token's target, and its entropy."""
        hidden, how = (
            self(batch.tokens, batch.positions, batch.ends),
            head.Scoring(self.mesh, temperature, entropy_learns),
        )
        return head.log_probs(how, self.head, hidden, batch.targets, batch.columns["mask"] > 0)

    def values(self, batch: Microbatch) -> Float[Array, "rows tokens"]:
        """The critic's. They are no logits, and know no temperature."""
        hidden = self(batch.tokens, batch.positions, batch.ends)
        return jnp.einsum("rte,e->rt", hidden, self._gather("value_head.weight"), preferred_element_type=jnp.float32)
