"""Makes Orbax write and read an array in parts, since no host, or no one mesh, may hold all of a stacked parameter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint._src.serialization import tensorstore_utils as ts_utils  # Its public twins are deprecated.

from bridge.models.names import Index, Shape


@dataclass
class LazyArray:
    """An array whose tensors are read one at a time, as they are written."""

    shape: Shape
    dtype: np.dtype
    tensors: Mapping[str, Index]  # Each tensor's index in the array, by the tensor's name.
    read: Callable[[str], np.ndarray]


class _Writer(ocp.type_handlers.NumpyHandler):
    """Writes a `LazyArray` from process 0, in the background. Any reader sees an ordinary array."""

    async def serialize(self, values: Sequence[LazyArray], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        if jax.process_index() != 0:
            return []
        return [ocp.future.CommitFutureAwaitingContractedSignals(self._write(values, infos, args))]

    async def _write(self, values: Sequence[LazyArray], infos: Sequence[Any], args: Sequence[Any]) -> None:
        for value, info, arg in zip(values, infos, args, strict=True):
            target = await _open_to_write(value, value.shape, info, arg)
            for name, index in value.tensors.items():
                await target[index].write(value.read(name).astype(value.dtype, copy=False))


@dataclass
class SplitArray:
    """An array that is split along its first axis, into parts that are sharded over different devices."""

    shape: Shape
    dtype: np.dtype
    block: Shape  # Every shard of every part is made of whole blocks of this shape.
    parts: dict[int, jax.Array]  # Those that have shards in this process, by the index at which they begin.

    def own_shards(self) -> list[tuple[Index, np.ndarray]]:
        """Copy the shards that this process writes to the host. Each comes with the index of its first value."""
        shards = []
        for first, part in self.parts.items():
            for shard in part.addressable_shards:
                if shard.replica_id == 0:
                    start, *others = (axis.start or 0 for axis in shard.index)
                    # A later update reuses the device's memory, which on a CPU `np.asarray` would share.
                    shards.append(((first + start, *others), np.array(shard.data)))
        return shards


class _SplitWriter(ocp.type_handlers.NumpyHandler):
    """Writes each process's shards of a `SplitArray`, in the background. Any reader sees an ordinary array."""

    async def serialize(self, values: Sequence[SplitArray], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        arrays = [(replace(value, parts={}), value.own_shards()) for value in values]
        return [ocp.future.CommitFutureAwaitingContractedSignals(self._write(arrays, infos, args))]

    async def _write(self, arrays: Sequence[tuple[SplitArray, Any]], infos: Sequence[Any], args: Sequence[Any]) -> None:
        for (value, shards), info, arg in zip(arrays, infos, args, strict=True):
            target = await _open_to_write(value, value.block, info, arg)
            writes = []
            for corner, shard in shards:
                index = tuple(slice(start, start + size) for start, size in zip(corner, shard.shape, strict=True))
                writes.append(target[index].write(shard, can_reference_source_data_indefinitely=True))
            for write in writes:
                await write


async def _open_to_write(value: LazyArray | SplitArray, block: Shape, info: Any, arg: Any) -> Any:
    """Open this process's store of an array, whose chunks divide `block`. Orbax merges the processes' stores."""
    await info.await_path_creation()
    process = jax.process_index()
    spec = ts_utils.build_array_write_spec(
        info,
        arg,
        global_shape=value.shape,
        local_shape=block,
        dtype=value.dtype,
        use_ocdbt=info.is_ocdbt_checkpoint,
        process_index=process,
    )
    # Only process 0 writes the array's metadata.
    mode: dict[str, Any] = {"assume_metadata": True} if process else {"create": True}
    return await tensorstore.open(spec.json, open=True, context=info.ts_context, **mode)


class _Opening:
    """Restores each array as an open TensorStore, which reads only what is indexed."""

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        stores = []
        for info in infos:
            spec = ts_utils.build_array_read_spec(info, use_ocdbt=info.is_ocdbt_checkpoint)
            stores.append(await tensorstore.open(spec.json, open=True, context=info.ts_context))
        return stores


class _NumpyOpener(_Opening, ocp.type_handlers.NumpyHandler):
    """Opens the arrays that the converter wrote."""


class _ArrayOpener(_Opening, ocp.type_handlers.ArrayHandler):
    """Opens the arrays that a trainer wrote."""


class _ScalarOpener(_Opening, ocp.type_handlers.ScalarHandler):
    """Opens scalars, so that another program's checkpoint gets an error about its names and not its types."""


def short_message(error: Exception) -> str:
    """Return the message of a TensorStore error without the long details that follow it in brackets."""
    return str(error).split(" [")[0]


# These are values for Orbax's `type_handler_registry`. It warns about a registry that cannot handle JAX's arrays.
WRITE_LAZILY = ocp.type_handlers.create_type_handler_registry(
    (LazyArray, _Writer()), (SplitArray, _SplitWriter()), (jax.Array, ocp.type_handlers.ArrayHandler())
)
OPEN_LAZILY = ocp.type_handlers.create_type_handler_registry(
    (np.ndarray, _NumpyOpener()),
    (jax.Array, _ArrayOpener()),
    (int, _ScalarOpener()),
    (str, ocp.type_handlers.StringHandler()),
)
