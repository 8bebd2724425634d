"""Master weights are float32, but the forward pass sees exactly the bits that the servers were sent."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(weight: Array, dtype: str) -> Array:
    # XLA is free to drop a cast down and up again, but not this.
    return jax.lax.reduce_precision(weight, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


# The gradient passes through unrounded.
rounded.defjvp(lambda dtype, weights, tangents: (rounded(weights[0], dtype), tangents[0]))


@dataclass(frozen=True)
class Precision:
    published: str
    compute: str

    @classmethod
    def for_backend(cls, published: str) -> "Precision":
        return cls(published, "float32" if jax.default_backend() == "cpu" else "bfloat16")

    def apply(self, weight: Array) -> Array:
        """Called at each use of a weight, so that gradients add up in float32 and no second copy is kept."""
        return rounded(weight, self.published).astype(self.compute)
