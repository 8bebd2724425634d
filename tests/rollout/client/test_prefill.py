"""Who is asked what, when servers have phases. Each is the real service and gate, on a stand-in for vLLM."""

import asyncio
from contextlib import ExitStack

import pytest

from bridge.errors import UserError
from bridge.versions import Version, from_wire, to_wire
from rollout import event_loop
from rollout.client import prefill
from rollout.client.pool import ServerPool
from rollout.server import joining
from rollout.server.errors import ContextExceeded, Unsupported
from rollout.server.settings import ServeSettings
from rollout.v1 import rollout_pb2 as wire
from tests.rollout.client.test_outbound import Trainer
from tests.rollout.client.test_router import Light, until

PROMPT = list(range(1, 21))


class Phased(Light):
    """`prompts` has only those that it generated for. Each half of a handover first awaits `before`."""

    def __init__(self, version=5, **settings):
        super().__init__(version, **settings)
        self.handovers, self.cached, self.result = [], set(), wire.CACHE_RESULT_LOADED

    async def before(self):
        pass

    async def generate(self, request):
        if request.WhichOneof("handover"):
            self.handovers.append(list(request.tokens))
            await self.before()
            yield self._hand_over(request)
            return
        computed = 1 if (self.version, *request.tokens) in self.cached else len(request.tokens)
        async for reply in super().generate(request):
            reply.computed_prompt_tokens, computed = computed, 0
            yield reply

    def _hand_over(self, request):
        if request.prefill:
            cache = wire.PromptCache(version=to_wire(self.version))
            return wire.GenerateResponse(cache=cache, computed_prompt_tokens=len(request.tokens))
        if from_wire(request.load_cache.version) != self.version:
            return wire.GenerateResponse(cache_result=wire.CACHE_RESULT_OTHER_VERSION)
        if self.result == wire.CACHE_RESULT_LOADED:
            self.cached.add((self.version, *request.tokens))
        return wire.GenerateResponse(cache_result=self.result)

    async def swap(self, number):
        async with self._gate.swap(Version("this", number)):
            self.version = Version("this", number)


class Fleet(Trainer):
    def add(self, phase, version=5, **settings):
        """Start an outbound server, and wait until it has joined."""
        known = len(self.pool.router.connections)
        server = Phased(version, phase=phase, **settings)
        self.stack.callback(server.stop)
        membership = joining.Membership(self.address, server.address, server.service, ServeSettings())
        self.stack.enter_context(event_loop.running(membership.run()))
        until(lambda: len(self.pool.router.connections) > known)
        server.connection = self.pool.router.connections[-1]
        return server

    def list(self, *phases):
        """Start servers, and replace the pool by one that dials them."""
        servers = [Phased(phase=phase) for phase in phases]
        for server in servers:
            self.stack.callback(server.stop)
        self.pool = ServerPool([server.address for server in servers], timeout=600)
        self.pool.router.newest = Version("this", 5)
        return servers

    def sample(self, size=4, group=0):
        """Sample a group, and return how many prompt tokens the prefill and the decode servers computed."""
        for request in [self.ask(PROMPT, group=group) for _ in range(size)]:
            assert len(request.result(60).tokens) == 3
        return tuple(self.pool.prefiller.take_metrics().values())


@pytest.fixture
def fleet():
    with ExitStack() as stack:
        yield Fleet(stack)


@pytest.mark.parametrize("outbound", [True, False])
def test_a_groups_prompt_is_computed_once_and_only_the_decode_server_generates(fleet, outbound):
    prefills, decodes = map(fleet.add, ("prefill", "decode")) if outbound else fleet.list("prefill", "decode")
    assert fleet.sample() == (20, 4)
    assert fleet.sample(size=1) == (0, 1)  # A late member of the group.
    assert (prefills.handovers, prefills.prompts) == ([PROMPT], [])
    assert (decodes.handovers, decodes.prompts) == ([PROMPT], [PROMPT] * 5)


def test_a_server_without_a_phase_gets_no_handover_and_adds_no_metric(fleet):
    plain = fleet.add(None)
    assert fleet.sample() == ()
    prefills = fleet.add("prefill")
    assert fleet.sample(group=1) == (0, 0)
    assert plain.handovers == prefills.handovers == prefills.prompts == []


def test_prefill_servers_alone_wait_for_a_decode_server(fleet):
    fleet.add("prefill")
    request = fleet.ask(PROMPT)
    assert fleet.pool.obstacle() == "a decode server to join"
    fleet.add("decode")
    assert len(request.result(60).tokens) == 3


