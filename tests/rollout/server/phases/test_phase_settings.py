"""What a server with a phase refuses, and where its link listens."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from bridge.errors import UserError
from rollout.server.phases import link
from rollout.server.settings import EngineSettings, FrozenModel, ServeSettings
from tandem.config import RunConfig, validate
from tandem.launch import launcher


@pytest.fixture(autouse=True)
def _has_nixl(monkeypatch):
    for module in (link, launcher):
        monkeypatch.setattr(module, "find_spec", lambda name: True)


@pytest.mark.parametrize(
    ("section", "settings", "named"),
    [
        (ServeSettings, {"kv_host": "127.0.0.1"}, "--insecure"),
        (ServeSettings, {"kv_host": "0.0.0.0", "insecure": True}, "Give the address"),
        (ServeSettings, {"kv_host": "node", "insecure": True}, "kv_host"),
        (ServeSettings, {"http": "127.0.0.1:0"}, "--http"),
        (ServeSettings, {"colocate": True}, "cannot colocate"),
        (ServeSettings, {"engine_args": {"data_parallel_size": 2}}, "data_parallel_size"),
        (ServeSettings, {"engine_args": {"kv_transfer_config": {}}}, "kv_transfer_config"),
        (FrozenModel, {}, "cannot have a phase"),
    ],
)
def test_what_cannot_go_with_a_phase_is_refused_by_name(section, settings, named):
    with pytest.raises(UserError, match=named):
        validate(section, {"phase": "decode"} | settings)


def test_without_an_address_the_link_stays_on_loopback_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "all")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "0.0.0.0")
    variables = link.link_environment(EngineSettings(phase="prefill"))
    assert (variables["UCX_NET_DEVICES"], variables["VLLM_NIXL_SIDE_CHANNEL_HOST"]) == ("lo", "127.0.0.1")


def test_an_address_must_be_this_machines_and_chooses_its_device_unless_the_user_has(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    with pytest.raises(UserError, match="not an address of this machine"):
        link.link_environment(EngineSettings(phase="prefill", kv_host="192.0.2.77"))
    settings = EngineSettings(phase="prefill", kv_host="127.0.0.1")
    assert link.link_environment(settings)["UCX_NET_DEVICES"] == "lo"
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_0:1")
    assert link.link_environment(settings)["UCX_NET_DEVICES"] == "mlx5_0:1"


def test_the_link_opens_only_loopback_and_the_address_given(monkeypatch):
    addresses = [SimpleNamespace(family=socket.AF_INET, address=host) for host in ("192.0.2.1", "198.51.100.1")]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": addresses})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": SimpleNamespace(isup=True)})
    monkeypatch.setenv("UCX_NET_DEVICES", "all")
    assert link.link_environment(EngineSettings(phase="prefill", kv_host="192.0.2.1"))["UCX_NET_DEVICES"] == "eth0,lo"
    with pytest.raises(UserError, match=r"would also listen on 192\.0\.2\.1"):
        link.link_environment(EngineSettings(phase="prefill", kv_host="198.51.100.1"))


def test_an_interface_without_a_carrier_is_refused(monkeypatch):
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"lo": SimpleNamespace(isup=False)})
    with pytest.raises(UserError, match="is on lo, which is down or has no carrier"):
        link.link_environment(EngineSettings(phase="decode", kv_host="127.0.0.1"))


def test_servers_on_two_machines_share_a_link_only_if_both_name_an_address(monkeypatch):
    def link_on(machine, **settings):
        monkeypatch.setattr(link, "_loopback_identity", lambda: machine)
        return link.link_of(EngineSettings(phase="decode", **settings))

    assert link_on("one") == link_on("one") != link_on("two")
    assert link_on("one", kv_host="192.0.2.1") == link_on("two", kv_host="192.0.2.2") != link_on("two")


def test_a_run_refuses_an_open_link_routing_replay_and_a_missing_nixl_before_it_starts_a_server(tiny, monkeypatch):
    def plan(variant, group, **sections):
        settings = {"model": {"path": str(tiny(variant))}, "data": {"path": "tasks.jsonl"}, "run_dir": "run"}
        config = validate(RunConfig, settings | {"server": {"groups": {"own": {"phase": "decode"} | group}}} | sections)
        return launcher.plan_servers(config, beside_trainer=True).servers

    with pytest.raises(UserError, match=r"server\.groups\.own\.kv_host .* `insecure`"):
        plan("llama", {"kv_host": "127.0.0.1"})
    assert plan("llama", {"kv_host": "127.0.0.1"}, insecure=True)
    with pytest.raises(UserError, match=r"rollout\.routing_replay = false"):
        plan("qwen3-moe", {})
    assert plan("qwen3-moe", {}, rollout={"routing_replay": False})
    monkeypatch.setattr(launcher, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="`nixl` extra"):
        plan("llama", {})


def test_without_a_trainer_only_a_command_that_asks_for_routing_refuses_a_phase(tiny):
    settings = {"model": {"path": str(tiny("qwen3-moe"))}, "data": {"path": "tasks.jsonl"}, "run_dir": "run"}
    config = validate(RunConfig, settings | {"server": {"phase": "decode"}})
    with pytest.raises(UserError, match=r"rollout\.routing_replay = false"):
        launcher.plan_servers(config, beside_trainer=False)
    assert launcher.plan_servers(config, beside_trainer=False, routing=False).servers
