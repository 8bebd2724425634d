"""Keeps an engine on the newest version that its source has."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import numpy as np

from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.hf.model_folder import FLOAT_DTYPES, ModelFolder
from bridge.hf.tensor_names import is_multi_token
from bridge.hf.tensors import layout_of
from bridge.sync.weight_source import WeightSource
from bridge.transfer.manifest import content_digest
from bridge.versions import Version
from rollout.server.weights.compatibility import check_not_float32, check_version
from rollout.server.weights.gate import Gate
from rollout.server.weights.host_copy import ChangedPositions, HostCopy, WorkerUpdate

if TYPE_CHECKING:  # It imports vLLM.
    from rollout.server.engine import Engine

log = logging.getLogger(__name__)


class Follower:
    """Downloads and checks each version while the engine generates, and pauses the engine only for the swap."""

    def __init__(
        self,
        engine: "Engine",
        gate: Gate,
        model: ModelFolder,
        source: str,
        max_lora_rank: int,
        drafts: bool = False,
        is_fetched: bool = False,
    ) -> None:
        """If the engine `drafts`, its drafter follows the versions that have a multi-token layer.

        A model that `is_fetched` came from `source`, so it has that layer among its trained tensors if the versions do.
        """
        self._engine = engine
        self._gate = gate
        self._model = model
        self._with_drafter = model.with_multi_token() if drafts else None
        if self._with_drafter:  # This reads its headers now, before a temporary copy's weights are deleted.
            self._with_drafter.checked_parameters()
        self._max_lora_rank = max_lora_rank
        self.refusal = ""
        """Why it refused the last version that it pulled. Empty if it loaded that version."""
        self.loads = 0
        """How many times the engine has loaded new weights from the host copy."""
        self._copy: HostCopy | None = None
        # How the host copy differs from what vLLM last loaded from it. None until vLLM has loaded from it.
        self._changes: ChangedPositions | None = None
        if max_lora_rank:
            self._source = WeightSource(source)
            self._base_digest = content_digest(model.shapes, model.read)
        else:
            # The host copy starts with the model's own weights, so version 0 need not be downloaded.
            first = ModelFolder(model.path, multi_token=None) if is_fetched else model
            floats = {name: shape for name, shape in first.shapes.items() if first.stored[name].dtype in FLOAT_DTYPES}
            layout = {name: (first.dtype(name), shape) for name, shape in floats.items()}
            self._copy = HostCopy(layout, first.read, model, drafts)
            self._source = WeightSource(source, self._copy.weights, in_place=True)
            self._base_digest = self._source.client.digest
        # The digest and the adapter of what the engine holds.
        self._loaded: tuple[str, Adapter | None] = (self._base_digest, None)
        # Whether the host copy equals the version being served. Any pull since `_progress` was taken may undo that.
        self._copy_is_served = self._copy is not None and self._copy.weights.keys() >= model.shapes.keys()
        self._progress = self._client_progress()
        self._may_restore = asyncio.Event()

    @property
    def problem(self) -> str:
        """Why the engine is not on the source's newest version, if that is known."""
        return self._source.problem or self.refusal

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The host copy, which a pull may patch at any time. It is empty unless it holds the version being served."""
        return self._copy.weights if self._copy and self._copy_is_served else {}

    @property
    def bytes_received(self) -> int:
        return self._client_progress()[0]

    async def run(self) -> None:
        """Follow the source until cancelled."""
        tasks = [asyncio.create_task(work) for work in (self._follow(), self._restore_after_sleeps())]
        try:
            await asyncio.gather(*tasks)
        finally:
            self._source.close()
            for task in tasks:
                task.cancel()

    async def _follow(self) -> None:
        while True:
            await self._take_next()
            self._progress = self._client_progress()
            self._may_restore.set()

    async def _take_next(self) -> None:
        """Wait for the source's next version, and load it or refuse it."""
        if (pulled := await asyncio.to_thread(self._source.poll)) is None:
            return
        version, weights, changed = pulled
        client = self._source.client
        was_served = self._copy_is_served
        in_place = self._copy is not None and self._copy.holds(weights)
        if in_place and changed is not None:
            self._record_changes(changed)  # Even if the version is refused, it is in the host copy now.
        try:
            model = self._model_for(weights)
            check_version(weights, client.config, client.adapter, model, self._base_digest, self._max_lora_rank)
            if self._engine.rounds_float32 and not client.adapter:
                check_not_float32(weights)
        except UserError as error:
            self._copy_is_served = was_served and (not in_place or client.digest == self._loaded[0])
            self.refusal = f"Version {version.number} is refused. {error}"
            log.warning("%s", self.refusal)
            self._gate.refuse(version)
            return
        self._copy_is_served = False
        if client.adapter:
            await asyncio.to_thread(self._engine.stage_adapter, weights, client.adapter)
        elif not in_place:  # The weights came whole from a folder, or in other dtypes than the host copy has.
            await asyncio.to_thread(self._write_host_copy, weights)
        del pulled, weights, changed  # Free their memory before the swap, which may wait for a long time.
        await self._swap(version, (client.digest, client.adapter))
        self._copy_is_served = self._copy is not None

    def _model_for(self, weights: Mapping[str, np.ndarray]) -> ModelFolder:
        """Return the model that a version must fit. That includes the multi-token layer if the drafter will load it."""
        if self._with_drafter and any(is_multi_token(name, self._model.config) for name in weights):
            return self._with_drafter
        return self._model

    def _record_changes(self, changes: ChangedPositions) -> None:
        """Add to what vLLM has yet to load. A tensor that has changed twice, as after a refusal, is copied whole."""
        if self._changes is not None:
            self._changes |= {name: None if name in self._changes else each for name, each in changes.items()}

    def _write_host_copy(self, weights: Mapping[str, np.ndarray]) -> None:
        if self._copy and layout_of(weights) == layout_of(self._copy.weights):
            self._record_changes(self._copy.overwrite(weights))
        else:
            self._copy = HostCopy(layout_of(weights), weights.__getitem__, self._model, bool(self._with_drafter))
            self._changes = None
        self._source.replace_held(self._copy.weights)

    async def _swap(self, version: Version, content: tuple[str, Adapter | None]) -> None:
        """Load `version` into the engine. `content` is its digest and its adapter."""
        # Running requests may keep a KV cache from an earlier version of the same run, but not from an abandoned one.
        current = self._gate.version
        is_successor = version.lineage == current.lineage and version.number > current.number
        update = None
        if self._copy and content != self._loaded:
            update = await asyncio.to_thread(WorkerUpdate, self._copy, self._changes)
        async with self._gate.swap(version):
            began = time.monotonic()
            if content == self._loaded:
                await self._engine.set_version(version)
                how = "Its weights were loaded already."
            elif update:
                await self._engine.load(update.message, version, keep_cache=is_successor)
                self._allow_locking_if_awake()
                how = "The weights were reloaded." if update.reloaded else "The weights were patched."
                self._changes = {}
                self.loads += 1
            else:
                await self._engine.load_adapter(version, keep_cache=is_successor)
                how = "The adapter was replaced."
            self._loaded = content
            self.refusal = ""
        log.info("Serving version %d after a pause of %.3f s. %s", version.number, time.monotonic() - began, how)

    @asynccontextmanager
    async def sleeping(self) -> AsyncIterator[None]:
        """Put the engine to sleep. It discards its weights if the host copy can bring them back."""
        # Keep the weights if a request must finish on this version, since the next one overwrites the host copy.
        async with self._engine.sleeping(lambda: self.is_copy_intact() and self._gate.block_locking()):
            yield
        self._may_restore.set()

    async def _restore_after_sleeps(self) -> None:
        """Wake an engine that discarded its weights, unless a new version is arriving, whose swap will wake it."""
        while True:
            await self._may_restore.wait()
            self._may_restore.clear()
            if self._copy and self._engine.needs_weights:
                await self._engine.restore(WorkerUpdate(self._copy, None).message, self.is_copy_intact)
                self._allow_locking_if_awake()

    def _allow_locking_if_awake(self) -> None:
        if not self._engine.needs_weights:
            self._gate.allow_locking()

    def is_copy_intact(self) -> bool:
        """Return whether the host copy holds the version being served. A pull may write to it once any bytes arrive."""
        return self._copy_is_served and self._client_progress() == self._progress

    def _client_progress(self) -> tuple[int, int]:
        """Return counters that change as soon as a pull has received or written anything."""
        client = self._source.client
        return client.bytes_received, client.commits
