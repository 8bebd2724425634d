"""Reads new versions from a sync folder, whether Tandem or another program writes it."""

import json
import logging
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from bridge.errors import UserError
from bridge.hf import untrained
from bridge.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, read_adapter
from bridge.hf.model_folder import CONFIG, INDEX, SINGLE_FILE, ModelFolder, is_companion, read_companions
from bridge.hf.tensors import read_all
from bridge.sync.folder import MARKER, MODEL, SyncFolder, read_lineage
from bridge.transfer.manifest import take_snapshot
from bridge.versions import WEIGHTS_SEQ_NO

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
REMOTE_POLL_SECONDS = 2.0
# Another program may create a file at full size and fill it later, so its folder must stay unchanged for this long.
UNCHANGED_SECONDS = 1.0
# A folder that could not be read is tried again even if it has not changed: the fault may have been the filesystem's.
RETRY_SECONDS = 10.0

# The files that make up one model, each with a token that changes when the file does.
Fingerprint = frozenset[tuple[str, str]]


class FolderClient:
    """Pulls versions from the sync folder at `url`, with the same methods as `WeightClient`.

    Tensors that Tandem does not train are no part of a version. With `with_untrained`, they are read into `untrained`.
    """

    def __init__(self, url: str, held: Mapping[str, np.ndarray] | None = None, with_untrained: bool = False) -> None:
        self.untrained: dict[str, np.ndarray] = {}
        self._with_untrained = with_untrained
        self.bytes_received = 0
        """How many bytes of deltas have been read."""
        self.commits = 0
        """How many versions have been made of deltas. It increases just before any write to the held arrays."""
        self.lineage = ""
        self.config: dict[str, Any] | None = None
        self.adapter: Adapter | None = None
        self.digest = take_snapshot(held or {}).manifest.digest.hex()
        self._folder = SyncFolder(url)
        self._closed = threading.Event()
        self._files: dict[str, bytes] = {}
        self._step = ""  # The path of the version last returned.
        self._fingerprint: Fingerprint | None = None
        # For each version that could not be read: its fingerprint at that time, and when to try again.
        self._unreadable: dict[str, tuple[Fingerprint | None, float]] = {}

    def get_files(self) -> dict[str, bytes]:
        return self._files

    def pull_if_newer(self, version: int, *, wait: float = 0) -> dict[str, Any] | None:
        """Return the newest complete version, or None if that has not changed within `wait` seconds.

        `version` is ignored, because a folder may go back to a lower number.
        """
        deadline = time.monotonic() + wait
        interval = POLL_SECONDS if self._folder.is_local else REMOTE_POLL_SECONDS
        while True:
            try:
                state = self._read_newest()
            except (OSError, ValueError):
                raise
            except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
                raise ConnectionError(f"Cannot read {self._folder.url}: {error}") from error
            if state or time.monotonic() >= deadline or self._closed.wait(interval):
                return state

    def _read_newest(self) -> dict[str, Any] | None:
        for number, step in reversed(self._folder.steps().items()):
            model = f"{step}/{MODEL}"
            fingerprint = self._take_fingerprint(model)
            failed_fingerprint, retry_at = self._unreadable.get(step, (None, 0))
            may_try = fingerprint != failed_fingerprint or time.monotonic() > retry_at
            if fingerprint and fingerprint != self._fingerprint and may_try:
                try:
                    weights = self._read(model, fingerprint)
                except (UserError, SafetensorError, FileNotFoundError) as error:
                    if fingerprint != failed_fingerprint:
                        log.warning("Waiting for %s to be complete. %s", model, error)
                    self._unreadable[step] = fingerprint, time.monotonic() + RETRY_SECONDS
                else:
                    if weights is not None:
                        self._step, self._fingerprint = step, fingerprint
                        return {WEIGHTS_SEQ_NO: number, "weights": weights}
            if step == self._step:  # Do not fall back to an older version, even if this one is being rewritten.
                break
        return None

    def _take_fingerprint(self, model: str) -> Fingerprint | None:
        """Return the fingerprint of a model folder, or None if one of its files is missing."""
        fs = self._folder.fs
        names = self._folder.names_in(model)
        try:
            needed = {CONFIG, SINGLE_FILE}
            if ADAPTER_CONFIG in names and not {SINGLE_FILE, INDEX} & names:
                needed = {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
            elif SINGLE_FILE not in names:
                needed = {CONFIG, INDEX, *json.loads(fs.cat_file(f"{model}/{INDEX}"))["weight_map"].values()}
            if needed <= names:
                return frozenset(
                    (name, f"{model} {fs.ukey(f'{model}/{name}')}") for name in needed | (names & {MARKER})
                )
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, AttributeError):
            pass  # A link to nothing, or an index that is half written.
        return None

    def _read(self, model: str, fingerprint: Fingerprint) -> dict[str, np.ndarray] | None:
        """Read a model folder's weights. Returns None if the folder changed while it was being read."""
        if MARKER not in dict(fingerprint):
            self._closed.wait(UNCHANGED_SECONDS)
            if self._take_fingerprint(model) != fingerprint:
                return None
        with self._local(model, fingerprint) as path:
            config = adapter = None
            others = {}
            if ADAPTER_CONFIG in dict(fingerprint):
                weights, adapter = read_adapter(path)
            else:
                folder = ModelFolder(path, multi_token=None)
                weights = {name: folder.read(name) for name in folder.stored}
                config = folder.config
                others = read_all(untrained.of_folder(folder)) if self._with_untrained else {}
            files = read_companions(path)
            lineage = read_lineage(path)
        if self._take_fingerprint(model) != fingerprint:
            return None
        self.digest = take_snapshot(weights).manifest.digest.hex()
        self.config = config
        self.adapter = adapter
        self.untrained = others
        self.lineage = lineage
        self._files = files
        return weights

    @contextmanager
    def _local(self, model: str, fingerprint: Fingerprint) -> Iterator[Path]:
        """Yield a local path to a model folder. A remote one is downloaded to a temporary folder."""
        if self._folder.is_local:
            yield Path(model)
            return
        with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:
            for name in {*dict(fingerprint), *filter(is_companion, self._folder.names_in(model))}:
                self._folder.fs.get_file(f"{model}/{name}", f"{scratch}/{name}")
            yield Path(scratch)

    def close(self) -> None:
        self._closed.set()
