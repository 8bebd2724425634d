"""Converts between a checkpoint and a HuggingFace folder."""

import json
import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.numpy import save_file

from bridge.architecture import read_architecture, rope_parameters
from bridge.convert import checkpoint, lazy
from bridge.errors import UserError, some_of
from bridge.huggingface import CONFIG, INDEX, ModelFolder, read_companions, write_companions
from bridge.names import EMBEDDING, HEAD, check_tensors, parameter_table

MAX_SHARD_SIZE = "2GB"


def convert(
    source: str, target: Path, *, step: int | None = None, dtype: str | None = None, shard_size: str = MAX_SHARD_SIZE
) -> None:
    """A checkpoint or a run folder becomes a HuggingFace folder; a HuggingFace model becomes a checkpoint."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} exists already. Name a new folder, or remove that one.")
    if found := find_checkpoint(Path(source), step):
        export_model(found, target, dtype, shard_size)
    elif step is not None:
        raise UserError(f"--step picks a checkpoint of a run folder, and {source} is not one.")
    else:
        import_model(ModelFolder(source), target, dtype)


def find_checkpoint(source: Path, step: int | None) -> checkpoint.Checkpoint | None:
    if checkpoint.is_checkpoint(source):
        found = checkpoint.Checkpoint(source)
        if step not in (None, found.info.step):
            raise UserError(f"{source} is the checkpoint of step {found.info.step}, not of step {step}.")
        return found
    if not source.exists() or (source / CONFIG).exists():
        return None
    folder = source / "checkpoints" if (source / "checkpoints").is_dir() else source
    steps = checkpoint.saved_steps(folder)
    if not steps:
        raise UserError(f"{source} holds neither a Tandem checkpoint nor a HuggingFace model ({CONFIG}).")
    if step is not None and step not in steps:
        raise UserError(f"{source} has no checkpoint of step {step}. It has {some_of(map(str, steps[::-1]), 10)}.")
    return checkpoint.Checkpoint(folder / str(steps[-1] if step is None else step))


@contextmanager
def appearing_whole(target: Path) -> Iterator[Path]:
    """A path to fill, which takes the place of `target` on success and vanishes otherwise."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        yield Path(scratch, "new")
        if target.exists():
            target.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(target)


def import_model(folder: ModelFolder, target: Path, dtype: str | None = None) -> None:
    table = folder.checked_table()
    dtypes = {name: dtype or stored for name, stored in folder.source_dtypes().items()}
    params = {}
    for row in table:
        kinds = {dtypes[name] for name in row.tensors}
        # Where layers differ in dtype, float32 holds each of them exactly.
        params[row.name] = lazy.Unread(folder, row, np.dtype(kinds.pop() if len(kinds) == 1 else "float32"))
    with appearing_whole(target) as path:
        info, files = checkpoint.Info(dtypes=dtypes), read_companions(folder.path)
        checkpoint.save(path, info, files, {"params": params}, type_handler_registry=lazy.WRITING)


def export_model(
    source: checkpoint.Checkpoint, target: Path, dtype: str | None = None, shard_size: str = MAX_SHARD_SIZE
) -> None:
    table = parameter_table(read_architecture(source.config))
    params = source.restore("params", type_handler_registry=lazy.OPENING)
    shapes = {name: tuple(store.shape) for name, store in params.items()}
    check_tensors(str(source.path), shapes, {row.name: row.shape for row in table})
    tensors = {name: params[row.name][index] for row in table for name, index in row.tensors.items()}
    if HEAD in source.info.dtypes:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    dtypes = {name: np.dtype(dtype or source.info.dtypes[name]) for name in tensors}
    sizes = {name: math.prod(tensor.shape) * dtypes[name].itemsize for name, tensor in tensors.items()}
    try:
        split = split_state_dict_into_shards_factory(
            sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=shard_size
        )
    except ValueError:
        raise UserError(f"{shard_size!r} is not a shard size such as 500MB or 5GB.") from None

    def read(name: str) -> np.ndarray:
        try:
            return np.asarray(tensors[name].read().result(), dtypes[name], order="C")
        except ValueError as error:
            raise UserError(f"Cannot read {name} from {source.path}: {str(error).split(' [')[0]}") from error

    with appearing_whole(target) as path:
        path.mkdir()
        write_companions(path, source.files)
        main_dtype = Counter(kind.name for name, kind in dtypes.items() if len(tensors[name].shape) > 1).most_common()
        _write_json(path / CONFIG, exported_config(source.config, main_dtype[0][0]))
        _write_json(path / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
        for file, names in split.filename_to_tensors.items():
            save_file({name: read(name) for name in names}, path / file, {"format": "pt"})
            shutil.copymode(path / CONFIG, path / file)  # safetensors makes its files private to their owner.


def exported_config(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """Spelt so that transformers 4 and 5 read the same model. Version 4 would silently ignore `rope_parameters`."""
    exported = {**config, "dtype": dtype, "torch_dtype": dtype}
    if config.get("rope_parameters"):
        rope = rope_parameters(config)
        exported["rope_theta"] = rope.pop("rope_theta")
        exported["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return exported


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
