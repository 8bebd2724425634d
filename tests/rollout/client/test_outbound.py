"""Servers that only dial out. Each is the real service and gate, on a stand-in for vLLM."""

import asyncio
import queue
import threading
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from bridge import WeightStore, serve_weights
from bridge.net import tunnel
from bridge.net.rpc import Server, open_channel
from bridge.v1.tunnel_pb2 import CallStatus, Frame, Packet
from bridge.versions import Version
from rollout import event_loop
from rollout.args import connect_servers
from rollout.client import router
from rollout.client.request import PromptTooLong
from rollout.context import request_context
from rollout.server import joining, service
from rollout.server.errors import ContextExceeded
from rollout.server.settings import FrozenModel, ServeSettings
from rollout.settings import RolloutSettings
from rollout.v1 import rollout_pb2 as wire
from tandem.launch.colocation import _keep_asleep
from tests.rollout.client.test_router import Light, until
from tests.support.link import Link


class Outbound(Light):
    """A prompt that starts with 999 is too long. `running` counts the requests that its engine is generating."""

    running = sleeps = 0

    @asynccontextmanager
    async def sleeping(self):
        self.sleeps += 1
        async with super().sleeping():
            yield

    async def generate(self, request):
        if request.tokens[0] == 999:
            raise ContextExceeded("The prompt is too long.")
        self.running += 1
        try:
            async for reply in super().generate(request):
                yield reply
        finally:
            self.running -= 1

    async def score(self, tokens, start):
        return wire.ScoreResponse(log_probs=[-token for token in tokens[start:]])


class Trainer:
    def __init__(self, stack):
        self.stack = stack
        self.pool = connect_servers(RolloutSettings(server_timeout=600), {"judge": FrozenModel()})
        self.pool.router.newest = Version("this", 5)
        self.address = stack.enter_context(Server("127.0.0.1:0", self.pool.as_services())).address

    def start_server(self, address=None, version=5, **settings):
        """It dials through a link of its own."""
        server = Outbound(version, **settings)
        self.stack.callback(server.stop)
        server.link = self.stack.enter_context(Link(address or self.address))
        server.membership = joining.Membership(
            server.link.address, server.address, server.service, ServeSettings(**settings)
        )
        self.stack.enter_context(event_loop.running(server.membership.run()))
        return server

    def join(self, version=5, **settings):
        connections = self.pool.routers[settings.get("role", "")]
        known = len(connections.connections)
        server = self.start_server(version=version, **settings)
        until(lambda: len(connections.connections) > known)
        server.connection = connections.connections[-1]
        return server

    def ask(self, prompt=(1,), tokens=3, group=None, model=None, **params):
        async def one():
            with request_context(version=Version("this", 5), group=group):
                return await self.pool.generate(prompt, {"max_new_tokens": tokens, **params}, model)

        future = event_loop.submit(one())
        self.stack.callback(future.cancel)
        return future

    def open_by_hand(self, server_id="a" * 32, **greeting):
        """Return a function that sends a packet, the packets that arrive, and the stream."""
        request = wire.RegisterRequest(**{"id": server_id, "host": "byhand"} | greeting)
        request.state.version.lineage, request.state.version.number = "this", 5
        outgoing = queue.SimpleQueue()
        outgoing.put(Packet(greeting=request.SerializeToString()).SerializeToString())
        channel = self.stack.enter_context(open_channel(self.address))
        self.stack.callback(outgoing.put, None)
        stream = channel.stream_stream(tunnel.OPEN)(iter(outgoing.get, None), timeout=60)
        return SimpleNamespace(send=outgoing.put, packets=map(Packet.FromString, stream), stream=stream)


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(joining, "REGISTER_SECONDS", 0.05)
    with ExitStack() as stack:
        yield Trainer(stack)


def test_an_outbound_server_answers_as_a_dialled_one_does(trainer):
    server = trainer.join()
    server.stop()  # Its listener is not needed.
    through_tunnel = trainer.ask(tokens=10, seed=7).result(60)
    dialled = Light(5)
    trainer.stack.callback(dialled.stop)
    trainer.pool = connect_servers(RolloutSettings(servers=[dialled.address]), {})
    directly = trainer.ask(tokens=10, seed=7).result(60)
    assert len(directly.tokens) == 10
    assert (through_tunnel, through_tunnel.weight_versions) == (directly, directly.weight_versions)


def test_a_frozen_model_scores_and_generates_under_its_role(trainer):
    policy, judge = trainer.join(), trainer.join(None, role="judge")
    tokens = range(100_000)  # The request and the reply both take several packets.
    scored = event_loop.wait(trainer.pool.frozen["judge"].score(wire.ScoreRequest(tokens=tokens, start=1)))
    assert list(scored.log_probs) == [-token for token in tokens[1:]]
    trainer.ask(model="judge").result(60)
    assert (policy.prompts, judge.prompts) == ([], [[1]])


