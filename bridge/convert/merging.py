"""Merges a LoRA adapter into its base, in a dtype that keeps what the adapter learnt."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.errors import UserError
from bridge.hf.adapter import ADAPTER_CONFIG, Adapter, base_name, companions_with
from bridge.hf.lora import Changes, check_is_lora, check_shapes, read_changes
from bridge.hf.model_folder import ModelFolder, read_json
from bridge.hf.tensor_names import has_tower
from bridge.hf.tensors import LazyTensors
from bridge.models.architecture import read_architecture
from bridge.models.names import EMBEDDING, HEAD, prefixed, published_dtype
from bridge.transfer.manifest import content_digest

log = logging.getLogger(__name__)

# Unless the user names a dtype, rounding may lose up to this share of the adapter's change.
MAX_SHARE_LOST = 0.1

# A function that returns what an adapter adds to the named tensor, or None if it leaves that tensor alone.
ChangeOf = Callable[[str], np.ndarray | None]


class MergedModel(NamedTuple):
    tensors: LazyTensors
    config: dict[str, Any]
    files: dict[str, bytes]
    base: ModelFolder


def _change(name: str, factors: LazyTensors, adapter: Adapter) -> np.ndarray | None:
    """Return what the adapter adds to the base's tensor `name`, or None if it does not adapt that tensor."""
    layout, read = factors
    module = f"base_model.model.{name.removesuffix('.weight')}"
    lora_a, lora_b = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
    if lora_a not in layout:
        return None
    return adapter.config["lora_alpha"] / adapter.rank * read(lora_b) @ read(lora_a)


def _share_lost(base: LazyTensors, change_of: ChangeOf) -> float:
    """Return `norm(rounding error) / norm(adapter's change)` for a merge into the base's dtypes."""
    layout, read = base
    errors = changes = 0.0
    for name, (dtype, _) in layout.items():
        if dtype.itemsize < 4 and (change := change_of(name)) is not None:
            weight = read(name).astype(np.float32)
            kept = (weight + change).astype(dtype).astype(np.float32) - weight
            errors += float(np.square(kept - change).sum(dtype=np.float64))
            changes += float(np.square(change).sum(dtype=np.float64))
    return math.sqrt(errors / changes) if changes else 0.0


def merged(base: LazyTensors, factors: LazyTensors, adapter: Adapter, may_widen: bool) -> LazyTensors:
    """Return the base with the adapter's `factors` merged in, in the dtypes of the base's layout.

    If rounding to those would lose too much of the adapter's change, this warns, and with `may_widen` uses float32.
    """
    return _with_changes(base, partial(_change, factors=factors, adapter=adapter), may_widen)


def _with_changes(base: LazyTensors, change_of: ChangeOf, may_widen: bool) -> LazyTensors:
    layout, read_weight = base
    if (lost := _share_lost(base, change_of)) > MAX_SHARE_LOST:
        narrow = " or ".join(sorted({dtype.name for dtype, _ in layout.values() if dtype.itemsize < 4}))
        if may_widen:
            layout = {name: (np.dtype("float32"), shape) for name, (_, shape) in layout.items()}
            log.warning(
                f"Writing the merged model in float32, because rounding to {narrow} would lose {lost:.0%} of the "
                "adapter's change. Load it in float32 too, or serve the adapter unmerged."
            )
        else:
            log.warning(f"Rounding the merged model to {narrow} loses {lost:.0%} of the adapter's change.")

    def read(name: str) -> np.ndarray:
        weight, change = read_weight(name), change_of(name)
        return (weight if change is None else weight.astype(np.float32) + change).astype(layout[name][0])

    return layout, read


def base_tensors(base: ModelFolder, dtype: str | None) -> LazyTensors:
    """Return a base model for merging. The layout has the result's dtypes, but tensors are read as they are stored."""
    layout = {
        name: (np.dtype(published_dtype(name, dtype or source_dtype)), base.stored[name].shape)
        for name, source_dtype in base.source_dtypes().items()
    }
    return layout, base.weight


