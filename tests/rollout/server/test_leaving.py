"""A server that is told to stop. The service and the client are real, and `tests/e2e/test_leaving.py` has real vLLM."""

import asyncio
import logging
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import pytest

from bridge.net.rpc import Server
from bridge.versions import Version, to_wire
from rollout import event_loop
from rollout.client import connection, router
from rollout.client.pool import ServerPool
from rollout.context import request_context
from rollout.server import leaving
from rollout.server.joining import Membership
from rollout.server.service import RolloutService
from rollout.server.settings import ServeSettings
from rollout.server.weights.gate import Gate
from rollout.v1 import rollout_pb2 as wire
from tests.rollout.client.test_router import Light, until
from tests.support import light_server
from tests.support.link import Link
from tests.support.processes import Command

VERSION = Version("this", 5)
GATHERED = [50, 51, 52, 53]


def reply_with(tokens, start, **fields):
    span = wire.VersionSpan(version=to_wire(VERSION), start=start, end=start + len(tokens))
    return wire.GenerateResponse(tokens=tokens, log_probs=[-t for t in tokens], weight_versions=[span], **fields)


class Gathering(Light):
    """It sends the first token of `GATHERED`, and the others only when it is aborted. It never finishes a score."""

    def __init__(self):
        super().__init__(VERSION.number)
        self.aborted = asyncio.Event()

    async def generate(self, request):
        self.prompts.append(list(request.tokens))
        yield reply_with(GATHERED[:1], 0)
        await self.aborted.wait()
        yield reply_with(GATHERED[1:], 1, finish_reason=wire.FINISH_REASON_ABORT)

    async def score(self, tokens, start):
        self.prompts.append(tokens)
        await asyncio.Event().wait()

    def abort_requests(self):
        self.aborted.set()


class Staying(Light):
    async def score(self, tokens, start):
        return wire.ScoreResponse(log_probs=[-1])


def ask(pool, count, tokens=7, version=VERSION):
    async def one(number):
        with request_context(version=version, group=number % 2):
            return await pool.generate([number], {"max_new_tokens": tokens})

    return event_loop.submit(event_loop.together(map(one, range(count))))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


@pytest.fixture(params=["dialled", "outbound"])
def run(request, monkeypatch, caplog):
    """A pool whose only server is `leaver`, until `add_stayer` is called. Nothing may count as a failure."""
    monkeypatch.setattr(leaving, "HAND_BACK_SECONDS", 60)
    pool, leaver, stayer = ServerPool(timeout=600), Gathering(), Staying(VERSION.number)
    with ExitStack() as stack:
        stack.callback(leaver.stop)
        stack.callback(stayer.stop)
        registry = stack.enter_context(Server("127.0.0.1:0", pool.as_services()))
        settings = ServeSettings(listen=leaver.address if request.param == "dialled" else None)
        membership = Membership(registry.address, leaver.address, leaver.service, settings)
        stack.enter_context(event_loop.running(membership.run()))
        until(lambda: pool.router.connections and pool.router.connections[0].state)
        [link] = pool.router.connections
        assert bool(link.tunnel) == (request.param == "outbound")

        def leave():
            event_loop.wait(leaver.service.leave())
            event_loop.wait(membership.leave())
            event_loop.wait(leaver.server.stop(60))

        def add_stayer():
            pool.router.join(stayer.address, stayer.service.state)

        yield SimpleNamespace(pool=pool, leaver=leaver, stayer=stayer, link=link, leave=leave, add_stayer=add_stayer)
    assert (link.failures, warnings_in(caplog)) == (0, [])


def test_requests_continue_elsewhere_from_all_the_tokens_that_were_sampled(run):
    asked = ask(run.pool, 40)
    until(lambda: run.link.tokens == 40)
    run.add_stayer()
    run.leave()
    for response in asked.result(60):
        assert (response.tokens[:4], response.log_probs[:4]) == (GATHERED, [-50, -51, -52, -53])
        assert (len(response.tokens), response.finish_reason) == (7, "length")
    assert sorted(run.stayer.prompts) == [[number, *GATHERED] for number in range(40)]
    assert len(run.leaver.prompts) == 40


def test_a_leaving_server_gets_no_more_work_and_is_not_ready(run):
    run.leaver.service._follower.refusal = ""
    assert run.leaver.service.is_ready
    event_loop.wait(run.leaver.service.leave())
    assert not run.leaver.service.is_ready
    until(lambda: run.link.state.leaving)
    assert not run.link.accepts(VERSION)
    run.add_stayer()
    ask(run.pool, 4).result(60)
    assert run.leaver.prompts == []


def test_requests_that_wait_for_a_swap_and_scores_are_handed_back_at_once(run):
    swap = run.leaver._gate.swap(Version("this", 6))
    scored = event_loop.submit(run.pool.score(wire.ScoreRequest(tokens=[1, 2], start=1)))
    until(lambda: run.leaver.prompts)
    run.leaver._gate._locks = 0  # So that the swap begins while the score is still running.
    event_loop.wait(swap.__aenter__())
    asked = ask(run.pool, 2)
    until(lambda: run.leaver.service._departure._calls == 3)
    run.add_stayer()
    run.leave()
    assert [len(response.tokens) for response in asked.result(30)] == [7, 7]
    assert scored.result(30).log_probs == [-1]


