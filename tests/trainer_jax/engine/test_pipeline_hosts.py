"""A pipeline on two real processes, joined over loopback. Neither has a device of the other's stages."""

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

PROGRAM = """
import pickle, sys
from pathlib import Path
import numpy as np
from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.saver import Saver
from bridge.hf.model_folder import ModelFolder, read_companions
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.rl.step_items import scored_samples
from trainer_jax.rl.trainer import Trainer
from trainer_jax.settings import HostSettings

index, coordinator, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
hosts.join(HostSettings(count=2, index=index, coordinator=coordinator))
model, recipe, samples, normalisations = pickle.loads((folder / "job").read_bytes())
trainer, saver, report = Trainer(ModelFolder(model), recipe), Saver(folder / "checkpoints", 1), {}
policy = trainer.policy
lockstep.register(saver)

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


def run_on_two_processes(folder, devices, *job):
    (folder / "job").write_bytes(pickle.dumps(job))
    environment, address = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}, free_address()
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM, index, address, folder], env=environment) for index in "01"
    ]
    try:
        assert [process.wait(timeout=280) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads((folder / index).read_bytes()) for index in "01"]


@pytest.mark.parametrize(
    ("variant", "mesh", "devices"),
    [repeat("llama", {"pipeline": 2, "tensor": 2}, 2), repeat("qwen3-moe-periodic", {"pipeline": 4}, 2)],
)
def test_two_processes_train_save_and_publish_as_one_device(
    tiny, make_trainer, make_samples, tmp_path, variant, mesh, devices
):
    single, samples = make_trainer(variant, **TRAINING), make_samples()
    settings = single._recipe.settings
    settings = settings.model_copy(update={"mesh": settings.mesh.model_copy(update=mesh)})
    recipe = replace(single._recipe, settings=settings)
    first, second = run_on_two_processes(tmp_path, devices, tiny(variant), recipe, samples, NORMALISATIONS)

    for normalisation in NORMALISATIONS:
        single._algorithm = single._algorithm.model_copy(update={"normalisation": normalisation})
        expected, parts = policy_gradient(single, samples), {}
        for name, part in first[normalisation] + second[normalisation]:
            parts.setdefault(name, []).append(part)
        assert_same({name: np.concatenate(own) for name, own in parts.items()}, expected.gradient)
        assert first["loss", normalisation] == pytest.approx(expected.sums["loss"], abs=1e-5)
    assert first["metrics"] == pytest.approx(single.step(samples), rel=1e-4, abs=1e-6, nan_ok=True)

    updated = jax.tree.map(np.array, single.state)
    single.policy.restore(Checkpoint(tmp_path / "checkpoints" / "1"))
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=2e-6), single.state, updated)
    # The head, in the second process, has followed the first one's update of a tied embedding.
    np.testing.assert_allclose(np.concatenate(first["log_probs"]), np.concatenate(single.log_probs(samples)), atol=1e-4)

    assembly, owners = Assembly(), assign_owners(single.policy.params.parameters, 2)
    for owner, name, piece in first["pieces"] + second["pieces"]:
        assert owner == owners[name]
        assembly.add(name, piece)
    np.testing.assert_equal(assembly.update(), own_weights(single.policy, "bfloat16"))
