"""Implements the gRPC service `RolloutService` of rollout.proto on top of an engine."""

import asyncio
import math
import time
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import grpc

from bridge.errors import UserError
from bridge.net.rpc import Services
from bridge.redaction import redact_text
from bridge.versions import from_wire, to_wire
from rollout.server.errors import LEAVING, PROMPT_TOO_LONG, ContextExceeded, Unsupported
from rollout.server.leaving import Departure, Leaving
from rollout.server.phases.link import PHASES, link_of
from rollout.server.settings import ServeSettings
from rollout.server.weights.follower import Follower
from rollout.server.weights.gate import Gate, WrongVersion
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceServicer, add_RolloutServiceServicer_to_server

if TYPE_CHECKING:  # It imports vLLM.
    from rollout.server.engine import Engine

SERVICE = "rollout.v1.RolloutService"
# A request that waits this long for its version fails with the reason, which the trainer can show before it retries.
VERSION_WAIT_SECONDS = 30
# How often Watch repeats an unchanged state.
REPORT_SECONDS = 1.0
# After a cut has ended a Sleep call, the trainer has this long on the new stream to make the call again.
RENEW_SLEEP_SECONDS = 5
POLL_SECONDS = 0.02


async def _abort_as_leaving(context: grpc.aio.ServicerContext) -> NoReturn:
    await context.abort(grpc.StatusCode.UNAVAILABLE, "It is shutting down.", trailing_metadata=(LEAVING,))


