"""Makes stored weights ready for use: rounded as the servers have them, and gathered across FSDP's devices."""

from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bridge.models.names import FLOAT32, TRAINED_IN_ROUTER
from trainer_jax.kernels.dtypes import gathered_in
from trainer_jax.model.precision import rounded
from trainer_jax.model.weights import Params, Runtime, Weight
from trainer_jax.parallel.sharding import laid_out

Module = TypeVar("Module", bound=nnx.Module)


@dataclass(frozen=True)
class Gatherer:
    """Prepares a weight at each use, so that no second copy of the model is kept."""

    runtime: Runtime
    lora_scale: float
    freeze_router: bool

    def module(self, module: Module, arrays: Params) -> Module:
        """Return a copy of the module that is ready to call. `arrays` has one layer's part of each stacked weight."""

        def gathered(path: Any, weight: Weight) -> nnx.Variable[Array]:
            array = arrays[weight.parameter.name] if weight.parameter.layers else weight[...]
            return weight.replace(self.gathered(weight, array))

        graphdef, state = nnx.split(module)
        return nnx.merge(graphdef, nnx.map_state(gathered, state))

    def gathered(self, weight: Weight, array: Array) -> Array:
        """Make the `embed` axis of `array`, which is all or one layer of `weight`, whole on each device.

        This is FSDP's all-gather. It moves the values in the compute dtype.
        """
        name = weight.parameter.name
        mesh = self.runtime.mesh
        axes = weight.parameter.axes[-array.ndim :]
        array = self.as_published(weight, array)
        if name.endswith(".lora_b"):
            array = array.astype(jnp.float32) * self.lora_scale

        def gather(array: Array) -> Array:
            # Without the first constraint, XLA may gather the float32 array and cast it afterwards.
            shard = laid_out(array, mesh, *axes)
            return laid_out(shard, mesh, *(None if axis == "embed" else axis for axis in axes))

        return gathered_in(array.dtype if name.endswith(FLOAT32) else self.runtime.precision.compute, gather, array)

    def as_published(self, weight: Weight, array: Array) -> Array:
        """Round `array`, a part of `weight`, to the values that the servers have.

        A trained weight stays float32, so that its gradient does too.
        """
        if weight.parameter.name.endswith(FLOAT32):
            return array
        if weight.parameter.name_in_layer in TRAINED_IN_ROUTER and self.freeze_router:
            array = jax.lax.stop_gradient(array)
        if weight.trained:
            return rounded(array, self.runtime.precision.published)
        return array.astype(self.runtime.precision.compute)
