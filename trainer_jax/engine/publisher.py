"""Hands each version to the weight service, and to the sync folder if there is one."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bridge import WeightStore
from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.hf.tensors import NO_TENSORS, LazyTensors, as_lazy, read_all
from bridge.net.rpc import Services
from bridge.settings import WeightSettings
from bridge.sync.publisher import FolderPublisher
from bridge.transfer.piece_exchange import PieceExchange
from bridge.transfer.pieces import Piece, VersionUpdate
from bridge.transfer.service import UntrainedService, WeightService
from bridge.transfer.shards import Shards
from bridge.versions import Version

# Python may abort if it exits while a thread is copying from a device, so closing waits this long for the copy.
CLOSING_SECONDS = 5


class Publisher:
    """Serves one host's share of each version's tensors.

    The publisher of process 0 also lists all hosts' shares, and forwards them to clients that cannot reach the others.
    The model's `untrained` tensors are in no version. They go only to the sync folder and to clients that ask for them.
    """

    def __init__(
        self,
        settings: WeightSettings,
        config: Mapping[str, Any],
        files: Mapping[str, bytes],
        adapter: Adapter | None,
        untrained: LazyTensors = NO_TENSORS,
    ) -> None:
        self._store = WeightStore()
        self._config = config
        self._files = files
        self._adapter = adapter
        self.service = WeightService(self._store)
        self.lineage = self._store.lineage
        held = read_all(untrained)
        self._untrained = UntrainedService()
        self._untrained.offer(held)
        self._folder: FolderPublisher | None = None
        if settings.folder:
            self._folder = FolderPublisher(
                settings.folder, settings.keep, config, files, adapter, as_lazy(held), settings.whole_every
            )
        self._shards: Shards | None = None
        self._exchange = PieceExchange()
        self._devices_free = threading.Event()
        self._devices_free.set()

    def as_services(self, several_hosts: bool) -> Services:
        exchange = self._exchange.as_services() if several_hosts else {}
        return {**self.service.as_services(), **self._untrained.as_services(), **exchange}

    def connect(self, addresses: Sequence[str], host: int, lineage: str, secret: str) -> None:
        """Connect to the other hosts' publishers, as number `host` of `addresses`. All give the same other values."""
        self.lineage = lineage
        self._exchange.connect(addresses, host, secret)
        if host == 0:
            self._shards = Shards(addresses[1:])
            self.service.cache.remote_entries = self._shards.entries
            self.service.fetch_from_host = self._shards.start_fetch

    def publish(self, pieces: Iterable[tuple[int, str, Piece]], step: int) -> Version:
        """Publish what changed since the last version. Reading `pieces` and all the rest goes on in the background."""

        def copy_from_devices() -> Iterator[tuple[int, str, Piece]]:
            yield from pieces
            self._devices_free.set()

        def collect() -> VersionUpdate:
            try:
                return self._exchange.exchange(step, copy_from_devices())
            finally:
                self._devices_free.set()

        self.wait()  # The last version is patched in place, so the sync folder must have finished reading it.
        self._devices_free.clear()
        version = Version(self.lineage, step)
        self._store.push_update(version, collect, self._config, self._files, self._adapter)
        if self._folder:
            self._folder.publish_from(version, self.service.cache, self._shards)
        return version

    def wait_for_devices(self) -> None:
        """Wait until the last version takes no more device memory. Only a version that is copied whole takes long."""
        self._devices_free.wait()

    def wait(self) -> None:
        """Wait until the last version can be pulled, and is in the sync folder."""
        self.service.cache.wait()
        if self._folder:
            self._folder.wait()

    def problem(self) -> str:
        """Return the message of what has failed in the background, or an empty string."""
        if problem := self.service.cache.problem:  # No server would ever get this version.
            return f"Cannot offer the weights. Check weights.listen and trainer.hosts.advertise. {problem}"
        try:
            if self._folder:
                self._folder.check()
        except UserError as error:
            return str(error)
        return ""

    def close(self) -> None:
        self._exchange.close()
        self._devices_free.wait(CLOSING_SECONDS)
        if self._shards:
            self._shards.close()
        if self._folder:
            self._folder.close()
