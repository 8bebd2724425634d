"""Errors end a run without losing its finished steps, and a start never loses its records."""

import logging
import math
import re
import shutil
import signal

import pytest

from bridge.checkpoint.format import Checkpoint
from bridge.checkpoint.saver import Saver
from bridge.errors import UserError
from tandem.training.distributed import DistributedTrainer
from tests.support.local_runs import FAIL, contents, steps_in, train, write_project
from tests.support.processes import Command, free_address, read_lines
from trainer_jax.engine.engine import Engine
from trainer_jax.rl.trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tandem")
    return write_project(tmp_path, tiny())


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("unbroken"), tiny())
    train(folder, "--trainer.save-every", 3)
    return folder / "run"


@pytest.fixture
def finished(project, unbroken):
    """A project with a copy of the unbroken run, which has checkpoints of steps 3 and 6."""
    shutil.copytree(unbroken, project / "run")
    return project


def assert_same_run(run, unbroken):
    for name in ("metrics.jsonl", "timeline.jsonl"):
        assert [line["step"] for line in read_lines(run / name)] == list(range(7))
    ours, theirs = (read_lines(each / "metrics.jsonl") for each in (run, unbroken))
    assert [line.get("grad_norm") for line in ours] == [line.get("grad_norm") for line in theirs]
    assert ours[-1]["eval_reward"] == 6 / 8
    for step in range(1, 7):
        samples = read_lines(run / "rollouts" / f"{step}.jsonl")
        assert [sample["index"] for sample in samples] == list(range(4 * step - 4, 4 * step))
        assert all(len(sample["tokens"]) > 3 for sample in samples)  # The log hook empties them afterwards.
    assert (run / "model/model.safetensors").read_bytes() == (unbroken / "model/model.safetensors").read_bytes()


def test_a_run_that_fails_in_a_new_way_at_each_step_loses_none_and_ends_as_an_unbroken_one(
    project, unbroken, monkeypatch
):
    run = project / "run"

    def fails(message, saved):
        with pytest.raises(UserError, match=message):
            train(project)
        info = Checkpoint(run / "checkpoints" / str(steps_in(run / "checkpoints")[-1])).info
        assert (info.step, info.experience["position"]["step"]) == (saved, saved)
        assert info.kernels["attention"] == "tiled attention"
        assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == list(range(saved + 1))
        assert not (run / "model").exists()

    (project / "rollout-2").write_text(FAIL)
    fails("The service is down", 1)
    (project / "rollout-2").unlink()

    def prepare(trainer, scored, real=Trainer.prepare):
        if scored[0].sample.index == 8:
            raise UserError("The trainer ran out of memory in step 3.")
        return real(trainer, scored)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "prepare", prepare)
        fails("out of memory in step 3", 2)

    def publish(trainer, step, real=DistributedTrainer.publish):
        if step == 3:
            raise UserError("The sync folder is full.")
        return real(trainer, step)

    with monkeypatch.context() as patch:
        patch.setattr(DistributedTrainer, "publish", publish)
        fails("The sync folder is full", 3)

    (run / "rollouts" / ".4.jsonl.tmp").mkdir()
    fails(r"Cannot write .*rollouts/4\.jsonl", 4)
    (run / "rollouts" / ".4.jsonl.tmp").rmdir()

    (project / "eval-6").write_text(f"assert (HERE / 'run/checkpoints/6').is_dir(); {FAIL}")
    fails("RuntimeError: The service is down", 6)
    (project / "eval-6").unlink()
    train(project)
    assert_same_run(run, unbroken)


def test_a_kill_during_an_evaluation_leaves_no_step_without_its_lines(finished, unbroken, caplog):
    run = finished / "run"
    for name in ("metrics.jsonl", "timeline.jsonl"):
        (run / name).write_text("".join((run / name).read_text().splitlines(keepends=True)[:-1]))
    (run / "evals" / "6.jsonl").unlink()
    shutil.rmtree(run / "model")
    (finished / "eval-6").write_text(FAIL)
    train(finished)
    assert "failed again, so the model is exported without it" in caplog.text
    assert (run / "model/model.safetensors").read_bytes() == (unbroken / "model/model.safetensors").read_bytes()
    ours, theirs = (read_lines(each / "metrics.jsonl") for each in (run, unbroken))
    assert [(line["step"], line.get("loss")) for line in ours] == [(line["step"], line.get("loss")) for line in theirs]


