"""The linear map and the norm from which layers are built."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Float

from bridge.models.layer_kind import Norm
from trainer_jax.model.precision import project
from trainer_jax.model.weights import Weights

Hidden = Float[Array, "rows tokens embed"]
# Rematerialisation can keep the array of this name. A norm is then computed again without a pass over its input.
MEAN_SQUARE = "mean_square"


class Linear(nnx.Module):
    """Multiplies by the matrix called `name`. It adds a bias and a LoRA adapter if `weights` has them."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = weights[f"{name}.weight"]
        self.bias = weights.get(f"{name}.bias")
        self.lora_a = weights.get(f"{name}.lora_a")
        self.lora_b = weights.get(f"{name}.lora_b")

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = project(x, self.weight[...])
        if self.lora_a is not None and self.lora_b is not None:
            y += project(project(x, self.lora_a[...]), self.lora_b[...])
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


def normalised(x: Float[Array, "... features"], epsilon: float) -> Float[Array, "... features"]:
    """Divide the features by their root mean square. The result is float32."""
    x = x.astype(jnp.float32)
    mean_square = checkpoint_name(jnp.square(x).mean(-1), MEAN_SQUARE)
    return x * jax.lax.rsqrt(mean_square[..., None] + epsilon)


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, norm: Norm) -> None:
        self.weight = weights[f"{name}.weight"]
        self.norm = norm

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        unit = normalised(x, self.norm.epsilon)
        if self.norm.zero_centered:  # In bfloat16, 1 + weight would lose most of a small weight.
            return (unit * (1 + self.weight[...].astype(jnp.float32))).astype(x.dtype)
        return (unit.astype(x.dtype) * self.weight[...]).astype(x.dtype)


def optional_norm(weights: Weights, name: str, norm: Norm) -> Callable[[Array], Array]:
    """Make the norm called `name`, or the identity if `weights` has no such norm."""
    return RMSNorm(weights, name, norm) if f"{name}.weight" in weights else nnx.identity
