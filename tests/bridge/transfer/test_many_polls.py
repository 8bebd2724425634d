"""More long polls than a fleet of 1,000 servers keeps open."""

import time

import numpy as np
import pytest

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.net.rpc import Server, open_channel
from bridge.transfer.service import WeightService
from bridge.v1 import weights_pb2 as wire
from bridge.v1.weights_pb2_grpc import WeightServiceStub


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("count", [20, pytest.param(1100, marks=pytest.mark.matrix)])
def test_every_long_poll_gets_the_next_version_and_a_cancelled_one_frees_its_thread(count):
    store = WeightStore()
    service = WeightService(store)
    with Server("127.0.0.1:0", service.as_services()) as server, open_channel(server.address) as channel:
        stub = WeightServiceStub(channel)
        polls = [stub.PullIfNewer(wire.PullIfNewerRequest(wait_seconds=1e30), timeout=240) for _ in range(count)]
        until(lambda: len(service.cache._polling) == count)
        assert stub.GetVersion(wire.GetVersionRequest(), timeout=60).version.number == -1
        for poll in polls[:5]:
            poll.cancel()
        until(lambda: len(service.cache._transfers) == count - 5)
        store.push({WEIGHTS_SEQ_NO: 7, "weights": {"w": np.ones(4)}})
        assert [next(poll).manifest.version.number for poll in polls[5:]] == [7] * (count - 5)
