"""A pipeline on real processes, joined over loopback. None has a device of every stage."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from bridge.checkpoint.format import Checkpoint
from bridge.transfer.pieces import Assembly
from tests.support.algorithm_formulas import assert_same
from tests.support.gradients import policy_gradient
from tests.support.processes import free_address
from tests.support.published import own_weights
from tests.support.tiers import repeat
from trainer_jax.engine.weight_diff import assign_owners

pytestmark = pytest.mark.slow

NORMALISATIONS = ["episodes", "tokens", "constant"]
TRAINING = {"tokens_per_microbatch": 96, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.1}

SETUP = """
import pickle, sys, time
from pathlib import Path
import numpy as np
from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.saver import Saver
from bridge.hf.model_folder import ModelFolder, read_companions
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.rl.step_items import scored_samples
from trainer_jax.rl.trainer import Trainer
from trainer_jax.settings import HostSettings

index, count, coordinator, folder = *sys.argv[1:4], Path(sys.argv[4])
hosts.join(HostSettings(count=count, index=index, coordinator=coordinator))
model, recipe, samples, normalisations = pickle.loads((folder / "job").read_bytes())
trainer, saver, report = Trainer(ModelFolder(model), recipe), Saver(folder / "checkpoints", 1), {}
policy = trainer.policy
lockstep.register(saver)
"""
TRAIN = """
@lockstep.on_every_host(recoverable=False)
def note_gradient(label):
    gradient, _ = policy._take_gradient()
    report[label] = [(each.parameter.name, np.asarray(gradient[key])) for key, each in policy.params.variables.items()]

@lockstep.on_every_host(recoverable=False)
def reopen_and_publish():
    saver.wait()
    policy.restore(Checkpoint(folder / "checkpoints" / "1"))
    report["pieces"] = list(policy.tracker.take_changes())

if hosts.index():
    lockstep.follow()
else:
    for normalisation in normalisations:
        trainer._algorithm = trainer._algorithm.model_copy(update={"normalisation": normalisation})
        result = trainer.add_policy_gradient(trainer.prepare(scored_samples(samples)))
        report["loss", normalisation] = result.sums["loss"]
        note_gradient(normalisation)
    report["metrics"] = trainer.step(samples)
    policy.save(saver, Info(step=1, dtypes={}), read_companions(model))
    report["log_probs"] = trainer.log_probs(samples)
    reopen_and_publish()
    lockstep.release()
(folder / index).write_bytes(pickle.dumps(report))
"""
FAIL = """
import os
from trainer_jax.engine.stage import EarlyStage, LastStage

def fail(*_):
    raise ValueError("RESOURCE_EXHAUSTED")

EarlyStage.add_gradient = LastStage.add_gradient = fail
try:
    lockstep.follow() if hosts.index() else trainer.step(samples)
except Exception as error:
    (folder / index).write_bytes(pickle.dumps((type(error).__name__, lockstep.is_intact())))
while not all((folder / each).exists() for each in "01"):
    time.sleep(0.05)
time.sleep(0 if hosts.index() else 2)  # JAX ends a process whose coordinator has gone.
os._exit(0)
"""


def run_processes(program, count, devices, folder, *job):
    (folder / "job").write_bytes(pickle.dumps(job))
    environment, address = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}, free_address()
    commands = [[sys.executable, "-c", SETUP + program, str(n), str(count), address, folder] for n in range(count)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=280) for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads((folder / str(index)).read_bytes()) for index in range(count)]


def with_mesh(recipe, mesh):
    settings = recipe.settings
    return replace(recipe, settings=settings.model_copy(update={"mesh": settings.mesh.model_copy(update=mesh)}))


@pytest.mark.matrix
def test_after_an_error_in_every_stage_no_host_goes_on_to_another_collective(
    tiny, make_trainer, make_samples, tmp_path
):
    recipe = with_mesh(make_trainer(**TRAINING)._recipe, {"pipeline": 2})
    assert run_processes(FAIL, 2, 1, tmp_path, tiny(), recipe, make_samples(), []) == [("UserError", False)] * 2


@pytest.mark.parametrize(
    ("variant", "mesh", "count", "devices"),
    [
        ("llama", {"pipeline": 2}, 2, 1),
        repeat("llama", {"pipeline": 2, "tensor": 2, "context": 2}, 2, 4),
        repeat("qwen3-moe-periodic", {"pipeline": 4}, 2, 2),
        repeat("llama", {"pipeline": 2, "fsdp": 2}, 4, 1),
    ],
)
def test_processes_train_save_and_publish_as_one_device(
    tiny, make_trainer, make_samples, tmp_path, variant, mesh, count, devices
):
    single, samples = make_trainer(variant, **TRAINING), make_samples()
    normalisations = NORMALISATIONS if count == 2 else []  # Only a process with a whole stage can read its gradient.
    job = tiny(variant), with_mesh(single._recipe, mesh), samples, normalisations
    first, *others = run_processes(TRAIN, count, devices, tmp_path, *job)

    for normalisation in normalisations:
        single._algorithm = single._algorithm.model_copy(update={"normalisation": normalisation})
        expected, parts = policy_gradient(single, samples), {}
        for name, part in first[normalisation] + others[0][normalisation]:
            parts.setdefault(name, []).append(part)
        assert_same({name: np.concatenate(own) for name, own in parts.items()}, expected.gradient)
        assert first["loss", normalisation] == pytest.approx(expected.sums["loss"], abs=1e-5)
    assert first["metrics"] == pytest.approx(single.step(samples), rel=1e-4, abs=1e-6, nan_ok=True)

    updated = jax.tree.map(np.array, single.state)
    single.policy.restore(Checkpoint(tmp_path / "checkpoints" / "1"))
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=2e-6), single.state, updated)
    # The head, in the second process, has followed the first one's update of a tied embedding.
    np.testing.assert_allclose(np.concatenate(first["log_probs"]), np.concatenate(single.log_probs(samples)), atol=1e-4)

    assembly, owners = Assembly(), assign_owners(single.policy.params.parameters, count)
    for owner, name, piece in (piece for report in (first, *others) for piece in report["pieces"]):
        assert owner == owners[name]
        assembly.add(name, piece)
    np.testing.assert_equal(assembly.update(), own_weights(single.policy, "bfloat16"))
