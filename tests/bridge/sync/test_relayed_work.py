"""Servers that reach their trainer only through relays. Each is the real service, on a stand-in for vLLM."""

import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from bridge import WeightClient, WeightStore
from bridge.net import rpc
from bridge.net.forwarding import Forwarder
from bridge.net.rpc import Server
from bridge.sync.relay import RelayedWeights
from bridge.sync.weight_source import WeightSource
from bridge.transfer import version_cache
from bridge.transfer.service import UntrainedService, WeightService
from rollout import event_loop
from rollout.server import joining
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RegistryServiceStub
from tandem.commands.relay import TRAINER_SERVICES
from tests.rollout.client.test_outbound import Trainer
from tests.rollout.client.test_router import until
from tests.support.certificates import tls_environment
from tests.support.link import Link
from tests.support.processes import Command, free_address
from tests.support.states import bits, nudged, random_state


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(joining, "REGISTER_SECONDS", 0.05)
    with ExitStack() as stack:
        yield stack


def start_relay(stack, upstream, listen="127.0.0.1:0"):
    """It dials `upstream` through a link of its own."""
    link = stack.enter_context(Link(upstream))
    forwarder = stack.enter_context(closing(Forwarder(link.address)))
    server = stack.enter_context(Server(listen, forwarder.as_services(TRAINER_SERVICES)))
    return SimpleNamespace(address=server.address, link=link)


def behind_relays(stack, count=1):
    """Return a trainer whose servers dial the last of `count` relays. Its `relays` start with the nearest."""
    trainer = Trainer(stack)
    trainer.relays = []
    for _ in range(count):
        trainer.relays.append(start_relay(stack, trainer.address))
        trainer.address = trainer.relays[-1].address
    return trainer


def test_servers_behind_two_relays_share_one_connection_and_answer_as_near_ones_do(stack, monkeypatch):
    near = Trainer(stack)
    near.join()
    monkeypatch.setattr(rpc, "MAX_THREADS", 2)  # Fewer than the streams.
    trainer = behind_relays(stack, 2)
    servers, judge = [trainer.join() for _ in range(3)], trainer.join(None, role="judge")
    answers = [trainer.ask(tokens=10, seed=7) for _ in range(6)]
    assert [answer.result(60) for answer in answers] == [near.ask(tokens=10, seed=7).result(60)] * 6
    assert all(server.prompts for server in servers)
    tokens = range(100_000)  # The request and the reply both take several packets.
    scored = event_loop.wait(trainer.pool.frozen["judge"].score(wire.ScoreRequest(tokens=tokens, start=1)))
    assert list(scored.log_probs) == [-token for token in tokens[1:]]
    assert judge.prompts == []
    assert [relay.link.connections for relay in trainer.relays] == [1, 1]


@pytest.mark.parametrize("hop", ["trainer to relay", "relay to relay", "relay to server"])
def test_both_ends_notice_a_lost_hop_and_the_request_goes_on_once_it_is_back(stack, hop, caplog):
    trainer = behind_relays(stack, 2)
    server = trainer.join()
    links = [*(relay.link for relay in trainer.relays), server.link]
    link = links[["trainer to relay", "relay to relay", "relay to server"].index(hop)]
    trainer.ask(tokens=10**6)
    until(lambda: server.connection.tokens > 2)
    link.go_down()
    until(lambda: server.connection.lost and not server.running and not server.service.is_watched)
    if link is not server.link:
        until(lambda: f"The relay cannot reach {link.address}" in caplog.text)
    link.down = False
    until(lambda: server.running == 1)
    assert len(server.prompts[-1]) > 3  # It has the tokens from before the cut.
    assert trainer.pool.router.connections == [server.connection]


@pytest.mark.slow
@pytest.mark.parametrize("hop", ["trainer to relay", pytest.param("relay to server", marks=pytest.mark.matrix)])
def test_both_ends_notice_a_hop_that_drops_every_packet(stack, hop, monkeypatch):
    monkeypatch.setattr(rpc, "PING_MS", 500)
    trainer = behind_relays(stack)
    server = trainer.join()
    trainer.ask(tokens=10**6)
    until(lambda: server.running)
    (server.link if hop == "relay to server" else trainer.relays[0].link).flowing.clear()
    until(lambda: not server.connection.tunnel.is_connected and not server.running)


def test_a_frozen_server_holds_up_no_other_of_its_relay(stack):
    trainer = behind_relays(stack)
    frozen = trainer.join(None, role="judge")
    trainer.join()
    frozen.link.flowing.clear()
    for _ in range(8):  # More than the buffers on the way can take.
        request = wire.ScoreRequest(tokens=[2**20] * 10**6, start=1)
        stack.callback(event_loop.submit(trainer.pool.frozen["judge"].score(request)).cancel)
    assert len(trainer.ask(tokens=30).result(20).tokens) == 30


def test_a_server_that_leaves_delivers_its_last_replies_through_a_relay(stack):
    trainer = behind_relays(stack)
    server, written = trainer.join(), threading.Event()

    async def score(tokens, start):
        written.set()
        return wire.ScoreResponse(log_probs=[-1] * 900_000)

    server.score = score
    scored = event_loop.submit(trainer.pool.score(wire.ScoreRequest(tokens=[0] * 900_001, start=1)))
    assert written.wait(60)
    event_loop.wait(server.membership.leave())
    assert len(scored.result(60).log_probs) == 900_000
    until(lambda: not server.connection.tunnel.is_connected)


