"""The order in which servers start. They are idle processes here, and the test says which have joined."""

import asyncio
import os
import sys
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from bridge.errors import UserError
from rollout.server.settings import ServerSettings
from tandem import cli
from tandem.commands import run, train
from tandem.config import RunConfig
from tandem.doctor import packages
from tandem.launch import colocation, launcher, server_process
from tandem.launch.launcher import Launcher, plan_servers
from tandem.launch.placement import place, place_alone
from tandem.reporting.console import ConsoleReporter
from tandem.reporting.status_service import StatusService
from tests.chaos import until
from tests.support.listed_gpus import list_gpus

# A server whose engine ignores SIGTERM. Freeing this much memory keeps a killed engine alive for some milliseconds.
WITH_ENGINE = """#!/bin/sh
trap '' TERM
"{python}" -c "import os, time; held = b'x' * 2**28; print(os.getpid(), flush=True); time.sleep(600)" &
wait
"""


@pytest.fixture
def idle(tmp_path):
    """A value for `server.python`."""
    (path := tmp_path / "idle").write_text("#!/bin/sh\nsleep 600\nexit\n")
    path.chmod(0o755)
    return str(path)


class Pool:
    def __init__(self):
        self.routers = {"": SimpleNamespace(connections=[])}

    def has(self, *names):
        self.routers[""].connections = [mock.Mock(lost="", refusal="") for _ in names]
        for connection, name in zip(self.routers[""].connections, names, strict=True):
            connection.name = name


def launcher_of(placement, pool, folder):
    config = RunConfig(run_dir=str(folder), model={"path": "model"}, rollout={"server_timeout": 60})
    return Launcher(config, placement, pool, folder, ConsoleReporter(1))


def test_servers_on_one_gpu_start_and_restart_one_after_another(idle, started_servers, tmp_path, monkeypatch):
    monkeypatch.setattr(server_process, "FIRST_PAUSE_SECONDS", 0)
    groups = {"a": {"devices": [0, 1], "tensor_parallel_size": 2}, "b": {"devices": [0, 1]}, "c": {"devices": [2]}}
    placement, pool = place_alone(ServerSettings(groups=groups, python=idle).all_groups(), list("012")), Pool()

    def after_joining(*names):
        pool.has(*names)
        servers.on_wait("the servers")
        return {name for name, server in started_servers.items() if server.process.poll() is None}

    with closing(launcher_of(placement, pool, tmp_path)) as servers:
        servers.start(tmp_path, "127.0.0.1:1", None)
        assert after_joining() == after_joining("c-0") == {"a-0", "c-0"}
        assert after_joining("a-0", "c-0") == after_joining("a-0", "b-0", "b-1", "c-0") == {"a-0", "b-0", "b-1", "c-0"}
        for name in ("a-0", "b-1"):
            started_servers[name].process.kill()
            started_servers[name].process.wait()
        assert after_joining("b-0", "c-0") == after_joining("b-0", "c-0") == {"a-0", "b-0", "c-0"}
        assert after_joining("a-0", "b-0", "c-0") == {"a-0", "b-0", "b-1", "c-0"}


@pytest.mark.slow
def test_a_server_restarts_only_once_its_old_engine_has_exited(started_servers, tmp_path, monkeypatch):
    monkeypatch.setattr(server_process, "FIRST_PAUSE_SECONDS", 0)
    program, log = tmp_path / "python", tmp_path / "server-0.log"
    program.write_text(WITH_ENGINE.format(python=sys.executable))
    program.chmod(0o755)
    monkeypatch.setattr(launcher, "GRACE_SECONDS", 0)
    placement, pool = place_alone(ServerSettings(python=str(program)).all_groups(), ["0"]), Pool()
    with closing(launcher_of(placement, pool, tmp_path)) as servers:
        servers.start(tmp_path, "127.0.0.1:1", None)
        until(lambda: log.read_text().endswith("\n"), "the engine")
        engine, first = psutil.Process(int(log.read_text())), started_servers["server-0"].process
        pool.has("server-0")
        servers.on_wait("the server")
        first.kill()
        first.wait()
        servers.on_wait("the server")
        with suppress(psutil.NoSuchProcess):
            assert engine.status() == psutil.STATUS_ZOMBIE
        assert started_servers["server-0"].process is not first


@pytest.mark.parametrize("beside_trainer", [True, False])
def test_without_vllm_only_a_run_is_told_to_use_tandem_train(monkeypatch, beside_trainer):
    monkeypatch.setattr(launcher, "has_server", lambda: False)
    with pytest.raises(UserError, match="needs vLLM") as caught:
        plan_servers(RunConfig(run_dir="run", model={"path": "model"}), beside_trainer)
    assert "tandem run" not in str(caught.value)
    assert ("tandem train" in str(caught.value)) == beside_trainer


