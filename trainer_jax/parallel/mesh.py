"""Maps arrays' logical axes to the axes of the device mesh, and chooses a mesh that fits. This needs no JAX."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from bridge.errors import UserError
from bridge.models.architecture import Architecture
from trainer_jax.settings import MeshSettings, TrainerSettings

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
# The most devices that the `expert` axis gets by default. Its traffic grows with its size, and a host has about 8 GPUs.
MOST_EXPERT_DEVICES = 8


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


def _all_shapes(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    """Yield every tuple of `axes` sizes whose product is at most `devices`."""
    if not axes:
        yield ()
        return
    for size in range(1, devices + 1):
        for rest in _all_shapes(devices // size, axes - 1):
            yield size, *rest


def _nearest(wanted: MeshShape, candidates: Iterable[MeshShape], devices: int) -> MeshShape:
    """Find the candidate whose sizes differ from the wanted ones by the least factors. Ties go to more FSDP."""

    def distance(other: MeshShape) -> tuple[float, int]:
        in_axes = sum(abs(math.log(size / wanted_size)) for size, wanted_size in zip(other, wanted, strict=True))
        in_devices = abs(math.log(other.size / min(wanted.size, devices)))
        return round(in_axes + 2 * in_devices, 9), -other.fsdp  # Leaving devices idle counts twice.

    return min(candidates, key=distance)


def _with_expert_axis(shape: MeshShape, experts: int) -> MeshShape:
    """Move devices from `fsdp` to `expert`. Tokens then travel to the experts, which are far larger than they are."""
    size = max(size for size in range(1, MOST_EXPERT_DEVICES + 1) if shape.fsdp % size == 0 and experts % size == 0)
    return shape._replace(fsdp=shape.fsdp // size, expert=size)


def choose_mesh(settings: TrainerSettings, model: Architecture, devices: int, use_all: bool = False) -> MeshShape:
    """Complete the mesh that the settings ask for, or raise a `UserError` that names the nearest one that fits.

    An `fsdp` that is not set takes the devices that the other axes leave, as far as the model's sizes allow. With
    `use_all`, no device may stay idle. If the settings ask for nothing, a mixture also gets an `expert` axis.
    """
    asked = settings.mesh
    expert, pipeline = asked.expert or 1, asked.pipeline or 1
    sizes = _divisible_sizes(model, settings.tokens_per_microbatch or LEAST_WIDTH)
    why_unfit = partial(
        _why_unfit, sizes=sizes, has_experts=model.experts is not None, devices=devices, use_all=use_all
    )
    left_for_fsdp = max(1, devices // (asked.data * asked.context * asked.tensor * expert * pipeline))
    wanted = MeshShape(asked.data, asked.fsdp or left_for_fsdp, asked.context, asked.tensor, expert, pipeline)
    reason = why_unfit(wanted)
    for fsdp in [asked.fsdp] if asked.fsdp else range(left_for_fsdp, 0, -1):
        shape = wanted._replace(fsdp=fsdp)
        if why_unfit(shape):
            continue
        if not asked.fsdp and shape.size < devices:
            log.warning("Training on only %d of %d devices: %s.", shape.size, devices, reason or "no larger mesh fits")
        return _with_expert_axis(shape, model.experts.count) if model.experts and asked == MeshSettings() else shape

    shapes = (MeshShape(*sizes) for sizes in _all_shapes(devices, len(wanted) - 1))
    nearest = _nearest(wanted, (shape for shape in shapes if not why_unfit(shape)), devices)
    raise UserError(f"trainer.mesh = {wanted} does not fit: {reason}. The nearest that fits is {nearest}.")
