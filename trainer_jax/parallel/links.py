"""Carries arrays from the devices of one pipeline stage to those of another, within a process or between hosts."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# How often a thread that waits for another stage checks whether that has failed.
POLL_SECONDS = 0.1
EACH_DEVICE = PartitionSpec(("stage", "device"))


class LocalLink:
    """Joins two stages of this process, which may run in different threads. It holds one tree of arrays at a time."""

    def __init__(self, stopped: threading.Event) -> None:
        """Once `stopped` is set, sending and receiving raise `CancelledError`."""
        self._queue: queue.Queue[Any] = queue.Queue(maxsize=1)
        self._stopped = stopped

    def send(self, arrays: Any) -> None:
        self._wait_for(partial(self._queue.put, arrays))

    def receive(self, like: Any) -> Any:
        """Return the next arrays that are sent, with the shardings of `like`."""
        return jax.device_put(self._wait_for(self._queue.get), jax.tree.map(lambda each: each.sharding, like))

    def _wait_for(self, action: Callable[..., Any]) -> Any:
        while not self._stopped.is_set():
            with suppress(queue.Empty, queue.Full):
                return action(timeout=POLL_SECONDS)
        raise CancelledError


class RemoteLink:
    """Joins two stages on different hosts. Each device sends its shards to the one at its place in the other stage.

    This is a collective of both stages' devices. So they must send and receive in the same order, in both directions.
    """

    def __init__(self, source: Mesh, target: Mesh) -> None:
        # Both directions get the same mesh, so that they share their connections.
        ends = sorted([source, target], key=lambda mesh: mesh.devices.flat[0].id)
        self._mesh = Mesh(np.stack([mesh.devices.ravel() for mesh in ends]), ("stage", "device"))
        self._sender = ends.index(source)

    def send(self, arrays: Any) -> None:
        self._exchange(arrays)

    def receive(self, like: Any) -> Any:
        """Return the next arrays that are sent. `like` has their shapes, their dtypes and their shardings here."""
        zeros = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype, device=each.sharding), like)
        return jax.tree.map(
            lambda each, arrived: _relabel(arrived, each.shape, each.sharding), like, self._exchange(zeros)
        )

    def _exchange(self, arrays: Any) -> Any:
        def on_both_stages(array: Array) -> Array:
            first, *others = array.sharding.shard_shape(array.shape)
            return _relabel(array, (self._mesh.size * first, *others), NamedSharding(self._mesh, EACH_DEVICE))

        return _permute(self._mesh, self._sender, jax.tree.map(on_both_stages, arrays))


Link = LocalLink | RemoteLink


def link_between(source: Mesh, target: Mesh, stopped: threading.Event) -> Link:
    """Return a link from one stage's mesh to another's. `arrange` gives them either one host, or none in common."""
    is_local = source.devices.flat[0].process_index == target.devices.flat[0].process_index
    return LocalLink(stopped) if is_local else RemoteLink(source, target)


def _relabel(array: Array, shape: tuple[int, ...], layout: NamedSharding) -> Array:
    """Make another array out of this host's shards of `array`, without copying them."""
    return jax.make_array_from_single_device_arrays(shape, layout, [shard.data for shard in array.addressable_shards])


@partial(jax.jit, static_argnums=(0, 1))
def _permute(mesh: Mesh, sender: int, arrays: Any) -> Any:
    send = partial(jax.lax.ppermute, axis_name="stage", perm=[(sender, 1 - sender)])
    return jax.shard_map(send, mesh=mesh, in_specs=EACH_DEVICE, out_specs=EACH_DEVICE)(arrays)
