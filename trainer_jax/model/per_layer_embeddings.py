"""The forward pass of Gemma 4's per-layer embeddings."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from bridge.models.layer_kind import Norm
from trainer_jax.model.linear import Hidden, Linear, RMSNorm
from trainer_jax.model.weights import Weights


class PerLayerInputs(nnx.Module):
    """Makes every layer's embedding of each token, from a row of the table and the token's usual embedding."""

    def __init__(self, weights: Weights, norm: Norm) -> None:
        self.projection = Linear(weights, "per_layer_projection")
        self.norm = RMSNorm(weights, "per_layer_norm", norm)

    def __call__(
        self, embedded: Hidden, looked_up: Float[Array, "rows tokens all_layers"]
    ) -> Float[Array, "layers rows tokens size"]:
        size = self.norm.weight.shape[0]
        by_layer = (*embedded.shape[:2], -1, size)
        projected = self.projection(embedded) * embedded.shape[-1] ** -0.5
        both = self.norm(projected.reshape(by_layer)) + looked_up.reshape(by_layer) * size**0.5
        return jnp.moveaxis(both * 2**-0.5, 2, 0)


class PerLayerGate(nnx.Module):
    """Computes what a layer adds to the residual stream from its own embedding of each token."""

    def __init__(self, weights: Weights, norm: Norm) -> None:
        self.gate = Linear(weights, "layers.per_layer_gate")
        self.output = Linear(weights, "layers.per_layer_output")
        self.norm = RMSNorm(weights, "layers.per_layer_output_norm", norm)

    def __call__(self, x: Hidden, embedding: Float[Array, "rows tokens size"]) -> Hidden:
        return self.norm(self.output(jax.nn.gelu(self.gate(x), approximate=True) * embedding))
