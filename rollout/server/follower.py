"""Keeps an engine on the newest version that its source has."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from bridge.adapter import Adapter
from bridge.errors import UserError
from bridge.huggingface import FLOAT_DTYPES, ModelFolder
from bridge.layouts import parts_of
from bridge.manifest import content_digest, layout_of
from bridge.names import is_derived
from bridge.sync.source import Source
from bridge.versions import Version
from rollout.server.fitting import check_version
from rollout.server.gate import Gate
from rollout.server.host_copy import HostCopy

if TYPE_CHECKING:
    from rollout.server.engine import Engine

log = logging.getLogger(__name__)


class Follower:
    """Downloads and verifies while the engine generates, and pauses it only for the swap."""

    def __init__(self, engine: "Engine", gate: Gate, model: ModelFolder, source: str, max_lora_rank: int) -> None:
        self._engine, self._gate, self._model, self._max_lora_rank = engine, gate, model, max_lora_rank
        self._refusal = ""
        self._copy: HostCopy | None = None
        if max_lora_rank:
            self._source = Source(source)
            self._base_digest = content_digest(model.shapes, model.read)
        else:
            # Knowing the bits it started with, the server need not download them as version 0.
            floats = (name for name in model.shapes if model.stored[name].dtype in FLOAT_DTYPES)
            self._copy = HostCopy({name: (model.dtype(name), model.shapes[name]) for name in floats}, model.read)
            self._source = Source(source, self._copy.weights, in_place=True)
            self._base_digest = self._source.client.digest
        self._loaded: tuple[str, Adapter | None] = self._base_digest, None

    @property
    def problem(self) -> str:
        """Why the engine is not on the source's newest version, if that is known."""
        return self._source.problem or self._refusal

    async def run(self) -> None:
        with closing(self._source):
            while True:
                await self._take_next()

    async def _take_next(self) -> None:
        if (pulled := await asyncio.to_thread(self._source.poll)) is None:
            return
        version, weights = pulled
        client = self._source.client
        try:
            check_version(weights, client.config, client.adapter, self._model, self._base_digest, self._max_lora_rank)
        except UserError as error:
            self._refusal = f"Version {version.number} is refused. {error}"
            log.warning("%s", self._refusal)
            self._gate.refuse(version)
            return
        if client.adapter:
            await asyncio.to_thread(self._engine.stage_adapter, weights, client.adapter)
        elif not (self._copy and self._copy.holds(weights)):  # They came from a folder, or in other dtypes.
            await asyncio.to_thread(self._keep, weights)
        del pulled, weights
        await self._swap(version, (client.digest, client.adapter))

    def _keep(self, weights: Mapping[str, np.ndarray]) -> None:
        if self._copy and layout_of(weights) == layout_of(self._copy.weights):
            for name, array in self._copy.weights.items():
                array[...] = weights[name]
        else:
            self._copy = HostCopy(layout_of(weights), weights.__getitem__)
        self._source.rebase(self._copy.weights)

    async def _swap(self, version: Version, content: tuple[str, Adapter | None]) -> None:
        # The cache of an abandoned version must not reach the replies of a new one, as a predecessor's may.
        succeeds = version.lineage == self._gate.version.lineage and version.number > self._gate.version.number
        async with self._gate.swap(version):
            began = time.monotonic()
            if content == self._loaded:
                await self._engine.rename(version)
            elif self._copy:
                shapes = {n: a.shape for n, a in self._copy.weights.items() if not is_derived(n, self._model.tied)}
                await self._engine.load(self._copy.path, parts_of(shapes, self._model.config), version, succeeds)
            else:
                await self._engine.load_adapter(version, keep_cache=succeeds)
            self._loaded, self._refusal = content, ""
        log.info("Serving version %d after a pause of %.3f s.", version.number, time.monotonic() - began)
