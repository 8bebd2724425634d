"""Quantizes to block-scaled FP8, as transformers and vLLM load it.

`X.weight` holds the values in e4m3, and `X.weight_scale_inv` holds one scale for each block of 128 x 128.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from bridge.errors import UserError
from bridge.hf.tensors import Layout, LazyTensors, ReadTensor
from bridge.models.architecture import Architecture, read_architecture
from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.layers import KINDS
from bridge.models.names import MULTI_TOKEN_PROJECTION, ROUTER, Parameter, model_parameters

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST = 448  # The largest value in e4m3.
BLOCK = 128
SCALES = "_scale_inv"  # This suffix turns the name of a weight into the name of its scales.
CONFIG_KEY = "quantization_config"


def quantize(weight: Any, xp: Any = np, tile: tuple[int, int] = (BLOCK, BLOCK)) -> tuple[Any, Any]:
    """Quantize the matrices in the last two axes of `weight`. Returns the FP8 values and the scales.

    `xp` is NumPy or `jax.numpy`, which give the same bits. Each scale is a power of two. That loses no precision in a
    floating-point format, and it means that a small update rarely changes a scale, which would put the whole block into
    the delta.

    The result does not depend on `tile`, which must divide a block. If `tile` also divides each device's shard, the
    devices exchange only the largest value of each tile, even where a block spans several devices.
    """
    *stacks, height, width = weight.shape
    down = BLOCK // tile[0]  # The number of tiles in a block, along each axis.
    across = BLOCK // tile[1]
    tiles = weight.astype("float32").reshape(*stacks, height // tile[0], tile[0], width // tile[1], tile[1])
    largest = abs(tiles).max((-3, -1)).reshape(*stacks, height // BLOCK, down, width // BLOCK, across).max((-3, -1))
    fraction, exponent = xp.frexp(xp.maximum(largest, 2.0**-100))
    # The scales are built from their bits, because an accelerator does not compute powers exactly.
    scales = ((exponent - 9 + (fraction > LARGEST / 512) + 127).astype("int32") << 23).view("float32")
    inverse = ((254 << 23) - scales.view("int32")).view("float32")
    inverse = inverse.repeat(down, -2).repeat(across, -1)[..., :, None, :, None]
    return (tiles * inverse).astype(FP8).reshape(weight.shape), scales


def _matrices(model: Architecture) -> list[Parameter]:
    """Return the parameters of the layers whose tensors are matrices."""
    in_layers = (spec for spec in model_parameters(model) if spec.layers or spec.name == MULTI_TOKEN_PROJECTION)
    return [spec for spec in in_layers if len(spec.shape) - spec.stacks == 2]


def quantized_parameters(model: Architecture) -> list[Parameter]:
    """Return the parameters to quantize: the layers' matrices, except routers and modules not made of whole blocks."""
    if model.experts and model.experts.clamped:
        raise UserError("vLLM cannot load gpt-oss in block-scaled FP8. Leave the quantization unset.")
    quantized = []
    for names in dict.fromkeys(group for kind in KINDS for group in kind.fp8_groups):
        module = [spec for spec in _matrices(model) if spec.name.split(".")[1] in names]
        if all(size % BLOCK == 0 for spec in module for size in spec.shape[-2:]):
            quantized += module
    has_experts = any(spec.stacks == 2 for spec in quantized)
    if not quantized or (model.experts and not has_experts):
        raise UserError(f"FP8 needs {'experts' if model.experts else 'layers'} whose sizes are multiples of {BLOCK}.")
    if any(spec.name_in_layer == "layers.delta_qkv.weight" for spec in quantized):
        _check_keys_are_whole_blocks(model)
    return quantized


def _check_keys_are_whole_blocks(model: Architecture) -> None:
    """vLLM cuts Qwen3.5's `in_proj_qkv` into queries, keys and values, and cannot cut through a block."""
    for layer in model.layers:
        if isinstance(layer.mixer, GatedDeltaNet) and layer.mixer.key_features % BLOCK:
            raise UserError(
                "vLLM cannot load this model in FP8: linear_num_key_heads times linear_key_head_dim is "
                f"{layer.mixer.key_features}, which is not a multiple of {BLOCK}. Leave the quantization unset."
            )


def config_for(config: Mapping[str, Any], quantization: str | None) -> dict[str, Any]:
    """Return the config of the same model with its weights in FP8 if `quantization` is set, or else not quantized."""
    plain = {key: value for key, value in config.items() if key != CONFIG_KEY}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {key: value for key, value in text.items() if key != CONFIG_KEY}
    if not quantization:
        return plain
    model = read_architecture(config)
    quantized = quantized_parameters(model)
    kept = [name for spec in _matrices(model) if spec not in quantized for name in spec.tensors]
    if model.per_layer_embedding:  # It is the only linear module outside the layers, besides the head.
        kept.append(f"{model.prefix}per_layer_model_projection")
    # Mixtral's routers have different names in transformers and vLLM, so both names are listed.
    routed = [number for spec in _matrices(model) if spec.name == ROUTER for number in spec.layers]
    kept += [f"{model.prefix}layers.{number}.mlp.gate" for number in routed]
    modules = ["lm_head", *dict.fromkeys(name.removesuffix(".weight") for name in kept)]
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    return plain | {CONFIG_KEY: scheme | {"modules_to_not_convert": modules}}


def in_fp8(layout: Layout, read: ReadTensor, config: Mapping[str, Any]) -> LazyTensors:
    """Return the same model in FP8. Each tensor is quantized as it is read."""
    names = {name for spec in quantized_parameters(read_architecture(config)) for name in spec.tensors}
    fp8_layout: Layout = {}
    for name, (dtype, shape) in layout.items():
        if name in names:
            fp8_layout[name] = FP8, shape
            fp8_layout[name + SCALES] = np.dtype("float32"), tuple(size // BLOCK for size in shape)
        else:
            fp8_layout[name] = dtype, shape

    @lru_cache(2)  # A weight and its scales are read separately.
    def read_quantized(name: str) -> tuple[np.ndarray, np.ndarray]:
        return quantize(read(name))

    def read_fp8(name: str) -> np.ndarray:
        weight = name.removesuffix(SCALES)
        if weight not in names:
            return read(name)
        values, scales = read_quantized(weight)
        return np.ascontiguousarray(values if name == weight else scales)

    return fp8_layout, read_fp8
