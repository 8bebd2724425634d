"""Lets the trainer and servers share GPUs. While one side uses them, the other's state is offloaded to the host."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import grpc

from rollout import event_loop
from rollout.client.connection import ServerConnection
from rollout.scheduling.batch_sources import OnWait
from rollout.v1.rollout_pb2 import SleepRequest
from tandem.launch.launcher import Launcher

POLL_SECONDS = 0.02
RENEW_SECONDS = 0.1


async def _keep_asleep(connection: ServerConnection, asleep: set[ServerConnection]) -> None:
    """Keep a server asleep until this is cancelled. The connection is in `asleep` while the server confirms that.

    A call that ends is made again. After a cut, as when this process was suspended, the server waits for that.
    """
    while True:
        call: Any = connection.stub.Sleep(SleepRequest(), metadata=connection.metadata)
        try:
            with suppress(grpc.aio.AioRpcError):
                async for _ in call:
                    asleep.add(connection)
        finally:
            asleep.discard(connection)
            call.cancel()
        await asyncio.sleep(RENEW_SECONDS)


@dataclass
class Colocation:
    """Hands the GPUs back and forth. If no server is colocated, it does nothing."""

    launcher: Launcher

    move_trainer: Callable[[str], None]
    """Moves the trainer's state to one of JAX's kinds of memory."""

    @property
    def _colocated(self) -> list[str]:
        """The names of the servers that sleep while the trainer uses the GPUs."""
        return [server.name for server in self.launcher.placement.servers if server.settings.colocate]

    @property
    def _neighbours(self) -> set[str]:
        """The names of the colocated servers, and of any other server on their GPUs or on the trainer's."""
        placement = self.launcher.placement
        colocated_gpus = (server.gpus for server in placement.servers if server.settings.colocate)
        gpus = placement.trainer_gpus.union(*colocated_gpus)
        return {server.name for server in placement.servers if server.settings.colocate or server.gpus & gpus}

    def offload_trainer(self) -> None:
        if self._colocated:
            self.move_trainer("pinned_host")

    @contextmanager
    def trainer_on_gpus(self, on_wait: OnWait) -> Iterator[None]:
        """Put the colocated servers to sleep, and give the trainer the GPUs until the block ends.

        Nothing moves while a server on those GPUs is starting, because vLLM measures their free memory then.
        """
        if not self._colocated:
            yield
            return
        asleep: set[ServerConnection] = set()
        asked: set[ServerConnection] = set()
        with ExitStack() as stack:
            while True:
                on_wait("the servers that share the trainer's devices to sleep")
                live = self.launcher.live_connections()
                if live.keys() >= self._neighbours:
                    connections = [live[name] for name in self._colocated]
                    if asleep.issuperset(connections):
                        break
                    for connection in connections:
                        if connection not in asked:
                            asked.add(connection)
                            stack.enter_context(event_loop.running(_keep_asleep(connection, asleep)))
                time.sleep(POLL_SECONDS)
            self.move_trainer("device")
            yield
            self.offload_trainer()
