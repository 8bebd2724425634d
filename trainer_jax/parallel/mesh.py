"""Maps arrays' logical axes to the axes of the device mesh, and finds meshes that fit a model. This needs no JAX."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from bridge.errors import UserError
from bridge.models.architecture import Architecture
from trainer_jax.parallel.stages import divide_layers
from trainer_jax.settings import TrainerSettings

log = logging.getLogger(__name__)

# The mesh axes across which each logical axis is split. Any other logical axis is whole on every device.
MESH_AXES = {
    "batch": ("data", "fsdp", "expert"),
    "tokens": ("context",),
    "embed": ("fsdp", "context", "expert"),  # A stored weight's. It is gathered each time the weight is used.
    "expert_embed": ("fsdp", "context"),
    "all_layers": ("fsdp", "context", "expert"),  # The width of the table of per-layer embeddings.
    "experts": ("expert",),  # Experts are never gathered: the tokens are sent to them.
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "recurrent_heads": ("tensor", "context"),  # The activations of a layer that needs each row whole.
    "mlp": ("tensor",),
    "fused_mlp": ("tensor",),
    "expert_mlp": ("tensor",),
    "shared_mlp": ("tensor",),
    "vocab": ("tensor",),
}
# When the memory plan chooses the width of rows, it is a multiple of this many tokens.
LEAST_WIDTH = 1024


class MeshShape(NamedTuple):
    """The devices along each mesh axis, from the axis that needs the least bandwidth to the one that needs most."""

    data: int
    fsdp: int
    context: int
    tensor: int
    expert: int = 1
    pipeline: int = 1
    """The number of stages. Each has a mesh of the other axes, so no array is split along this one."""

    def __str__(self) -> str:
        optional = self._field_defaults
        shown = (f"{axis} = {size}" for axis, size in self._asdict().items() if axis not in optional or size > 1)
        return "{ " + ", ".join(shown) + " }"

    @property
    def size(self) -> int:
        return math.prod(self)

    def parts(self, *axes: str) -> int:
        """Return the number of shards into which an array with these logical axes is split."""
        return math.prod(getattr(self, mesh_axis) for axis in axes for mesh_axis in MESH_AXES.get(axis, ()))


def _divisible_sizes(model: Architecture, tokens: int) -> list[tuple[str, str, int]]:
    """List the logical axis, the name and the value of each size that the mesh must divide evenly."""
    sizes = [("embed", "hidden_size", model.hidden_size)]
    for layer in dict.fromkeys(model.all_layers):
        for kind in layer.parts:
            sizes += [(axis, name, size) for axis, (name, size) in kind.divisible_sizes().items()]
    return [*sizes, ("vocab", "vocab_size", model.vocab_size), ("tokens", "trainer.tokens_per_microbatch", tokens)]


def _why_unfit(
    shape: MeshShape, sizes: Iterable[tuple[str, str, int]], has_experts: bool, devices: int, use_all: bool
) -> str | None:
    """Say why this mesh cannot train a model with these `_divisible_sizes`, or return None if it can."""
    if shape.size > devices or (use_all and shape.size < devices):
        return f"it has {shape.size} devices, and there are {devices}"
    if shape.expert > 1 and not has_experts:
        return "the model has no experts"
    for axis, name, size in sizes:
        if size % shape.parts(axis):
            mesh_axes = [each for each in MESH_AXES[axis] if each != "expert" or shape.expert > 1]
            return f"{' x '.join(mesh_axes)} must divide {name} = {size}"
    return None


def _factorings(product: int, factors: int) -> Iterator[tuple[int, ...]]:
    """Yield every tuple of this many `factors` that has this `product`."""
    if factors == 1:
        yield (product,)
        return
    for first in range(1, product + 1):
        if product % first == 0:
            for rest in _factorings(product // first, factors - 1):
                yield first, *rest


def dividing_shapes(settings: TrainerSettings, model: Architecture, devices: int) -> list[MeshShape]:
    """List the meshes of exactly this many devices, without a pipeline, that divide the model's sizes evenly."""
    sizes = _divisible_sizes(model, settings.tokens_per_microbatch or LEAST_WIDTH)
    shapes = (MeshShape(*each) for each in _factorings(devices, len(MeshShape._fields) - 1))
    return [shape for shape in shapes if not _why_unfit(shape, sizes, model.experts is not None, devices, True)]


def _nearest(wanted: MeshShape, candidates: Iterable[MeshShape], devices: int) -> MeshShape:
    """Find the candidate whose sizes differ from the wanted ones by the least factors. Ties go to more FSDP."""

    def distance(other: MeshShape) -> tuple[float, int]:
        in_axes = sum(abs(math.log(size / wanted_size)) for size, wanted_size in zip(other, wanted, strict=True))
        in_devices = abs(math.log(other.size / min(wanted.size, devices)))
        return round(in_axes + 2 * in_devices, 9), -other.fsdp  # Leaving devices idle counts twice.

    return min(candidates, key=distance)


def complete_mesh(settings: TrainerSettings, model: Architecture, devices: int, use_all: bool = False) -> MeshShape:
    """Complete the mesh that the settings ask for, or raise a `UserError` that names the nearest one that fits.

    An `fsdp` that is not set takes the devices that the other axes leave, as far as the model's sizes allow. Any other
    axis that is not set is 1. With `use_all`, no device may stay idle.
    """
    asked = settings.mesh
    wanted = MeshShape(**{axis: size or 1 for axis, size in asked})
    divide_layers(model, wanted.pipeline)  # It refuses more stages than layers.
    sizes = _divisible_sizes(model, settings.tokens_per_microbatch or LEAST_WIDTH)
    why_unfit = partial(
        _why_unfit, sizes=sizes, has_experts=model.experts is not None, devices=devices, use_all=use_all
    )
    left_for_fsdp = max(1, devices // wanted._replace(fsdp=1).size)
    wanted = wanted._replace(fsdp=asked.fsdp or left_for_fsdp)
    reason = why_unfit(wanted)
    for fsdp in [asked.fsdp] if asked.fsdp else range(left_for_fsdp, 0, -1):
        shape = wanted._replace(fsdp=fsdp)
        if why_unfit(shape):
            continue
        if not asked.fsdp and shape.size < devices:
            log.warning("Training on only %d of %d devices: %s.", shape.size, devices, reason or "no larger mesh fits")
        return shape

    counts = [devices] if use_all else range(1, devices + 1)
    shapes = sorted(shape for count in counts for shape in dividing_shapes(settings, model, count))
    nearest = _nearest(wanted, shapes, devices)
    raise UserError(f"trainer.mesh = {wanted} does not fit: {reason}. The nearest that fits is {nearest}.")