@pytest.mark.parametrize("obstacle", ["absent", "asleep", "older", "newer", "other link"])
def test_a_decode_server_computes_the_prompt_if_no_prefill_server_can(fleet, monkeypatch, caplog, obstacle):
    monkeypatch.setattr(prefill, "GRACE_SECONDS", 0.05)
    decodes = fleet.add("decode")
    if obstacle != "absent":
        settings = {"older": {"version": 4}, "newer": {"version": 6}, "other link": {"quantization": "fp8"}}
        prefills = fleet.add("prefill", **settings.get(obstacle, {}))
    if obstacle == "asleep":
        prefills.asleep = True
        until(lambda: prefills.connection.unavailable)
    assert fleet.sample() == (0, 80)
    assert decodes.handovers == []
    assert ("no prefill server fits it" in caplog.text) == (obstacle == "other link")


@pytest.mark.parametrize("half", ["prefill", "decode"])
def test_a_handover_that_hangs_ends_when_the_prefill_server_falls_silent(fleet, half):
    servers = {phase: fleet.add(phase) for phase in ("prefill", "decode")}

    async def freeze():
        servers["prefill"].responds = False
        servers["prefill"].connection.seconds_silent = 10**6
        await asyncio.Event().wait()

    servers[half].before = freeze
    assert fleet.sample()[1] == 80
    assert servers["prefill"].connection.load == 0


@pytest.mark.parametrize("fault", ["failed", "refused", "slow"])
def test_after_a_failed_handover_the_pair_is_left_alone_for_a_while(fleet, monkeypatch, caplog, fault):
    prefills, decodes = map(fleet.add, ("prefill", "decode"))

    async def refuse():
        raise UserError("The cache is of another prompt.")

    async def hurry():  # It applies from the next call on, which is the decode server's.
        monkeypatch.setattr(prefill, "CALL_SECONDS", 0)

    decodes.result = wire.CACHE_RESULT_FAILED
    decodes.before = {"refused": refuse, "slow": asyncio.Event().wait}.get(fault, decodes.before)
    if fault == "slow":
        prefills.before = hurry
    assert fleet.sample()[1] == 80
    assert fleet.sample(group=1) == (0, 80)
    assert len(prefills.handovers) == 1
    assert "will not use prefill server" in caplog.text
    assert not decodes.connection.failure


@pytest.mark.parametrize("half", ["prefill", "decode"])
def test_a_prompt_that_is_too_long_costs_later_prompts_no_handover(fleet, half):
    servers = {phase: fleet.add(phase) for phase in ("prefill", "decode")}

    async def refuse():
        raise ContextExceeded("The prompt has 20 tokens.")

    servers[half].before = refuse
    assert fleet.sample()[1] == 80
    assert len(servers[half].handovers) == 1
    del servers[half].before
    assert fleet.sample(group=1) == (20, 4)


def test_a_request_that_a_decode_server_rules_out_waits_for_another_server(fleet):
    async def refuse(request):
        raise Unsupported("Routing replay does not work.")
        yield

    fleet.add("decode").generate = refuse
    request = fleet.ask(PROMPT)
    until(lambda: request.done() or "Routing replay" in (fleet.pool.obstacle() or ""))
    fleet.add(None)
    assert len(request.result(60).tokens) == 3


def test_a_swap_between_the_halves_makes_a_new_cache_under_the_new_version(fleet):
    prefills, decodes = map(fleet.add, ("prefill", "decode"))

    async def swap_both():
        del decodes.before
        await prefills.swap(6)
        await decodes.swap(6)
        while decodes.connection.version.number != 6:
            await asyncio.sleep(0.01)

    decodes.before = swap_both
    assert fleet.sample() == (40, 4)
    assert decodes.cached == {(Version("this", 6), *PROMPT)}


def test_a_cancelled_request_does_not_take_the_handover_from_its_group(fleet):
    prefills, _ = map(fleet.add, ("prefill", "decode"))
    may_finish = asyncio.Event()
    prefills.before = may_finish.wait
    first = fleet.ask(PROMPT, group=0)
    until(lambda: prefills.handovers)
    first.cancel()
    until(lambda: not fleet.pool.router.load)
    event_loop.wait(_set(may_finish))
    assert fleet.sample() == (20, 4)


async def _set(event):
    event.set()


def test_servers_that_hold_no_version_are_paired_only_if_they_started_with_the_same_weights():
    def state(weights, number=-1):
        return wire.ServerState(version={"number": number}, model={"weights": weights})

    assert prefill._can_pair(state("a"), state("a"))
    assert not prefill._can_pair(state("a"), state("b"))
    assert not prefill._can_pair(state(""), state(""))
    assert prefill._can_pair(state("a", 3), state("b", 3))