def test_nothing_sleeps_or_moves_while_a_server_on_the_same_gpu_is_starting(tmp_path, monkeypatch):
    groups = {"shared": {"devices": [0], "colocate": True}, "beside": {"devices": [0]}, "apart": {"devices": [1]}}
    placement = place(ServerSettings(groups=groups).all_groups(), list("012"), {})
    events, pool, waits = [], Pool(), iter(range(3000))

    async def keep_asleep(connection, asleep):
        events.append(f"{connection.name} sleeps")
        asleep.add(connection)
        await asyncio.Event().wait()

    def wait(what):
        if next(waits) == 5:
            events.append("beside-0 joins")
            pool.has("shared-0", "beside-0")

    pool.has("shared-0")
    monkeypatch.setattr(colocation, "_keep_asleep", keep_asleep)
    with colocation.Colocation(launcher_of(placement, pool, tmp_path), events.append).trainer_on_gpus(wait):
        assert events == ["beside-0 joins", "shared-0 sleeps", "device"]


def test_explore_and_eval_start_a_policy_in_its_share_and_dtype_before_the_judge(
    tiny, idle, started_servers, tmp_path, monkeypatch
):
    list_gpus(monkeypatch, 46068)
    on_the_gpu = {"devices": [0], "python": idle}
    config = RunConfig(
        run_dir=str(tmp_path),
        model={"path": str(tiny())},
        rollout={"rm_type": "math"},
        weights={"dtype": "float32"},
        server=on_the_gpu,
        models={"judge": {"path": str(tiny()), **on_the_gpu}},
    )
    progress = ConsoleReporter(1)
    servers = Launcher(config, plan_servers(config, beside_trainer=False, updates=False), None, tmp_path, progress)
    with servers.running_without_trainer(tiny(), "127.0.0.1:0", StatusService(progress), None):
        servers.on_wait("the servers")
    [(name, (_, settings))] = started_servers.items()
    assert (name, settings["engine_args"]["dtype"]) == ("server-0", "float32")
    assert 0.4 < settings["gpu_memory_utilization"] < 0.5


def test_a_run_gives_the_trainer_nearly_all_of_a_gpu_that_no_server_shares(tiny, tmp_path, monkeypatch):
    list_gpus(monkeypatch, 81559, 23034)
    monkeypatch.setattr(packages, "jax_cuda", lambda: 13)
    for name in ("_make_plan", "_train_and_export", "configure_process"):
        monkeypatch.setattr(train, name, mock.Mock())
    monkeypatch.setattr(run, "require_host", mock.Mock())
    (path := tmp_path / "config.toml").write_text(f'run_dir = "run"\nmodel.path = "{tiny()}"')
    with mock.patch.dict(os.environ):
        del os.environ["JAX_PLATFORMS"]
        run.main(*cli.parse(["run", str(path)]))
        assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["XLA_CLIENT_MEM_FRACTION"]) == ("0", "0.92")


@pytest.mark.parametrize("hidden", [False, True])
def test_a_run_shares_a_single_gpu_or_uses_the_cpu_if_that_is_hidden(tiny, tmp_path, monkeypatch, hidden):
    list_gpus(monkeypatch, 46068)
    monkeypatch.setattr(packages, "jax_cuda", lambda: 13)
    planned = []
    monkeypatch.setattr(train, "_make_plan", lambda config, placement, *_: planned.extend(placement.servers))
    monkeypatch.setattr(train, "_train_and_export", mock.Mock())
    monkeypatch.setattr(run, "require_host", mock.Mock())
    (path := tmp_path / "config.toml").write_text(f'run_dir = "run"\nmodel.path = "{tiny()}"')
    monkeypatch.setattr(train, "configure_process", mock.Mock())
    with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if hidden else {}):
        del os.environ["JAX_PLATFORMS"]
        run.main(*cli.parse(["run", str(path)]))
        platforms, trainer = os.environ.get("JAX_PLATFORMS"), os.environ.get("XLA_CLIENT_MEM_FRACTION")
    [server] = planned
    if hidden:
        assert (platforms, trainer, server.gpus, server.settings.gpu_memory_utilization) == ("cpu", None, set(), None)
    else:
        assert (platforms, server.gpus) == (None, {"0"})
        assert 0.9 < float(trainer) + server.settings.gpu_memory_utilization < 0.95
