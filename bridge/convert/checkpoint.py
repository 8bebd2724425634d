"""The checkpoint format: one composite Orbax checkpoint, which appears only once it is whole.

`params/` and `optimizer/` are trees of arrays. `huggingface/` has the config and tokenizer. `tandem/` has `Info`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from pydantic import BaseModel

from bridge.errors import UserError
from bridge.huggingface import CONFIG, read_companions, read_json, write_companions

FORMAT_VERSION = 1


class Info(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int = 0
    experience: dict[str, Any] = {}  # The position in the stream of prompts, and those that are unfinished.
    dtypes: dict[str, str]  # The source model's tensors, each with its dtype.


class _FilesHandler(ocp.CheckpointHandler):
    def save(self, directory: Any, args: "_Files") -> None:
        write_companions(directory, args.files)

    def restore(self, directory: Any, args: Any = None) -> dict[str, bytes]:
        return read_companions(directory)


@ocp.args.register_with_handler(_FilesHandler, for_save=True, for_restore=True)
@dataclass
class _Files(ocp.args.CheckpointArgs):
    files: Mapping[str, bytes]


def _tree_handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    # Compression takes several times as long as the write, and trained floats barely shrink.
    return ocp.PyTreeCheckpointHandler(use_compression=False, **options)


def check_path(path: Path) -> None:
    """Orbax globs its own folder unescaped, finds nothing, and finishes a checkpoint that cannot be read."""
    if re.search(r"\[.*\]", str(path.resolve())):
        raise UserError(f"Orbax cannot save under {path.resolve()}, because of the brackets. Use another folder.")


def save(path: Path, info: Info, files: Mapping[str, bytes], trees: Mapping[str, Any], **options: Any) -> None:
    """Write a checkpoint at `path`, which must not exist. `options` go to Orbax's handler of the trees."""
    check_path(path)
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    items = {"tandem": ocp.args.JsonSave(info.model_dump()), "huggingface": _Files(files)}
    for name, tree in trees.items():
        # A chunk for each layer lets the converter read one layer without the rest of its stack.
        chunking = jax.tree.map(lambda leaf: ocp.SaveArgs(shard_axes=(0,) if len(leaf.shape) == 3 else ()), tree)
        items[name] = ocp.args.PyTreeSave(tree, save_args=chunking)
        handlers.add(name, ocp.args.PyTreeSave, _tree_handler(**options))
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers)) as checkpointer:
            checkpointer.save(path.absolute(), args=ocp.args.Composite(**items))
    except ValueError as error:  # How TensorStore reports a full disk.
        raise UserError(f"Cannot write {path}: {str(error).split(' [')[0]}") from error


def is_checkpoint(path: Path) -> bool:
    return (path / "tandem" / "metadata").is_file()


def saved_steps(folder: Path) -> list[int]:
    """Orbax writes under a temporary name, so a folder named by a number alone is whole."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal() and is_checkpoint(path))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        info = read_json(path / "tandem" / "metadata")
        if info.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{path} has checkpoint format {info.get('format_version')}, "
                f"and this Tandem reads {FORMAT_VERSION}. Upgrade Tandem."
            )
        self.info = Info.model_validate(info)
        self.config = read_json(path / "huggingface" / CONFIG)
        self.files = read_companions(path / "huggingface")

    def restore(self, name: str, like: Any = None, **options: Any) -> Any:
        """Read one tree. `like` gives the shapes and the shardings, which need not be those it was saved with."""
        placement = None if like is None else ocp.checkpoint_utils.construct_restore_args(like)
        try:
            with ocp.Checkpointer(_tree_handler(**options)) as checkpointer:
                return checkpointer.restore(self.path / name, args=ocp.args.PyTreeRestore(like, placement))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.path / name}: {error}") from error
