"""Writes a model in HuggingFace's folder format, one shard at a time. It does not need Orbax."""

import json
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.numpy import save_file

from bridge.errors import UserError
from bridge.hf.adapter import Adapter, write_adapter
from bridge.hf.fp8 import CONFIG_KEY, FP8, SCALES
from bridge.hf.model_folder import CONFIG, INDEX, is_companion, write_companions
from bridge.hf.tensor_names import has_tower, is_multi_token
from bridge.hf.tensors import NO_TENSORS, Layout, LazyTensors, ReadTensor
from bridge.hf.untrained import joined, left_unquantized
from bridge.models.architecture import PARTIAL, is_mxfp4, rope_parameters
from bridge.models.multi_token import COUNT_KEYS

MAX_SHARD_SIZE = "2GB"
_WEIGHTS = re.compile(r"(adapter_)?(model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|config\.json)")


def is_occupied(path: Path) -> bool:
    """Whether there is anything at `path` other than an empty folder."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary path to fill. It replaces `target` if the block succeeds, and is removed otherwise."""
    target = target.resolve()
    if Path.cwd().is_relative_to(target):
        raise UserError(f"Cannot replace {target}: it is the working folder or contains it. Name another folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        yield new
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():  # The process was interrupted between the two renames.
                old.rename(target)


def keep_other_files(old: Path, new: Path) -> None:
    """Copy the files that the user added to the model folder `old` into `new`, which is about to replace it."""
    has_tokenizer = any(new.glob("tokenizer*"))

    def replaced(folder: str, names: list[str]) -> list[str]:
        paths = {name: Path(folder, name).relative_to(old).as_posix() for name in names}
        return [
            name
            for name, path in paths.items()
            if (new / path).is_file() or _WEIGHTS.fullmatch(path) or (has_tokenizer and is_companion(path))
        ]

    if old.is_dir():
        shutil.copytree(old, new, symlinks=True, ignore=replaced, dirs_exist_ok=True)


def write_model(
    folder: Path,
    layout: Layout,
    read: ReadTensor,
    config: Mapping[str, Any] | None,
    files: Mapping[str, bytes],
    shard_size: str = MAX_SHARD_SIZE,
    on_file: Callable[[Path], object] = lambda _: None,
    adapter: Adapter | None = None,
    untrained: LazyTensors = NO_TENSORS,
) -> None:
    """Write a model, or with `adapter` a LoRA adapter, into `folder`. Only one shard is in memory at a time.

    `files` holds the companion files, such as the tokenizer. `on_file` is called with each finished file, and may
    remove it. The config is written last. The `untrained` tensors, such as a vision tower, are added as they are.
    """
    if adapter:
        return write_adapter(folder, {name: read(name) for name in layout}, adapter, files, on_file)
    if config:
        config = _exported_config(config, layout, untrained[0])
    layout, read = joined((layout, read), untrained)
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (dtype, shape) in layout.items()}
    try:
        split = split_state_dict_into_shards_factory(
            sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=shard_size
        )
    except ValueError:
        raise UserError(f"{shard_size!r} is not a shard size such as 500MB or 5GB.") from None
    folder.mkdir(parents=True, exist_ok=True)
    companions = {name: content for name, content in files.items() if name != CONFIG}
    write_companions(folder, companions)
    for name in companions:
        on_file(folder / name)
    _write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    for file, names in split.filename_to_tensors.items():
        try:
            save_file({name: read(name) for name in names}, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"Cannot write {folder / file}: {error}") from None
        shutil.copymode(folder / INDEX, folder / file)  # safetensors makes its files private to their owner.
        on_file(folder / file)
    on_file(folder / INDEX)
    if config:
        _write_json(folder / CONFIG, config)
        on_file(folder / CONFIG)


def _main_dtype(layout: Layout) -> str | None:
    """Return the most common dtype of the matrices that are not quantized."""
    counts = Counter(
        dtype.name
        for name, (dtype, shape) in layout.items()
        if len(shape) > 1 and dtype != FP8 and not name.endswith(SCALES)
    )
    return max(counts, key=counts.__getitem__, default=None)


def _exported_config(config: Mapping[str, Any], trained: Layout, untrained: Layout) -> dict[str, Any]:
    """Return a config that describes these tensors, and that transformers 4 and 5 read as the same model."""
    if is_mxfp4(config):  # Its experts were unpacked as they were read.
        config = {key: value for key, value in config.items() if key != CONFIG_KEY}
    dtype = _main_dtype(trained)
    text = config["text_config"] if has_tower(config) else config
    changes: dict[str, Any] = {"dtype": dtype, "torch_dtype": dtype}
    exported = left_unquantized(config, untrained) | changes
    if not any(is_multi_token(name, text) for name in trained | untrained):
        changes |= {key: 0 for key in COUNT_KEYS if key in text}
    if text is not config:
        return exported | {"text_config": {**text, **changes}}
    exported |= changes
    # transformers 4 would silently ignore `rope_parameters`. It has no form for one RoPE for each type of layer.
    given = config.get("rope_parameters")
    if given and not any(isinstance(value, dict) for value in given.values()):
        rope = rope_parameters(config)
        exported["rope_theta"] = rope.pop("rope_theta")
        if PARTIAL in rope:
            exported[PARTIAL] = rope.pop(PARTIAL)
        exported["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return exported


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
