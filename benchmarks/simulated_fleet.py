"""Simulates many servers in one process. They join, report and stream like real ones, but have no model.

SIGUSR1 makes them stop answering requests, or start again.
"""

import argparse
import asyncio
import random
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import grpc

from bridge.net.rpc import Services, open_async_channel, start_async_server
from bridge.sync.weight_source import LONG_POLL_SECONDS
from bridge.v1 import weights_pb2
from bridge.v1.weights_pb2_grpc import WeightServiceStub
from bridge.versions import NO_VERSION, Version, from_wire, to_wire
from rollout.server.joining import LOOPBACK, Membership
from rollout.server.settings import ServeSettings
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceServicer, add_RolloutServiceServicer_to_server
from rollout.workers.host import max_connections

VOCABULARY = 49152


@cache
def _tokens(count: int) -> wire.GenerateResponse:
    tokens = random.choices(range(100, VOCABULARY), k=count)
    return wire.GenerateResponse(tokens=tokens, log_probs=[-random.expovariate(1) for _ in tokens])


class Simulated(RolloutServiceServicer):
    """Stands in for one server's `RolloutService`. It answers requests while `working` is set."""

    is_refused = is_watched = is_leaving = False

    def __init__(self, working: asyncio.Event) -> None:
        self._working = working
        self._version = NO_VERSION
        self._changed = asyncio.Event()

    @property
    def state(self) -> wire.ServerState:
        return wire.ServerState(version=to_wire(self._version))

    def hold(self, version: Version) -> None:
        self._version = version
        self._changed.set()
        self._changed = asyncio.Event()

    def record_joined(self) -> None:
        """`Membership` reports joins and cuts. A simulated server has no use for them."""

    record_cut = record_joined

    def as_services(self) -> Services:
        return {"rollout.v1.RolloutService": partial(add_RolloutServiceServicer_to_server, self)}

    async def Generate(self, request, context):
        await self._working.wait()
        length = request.sampling.max_new_tokens
        starts = [0, *range(1, length, request.tokens_per_reply or 8)]
        for start, end in zip(starts, [*starts[1:], length], strict=True):
            span = wire.VersionSpan(version=to_wire(self._version), start=start, end=end)
            finish = wire.FINISH_REASON_STOP if end == length else None
            reply = wire.GenerateResponse(weight_versions=[span], finish_reason=finish)
            reply.MergeFrom(_tokens(end - start))
            await context.write(reply)
            await asyncio.sleep(0)  # As with a real engine, each reply is ready at a moment of its own.

    async def Watch(self, request, context):
        self.is_watched = True
        while True:
            changed = self._changed
            await context.write(self.state)
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), 1)

    async def join(self, trainer: str, kind: str) -> None:
        address = None
        if kind == "dialled":
            self._listener, address = await start_async_server(LOOPBACK, self.as_services(), False)
        print(address, flush=True)
        await Membership(trainer, address, self, ServeSettings(listen=address)).run()


async def follow(trainer: str, servers: Sequence[Simulated]) -> None:
    """Pull each version as a delta over a connection of its own, discard it, and let `servers` hold it."""
    stub = WeightServiceStub(open_async_channel(trainer))
    request = weights_pb2.PullIfNewerRequest(wait_seconds=LONG_POLL_SECONDS, accept_patches=True, accept_batches=True)
    while True:
        manifest = weights_pb2.Manifest()
        try:
            async for reply in stub.PullIfNewer(request):
                manifest.MergeFrom(reply.manifest)
        except grpc.RpcError:
            await asyncio.sleep(0.5)
            continue
        if manifest.entries:
            request.held.CopyFrom(manifest.version)
            request.held_digests[:] = [entry.digest for entry in manifest.entries]
            for server in servers:
                server.hold(from_wire(manifest.version))


async def main(trainer: str, count: int, kind: str, each_pulls: bool) -> None:
    working = asyncio.Event()
    working.set()
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGUSR1, lambda: working.clear() if working.is_set() else working.set()
    )
    servers = [Simulated(working) for _ in range(count)]
    pulls = [follow(trainer, [server]) for server in servers] if each_pulls else [follow(trainer, servers)]
    await asyncio.gather(*pulls, *(server.join(trainer, kind) for server in servers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer")
    parser.add_argument("count", type=int)
    parser.add_argument("kind", choices=["dialled", "outbound"])
    parser.add_argument("--each-pulls", action="store_true", help="Otherwise one pull stands for all the servers.")
    max_connections()
    asyncio.run(main(**vars(parser.parse_args())))
