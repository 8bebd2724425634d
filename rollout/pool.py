"""The trainer's view of its servers: who has joined, and where each request goes."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from bridge.errors import UserError
from bridge.network import Services, channel_options, check_address, token_metadata
from bridge.service import from_wire, to_wire
from bridge.store import Version
from rollout.sample import VersionSpan
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import (
    RegistryServiceServicer,
    RolloutServiceStub,
    add_RegistryServiceServicer_to_server,
)

log = logging.getLogger(__name__)

REST_SECONDS = 1.0


@dataclass
class Generation:
    tokens: list[int]
    log_probs: list[float]
    finish_reason: str  # "stop" or "length"
    weight_versions: list[VersionSpan]


@dataclass
class _Server:
    address: str
    in_flight: int = 0
    problem: str = ""  # Why its last request failed, until one succeeds.
    resting_until: float = 0
    channel: grpc.aio.Channel | None = field(default=None, repr=False)


class _UnusableReply(Exception):
    pass


class ServerPool(RegistryServiceServicer):
    """Sends each request to the least busy server, and elsewhere if that fails. Lives on one event loop."""

    def __init__(self, addresses: Iterable[str] = ()) -> None:
        self.min_version: Version | None = None
        """No reply comes from older weights than these."""
        self._servers = {address: _Server(address) for address in addresses}
        self._metadata = token_metadata()

    def as_services(self) -> Services:
        return {"rollout.v1.RegistryService": partial(add_RegistryServiceServicer_to_server, self)}

    def Register(self, request: wire.RegisterRequest, context: grpc.ServicerContext) -> wire.RegisterResponse:
        try:
            address = check_address(request.address)
        except UserError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if address not in self._servers:
            self._servers[address] = _Server(address)
            log.info("Server %s joined.", address)
        return wire.RegisterResponse()

    def _known(self) -> list[_Server]:
        return list(self._servers.values())  # A copy, because registrations arrive on other threads.

    def obstacle(self) -> str | None:
        """What generation is waiting for, if no server can do it."""
        servers = self._known()
        if not servers:
            return "a server to join"
        if all(server.problem for server in servers):
            return f"server {servers[-1].address}: {servers[-1].problem}"
        return None

    async def generate(self, tokens: Sequence[int], sampling_params: Mapping[str, Any]) -> Generation:
        """Continue `tokens`. The keys of `sampling_params` are the fields of the wire's SamplingParams."""
        request = wire.GenerateRequest(
            tokens=tokens,
            sampling=wire.SamplingParams(**sampling_params),
            min_version=self.min_version and to_wire(self.min_version),
        )
        while True:
            server = await self._choose()
            server.in_flight += 1
            try:
                generation = await self._ask(server, request)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise UserError(f"Server {server.address} refused a request: {error.details()}") from None
                self._rest(server, error.details() or error.code().name)
            except _UnusableReply as error:
                self._rest(server, str(error))
            else:
                server.problem = ""
                return generation
            finally:
                server.in_flight -= 1

    async def _choose(self) -> _Server:
        while True:
            now = time.monotonic()
            # A server in trouble gets one request at a time, until it has answered one.
            ready = [s for s in self._known() if not s.problem or (s.resting_until <= now and not s.in_flight)]
            if ready:
                return min(ready, key=lambda server: server.in_flight)
            await asyncio.sleep(0.1)

    def _rest(self, server: _Server, problem: str) -> None:
        if not server.problem:
            log.warning("Server %s failed a request, which will be tried again: %s", server.address, problem)
        server.problem, server.resting_until = problem, time.monotonic() + REST_SECONDS

    async def _ask(self, server: _Server, request: wire.GenerateRequest) -> Generation:
        server.channel = server.channel or grpc.aio.insecure_channel(server.address, channel_options())
        whole = wire.GenerateResponse()
        async for reply in RolloutServiceStub(server.channel).Generate(request, metadata=self._metadata):
            whole.MergeFrom(reply)
        reason = {wire.FINISH_REASON_STOP: "stop", wire.FINISH_REASON_LENGTH: "length"}.get(whole.finish_reason)
        if reason is None:
            raise _UnusableReply("It gave the request up.")
        spans = whole.weight_versions
        if request.HasField("min_version") and not (
            spans and all(from_wire(span.version).satisfies(from_wire(request.min_version)) for span in spans)
        ):
            raise _UnusableReply(f"It did not answer from version {request.min_version.number} of this trainer.")
        versions = [VersionSpan(span.version.lineage, span.version.number, span.start, span.end) for span in spans]
        return Generation(list(whole.tokens), list(whole.log_probs), reason, versions)

    async def close(self) -> None:
        for server in self._known():
            if server.channel:
                await server.channel.close()
