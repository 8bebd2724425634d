"""Arranges the devices as a mesh, and shards arrays across it."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bridge.errors import UserError
from trainer_jax.parallel.cpu_cache import bypass_cache_on_cpu_meshes
from trainer_jax.parallel.mesh import MESH_AXES, MeshShape

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
STAGE_AXES = tuple(axis for axis in MeshShape._fields if axis != "pipeline")


def arrange(shape: MeshShape, available: Sequence[Any]) -> Mesh:
    """Make a mesh of this shape, in which the axes that need the most bandwidth get the fastest links."""
    bypass_cache_on_cpu_meshes()
    devices = sorted(available, key=lambda device: device.process_index)[: shape.size]
    sizes = _stage_sizes(shape)
    if shape.pipeline > 1:
        _check_stages_fit_hosts(devices, shape)
        return Mesh(np.reshape(devices, (shape.pipeline, *sizes)), ("pipeline", *STAGE_AXES))
    if devices[0].platform != "tpu" or shape.size < len(available):
        return Mesh(np.reshape(devices, sizes), STAGE_AXES)  # The last axes stay within a host.
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), STAGE_AXES)
    if shape.data % slices:
        raise UserError(f"Only the data axis can span TPU slices. Set trainer.mesh.data to a multiple of {slices}.")
    within_slice = _stage_sizes(shape._replace(data=shape.data // slices))
    across_slices = _stage_sizes(MeshShape(slices, 1, 1, 1))
    grid = mesh_utils.create_hybrid_device_mesh(within_slice, across_slices, devices, allow_split_physical_axes=True)
    return Mesh(grid, STAGE_AXES)


def _stage_sizes(shape: MeshShape) -> tuple[int, ...]:
    return tuple(getattr(shape, axis) for axis in STAGE_AXES)


def _check_stages_fit_hosts(devices: Sequence[Any], shape: MeshShape) -> None:
    """Raise a `UserError` unless each stage has whole hosts, or lies within one host."""
    by_stage = np.reshape([device.process_index for device in devices], (shape.pipeline, -1))
    stages_of_host = Counter(host for own in by_stage for host in set(own))
    if any(len(set(own)) > 1 and any(stages_of_host[host] > 1 for host in own) for own in by_stage):
        raise UserError(
            f"trainer.mesh.pipeline = {shape.pipeline} does not fit {len(stages_of_host)} hosts: a stage must have "
            "whole hosts, or lie within one. Choose a number that divides the hosts, or a multiple of them."
        )


def stage_meshes(mesh: Mesh) -> list[Mesh]:
    """Return the mesh of each pipeline stage. Without a pipeline, that is `mesh` alone."""
    return [Mesh(devices, STAGE_AXES) for devices in mesh.devices] if "pipeline" in mesh.shape else [mesh]


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def local_devices() -> int:
    """Return how many devices JAX has on this host. The first call to JAX fixes them for the life of the process."""
    return jax.local_device_count()


def device_memory() -> int:
    """Return the bytes that JAX may use on each device. CPU devices share half the host's or container's memory."""
    if statistics := jax.local_devices()[0].memory_stats():
        return int(statistics["bytes_limit"])
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limits.append(int(Path(file).read_text()))
    return min(limits) // (2 * jax.local_device_count())


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """Return the sharding of an array whose leading logical axes are `axes`. With none, the array is replicated."""
    return NamedSharding(mesh, PartitionSpec(*(MESH_AXES.get(axis or "") for axis in axes)))


def batch_rows(mesh: Mesh) -> int:
    """Return the number of rows in a micro-batch: one for each data-parallel replica."""
    return MeshShape(**mesh.shape).parts("batch")


def laid_out(x: jax.Array, mesh: Mesh, *axes: str | None) -> jax.Array:
    """Constrain a traced array to the sharding of these logical axes."""
    return jax.lax.with_sharding_constraint(x, sharding(mesh, *axes))


def place(array: np.ndarray, layout: NamedSharding) -> Any:
    """Put an array that every host has onto the devices. Each host copies only its own shards."""
    return jax.make_array_from_callback(array.shape, layout, lambda index: array[index])
