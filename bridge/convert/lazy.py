"""Orbax leaves that pass through memory a layer at a time. Whole, one stacked parameter can outweigh a host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint.serialization import ts_utils

from bridge.huggingface import ModelFolder
from bridge.names import Parameter, Shape


@dataclass
class Unread:
    """A parameter that still lies in a HuggingFace folder."""

    folder: ModelFolder
    parameter: Parameter
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return self.parameter.shape


class _Writer(ocp.type_handlers.NumpyHandler):
    """What it writes is an ordinary array to any reader."""

    async def serialize(self, values: Sequence[Unread], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        for value, info, arg in zip(values, infos, args, strict=True):
            await info.await_path_creation()
            spec = ts_utils.build_array_write_spec(
                info,
                arg,
                global_shape=value.shape,
                local_shape=value.shape,
                dtype=value.dtype,
                use_ocdbt=info.is_ocdbt_checkpoint,
                process_index=0,
            )
            target = await tensorstore.open(spec.json, create=True, open=True, context=info.ts_context)
            for name, index in value.parameter.tensors.items():
                await target[index].write(value.folder.read(name).astype(value.dtype, copy=False))
        return []


class _Opener(ocp.type_handlers.NumpyHandler):
    """Restores each array as an open TensorStore, which reads only what is indexed."""

    def __init__(self, typestr: str) -> None:
        super().__init__()
        self._typestr = typestr

    def typestr(self) -> str:
        return self._typestr

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        specs = (ts_utils.build_array_read_spec(info, use_ocdbt=info.is_ocdbt_checkpoint) for info in infos)
        return [await tensorstore.open(spec.json, open=True) for spec in specs]


WRITING = ocp.type_handlers.create_type_handler_registry((Unread, _Writer()))
OPENING = ocp.type_handlers.create_type_handler_registry(
    (np.ndarray, _Opener("np.ndarray")), (jax.Array, _Opener("jax.Array"))
)
