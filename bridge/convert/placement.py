"""Takes HuggingFace's tensors out of arrays whose axes have names.

Naming an array's axes says at once how it is transposed, reshaped and stacked, and gives the shape that it must have.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bridge.convert.saved_arrays import SavedArrays
from bridge.hf.tensors import LazyTensors
from bridge.models.architecture import Architecture
from bridge.models.names import Index, Parameter, Shape, model_parameters, published_dtype

# For each axis of an array, the names of the axes that are joined in it. The last of them varies fastest.
Axes = tuple[tuple[str, ...], ...]

# The axes along which tensors may be stacked, each with what stands for its number in an array's name.
STACKS = {"layers": "{layer}", "experts": "{expert}"}
# The trainer's axes that a mapping calls by another name, or sees as two. It also sees an axis of heads as two.
_AXIS_NAMES = {
    "fused_mlp": ("gate_up", "mlp"),
    "routes": ("experts",),
    "expert_embed": ("embed",),
    "expert_mlp": ("mlp",),
    "shared_mlp": ("mlp",),
}


def names_in(axes: Axes) -> list[str]:
    return [name for axis in axes for name in axis]


def shape_of(axes: Axes, sizes: Mapping[str, int]) -> Shape:
    return tuple(math.prod(sizes[name] for name in axis) for axis in axes)


def axes_text(axes: Axes) -> str:
    """Write axes as a mapping file does, such as "embed (heads head_dim)"."""
    return " ".join(axis[0] if len(axis) == 1 else f"({' '.join(axis)})" for axis in axes)


class Target(NamedTuple):
    """One kind of tensor that a model needs, such as the query matrices of all its layers."""

    parameter: Parameter
    axes: Axes
    """The axes of one tensor."""
    stacks: tuple[str, ...]
    sizes: dict[str, int]

    @property
    def key(self) -> str:
        """A name that no other target has. Two have the same `pattern` if the shape differs between layers."""
        return self.parameter.name

    @property
    def pattern(self) -> str:
        """HuggingFace's name for the tensors, with `{layer}` and `{expert}` in place of the numbers."""
        return self.parameter.pattern.format(*STACKS.values())

    def array_name(self, pattern: str, index: Index) -> str:
        """Fill into `pattern` the numbers of the layer and the expert of the tensor at `index`."""
        numbers = (self.parameter.layers[index[0]], *index[1:]) if index else ()
        for placeholder, number in zip(STACKS.values(), numbers, strict=False):
            pattern = pattern.replace(placeholder, str(number))
        return pattern

    def place(self, pattern: str, axes: Axes, index: Index) -> "Placement":
        """Place the tensor at `index` in the array that `pattern` names, which has `axes`."""
        picks = {stack: position for stack, position in zip(self.stacks, index, strict=True) if stack in names_in(axes)}
        return Placement(self.array_name(pattern, index), axes, self.axes, self.sizes, picks)


def _head_counts(model: Architecture, parameter: Parameter) -> dict[str, int]:
    """Return the number of heads along each axis of heads, if the parameter is in a layer of attention."""
    spec = model.layers[parameter.layers[0]].mixer.kernel_spec(None) if parameter.layers else None
    return {"heads": spec.query_heads, "kv_heads": spec.key_heads} if spec else {}


def targets_of(model: Architecture) -> list[Target]:
    targets = []
    for parameter in model_parameters(model):
        heads = _head_counts(model, parameter)
        axis_names = _AXIS_NAMES | {name: (name, "head_dim") for name in heads}
        fixed_sizes = heads | {"gate_up": 2}
        stacks = tuple(STACKS)[: parameter.stacks]
        sizes = dict(zip(stacks, parameter.shape, strict=False))
        axes = tuple(axis_names.get(name, (name,)) for name in parameter.axes[parameter.stacks :])
        for axis, size in zip(axes, parameter.shape[parameter.stacks :], strict=True):
            fixed = math.prod(fixed_sizes.get(name, 1) for name in axis)
            sizes |= {name: fixed_sizes.get(name, size // fixed) for name in axis}
        targets.append(Target(parameter, axes, stacks, sizes))
    return targets


class Slice(NamedTuple):
    """The part of an array from `start` to `stop` along `axis`."""

    axis: int
    start: int
    stop: int


class Placement(NamedTuple):
    """Says where in which array one tensor is."""

    array: str
    array_axes: Axes
    tensor_axes: Axes
    sizes: Mapping[str, int]
    picks: Mapping[str, int]
    """The tensor's position along each axis that stacks tensors."""
    part: Slice | None = None
    """If it is set, `array_axes` describes only this part of the array."""

    @property
    def tensor_shape(self) -> Shape:
        return shape_of(self.tensor_axes, self.sizes)

    def array_shape(self, found: Shape) -> Shape:
        """Return the shape that the array must have. A sliced axis may be as long as it is in `found`."""
        shape = list(shape_of(self.array_axes, self.sizes))
        if self.part:
            axis, _, stop = self.part
            shape[axis] = max(stop, found[axis]) if len(found) == len(shape) else stop
        return tuple(shape)

    def overlaps(self, other: "Placement") -> bool:
        """Whether the two tensors share values, given that they are in the same array at the same `picks`."""
        if self.part and other.part and self.part.axis == other.part.axis:
            return self.part.start < other.part.stop and other.part.start < self.part.stop
        return True

    def take(self, values: np.ndarray) -> np.ndarray:
        """Take the tensor out of the array's `values`."""
        if self.part:
            values = values[(slice(None),) * self.part.axis + (slice(self.part.start, self.part.stop),)]
        names = names_in(self.array_axes)
        values = values.reshape([self.sizes[name] for name in names])
        order = [names.index(name) for name in (*self.picks, *names_in(self.tensor_axes))]
        return values.transpose(order)[tuple(self.picks.values())].reshape(self.tensor_shape)


def expected_shapes(placements: Mapping[str, Placement], found: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape that each array must have. If its tensors disagree, it is one that differs from `found`."""
    shapes: dict[str, Shape] = {}
    for placement in placements.values():
        name = placement.array
        if name not in shapes or shapes[name] == found.get(name):
            shapes[name] = placement.array_shape(found.get(name, ()))
    return shapes


def placed_tensors(
    saved: SavedArrays, wrapper: str, placements: Mapping[str, Placement], dtype: str | None
) -> LazyTensors:
    """Return the tensors that `placements` locates among the arrays under `wrapper`."""
    layout = {}
    for tensor, placement in placements.items():
        stored_dtype = saved.dtype(wrapper + placement.array)
        layout[tensor] = np.dtype(published_dtype(tensor, dtype) if dtype else stored_dtype), placement.tensor_shape
    tensor_counts = Counter(placement.array for placement in placements.values())
    # Stacked tensors share compressed chunks, so reading one costs as much as reading all. Two arrays are cached,
    # because fusing experts alternates between the gate and up projections.
    read_stack = lru_cache(2)(saved.read)

    def read(tensor: str) -> np.ndarray:
        placement = placements[tensor]
        read_array = read_stack if tensor_counts[placement.array] > 1 else saved.read
        values = placement.take(read_array(wrapper + placement.array))
        return np.array(values, layout[tensor][0], order="C")  # A view would keep its whole stack in memory.

    return layout, read
