"""Has a prefill server compute a prompt for the decode server that is about to get it.

This only fills the decode server's prefix cache. If it fails in any way, that server computes the prompt itself.
"""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import grpc

from bridge.versions import NO_VERSION, Version, to_wire
from rollout.client.connection import ServerConnection
from rollout.client.request import UnusableReply
from rollout.client.router import GRACE_SECONDS, REMEMBERED_GROUPS, TICK_SECONDS, Router
from rollout.server.errors import PROMPT_TOO_LONG
from rollout.v1 import rollout_pb2 as wire

log = logging.getLogger(__name__)

# How many prompts may be on their way to one decode server. More could evict each other before their requests start.
HANDOVERS_PER_SERVER = 8
# The most time that a server gets for its half of a handover, including the wait in its queue.
CALL_SECONDS = 120
# After a failed handover, its two servers are not paired for this long.
BACKOFF_SECONDS = 30
POLL_SECONDS = 0.01
METRICS: dict[int, str] = {wire.PHASE_PREFILL: "prefill_prompt_tokens", wire.PHASE_DECODE: "decode_prompt_tokens"}


def _can_pair(prefill: wire.ServerState, decode: wire.ServerState) -> bool:
    """Return whether the two servers reach each other, and compute the same cache from the same version."""
    if prefill.cache_link != decode.cache_link or prefill.model.architecture_json != decode.model.architecture_json:
        return False
    if decode.version.number != NO_VERSION.number:
        return True
    return bool(decode.model.weights) and prefill.model.weights == decode.model.weights  # Those that they started with.


