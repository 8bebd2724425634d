"""What a run offers to servers without a model, and the command that it prints for them."""

import ipaddress
import shlex
import socket
from pathlib import Path

import psutil
import pytest

from bridge.errors import UserError
from bridge.net.rpc import Server
from bridge.offer.relaying import open_offer
from rollout.server.fetching.settings import with_offered
from rollout.server.settings import EngineSettings, ServeSettings
from tandem.cli import parse
from tandem.config import build_config
from tandem.inputs.model import read_model
from tandem.inputs.offer import offered_settings, offering
from tandem.reporting import join_command
from tandem.reporting.join_command import join_advice


def config_with(model="model", **sections):
    return build_config({"run_dir": "run", "model": {"path": str(model)}, **sections}, Path.cwd(), {})


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"lora": {"rank": 8}, "server": {"max_model_len": 100, "drain": True}},
        {"weights": {"dtype": "float32"}, "rollout": {"top_p": 0.9, "routing_replay": False}},
        {"weights": {"quantization": "fp8"}, "models": {"judge": {"path": "judge", "max_model_len": 10}}},
    ],
)
def test_a_server_without_a_model_gets_the_settings_of_the_runs_own_servers(sections):
    config = config_with(**sections)
    taken = with_offered(ServeSettings(), offered_settings(config, 4096))
    fields = set(EngineSettings.model_fields)
    assert taken.model_dump(include=fields) == config.server_groups()["server"].model_dump(include=fields)


@pytest.mark.parametrize(("max_total_tokens", "expected"), [(None, 0), (300, 300), (5000, 4096)])
def test_the_runs_longest_sample_is_the_least_context_and_not_the_most(max_total_tokens, expected):
    offered = offered_settings(config_with(rollout={"max_total_tokens": max_total_tokens, "max_new_tokens": 8}), 4096)
    assert (offered.least_context, offered.max_model_len) == (expected, 0)


def test_it_gets_none_of_those_that_belong_to_the_trainers_machine():
    server = {"tensor_parallel_size": 4, "devices": [1], "colocate": True, "engine_args": {"hf_token": "secret"}}
    assert not offered_settings(config_with(server=server), 4096).ListFields()


@pytest.mark.parametrize(("rank", "has_versions", "has_base"), [(0, True, False), (4, True, True), (0, False, True)])
def test_a_base_is_offered_unless_the_versions_are_whole_models(tiny, tmp_path, rank, has_versions, has_base):
    config = config_with(tiny(), lora={"rank": rank}, weights={"folder": str(tmp_path), "write_base": True})
    with (
        offering(config, read_model(config), str(tmp_path), has_versions) as services,
        Server("127.0.0.1:0", services) as server,
    ):
        offer = open_offer(server.address).get()
    assert [file.size for file in offer.base] == [(tiny() / "model.safetensors").stat().st_size] * has_base
    assert open_offer(str(tmp_path)).get() == offer
    assert ("bridge.v1.WeightService" in services) != has_versions


def test_a_sync_folder_gets_no_base_by_default(tiny, tmp_path):
    config = config_with(tiny(), lora={"rank": 4}, weights={"folder": str(tmp_path)})
    model = read_model(config)
    with offering(config, model, config.weights.folder):
        offer = open_offer(str(tmp_path)).get()
    assert (offer.settings.max_lora_rank, list(offer.base)) == (4, [])
    written = [file.read_bytes() for file in (tmp_path / "tandem_model").iterdir() if file.name != "offer.json"]
    assert set(written) == set(model.files.values())
    with pytest.raises(UserError, match="write_base has no effect"):
        config_with(weights={"write_base": True})


def flags_in(advice):
    words = shlex.split(advice.partition("run: ")[2])
    arguments, flags = parse(words[words.index("tandem") + 1 :])
    assert arguments.MODEL is None
    return flags


def test_the_printed_command_parses_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", "hunter2")
    monkeypatch.setenv("TANDEM_TLS_NAME", "tandem-run")
    advice = join_advice(config_with(weights={"folder": "s3://key:hunter2@bucket/run"}), "a:1", "a:1")
    assert flags_in(advice) == {"weights": "a:1"}
    assert "hunter2" not in advice
    assert all(part in advice for part in ("TANDEM_TOKEN", "TANDEM_TLS_CA", "TANDEM_TLS_NAME=tandem-run tandem serve"))


def test_it_names_a_bucket_and_an_explorer():
    bucket = config_with(weights={"folder": "s3://bucket/run"})
    assert flags_in(join_advice(bucket, "a:1", "a:1")) == {"weights": "s3://bucket/run", "trainer": "a:1"}
    assert flags_in(join_advice(config_with(), "a:2", "a:1")) == {"weights": "a:1", "trainer": "a:2"}
    assert "on this machine" in join_advice(config_with(), "127.0.0.1:1")


def test_in_publish_only_mode_the_server_listens_for_the_load_balancer(monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", "hunter2")
    config = config_with(rollout={"publish_only": True, "servers": ["balancer:7701"]})
    advice = join_advice(config, "a:1", "a:1")
    assert flags_in(advice) == {"weights": "a:1", "listen": "0.0.0.0:7701"}
    assert "behind rollout.servers" in advice
    monkeypatch.delenv("TANDEM_TOKEN")
    assert flags_in(join_advice(config, "a:1", "a:1"))["insecure"]
    monkeypatch.setenv("TANDEM_TLS_NAME", "tandem-run")
    assert "TANDEM_TLS_KEY" in join_advice(config, "a:1", "a:1")


@pytest.mark.parametrize(("write_base", "source"), [(False, "a:1"), (True, "s3://bucket/run")])
def test_it_names_a_lora_runs_bucket_only_if_that_has_the_base(write_base, source):
    config = config_with(lora={"rank": 4}, weights={"folder": "s3://bucket/run", "write_base": write_base})
    assert flags_in(join_advice(config, "a:1", "a:1"))["weights"] == source


def test_a_wildcard_becomes_the_address_of_the_default_route_or_the_advertised_name(monkeypatch, tmp_path):
    routes = tmp_path / "route"
    monkeypatch.setattr(join_command, "ROUTES", routes)
    routes.write_text("header\nother 0000A8C0 0 1 0 0 0 00FFFFFF\nlo 00000000 0 3 0 0 100 00000000\n")
    host = ipaddress.ip_address(psutil.net_if_addrs()["lo"][0].address)
    assert flags_in(join_advice(config_with(), "0.0.0.0:7700")) == {"weights": f"{host}:7700"}
    routes.write_text("header\n")
    assert flags_in(join_advice(config_with(), "[::]:7700")) == {"weights": f"{socket.gethostname()}:7700"}
    advertised = config_with(trainer={"hosts": {"advertise": "trainer.example"}})
    assert flags_in(join_advice(advertised, "0.0.0.0:7700")) == {"weights": "trainer.example:7700"}
