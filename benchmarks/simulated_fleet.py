"""Simulates many servers in one process. They register, report and stream like real ones, but have no model."""

import asyncio
import random
import sys
from contextlib import suppress
from functools import cache, partial

import grpc

from bridge import WeightClient
from bridge.net.rpc import open_async_channel, start_async_server
from bridge.versions import NO_VERSION, Version, to_wire
from rollout.server.joining import REGISTER_SECONDS, WATCHED_INTERVALS
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import (
    RegistryServiceStub,
    RolloutServiceServicer,
    add_RolloutServiceServicer_to_server,
)


class Fleet(RolloutServiceServicer):
    def __init__(self, vocabulary: int) -> None:
        self.version, self._changed, self._vocabulary = NO_VERSION, asyncio.Event(), vocabulary

    @property
    def state(self) -> wire.ServerState:
        return wire.ServerState(version=to_wire(self.version))

    @cache  # noqa: B019
    def _tokens(self, count: int) -> wire.GenerateResponse:
        tokens = random.choices(range(100, self._vocabulary), k=count)
        return wire.GenerateResponse(tokens=tokens, log_probs=[-random.expovariate(1) for _ in tokens])

    async def Generate(self, request, context):
        length = request.sampling.max_new_tokens
        starts = [0, *range(1, length, request.tokens_per_reply or 8)]
        for start, end in zip(starts, [*starts[1:], length], strict=True):
            span = wire.VersionSpan(version=to_wire(self.version), start=start, end=end)
            finish = wire.FINISH_REASON_STOP if end == length else None
            reply = wire.GenerateResponse(weight_versions=[span], finish_reason=finish)
            reply.MergeFrom(self._tokens(end - start))
            await context.write(reply)

    async def Watch(self, request, context):
        while True:
            changed = self._changed
            await context.write(self.state)
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), 1)

    async def follow(self, trainer: str) -> None:
        """Pull each version from the trainer once, on behalf of all the simulated servers."""
        with WeightClient(trainer) as client:
            while True:
                with suppress(OSError):
                    if state := await asyncio.to_thread(client.pull_if_newer, self.version.number, wait=5):
                        self.version = Version(client.lineage, state["weights_seq_no"])
                        self._changed.set()
                        self._changed = asyncio.Event()
                        continue
                await asyncio.sleep(0.2)

    async def serve(self, trainer: str) -> None:
        services = {"rollout.v1.RolloutService": partial(add_RolloutServiceServicer_to_server, self)}
        server, address = await start_async_server("127.0.0.1:0", services, False)  # noqa: RUF059 - It must stay alive.
        print(address, flush=True)
        registry = RegistryServiceStub(open_async_channel(trainer))
        while True:
            with suppress(grpc.RpcError):
                await registry.Register(wire.RegisterRequest(address=address, state=self.state))
                await asyncio.sleep((WATCHED_INTERVALS - 1) * REGISTER_SECONDS)
            await asyncio.sleep(REGISTER_SECONDS)


async def main(trainer: str, count: int, vocabulary: int) -> None:
    fleet = Fleet(vocabulary)
    await asyncio.gather(fleet.follow(trainer), *(fleet.serve(trainer) for _ in range(count)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
