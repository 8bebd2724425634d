"""Prepares LoRA adapters in the form that vLLM loads."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bridge.hf.adapter import Adapter, peft_config, write_adapter
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules, adapter_parameters, tensor_shapes

# The fields of an adapter's config that vLLM needs, besides its target modules.
_CONFIG_FIELDS = ("r", "lora_alpha", "use_rslora")


def zero_adapter(model: Path) -> tuple[dict[str, np.ndarray], Adapter]:
    """Return the weights and the description of a small adapter that leaves the model's outputs unchanged."""
    architecture = read_architecture(ModelFolder(model).config)
    targets = adapted_modules(architecture)[:1]
    parameters = adapter_parameters(architecture, 1, targets)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in tensor_shapes(parameters).items()}
    return zeros, Adapter(peft_config("", 1, 1, targets), "")


def write_for_vllm(folder: Path, weights: Mapping[str, np.ndarray], adapter: Adapter) -> None:
    """Write an adapter to `folder`, with only the config fields that vLLM needs."""
    unfused = _split_gate_up(weights)
    config = {name: value for name, value in adapter.config.items() if name in _CONFIG_FIELDS}
    config["target_modules"] = sorted({name.split(".")[-3] for name in unfused})
    write_adapter(folder, unfused, Adapter(config, ""), {})


def _split_gate_up(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Split each adapter of a fused `gate_up_proj`, as in GLM-4, into two that share their A. vLLM needs them apart."""
    unfused = {}
    for name, array in weights.items():
        if ".gate_up_proj." not in name:
            unfused[name] = array
            continue
        gate, up = np.split(array, 2) if ".lora_B." in name else (array, array)
        unfused[name.replace("gate_up", "gate")] = gate
        unfused[name.replace("gate_up", "up")] = up
    return unfused
