"""Reads new versions from a sync folder, whether Tandem or another program writes it."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.sync.chains import UNREADABLE, Chains, digest_of, size_of_deltas
from bridge.sync.delta_file import apply_deltas, size_of
from bridge.sync.folder import DELTA, DELTA_FORMAT, MARKER, MODEL, Marker, SyncFolder
from bridge.sync.whole_model import Fingerprint, WholeModel, fingerprint_of, read_whole, whole_fingerprint
from bridge.transfer.manifest import Snapshot, take_snapshot
from bridge.versions import WEIGHTS_SEQ_NO

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
REMOTE_POLL_SECONDS = 2.0
# Another program may create a file at full size and fill it later, so its folder must stay unchanged for this long.
UNCHANGED_SECONDS = 1.0
# A folder that could not be read is tried again even if it has not changed: the fault may have been the filesystem's.
RETRY_SECONDS = 10.0

Weights = dict[str, np.ndarray]


class FolderClient:
    """Pulls versions from the sync folder at `url`, with the same methods as `WeightClient`.

    Deltas apply to the weights last returned, or to `held` before the first pull. With `in_place`, they are written
    into those arrays once they are verified. A version that is read whole always comes in new arrays.

    Tensors that Tandem does not train are no part of a version. If `untrained` is given, they are read into the
    attribute of that name, unless they are the given ones.
    """

    def __init__(
        self,
        url: str,
        held: Mapping[str, np.ndarray] | None = None,
        in_place: bool = False,
        untrained: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.untrained = dict(untrained or {})
        self.bytes_received = 0
        """How many bytes of deltas have been read."""
        self.commits = 0
        """How many versions have been made of deltas. It increases just before any write to the held arrays."""
        self.changed: dict[str, np.ndarray | None] | None = None
        """See `WeightClient.changed`. It is None after a version was read whole."""
        self.lineage = ""
        self.config: dict[str, Any] | None = None
        self.adapter: Adapter | None = None
        self._held: Snapshot | None = take_snapshot(held or {})  # None while the folder is in format 1.
        self.digest = self._held.manifest.digest.hex()
        self._in_place = in_place
        self._with_untrained = untrained is not None
        self._folder = SyncFolder(url)
        self._closed = threading.Event()
        self._files: dict[str, bytes] = {}
        self._step = ""  # The path of the version last returned.
        self._fingerprint: Fingerprint | None = None
        # For each version that could not be read: its fingerprint at that time, and when to try again.
        self._unreadable: dict[str, tuple[Fingerprint | None, float]] = {}

    def get_files(self) -> dict[str, bytes]:
        return self._files

    def hold(self, weights: Mapping[str, np.ndarray]) -> None:
        """Make `weights`, which are a copy of the arrays last returned, those that the next delta applies to."""
        if self._held:
            self._held = take_snapshot(weights)

    def pull_if_newer(self, version: int, *, wait: float = 0) -> dict[str, Any] | None:
        """Return the newest complete version, or None if that has not changed within `wait` seconds.

        `version` is ignored, because a folder may go back to a lower number.
        """
        deadline = time.monotonic() + wait
        interval = POLL_SECONDS if self._folder.is_local else REMOTE_POLL_SECONDS
        while True:
            try:
                state = self._look()
            except (OSError, ValueError):
                raise
            except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
                raise ConnectionError(f"Cannot read {self._folder.url}: {error}") from error
            if state or time.monotonic() >= deadline or self._closed.wait(interval):
                return state

    def _look(self) -> dict[str, Any] | None:
        """Read the newest version. If what it needed was pruned meanwhile, read the one that has replaced it."""
        while True:
            chains = Chains(self._folder, self._with_untrained)
            present = set(chains.steps.values())
            self._unreadable = {step: failure for step, failure in self._unreadable.items() if step in present}
            state = self._read_newest(chains)
            if state or not self._unreadable or self._closed.is_set() or self._folder.steps() == chains.steps:
                return state

    def _read_newest(self, chains: Chains) -> dict[str, Any] | None:
        for number, step in reversed(chains.steps.items()):
            model = f"{step}/{MODEL}"
            fingerprint = self._take_fingerprint(model)
            failed_fingerprint, retry_at = self._unreadable.get(step, (None, 0))
            may_try = fingerprint != failed_fingerprint or time.monotonic() > retry_at
            if fingerprint and fingerprint != self._fingerprint and may_try:
                try:
                    weights = self._read(chains, number, fingerprint)
                except UNREADABLE as error:
                    if fingerprint != failed_fingerprint:
                        log.warning("Waiting for %s to be complete. %s", model, error)
                    self._unreadable[step] = fingerprint, time.monotonic() + RETRY_SECONDS
                else:
                    if weights is not None:
                        self._step, self._fingerprint = step, fingerprint
                        return {WEIGHTS_SEQ_NO: number, "weights": weights}
            # Do not fall back to an older version while this one is being rewritten, unless the trainer rolled back.
            if step == self._step and (fingerprint == self._fingerprint or not self._is_abandoned(chains, number)):
                break
        return None

    def _is_abandoned(self, chains: Chains, number: int) -> bool:
        """Whether another lineage has taken over the number of the version last returned."""
        with suppress(*UNREADABLE, NotADirectoryError):
            return chains.marker(number).lineage != self.lineage
        return False

    def _take_fingerprint(self, model: str) -> Fingerprint | None:
        """Return the fingerprint of a version, or None if one of its files is missing."""
        if DELTA in self._folder.names_in(model):  # A whole model may follow, but the version is the same.
            return fingerprint_of(self._folder, model, (MARKER, DELTA))
        return whole_fingerprint(self._folder, model)

    def _read(self, chains: Chains, number: int, fingerprint: Fingerprint) -> Weights | None:
        """Read a version's weights. Returns None if its folder changed while it was being read."""
        model = f"{chains.steps[number]}/{MODEL}"
        if MARKER in dict(fingerprint):
            marker = chains.marker(number)
        else:
            marker = Marker()
            self._closed.wait(UNCHANGED_SECONDS)
            if self._take_fingerprint(model) != fingerprint:
                return None
        if marker.format_version == DELTA_FORMAT:
            return self._read_verified(chains, marker)
        if DELTA in dict(fingerprint):
            raise UserError(f"Its {MARKER} does not describe its {DELTA}.")
        with_untrained = self._with_untrained and self._starts_lineage(marker)
        if (whole := read_whole(self._folder, model, fingerprint, with_untrained=with_untrained)) is None:
            return None
        self._held = self.changed = None
        self.digest = take_snapshot(whole.weights).manifest.digest.hex()
        self._describe(whole, marker)
        return whole.weights

    def _read_verified(self, chains: Chains, marker: Marker) -> Weights:
        """Read a version in format 2: from the held weights if its deltas allow that, and else from a whole version."""
        problem = ""
        try:
            snapshot = self._patch_held(chains, marker)
        except UNREADABLE as error:
            snapshot, problem = None, str(error)
        if snapshot is None:
            snapshot = self._patch_whole(chains, marker)
        if problem:
            log.warning("Version %d was read from a whole version instead of its deltas. %s", marker.version, problem)
        self._held = snapshot
        self.digest = marker.digest
        return dict(snapshot.weights)

    def _patch_held(self, chains: Chains, marker: Marker) -> Snapshot | None:
        """Bring the held weights to the version of `marker`. Returns None if a whole version must be read for that."""
        if not (self._held and self._held.weights):
            return None
        is_first = self._starts_lineage(marker)
        if is_first and self._with_untrained and digest_of(self.untrained) != marker.untrained_digest:
            return None
        size = size_of(self._held.weights)
        chain = chains.chain_from(self.digest, marker.version)
        if chain is None or size_of_deltas(chain) > size:
            return None
        described = chains.small_files(chains.whole_before(marker.version)[0]) if is_first else None
        self.bytes_received += size_of_deltas(chain)
        download = apply_deltas(self._held, chains.deltas(chain, size), marker.digest, self._in_place)
        self.commits += 1
        snapshot, self.changed = download.commit()
        if described:
            self._describe(described._replace(untrained=self.untrained), marker)
        return snapshot

    def _patch_whole(self, chains: Chains, marker: Marker) -> Snapshot:
        """Read the newest whole version that leads to the version of `marker`, and apply the deltas in between."""
        start, chain = chains.whole_before(marker.version)
        # The deltas come first. Then a damaged one wastes no download, and pruning cannot take them during it.
        deltas = chains.deltas(chain, chains.stored_bytes(start))
        whole, snapshot = chains.whole(start)
        if deltas:
            self.bytes_received += size_of_deltas(chain)
            snapshot, _ = apply_deltas(snapshot, deltas, marker.digest, in_place=True).commit()
        self.changed = None
        self._describe(whole, marker)
        return snapshot

    def _starts_lineage(self, marker: Marker) -> bool:
        """Whether this client has read nothing yet of the marker's lineage. Another program's versions have none."""
        return not marker.lineage or marker.lineage != self.lineage

    def _describe(self, whole: WholeModel, marker: Marker) -> None:
        """Keep what stays the same for all the versions of a lineage."""
        self.config = whole.config
        self.adapter = whole.adapter
        if self._starts_lineage(marker):
            self.untrained = whole.untrained
        self.lineage = marker.lineage
        self._files = whole.files

    def close(self) -> None:
        self._closed.set()
