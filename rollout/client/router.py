"""Chooses a server for each request to one model, and tracks which servers have joined, left, or fallen behind."""

import asyncio
import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable, Iterable
from contextlib import asynccontextmanager

from bridge.errors import UserError
from bridge.net.rpc import check_address
from bridge.net.tunnel_channel import TunnelChannel
from bridge.versions import Version
from rollout import event_loop
from rollout.client.connection import ServerConnection
from rollout.model_identity import Expected
from rollout.v1 import rollout_pb2 as wire

log = logging.getLogger(__name__)

# How often the servers' health is checked.
TICK_SECONDS = 0.1
# How long requests wait for a server to load a new version. With no wait, the fastest server would get them all.
GRACE_SECONDS = 5
# A failing server is dropped once it has not registered for this long. A running server registers more often.
FORGET_SECONDS = 10
# A TCP load balancer picks a server for each connection, so its address counts as this many servers.
BALANCER_CONNECTIONS = 32
# For how many of the most recent groups the router remembers their server.
REMEMBERED_GROUPS = 16384
# An outbound server is shown as its host and the start of its id.
ID_DIGITS_SHOWN = 8


class Router:
    """Sends each request to the least loaded server that has its weight version, and keeps a group on one server.

    It lives on the background event loop, but `expect`, `join`, `connections` and `obstacle` work from any thread.

    Args:
        addresses: The servers that are listed in the settings. Others may `join`.
        balanced: Whether each address is a load balancer.
        timeout: The seconds of silence after which a server counts as lost.
    """

    def __init__(self, addresses: Iterable[str], balanced: bool, timeout: float) -> None:
        self.newest: Version | None = None
        """The newest version that the trainer has published."""
        self.load = 0
        """How many requests are assigned to servers."""
        self.expected: Expected | None = None
        self._timeout = timeout
        self._connections: dict[tuple[str, int], ServerConnection] = {}
        for address in map(check_address, addresses):
            for number in range(BALANCER_CONNECTIONS if balanced else 1):
                self._connections[address, number] = ServerConnection(address, watched=not balanced)
        self._server_of_group: OrderedDict[Hashable, ServerConnection] = OrderedDict()
        self._joining = threading.Lock()
        self._choosing = asyncio.Lock()
        self._is_monitored = False

    @property
    def connections(self) -> list[ServerConnection]:
        return list(self._connections.values())

    def expect(self, expected: Expected) -> None:
        """From now on, give work only to the servers that have this model."""
        with self._joining:
            self.expected = expected
            for server in self.connections:
                server.expect(expected)

    def join(self, address: str, state: wire.ServerState | None) -> str:
        """Add a server that registers, or note that it has registered again. Returns why it is refused, if it is.

        A refused server is kept, so that `tandem status` can show the reason.
        """
        server = self._connections.get((address, 0))
        if server is None:
            server = self._add(address, ServerConnection(address, state=state))
        elif server.seconds_since_registered is not None:
            server.seconds_since_registered = 0
        return "" if server.lost else server.refusal

    def join_outbound(self, server_id: str, host: str, state: wire.ServerState | None) -> TunnelChannel:
        """Return the channel of a server that has opened a stream. One that reconnects gets the channel that it had."""
        server = self._connections.get((server_id, 0))
        if server is None:
            address = f"{host}/{server_id[:ID_DIGITS_SHOWN]}"
            server = self._add(server_id, ServerConnection(address, state=state, tunnel=TunnelChannel()))
        assert server.tunnel  # An id has no colon, so it is never a dialled server's address.
        server.tunnel.refuse(server.refusal)
        return server.tunnel

    def _add(self, key: str, server: ServerConnection) -> ServerConnection:
        server.seconds_since_registered = 0
        if self.version_number(server) < self._newest_on_servers():  # No request should wait for a newcomer.
            server.lagging = True
            server.seconds_behind = GRACE_SECONDS
        with self._joining:
            server.expect(self.expected)
            self._connections[key, 0] = server
        if not server.refusal:
            log.info("Server %s joined.", server.address)
        self._start_monitoring()
        return server

    def obstacle(self) -> str | None:
        """Return what requests are waiting for, to follow "Waiting for". None if a server is generating, or could."""
        servers = self.connections
        if not servers:
            return "a server to join"
        if all(server.only_prefills for server in servers):
            return "a decode server to join"
        if any(server.generating for server in servers):
            return None
        with_requests = [server for server in servers if server.load]
        with_right_model = [server for server in servers if not server.mismatch]
        awaited = with_requests or with_right_model or servers
        if troubled := [server for server in awaited if server.problem]:
            return f"server {troubled[-1].address}: {troubled[-1].problem}"
        loading = [server for server in with_requests if not server.has_version(self.newest)]
        return f"server {loading[0].name} to load the weights" if loading else None

    @asynccontextmanager
    async def server_for(self, group: Hashable, required: Version | None) -> AsyncIterator[ServerConnection]:
        """Wait for a server that holds the `required` version, and count the request in its load during the block.

        A group stays on the server that got its first request, for as long as that server is healthy.
        """
        self._start_monitoring()
        while True:
            async with self._choosing:  # While no server is available, only one request polls for one.
                while (server := self._choose(group, required)) is None:
                    await asyncio.sleep(0.05)
            server.load += 1
            self.load += 1
            try:
                if await server.wait_for_version(required):
                    yield server
                    return
            finally:
                server.load -= 1
                self.load -= 1

    def _choose(self, group: Hashable, required: Version | None) -> ServerConnection | None:
        server = self._server_of_group.pop(group, None)
        if server is None or server.failure or server.only_prefills or not server.accepts(required):
            self._raise_if_all_refused()
            by_load = sorted(self.connections, key=lambda each: (each.load_per_device, each.failures))
            server = next((each for each in by_load if each.accepts(required) and not each.only_prefills), None)
        if server and group is not None:
            self._server_of_group[group] = server
            if len(self._server_of_group) > REMEMBERED_GROUPS:
                self._server_of_group.popitem(last=False)
        return server

    def has_working_server_besides(self, server: ServerConnection) -> bool:
        """Return whether a server at another address is taking requests, and did not fail its last one."""
        others = (each for each in self.connections if each.address != server.address and not each.only_prefills)
        return any(each.accepts(None) and not each.failure for each in others)

    def _raise_if_all_refused(self) -> None:
        """Raise `UserError` if every server is refused and one of them is listed in the settings.

        A listed server with the wrong model is the user's mistake. A stray one that registers must not end the run.
        """
        servers = self.connections
        if all(server.refusal and not server.lost for server in servers):
            listed = [server for server in servers if server.seconds_since_registered is None]
            if listed:
                raise UserError(f"The server at {listed[0].address} is refused. {listed[0].refusal}")

    def version_number(self, server: ServerConnection) -> int:
        """Return the number of the server's version, or -1 if this trainer did not publish that version."""
        held = server.version
        return held.number if held and self.newest and held.lineage == self.newest.lineage else -1

    def _newest_on_servers(self) -> int:
        """Return the highest published version on any available server. Load balancers are assumed to be current.

        A server that reports a later version than the trainer has published must not make all the others lag.
        """
        published = self.newest.number if self.newest else -1
        numbers = [
            min(self.version_number(server), published) if server.watched else published
            for server in self.connections
            if not server.unavailable
        ]
        return max(numbers, default=-1)

    def _tick(self) -> None:
        """Update each server's health, and move requests away from the servers that are unavailable."""
        servers = self.connections
        newest = self._newest_on_servers()
        for key, server in list(self._connections.items()):
            before = (server.lost, server.lagging)
            self._check_silence(server)
            is_behind = self.version_number(server) < newest
            server.seconds_behind = server.seconds_behind + TICK_SECONDS if is_behind else 0
            server.lagging = server.seconds_behind > GRACE_SECONDS
            if server.tunnel:
                server.tunnel.refuse(server.refusal)
            self._drop_if_gone(key, server)
            if before != (server.lost, server.lagging):
                server.notify()
        unavailable = [server for server in servers if server.unavailable]
        if len(unavailable) < len(servers):  # With no other server to go to, requests wait where they are.
            for server in unavailable:
                server.evict()

    def _check_silence(self, server: ServerConnection) -> None:
        if server.watched:
            server.seconds_silent += TICK_SECONDS
        limit = self._timeout * server.timeout_factor
        if server.seconds_silent > limit and not server.lost:
            server.lost = f"It has been silent for {limit:g} s."

    def _drop_if_gone(self, key: tuple[str, int], server: ServerConnection) -> None:
        if server.seconds_since_registered is None:
            return
        is_connected = server.tunnel is not None and server.tunnel.is_connected  # An open stream is a registration.
        server.seconds_since_registered = 0 if is_connected else server.seconds_since_registered + TICK_SECONDS
        if server.seconds_since_registered > FORGET_SECONDS and (server.lost or server.failure) and not server.load:
            server.lost = "It has left."
            del self._connections[key]
            log.info("Server %s left.", server.address)

    def _start_monitoring(self) -> None:
        if not self._is_monitored:
            self._is_monitored = True
            event_loop.submit(self._monitor(weakref.ref(self)))

    @staticmethod
    async def _monitor(reference: "weakref.ref[Router]") -> None:
        """Tick the router and watch each of its servers, until the router is garbage-collected."""
        watches: dict[ServerConnection, asyncio.Task[None]] = {}
        while (router := reference()) or watches:
            if router:
                router._tick()
            servers = set(router.connections if router else ())
            del router
            for server in servers - watches.keys():
                watches[server] = asyncio.create_task(server.watch())
            for server in watches.keys() - servers:
                watches.pop(server).cancel()
                await server.close()
            await asyncio.sleep(TICK_SECONDS)
