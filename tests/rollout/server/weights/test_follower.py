"""A real follower, engine and weight service, around a vLLM that only records its calls."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np

from bridge import WeightStore, serve_weights
from bridge.hf.model_folder import ModelFolder
from bridge.versions import Version
from rollout.server.engine import Engine
from rollout.server.weights.follower import Follower
from rollout.server.weights.gate import Gate
from tests.support.models import weights_of
from tests.support.states import nudged, state


@asynccontextmanager
async def following(model, drafts=False):
    llm, store, gate = AsyncMock(), WeightStore(), Gate(drain=False)
    llm.vllm_config.speculative_config = llm.vllm_config.model_config.quantization = None
    with serve_weights(store, "127.0.0.1:0") as server:
        engine = Engine(llm, rounds_float32=True)
        follower = Follower(engine, gate, ModelFolder(model), server.address, 0, drafts)
        task = asyncio.create_task(follower.run())
        try:
            async with asyncio.timeout(60):
                yield SimpleNamespace(llm=llm, store=store, gate=gate, engine=engine, follower=follower)
        finally:
            task.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def transfers_and_wakes(llm):
    events = []
    for name, arguments, _ in llm.mock_calls:
        if name == "update_weights":
            events.append("reload" if arguments[0].update_info["reload"] else "patch")
        elif name in ("wake_up", "resume_generation"):
            events.append("allocate" if arguments else "generate")
    return events


async def load_version_1(server, model):
    server.store.push(first := nudged(state(0, **weights_of(model))))
    await until(lambda: server.gate.version.number == 1)
    server.llm.reset_mock()
    return first


def test_a_version_that_would_be_rounded_is_refused_with_advice(tiny):
    async def run():
        async with following(tiny()) as server:
            server.store.push(state(0, **{n: array.astype(np.float32) for n, array in weights_of(tiny()).items()}))
            await until(lambda: server.follower.problem)
            assert "Version 0 is refused. It is in float32" in server.follower.problem
            assert (server.gate.version.number, transfers_and_wakes(server.llm)) == (-1, [])

    asyncio.run(run())


def test_a_version_that_arrives_during_a_sleep_costs_one_transfer(tiny):
    async def run():
        async with following(tiny()) as server:
            first = await load_version_1(server, tiny())
            async with server.follower.sleeping():
                server.store.push(nudged(first))
                await until(lambda: server.gate._swap_due)
            await until(lambda: server.gate.version.number == 2)
            assert transfers_and_wakes(server.llm) == ["allocate", "reload", "generate"]

    asyncio.run(run())


def test_weights_that_were_read_while_a_pull_wrote_them_are_patched_before_generation_resumes(tiny):
    async def run():
        async with following(tiny()) as server:
            first = await load_version_1(server, tiny())

            async def pull_meanwhile(_):
                server.llm.update_weights.side_effect = None
                server.store.push(nudged(first))
                await until(lambda: server.gate._swap_due)

            server.llm.update_weights.side_effect = pull_meanwhile
            async with server.follower.sleeping():
                pass
            await until(lambda: server.gate.version.number == 2)
            assert transfers_and_wakes(server.llm) == ["allocate", "reload", "patch", "generate"]

    asyncio.run(run())


def test_a_request_cannot_hold_back_the_swap_that_would_wake_the_engine(tiny):
    async def run():
        async with following(tiny()) as server:
            first = await load_version_1(server, tiny())

            async def score():
                async with server.gate.request(None, True, 0):
                    await until(lambda: not server.engine.asleep)
                    return server.gate.version

            async with server.follower.sleeping():
                request = asyncio.create_task(score())
                server.store.push(nudged(first))
                await until(lambda: server.gate._swap_due)
            assert await request == Version(server.store.lineage, 2)

    asyncio.run(run())
