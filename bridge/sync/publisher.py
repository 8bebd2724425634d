"""Writes versions into a sync folder, in the background."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.errors import UserError
from bridge.hf.adapter import ADAPTER_CONFIG, Adapter
from bridge.hf.export import atomic_folder, write_model
from bridge.hf.model_folder import CONFIG
from bridge.hf.tensors import NO_TENSORS, LazyTensors, as_lazy
from bridge.sync.delta_file import changed_chunks, write_delta
from bridge.sync.folder import DELTA, DELTA_FORMAT, MARKER, MODEL, SyncFolder, write_marker
from bridge.transfer.manifest import content_digest, place_of
from bridge.transfer.shards import Shards
from bridge.transfer.version_cache import VersionCache
from bridge.v1.weights_pb2 import Manifest
from bridge.versions import Version

# A version is written whole if its delta would take more than this share of the model's size.
MAX_DELTA_SHARE = 0.5

# The sizes of the files of some versions, by version number and file name.
Listing = dict[int, dict[str, int]]
# Is called with each finished file of a version.
OnFile = Callable[[Path], object]


class _Previous(NamedTuple):
    """The version that was written last, which the next delta applies to."""

    version: Version
    manifest: Manifest
    untrained_digest: str
    needs: Listing  # The newest whole version, and every version since.


class FolderPublisher:
    """Writes each version to the sync folder at `url` in a background thread, and keeps the newest `keep`.

    One version in `whole_every` is a whole model, and the others are deltas. A whole model also gets the `untrained`
    tensors, so that it loads wherever the model did.
    """

    def __init__(
        self,
        url: str,
        keep: int,
        config: Mapping[str, Any],
        files: Mapping[str, bytes],
        adapter: Adapter | None = None,
        untrained: LazyTensors = NO_TENSORS,
        whole_every: int = 1,
    ) -> None:
        self._folder = SyncFolder(url)
        self._keep = keep
        self._whole_every = whole_every
        self._untrained = NO_TENSORS if adapter else untrained
        self._write_model = partial(write_model, config=config, files=files, adapter=adapter, untrained=untrained)
        self._cache = VersionCache()  # It encodes the deltas for `publish`.
        self._previous: _Previous | None = None
        self._thread = ThreadPoolExecutor(1, "folder")
        self._writing: Future[None] | None = None
        for step in self._folder.steps().values():
            self._check_replaceable(step)

    def publish(self, version: Version, weights: Mapping[str, np.ndarray]) -> None:
        """Wait until the previous version is written, then start writing this one. Do not alter its arrays."""
        self.wait()
        self._cache.add(version, dict(weights), None, None)
        self.publish_from(version, self._cache)

    def publish_from(self, version: Version, cache: VersionCache, shards: Shards | None = None) -> None:
        """Like `publish`, for the version that was last added to `cache`. No other may be added until `wait` returns.

        `shards` supplies the tensors of the trainer's other hosts.
        """
        self.wait()
        self._writing = self._thread.submit(self._write, version, cache, shards)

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

    def _write(self, version: Version, cache: VersionCache, shards: Shards | None) -> None:
        previous, self._previous = self._previous, None  # If this write fails, the next version is whole.
        weights = cache.newest_weights()
        ours = self._list_ours()
        # Versions with this number or a higher one are from before a rollback, and readers would take them for newer.
        for number in [number for number in ours if number >= version.number]:
            self._remove(number)
            del ours[number]
        step = self._folder.step(version.number)
        self._check_replaceable(step)
        manifest = cache.newest_manifest()
        fields: dict[str, Any] = {}
        with self._staging(step) as (path, on_file):
            if self._whole_every > 1:
                fields = self._digests(manifest, previous)
            if previous and _follows(version, manifest, previous):
                fields |= _write_delta(path / DELTA, previous, cache, shards)
            on_file(write_marker(path, version, **fields))
            needs: Listing = {}
            if previous and "delta" in fields:
                on_file(path / DELTA)
                needs = {} if self._is_whole_due(version, fields["delta"]["size"], previous, ours) else previous.needs
            if not needs:
                model = shards.with_own(version, weights) if shards else as_lazy(weights)
                self._write_model(path, *model, on_file=on_file)
        ours[version.number] = self._folder.sizes_in(f"{step}/{MODEL}")
        if self._whole_every > 1:
            needs = needs | {version.number: ours[version.number]}
            self._previous = _Previous(version, manifest, fields["untrained_digest"], needs)
        self._prune(ours)

    def _digests(self, manifest: Manifest, previous: _Previous | None) -> dict[str, Any]:
        """Return the fields that a marker has in format 2, apart from its delta."""
        layout, read = self._untrained
        names = layout.keys() - {entry.name for entry in manifest.entries}
        untrained_digest = previous.untrained_digest if previous else content_digest(names, read)
        return {"format_version": DELTA_FORMAT, "digest": manifest.digest.hex(), "untrained_digest": untrained_digest}

    def _is_whole_due(self, version: Version, delta_bytes: int, previous: _Previous, ours: Listing) -> bool:
        """Whether a version that has a delta must also be written whole, for the readers that join late."""
        whole, *since = previous.needs
        is_scheduled = version.number // self._whole_every > whole // self._whole_every
        chain_bytes = delta_bytes + sum(previous.needs[number].get(DELTA, 0) for number in since)
        is_intact = all(files.items() <= ours.get(number, {}).items() for number, files in previous.needs.items())
        return is_scheduled or chain_bytes > _model_bytes(previous.manifest) or not is_intact

    @contextmanager
    def _staging(self, step: str) -> Iterator[tuple[Path, OnFile]]:
        """Yield a local folder for the files of `step`, and a function to call with each finished file.

        A local version appears by a rename. An object store cannot rename, so each file is uploaded when it is
        finished. Readers wait for the delta, or for the config, which is a whole model's last file.
        """
        if self._folder.is_local:
            for unfinished in Path(self._folder.root).glob(".global_step_*-*"):
                shutil.rmtree(unfinished)
            with atomic_folder(Path(step)) as new:
                (new / MODEL).mkdir(parents=True)
                yield new / MODEL, lambda file: None
            return
        with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:

            def upload(file: Path) -> None:
                target = f"{step}/{MODEL}/{file.relative_to(scratch).as_posix()}"
                self._folder.fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._folder.fs.put_file(str(file), target)
                file.unlink()

            yield Path(scratch), upload

    def _list_ours(self) -> Listing:
        found = {number: self._folder.sizes_in(f"{step}/{MODEL}") for number, step in self._folder.steps().items()}
        return {number: files for number, files in found.items() if MARKER in files}

    def _prune(self, ours: Listing) -> None:
        """Remove all but the newest `keep` versions and those that they need, back to the nearest whole version."""
        numbers = list(ours)
        first = max(0, len(numbers) - self._keep)
        while first > 0 and _is_only_a_delta(ours[numbers[first]]):
            first -= 1
        for number in numbers[:first]:
            self._remove(number)

    def _is_ours(self, step: str) -> bool:
        return MARKER in self._folder.names_in(f"{step}/{MODEL}")

    def _check_replaceable(self, step: str) -> None:
        if not self._is_ours(step) and self._folder.fs.find(step):
            raise UserError(f"Tandem did not write {step}, and would remove it. Use another weights.folder.")

    def _remove(self, number: int) -> None:
        """Remove a version, if Tandem wrote it.

        The config is removed first, so that readers stop. The marker is removed last, so that if this is interrupted, a
        restarted trainer still recognises the folder and removes the rest.
        """
        step = self._folder.step(number)
        if self._is_ours(step):
            fs, model = self._folder.fs, f"{step}/{MODEL}"
            for file in sorted(fs.find(step), key=lambda f: (not f.endswith(CONFIG), f == f"{model}/{MARKER}")):
                fs.rm_file(file)
            with suppress(FileNotFoundError):  # In an object store, a folder disappears with its last file.
                fs.rm(step, recursive=True)


def _follows(version: Version, manifest: Manifest, previous: _Previous) -> bool:
    """Whether `version` can be written as a delta from `previous`."""
    same_places = list(map(place_of, manifest.entries)) == list(map(place_of, previous.manifest.entries))
    return same_places and version.lineage == previous.version.lineage and version.number > previous.version.number


def _write_delta(path: Path, previous: _Previous, cache: VersionCache, shards: Shards | None) -> dict[str, Any]:
    """Write the delta from `previous`, and return its field of the marker. Both are left out if it saves too little."""
    chunks = changed_chunks(previous.manifest, cache, shards)
    if not (checksum := write_delta(path, chunks, MAX_DELTA_SHARE * _model_bytes(previous.manifest))):
        return {}
    base = {"base_version": previous.version.number, "base_digest": previous.manifest.digest.hex()}
    return {"delta": base | {"size": path.stat().st_size, "checksum": checksum}}


def _model_bytes(manifest: Manifest) -> int:
    first_entries = (entry for entry in manifest.entries if entry.row_start == 0)
    return sum(math.prod(entry.shape) * np.dtype(entry.dtype).itemsize for entry in first_entries)


def _is_only_a_delta(files: Mapping[str, int]) -> bool:
    return DELTA in files and CONFIG not in files and ADAPTER_CONFIG not in files