class RolloutService(RolloutServiceServicer):
    """Answers the calls of rollout.proto. `follower` is None for a frozen model."""

    def __init__(
        self,
        engine: "Engine",
        gate: Gate,
        follower: Follower | None,
        settings: ServeSettings,
        model: wire.ModelIdentity | None = None,
    ) -> None:
        self._engine = engine
        self._gate = gate
        self._follower = follower
        self._settings = settings
        self._model = model
        self._cache_link = link_of(settings)
        self.is_refused = False
        """Whether the trainer has refused this server for having the wrong model."""
        self._departure = Departure()
        self._watched_at = -2 * REPORT_SECONDS
        self._sleeps: asyncio.Queue[tuple[asyncio.Event, asyncio.Event]] = asyncio.Queue()
        self._sleeps_until = 0.0  # Until then, the end of a Sleep call does not wake the engine.

    @property
    def is_watched(self) -> bool:
        """Whether a client has a Watch call open."""
        return time.monotonic() - self._watched_at < 1.5 * REPORT_SECONDS

    @property
    def is_live(self) -> bool:
        return self._engine.is_live

    @property
    def is_leaving(self) -> bool:
        return self._departure.has_begun

    @property
    def is_ready(self) -> bool:
        """Whether it can answer requests, and has neither refused its source's last version nor been refused itself."""
        refused_a_version = self._follower is not None and bool(self._follower.refusal)
        return self.is_live and not (self._engine.asleep or refused_a_version or self.is_refused or self.is_leaving)

    @property
    def state(self) -> wire.ServerState:
        return wire.ServerState(
            version=to_wire(self._gate.version),
            problem=self._problem(),
            name=self._settings.name,
            devices=self._settings.gpus_per_server,
            asleep=self._engine.asleep,
            frozen=self._follower is None,
            model=self._model,
            leaving=self.is_leaving,
            phase=PHASES[self._settings.phase],
            cache_link=self._cache_link,
        )

    async def leave(self) -> None:
        """Take no more work, and end each running request with the tokens that it has so far."""
        self._departure.begin()
        self._gate.notify()
        await self._departure.hand_back(self._engine.abort_requests)

    def record_cut(self) -> None:
        """Note that the stream to the trainer has ended. The engine must not wake, since the GPU may be in use."""
        self._sleeps_until = math.inf

    def record_joined(self) -> None:
        """Note that a trainer has accepted the stream."""
        self._sleeps_until = min(self._sleeps_until, time.monotonic() + RENEW_SLEEP_SECONDS)

    def as_services(self) -> Services:
        return {SERVICE: partial(add_RolloutServiceServicer_to_server, self)}

    async def Generate(  # type: ignore[override]
        self, request: wire.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        if request.describe_model and self._model:
            await context.write(wire.GenerateResponse(model=self._model))
        kind = request.WhichOneof("demand")
        required = from_wire(getattr(request, kind)) if kind else None
        if required and required.number >= 0 and self._follower is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "It is frozen: it was started without --weights.")
        try:
            async with (
                self._departure.call() as has_tokens,
                self._gate.request(required, kind == "exact_version", VERSION_WAIT_SECONDS),
                aclosing(self._engine.generate(request)) as replies,
            ):
                async for reply in replies:
                    has_tokens()
                    if reply.finish_reason == wire.FINISH_REASON_ABORT:
                        reply.leaving = await self._departure.is_imminent()
                    # Not `yield`, so that a cancelled call unwinds here and releases the gate at once.
                    await context.write(reply)
        except Leaving:
            await context.write(wire.GenerateResponse(finish_reason=wire.FINISH_REASON_ABORT, leaving=True))
        except ContextExceeded as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error), trailing_metadata=(PROMPT_TOO_LONG,))
        except Unsupported as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WrongVersion as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{error} {self._problem()}".strip())
        except TimeoutError:
            reason = self._problem() or "It may still be loading, or follow another source."
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"It does not hold the requested version yet. {reason}")

    async def Score(self, request: wire.ScoreRequest, context: grpc.aio.ServicerContext) -> wire.ScoreResponse:
        try:
            # One version must score every token.
            async with self._departure.call(), self._gate.request(None, exact=True, timeout=0):
                return await self._engine.score(list(request.tokens), request.start)
        except Leaving:
            await _abort_as_leaving(context)
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def Watch(self, request: wire.WatchRequest, context: grpc.aio.ServicerContext) -> None:  # type: ignore[override]
        while True:
            state = self.state
            self._watched_at = time.monotonic()
            if self._engine.responds or state.leaving:  # Silence tells the client that the engine has hung.
                await context.write(state)
            if state.leaving:  # An open call would hold up the exit.
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(REPORT_SECONDS):
                    while self.state == state:
                        await self._gate.changed()

    async def Sleep(self, request: wire.SleepRequest, context: grpc.aio.ServicerContext) -> None:  # type: ignore[override]
        if not self._settings.colocate:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "It was started without --colocate.")
        asleep = asyncio.Event()
        call_ended = asyncio.Event()
        try:
            async with self._departure.call():
                self._sleeps_until = 0.0
                self._sleeps.put_nowait((asleep, call_ended))
                await asleep.wait()
                await context.write(wire.SleepResponse())
                await asyncio.Event().wait()  # Until the client cancels the call.
        except Leaving:
            await _abort_as_leaving(context)
        finally:
            call_ended.set()

    async def handle_sleeps(self) -> None:
        """Keep the engine asleep for the length of each Sleep call, and through a cut until the call is made again.

        This is a task of its own, because a call that is cancelled halfway would leave the engine asleep.
        """
        while True:
            asleep, call_ended = await self._sleeps.get()
            async with (self._follower or self._engine).sleeping():
                self._gate.notify()
                while True:
                    asleep.set()
                    await call_ended.wait()
                    while time.monotonic() < self._sleeps_until:
                        await asyncio.sleep(POLL_SECONDS)
                    if self._sleeps.empty():
                        break
                    asleep, call_ended = self._sleeps.get_nowait()
                if self.is_leaving:  # It must not wake, since the trainer may still be using the GPU.
                    await asyncio.Event().wait()
            self._gate.notify()

    def _problem(self) -> str:
        problem = self._follower.problem if self._follower else ""
        return problem and redact_text(problem)  # It may quote the source's URL.
