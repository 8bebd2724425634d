"""Keeps an engine on the newest version that a weight service has."""

import asyncio
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge import WEIGHTS_SEQ_NO, WeightClient
from bridge.architecture import FAMILIES, read_architecture
from bridge.errors import UserError
from bridge.huggingface import FLOAT_DTYPES, ModelFolder
from bridge.names import check_tensors, is_derived
from bridge.store import NO_VERSION, Version

if TYPE_CHECKING:
    from rollout.server.engine import Engine

log = logging.getLogger(__name__)

LONG_POLL_SECONDS = 30
RETRY_SECONDS = 0.5


def loadable(weights: Mapping[str, np.ndarray], config: Any, model: ModelFolder) -> dict[str, np.ndarray]:
    """The tensors to load, if they make the very model that is being served.

    vLLM cannot be left to judge: it misses an absent part of a fused tensor, and has no way back from a failure.
    """
    weights = {name: array for name, array in weights.items() if not is_derived(name, model.tied)}
    check_tensors("It", {name: array.shape for name, array in weights.items()}, model.shapes)
    for name, array in weights.items():
        if array.dtype not in FLOAT_DTYPES.values():
            raise UserError(f"{name} has the unsupported dtype {array.dtype}.")
    if config and config.get("model_type") in FAMILIES:
        theirs, ours = (_computation(each) for each in (config, model.config))
        for field in (field for field in theirs if theirs[field] != ours[field]):
            raise UserError(f"Its config has {field} = {theirs[field]}, and this server's model has {ours[field]}.")
    return weights


def _computation(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = read_architecture(config).model_dump(exclude={"max_position_embeddings"})
    rope = fields.pop("rope")
    if rope["rope_type"] == "default":
        rope["original_max_position_embeddings"] = None  # It changes nothing.
    return fields | rope


class Follower:
    def __init__(self, engine: "Engine", model: ModelFolder, source: str) -> None:
        self.version = NO_VERSION
        """What the engine holds."""
        self.problem = ""
        """Why it is not the source's newest, if that is known."""
        self._engine, self._model = engine, model
        self._seen = NO_VERSION  # Ahead of `version` after a refusal, so that the same one is not pulled again.
        self._changed = asyncio.Condition()
        # Knowing the bits it started with, the server need not download them as version 0.
        floats = (name for name in model.shapes if model.stored[name].dtype in FLOAT_DTYPES)
        self._client = WeightClient(source, held={name: model.read(name) for name in floats})
        self._loaded_digest = self._client.digest

    async def run(self) -> None:
        with self._client:
            while True:
                try:
                    state = await asyncio.to_thread(
                        self._client.pull_if_newer, self._seen.number, wait=LONG_POLL_SECONDS
                    )
                except (OSError, ValueError) as error:
                    self._report(str(error))
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                if state is not None:
                    await self._adopt(Version(self._client.lineage, state[WEIGHTS_SEQ_NO]), state["weights"])

    async def _adopt(self, version: Version, weights: Mapping[str, np.ndarray]) -> None:
        try:
            weights = loadable(weights, self._client.config, self._model)
        except UserError as error:
            self._report(f"Version {version.number} is refused. {error}")
        else:
            if self._client.digest == self._loaded_digest:
                await self._engine.rename(version)
            else:
                await self._engine.load(weights, version)
            self.version, self._loaded_digest, self.problem = version, self._client.digest, ""
            log.info("Serving version %d.", version.number)
        async with self._changed:
            self._seen = version
            self._changed.notify_all()

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    async def reach(self, minimum: Version) -> bool:
        """Wait until the source has offered `minimum` or later, and say whether the engine took it."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._seen.satisfies(minimum))
        return self.version.satisfies(minimum)
