"""Starts the local servers of `tandem run`, `explore` and `eval`, restarts those that fail, and stops them all."""

import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from bridge.errors import UserError
from bridge.hf.expert_layouts import experts_of
from bridge.net.rpc import Server, Services, dialable
from rollout.client.connection import ServerConnection
from rollout.client.pool import ServerPool
from rollout.processes import children
from rollout.server.gpu.devices import visible_gpus
from rollout.server.gpu.dtypes import check_gpu_dtype
from tandem.config import RunConfig
from tandem.doctor.packages import has_server, vllm_ignores_gpus
from tandem.launch.gpu_shares import share_memory
from tandem.launch.memory_needs import model_of
from tandem.launch.placement import Placement, place, place_alone, section_of
from tandem.launch.server_process import ServerProcess
from tandem.reporting.console import ConsoleReporter
from tandem.reporting.status_service import StatusService

log = logging.getLogger(__name__)

GRACE_SECONDS = 10


def plan_servers(config: RunConfig, beside_trainer: bool, updates: bool = True, routing: bool = True) -> Placement:
    """Decide which servers to start, on which GPUs and with how much memory. Refuse those that could not start.

    `updates` says whether the policy's servers will be sent new weights, which needs memory of its own.
    `routing` says whether requests will ask for it under `rollout.routing_replay`. Those of an evaluation do not.
    """
    rollout = config.rollout
    if rollout.publish_only:
        return Placement({}, [])
    if beside_trainer:
        placement = place(config.server_groups(), visible_gpus(), os.environ, on_policy=not rollout.max_staleness)
    else:
        # The servers in rollout.servers replace local ones, unless [server] explicitly asks for those too.
        starts_policy = not rollout.servers or config.server.count is not None or bool(config.server.groups)
        placement = place_alone(config.server_groups(starts_policy), visible_gpus())
    _check_pythons(placement, beside_trainer)
    _check_phases(config, placement, replays_routing=routing and rollout.routing_replay)
    if beside_trainer:
        _check_dtypes(config, placement)
    return share_memory(placement, config, os.environ, updates)


def _check_pythons(placement: Placement, beside_trainer: bool) -> None:
    """Raise `UserError` unless each server has a Python to start with, and this one has vLLM if it is used."""
    for python in {server.settings.python for server in placement.servers}:
        if python and not shutil.which(python):
            raise UserError(f"server.python = {python!r} is not a program.")
        if not python and not has_server():
            alternative = "use `tandem train`" if beside_trainer else "set rollout.servers"
            raise UserError(
                "Starting a server needs vLLM. Install Tandem's `server` extra, here or in an environment that "
                f"server.python names. Or {alternative}, with servers that run elsewhere."
            )


def _check_phases(config: RunConfig, placement: Placement, replays_routing: bool) -> None:
    """Refuse what prefill and decode servers cannot do, before any of them starts."""
    for server in placement.servers:
        settings = server.settings
        if not settings.phase:
            continue
        section = section_of(server.group, settings)
        if settings.kv_host and not config.insecure:
            raise UserError(f"{section}.kv_host opens a link that has no token and no TLS. Allow that with `insecure`.")
        if replays_routing and experts_of(model_of(config, settings).config):
            raise UserError(
                f"Routing replay does not work on servers with a phase. Set rollout.routing_replay = false, or remove "
                f"{section}.phase."
            )
        if not settings.python and find_spec("nixl") is None:
            raise UserError(f"{section}.phase needs NIXL. Install Tandem with its `nixl` extra.")


def _check_dtypes(config: RunConfig, placement: Placement) -> None:
    """Refuse now a dtype that a server on a GPU would refuse only after the trainer has loaded."""
    for server in placement.servers:
        settings = server.settings
        if server.gpus and (settings.python or not vllm_ignores_gpus()):
            check_gpu_dtype(settings, model_of(config, settings).config)


class Launcher:
    """Supervises the servers of a placement. It has no thread: a command calls `on_wait` whenever it waits."""

    def __init__(
        self, config: RunConfig, placement: Placement, pool: ServerPool | None, logs: Path, progress: ConsoleReporter
    ) -> None:
        """`pool` is where the servers register. It is None if this process does not generate."""
        self.placement = placement
        self._config = config
        self._pool = pool
        self._logs = logs
        self._progress = progress
        self._servers: list[ServerProcess] = []

    def services(self, status: StatusService) -> Services:
        """Return the gRPC services that every command offers: its status, and a registry if servers may join."""
        registry = self._pool.as_services() if self._pool and not self._config.rollout.publish_only else {}
        return {**registry, **status.as_services()}

    def start(self, policy: Path, registry: str, weights: str | None) -> None:
        """Start the servers, which register at the address `registry` and pull from the source `weights`.

        Of the servers that share a GPU only the first starts now, and `on_wait` starts the others.
        """
        self._servers = [ServerProcess(each, policy, registry, weights, self._logs) for each in self.placement.servers]
        self._start_due()

    @contextmanager
    def running_without_trainer(
        self,
        policy: Path,
        listen: str,
        status: StatusService,
        weights: str | Services | None,
        offer: Services | None = None,
    ) -> Iterator[str]:
        """Offer the registry at `listen`, as a trainer otherwise would, and run the servers until the block ends.

        `weights` is where the servers pull from: a source's address, a service to offer at `listen` too, or nowhere.
        `offer` has the services for servers that start without a model. This yields the address of the registry.
        """
        services = {**(offer or {}), **self.services(status)}
        if isinstance(weights, Mapping):
            services = {**weights, **services}
        with Server(listen, services, self._config.insecure) as server, closing(self):
            log.info("Servers may register at %s.", server.address)
            source = dialable(server.address) if isinstance(weights, Mapping) else weights
            self.start(policy, server.address, source)
            yield server.address

    def on_wait(self, what: str) -> None:
        """Look after the servers, and show that the command is waiting for `what`."""
        if self._servers:
            connections = self._connections()
            for server in self._servers:
                own = [connection for connection in connections if connection.name == server.name]
                server.check(own, self._config.rollout.server_timeout)
            self._start_due()
        self._progress.waiting(what)

    def _start_due(self) -> None:
        """Start each server whose time has come, unless another is starting on one of its GPUs.

        A starting vLLM counts every change in a GPU's free memory as its own, and fails if that memory rises.
        """
        for server in self._servers:
            if server.process is None and time.monotonic() >= server.start_at:
                busy = {gpu for other in self._servers if other.is_starting for gpu in other.gpus}
                if not server.gpus & busy:
                    server.start()

    def _connections(self) -> list[ServerConnection]:
        routers = self._pool.routers.values() if self._pool else ()
        return [connection for router in routers for connection in router.connections]

    def live_connections(self) -> dict[str, ServerConnection]:
        """Return the connections to the servers that answer, by the servers' names."""
        return {connection.name: connection for connection in self._connections() if not connection.lost}

    def close(self) -> None:
        live = self.live_connections()
        for server in self._servers:
            if server.name in live:
                # The pool then treats it like one in rollout.servers, and does not report that it has left.
                live[server.name].seconds_since_registered = None
        children.stop([server.process for server in self._servers if server.process], GRACE_SECONDS)
