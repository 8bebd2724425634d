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
from bridge.network import Services, check_address, open_async_channel
from bridge.security import token_metadata
from bridge.versions import Version, from_wire, to_wire
from rollout.sample import VersionSpan
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import (
    RegistryServiceServicer,
    RolloutServiceStub,
    add_RegistryServiceServicer_to_server,
)

log = logging.getLogger(__name__)

# A server rests for longer after each failure in a row.
REST_SECONDS = (0.0, 0.05, 0.2, 1.0)
WARNING_SECONDS = 60
# A TCP load balancer picks a server for each connection, so the pool treats its address as this many servers.
BALANCER_CONNECTIONS = 32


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
    failures: int = 0
    resting_until: float = 0
    channel: grpc.aio.Channel | None = field(default=None, repr=False)


class _UnusableReply(Exception):
    pass


class ServerPool(RegistryServiceServicer):
    """Sends each request to the least busy server, and elsewhere if that fails. Lives on one event loop."""

    def __init__(self, addresses: Iterable[str] = (), balanced: bool = False) -> None:
        self.version: Version | None = None
        """No reply comes from older weights than these, nor with `exact` from newer ones."""
        self.exact = False
        connections = range(BALANCER_CONNECTIONS if balanced else 1)
        self._servers = {address: [_Server(address) for _ in connections] for address in addresses}
        self._quiet_until: dict[str, float] = {}
        self._metadata = token_metadata()

    def as_services(self) -> Services:
        return {"rollout.v1.RegistryService": partial(add_RegistryServiceServicer_to_server, self)}

    def Register(self, request: wire.RegisterRequest, context: grpc.ServicerContext) -> wire.RegisterResponse:
        try:
            address = check_address(request.address)
        except UserError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if address not in self._servers:
            self._servers[address] = [_Server(address)]
            log.info("Server %s joined.", address)
        return wire.RegisterResponse()

    def _known(self) -> list[_Server]:
        # From a copy, because registrations arrive on other threads.
        return [server for servers in list(self._servers.values()) for server in servers]

    def obstacle(self) -> str | None:
        """What generation is waiting for, if no server can do it."""
        servers = self._known()
        if not servers:
            return "a server to join"
        troubled = [server for server in servers if server.problem]
        if troubled and not any(server.in_flight and not server.problem for server in servers):
            return f"server {troubled[-1].address}: {troubled[-1].problem}"
        return None

    async def generate(self, tokens: Sequence[int], sampling_params: Mapping[str, Any]) -> Generation:
        """Continue `tokens`. The keys of `sampling_params` are the fields of the wire's SamplingParams."""
        request = wire.GenerateRequest(tokens=tokens, sampling=wire.SamplingParams(**sampling_params))
        if self.version:
            (request.exact_version if self.exact else request.min_version).CopyFrom(to_wire(self.version))
        while True:
            server = await self._choose()
            server.in_flight += 1
            try:
                server.channel = server.channel or open_async_channel(server.address)
                generation = await self._ask(server.channel, request)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise UserError(f"Server {server.address} refused a request: {error.details()}") from None
                self._rest(server, error.details() or error.code().name)
            except _UnusableReply as error:
                self._rest(server, str(error))
            else:
                server.problem, server.failures = "", 0
                return generation
            finally:
                server.in_flight -= 1
            if server.channel and not server.in_flight:  # Only a new connection can reach another server behind it.
                failed, server.channel = server.channel, None
                await failed.close()

    async def _choose(self) -> _Server:
        while True:
            now = time.monotonic()
            # A server in trouble gets one request at a time, until it has answered one.
            ready = [s for s in self._known() if not s.problem or (s.resting_until <= now and not s.in_flight)]
            if ready:
                return min(ready, key=lambda server: (server.in_flight, server.failures))
            await asyncio.sleep(0.05)

    def _rest(self, server: _Server, problem: str) -> None:
        if not server.problem and time.monotonic() >= self._quiet_until.get(server.address, 0):
            log.warning("Server %s failed a request, which will be tried again: %s", server.address, problem)
            self._quiet_until[server.address] = time.monotonic() + WARNING_SECONDS
        rest = REST_SECONDS[min(server.failures, len(REST_SECONDS) - 1)]
        server.problem, server.failures, server.resting_until = problem, server.failures + 1, time.monotonic() + rest

    async def _ask(self, channel: grpc.aio.Channel, request: wire.GenerateRequest) -> Generation:
        whole = wire.GenerateResponse()
        async for reply in RolloutServiceStub(channel).Generate(request, metadata=self._metadata):
            whole.MergeFrom(reply)
        reason = {wire.FINISH_REASON_STOP: "stop", wire.FINISH_REASON_LENGTH: "length"}.get(whole.finish_reason)
        if reason is None:
            raise _UnusableReply("It gave the request up.")
        spans = whole.weight_versions
        # The endpoint need not be a Tandem server that has checked this itself.
        if kind := request.WhichOneof("demand"):
            demand = from_wire(getattr(request, kind))
            meets = Version.matches if kind == "exact_version" else Version.satisfies
            if not (spans and all(meets(from_wire(span.version), demand) for span in spans)):
                raise _UnusableReply(f"It did not answer from version {demand.number} of this trainer.")
        versions = [VersionSpan(span.version.lineage, span.version.number, span.start, span.end) for span in spans]
        return Generation(list(whole.tokens), list(whole.log_probs), reason, versions)

    async def close(self) -> None:
        for server in self._known():
            if server.channel:
                await server.channel.close()
