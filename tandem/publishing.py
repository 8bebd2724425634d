"""Hands each version to the weight service, and to the sync folder if there is one."""

from collections.abc import Mapping
from typing import Any

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.service import WeightService
from bridge.settings import WeightSettings
from bridge.sync.publisher import FolderPublisher
from bridge.versions import Version
from trainer_jax.trainer import Trainer


class Publisher:
    def __init__(self, settings: WeightSettings, config: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self._store, self._config, self._files = WeightStore(), config, files
        self.service = WeightService(self._store)
        self._folder = FolderPublisher(settings.folder, settings.keep, config, files) if settings.folder else None

    def publish(self, trainer: Trainer, step: int) -> Version:
        """The trainer casts and copies its weights. Hashing, encoding and writing go on in the background."""
        self.settle()  # Until then, the version before the last is in memory too.
        version, weights = Version(self._store.lineage, step), trainer.published_weights()
        self._store.push({WEIGHTS_SEQ_NO: step, "weights": weights}, config=self._config, files=self._files)
        if self._folder:
            self._folder.publish(version, weights)
        return version

    def settle(self) -> None:
        self.service.history.settle()
        if self._folder:
            self._folder.settle()

    def check(self) -> None:
        if self._folder:
            self._folder.check()

    def close(self) -> None:
        if self._folder:
            self._folder.close()
