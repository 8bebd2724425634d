"""Tensors that are not trained reach every folder that is written, and no client that does not ask for them."""

import json
from contextlib import closing

import numpy as np
import pytest

from bridge import WEIGHTS_SEQ_NO, WeightClient, WeightStore, serve_weights
from bridge.hf import untrained
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.hf.tensors import read_all
from bridge.net.rpc import Server
from bridge.settings import WeightSettings
from bridge.sync.mirror import mirror
from bridge.sync.publisher import FolderPublisher
from bridge.sync.weight_source import WeightSource
from bridge.transfer.service import UntrainedService, WeightService
from bridge.versions import Version
from tests.bridge.convert.test_exports import MTP, bits, tensors, with_further_layer
from tests.support import models
from tests.support.processes import Command, free_address
from trainer_jax.engine.publisher import Publisher


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return ModelFolder(with_further_layer(tiny("glm4-moe"), tmp_path_factory.mktemp("glm") / "model"))


def trained(model):
    return {name: array for name, array in models.weights_of(model.path).items() if not name.startswith(MTP)}


def store_of(model):
    store = WeightStore()
    store.push({WEIGHTS_SEQ_NO: 1, "weights": trained(model)}, config=model.config, files=read_companions(model.path))
    return store


def multi_token_layers(folder):
    return json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"]


def test_a_sync_folder_and_a_pull_from_it_have_them_but_a_server_does_not_read_them(model, tmp_path):
    url = str(tmp_path / "sync")
    with closing(FolderPublisher(url, 1, model.config, {}, untrained=untrained.of_folder(model))) as publisher:
        publisher.publish(Version("run", 1), trained(model))
        publisher.wait()
    mirror(url, tmp_path / "pulled", follow=False)
    for folder in (tmp_path / "sync/global_step_1/actor/huggingface", tmp_path / "pulled"):
        assert bits(tensors(folder)) == bits(tensors(model.path))
        assert multi_token_layers(folder) == 1
    server = WeightSource(url)
    assert server.pull().weights.keys() == trained(model).keys()
    assert not server.untrained


def test_over_grpc_only_a_pull_downloads_them_and_only_once(model, tmp_path):
    service, others = UntrainedService(), read_all(untrained.of_folder(model))
    service.offer(others)
    with Server("127.0.0.1:0", {**WeightService(store_of(model)).as_services(), **service.as_services()}) as server:
        with closing(WeightSource(server.address)) as source:
            assert source.pull().weights.keys() == trained(model).keys()
        assert service.bytes_sent == 0
        for _ in range(2):
            mirror(server.address, tmp_path / "pulled", follow=False)
            assert bits(tensors(tmp_path / "pulled")) == bits(tensors(model.path))
            assert service.bytes_sent == sum(array.nbytes for array in others.values())

        service.offer({})  # As a trainer does whose model has none.
        service.cache.wait()
        mirror(server.address, tmp_path / "pulled", follow=False)
        assert tensors(tmp_path / "pulled").keys() == trained(model).keys()


def test_a_pull_from_a_plain_weight_service_declares_no_multi_token_layers(model, tmp_path):
    with serve_weights(store_of(model), "127.0.0.1:0") as server:
        mirror(server.address, tmp_path / "pulled", follow=False)
    assert tensors(tmp_path / "pulled").keys() == trained(model).keys()
    assert multi_token_layers(tmp_path / "pulled") == 0


def test_a_version_is_pulled_again_if_they_could_not_be_downloaded(model):
    service = UntrainedService()
    service.offer({"../tower": np.ones(2)})  # This name cannot be sent.
    services = {**WeightService(store_of(model)).as_services(), **service.as_services()}
    with Server("127.0.0.1:0", services) as server, closing(WeightSource(server.address, untrained={})) as source:
        with pytest.raises(ValueError, match="is a path"):
            source.pull()
        service.offer({"tower": np.ones(2)})
        service.cache.wait()
        assert source.pull().version.number == 1
        assert source.untrained.keys() == {"tower"}


@pytest.mark.slow
def test_a_relay_passes_on_those_of_a_trainer(model, tmp_path):
    address = free_address()
    with closing(Publisher(WeightSettings(), {}, {}, None, untrained.of_folder(model))) as trainer:
        services = {**trainer.as_services(several_hosts=False), **WeightService(store_of(model)).as_services()}
        with (
            Server("127.0.0.1:0", services) as server,
            Command(tmp_path / "log", "relay", server.address, "--listen", address) as relay,
        ):
            relay.wait_for("Relaying version 1")
            with WeightClient(address) as client:
                client.pull_if_newer(-1, wait=60)  # The relay has then finished hashing it.
            mirror(address, tmp_path / "pulled", follow=False)
    assert bits(tensors(tmp_path / "pulled")) == bits(tensors(model.path))
