"""A client that cannot reach a trainer's other hosts gets their shares through process 0."""

import logging
import socket
import threading
import time
from contextlib import ExitStack, closing

import grpc
import pytest

from bridge import WeightClient, WeightStore, serve_weights
from bridge.net.rpc import Server, open_channel
from bridge.transfer import other_hosts
from bridge.transfer.service import WeightService
from bridge.transfer.shards import Shards
from bridge.v1 import weights_pb2 as wire
from bridge.v1.weights_pb2_grpc import WeightServiceStub
from tests.support.certificates import tls_environment
from tests.support.link import Link, patiently
from tests.support.processes import free_address
from tests.support.states import bits, nudged, random_state, size_of, state


class Trainer:
    """Three hosts, which take the tensors in turn."""

    def __init__(self, stack):
        self.stores = [WeightStore() for _ in range(3)]
        self.services = [WeightService(store) for store in self.stores]
        self.servers = [stack.enter_context(Server("127.0.0.1:0", each.as_services())) for each in self.services]
        self.address, *self.others = (server.address for server in self.servers)
        self.forwarded = []  # The address of each forwarded call.
        shards = stack.enter_context(closing(Shards(self.others)))

        def forward(address, request):
            self.forwarded.append(address)
            return shards.start_fetch(address, request)

        self.services[0].cache.remote_entries = shards.entries
        self.services[0].fetch_from_host = forward
        self.newest = None

    def publish(self, version=None):
        self.newest = version or (nudged(self.newest) if self.newest else random_state(0, tensors=6, size=2**19))
        tensors = list(self.newest["weights"].items())
        for host, store in enumerate(self.stores):
            store.push(self.newest | {"weights": dict(tensors[host::3])}, lineage="run")
        self.services[0].cache.wait()
        return self.newest


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def trainer(stack):
    return Trainer(stack)


@pytest.fixture
def routes(monkeypatch):
    """Where an address leads from the client's network. Process 0 is not affected."""
    routes = {}
    monkeypatch.setattr(other_hosts, "open_channel", lambda address: open_channel(routes.get(address, address)))
    monkeypatch.setattr(other_hosts, "WAIT_SECONDS", 60)
    monkeypatch.setattr(other_hosts, "PAUSE_SECONDS", 600)
    return routes


def test_hosts_that_can_be_reached_cost_process_0_nothing(trainer, routes):
    with WeightClient(trainer.address) as client:
        assert bits(trainer.publish()) == bits(client.pull())
    assert trainer.forwarded == []


def test_only_the_unreachable_share_is_forwarded_as_deltas_under_tls_and_the_token(
    stack, routes, tmp_path, monkeypatch, caplog
):
    for name, value in (tls_environment(tmp_path) | {"TANDEM_TOKEN": "secret"}).items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.INFO)
    trainer = Trainer(stack)
    routes[trainer.others[1]] = free_address()
    client = stack.enter_context(WeightClient(trainer.address, in_place=True))
    for _ in range(3):
        assert bits(trainer.publish()) == bits(client.pull())
    assert set(trainer.forwarded) == {trainer.others[1]}
    assert client.bytes_received == sum(service.bytes_sent for service in trainer.services)
    assert client.bytes_received < 1.1 * size_of(trainer.newest)
    assert caplog.text.count(f"Cannot reach the trainer's host {trainer.others[1]}") == 1


def test_a_firewall_that_drops_packets_is_waited_for_only_once(trainer, routes, stack, monkeypatch):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    routes |= dict.fromkeys(trainer.others, f"127.0.0.1:{silent.getsockname()[1]}")
    monkeypatch.setattr(other_hosts, "PAUSE_SECONDS", 0)  # Every pull starts new probes.
    monkeypatch.setattr(other_hosts, "WAIT_SECONDS", 0.05)
    waits = []

    class Probe(threading.Thread):
        def join(self, timeout=None):
            waits.append(timeout)
            super().join(timeout)

    monkeypatch.setattr(other_hosts, "Thread", Probe)
    with WeightClient(trainer.address) as client:
        for _ in range(3):
            assert bits(trainer.publish()) == bits(client.pull())
    assert len(waits) == 2
    assert max(waits) <= 0.05


def test_a_stranger_at_a_hosts_address_is_not_used_and_another_service_sees_no_token(trainer, routes, stack):
    calls = []

    class Listener(grpc.GenericRpcHandler):
        def service(self, call):
            calls.append((call.method, "authorization" in dict(call.invocation_metadata)))

    other_service = Server("127.0.0.1:0", {"other": lambda server: server.add_generic_rpc_handlers([Listener()])})
    other_trainer = serve_weights(WeightStore(), "127.0.0.1:0")
    strangers = [stack.enter_context(server).address for server in (other_service, other_trainer)]
    routes |= zip(trainer.others, strangers, strict=True)
    stack.enter_context(pytest.MonkeyPatch.context()).setenv("TANDEM_TOKEN", "secret")
    with WeightClient(trainer.address) as client:
        assert bits(trainer.publish()) == bits(client.pull())
    assert set(trainer.forwarded) == set(trainer.others)
    assert not any(has_token for _, has_token in calls)


