"""Servers that join, lag, fall silent and leave. Each is the real service and gate, on a stand-in for vLLM."""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

from bridge.errors import UserError
from bridge.net.rpc import Server, open_channel, start_async_server
from bridge.versions import Version
from rollout import event_loop
from rollout.args import connect_servers
from rollout.client import connection, router
from rollout.client.pool import ServerPool
from rollout.context import request_context
from rollout.server.service import RolloutService
from rollout.server.settings import FrozenModel, ServeSettings
from rollout.server.weights.gate import Gate
from rollout.settings import RolloutSettings
from rollout.v1.rollout_pb2 import RegisterRequest
from rollout.v1.rollout_pb2_grpc import RegistryServiceStub
from tests.support.light_server import Engine
from tests.support.link import Link
from tests.support.simulated_fleet import simulated_servers


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Light(Engine):
    def __init__(self, version, **settings):
        super().__init__()
        self.prompts, self._gate = [], Gate(False)
        follower = None if version is None else SimpleNamespace(problem="")
        self.service = RolloutService(self, self._gate, follower, ServeSettings(**settings))
        self.server, self.address = event_loop.wait(
            start_async_server("127.0.0.1:0", self.service.as_services(), False)
        )
        if version is not None:
            self.hold(version)

    def generate(self, request):
        self.prompts.append(list(request.tokens))
        return super().generate(request)

    def hold(self, number):
        async def swap():
            async with self._gate.swap(Version("this", number)):
                self.version = Version("this", number)

        event_loop.wait(swap())

    def stop(self):
        event_loop.wait(self.server.stop(None))


class Fleet:
    def __init__(self, stack):
        self.stack = stack
        self.pool = connect_servers(RolloutSettings(server_timeout=1.5), {"judge": FrozenModel()})
        self.pool.router.newest = Version("this", 5)
        registry = stack.enter_context(Server("127.0.0.1:0", self.pool.as_services()))
        self.registry = RegistryServiceStub(stack.enter_context(open_channel(registry.address)))

    def join(self, version=5, role="", linked=False, **settings):
        self.stack.callback((server := Light(version, **settings)).stop)
        server.link = linked and self.stack.enter_context(Link(server.address))
        address = (server.link or server).address
        self.registry.Register(RegisterRequest(address=address, role=role, state=server.service.state))
        return server

    def ask(self, count, version=5, tokens=1, group=lambda number: None, model=None):
        async def one(number):
            with request_context(version=Version("this", version), group=group(number)):
                return await self.pool.generate([number], {"max_new_tokens": tokens}, model)

        return event_loop.submit(event_loop.together(map(one, range(count))))


@pytest.fixture
def fleet():
    with ExitStack() as stack:
        yield Fleet(stack)


def test_a_server_that_joins_behind_gets_no_work_until_it_has_the_version(fleet):
    current, late = fleet.join(5), fleet.join(2)
    fleet.ask(8).result(3)  # Sooner than the grace would end.
    assert (len(current.prompts), len(late.prompts)) == (8, 0)
    late.hold(5)
    until(lambda: fleet.pool.router.connections[1].version.number == 5)
    fleet.ask(8).result(60)
    assert len(late.prompts) == 4


def test_a_server_that_reports_an_unpublished_version_takes_no_work_from_the_others(fleet):
    ahead, current = fleet.join(1000), fleet.join(5)
    fleet.pool.router.newest = Version("this", 6)
    asked = fleet.ask(8, version=6)
    until(lambda: len(ahead.prompts) >= 4)
    current.hold(6)
    asked.result(60)
    assert (len(ahead.prompts), len(current.prompts)) == (4, 4)


def test_the_first_server_to_load_a_version_does_not_take_all_the_work(fleet):
    first, second = fleet.join(4), fleet.join(4)
    asked = fleet.ask(8)
    until(lambda: "to load the weights" in (fleet.pool.obstacle() or ""))
    first.hold(5)
    until(lambda: len(first.prompts) == 4)
    time.sleep(0.5)
    second.hold(5)
    asked.result(60)
    assert (len(first.prompts), len(second.prompts)) == (4, 4)


