"""Real trainer processes on replayed steps: killed, stopped, alone and in pairs."""

import json
import random
import shutil
import signal
import socket

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from bridge import WEIGHTS_SEQ_NO, WeightClient
from bridge.checkpoint.format import Checkpoint
from bridge.checkpoint.saver import claim
from bridge.errors import UserError
from bridge.net.rpc import open_channel
from bridge.sync.weight_source import WeightSource
from bridge.transfer import other_hosts
from bridge.transfer.manifest import take_snapshot
from tandem.config import RunConfig
from tandem.inputs.model import read_model
from tandem.records.resuming import check_same_model
from tandem.training import host_checks
from tests.support import models
from tests.support.processes import Command, free_address, read_lines
from tests.support.states import bits
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow

STEPS = 12
CONFIG = """
run_dir = "run"
model.path = "{model}"
weights.listen = "127.0.0.1:0"
algorithm = {{ name = "ppo", critic_learning_rate = 1e-3, kl_weight = 0.1 }}
[trainer]
learning_rate = 1e-3
schedule = "cosine"
tokens_per_microbatch = 64
save_every = 3
keep_checkpoints = 2
"""
# Holds a step back until the test lets it go.
GATE = """
import pathlib, time
def log(step, args, samples, metrics, seconds):
    while pathlib.Path(f"hold-{step}").exists():
        print(f"holding {step}", flush=True)
        time.sleep(0.1)
"""
GATED = ["--rollout.custom-rollout-log-function-path", "gate.py:log"]


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    folder, draws = tmp_path_factory.mktemp("steps"), random.Random(0)
    for step in range(1, STEPS + 1):
        with (folder / f"{step}.jsonl").open("w") as file:
            for index in range(12):
                length = draws.randint(1, 30)
                sample = {"tokens": draws.choices(range(64), k=length + 5), "response_length": length}
                sample |= {"group_index": index // 4, "reward": draws.random(), "rollout_log_probs": [-4] * length}
                print(json.dumps(sample), file=file)
    return folder


@pytest.fixture(scope="module")
def start(tiny, steps):
    def command(folder, *flags, log="log", devices=2):
        (folder / "config.toml").write_text(CONFIG.format(model=tiny()))
        (folder / "gate.py").write_text(GATE)
        return Command(
            folder / log, "train", "config.toml", "--replay", steps, *flags, JAX_NUM_CPU_DEVICES=str(devices)
        )

    return command


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    with start(folder := tmp_path_factory.mktemp("unbroken"), "--trainer.save-every", 99) as command:
        command.finish()
    return folder / "run"


def compared_metrics(run):
    names = ("step", "loss", "grad_norm", "entropy", "kl", "value_loss", "clip_fraction", "learning_rate")
    return [[line[name] for name in names] for line in read_lines(run / "metrics.jsonl")]


def saved_state(run):
    trees = ("params", "optimizer", "critic_params", "critic_optimizer")
    layout = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    saved = Checkpoint(run / "checkpoints" / str(STEPS))
    handler = ocp.PyTreeCheckpointHandler()

    def read(name):
        shapes = handler.metadata(saved.path / name).tree
        return saved.restore(
            name, jax.tree.map(lambda m: jax.ShapeDtypeStruct(m.shape, m.dtype, sharding=layout), shapes)
        )

    return [np.asarray(leaf).tobytes() for name in trees for leaf in jax.tree.leaves(read(name))]


def test_a_run_that_is_killed_and_then_stopped_ends_on_the_bits_of_an_unbroken_one(start, unbroken, tmp_path):
    run = tmp_path / "run"
    (tmp_path / "hold-7").touch()
    with start(tmp_path, *GATED) as command:  # The save of step 6 may or may not be whole.
        command.wait_for("holding 7")
        command.process.kill()
    (tmp_path / "hold-7").rename(tmp_path / "hold-8")
    with start(tmp_path, *GATED, "--trainer.offload-optimizer") as command:
        command.wait_for("holding 8")
        command.process.send_signal(signal.SIGTERM)
        (tmp_path / "hold-8").unlink()
        assert "Stopped after step 8" in command.finish(status=143)
    assert not (run / "model").exists()
    with start(tmp_path) as command:
        assert "Resuming from step 8" in command.finish()
    assert compared_metrics(run) == compared_metrics(unbroken)
    assert saved_state(run) == saved_state(unbroken)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "9"]