def test_a_host_that_is_lost_midway_is_forwarded_and_used_again_once_it_is_back(trainer, routes, stack, monkeypatch):
    monkeypatch.setattr(other_hosts, "PAUSE_SECONDS", 0)
    link = stack.enter_context(Link(trainer.others[0]))
    routes[trainer.others[0]] = link.address
    link.allowance, link.exhausted = 2**20, link.go_down
    client = stack.enter_context(WeightClient(trainer.address))
    assert bits(trainer.publish()) == bits(client.pull())
    assert trainer.others[0] in trainer.forwarded

    def pull_directly():
        trainer.forwarded.clear()
        assert bits(trainer.publish()) == bits(client.pull())
        if trainer.forwarded:
            raise ConnectionError("The probes have not finished.")

    link.down = False
    monkeypatch.setattr(other_hosts.OtherHosts, "_probe", joining(other_hosts.OtherHosts._probe))
    patiently(pull_directly)


def joining(start_probes):
    """Let probes finish before the next pull replaces them, which takes `PAUSE_SECONDS` outside a test."""

    def probe(*arguments):
        for thread in start_probes(*arguments):
            thread.join()
        return []

    return probe


def test_a_version_that_is_replaced_during_a_forwarded_fetch_is_pulled_again(trainer, routes):
    routes |= dict.fromkeys(trainer.others, free_address())
    trainer.publish()
    forward, replacing = trainer.services[0].fetch_from_host, threading.Lock()

    def replace_first(address, request):
        with replacing:
            if not trainer.forwarded:
                trainer.publish(random_state(1, tensors=6, size=2**19))
            return forward(address, request)

    trainer.services[0].fetch_from_host = replace_first
    with WeightClient(trainer.address) as client:
        assert bits(client.pull()) == bits(trainer.newest)


def test_every_host_retains_the_version_that_a_slow_client_is_pulling(trainer, routes):
    """Otherwise such a client would start again for ever, if each step changes most of the weights."""
    routes |= dict.fromkeys(trainer.others, free_address())
    first = trainer.publish(random_state(0, tensors=3, size=2**23))
    all_have_started = threading.Barrier(2, lambda: trainer.publish(random_state(1, tensors=3, size=2**23)), 60)
    forward = trainer.services[0].fetch_from_host

    class HeldBack:
        def __init__(self, address, request):
            self.call = forward(address, request)
            self.cancel = self.call.cancel

        def __iter__(self):
            yield next(self.call)
            all_have_started.wait()
            yield from self.call

    trainer.services[0].fetch_from_host = HeldBack
    with WeightClient(trainer.address, connections=1) as client:
        assert bits(client.pull()) == bits(first)
    assert trainer.stores[0].get_version() == 1


def test_a_host_that_process_0_has_lost_too_is_named(trainer, routes):
    trainer.publish()
    trainer.servers[1].close()
    with WeightClient(trainer.address) as client, pytest.raises(ConnectionError, match=f"host at {trainer.others[0]}"):
        client.pull()


def test_an_entry_that_is_in_no_manifest_is_forwarded_nowhere(trainer):
    trainer.publish()
    with open_channel(trainer.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        list(WeightServiceStub(channel).Fetch(wire.FetchRequest(wants=[wire.Want(entry=6, digest=b"x" * 16)])))
    assert (refusal.value.code(), trainer.forwarded) == (grpc.StatusCode.ABORTED, [])


def test_a_client_that_stops_reading_stops_the_other_host_and_leaving_frees_it(trainer):
    tensors = random_state(0, tensors=1, size=2**26)["weights"]["t0"]
    trainer.publish(state(0, a=tensors[:1], b=tensors))
    entries = trainer.services[0].cache.newest_entries
    wants = [wire.Want(entry=index, digest=entry.digest) for index, entry in enumerate(entries) if entry.address]
    holder = trainer.services[1]
    with open_channel(trainer.address) as channel:
        call = WeightServiceStub(channel).Fetch(wire.FetchRequest(wants=wants))
        next(call)
        sent = -1
        while sent != holder.bytes_sent:
            sent = holder.bytes_sent
            time.sleep(0.2)
        call.cancel()
        while holder.cache._transfers:
            time.sleep(0.01)
    assert holder.bytes_sent < tensors.nbytes / 2
