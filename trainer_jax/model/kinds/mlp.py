"""The forward pass of the dense gated MLP."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bridge.models.mlp import DenseMLP
from trainer_jax.model.linear import Hidden, Linear
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class GatedMLP(nnx.Module):
    """Computes `down(activation(gate(x)) * up(x))` with the matrices whose names start with `prefix`."""

    def __init__(self, weights: Weights, prefix: str, fused: bool = False, activation: str = "silu") -> None:
        names = ["gate_up"] if fused else ["gate", "up"]
        self.inputs = nnx.List([Linear(weights, f"{prefix}.{name}") for name in names])
        self.down = Linear(weights, f"{prefix}.down")
        self.fused = fused
        self.activation = activation

    def __call__(self, x: Hidden) -> Hidden:
        products = [linear(x) for linear in self.inputs]
        gate, up = jnp.split(products[0], 2, axis=-1) if self.fused else products
        return self.down(ACTIVATIONS[self.activation](gate) * up)


class Dense(nnx.Module):
    """A layer's MLP through which every token passes. It reports no statistics."""

    def __init__(self, weights: Weights, spec: DenseMLP) -> None:
        self.mlp = GatedMLP(weights, "layers", spec.fused_mlp, spec.activation)

    def __call__(self, x: Hidden, batch: Microbatch, runtime: Runtime) -> tuple[Hidden, dict[str, Array]]:
        return self.mlp(x), {}
