"""Writes versions into a sync folder, in the background."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.hf.export import atomic_folder, write_model
from bridge.hf.model_folder import CONFIG
from bridge.hf.tensors import NO_TENSORS, LazyTensors, as_lazy
from bridge.sync.folder import MARKER, MODEL, SyncFolder, write_marker
from bridge.transfer.shards import Shards
from bridge.versions import Version


class FolderPublisher:
    """Writes each version to the sync folder at `url` in a background thread, and keeps the newest `keep`.

    Each version also gets the model's `untrained` tensors, so that it loads wherever the model did.
    """

    def __init__(
        self,
        url: str,
        keep: int,
        config: Mapping[str, Any],
        files: Mapping[str, bytes],
        adapter: Adapter | None = None,
        untrained: LazyTensors = NO_TENSORS,
    ) -> None:
        self._folder = SyncFolder(url)
        self._keep = keep
        self._write_model = partial(write_model, config=config, files=files, adapter=adapter, untrained=untrained)
        self._thread = ThreadPoolExecutor(1, "folder")
        self._writing: Future[None] | None = None
        for step in self._folder.steps().values():
            self._check_replaceable(step)

    def publish(self, version: Version, weights: Mapping[str, np.ndarray]) -> None:
        """Wait until the previous version is written, then start writing this one."""
        weights = dict(weights)
        self.publish_when_ready(version, lambda: weights)

    def publish_when_ready(
        self, version: Version, weights: Callable[[], Mapping[str, np.ndarray]], shards: Shards | None = None
    ) -> None:
        """Like `publish`, but `weights` is called in the background and returns only this host's tensors.

        `shards` supplies the tensors of the trainer's other hosts.
        """
        self.wait()
        self._writing = self._thread.submit(lambda: self._write(version, weights(), shards))

    def wait(self) -> None:
        """Wait until the last version is written, and raise if it could not be."""
        writing, self._writing = self._writing, None
        if writing and (error := writing.exception()):
            raise UserError(f"Cannot write a version to {self._folder.url}: {error}") from error

    def check(self) -> None:
        """Raise if the last version could not be written, since no server would ever get it. This does not wait."""
        if self._writing and self._writing.done():
            self.wait()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, version: Version, weights: Mapping[str, np.ndarray], shards: Shards | None) -> None:
        # Versions with this number or a higher one are from before a rollback, and readers would take them for newer.
        for number, path in self._folder.steps().items():
            if number >= version.number:
                self._remove(path)
        step = f"{self._folder.root}/global_step_{version.number}"
        model = shards.with_own(version, weights) if shards else as_lazy(weights)
        self._check_replaceable(step)
        if self._folder.is_local:
            self._write_locally(step, version, model)
        else:
            self._upload(step, version, model)
        ours = [path for path in self._folder.steps().values() if self._is_ours(path)]
        for old in ours[: -self._keep]:
            self._remove(old)

    def _write_locally(self, step: str, version: Version, model: LazyTensors) -> None:
        for unfinished in Path(self._folder.root).glob(".global_step_*-*"):
            shutil.rmtree(unfinished)
        with atomic_folder(Path(step)) as new:
            write_marker(new / MODEL, version)
            self._write_model(new / MODEL, *model)

    def _upload(self, step: str, version: Version, model: LazyTensors) -> None:
        """Write a version to an object store, which cannot rename. Readers wait for the config, which comes last."""
        with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:

            def upload(file: Path) -> None:
                target = f"{step}/{MODEL}/{file.relative_to(scratch).as_posix()}"
                self._folder.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._folder.fs.put_file(str(file), target)
                file.unlink()

            upload(write_marker(Path(scratch), version))
            self._write_model(Path(scratch), *model, on_file=upload)

    def _is_ours(self, step: str) -> bool:
        return MARKER in self._folder.names_in(f"{step}/{MODEL}")

    def _check_replaceable(self, step: str) -> None:
        if not self._is_ours(step) and self._folder.fs.find(step):
            raise UserError(f"Tandem did not write {step}, and would remove it. Use another weights.folder.")

    def _remove(self, step: str) -> None:
        """Remove a version, if Tandem wrote it.

        The config is removed first, so that readers stop. The marker is removed last, so that if this is interrupted, a
        restarted trainer still recognises the folder and removes the rest.
        """
        if self._is_ours(step):
            fs, model = self._folder.fs, f"{step}/{MODEL}"
            for file in sorted(fs.find(step), key=lambda f: (not f.endswith(CONFIG), f == f"{model}/{MARKER}")):
                fs.rm_file(file)
            with suppress(FileNotFoundError):  # In an object store, a folder disappears with its last file.
                fs.rm(step, recursive=True)
