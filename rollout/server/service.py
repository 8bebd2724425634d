"""The rollout service in front of an engine."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING

import grpc

from bridge.errors import UserError
from bridge.network import Services
from bridge.service import from_wire
from bridge.store import Version
from rollout.server.follower import Follower
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceServicer, add_RolloutServiceServicer_to_server

if TYPE_CHECKING:
    from rollout.server.engine import Engine

# After this long a request goes back with the reason, so that the trainer can show it or ask elsewhere.
VERSION_WAIT_SECONDS = 30


class RolloutService(RolloutServiceServicer):
    def __init__(self, engine: "Engine", follower: Follower | None) -> None:
        self._engine, self._follower = engine, follower

    def as_services(self) -> Services:
        return {"rollout.v1.RolloutService": partial(add_RolloutServiceServicer_to_server, self)}

    async def Generate(
        self, request: wire.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[wire.GenerateResponse]:
        if request.HasField("min_version") and request.min_version.number >= 0:
            await self._require(from_wire(request.min_version), context)
        try:
            reply = await self._engine.generate(list(request.tokens), request.sampling)
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        yield reply

    async def _require(self, minimum: Version, context: grpc.aio.ServicerContext) -> None:
        if self._follower is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "It is frozen: it was started without --weights.")
        try:
            reached = await asyncio.wait_for(self._follower.reach(minimum), VERSION_WAIT_SECONDS)
        except TimeoutError:
            reason = self._follower.problem or "It may still be loading, or follow another source."
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"It does not hold version {minimum.number} yet. {reason}")
        if not reached:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._follower.problem)
