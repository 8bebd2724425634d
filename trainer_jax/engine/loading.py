"""Loads a model's weights from a HuggingFace folder. Each host reads only its own shards."""

from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

from bridge.hf.lora import random_a
from bridge.hf.model_folder import ModelFolder
from bridge.models.names import Parameter, published_dtype
from trainer_jax.model.staged import StagedModel
from trainer_jax.model.weights import NOTHING, AddedWeight, FlatWeights, Weight
from trainer_jax.parallel.sharding import place, sharding
from trainer_jax.settings import LoraSettings


def _read_shard(folder: ModelFolder, parameter: Parameter, dtype: str, index: Any) -> np.ndarray:
    """Read the part `index` of a parameter, from each of the tensors that it stacks."""
    spans = [range(size)[part] for size, part in zip(parameter.shape, index, strict=True)]
    shard = np.empty([len(span) for span in spans], published_dtype(parameter.name, dtype))
    stacks = parameter.stacks
    for in_shard, in_parameter in zip(np.ndindex(shard.shape[:stacks]), product(*spans[:stacks]), strict=True):
        shard[in_shard] = folder.weight(parameter.tensor(in_parameter), index[stacks:])
    return shard


def _initial_values(weight: Weight, seed: int) -> np.ndarray:
    """Initialise as PEFT does: LoRA's A is uniform, and B is zero. The critic's value head is zero too."""
    parameter = weight.parameter
    if not parameter.name.endswith(".lora_a"):
        return np.zeros(parameter.shape, np.float32)
    # They are drawn for all layers, so that they do not depend on the pipeline's stages.
    return random_a(parameter.name, weight.whole.shape, seed)[weight.first_place :][: parameter.shape[0]]


def _load(weight: Weight, folder: ModelFolder, dtype: str, seed: int) -> jax.Array:
    parameter = weight.parameter
    layout = sharding(weight.stage_mesh, *parameter.axes)
    first_tensor = parameter.tensor((0,) * parameter.stacks)
    if first_tensor in folder.adapter_factors:
        return place(np.stack([folder.adapter_factors[name] for name in parameter.tensors]).astype(dtype), layout)
    if first_tensor not in folder.stored:
        return place(_initial_values(weight, seed), layout)
    return jax.make_array_from_callback(parameter.shape, layout, partial(_read_shard, folder, parameter, dtype))


def load_weights(weights: FlatWeights, folder: ModelFolder, dtype: str = "float32", seed: int = 0) -> None:
    """Fill these weights of a model from the folder. Those that the folder lacks are initialised from `seed`."""
    for name, weight in weights.variables.items():
        weights[name] = _load(weight, folder, dtype, seed)


def reference_model(base: StagedModel, folder: ModelFolder, lora: LoraSettings | None) -> StagedModel:
    """Return the policy as it was before training: the frozen `base`, with the adapter that the run continues."""
    if not folder.adapter_factors:
        return base
    reference = StagedModel(base.architecture, base.runtime, NOTHING, lora=lora, base=base)
    for weight in reference.frozen.variables.values():
        if isinstance(weight, AddedWeight):
            weight.set_value(_load(weight, folder, base.runtime.precision.published, seed=0))
    return reference
