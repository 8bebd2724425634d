"""The checkpoint format: one composite Orbax checkpoint, which appears only once it is whole.

`params/`, `optimizer/` and a critic's two are trees of arrays.
`huggingface/` has the config and tokenizer. `tandem/` has `Info`.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from pydantic import BaseModel

from bridge.adapter import Adapter
from bridge.errors import UserError
from bridge.huggingface import CONFIG, read_companions, read_json, write_companions

FORMAT_VERSION = 1
INFO = "tandem/metadata"


class Info(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int = 0
    seed: int = 0  # With the step and the samples' indices, it is all the random state there is.
    experience: dict[str, Any] = {}  # The position in the stream of prompts, and those that are unfinished.
    dtypes: dict[str, str]  # The source model's tensors, each with its dtype.
    source: dict[str, str] = {}  # Digests that tell the source model from others.
    adapter: Adapter | None = None  # If the parameters are only a LoRA adapter's.


class _FilesHandler(ocp.CheckpointHandler):
    def save(self, directory: Any, args: "_Files") -> None:
        if jax.process_index() == 0:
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


def as_path(path: Any) -> Any:
    """A folder or a gs:// URL, as Orbax takes it."""
    if "://" in str(path) and not str(path).startswith("gs://"):
        raise UserError(f"Checkpoints can be in a folder or at a gs:// URL, but not at {path}.")
    return epath.Path(path if "://" in str(path) else Path(path).absolute())


def check_path(path: Any) -> None:
    """Orbax globs its own folder unescaped, finds nothing, and finishes a checkpoint that cannot be read."""
    if re.search(r"\[.*\]", resolved := str(as_path(path).resolve())):
        raise UserError(f"Orbax cannot save under {resolved}, because of the brackets. Use another folder.")


def saving(info: Info, files: Mapping[str, bytes], trees: Mapping[str, Any], **options: Any) -> tuple[Any, Any]:
    """Orbax's handler and arguments. `options` go to the handler of the trees."""
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    items = {"tandem": ocp.args.JsonSave(info.model_dump(mode="json")), "huggingface": _Files(files)}
    for name, tree in trees.items():
        # A chunk for each matrix lets the converter read one without the rest of its stack.
        chunking = jax.tree.map(lambda leaf: ocp.SaveArgs(shard_axes=tuple(range(len(leaf.shape) - 2))), tree)
        items[name] = ocp.args.PyTreeSave(tree, save_args=chunking)
        handlers.add(name, ocp.args.PyTreeSave, _tree_handler(**options))
    return ocp.CompositeCheckpointHandler(handler_registry=handlers), ocp.args.Composite(**items)


@contextmanager
def explaining(path: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # How TensorStore reports a full disk.
        raise UserError(f"Cannot write a checkpoint in {path}: {str(error).split(' [')[0]}") from error


def save(path: Path, info: Info, files: Mapping[str, bytes], trees: Mapping[str, Any], **options: Any) -> None:
    """Write a checkpoint at `path`, which must not exist."""
    check_path(path)
    handler, items = saving(info, files, trees, **options)
    with explaining(path), ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(as_path(path), args=items)


def is_checkpoint(path: Any) -> bool:
    """In a folder, Orbax writes under a temporary name. In a bucket it adds a file at the end."""
    return all((as_path(path) / name).exists() for name in (INFO, *["commit_success.txt"] * ("://" in str(path))))


def saved_steps(folder: Any) -> list[int]:
    inside = as_path(folder).iterdir() if as_path(folder).is_dir() else ()
    return sorted(int(path.name) for path in inside if path.name.isdecimal() and is_checkpoint(path))


class Checkpoint:
    def __init__(self, path: Any) -> None:
        self.path = as_path(path)
        info = read_json(self.path / INFO)
        if info.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{path} has checkpoint format {info.get('format_version')}, "
                f"and this Tandem reads {FORMAT_VERSION}. Upgrade Tandem."
            )
        self.info = Info.model_validate(info)
        self.config = read_json(self.path / "huggingface" / CONFIG)
        self.files = read_companions(self.path / "huggingface")

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def restore(self, name: str, like: Any = None, **options: Any) -> Any:
        """Read one tree. `like` gives the shapes and the shardings, which need not be those it was saved with."""
        placement = None if like is None else ocp.checkpoint_utils.construct_restore_args(like)
        try:
            # Not through a Checkpointer, which would wait for every process of a trainer to do the same.
            return _tree_handler(**options).restore(self.path / name, args=ocp.args.PyTreeRestore(like, placement))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.path / name}: {error}") from error
