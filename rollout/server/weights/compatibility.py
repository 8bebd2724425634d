"""Checks that a version fits the model that is being served.

This cannot be left to vLLM, which overlooks a missing part of a fused tensor and cannot recover from a failed load.
In the error messages, "It" is the version.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.hf.expert_layouts import TensorPart
from bridge.hf.fp8 import FP8
from bridge.hf.model_folder import FLOAT_DTYPES, ModelFolder
from bridge.models.architecture import fp8_block, read_architecture
from bridge.models.families import FAMILIES
from bridge.models.names import Shape, adapter_parameters, check_tensors, tensor_shapes
from rollout.model_identity import computation
from rollout.server.weights.host_copy import loaded_parts

# vLLM would refuse an adapter with any of these config fields, or compute something else than the trainer.
UNSUPPORTED_IN_ADAPTER = ("use_dora", "alpha_pattern", "rank_pattern", "modules_to_save", "fan_in_fan_out", "lora_bias")


def check_version(
    weights: Mapping[str, np.ndarray],
    config: Any,
    adapter: Adapter | None,
    model: ModelFolder,
    base_digest: str,
    max_lora_rank: int,
) -> None:
    """Raise `UserError` unless the version's `weights`, `config` and `adapter` fit the served `model`.

    `base_digest` is the digest of the weights in `model`.
    """
    if max_lora_rank and not adapter:
        raise UserError("It is a whole model, and a server with --max-lora-rank takes only adapters.")
    is_fp8 = any(array.dtype == FP8 for array in weights.values())
    serves_fp8 = bool(fp8_block(model.config))
    if not adapter and is_fp8 and not serves_fp8:
        raise UserError("It is in FP8. Start the server with --quantization fp8.")
    if not adapter and serves_fp8 and not is_fp8:
        raise UserError("It is not in FP8, but this server's model is.")
    expected = _adapter_shapes(weights, adapter, model, base_digest, max_lora_rank) if adapter else model.shapes
    shapes = {name: array.shape for name, array in weights.items()}
    parts = {name: TensorPart(name) for name in shapes} if adapter else loaded_parts(shapes, model)
    check_tensors("It", {name: part.shape_in(weights[part.source].shape) for name, part in parts.items()}, expected)
    for part in parts.values():
        dtype = weights[part.source].dtype
        if dtype not in FLOAT_DTYPES.values() or (adapter and dtype == FP8):
            raise UserError(f"{part.source} has the unsupported dtype {dtype}.")
    if serves_fp8 and not adapter:
        for name, part in parts.items():
            if (weights[part.source].dtype == FP8) != (model.dtype(name) == FP8):
                raise UserError(f"{name} is {weights[part.source].dtype}, and this server's is {model.dtype(name)}.")
    if config and config.get("model_type") in FAMILIES:
        _check_config(config, model.config)


def _check_config(config: Mapping[str, Any], served_config: Mapping[str, Any]) -> None:
    theirs = computation(config)
    ours = computation(served_config)
    for field in theirs:
        if theirs[field] != ours[field]:
            raise UserError(f"Its config has {field} = {theirs[field]}, and this server's model has {ours[field]}.")


def check_not_float32(weights: Mapping[str, np.ndarray]) -> None:
    """Refuse a model in float32, for an engine that would round it and so sample off-policy.

    The largest tensor decides, since models in bfloat16 or FP8 keep a few small ones in float32.
    """
    largest = max((array for array in weights.values() if array.dtype != FP8), key=np.size)
    if largest.dtype == np.float32:
        raise UserError(
            'It is in float32, which this server would round to bfloat16. Set weights.dtype to "bfloat16", or start '
            """the server with --engine-args '{"dtype": "float32"}'. To accept the rounding, give "bfloat16" there."""
        )


def _adapter_shapes(
    weights: Mapping[str, np.ndarray], adapter: Adapter, model: ModelFolder, base_digest: str, max_lora_rank: int
) -> dict[str, Shape]:
    """Return the shapes that the adapter's tensors must have. Raises `UserError` if the server cannot load it."""
    config = adapter.config
    if not (isinstance(config.get("r"), int) and isinstance(config.get("lora_alpha"), int | float) and weights):
        raise UserError("It is an adapter without tensors, or without r and lora_alpha in its config.")
    if adapter.rank > max_lora_rank:
        raise UserError(f"It is a LoRA adapter. Start the server with --max-lora-rank {adapter.rank}.")
    if adapter.base_digest not in ("", base_digest):
        raise UserError(
            f"It is an adapter for another base, {config.get('base_model_name_or_path')}, than {model.path}."
        )
    for field in UNSUPPORTED_IN_ADAPTER:
        if config.get(field):
            raise UserError(f"It is an adapter with {field}, which is not supported.")
    listed = config.get("target_modules")
    targets = listed if isinstance(listed, list) else {part for name in weights for part in name.split(".")}
    return tensor_shapes(adapter_parameters(read_architecture(model.config), adapter.rank, targets))
