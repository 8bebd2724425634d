"""The choice among candidates, with scripted checks and times."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bridge.checkpoint.format import Checkpoint
from tests.support.own_loop import small_trainer
from tests.support.processes import free_address
from tests.support.trials import CHECKED, ScriptedTrial
from trainer_jax.kernels.attention import blockwise
from trainer_jax.kernels.choice import choosing
from trainer_jax.kernels.choice.choosing import choose, seconds_for
from trainer_jax.kernels.choice.rehearsal import READY, crash_in_rehearsal
from trainer_jax.kernels.selection import AttentionTrial, choose_attention

TRIAL = ScriptedTrial("cpu", "bfloat16", ("raising", "slow", "wrong", "fast"))


@pytest.fixture(autouse=True)
def seconds(monkeypatch, tmp_path):
    """The time that each candidate takes. Timing one that is missing raises."""
    times = {"slow": 2.0, "wrong": 0.1, "fast": 1.0}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choosing, "seconds_for", lambda trial, candidate: times[candidate.name])
    CHECKED.clear()
    return times


def test_the_fastest_of_those_that_pass_is_chosen():
    kernel, problems = choose(TRIAL)
    assert (kernel.name, problems) == ("fast", ["raising failed: unsupported", "wrong is off by 1"])


def test_the_earlier_candidate_wins_a_near_tie_and_one_that_cannot_be_timed_ranks_last(seconds):
    seconds["slow"] = 1.02
    assert choose(replace(TRIAL, names=("untimed", "slow", "fast"))).kernel.name == "slow"


def test_a_kernel_that_stores_its_mask_is_tried_only_if_no_other_passes(monkeypatch):
    kernels = blockwise(8)._replace(name="fast", dense_mask=True), blockwise(8)._replace(name="slow")
    trial = AttentionTrial("cpu", "bfloat16", (), 1, 128, 16, kernels)
    monkeypatch.setattr(AttentionTrial, "deviation", ScriptedTrial.deviation)
    assert (choose_attention(trial).kernel.name, CHECKED) == ("slow", ["slow"])
    monkeypatch.setenv("WRONG_HERE", "slow")
    assert choose_attention(trial).kernel.name == "fast"


def test_a_candidate_whose_timed_results_are_not_finite_loses(monkeypatch):
    results = {"fast": np.array([1, np.nan]), "slow": np.ones(2)}
    monkeypatch.setattr(choosing, "seconds_for", seconds_for)
    monkeypatch.setattr(choosing, "TIE", 1e12)  # Any two finite times tie, and then the earlier candidate wins.
    monkeypatch.setattr(ScriptedTrial, "workload", lambda _, candidate: lambda: [results[candidate.name]])
    assert choose(replace(TRIAL, names=("fast", "slow"))).kernel.name == "slow"
    assert choose(replace(TRIAL, names=("fast",))) == (None, ["fast gives values that are not finite"])


def test_a_later_start_checks_only_the_cached_choice(seconds):
    choose(TRIAL)
    seconds["slow"] = 0.5
    CHECKED.clear()
    assert (choose(TRIAL).kernel.name, CHECKED) == ("fast", ["fast"])


def test_other_shapes_or_libraries_choose_afresh(seconds, monkeypatch):
    choose(TRIAL)
    seconds["slow"] = 0.5
    assert choose(replace(TRIAL, dtype="float32")).kernel.name == "slow"
    monkeypatch.setattr(choosing, "LIBRARIES", ("numpy",))
    assert choose(TRIAL).kernel.name == "slow"


def test_a_cached_choice_that_no_longer_passes_is_replaced(monkeypatch):
    choose(TRIAL)
    monkeypatch.setenv("WRONG_HERE", "fast")
    assert choose(TRIAL).kernel.name == "slow"


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"wrong"])
def test_a_damaged_cache_is_repaired(tmp_path, content):
    choose(TRIAL)
    [file] = (tmp_path / "tandem" / "kernels").iterdir()
    file.write_bytes(content)
    assert (choose(TRIAL).kernel.name, file.read_text()) == ("fast", "fast")


def test_a_cache_that_cannot_be_written_does_not_matter(tmp_path):
    (tmp_path / "tandem").write_text("This is not a folder.")
    assert choose(TRIAL).kernel.name == "fast"


def test_a_resumed_run_keeps_its_choice_although_another_is_faster_and_cached(caplog):
    choose(TRIAL)
    assert choose(TRIAL, "slow").kernel.name == "slow"
    assert "afresh" not in caplog.text
    assert choose(TRIAL).kernel.name == "fast"


@pytest.mark.parametrize(("stored", "reason"), [("wrong", "wrong is off by 1"), ("gone", "it is no candidate")])
def test_a_resumed_run_whose_choice_no_longer_passes_chooses_afresh_and_says_so(caplog, stored, reason):
    assert choose(TRIAL, stored).kernel.name == "fast"
    assert f"This run used {stored} for a job, but must choose afresh, since {reason}" in caplog.text


@pytest.mark.slow
def test_a_candidate_that_crashes_its_process_is_rejected_and_the_run_goes_on():
    kernel, problems = choose(replace(TRIAL, names=("crashing", "fast")), rehearses=True)
    assert (kernel.name, problems, CHECKED) == ("fast", ["crashing crashed with status -9"], ["fast"])


@pytest.mark.matrix
@pytest.mark.slow
def test_a_rehearsal_blames_a_candidate_neither_for_an_exception_nor_for_a_device_that_it_cannot_open():
    assert crash_in_rehearsal(TRIAL, "raising") is None
    assert crash_in_rehearsal(replace(TRIAL, platform="tpu", names=("crashing",)), "crashing") is None


def test_a_rehearsal_blames_a_candidate_that_hangs(monkeypatch):
    def time_out(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout, f"{READY}\n".encode())

    monkeypatch.setattr(subprocess, "run", time_out)
    assert crash_in_rehearsal(TRIAL, "slow") == "did not finish in 600 s"


@pytest.mark.slow
def test_a_saved_trainer_resumes_with_its_kernel_and_plans_that_kernels_memory(tiny, make_trainer, tmp_path):
    with small_trainer(tiny()) as trainer:
        checkpoint = Checkpoint(trainer.save(tmp_path / "saved"))
    assert checkpoint.info.kernels == {"attention": "tiled attention"}
    kernels = [blockwise(8)._replace(name="fast"), blockwise(8)._replace(name="tiled attention", scratch_arrays=1000)]
    resumed = make_trainer(options={"kernels": kernels}, resume_from=checkpoint).plan
    assert (resumed.runtime.kernel, resumed.kernels) == (kernels[1], checkpoint.info.kernels)
    budgets = resumed.budget, resumed.budget._replace(scratch_arrays=0)
    with_scratch, without = (sum(each.activations(128, "full").values()) for each in budgets)
    assert with_scratch > 2 * without


TWO_HOSTS = """
import json, os, sys
from tests.support.trials import ScriptedTrial
from trainer_jax.kernels.choice import choosing
from trainer_jax.parallel import hosts
from trainer_jax.settings import HostSettings

