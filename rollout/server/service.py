"""The rollout service in front of an engine."""

from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING

import grpc

from bridge.errors import UserError
from bridge.network import Services
from bridge.versions import from_wire
from rollout.server.follower import Follower
from rollout.server.gate import Gate, WrongVersion
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceServicer, add_RolloutServiceServicer_to_server

if TYPE_CHECKING:
    from rollout.server.engine import Engine

# After this long a request goes back with the reason, so that the trainer can show it or ask elsewhere.
VERSION_WAIT_SECONDS = 30


class RolloutService(RolloutServiceServicer):
    def __init__(self, engine: "Engine", gate: Gate, follower: Follower | None) -> None:
        self._engine, self._gate, self._follower = engine, gate, follower

    def as_services(self) -> Services:
        return {"rollout.v1.RolloutService": partial(add_RolloutServiceServicer_to_server, self)}

    async def Generate(  # type: ignore[override]
        self, request: wire.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        kind = request.WhichOneof("demand")
        demand = from_wire(getattr(request, kind)) if kind else None
        if demand and demand.number >= 0 and self._follower is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "It is frozen: it was started without --weights.")
        try:
            async with (
                self._gate.request(demand, kind == "exact_version", VERSION_WAIT_SECONDS),
                aclosing(self._engine.generate(list(request.tokens), request.sampling)) as replies,
            ):
                async for reply in replies:
                    # Not `yield`, so that a cancelled call unwinds here and releases the gate at once.
                    await context.write(reply)
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WrongVersion as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{error} {self._problem()}".strip())
        except TimeoutError:
            reason = self._problem() or "It may still be loading, or follow another source."
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"It does not hold the version demanded yet. {reason}")

    async def Score(self, request: wire.ScoreRequest, context: grpc.aio.ServicerContext) -> wire.ScoreResponse:
        try:
            async with self._gate.request(None, True, 0):  # One version scores every token.
                return await self._engine.score(list(request.tokens), request.start)
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    def _problem(self) -> str:
        return self._follower.problem if self._follower else ""