class Prefiller:
    """Arranges the handovers among a router's servers. It lives on the background event loop."""

    def __init__(self, router: Router) -> None:
        self._router = router
        # The recent handovers, by their decode server, version, group and prompt.
        self._handovers: OrderedDict[Hashable, asyncio.Task[None]] = OrderedDict()
        self._slots: WeakKeyDictionary[ServerConnection, asyncio.Semaphore] = WeakKeyDictionary()
        self._backoff_until: dict[tuple[str, str], float] = {}
        self._computed: Counter[str] = Counter()
        self._has_warned_of_links = False

    async def prepare(self, server: ServerConnection, group: Hashable, prompt: Sequence[int]) -> bool:
        """Put `prompt` into the cache of `server`, if that is a decode server. A group's requests share the work.

        Returns False if the request should choose a server again.
        """
        while server.watched and server.state is None and not server.lost:  # A listed server has yet to say its phase.
            await asyncio.sleep(POLL_SECONDS)
        if server.phase != wire.PHASE_DECODE:
            return not (server.only_prefills or server.unavailable)  # Its first state may show the wrong model.
        key = (id(server), server.version, group, hash(tuple(prompt)))
        handover = self._handovers.get(key)
        if handover is None or (group is None and handover.done()):
            handover = self._handovers[key] = asyncio.create_task(self._hand_over(server, group, list(prompt)))
            if len(self._handovers) > REMEMBERED_GROUPS:
                self._handovers.popitem(last=False)
        # It goes on if this request is cancelled: others may wait for it, and it frees the prefill server's blocks.
        await asyncio.shield(handover)
        return not (server.unavailable or server.is_leaving)

    def count(self, server: ServerConnection, reply: wire.GenerateResponse) -> None:
        """Add up the prompt tokens that a server says it has computed."""
        if reply.computed_prompt_tokens and (name := METRICS.get(server.phase)):
            self._computed[name] += reply.computed_prompt_tokens

    def take_metrics(self) -> dict[str, int]:
        """Return how many prompt tokens each phase has computed since the last call. Empty if no server has a phase."""
        if not any(server.phase for server in self._router.connections):
            return {}
        return {name: self._computed.pop(name, 0) for name in METRICS.values()}

    async def _hand_over(self, decode: ServerConnection, group: Hashable, prompt: list[int]) -> None:
        async with self._slots.setdefault(decode, asyncio.Semaphore(HANDOVERS_PER_SERVER)):
            for _ in range(2):  # A swap of the weights on either side may spoil the first try.
                prefill = await self._wait_for_prefill_server(decode, group)
                version = decode.version
                if prefill is None or version is None:
                    return
                try:
                    if await self._try(prefill, decode, prompt, version):
                        return
                except UnusableReply as error:
                    self._back_off(prefill, decode, str(error))
                    return
                await self._wait_for_swap(prefill, decode, version)

    async def _wait_for_prefill_server(self, decode: ServerConnection, group: Hashable) -> ServerConnection | None:
        """Return a prefill server with the decode server's version. Wait a little if one of them is still loading."""
        deadline = time.monotonic() + GRACE_SECONDS
        while not decode.unavailable and (partners := self._partners(decode)):
            if ready := [server for server in partners if server.version == decode.version]:
                return self._choose(ready, group)
            if decode.lagging or all(server.lagging for server in partners) or time.monotonic() > deadline:
                break
            await asyncio.sleep(POLL_SECONDS)
        return None

    @staticmethod
    def _choose(servers: list[ServerConnection], group: Hashable) -> ServerConnection:
        """Keep a group's turns on one server, which has the earlier ones cached, unless that is far busier."""
        least_loaded = min(servers, key=lambda server: server.load_per_device)
        usual = max(servers, key=lambda server: hash((group, server.address)))
        is_busier = usual.load_per_device > least_loaded.load_per_device + 2
        return least_loaded if group is None or is_busier else usual

    def _partners(self, decode: ServerConnection) -> list[ServerConnection]:
        """Return the available prefill servers whose caches `decode` can load."""
        available = [
            server
            for server in self._router.connections
            if server.only_prefills and not (server.unavailable or server.is_leaving)
        ]
        paired = [each for each in available if each.state and decode.state and _can_pair(each.state, decode.state)]
        if available and not paired and not self._has_warned_of_links:
            self._has_warned_of_links = True
            log.warning(
                f"Decode server {decode.name} computes its own prompts, since no prefill server fits it. The two need "
                "the same model and quantization, and either the same machine or a kv_host each."
            )
        now = time.monotonic()
        self._backoff_until = {pair: until for pair, until in self._backoff_until.items() if until > now}
        return [server for server in paired if (server.address, decode.address) not in self._backoff_until]

    async def _try(
        self, prefill: ServerConnection, decode: ServerConnection, prompt: list[int], version: Version
    ) -> bool:
        """Make one handover. Returns False if a server was lost or changed its version, so that another may work."""
        request = wire.GenerateRequest(tokens=prompt, exact_version=to_wire(version), prefill=True)
        prefill.load += 1
        try:
            computed = await self._call(prefill, request, prefill)
        finally:
            prefill.load -= 1
        if computed is None:
            return False
        prefill.has_answered = True
        if not computed.HasField("cache"):  # The prompt is too short to gain anything, or too long for that server.
            return True
        loaded = await self._call(decode, wire.GenerateRequest(tokens=prompt, load_cache=computed.cache), prefill)
        if loaded and loaded.cache_result == wire.CACHE_RESULT_FAILED:
            raise UnusableReply("The transfer failed. The decode server's log has the reason.")
        return loaded is not None and loaded.cache_result != wire.CACHE_RESULT_OTHER_VERSION

    async def _call(
        self, server: ServerConnection, request: wire.GenerateRequest, prefill: ServerConnection
    ) -> wire.GenerateResponse | None:
        """Ask `server`, but give up once `prefill` is lost. A transfer from a frozen server never ends by itself."""
        asking = asyncio.create_task(self._ask(server, request))
        deadline = time.monotonic() + CALL_SECONDS
        try:
            while not prefill.unavailable:
                await asyncio.wait([asking], timeout=TICK_SECONDS)
                if asking.done():
                    return asking.result()
                if time.monotonic() > deadline:
                    raise UnusableReply(f"Server {server.name} did not answer within {CALL_SECONDS} s.")
            return None
        finally:
            asking.cancel()

    async def _ask(self, server: ServerConnection, request: wire.GenerateRequest) -> wire.GenerateResponse | None:
        """Return the one reply to a request, or None if the server is unavailable or holds another version."""
        call: Any = server.stub.Generate(request, metadata=server.metadata)
        problem = ""
        try:
            async with server.calling():
                # Errors are caught inside the block, so that they do not cost a decode server its other requests.
                try:
                    async for reply in call:
                        self.count(server, reply)
                        return None if reply.leaving else reply
                    problem = "It sent no reply."
                except grpc.aio.AioRpcError as error:
                    if PROMPT_TOO_LONG in tuple(error.trailing_metadata() or ()):  # The server is not to blame.
                        return wire.GenerateResponse()
                    if error.code() not in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAVAILABLE):
                        problem = error.details() or error.code().name
        finally:
            call.cancel()
        if problem:
            raise UnusableReply(f"Server {server.name} says: {problem}")
        return None

    @staticmethod
    async def _wait_for_swap(prefill: ServerConnection, decode: ServerConnection, version: Version) -> None:
        """Wait for the report of whatever spoilt a handover. A server's reply may arrive before its new state."""
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                while all(each.version == version and not each.unavailable for each in (prefill, decode)):
                    await asyncio.sleep(POLL_SECONDS)

    def _back_off(self, prefill: ServerConnection, decode: ServerConnection, reason: str) -> None:
        pair = (prefill.address, decode.address)
        if pair not in self._backoff_until:
            message = "Decode server %s will not use prefill server %s for %d s. %s"
            log.warning(message, decode.name, prefill.name, BACKOFF_SECONDS, reason)
        self._backoff_until[pair] = time.monotonic() + BACKOFF_SECONDS
