"""Saves a running server's weights now and then, so that its source still has the deltas that a restart needs."""

import logging
import math
import threading
import time
from contextlib import suppress

from bridge.errors import UserError
from bridge.offer.cache import Cache
from bridge.transfer.version_cache import MAX_DELTAS, MAX_PATCH_SHARE
from rollout.server.fetching.saved_weights import SavedWeights
from rollout.server.weights.follower import Follower

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
# A save is due once the source has used up half of what it keeps of deltas, by their number or by their size.
DUE_VERSIONS = MAX_DELTAS // 2
DUE_SHARE = MAX_PATCH_SHARE / 2
# After a save, the next waits this many times as long as it took.
PAUSE_FACTOR = 20
# How long a server that stops goes on saving.
CLOSING_SECONDS = 10


class Refresher:
    """Writes the follower's weights to the cache's entry `name` in a background thread, and once more at `close`.

    A save is slow, so a pull or the deadline may come in the middle of it. `may_mix` says whether the source can
    use the resulting mixture of versions. If it cannot, such a save is given up, and the earlier one stays.
    """

    def __init__(self, cache: Cache, name: str, follower: Follower, may_mix: bool) -> None:
        self._may_mix = may_mix
        self._cache = cache
        self._name = name
        self._follower = follower
        self._has_warned = False
        self._saved_loads = self._saved_bytes = self._saved_at = 0
        self._mark_saved()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="cache", daemon=True)
        self._thread.start()

    def close(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        self._closed.set()
        self._thread.join(CLOSING_SECONDS)
        if self._follower.loads > self._saved_loads:
            self._save(deadline)

    def _run(self) -> None:
        pause = POLL_SECONDS
        while not self._closed.wait(pause):
            began = time.monotonic()
            if self._written_at() != self._saved_at:  # Another server of this machine has done it.
                self._mark_saved()
            elif self._is_due():
                self._save()
            pause = max(POLL_SECONDS, PAUSE_FACTOR * (time.monotonic() - began))

    def _is_due(self) -> bool:
        versions = self._follower.loads - self._saved_loads
        received = self._follower.bytes_received - self._saved_bytes
        return versions >= DUE_VERSIONS or (versions > 0 and received > DUE_SHARE * self._size())

    def _save(self, deadline: float = math.inf) -> None:
        follower = self._follower
        loads = follower.loads
        weights = follower.weights
        if not weights or self._size() > self._cache.max_bytes:
            return

        def may_go_on() -> bool:
            return follower.is_copy_intact() and follower.loads == loads and time.monotonic() <= deadline

        before = self._saved_loads, self._saved_bytes
        self._mark_saved()
        try:
            with suppress(TimeoutError), self._cache.entry(self._name, gives_up=lambda: True) as folder:
                saved = SavedWeights(self._cache, folder)
                if self._may_mix:
                    saved.replace(weights, deadline)
                elif not saved.replace_at_once(weights, may_go_on):
                    self._saved_loads, self._saved_bytes = before
        except UserError as error:
            if not self._has_warned:
                log.warning("The weights cannot be saved, so the next start will download more. %s", error)
            self._has_warned = True
        self._saved_at = self._written_at()

    def _size(self) -> int:
        return sum(array.nbytes for array in self._follower.weights.values())

    def _mark_saved(self) -> None:
        self._saved_loads = self._follower.loads
        self._saved_bytes = self._follower.bytes_received
        self._saved_at = self._written_at()

    def _written_at(self) -> int:
        with suppress(OSError):
            return (self._cache.folder / self._name / "0.safetensors").stat().st_mtime_ns
        return 0
