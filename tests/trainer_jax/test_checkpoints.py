import json

import jax
import numpy as np
import pytest

from bridge.convert.checkpoint import Checkpoint, saved_steps
from bridge.convert.folders import convert
from bridge.errors import UserError
from bridge.huggingface import ModelFolder, read_companions


def state_of(trainer):
    return jax.tree.map(np.array, (trainer.params, trainer.optimizer_state))


@pytest.fixture(scope="module")
def saved(tiny, make_trainer, make_samples, tmp_path_factory):
    """A run folder with the checkpoint of step 1 from four devices, and what that trainer held and did next."""
    run, trainer = tmp_path_factory.mktemp("run"), make_trainer(devices=4, learning_rate=1e-2, adam_epsilon=1e-3)
    trainer.step(make_samples())
    trainer.save(run / "checkpoints" / "1", read_companions(tiny()), step=1, experience={"taken": 3})
    first, published = state_of(trainer), trainer.published_weights()
    trainer.step(make_samples(seed=1))
    return run, first, published, state_of(trainer)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_checkpoint_from_four_devices_carries_on_with_fewer(saved, make_trainer, make_samples, devices):
    run, first, _, second = saved
    checkpoint = Checkpoint(run / "checkpoints" / "1")
    assert (checkpoint.info.step, checkpoint.info.experience) == (1, {"taken": 3})
    trainer = make_trainer(devices=devices, resume_from=checkpoint, learning_rate=1e-2, adam_epsilon=1e-3)
    assert all(len(array.sharding.device_set) == devices for array in trainer.params.values())
    jax.tree.map(np.testing.assert_array_equal, state_of(trainer), first)
    trainer.step(make_samples(seed=1))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), state_of(trainer), second)


def test_the_export_of_a_run_holds_the_published_bits(saved, tmp_path):
    run, _, published, _ = saved
    convert(str(run), tmp_path / "model")
    exported = ModelFolder(tmp_path / "model")
    assert {name: exported.read(name).tobytes() for name in exported.stored} == {
        name: array.tobytes() for name, array in published.items()
    }


def test_a_checkpoint_of_another_model_is_refused(saved, make_trainer):
    with pytest.raises(UserError, match="another model"):
        make_trainer("qwen3", resume_from=Checkpoint(saved[0] / "checkpoints" / "1"))


def test_a_failed_save_leaves_the_last_checkpoint_as_the_newest(tiny, make_trainer, tmp_path):
    trainer, files = make_trainer(), read_companions(tiny())
    trainer.save(tmp_path / "1", files, 1, {})
    with pytest.raises(OSError, match="too long"):
        trainer.save(tmp_path / "2", files | {"x" * 300: b""}, 2, {})
    assert saved_steps(tmp_path) == [1]


def test_a_later_format_is_refused(tiny, tmp_path):
    convert(str(tiny()), tmp_path / "checkpoint")
    info = tmp_path / "checkpoint" / "tandem" / "metadata"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format 99"):
        Checkpoint(tmp_path / "checkpoint")
