"""Caches what a service can send: the newest version, one retained older version, and the deltas between recent ones.

A version is retained while a transfer still reads it. Everything is looked up by an entry's digest. A transfer looks up
each chunk as it goes and keeps no reference to a version, so slow clients keep at most one old version in memory,
however many they are.
"""

import math
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bridge.hf.adapter import Adapter
from bridge.transfer import delta
from bridge.transfer.delta import Patch
from bridge.transfer.manifest import Snapshot, take_snapshot, with_entries
from bridge.transfer.patching import Delta, apply_update, encode_delta
from bridge.transfer.pieces import VersionUpdate
from bridge.v1.weights_pb2 import Entry, Manifest
from bridge.versions import NO_VERSION, Version

MAX_DELTAS = 64
MAX_PATCH_SHARE = 0.5  # All the deltas together may take this share of the newest version's size.
STALL_SECONDS = 60.0


class VersionGone(LookupError):
    """The version that a transfer was reading has been dropped from memory."""


class Route(NamedTuple):
    """How a client gets an entry: it starts from the bytes whose digest is `start`, and applies `patches`."""

    start: bytes
    plain_bytes: int  # The size of the starting bytes if they must be sent, or 0 if the client has them.
    patches: list[Patch]

    @property
    def size(self) -> int:
        """The number of bytes to send."""
        return self.plain_bytes + delta.size_of(self.patches)


class Offer(NamedTuple):
    """The newest version that has finished encoding, or failed to."""

    version: Version
    manifest: Manifest | None
    problem: str = ""  # Why there is no manifest.


@dataclass(eq=False)
class Transfer:
    """One pull or fetch in progress."""

    cancel: Callable[[], Any]
    reads_from: bytes = b""  # The content digest of the snapshot that it takes plain bytes from.
    last_progress: float = field(default_factory=time.monotonic)
    wake: threading.Event = field(default_factory=threading.Event)  # Setting it ends a wait in `wait_for_newer`.


