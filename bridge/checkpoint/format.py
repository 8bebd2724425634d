"""Writes, verifies and reads one checkpoint. It is a composite Orbax checkpoint, which appears only once complete.

- `params/`, `optimizer/`, `critic_params/`, `critic_optimizer/` and `untrained/` are trees of arrays.
- `huggingface/` has the config and the tokenizer.
- `tandem/` has the `Info` record, and the digests of all the other files.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from pydantic import BaseModel, ValidationError

from bridge.checkpoint import digests, lazy_arrays, structure
from bridge.checkpoint.digests import DIGESTS, Damage
from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.hf.model_folder import CONFIG, read_companions, write_companions
from bridge.hf.tensor_names import is_multi_token
from bridge.models.multi_token import with_multi_token

FORMAT_VERSION = 1
INFO = "tandem/metadata"
COMMITTED = "commit_success.txt"


class Info(BaseModel):
    """A checkpoint's record: everything in it that is neither an array nor a file of the model."""

    format_version: int = FORMAT_VERSION
    step: int = 0
    seed: int = 0  # All random state derives from this, the step and the samples' indices.
    experience: dict[str, Any] = {}  # The position in the stream of prompts, and the unfinished prompts.
    dtypes: dict[str, str]  # The source model's tensors, each with its dtype.
    source: dict[str, str] = {}  # Digests that identify the source model.
    adapter: Adapter | None = None  # It is set if `params/` holds only a LoRA adapter.
    has_digests: bool = False  # Saving sets it, so that lost digests are not taken for an old checkpoint without any.
    optimizer: str = "adamw"  # The `trainer.optimizer` whose state is stored. Muon stores no `nu` for its matrices.
    kernels: dict[str, str] = {}  # The kernel that the run chose for each job, which it keeps when it resumes.


class _FilesHandler(ocp.CheckpointHandler):
    """Saves the config and tokenizer files as one item of a checkpoint."""

    def save(self, directory: Any, args: "_Files") -> None:
        if jax.process_index() == 0:
            write_companions(directory, args.files)

    def restore(self, directory: Any, args: Any = None) -> dict[str, bytes]:
        return read_companions(directory)


@ocp.args.register_with_handler(_FilesHandler, for_save=True, for_restore=True)
@dataclass
class _Files(ocp.args.CheckpointArgs):
    files: Mapping[str, bytes]


class _DigestingHandler(ocp.CompositeCheckpointHandler):
    """Adds the digests after the arrays are written, and before Orbax commits the checkpoint."""

    async def async_save(self, directory: Any, args: Any) -> list[Any]:
        digests.forget()
        writes = list(await super().async_save(directory, args) or ())
        if process := jax.process_index():
            return [ocp.future.ChainedFuture(writes, lambda: digests.write_share(directory, process))]
        return writes

    def finalize(self, directory: Any) -> None:
        """Orbax calls this on process 0, once every process has finished its writes."""
        super().finalize(directory)
        digests.write_digests(directory)


@ocp.args.register_with_handler(_DigestingHandler, for_save=True, for_restore=True)
class _Parts(ocp.args.Composite):
    """The arguments for `_DigestingHandler`. It needs a class of its own, since Orbax pairs the two by exact class."""


def _tree_handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    # Compression takes several times as long as the write, and trained floats barely shrink.
    return ocp.PyTreeCheckpointHandler(use_compression=False, **options)


def as_path(path: Any) -> Any:
    """Convert a folder or a gs:// URL to the absolute path that Orbax takes."""
    if "://" in str(path) and not str(path).startswith("gs://"):
        raise UserError(f"Checkpoints can be in a folder or at a gs:// URL, but not at {path}.")
    return epath.Path(path if "://" in str(path) else Path(path).absolute())


def check_path(path: Any) -> None:
    """Refuse a path that contains square brackets.

    Orbax would use the path as a glob pattern without escaping it, find nothing, and commit an unreadable checkpoint.
    """
    if re.search(r"\[.*\]", resolved := str(as_path(path).resolve())):
        raise UserError(f"Orbax cannot save under {resolved}, because of the brackets. Use another folder.")


