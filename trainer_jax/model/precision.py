"""Which dtype each part of the step uses.

Master weights are float32, and the forward pass sees exactly the bits that the servers were sent. A weight's gradient
takes the weight's dtype, so a trained weight stays a float32 array up to the operation that uses it. Its gradient is
then summed over tokens and devices in float32, while its values travel and multiply in the compute dtype.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from trainer_jax.kernels.dtypes import compute_dtype


@dataclass(frozen=True)
class Precision:
    """The dtype of the weights that the servers are sent, and the dtype of the trainer's activations and products."""

    published: str
    compute: str

    @classmethod
    def for_backend(cls, published: str) -> "Precision":
        """Compute in the published dtype on an accelerator, and in float32 on a CPU, as the servers do."""
        return cls(published, compute_dtype(published))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded(weight: Array, dtype: str) -> Array:
    """Round the weight's values to those of `dtype`, and keep its own dtype. The gradient passes through unrounded."""
    # XLA is free to drop a cast down and up again, but not this.
    return jax.lax.reduce_precision(weight, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


rounded.defjvp(lambda dtype, weights, tangents: (rounded(weights[0], dtype), tangents[0]))


def project(x: Array, weight: Array) -> Array:
    """Compute `x @ weight.T` in the dtype of `x`. The weight's gradient has the weight's dtype."""
    return _project_float32(x, weight) if weight.dtype == jnp.float32 else jnp.einsum("...i,oi->...o", x, weight)


def _project_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    cast_weight = weight.astype(x.dtype)
    return jnp.einsum("...i,oi->...o", x, cast_weight), (x, cast_weight)


def _project_backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
    x, cast_weight = saved
    # To sum over two axes, even if one has length 1, XLA on a CPU first makes a slow transposed copy of `d_y`.
    factors = (d_y[0], x[0]) if len(x) == 1 else (d_y, x)
    d_weight = jnp.einsum("...o,...i->oi", *factors, preferred_element_type=jnp.float32)
    return jnp.einsum("...o,oi->...i", d_y, cast_weight), d_weight


_project_float32 = jax.custom_vjp(lambda x, weight: _project_forward(x, weight)[0])
_project_float32.defvjp(_project_forward, _project_backward)
