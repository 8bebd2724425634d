"""Finds out which of a trainer's other hosts a client can reach, and keeps its channels to them."""

import logging
import time
from collections.abc import Collection
from threading import Thread
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from bridge.net.rpc import check_address, open_channel
from bridge.net.security import token_metadata
from bridge.transfer.service import SERVICE
from bridge.v1 import weights_pb2 as wire
from bridge.v1.weights_pb2_grpc import WeightServiceStub

log = logging.getLogger(__name__)

MAX_HOSTS = 1024
# How long the first pull from a trainer waits for all the probes together. Later pulls wait for none.
WAIT_SECONDS = 2.0
PROBE_SECONDS = 20.0
# The pause before unreachable hosts are probed again. It doubles each time, up to the second value.
PAUSE_SECONDS, MAX_PAUSE_SECONDS = 10.0, 600.0


class _Host:
    """The channels to one host. Each connects when it is first used."""

    def __init__(self, address: str, connections: int) -> None:
        self.channels = [open_channel(check_address(address)) for _ in range(connections)]
        self._has_answered = False
        self._is_closed = False

    @property
    def is_reachable(self) -> bool:
        return self._has_answered and not self._is_closed

    def start_probe(self, lineage: str) -> Thread:
        thread = Thread(target=self._probe, args=(lineage,), name="probe", daemon=True)
        thread.start()
        return thread

    def _probe(self, lineage: str) -> None:
        """Check that the host answers, and is this trainer's. At another site, its address may be a stranger's."""
        channel = self.channels[0]
        try:
            health: Any = health_pb2_grpc.HealthStub(channel)
            # The health check has no token, so only a weight service ever sees that.
            health.Check(health_pb2.HealthCheckRequest(service=SERVICE), PROBE_SECONDS)
            reply = WeightServiceStub(channel).GetVersion(wire.GetVersionRequest(), PROBE_SECONDS, token_metadata())
        except (grpc.RpcError, ValueError):  # A closed channel raises the second.
            self.close()  # Otherwise it would try to connect every second.
        else:
            self._has_answered = reply.version.lineage == lineage

    def close(self) -> None:
        self._is_closed = True
        for channel in self.channels:
            channel.close()


class OtherHosts:
    """The hosts that the manifests of `source` name. A client's `connections` are divided among them.

    A host is used only once it has answered a probe, which runs in the background. So a firewall that drops packets
    delays the first pull by `WAIT_SECONDS`, and no later one.
    """

    def __init__(self, source: str, connections: int) -> None:
        self._source = source
        self._connections = connections
        self._hosts: dict[str, _Host] = {}
        self._lineage = ""
        self._pause = PAUSE_SECONDS
        self._next_probe = 0.0
        self._logged: list[str] = []

    def direct_channels(self, manifest: wire.Manifest, source_forwards: bool) -> dict[str, list[grpc.Channel]]:
        """Return the channels to each host to fetch from. Unless `source_forwards`, those are all the hosts."""
        named = {entry.address for entry in manifest.entries} - {"", self._source}
        if len(named) > MAX_HOSTS:
            raise ValueError(f"The manifest names over {MAX_HOSTS} hosts.")
        is_new = (named, manifest.version.lineage) != (self._hosts.keys(), self._lineage)
        if is_new:
            self.close()
            self._hosts = {address: self._open(address, len(named)) for address in named}
            self._lineage = manifest.version.lineage
            self._pause = PAUSE_SECONDS
        if not source_forwards:
            return {address: host.channels for address, host in self._hosts.items()}
        if is_new:
            deadline = time.monotonic() + WAIT_SECONDS
            for probe in self._probe(named):
                probe.join(max(0, deadline - time.monotonic()))
        direct = {address: host.channels for address, host in self._hosts.items() if host.is_reachable}
        unreachable = sorted(named - direct.keys())
        if unreachable and not is_new and time.monotonic() >= self._next_probe:
            for address in unreachable:
                self._hosts[address].close()
                self._hosts[address] = self._open(address, len(named))
            self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
            self._probe(unreachable)
        self._log(unreachable)
        return direct

    def _open(self, address: str, hosts: int) -> _Host:
        return _Host(address, max(1, self._connections // hosts))

    def _probe(self, addresses: Collection[str]) -> list[Thread]:
        self._next_probe = time.monotonic() + self._pause
        return [self._hosts[address].start_probe(self._lineage) for address in addresses]

    def _log(self, unreachable: list[str]) -> None:
        if unreachable and unreachable != self._logged:
            more = f" and {len(unreachable) - 1} more" if len(unreachable) > 1 else ""
            log.info("Cannot reach the trainer's host %s%s. Pulling through %s.", unreachable[0], more, self._source)
        self._logged = unreachable

    def stop_using(self) -> None:
        """Use no host until it answers another probe. After one has failed, the rest might each cost a time-out too."""
        self.close()
        self._next_probe = time.monotonic() + self._pause

    def close(self) -> None:
        for host in list(self._hosts.values()):
            host.close()
