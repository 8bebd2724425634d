"""What each kind of expert computes, on rows that are grouped by expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bridge.models.experts import SWIGLU_ALPHA, SWIGLU_LIMIT
from trainer_jax.kernels.experts.grouped import Product

Gates = Float[Array, "rows 1"]


class Groups(NamedTuple):
    """The rows of a tile, which lie in one group for each of its experts."""

    sizes: Int[Array, "experts"]
    grouped_product: Product

    def product(self, x: Array, weight: Array, inputs_first: bool = False) -> Array:
        """Multiply each row with its expert's matrix. The rows past the last group get arbitrary values.

        `weight` is [experts, outputs, inputs], or with `inputs_first` it is [experts, inputs, outputs].
        """
        if len(weight) == 1:
            return jnp.einsum("ri,io->ro" if inputs_first else "ri,oi->ro", x, weight[0])
        return self.grouped_product(x, weight, self.sizes, inputs_first)

    def bias(self, rows: int, bias: Float[Array, "experts outputs"]) -> Array:
        """Return each row's bias. The rows past the last group add nothing to its gradient."""
        if len(bias) == 1:
            return bias
        expert = (jnp.arange(rows)[:, None] >= self.sizes.cumsum()).sum(-1)
        return bias.at[expert].get(mode="fill", fill_value=0)


class GatedExperts(NamedTuple):
    """The weights of experts that compute `down(silu(gate(x)) * up(x))`."""

    gate: Array
    up: Array
    down: Array

    @staticmethod
    def axes() -> list[tuple[str, ...]]:
        widening = "experts", "expert_mlp", "expert_embed"
        return [widening, widening, ("experts", "expert_embed", "expert_mlp")]

    def mlp(self, groups: Groups, x: Array, gates: Gates) -> Array:
        """Return the outputs times `gates`. These apply before `down`, so the backward pass need not repeat it."""
        gate, up = (groups.product(x, weight).astype(jnp.float32) for weight in (self.gate, self.up))
        return groups.product((jax.nn.silu(gate) * up * gates).astype(x.dtype), self.down)


def _clamped_swiglu(gate_up: Array) -> Array:
    gate, up = jnp.unstack(gate_up.reshape(*gate_up.shape[:-1], -1, 2), axis=-1)
    gate = jnp.minimum(gate, SWIGLU_LIMIT).astype(jnp.float32)
    up = jnp.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT).astype(jnp.float32)
    return gate * jax.nn.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


class ClampedExperts(NamedTuple):
    """The weights of gpt-oss's experts. In `gate_up`, the outputs of the gate and of the up projection alternate."""

    gate_up: Array
    gate_up_bias: Array
    down: Array
    down_bias: Array

    @staticmethod
    def axes() -> list[tuple[str, ...]]:
        gate_up = [("experts", "expert_embed", "expert_mlp"), ("experts", "expert_mlp")]
        return [*gate_up, ("experts", "expert_mlp", "expert_embed"), ("experts", "expert_embed")]

    def mlp(self, groups: Groups, x: Array, gates: Gates) -> Array:
        gate_up = groups.product(x, self.gate_up, inputs_first=True) + groups.bias(len(x), self.gate_up_bias)
        activated = _clamped_swiglu(gate_up.astype(x.dtype)) * gates
        # The outputs are summed over the `tensor` axis, so each device adds its share of the bias.
        bias = groups.bias(len(x), self.down_bias) / jax.lax.axis_size("tensor")
        y = groups.product(activated.astype(x.dtype), self.down, inputs_first=True)
        return (y + gates * bias).astype(x.dtype)


ExpertWeights = GatedExperts | ClampedExperts
