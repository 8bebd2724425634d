"""The model's NNX variables, and the ways between them and the flat names that checkpoints use."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from bridge.models.names import Parameter
from trainer_jax.kernels.attention import Kernel
from trainer_jax.kernels.experts.grouped import ExpertKernel
from trainer_jax.model.precision import Precision
from trainer_jax.parallel.sharding import sharding

Params = dict[str, Array]  # Keyed by the names in `bridge.models.names`.


@dataclass(frozen=True)
class Runtime:
    """Where and how a model is computed."""

    mesh: Mesh
    precision: Precision
    platform: str = "cpu"
    kernel: Kernel | None = None
    """The attention kernel. None means the plain formula."""
    remat: Callable[[int], str] = lambda width: "full"
    """Chooses a key of `REMAT` for rows of this many tokens."""
    unrolls: Callable[[int], bool] = lambda width: False
    """Says whether each layer is compiled on its own for rows of this many tokens, and not as a trip of a loop."""
    expert_kernel: ExpertKernel | None = None
    """What computes a mixture's experts. None means the platform's plain kernel."""


class Weight(nnx.Param[Any]):
    """A parameter of the model.

    Its metadata has `trained`, the spec of what its pipeline stage holds as `parameter`, the spec over all stages as
    `whole`, and `stage_mesh`.
    """

    @property
    def first_place(self) -> int:
        """The index at which this stage's part begins, along the first axis of the whole parameter."""
        layers = self.parameter.layers
        return int(self.whole.layers.index(layers[0])) if layers else 0


class AddedWeight(Weight):
    """A parameter that the pretrained model lacks: a LoRA matrix or the critic's value head."""


Weights = Mapping[str, Weight]

# Filters that choose what trains.
EVERYTHING = Weight
ADDED = AddedWeight
NOTHING = nnx.Nothing()


def abstract(parameter: Parameter, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """Describe the float32 array that holds a parameter on this mesh."""
    return jax.ShapeDtypeStruct(parameter.shape, jnp.float32, sharding=sharding(mesh, *parameter.axes))


def by_name(state: nnx.State[Any, Any]) -> dict[str, Weight]:
    """Return the variables of a state under their flat names."""
    return {weight.parameter.name: weight for _, weight in nnx.to_flat_state(state)}


def to_flat(state: nnx.State[Any, Any]) -> Params:
    """Return the arrays of a state, or of its gradient, under their flat names."""
    return {name: weight.get_value() for name, weight in by_name(state).items()}


class FlatWeights(MutableMapping[str, Array]):
    """A view of some of a model's variables, under their flat names. Assigning an array to a name changes the model.

    In a pipeline it has this host's stages' parts of the parameters, under the names that `StagedModel.key` gives.
    """

    def __init__(self, weights: Weights, mesh: Mesh, whole: Sequence[Parameter]) -> None:
        self.variables = weights
        self.mesh = mesh
        self.whole = whole
        """The parameters over all stages and hosts."""

    @property
    def parameters(self) -> list[Parameter]:
        return [weight.parameter for weight in self.variables.values()]

    @property
    def layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and sharding of each parameter, in float32."""
        return {name: abstract(weight.parameter, weight.stage_mesh) for name, weight in self.variables.items()}

    def __getitem__(self, name: str) -> Array:
        array: Array = self.variables[name].get_value()
        return array

    def __setitem__(self, name: str, array: Array) -> None:
        self.variables[name].set_value(array)

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"{name} cannot be removed from a model.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)
