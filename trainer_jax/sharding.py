"""Lays the devices out as a mesh, and arrays on it."""

from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bridge.architecture import Architecture
from bridge.errors import UserError
from trainer_jax.mesh import MESH_AXES, MeshShape, choose_mesh
from trainer_jax.settings import TrainerSettings


def make_mesh(settings: TrainerSettings, model: Architecture) -> Mesh:
    shape = choose_mesh(settings, model, jax.device_count(), use_all=jax.process_count() > 1)
    devices = sorted(jax.devices(), key=lambda device: device.process_index)[: shape.size]
    if devices[0].platform != "tpu" or shape.size < jax.device_count():
        return Mesh(np.reshape(devices, shape), MeshShape._fields)  # The last axes stay within a host.
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), MeshShape._fields)
    if shape.data % slices:
        raise UserError(f"Only replicas can span the {slices} slices. Set trainer.mesh.data to a multiple of that.")
    within, across = shape._replace(data=shape.data // slices), (slices, 1, 1, 1)
    return Mesh(
        mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True), shape._fields
    )


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """For an array whose leading axes are `axes`. With none, every device has all of it."""
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXES.get(axis or "") for axis in axes)))


def place(array: np.ndarray, layout: NamedSharding) -> Any:
    """Every host has `array`, and copies only its own part."""
    return jax.make_array_from_callback(array.shape, layout, lambda index: array[index])
