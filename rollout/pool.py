"""The servers as their clients see them: who has joined, and where each request goes."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from bridge.errors import UserError
from bridge.network import Services, check_address, open_async_channel
from bridge.security import token_metadata
from bridge.versions import Version
from rollout import background
from rollout.request import Generation, PromptTooLong, Request, UnusableReply
from rollout.terms import current_terms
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
REMEMBERED_GROUPS = 16384


@dataclass
class _Server:
    address: str
    in_flight: int = 0
    problem: str = ""  # Why its last request failed, until it answers one.
    failures: int = 0
    resting_until: float = 0
    channel: grpc.aio.Channel | None = field(default=None, repr=False)


class ServerPool(RegistryServiceServicer):
    """Sends a group's requests to the server that was least busy at its first, and elsewhere if that one fails."""

    def __init__(
        self, addresses: Iterable[str] = (), balanced: bool = False, limit: int | None = None, partial: bool = True
    ) -> None:
        """`limit` bounds prompt and response together. With `partial`, a cut response goes on from where it was."""
        self.newest: Version | None = None
        """Demanded of a request that has lost its terms, as one from a plugin's own thread does."""
        connections = range(BALANCER_CONNECTIONS if balanced else 1)
        self._servers = {check_address(address): [_Server(address) for _ in connections] for address in addresses}
        self._limit, self._partial, self._may_join = limit, partial, False
        self._homes: OrderedDict[Hashable, _Server] = OrderedDict()
        self._quiet_until: dict[str, float] = {}
        self._metadata = token_metadata()

    def as_services(self) -> Services:
        self._may_join = True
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

    async def generate(
        self, tokens: Sequence[int], sampling_params: Mapping[str, Any], model: str | None = None
    ) -> Generation:
        """Continue `tokens`. The keys of `sampling_params` are the fields of the wire's SamplingParams."""
        if model is not None:
            raise UserError(f"There is no model named {model!r}. Leave it out, for the one that is being trained.")
        if not (self._servers or self._may_join):
            raise UserError('There is no server to generate with. Give Args(servers=["HOST:PORT"]).')
        request = Request(tokens, sampling_params, current_terms(self.newest), self._limit)
        # A channel belongs to one event loop, and the caller may be on any.
        return await asyncio.wrap_future(background.submit(self._complete(request)))

    async def _complete(self, request: Request) -> Generation:
        try:
            while not request.result.finish_reason and (attempt := request.next_attempt()):
                request.terms.queued.add(request)
                await self._try(await self._choose(request.terms.group), request, attempt)
                if not (request.result.finish_reason or self._partial or request.listener):
                    request.result = Generation()
        finally:
            request.terms.queued.discard(request)
        return request.result

    async def _try(self, server: _Server, request: Request, attempt: wire.GenerateRequest) -> None:
        server.channel = server.channel or open_async_channel(server.address)
        call = RolloutServiceStub(server.channel).Generate(attempt, metadata=self._metadata)
        server.in_flight += 1
        try:
            async for reply in call:
                request.receive(reply)
                request.terms.queued.discard(request)
                if reply.weight_versions:
                    server.problem, server.failures = "", 0
            if not request.result.finish_reason:
                raise UnusableReply("It gave the request up.")
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                kind = PromptTooLong if "max_model_len" in str(error.details()) else ValueError
                raise kind(f"Server {server.address} refused a request: {error.details()}") from None
            self._rest(server, error.details() or error.code().name)
        except UnusableReply as error:
            self._rest(server, str(error))
        finally:
            server.in_flight -= 1
            call.cancel()
        # Only a new connection can reach another server behind the address.
        if server.problem and server.channel and not server.in_flight:
            failed, server.channel = server.channel, None
            await failed.close()

    async def _choose(self, group: Hashable) -> _Server:
        server = self._homes.pop(group, None)
        while server is None or server.problem:
            now = time.monotonic()
            # A server in trouble gets one request at a time, until it has answered one.
            ready = [s for s in self._known() if not s.problem or (s.resting_until <= now and not s.in_flight)]
            if ready:
                server = min(ready, key=lambda server: (server.in_flight, server.failures))
                break
            await asyncio.sleep(0.05)
            server = self._homes.pop(group, None)
        if group is not None:
            self._homes[group] = server
            if len(self._homes) > REMEMBERED_GROUPS:
                self._homes.popitem(last=False)
        return server

    def _rest(self, server: _Server, problem: str) -> None:
        if not server.problem and time.monotonic() >= self._quiet_until.get(server.address, 0):
            log.warning("Server %s failed a request, which will be tried again: %s", server.address, problem)
            self._quiet_until[server.address] = time.monotonic() + WARNING_SECONDS
        rest = REST_SECONDS[min(server.failures, len(REST_SECONDS) - 1)]
        server.problem, server.failures, server.resting_until = problem, server.failures + 1, time.monotonic() + rest