def test_an_engine_that_gets_the_signal_first_causes_no_failure(run, monkeypatch):
    monkeypatch.setattr(leaving, "SIGNAL_LAG_SECONDS", 60)
    asked = ask(run.pool, 1)
    until(lambda: run.link.tokens)
    run.add_stayer()

    async def abort():
        run.leaver.abort_requests()
        await asyncio.sleep(0.05)

    event_loop.wait(abort())
    run.leave()
    assert asked.result(60)[0].tokens[:4] == GATHERED


def test_a_sleeping_server_does_not_take_the_gpu_back_when_it_leaves():
    async def run():
        engine = light_server.Engine()
        service = RolloutService(engine, Gate(drain=False), None, ServeSettings(colocate=True))
        replies = asyncio.Queue()
        context = SimpleNamespace(write=replies.put, abort=AsyncMock())
        sleeps = asyncio.create_task(service.handle_sleeps())
        call = asyncio.create_task(service.Sleep(wire.SleepRequest(), context))
        await replies.get()
        await service.leave()
        await asyncio.wait_for(call, 60)
        assert context.abort.call_args.args[0] == grpc.StatusCode.UNAVAILABLE
        await asyncio.wait([sleeps], timeout=0.05)
        assert engine.asleep

    asyncio.run(run())


@pytest.fixture
def listed():
    with ExitStack() as stack:
        leaver, stayer = Gathering(), Staying(VERSION.number)
        stack.callback(leaver.stop)
        stack.callback(stayer.stop)
        yield leaver, stayer


def test_an_abort_without_a_signal_is_still_a_failure(listed, monkeypatch, caplog):
    monkeypatch.setattr(leaving, "SIGNAL_LAG_SECONDS", 0.01)
    aborting, _ = listed
    aborting.abort_requests()
    ask(ServerPool([aborting.address]), 1).result(60)
    assert "It aborted the request." in warnings_in(caplog)[0]


def test_requests_move_on_if_the_machine_vanishes_before_it_has_handed_them_back(listed, monkeypatch):
    monkeypatch.setattr(connection, "HAND_BACK_SECONDS", 0.2)
    leaver, stayer = listed
    with Link(leaver.address) as wire_to_leaver:
        pool = ServerPool([wire_to_leaver.address], timeout=0.2)
        asked = ask(pool, 1)
        [link] = pool.router.connections
        until(lambda: link.tokens)
        leaver.abort_requests = lambda: None
        with event_loop.running(leaver.service.leave()):
            until(lambda: link.is_leaving)
            wire_to_leaver.flowing.clear()
            pool.router.join(stayer.address, stayer.service.state)
            assert asked.result(15)[0].tokens[0] == GATHERED[0]  # Sooner than gRPC's pings would fail.
    assert stayer.prompts[0] == [0, GATHERED[0]]


def test_behind_a_load_balancer_a_request_continues_over_a_new_connection(listed, monkeypatch, caplog):
    monkeypatch.setattr(router, "BALANCER_CONNECTIONS", 1)
    leaver, stayer = listed
    pool = ServerPool([leaver.address], balanced=True)
    asked = ask(pool, 3)
    [link] = pool.router.connections
    until(lambda: link.tokens == 3)
    link.address = stayer.address  # As the balancer would choose for the next connection.
    event_loop.wait(leaver.service.leave())
    assert [response.tokens[:4] for response in asked.result(60)] == [GATHERED] * 3
    assert (len(leaver.prompts), warnings_in(caplog)) == (3, [])


STUCK = """
import asyncio, signal, time
from rollout.server import leaving

async def serve():
    leaving.EXIT_SECONDS = 0.1
    stop = leaving.stop_on_signals()
    signal.raise_signal(signal.SIGTERM)
    await stop.wait()
    time.sleep(3600)

asyncio.run(serve())
"""


@pytest.mark.slow
def test_a_server_that_is_stuck_after_the_signal_exits_anyway():
    subprocess.run([sys.executable, "-c", STUCK], check=True, timeout=120)


@pytest.mark.slow
def test_sigterm_ends_the_process_although_its_source_never_answers(listed, tiny, tmp_path, caplog):
    _, stayer = listed
    pool = ServerPool(timeout=600)
    with Server("127.0.0.1:0", pool.as_services()) as registry, socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ["--weights", f"127.0.0.1:{silent.getsockname()[1]}", "--trainer", registry.address]
        program = light_server.write_program(tmp_path)
        with Command(tmp_path / "serve.log", "serve", tiny(), *flags, program=program) as command:
            command.wait_for("Taking work from")
            [link] = pool.router.connections
            asked = ask(pool, 1, tokens=100_000, version=None)
            until(lambda: link.tokens)
            pool.router.join(stayer.address, stayer.service.state)
            command.process.terminate()
            command.finish(0)
            until(lambda: stayer.prompts)
            asked.cancel()
    assert len(stayer.prompts[0]) == 1 + link.tokens
    assert (link.failures, warnings_in(caplog)) == (0, [])
