"""Hands each version to the weight service, and to the sync folder if there is one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.adapter import Adapter
from bridge.errors import UserError
from bridge.service import WeightService
from bridge.settings import WeightSettings
from bridge.shards import Shards
from bridge.sync.publisher import FolderPublisher
from bridge.versions import Version


class Publisher:
    """Each process of a trainer has one, for its share of the tensors. That of process 0 offers the whole."""

    def __init__(
        self, settings: WeightSettings, config: Mapping[str, Any], files: Mapping[str, bytes], adapter: Adapter | None
    ) -> None:
        self._store, self._config, self._files, self._adapter = WeightStore(), config, files, adapter
        self.service, self.lineage = WeightService(self._store), self._store.lineage
        self._folder = (
            FolderPublisher(settings.folder, settings.keep, config, files, adapter) if settings.folder else None
        )
        self._shards: Shards | None = None

    def include(self, addresses: Sequence[str]) -> None:
        """Those of the other processes."""
        self._shards = Shards(addresses)
        self.service.history.elsewhere = self._shards.entries

    def publish(self, weights: Mapping[str, np.ndarray], step: int) -> Version:
        """Hashing, encoding and writing go on in the background."""
        state, version = {WEIGHTS_SEQ_NO: step, "weights": weights}, Version(self.lineage, step)
        self._store.push(state, lineage=self.lineage, config=self._config, files=self._files, adapter=self._adapter)
        if self._folder:
            self._folder.publish(version, weights, self._shards)
        return version

    def settle(self) -> None:
        self.service.history.settle()
        if self._folder:
            self._folder.settle()

    def check(self) -> None:
        if problem := self.service.history.problem:  # No server would ever get it.
            raise UserError(f"Cannot offer the weights. Check weights.listen and trainer.hosts.advertise. {problem}")
        if self._folder:
            self._folder.check()

    def close(self) -> None:
        if self._shards:
            self._shards.close()
        if self._folder:
            self._folder.close()