def test_a_closed_terminal_lets_the_step_finish_and_saves_it(project, monkeypatch):
    def step(trainer, samples, number, real=Trainer.step):
        signal.raise_signal(signal.SIGHUP)
        return real(trainer, samples, number)

    monkeypatch.setattr(Trainer, "step", step)
    earlier = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(SystemExit, match="143"):
            train(project)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert steps_in(project / "run" / "checkpoints") == [1]


def test_a_step_that_is_half_applied_is_not_saved(project, monkeypatch, caplog):
    updates = []

    def optim_step(engine, rate, real=Engine.optim_step):
        if len(updates) == 3:
            raise UserError("The trainer ran out of memory.")
        updates.append(rate)
        return real(engine, rate)

    monkeypatch.setattr(Engine, "optim_step", optim_step)
    with pytest.raises(UserError, match="out of memory"):
        train(project, "--algorithm.minibatches", 2)
    assert steps_in(project / "run" / "checkpoints") == []
    assert "Step 1 could not be saved: the next step had already changed" in caplog.text


def test_a_failed_save_does_not_hide_the_error_and_only_the_same_settings_start_again(project, monkeypatch, caplog):
    def save(*_):
        raise UserError("The disk is full.")

    run = project / "run"
    (project / "rollout-3").write_text(FAIL)
    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", save)
        with pytest.raises(UserError, match="The service is down"):
            train(project)
    assert "Step 2 could not be saved: The disk is full." in caplog.text

    before = contents(run)
    for flags in (["--seed", 1], ["--trainer.checkpoint-dir", project / "elsewhere"]):
        with pytest.raises(UserError, match=rf"up to step 2, and no checkpoint.*other settings: {flags[0][2:7]}"):
            train(project, *flags)
    assert contents(run) == before

    def interrupt(*_):
        raise KeyboardInterrupt

    (project / "rollout-3").unlink()
    monkeypatch.setattr("tandem.reporting.alerts.Alerts.check", lambda _, line: line["step"] and interrupt())
    with pytest.raises(KeyboardInterrupt):
        train(project)
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == [0, 1]
    assert steps_in(run / "checkpoints") == []  # Ctrl-C waits for no save.
    for name in ("metrics.jsonl", "rollouts/2.jsonl"):
        assert (run / "abandoned" / "1" / name).read_bytes() == before[run / name]


def test_a_start_that_misses_the_checkpoints_is_refused_and_says_where_they_are(finished):
    run, elsewhere = finished / "run", finished / "elsewhere"
    shutil.rmtree(run / "model")

    def refused(message, *flags):
        before = contents(finished / "run")
        with pytest.raises(UserError, match=message):
            train(finished, *flags)
        assert contents(finished / "run") == before

    refused(f"is step 6 in {run}/checkpoints.* Leave trainer.checkpoint_dir", "--trainer.checkpoint-dir", elsewhere)
    with pytest.raises(UserError, match=f"has the checkpoints of {run}"):
        train(finished, "--run-dir", finished / "other", "--trainer.checkpoint-dir", run / "checkpoints")
    (run / "checkpoints").rename(elsewhere)
    refused("had a checkpoint of step 6, but there is none")
    train(finished, "--trainer.checkpoint-dir", elsewhere, "--trainer.steps", 7)
    refused(f"is step 7 in {elsewhere}.* Set trainer.checkpoint_dir to {elsewhere}", "--trainer.steps", 8)


def test_a_resume_with_another_optimizer_is_refused_and_changes_nothing(finished):
    before = contents(finished / "run")
    with pytest.raises(UserError, match=r'Set trainer\.optimizer = "adamw" to resume'):
        train(finished, "--trainer.optimizer", "muon", "--trainer.steps", 7)
    assert contents(finished / "run") == before


