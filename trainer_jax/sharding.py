"""The device mesh, and the one table that maps logical axes onto it."""

import logging

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from bridge.architecture import Architecture
from bridge.errors import UserError
from trainer_jax.settings import MeshSettings

log = logging.getLogger(__name__)

# Any other logical axis is whole on every device.
MESH_AXES = {"batch": "fsdp", "embed": "fsdp"}


def make_mesh(settings: MeshSettings, model: Architecture) -> Mesh:
    devices = jax.devices()
    wanted = settings.fsdp or len(devices)
    size = max(size for size in range(1, min(wanted, len(devices)) + 1) if model.hidden_size % size == 0)
    if size != wanted:
        reason = f"there are {len(devices)} devices, and the hidden size of {model.hidden_size} must divide evenly"
        if settings.fsdp:
            raise UserError(f"trainer.mesh.fsdp = {wanted} does not fit: {reason}. The nearest that fits is {size}.")
        log.warning("Training on only %d devices: %s.", size, reason)
    return jax.make_mesh((size,), ("fsdp",), (AxisType.Auto,), devices=devices[:size])


def sharding(mesh: Mesh, *axes: str) -> NamedSharding:
    """For an array whose leading axes are `axes`. With none, every device has all of it."""
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXES.get(axis) for axis in axes)))
