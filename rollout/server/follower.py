"""Keeps an engine on the newest version that its source has."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.architecture import FAMILIES, read_architecture
from bridge.errors import UserError
from bridge.huggingface import FLOAT_DTYPES, ModelFolder
from bridge.manifest import layout_of
from bridge.names import check_tensors, is_derived
from bridge.sync.source import Source
from bridge.versions import Version
from rollout.server.gate import Gate
from rollout.server.host_copy import HostCopy

if TYPE_CHECKING:
    from rollout.server.engine import Engine

log = logging.getLogger(__name__)


def check_version(weights: Mapping[str, np.ndarray], config: Any, model: ModelFolder) -> None:
    """Make sure that these make the very model that is being served.

    vLLM cannot be left to judge: it misses an absent part of a fused tensor, and has no way back from a failure.
    """
    shapes = {name: array.shape for name, array in weights.items() if not is_derived(name, model.tied)}
    check_tensors("It", shapes, model.shapes)
    for name, array in weights.items():
        if array.dtype not in FLOAT_DTYPES.values():
            raise UserError(f"{name} has the unsupported dtype {array.dtype}.")
    if config and config.get("model_type") in FAMILIES:
        theirs, ours = (_computation(each) for each in (config, model.config))
        for field in (field for field in theirs if theirs[field] != ours[field]):
            raise UserError(f"Its config has {field} = {theirs[field]}, and this server's model has {ours[field]}.")


def _computation(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = read_architecture(config).model_dump(exclude={"max_position_embeddings"})
    rope = fields.pop("rope")
    if rope["rope_type"] == "default":
        rope["original_max_position_embeddings"] = None  # It changes nothing.
    return fields | rope


class Follower:
    """Downloads and verifies while the engine generates, and pauses it only for the swap."""

    def __init__(self, engine: "Engine", gate: Gate, model: ModelFolder, source: str) -> None:
        self._engine, self._gate, self._model = engine, gate, model
        self._refusal = ""
        # Knowing the bits it started with, the server need not download them as version 0.
        floats = {
            n: (model.dtype(n), shape) for n, shape in model.shapes.items() if model.stored[n].dtype in FLOAT_DTYPES
        }
        self._copy = HostCopy(floats, model.read)
        self._source = Source(source, self._copy.weights, in_place=True)
        self._loaded_digest = self._source.client.digest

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
        digest = self._source.client.digest
        try:
            check_version(weights, self._source.client.config, self._model)
        except UserError as error:
            self._refusal = f"Version {version.number} is refused. {error}"
            log.warning("%s", self._refusal)
            self._gate.refuse(version)
            return
        if not self._copy.holds(weights):  # They came from a folder, or in other dtypes.
            await asyncio.to_thread(self._keep, weights)
        del pulled, weights
        await self._swap(version, digest)

    def _keep(self, weights: Mapping[str, np.ndarray]) -> None:
        if layout_of(weights) == layout_of(self._copy.weights):
            for name, array in self._copy.weights.items():
                array[...] = weights[name]
        else:
            self._copy = HostCopy(layout_of(weights), weights.__getitem__)
        self._source.rebase(self._copy.weights)

    async def _swap(self, version: Version, digest: str) -> None:
        # The cache of an abandoned version must not reach the replies of a new one, as a predecessor's may.
        succeeds = version.lineage == self._gate.version.lineage and version.number > self._gate.version.number
        async with self._gate.swap(version):
            began = time.monotonic()
            if digest == self._loaded_digest:
                await self._engine.rename(version)
            else:
                await self._engine.load(self._copy.path, list(self._model.shapes), version, keep_cache=succeeds)
            self._loaded_digest, self._refusal = digest, ""
        log.info("Serving version %d after a pause of %.3f s.", version.number, time.monotonic() - began)