def test_work_does_not_wait_long_for_a_server_that_stays_behind(fleet, monkeypatch):
    monkeypatch.setattr(router, "GRACE_SECONDS", 0.3)
    first, stuck = fleet.join(4), fleet.join(4)
    asked = fleet.ask(8)
    first.hold(5)
    asked.result(20)
    assert (len(first.prompts), stuck.prompts) == (8, [])


def test_a_server_that_reports_nothing_takes_over_from_one_that_stays_behind(fleet, monkeypatch):
    monkeypatch.setattr(router, "GRACE_SECONDS", 0.3)
    with simulated_servers() as [unwatched]:
        unwatched.version = Version("this", 5)
        stuck = fleet.join(-1)
        fleet.registry.Register(RegisterRequest(address=unwatched.address))
        fleet.ask(4).result(20)
    assert (len(unwatched.requests), stuck.prompts) == (4, [])


def test_work_follows_the_devices_and_a_group_stays_together(fleet):
    small, large = fleet.join(), fleet.join(tensor_parallel_size=3)
    fleet.ask(32, tokens=20, group=lambda number: number // 4).result(60)
    assert [sorted(Counter(n // 4 for [n] in each.prompts).values()) for each in (small, large)] == [[4] * 2, [4] * 6]


@pytest.mark.parametrize("fault", ["dead", "frozen", "hung"])
def test_the_requests_of_a_lost_server_go_on_elsewhere_from_their_tokens(fleet, fault):
    lost = fleet.join(linked=True)
    asked = fleet.ask(2, tokens=100)
    until(lambda: fleet.pool.router.connections[0].tokens > 10)
    if fault == "hung":
        event_loop.wait(lost._awake.acquire())
        lost.responds = False
    else:
        lost.stop() if fault == "dead" else lost.link.flowing.clear()
    other = fleet.join()
    generations = asked.result(20)  # gRPC's own pings would take 30 s, and never see a hung engine.
    assert [len(each.tokens) for each in generations] == [100, 100]
    for first, *streamed in other.prompts:
        assert streamed
        assert streamed == generations[first].tokens[: len(streamed)]
    assert len(other.prompts) == 2


def test_requests_stay_on_a_silent_server_that_is_the_only_one(fleet):
    only = fleet.join(linked=True)
    asked = fleet.ask(1, tokens=50)
    until(lambda: only.prompts)
    only.link.flowing.clear()
    until(lambda: "silent for 1.5 s" in (fleet.pool.obstacle() or ""))
    only.link.flowing.set()
    asked.result(60)
    assert len(only.prompts) == 1


def test_a_server_that_has_gone_is_forgotten(fleet, monkeypatch):
    monkeypatch.setattr(router, "FORGET_SECONDS", 0.2)
    fleet.join().stop()
    until(lambda: fleet.pool.obstacle() == "a server to join")


def test_a_frozen_model_is_asked_by_name_and_gets_none_of_the_policys_work(fleet):
    policy, asked = fleet.join(), fleet.ask(2, model="judge")
    until(lambda: fleet.pool.obstacle() == "the model judge: a server to join")
    judge = fleet.join(None, "judge")
    assert [each.weight_versions for each in asked.result(60)] == [(), ()]
    fleet.ask(3).result(60)
    assert (len(policy.prompts), len(judge.prompts)) == (3, 2)
    with pytest.raises(grpc.RpcError, match=r"no \[models.jury\]"):
        fleet.join(None, "jury")
    with pytest.raises(UserError, match="Did you mean judge"):
        asyncio.run(fleet.pool.generate([1], {}, "judg"))


def test_a_run_shows_the_problem_that_a_server_came_with_only_if_it_lasts(monkeypatch):
    server = Light(5)
    server.service._follower = SimpleNamespace(problem="The weight service: Connection refused")
    try:
        shown = []
        for seconds in (600, 0):
            monkeypatch.setattr(connection, "OLD_PROBLEM_SECONDS", seconds)
            pool = ServerPool(timeout=600)
            pool.Register(RegisterRequest(address=server.address, state=server.service.state), None)
            shown.append(pool.obstacle())
        assert shown == [None, f"server {server.address}: The weight service: Connection refused"]
    finally:
        server.stop()
