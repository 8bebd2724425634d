"""Implements `tandem convert`, between a checkpoint and a HuggingFace folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge.checkpoint import lazy_arrays
from bridge.checkpoint.format import Checkpoint, Info, as_path, is_checkpoint, save, saved_steps
from bridge.checkpoint.untrained import TREE, as_trees
from bridge.convert import tunix
from bridge.convert.foreign import mapped_tensors, named_tensors
from bridge.convert.mapping import read_mapping
from bridge.convert.merging import base_tensors, merge_adapter, merged
from bridge.convert.saved_arrays import SavedArrays, find_foreign_checkpoint
from bridge.errors import UserError, some_of
from bridge.hf import untrained
from bridge.hf.adapter import Adapter, find_adapter
from bridge.hf.expert_layouts import fuse
from bridge.hf.export import MAX_SHARD_SIZE, atomic_folder, is_occupied, keep_other_files, write_model
from bridge.hf.fp8 import config_for, in_fp8
from bridge.hf.model_folder import CONFIG, ModelFolder, read_companions
from bridge.hf.tensor_names import has_tower, multi_token_layers
from bridge.hf.tensors import NO_TENSORS, LazyTensors
from bridge.models.architecture import read_architecture
from bridge.models.multi_token import TRAINED
from bridge.models.names import (
    EMBEDDING,
    HEAD,
    adapter_parameters,
    check_tensors,
    model_parameters,
    prefixed,
    published_dtype,
    tensor_shapes,
)
from bridge.transfer.manifest import content_digest

log = logging.getLogger(__name__)


def convert(
    source: str,
    target: Path,
    *,
    step: int | None = None,
    dtype: str | None = None,
    shard_size: str = MAX_SHARD_SIZE,
    merge: str | None = None,
    quantization: str | None = None,
    fuse_experts: bool = False,
    model: str | None = None,
    lora_alpha: float | None = None,
    mapping: Path | None = None,
    subtree: str | None = None,
) -> None:
    """Convert a checkpoint or a run folder to a HuggingFace folder, or a HuggingFace model to a checkpoint.

    `merge` names the base model to merge a LoRA adapter into. An empty string means the base that it was trained on.
    `model`, `lora_alpha`, `mapping` and `subtree` say what another program's checkpoint does not. `model` also
    supplies the untrained tensors for a Tandem checkpoint that was saved without them.
    """
    if is_occupied(target):
        raise UserError(f"{target} exists already. Name a new folder, or remove that one.")
    if path := find_foreign_checkpoint(source, step):
        if not model:
            raise UserError(
                f"{source} is another program's Orbax checkpoint, which holds no config or tokenizer. "
                "Give --model the HuggingFace folder or hub name of the model that it was trained from."
            )
        original_model = ModelFolder(model, with_weights=False)
        config = original_model.config
        saved = SavedArrays(path, subtree)
        adapter = rest = None
        if not mapping and (wrapper := tunix.find_wrapper(saved)) is not None:
            tensors, adapter = _from_tunix(saved, wrapper, model, config, dtype, merge, lora_alpha, quantization)
        elif merge is not None or lora_alpha is not None:
            raise UserError(f"--merge and --lora-alpha are for a LoRA run of Tandem's or Tunix's, and {path} is none.")
        elif mapping:
            tensors = mapped_tensors(saved, read_mapping(mapping), read_architecture(config), dtype)
        else:
            tensors, others = named_tensors(saved, config, dtype)
            rest = untrained.cast(others, dtype)
        if has_tower(config) and not adapter:
            rest = untrained.with_tower(rest or NO_TENSORS, model, config, dtype)
        log.info("Converting %s.", path)
        files = read_companions(original_model.path)
        return _write(target, tensors, config, files, adapter, shard_size, quantization, fuse_experts, rest)
    if mapping or subtree:
        raise UserError(f"--mapping and --subtree are for another program's Orbax checkpoint, and {source} holds none.")
    if model is not None and not as_path(source).exists():
        raise UserError(f"--model is for a checkpoint, and there is none at {source}.")
    if adapter_folder := find_adapter(source):
        if step is not None or model is not None or lora_alpha is not None:
            raise UserError(
                f"{source} is a PEFT adapter, which takes no --step, --model or --lora-alpha. "
                "--merge BASE names its base."
            )
        whole = merge_adapter(adapter_folder, merge, dtype, may_widen=not (dtype or quantization))
        rest = untrained.cast(untrained.of_folder(whole.base), dtype)
        return _write(
            target, whole.tensors, whole.config, whole.files, None, shard_size, quantization, fuse_experts, rest
        )
    found = find_checkpoint(source, step)
    if lora_alpha is not None or (model is not None and not (found and _may_lack_multi_token_layers(found))):
        raise UserError(
            f"--model and --lora-alpha are for another program's Orbax checkpoint, and {source} holds none."
        )
    adapter = found.info.adapter if found else None
    if merge is not None and not adapter:
        raise UserError(f"--merge is for the checkpoint of a LoRA run, and {source} is not one.")
    if found:
        base = None
        if adapter and merge is not None:
            base = ModelFolder(merge or adapter.config["base_model_name_or_path"])
        original = ModelFolder(model) if model else None
        export_model(found, target, dtype, shard_size, base, quantization, fuse_experts, original)
    elif quantization or fuse_experts:
        raise UserError(f"--quantization and --fuse-experts are for exporting a checkpoint, and {source} is not one.")
    elif step is not None:
        raise UserError(f"--step picks a checkpoint of a run folder, and {source} is not one.")
    else:
        import_model(ModelFolder(source), target, dtype)


def find_checkpoint(name: str, step: int | None) -> Checkpoint | None:
    """Open and verify the checkpoint at `name`. Returns None if `name` is a HuggingFace model.

    If `name` is a run folder, `step` picks one of its checkpoints, and the default is the newest.
    """
    source = as_path(name)
    if is_checkpoint(source):
        found = Checkpoint(source)
        found.verify()
        if step not in (None, found.info.step):
            raise UserError(f"{source} is the checkpoint of step {found.info.step}, not of step {step}.")
        return found
    if not source.exists() or (source / CONFIG).exists():
        return None
    folder = source / "checkpoints" if (source / "checkpoints").is_dir() else source
    steps = saved_steps(folder)
    if not steps:
        raise UserError(f"{source} holds neither a Tandem checkpoint nor a HuggingFace model ({CONFIG}).")
    if step is not None and step not in steps:
        raise UserError(f"{source} has no checkpoint of step {step}. It has {some_of(map(str, steps[::-1]), 10)}.")
    found = Checkpoint(folder / str(steps[-1] if step is None else step))
    found.verify()
    return found


def import_model(folder: ModelFolder, target: Path, dtype: str | None = None) -> None:
    """Write a HuggingFace model as a checkpoint of step 0."""
    specs = folder.checked_parameters()
    dtypes = {
        name: published_dtype(name, dtype) if dtype else stored for name, stored in folder.source_dtypes().items()
    }
    params = {}
    for spec in specs:
        used = {dtypes[name] for name in spec.tensors}
        # Where layers differ in dtype, float32 holds each of them exactly.
        stacked_dtype = np.dtype(used.pop() if len(used) == 1 else "float32")
        params[spec.name] = lazy_arrays.LazyArray(spec.shape, stacked_dtype, spec.tensors, folder.weight)
    trees = {"params": params} | as_trees(untrained.cast(untrained.of_folder(folder), dtype))
    with atomic_folder(target) as path:
        save(path, Info(dtypes=dtypes), read_companions(folder.path), trees)


def model_tensors(source: Checkpoint, dtype: str | None = None) -> LazyTensors:
    """Return a checkpoint's parameters as HuggingFace's tensors, which are read on demand."""
    model = read_architecture(source.config)
    adapter = source.info.adapter
    specs = (
        adapter_parameters(model, adapter.rank, adapter.config["target_modules"])
        if adapter
        else model_parameters(model)
    )
    dtype = dtype or ("float32" if adapter else None)
    params = source.restore("params", type_handler_registry=lazy_arrays.OPEN_LAZILY)
    shapes = {name: tuple(store.shape) for name, store in params.items()}
    check_tensors(str(source.path), shapes, {spec.name: spec.shape for spec in specs})
    tensors = {name: params[spec.name][index] for spec in specs for name, index in spec.tensors.items()}
    if HEAD in source.info.dtypes and not adapter:
        tensors.setdefault(HEAD, tensors[prefixed(EMBEDDING, model)])
    dtypes = {name: published_dtype(name, dtype) if dtype else source.info.dtypes[name] for name in tensors}
    return _from_stores(source, tensors, dtypes)


def _from_stores(source: Checkpoint, stores: Mapping[str, Any], dtypes: Mapping[str, Any]) -> LazyTensors:
    layout = {name: (np.dtype(dtypes[name]), tuple(store.shape)) for name, store in stores.items()}

    def read(name: str) -> np.ndarray:
        try:
            return np.asarray(stores[name].read().result(), layout[name][0], order="C")
        except ValueError as error:
            raise UserError(f"Cannot read {name} from {source.path}: {lazy_arrays.short_message(error)}") from error

    return layout, read


def _may_lack_multi_token_layers(source: Checkpoint) -> bool:
    """Whether the checkpoint's config has multi-token layers that the checkpoint does not hold."""
    is_trained = source.config.get(TRAINED)
    return multi_token_layers(source.config) > 0 and not (source.info.adapter or source.has(TREE) or is_trained)