def save_arguments(info: Info, files: Mapping[str, bytes], trees: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the handler and arguments with which Orbax saves a checkpoint.

    A tree that has a `LazyArray` or a `SplitArray` may have no NumPy arrays.
    """
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    record = info.model_dump(mode="json") | {"has_digests": True}
    items = {"tandem": ocp.args.JsonSave(record), "huggingface": _Files(files)}
    for name, tree in trees.items():
        # A chunk for each matrix lets the converter read one without the rest of its stack.
        chunking = jax.tree.map(lambda leaf: ocp.SaveArgs(shard_axes=tuple(range(len(leaf.shape) - 2))), tree)
        items[name] = ocp.args.PyTreeSave(tree, save_args=chunking)
        in_parts = lazy_arrays.LazyArray, lazy_arrays.SplitArray
        is_lazy = any(isinstance(leaf, in_parts) for leaf in jax.tree.leaves(tree))
        handler = _tree_handler(type_handler_registry=lazy_arrays.WRITE_LAZILY) if is_lazy else _tree_handler()
        handlers.add(name, ocp.args.PyTreeSave, handler)
    return _DigestingHandler(handler_registry=handlers), _Parts(**items)


@contextmanager
def reporting_write_errors(path: Any) -> Iterator[None]:
    """Turn a failure to write a checkpoint in `path` into a `UserError`."""
    try:
        yield
    except ValueError as error:  # This is how TensorStore reports a full disk.
        raise UserError(f"Cannot write a checkpoint in {path}: {lazy_arrays.short_message(error)}") from error


def save(path: Path, info: Info, files: Mapping[str, bytes], trees: Mapping[str, Any]) -> None:
    """Write a checkpoint at `path`, which must not exist."""
    check_path(path)
    handler, items = save_arguments(info, files, trees)
    with reporting_write_errors(path), ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(as_path(path), args=items)


def is_checkpoint(path: Any) -> bool:
    """Whether a save was finished at `path`. The checkpoint may have been damaged since, and lost its record."""
    folder = as_path(path)
    # In a folder, Orbax writes under a temporary name. In a bucket it writes in place, and adds a file at the end.
    if "://" in str(path) and not (folder / COMMITTED).exists():
        return False
    if (folder / INFO).exists() or (folder / DIGESTS).exists():
        return True
    parts = sum((folder / part).is_dir() for part in ("params", "optimizer", "huggingface"))
    # In a folder named for a step, one part is enough: an interrupted copy must be reported as damaged, not skipped.
    return parts >= (1 if folder.name.isdecimal() else 2)


def saved_steps(folder: Any) -> list[int]:
    """Return the steps of the checkpoints in `folder`, in ascending order. Damaged ones are included."""
    folder = as_path(folder)
    if not folder.is_dir():
        return []
    return sorted(int(path.name) for path in folder.iterdir() if path.name.isdecimal() and is_checkpoint(path))


def _read_object(folder: Any, name: str) -> dict[str, Any]:
    try:
        content = json.loads((folder / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise Damage(f"{name} is missing") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Damage(f"{name} is not valid")
    return content


def _read_info(folder: Any) -> Info:
    record = _read_object(folder, INFO)
    version = record.get("format_version")
    if isinstance(version, int) and version != FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this Tandem reads {FORMAT_VERSION}. Upgrade Tandem."
        )
    try:
        return Info.model_validate(record)
    except ValidationError:
        raise Damage(f"{INFO} is not valid") from None


def _restore(path: Any, like: Any = None, **options: Any) -> Any:
    placement = None if like is None else ocp.checkpoint_utils.construct_restore_args(like)
    # This avoids a Checkpointer, which would wait for every process of a trainer to restore the same tree.
    return _tree_handler(**options).restore(path, args=ocp.args.PyTreeRestore(like, placement))


# The files of each checkpoint without digests that this process has verified, so that it does not read them again.
_verified: set[frozenset[digests.File]] = set()


def _check(folder: Any) -> None:
    """Raise `Damage` if any part of the checkpoint is missing or altered."""
    info = _read_info(folder)
    files = digests.list_files(folder)
    if info.has_digests or DIGESTS in files:
        digests.check_digests(folder, files)
        return
    if frozenset(files.values()) in _verified:
        return
    _read_object(folder, f"huggingface/{CONFIG}")
    structure.check_companions(read_companions(folder / "huggingface"), info.source.get("tokenizer files"))
    present = {name.partition("/")[0] for name in files}
    trees = structure.expected_trees(folder, present, trained=info.step > 0)
    if missing := [name for name in trees if name not in present]:
        raise Damage(f"{missing[0]}/ is missing")
    structure.check_arrays(trees, lambda name: _restore(folder / name, type_handler_registry=lazy_arrays.OPEN_LAZILY))
    _verified.add(frozenset(files.values()))


def is_whole(path: Any) -> bool:
    """Whether the checkpoint at `path` can be read, and has no part missing or altered."""
    with suppress(Damage, UserError, OSError):
        _check(as_path(path))
        return True
    return False


def _advice(damaged: Any) -> str:
    """Tell the user what to do about a damaged checkpoint. This verifies the run's others until one is whole."""
    restore = "Restore it from a backup"
    if not damaged.name.isdecimal():
        return f"{restore}, or use another checkpoint."
    folder = damaged.parent
    steps = saved_steps(folder)
    others = [step for step in reversed(steps) if step != int(damaged.name)]
    whole = next((step for step in others if is_whole(folder / str(step))), None)
    if whole is None:
        return f"{folder} has no whole checkpoint. {restore}, or start again with a new run_dir."
    later = ", ".join(str(folder / str(step)) for step in steps if step > whole)
    resume = f"To resume from it, remove {later} and run the same command. " if later else ""
    return (
        f"The last whole checkpoint is {folder / str(whole)}. {resume}"
        f"To convert or evaluate step {whole}, give its path."
    )


class Checkpoint:
    """A saved checkpoint. Opening it reads its record, config and tokenizer, and `verify` checks that it is whole."""

    def __init__(self, path: Any) -> None:
        self.path = as_path(path)
        with self._reporting_damage():
            self.info = _read_info(self.path)
            config = _read_object(self.path, f"huggingface/{CONFIG}")
            self.config = with_multi_token(config, any(is_multi_token(name, config) for name in self.info.dtypes))
            self.files = read_companions(self.path / "huggingface")

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except Damage as damage:
            raise UserError(f"The checkpoint {self.path} is damaged: {damage}. {_advice(self.path)}") from None
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint {self.path}: {error}") from None

    def verify(self) -> None:
        """Raise a `UserError` that names this checkpoint and the last whole one, if any part is missing or altered.

        The first call in a process reads every file. Later calls read only the files that have changed.
        """
        with self._reporting_damage():
            _check(self.path)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def restore(self, name: str, like: Any = None, **options: Any) -> Any:
        """Read the tree `name`. `like` gives the shapes and the shardings, which may differ from the saved ones."""
        if jax.process_index() == 0:  # Only process 0 verifies. If it fails, the trainer's other processes stop too.
            self.verify()
        try:
            return _restore(self.path / name, like, **options)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self.path / name}: {error}") from error
