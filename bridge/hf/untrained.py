"""Reads the tensors that are not trained, such as a vision tower, so that every copy of the model has them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge.hf.fp8 import CONFIG_KEY, FP8, SCALES
from bridge.hf.model_folder import FLOAT_DTYPES, ModelFolder, read_stored, stored_dtype
from bridge.hf.tensor_names import is_multi_token, names_in_file
from bridge.hf.tensors import Layout, LazyTensors
from bridge.models.architecture import NESTED_PREFIX, fp8_block
from bridge.models.names import is_derived, published_dtype


def of_folder(folder: ModelFolder) -> LazyTensors:
    """Return the untrained tensors of `folder`, with their stored names and dtypes. Only FP8 becomes bfloat16."""
    stored = folder.untrained
    block = fp8_block(folder.config)
    scaled = {name for name in stored if block and name + SCALES in stored}
    layout = {name: (stored_dtype(tensor), tensor.shape) for name, tensor in stored.items()}
    for name in scaled:
        layout[name] = FLOAT_DTYPES["BF16"], stored[name].shape
        del layout[name + SCALES]

    def read_raw(name: str) -> np.ndarray:
        return read_stored(stored[name], stored_dtype(stored[name]))

    def read(name: str) -> np.ndarray:
        values = read_raw(name)
        if not (block and name in scaled):
            return values
        rows, columns = (np.arange(size) // side for size, side in zip(values.shape[-2:], block, strict=True))
        scales = read_raw(name + SCALES)[..., rows, :][..., columns]
        return (values.astype(np.float32) * scales).astype(layout[name][0], order="C")

    return layout, read


def cast(tensors: LazyTensors, dtype: str | None) -> LazyTensors:
    """Cast the weights among `tensors` to `dtype`. Counters and RoPE frequencies keep their dtypes."""
    stored, read = tensors
    layout = dict(stored)
    for name, (kind, shape) in stored.items():
        if dtype and kind in FLOAT_DTYPES.values() and kind != FP8 and not is_derived(name, tied=False):
            layout[name] = np.dtype(published_dtype(name, dtype)), shape
    return layout, lambda name: read(name).astype(layout[name][0], copy=False)


def with_tower(saved: LazyTensors, model: str, config: Mapping[str, Any], dtype: str | None) -> LazyTensors:
    """Complete the untrained tensors of another program's checkpoint from `model`, unless they include a tower."""
    layout, read_saved = saved
    multi_token = {name for name in layout if is_multi_token(name, config)}
    if any(not name.startswith(NESTED_PREFIX) for name in layout.keys() - multi_token):
        return saved
    original, read_original = cast(of_folder(ModelFolder(model)), dtype)
    # The two may lay out the multi-token layer's experts differently, so that layer comes whole from one of them.
    added = {name: each for name, each in original.items() if not (multi_token and is_multi_token(name, config))}
    return added | layout, lambda name: read_saved(name) if name in layout else read_original(name)


def joined(trained: LazyTensors, untrained: LazyTensors) -> LazyTensors:
    """Return the whole model, under the names that it has in a file. A tensor that is in both counts as trained."""
    trained_layout, read_trained = trained
    untrained_layout, read_untrained = untrained
    sources = {stored: name for name, stored in names_in_file(trained_layout, untrained_layout).items()}

    def read(name: str) -> np.ndarray:
        return read_trained(sources[name]) if name in sources else read_untrained(name)

    layout = {stored: trained_layout[name] for stored, name in sources.items()}
    return layout | {name: each for name, each in untrained_layout.items() if name not in layout}, read


def left_unquantized(config: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Return `config`, with the matrices in `layout` listed as not quantized if the model is in FP8."""
    modules = [name.removesuffix(".weight") for name, (_, shape) in layout.items() if len(shape) > 1]
    if not (modules and fp8_block(config)):
        return dict(config)
    scheme = config[CONFIG_KEY]
    # vLLM also takes the list under a second name, which it prefers.
    key = "ignored_layers" if scheme.get("ignored_layers") else "modules_to_not_convert"
    listed = dict.fromkeys([*(scheme.get(key) or ["lm_head"]), *modules])
    return {**config, CONFIG_KEY: scheme | {key: list(listed)}}