def _untrained_tensors(source: Checkpoint, original: ModelFolder | None) -> LazyTensors | None:
    """Return the checkpoint's untrained tensors, or if it has none, those of `original`."""
    if source.has(TREE):
        stores = source.restore(TREE, type_handler_registry=lazy_arrays.OPEN_LAZILY)
        return _from_stores(source, stores, {name: store.dtype.numpy_dtype for name, store in stores.items()})
    if original and not source.config.get(TRAINED):
        expected = tensor_shapes(model_parameters(read_architecture(source.config)))
        check_tensors(str(original.path), tensor_shapes(original.checked_parameters()), expected)
        return untrained.of_folder(original)
    if _may_lack_multi_token_layers(source) and not source.info.has_digests:
        log.warning(
            "%s was saved without the model's multi-token layers, so the export has none. "
            "To add them, give --model the model that it was trained from.",
            source.path,
        )
    return None


def _from_tunix(
    arrays: SavedArrays,
    wrapper: str,
    model: str,
    config: Mapping[str, Any],
    dtype: str | None,
    merge: str | None,
    alpha: float | None,
    quantization: str | None,
) -> tuple[LazyTensors, Adapter | None]:
    """Return the tensors to export from a Tunix checkpoint, and the adapter's description if they are an adapter."""
    architecture = read_architecture(config)
    saved = tunix.TunixParameters(arrays, wrapper, architecture)
    path = arrays.path
    tunix.warn_of_ignored_config(config["model_type"], architecture)
    if not saved.factors:
        if merge is not None or alpha is not None:
            raise UserError(f"--merge and --lora-alpha are for the checkpoint of a LoRA run, and {path} is not one.")
        return saved.tensors(saved.weights, dtype), None
    adapter = saved.adapter(str(Path(model).resolve()) if Path(model).exists() else model, alpha)
    if merge is None:
        if saved.adapts_router:
            raise UserError(f"{path} adapts the routers, which PEFT cannot load as modules. Give --merge.")
        if saved.weights:
            log.warning("%s also holds the base's weights, which the adapter leaves out. --merge keeps them.", path)
        return saved.tensors(saved.factors, dtype or "float32"), adapter
    if saved.weights and not merge:
        layout, _ = saved.tensors(saved.weights, dtype)
        _, read_as_stored = saved.tensors(saved.weights, None)
        base = layout, read_as_stored
    else:
        folder = ModelFolder(merge or model)
        check_tensors(
            str(folder.path), tensor_shapes(folder.checked_parameters()), tensor_shapes(model_parameters(architecture))
        )
        base = base_tensors(folder, dtype)
    return merged(base, saved.tensors(saved.factors, "float32"), adapter, may_widen=not (dtype or quantization)), None


