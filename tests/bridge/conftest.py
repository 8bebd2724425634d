import pytest

from bridge import WeightClient, WeightStore, serve_weights


@pytest.fixture
def store():
    return WeightStore()


@pytest.fixture
def server(store):
    with serve_weights(store, "127.0.0.1:0") as server:
        yield server


@pytest.fixture
def client(server):
    with WeightClient(server.address) as client:
        yield client