def test_after_damage_to_a_checkpoint_and_the_records_the_message_leads_to_the_same_run(finished, unbroken, caplog):
    run = finished / "run"
    shutil.rmtree(run / "checkpoints" / "6" / "optimizer")
    before = contents(run)
    for steps in (6, 7):
        with pytest.raises(UserError, match=r"checkpoints/6 is damaged.*last whole checkpoint is \S+/3") as caught:
            train(finished, "--trainer.steps", steps)
    assert contents(run) == before
    shutil.rmtree(re.search(r"remove (\S+) and run the same command", str(caught.value))[1])

    first, *rest = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([first, b"\0\xff{\n", *rest]))
    for name in ("run.json", "evals/0.jsonl"):
        (run / name).write_text("{")
    train(finished)
    assert_same_run(run, unbroken)
    for message in ("metrics.jsonl is damaged at line 2", "run.json is missing or damaged", "evals/0.jsonl, line 1"):
        assert caplog.text.count(message) == 1


def test_a_longer_cosine_run_warns_with_the_rates_and_keeps_the_earlier_length(project, caplog):
    for steps in (3, 6):
        assert "jumps" not in caplog.text
        train(project, "--trainer.schedule", "cosine", "--trainer.steps", steps)
    before, after = (1e-3 * (1 + math.cos(math.pi * share)) / 2 for share in (2 / 3, 3 / 6))
    assert f"jumps from {before:.3g} at step 3 to {after:.3g} at step 4" in caplog.text
    [change] = read_lines(project / "run" / "changes.jsonl")
    assert (change["step"], change["before"], change["after"]) == (3, {"trainer.steps": 3}, {"trainer.steps": 6})


def test_a_short_run_without_any_reward_fails_and_leaves_nothing_to_resume_or_use(project, caplog):
    (project / "unscored").touch()
    with pytest.raises(UserError, match=r"Nothing was trained.* no step had a scored sample"):
        train(project, "--trainer.steps", 2, "--trainer.save-every", 1)
    assert "The trained model" not in caplog.text
    assert steps_in(project / "run" / "checkpoints") == []
    assert not (project / "run" / "model").exists()


def test_a_resumed_run_without_any_reward_fails_and_keeps_its_model(finished, unbroken):
    (finished / "unscored").touch()
    with pytest.raises(UserError, match="Nothing was trained after step 6"):
        train(finished, "--trainer.steps", 7)
    assert steps_in(finished / "run" / "checkpoints") == [3, 6]
    weights = [(run / "model/model.safetensors").read_bytes() for run in (finished / "run", unbroken)]
    assert weights[0] == weights[1]


# Every host imports a loss plugin. This one makes the third update fail on the given hosts, before it changes a weight.
FAILING_UPDATE = """
import itertools, jax
from bridge.errors import UserError
from trainer_jax.engine.weight_diff import ChangeTracker
from trainer_jax.parallel import lockstep

lockstep.PATIENCE_SECONDS = {patience}
updates = itertools.count(1)

def before_update(tracker):
    if next(updates) == 3 and jax.process_index() in {hosts}:
        raise UserError("The service is down.")

ChangeTracker.keep_published_bits = before_update

def loss(tokens, settings):
    return -tokens.advantages * tokens.log_probs
"""


@pytest.mark.parametrize(
    ("name", "code", "saved"),
    [
        ("loss.py", FAILING_UPDATE.format(hosts=[0, 1], patience=60), [2]),
        pytest.param("advantage-3", FAIL, [2], marks=pytest.mark.matrix),
        pytest.param("rollout-3", FAIL, [2], marks=pytest.mark.matrix),
        pytest.param("loss.py", FAILING_UPDATE.format(hosts=[0], patience=1), [], marks=pytest.mark.matrix),
    ],
    ids=["in an update on both hosts", "in the advantages", "between steps", "in an update on one host"],
)
def test_two_processes_save_after_an_error_if_they_can_and_both_end(project, name, code, saved):
    (project / name).write_text(code)
    flags = ["train", "config.toml", "--algorithm.advantage", "plugins.py:advantage", "--trainer.hosts.count", 2]
    flags += ["--trainer.hosts.coordinator", free_address()]
    if name == "loss.py":
        flags += ["--algorithm.loss", "loss.py:loss"]
    with (
        Command(project / "0.log", *flags) as first,
        Command(project / "1.log", *flags, "--trainer.hosts.index", 1) as second,
    ):
        assert "The service is down" in first.finish(status=2)
        second.wait_for_no_survivors()
    assert steps_in(project / "run" / "checkpoints") == saved
    for step in saved:
        Checkpoint(project / "run" / "checkpoints" / str(step)).verify()