def test_a_refused_request_keeps_its_reason(trainer):
    trainer.join()
    with pytest.raises(PromptTooLong, match="The prompt is too long"):
        trainer.ask([999]).result(60)


def test_cancelling_a_request_stops_only_its_generation(trainer):
    server = trainer.join()
    cancelled, _ = trainer.ask(tokens=10**6), trainer.ask(tokens=10**6)
    until(lambda: server.running == 2)
    cancelled.cancel()
    until(lambda: server.running == 1)
    assert len(trainer.ask().result(60).tokens) == 3
    assert server.running == 1


def test_a_server_sleeps_for_as_long_as_the_call_lasts(trainer):
    server = trainer.join(None, colocate=True)

    async def keep_asleep():
        async for _ in server.connection.stub.Sleep(wire.SleepRequest()):
            pass

    with event_loop.running(server.service.handle_sleeps()):
        with event_loop.running(keep_asleep()):
            until(lambda: server.connection.unavailable == "It is asleep.")
        until(lambda: not server.connection.unavailable)


def test_a_cut_does_not_wake_a_server_while_the_trainer_has_the_gpu(trainer, monkeypatch):
    monkeypatch.setattr(service, "RENEW_SLEEP_SECONDS", 600)
    server, asleep = trainer.join(None, colocate=True), set()
    with event_loop.running(server.service.handle_sleeps()):
        with event_loop.running(_keep_asleep(server.connection, asleep)):
            until(lambda: asleep)
            before = server.connection.tunnel.tunnel
            server.link.cut()
            until(lambda: server.connection.tunnel.tunnel not in (None, before) and asleep)
            assert (server.asleep, server.sleeps) == (True, 1)
        until(lambda: not server.asleep)


def test_a_server_wakes_after_a_cut_if_the_trainer_does_not_ask_again(trainer, monkeypatch):
    monkeypatch.setattr(service, "RENEW_SLEEP_SECONDS", 0.05)
    server = trainer.join(None, colocate=True)

    async def ask_once():
        await anext(server.connection.stub.Sleep(wire.SleepRequest()))

    with event_loop.running(server.service.handle_sleeps()):
        event_loop.wait(ask_once())
        assert server.asleep
        server.link.cut()
        until(lambda: not server.asleep)


@pytest.mark.parametrize("fault", ["dead", "frozen", "hung"])
def test_the_requests_of_a_lost_server_go_on_elsewhere_from_their_tokens(trainer, fault):
    lost = trainer.join()
    asked = trainer.ask(tokens=60)
    until(lambda: lost.connection.tokens > 2)
    if fault == "hung":
        event_loop.wait(lost._awake.acquire())
        lost.responds = False
    else:
        lost.link.go_down() if fault == "dead" else lost.link.flowing.clear()
    other = trainer.join()
    until(lambda: lost.connection.seconds_silent > 0.1)
    lost.connection.timeout_factor = 0
    tokens = asked.result(20).tokens  # gRPC's own pings would take 30 s, and never see a hung engine.
    [[_, *streamed]] = other.prompts
    assert (len(tokens), streamed) == (60, tokens[: len(streamed)])
    assert len(streamed) > 2


def test_after_a_cut_a_server_is_the_same_server_and_keeps_its_groups(trainer):
    _, second = trainer.join(name="twin"), trainer.join(name="twin")
    connections = trainer.pool.router.connections
    assert len({each.address for each in connections}) == 2
    busy = trainer.ask(tokens=10**6)
    until(lambda: connections[0].load)
    trainer.ask([2], group="g").result(60)
    busy.cancel()
    before = second.connection.tunnel.tunnel
    second.link.cut()
    until(lambda: second.connection.tunnel.tunnel not in (None, before))
    tokens_before = second.connection.tokens
    until(lambda: second.service.is_watched and second.connection.seconds_silent == 0 and not second.connection.lost)
    trainer.ask([3], group="g").result(60)
    assert second.prompts == [[2], [3]]
    assert trainer.pool.router.connections == connections
    assert second.connection.tokens == tokens_before + 3 == 6


def test_a_new_stream_replaces_one_that_is_half_open(trainer):
    old = trainer.open_by_hand()
    next(old.packets)
    new = trainer.open_by_hand()
    list(old.packets)
    assert any(frame.method.endswith("/Watch") for packet in new.packets for frame in packet.frames)
    assert len(trainer.pool.router.connections) == 1


def test_a_server_is_forgotten_only_once_its_stream_has_ended(trainer, monkeypatch):
    monkeypatch.setattr(router, "FORGET_SECONDS", 0)
    server = trainer.join()
    server.responds = False
    server.connection.timeout_factor = 0
    until(lambda: server.connection.seconds_silent > 0.3)
    assert trainer.pool.router.connections == [server.connection]
    server.link.go_down()
    until(lambda: trainer.pool.obstacle() == "a server to join")