def test_a_server_that_is_dialled_registers_through_a_relay_and_hears_a_refusal(stack):
    trainer = behind_relays(stack)
    registry = RegistryServiceStub(stack.enter_context(rpc.open_channel(trainer.address)))
    address = free_address()
    registry.Register(wire.RegisterRequest(address=address), timeout=60)
    assert [server.address for server in trainer.pool.router.connections] == [address]
    with pytest.raises(grpc.RpcError, match=r"models\.jury") as refusal:
        registry.Register(wire.RegisterRequest(address=address, role="jury"), timeout=60)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("wrong", ["relay", "server"])
def test_each_hop_needs_the_token_and_the_message_says_which_lacks_it(stack, wrong, monkeypatch, caplog):
    monkeypatch.setenv("TANDEM_TOKEN", "right")
    trainer = Trainer(stack)
    monkeypatch.setenv("TANDEM_TOKEN", "wrong" if wrong == "relay" else "right")
    relay = start_relay(stack, trainer.address)
    monkeypatch.setenv("TANDEM_TOKEN", "wrong")
    server = trainer.start_server(relay.address)
    blamed = relay.link if wrong == "relay" else server.link
    until(lambda: f"{blamed.address}: This service needs its token" in caplog.text)
    assert trainer.pool.router.connections == []


def test_a_relay_that_is_its_own_source_says_so(stack, caplog):
    address = free_address()
    start_relay(stack, address, listen=address)
    Trainer(stack).start_server(address)
    until(lambda: "Is a relay its own source?" in caplog.text)


class LinkThatStallsDownloads(Link):
    """Each connection stops once it has carried a megabyte towards the client, until `resumed` is set."""

    def __init__(self, target):
        self.stalled, self.resumed = threading.Event(), threading.Event()
        super().__init__(target)

    def _pump(self, source, sink, counted):
        received = 0

        def recv(size):
            nonlocal received
            if counted and received > 2**20 and not self.resumed.is_set():
                self.stalled.set()
                self.resumed.wait()
            data = source.recv(size)
            received += len(data)
            return data

        super()._pump(SimpleNamespace(recv=recv), sink, counted)


@pytest.mark.slow
def test_chained_relay_commands_carry_work_under_tls_while_a_download_is_stuck(stack, tmp_path, monkeypatch):
    for name, value in (tls_environment(tmp_path / "tls") | {"TANDEM_TOKEN": "secret"}).items():
        monkeypatch.setenv(name, value)
    trainer, store, version = Trainer(stack), WeightStore(), random_state(0)
    store.push(version)
    services = {**trainer.pool.as_services(), **WeightService(store).as_services()}
    link = stack.enter_context(LinkThatStallsDownloads(stack.enter_context(Server("127.0.0.1:0", services)).address))
    stack.callback(link.resumed.set)
    addresses = link.address, free_address(), free_address()
    relays = [
        stack.enter_context(Command(tmp_path / f"log-{n}", "relay", addresses[n], "--listen", addresses[n + 1]))
        for n in range(2)
    ]
    for relay in relays:
        relay.wait_for("Relaying 127")
    assert link.stalled.wait(60)
    trainer.address = addresses[-1]
    server = trainer.join()
    assert len(trainer.ask().result(60).tokens) == 3
    assert "Relaying version" not in relays[0].output

    link.resumed.set()
    with WeightClient(addresses[-1]) as client:
        assert bits(client.pull_if_newer(-1, wait=60)) == bits(version)
    trainer.ask(tokens=10**6)
    until(lambda: server.running)
    relays[0].press_ctrl_c()
    assert "Traceback" not in relays[0].finish(status=130)
    until(lambda: server.connection.lost and not server.running)
    assert "Traceback" not in relays[1].output


@pytest.mark.slow
def test_a_relay_of_a_folder_carries_the_work_of_the_trainer_that_it_is_given(stack, tmp_path):
    trainer, address = Trainer(stack), free_address()
    flags = "--listen", address, "--trainer", trainer.address
    stack.enter_context(Command(tmp_path / "log", "relay", "sync", *flags)).wait_for("Relaying sync")
    trainer.address = address
    trainer.join()
    assert len(trainer.ask().result(60).tokens) == 3


def test_a_tower_is_hashed_once_for_each_start_of_the_trainer(stack, monkeypatch):
    hashed, take_snapshot = [], version_cache.take_snapshot

    def note_towers(weights, *arguments):
        hashed.extend(weights.get("tower", ()))
        return take_snapshot(weights, *arguments)

    monkeypatch.setattr(version_cache, "take_snapshot", note_towers)
    address = free_address()
    relay = stack.enter_context(closing(RelayedWeights(address)))
    relay_address = stack.enter_context(Server("127.0.0.1:0", relay.as_services())).address
    puller = stack.enter_context(closing(WeightSource(relay_address, untrained={})))
    for tower in (1, 2):
        store, untrained, version = WeightStore(), UntrainedService(), random_state(0, size=64)
        untrained.offer({"tower": np.array([tower])})
        with Server(address, {**WeightService(store).as_services(), **untrained.as_services()}):
            for _ in range(3):
                store.push(version := nudged(version))
                while puller.pull() is None:
                    relay.poll()
                assert puller.untrained["tower"].tolist() == [tower]
    assert hashed == [1, 1, 2, 2]  # By the trainer and by the relay.