class VersionCache:
    """Encodes each new version in a background thread, and finds the bytes that each client needs."""

    def __init__(self) -> None:
        self.remote_entries: Callable[[Version], list[Entry]] | None = None
        """If set, this returns the entries of a version that other hosts hold. They are added to its manifest."""
        self._offer = Offer(NO_VERSION, None)
        self._newest: Snapshot | None = None
        self._retained: Snapshot | None = None
        self._deltas: list[tuple[Delta, int]] = []  # The newest first, each with its size.
        self._transfers: set[Transfer] = set()
        # The long polls, in their order of arrival: those that wait for a version, and those whose version has come.
        self._polling: dict[Transfer, None] = {}
        self._due: dict[Transfer, None] = {}
        self._pending: Version | None = None
        self._watchdog: threading.Thread | None = None
        self._changed = threading.Condition()

    @property
    def problem(self) -> str:
        """Why the newest version cannot be sent, if it cannot."""
        return self._offer.problem

    @property
    def newest_entries(self) -> Sequence[Entry]:
        """The entries in the manifest of the newest encoded version, with those that other hosts hold."""
        manifest = self._offer.manifest
        return manifest.entries if manifest else ()

    def wait(self) -> None:
        """Wait until the last version is encoded. By then the previous one is dropped, unless it is retained."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending is None)

    def add(self, version: Version, weights: Any, config: Mapping[str, Any] | None, adapter: Adapter | None) -> None:
        """Wait until the previous version is encoded, then start hashing and encoding this one in the background."""

        def build() -> tuple[Snapshot, Delta]:
            snapshot = take_snapshot(weights, config, adapter)
            return snapshot, encode_delta(self._newest, snapshot) if self._newest else {}

        self._start(version, build)

    def add_update(
        self,
        version: Version,
        collect: Callable[[], VersionUpdate],
        config: Mapping[str, Any] | None,
        adapter: Adapter | None,
    ) -> None:
        """Like `add`, but `collect` is called in the background and returns the differences from the previous version.

        The newest arrays are patched in place, unless a transfer is reading them.
        """

        def build() -> tuple[Snapshot, Delta]:
            update = collect()
            with self._changed:
                if self._offer.problem:
                    raise ValueError(f"It builds on version {self._offer.version.number}: {self._offer.problem}")
                old = self._newest or take_snapshot({})
                in_place = not self._is_read(self._newest)
                if in_place:
                    self._newest = None
            return apply_update(old, update, in_place, config, adapter)

        self._start(version, build)

    def newest_weights(self) -> dict[str, np.ndarray]:
        """Wait for the last version, and return its arrays. They stay as they are until the next `add_update`."""
        with self._changed:
            self.wait()
            if self._newest is None or self._offer.problem:
                raise ValueError(self._offer.problem or "There is no version yet.")
            return self._newest.weights

    def newest_manifest(self) -> Manifest:
        """Wait for the last version, and return its manifest, which also lists the other hosts' entries."""
        with self._changed:
            self.wait()
            if self._offer.manifest is None:
                raise ValueError(self._offer.problem or "There is no version yet.")
            return self._offer.manifest

    def _start(self, version: Version, build: Callable[[], tuple[Snapshot, Delta]]) -> None:
        with self._changed:
            self.wait()
            self._pending = version
        threading.Thread(target=self._encode, args=(version, build), name="encoder", daemon=True).start()

    def _encode(self, version: Version, build: Callable[[], tuple[Snapshot, Delta]]) -> None:
        try:
            snapshot, new_delta = build()
            manifest = snapshot.manifest
            if self.remote_entries:
                manifest = with_entries(manifest, [*manifest.entries, *self.remote_entries(version)])
        except Exception as error:  # Clients must hear of any failure, or they would wait for ever.
            self._finish(Offer(version, None, str(error) or repr(error)))
            return
        new_size = sum(delta.size_of(patches) for _, patches in new_delta.values())
        deltas = [(new_delta, new_size), *self._deltas][:MAX_DELTAS]
        budget = MAX_PATCH_SHARE * sum(map(len, snapshot.payloads.values()))
        while sum(size for _, size in deltas) > budget:
            deltas.pop()
        with self._changed:
            if not self._is_read(self._retained):
                self._retained = self._newest if self._is_read(self._newest) else None
            self._newest, self._deltas = snapshot, deltas
            self._finish(Offer(version, manifest))

    def _finish(self, offer: Offer) -> None:
        with self._changed:
            self._offer, self._pending = offer, None
            self._changed.notify_all()
            self._due |= self._polling
            self._polling.clear()
            self._wake_next()

    def _wake_next(self) -> None:
        """Wake one long poll, which wakes the next. Hundreds of threads that woke at once would fight over the GIL."""
        if transfer := next(iter(self._due), None):
            del self._due[transfer]
            transfer.wake.set()

    def _snapshots(self) -> list[Snapshot]:
        return [snapshot for snapshot in (self._newest, self._retained) if snapshot]

    def _is_read(self, snapshot: Snapshot | None) -> bool:
        return snapshot is not None and any(t.reads_from == snapshot.manifest.digest for t in self._transfers)

    def wait_for_newer(self, held: Version, seconds: float, transfer: Transfer) -> None:
        """Wait until there may be a version newer than `held`, `seconds` have passed, or `transfer.wake` is set."""
        with self._changed:
            if self._offer.version.is_newer_than(held):
                return
            self._polling[transfer] = None
            transfer.last_progress = math.inf  # Waiting is not stalling.
        transfer.wake.wait(min(seconds, threading.TIMEOUT_MAX))
        with self._changed:
            transfer.wake.clear()
            self._polling.pop(transfer, None)
            self._due.pop(transfer, None)
            self._wake_next()

    def offer(self, held: Version, transfer: Transfer) -> Offer:
        """Return the newest version. If a version is being encoded, this waits for it, however long that takes."""
        with self._changed:
            if pending := self._pending:
                self._changed.wait_for(lambda: self._pending != pending)
            if self._offer.manifest and self._newest and self._offer.version.is_newer_than(held):
                transfer.reads_from = self._newest.manifest.digest
            transfer.last_progress = time.monotonic()
            return self._offer

    def route(self, digest: bytes, held: Container[bytes], use_patches: bool = True) -> Route | None:
        """Return the smallest route to the entry `digest` for a client that has the entries `held`.

        Returns None if the entry's version has been dropped.
        """
        with self._changed:
            deltas = self._deltas if use_patches else []
            snapshots = self._snapshots()
        # Usually the client is one version behind. Patches are at most half their entry's size, so no route is smaller.
        if deltas and digest not in held:
            newest_delta, _ = deltas[0]
            base, patches = newest_delta.get(digest, (None, []))
            if base is not None and base in held:
                return Route(base, 0, patches)
        # The entry's earlier states, newest first, each with the patches that lead from it to `digest`.
        states: list[tuple[bytes, list[Patch]]] = [(digest, [])]
        for each_delta, _ in deltas:
            oldest, later_patches = states[-1]
            if oldest in held:
                break
            if oldest in each_delta:
                base, patches = each_delta[oldest]
                states.append((base, patches + later_patches))
        routes = [Route(start, 0, patches) for start, patches in states if start in held]
        for snapshot in snapshots:
            for start, patches in states:
                if start in snapshot.payloads:
                    routes.append(Route(start, len(snapshot.payloads[start]), patches))
        return min(routes, key=lambda route: route.size, default=None)

    def read(self, digest: bytes, transfer: Transfer) -> np.ndarray:
        """Return an entry's bytes. The caller must not keep them while it waits for a client."""
        with self._changed:
            snapshots = [snapshot for snapshot in self._snapshots() if digest in snapshot.payloads]
            if not snapshots:
                raise VersionGone
            # If both versions have the entry, the transfer stays with the version that it was already reading.
            snapshot = next((s for s in snapshots if s.manifest.digest == transfer.reads_from), snapshots[0])
            transfer.reads_from = snapshot.manifest.digest
            return snapshot.payloads[digest]

    @contextmanager
    def transfer(self, cancel: Callable[[], Any]) -> Iterator[Transfer]:
        """Register a transfer, so that the version it reads can be retained. `cancel` is called if it stalls."""
        transfer = Transfer(cancel)
        with self._changed:
            self._transfers.add(transfer)
            if self._watchdog is None:
                self._watchdog = threading.Thread(target=self._cancel_stalled, name="watchdog", daemon=True)
                self._watchdog.start()
        try:
            yield transfer
        finally:
            self._end(transfer)

    def _end(self, transfer: Transfer) -> None:
        with self._changed:
            self._transfers.discard(transfer)
            if not self._is_read(self._retained):
                self._retained = None

    def _cancel_stalled(self) -> None:
        while True:
            time.sleep(min(1, STALL_SECONDS / 4))
            with self._changed:
                if not self._transfers:
                    self._watchdog = None
                    return
                # A pull that is waiting for a version to be encoded has not stalled.
                limit = time.monotonic() - STALL_SECONDS
                stalled = [
                    t for t in self._transfers if t.last_progress < limit and (t.reads_from or not self._pending)
                ]
            for transfer in stalled:
                transfer.cancel()
                self._end(transfer)