def framed(message):
    return len(message).to_bytes(4) + message


BAD_REPLIES = {
    "a packet that cannot be parsed": lambda call: b"\xff\xff\xff",
    "a reply that cannot be parsed": lambda call: Frame(call=call, data=framed(b"\xff\xff\xff")),
    "the limit is 4194304": lambda call: Frame(call=call, data=(2**31).to_bytes(4)),
    "in the middle of a reply": lambda call: Frame(call=call, data=b"\0\0\0\5a", status=CallStatus()),
    "Its connection has ended": lambda call: Frame(call=call, data=bytes(5 * 2**20)),
    "UNKNOWN": lambda call: Frame(call=call, status=CallStatus(code=99)),
}


@pytest.mark.parametrize("reason", BAD_REPLIES)
def test_a_bad_reply_costs_only_that_server_its_request(trainer, reason):
    bad = trainer.open_by_hand()
    asked = trainer.ask()
    call = next(frame.call for packet in bad.packets for frame in packet.frames if frame.method.endswith("/Generate"))
    [connection] = trainer.pool.router.connections
    good = trainer.join()
    reply = BAD_REPLIES[reason](call)
    bad.send(reply if isinstance(reply, bytes) else Packet(frames=[reply]).SerializeToString())
    assert len(asked.result(60).tokens) == 3
    assert reason in connection.failure
    assert (good.prompts, good.connection.problem) == ([[1]], "")


@pytest.mark.parametrize(
    ("greeting", "message"),
    [({"id": "127.0.0.1:80"}, "needs an `id`"), ({"host": "a\nb"}, "and a `host`"), ({"role": "jury"}, "models.jury")],
)
def test_a_bad_greeting_is_refused_with_the_reason(trainer, greeting, message):
    with pytest.raises(grpc.RpcError, match=message):
        next(trainer.open_by_hand(**greeting).packets)
    assert trainer.pool.router.connections == []


def test_a_server_hears_that_it_is_refused(trainer, caplog):
    server = trainer.join(None)
    trainer.pool.router.expect(SimpleNamespace(mismatch=lambda *_: ("Its tokenizer differs.", True)))
    until(lambda: f"{server.link.address}: Its tokenizer differs." in caplog.text)
    assert not server.service.is_ready
    trainer.pool.router.expect(SimpleNamespace(mismatch=lambda *_: ("", False)))
    until(lambda: server.service.is_ready)


def test_a_server_without_the_token_is_told_so_and_gets_no_work(monkeypatch, caplog):
    with ExitStack() as stack:
        monkeypatch.setenv("TANDEM_TOKEN", "right")
        trainer = Trainer(stack)
        monkeypatch.setenv("TANDEM_TOKEN", "wrong")
        trainer.start_server()
        until(lambda: "This service needs its token" in caplog.text)
        assert trainer.pool.router.connections == []


def test_a_server_that_leaves_delivers_the_replies_that_it_has_written(trainer):
    server = trainer.join()
    written = threading.Event()

    async def score(tokens, start):
        asyncio.get_running_loop().call_soon(written.set)
        return wire.ScoreResponse(log_probs=[-1] * 900_000)

    server.score = score
    scored = event_loop.submit(trainer.pool.score(wire.ScoreRequest(tokens=[1] * 900_001, start=1)))
    assert written.wait(60)
    event_loop.wait(server.membership.leave())
    assert len(scored.result(60).log_probs) == 900_000
    until(lambda: not server.connection.tunnel.is_connected)


def old_trainer(trainer):
    """Return the address of a trainer that has only the registry."""
    name = "rollout.v1.RegistryService"
    return trainer.stack.enter_context(Server("127.0.0.1:0", {name: trainer.pool.as_services()[name]})).address


def test_an_older_trainer_on_the_same_machine_dials_the_server(trainer, caplog):
    server = trainer.start_server(old_trainer(trainer))
    trainer.ask().result(60)
    assert [each.address for each in trainer.pool.router.connections] == [server.address]
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "joining" in record.name]


def test_an_older_trainer_on_another_machine_is_named_as_the_problem(trainer, caplog, monkeypatch):
    monkeypatch.setattr(joining, "rpc", SimpleNamespace(**vars(joining.rpc) | {"is_loopback": lambda address: False}))
    trainer.start_server(old_trainer(trainer))
    until(lambda: "is of an earlier release, and must dial its servers" in caplog.text)


def test_a_plain_weight_service_causes_no_warning(trainer, caplog, monkeypatch):
    attempts = []
    request = joining.Membership._request
    monkeypatch.setattr(joining.Membership, "_request", lambda self: attempts.append(1) or request(self))
    trainer.start_server(trainer.stack.enter_context(serve_weights(WeightStore(), "127.0.0.1:0")).address)
    until(lambda: len(attempts) > 8)
    assert not [record for record in caplog.records if "joining" in record.name]