def test_two_processes_train_as_one_does_and_each_serves_its_own_tensors(start, unbroken, tmp_path, monkeypatch):
    listen, run = free_address(), tmp_path / "run"
    hosts = [
        "--trainer.hosts.count",
        2,
        "--trainer.hosts.coordinator",
        free_address(),
        "--weights.folder",
        "sync",
        *GATED,
    ]

    def pair():
        first = start(tmp_path, *hosts, "--weights.listen", listen, devices=1)
        return first, start(tmp_path, *hosts, "--trainer.hosts.index", 1, log="log-1", devices=1)

    def pull(step):
        first.wait_for(f"holding {step}")
        before, state = client.bytes_received, client.pull()
        assert state[WEIGHTS_SEQ_NO] == step
        with monkeypatch.context() as firewall:  # For this client, nothing ever answers at the second host's address.
            firewall.setattr(
                other_hosts, "open_channel", lambda _: open_channel(f"127.0.0.1:{silent.getsockname()[1]}")
            )
            firewall.setattr(other_hosts, "WAIT_SECONDS", 0)
            assert bits(remote.pull()) == bits(state)
        assert remote.bytes_received == client.bytes_received
        return state["weights"], client.bytes_received - before

    for step in (1, 2):
        (tmp_path / f"hold-{step}").touch()
    first, second = pair()
    silent = socket.create_server(("127.0.0.1", 0))
    with first, second, silent, WeightClient(listen) as client, WeightClient(listen) as remote:
        weights, whole = pull(1)
        shares = {}
        for entry in client._held.manifest.entries:
            shares[entry.address] = shares.get(entry.address, 0) + weights[entry.name].nbytes
        assert [share / whole for share in shares.values()] == pytest.approx([0.5, 0.5], abs=0.05)
        assert client.digest == take_snapshot(weights).manifest.digest.hex()
        (tmp_path / "hold-1").unlink()
        weights, patches = pull(2)
        assert patches < whole
        second.process.send_signal(signal.SIGTERM)  # Not the one that writes the run.
        (tmp_path / "hold-2").unlink()
        assert "Stopped after step 2" in first.finish(status=143)
        second.finish()
    synced = models.weights_of(tmp_path / "sync" / "global_step_2" / "actor" / "huggingface")
    assert {name: array.tobytes() for name, array in synced.items()} == {n: a.tobytes() for n, a in weights.items()}

    first, second = pair()
    with first, second:
        assert "Training on 2 x cpu" in first.finish()
        second.finish()
    np.testing.assert_allclose(compared_metrics(run), compared_metrics(unbroken), rtol=1e-3, atol=1e-6)
    for name, array in models.weights_of(unbroken / "model").items():
        np.testing.assert_allclose(
            models.weights_of(run / "model")[name].astype(float), array.astype(float), rtol=1e-2, atol=1e-4
        )


@pytest.mark.parametrize("further", ["--weights.whole-every 2", repeat("--trainer.mesh.pipeline 2")])
def test_two_processes_publish_only_their_changes_and_end_on_the_checkpoints_bits(start, tmp_path, further):
    flags = ["--trainer.hosts.count", 2, "--trainer.hosts.coordinator", free_address(), "--weights.folder", "sync"]
    flags += ["--trainer.learning-rate", 1e-6, "--trainer.steps", 3, *further.split()]
    with (
        start(tmp_path, *flags, devices=1) as first,
        start(tmp_path, *flags, "--trainer.hosts.index", 1, log="log-1", devices=1) as second,
    ):
        first.finish()
        second.finish()
    exported = models.weights_of(tmp_path / "run" / "model")
    synced = WeightSource(str(tmp_path / "sync")).pull().weights
    assert (tmp_path / "sync/global_step_3/actor/huggingface/config.json").exists() != ("whole-every" in further)
    assert {name: a.tobytes() for name, a in synced.items()} == {name: a.tobytes() for name, a in exported.items()}
    size, lines = sum(array.nbytes for array in exported.values()), read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [0 < line["publish_bytes"] < 0.02 * size for line in lines] == [True] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer.learning-rate 0.5", "Process 1 has trainer.learning_rate = 0.5"),
        repeat("--run-dir elsewhere", "Process 1 does not see the checkpoints of process 0"),
    ],
)
def test_processes_that_cannot_work_together_both_end_and_say_why(start, tmp_path, flags, message):
    hosts = ["--trainer.hosts.count", 2, "--trainer.hosts.coordinator", free_address()]
    other = ["--trainer.hosts.index", 1, *flags.split()]
    with start(tmp_path, *hosts, devices=1) as first, start(tmp_path, *hosts, *other, log="log-1", devices=1) as second:
        assert message in first.finish(status=2)
        second.wait_for_no_survivors()


def test_a_checkpoint_folder_that_another_process_does_not_see_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(host_checks, "SHARING_SECONDS", 1)
    monkeypatch.setattr(host_checks.hosts, "gather", lambda sees_it: [sees_it, False])
    with pytest.raises(UserError, match="Process 1 does not see the checkpoints of process 0"):
        host_checks.check_shared_folder(str(tmp_path), "probe")
    assert list(tmp_path.iterdir()) == []


def test_a_folder_for_checkpoints_belongs_to_one_run(tmp_path):
    for _ in range(2):
        claim(tmp_path / "shared", "/runs/a")
    with pytest.raises(UserError, match="has the checkpoints of /runs/a"):
        claim(tmp_path / "shared", "/runs/b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: models.edit_config(model, rms_norm_eps=0.5), "it has rms_norm_eps = 1e-06, and .* has 0.5"),
        (lambda model: models.write_model(model, seed=1), "the weights of .* are not those that it started from"),
        (lambda model: {"lora": {"rank": 4}}, "lora.rank = 0, not 4"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused_by_name(tiny, unbroken, tmp_path, change, message):
    model = shutil.copytree(tiny(), tmp_path / "moved")
    saved, settings = Checkpoint(unbroken / "checkpoints" / str(STEPS)), {"run_dir": "x", "model": {"path": str(model)}}
    check_same_model(saved, read_model(RunConfig(**settings)))
    more = change(model)
    with pytest.raises(UserError, match=message):
        check_same_model(saved, read_model(RunConfig(**settings | (more if isinstance(more, dict) else {}))))