def merge_adapter(folder: Path, base: str | None, dtype: str | None, may_widen: bool) -> MergedModel:
    """Merge the PEFT adapter in `folder` into the model `base`, or by default into the one that it names."""
    unmerged, change_of = _open_merge(folder, base, dtype)
    return unmerged._replace(tensors=_with_changes(unmerged.tensors, change_of, may_widen))


def share_lost_by_merging(folder: Path, base: str, dtype: str) -> float:
    """Return the share of the PEFT adapter's change that is lost if the merged model is rounded to `dtype`."""
    unmerged, change_of = _open_merge(folder, base, dtype)
    return _share_lost(unmerged.tensors, change_of)


def _open_merge(folder: Path, base: str | None, dtype: str | None) -> tuple[MergedModel, ChangeOf]:
    """Check that the adapter fits its base. Return the model, which still has the base's values, and the changes."""
    adapter_config = read_json(folder / ADAPTER_CONFIG)
    check_is_lora(str(folder), adapter_config)
    model = ModelFolder(base or base_name(str(folder), adapter_config, "Set --merge"))
    model.checked_parameters()
    changes = read_changes(folder, model.config)
    if changes.base_digest and changes.base_digest != content_digest(model.shapes, model.read):
        raise UserError(f"{model.path} is not the base that {folder} was trained on.")
    changed = {prefixed(EMBEDDING, read_architecture(model.config)), HEAD} & {*changes.low_rank, *changes.replaced}
    if model.tied and adapter_config.get("ensure_weight_tying") and len(changed) == 1:
        raise UserError(f"{folder} has ensure_weight_tying but holds only {changed.pop()}. Merge it with PEFT.")

    config, tensors = _fitted_base(model, changes, dtype)
    layout, read = tensors
    shapes = {name: shape for name, (_, shape) in layout.items()}
    check_shapes(str(folder), {name: change.shape for name, change in changes.low_rank.items()}, shapes)
    check_shapes(str(folder), {name: array.shape for name, array in changes.replaced.items()}, shapes)

    def change_of(name: str) -> np.ndarray | None:
        parts = [changes.low_rank[name].product()] if name in changes.low_rank else []
        if name in changes.replaced:
            parts.append(changes.replaced[name] - read(name).astype(np.float32))
        return np.sum(parts, axis=0) if parts else None

    return MergedModel(tensors, config, companions_with(folder, model.path), model), change_of


def _fitted_base(model: ModelFolder, changes: Changes, dtype: str | None) -> tuple[dict[str, Any], LazyTensors]:
    """Return the config and tensors of the base, with the embedding and the head that the adapter needs.

    PEFT adapts a tied embedding and head separately, so a change to either unties them. If the adapter holds both
    for a vocabulary of another size, they replace the base's.
    """
    fields: dict[str, Any] = {}
    embedding = prefixed(EMBEDDING, read_architecture(model.config))
    layout, read_base = base_tensors(model, dtype)
    if model.tied and {embedding, HEAD} & {*changes.low_rank, *changes.replaced}:
        fields["tie_word_embeddings"] = False
        layout[HEAD] = layout[embedding]
    saved = {name: changes.replaced[name] for name in (embedding, HEAD) if name in changes.replaced}
    shapes = [array.shape for array in saved.values()]
    stored_shape = layout[embedding][1]
    is_resized = len(shapes) == 2 and shapes[0] == shapes[1] != stored_shape and shapes[0][1:] == stored_shape[1:]
    if is_resized:
        fields["vocab_size"] = shapes[0][0]
        layout |= {name: (layout[name][0], shapes[0]) for name in saved}

    def read(name: str) -> np.ndarray:
        if is_resized and name in saved:
            return saved[name]
        return read_base(embedding if model.tied and name == HEAD else name)

    if not has_tower(model.config):
        return model.config | fields, (layout, read)
    # The outer config decides whether the head is tied, but has no vocabulary of its own.
    outer = {key: value for key, value in fields.items() if key != "vocab_size"}
    return model.config | outer | {"text_config": model.config["text_config"] | fields}, (layout, read)