index, coordinator, folder = sys.argv[1:]
hosts.join(HostSettings(count=2, index=index, coordinator=coordinator))
os.environ["WRONG_HERE"] = "a" if hosts.index() else ""
times = [{"b": 1, "c": 3, "d": 9, "e": 0}, {"b": 9, "c": 3, "d": 1}][hosts.index()]
choosing.seconds_for = lambda trial, candidate: times[candidate.name]
trial = ScriptedTrial("cpu", "bfloat16", ("a", *times))
names = []
for start, stored in enumerate([None, None, "d"]):
    os.environ["XDG_CACHE_HOME"] = f"{folder}/{hosts.index() * (start + 1)}"  # Only process 0 keeps its cache.
    names.append(choosing.choose(trial, None if hosts.index() else stored).kernel.name)
print(json.dumps(names))
"""


@pytest.mark.slow
def test_hosts_with_different_results_and_caches_make_the_same_choice(tmp_path):
    arguments, environment = (free_address(), tmp_path), os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    commands = ([sys.executable, "-c", TWO_HOSTS, index, *arguments] for index in "01")
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for command in commands]
    try:
        names = [json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert names == [["c", "c", "d"]] * 2
    assert [file.read_text() for file in (tmp_path / "2" / "tandem" / "kernels").iterdir()] == ["c"]
