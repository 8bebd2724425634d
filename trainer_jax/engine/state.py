"""Turns an engine's arrays into a checkpoint's, and back. There each parameter is whole, whichever stages hold it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bridge.checkpoint.format import Checkpoint
from bridge.checkpoint.lazy_arrays import OPEN_LAZILY, SplitArray
from bridge.models.names import Parameter, check_tensors
from trainer_jax.engine.optimizer import Optimizer
from trainer_jax.model.weights import FlatWeights, Params
from trainer_jax.parallel.sharding import place, sharding, stage_meshes


def whole_weights(weights: FlatWeights) -> dict[str, Any]:
    """Return the weights as a checkpoint stores them."""
    return _joined(weights, weights, weights.whole)


def whole_optimizer(weights: FlatWeights, optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's state as a checkpoint stores it."""
    if not _is_in_stages(weights) or not optimizer.state:
        return optimizer.state
    moments = {key: _joined(weights, optimizer.state[key], each) for key, each in optimizer.parameters_with.items()}
    return optimizer.state | moments


def read_weights(checkpoint: Checkpoint, name: str, weights: FlatWeights) -> Params:
    """Read this host's shards of the weights from the checkpoint's tree `name`."""
    if not _is_in_stages(weights):
        return dict(checkpoint.restore(name, weights.layout))
    stores = checkpoint.restore(name, type_handler_registry=OPEN_LAZILY)
    return _read_parts(str(checkpoint.path / name), stores, weights, weights.layout, weights.whole)


def read_optimizer(checkpoint: Checkpoint, name: str, weights: FlatWeights, optimizer: Optimizer) -> dict[str, Any]:
    """Read this host's shards of the optimizer's state from the checkpoint's tree `name`."""
    if not _is_in_stages(weights):
        return dict(checkpoint.restore(name, optimizer.layout))
    stores = checkpoint.restore(name, type_handler_registry=OPEN_LAZILY)
    state = {"count": place(stores["count"].read().result(), optimizer.layout["count"].sharding)}
    for key, parameters in optimizer.parameters_with.items():
        what = f"{key} in {checkpoint.path / name}"
        state[key] = _read_parts(what, stores.get(key, {}), weights, optimizer.layout[key], parameters)
    return state


def _is_in_stages(weights: FlatWeights) -> bool:
    return len(stage_meshes(weights.mesh)) > 1


def _joined(weights: FlatWeights, arrays: Mapping[str, jax.Array], parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Gather the stages' parts of each parameter under its name. `arrays` has the keys of `weights`."""
    if not _is_in_stages(weights):
        return dict(arrays)
    whole = {}
    for parameter in parameters:
        shard = sharding(weights.mesh, *parameter.axes).shard_shape(parameter.shape)
        block = (1, *shard[1:]) if parameter.layers else shard
        whole[parameter.name] = SplitArray(parameter.shape, np.dtype(np.float32), block, {})
    for key, array in arrays.items():
        weight = weights.variables[key]
        whole[weight.parameter.name].parts[weight.first_place] = array
    return whole


def _read_parts(
    what: str, stores: Mapping[str, Any], weights: FlatWeights, layout: Mapping[str, Any], whole: Sequence[Parameter]
) -> Params:
    """Read each array of `layout`, which has the keys of `weights`, out of the store of its whole parameter."""
    found = {name: tuple(store.shape) for name, store in stores.items()}
    check_tensors(what, found, {parameter.name: parameter.shape for parameter in whole})
    return {key: _read_part(stores, weights.variables[key], like) for key, like in layout.items()}


def _read_part(stores: Mapping[str, Any], weight: Any, like: Any) -> jax.Array:
    part = stores[weight.parameter.name][weight.first_place : weight.first_place + like.shape[0]].translate_to[0]
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: part[index].read().result().astype(like.dtype, copy=False)
    )