def export_model(
    source: Checkpoint,
    target: Path,
    dtype: str | None = None,
    shard_size: str = MAX_SHARD_SIZE,
    base: ModelFolder | None = None,
    quantization: str | None = None,
    fuse_experts: bool = False,
    original: ModelFolder | None = None,
) -> None:
    """Write a checkpoint as a HuggingFace folder. An adapter is written in PEFT's format, or merged into `base`.

    `original` is the model that was trained. It supplies the untrained tensors if the checkpoint was saved without
    them.
    """
    tensors = model_tensors(source, None if base else dtype)
    adapter = source.info.adapter
    if base:
        assert adapter
        if content_digest(base.shapes, base.read) != adapter.base_digest:
            raise UserError(f"{base.path} is not the base that {source.path} was trained on.")
        tensors = merged(base_tensors(base, dtype), tensors, adapter, may_widen=not (dtype or quantization))
        adapter = None
    untrained_tensors = None if adapter else _untrained_tensors(source, base or original)
    untrained_tensors = untrained.cast(untrained_tensors, dtype) if untrained_tensors else None
    _write(
        target, tensors, source.config, source.files, adapter, shard_size, quantization, fuse_experts, untrained_tensors
    )


def _write(
    target: Path,
    tensors: LazyTensors,
    config: Mapping[str, Any],
    files: Mapping[str, bytes],
    adapter: Adapter | None,
    shard_size: str,
    quantization: str | None,
    fuse_experts: bool,
    untrained_tensors: LazyTensors | None = None,
) -> None:
    """Quantize and fuse `tensors` as asked, add `untrained_tensors` unchanged, and write the folder."""
    if adapter and (quantization or fuse_experts):
        raise UserError("--quantization and --fuse-experts are for a whole model. Give --merge too.")
    config = config_for(config, quantization)
    if quantization:
        tensors = in_fp8(*tensors, config)
    if fuse_experts:
        tensors = fuse(*tensors, config)
    with atomic_folder(target) as path:
        write_model(
            path, *tensors, config, files, shard_size, adapter=adapter, untrained=untrained_tensors or NO_TENSORS
        )
        keep_other_files(target, path)
