"""The doctor's test run. `tests/e2e/test_doctor.py` has the forms that start vLLM."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import torch

from rollout.sample import Sample
from tandem.commands import doctor as command
from tandem.config import load_config
from tandem.doctor import model, packages, reference_server, report, trials, verdicts
from tandem.doctor.findings import Finding, Level
from tandem.doctor.processes import Child, ChildFailed
from tandem.launch.gpu_shares import share_memory
from tandem.launch.placement import place
from tandem.records.run_folder import RunFolder
from tests.support import models
from tests.support.listed_gpus import list_gpus
from tests.support.partial_install import SERVER, TRAINER, without
from tests.support.processes import Command, read_lines
from trainer_jax.kernels import probe
from trainer_jax.kernels.attention import blockwise

WEIGHTS = model.random_weights()
TOKENS = np.random.default_rng(0).integers(model.VOCABULARY, size=(8, 24)).tolist()


def samples_of(log_probs):
    return [Sample(tokens=row, response_length=16, rollout_log_probs=log_probs(row, 16).tolist()) for row in TOKENS]


def failed_checks(output):
    return re.findall(r"^FAIL +(.*?):", output, re.MULTILINE)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """An empty folder, which is the temporary one of this process and its children."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize(("dtype", "low", "high"), [(torch.float32, 0, 1e-5), (torch.bfloat16, 1e-3, 0.05 / 3)])
def test_numpy_matches_transformers_well_within_the_bound_of_each_dtype(tmp_path, dtype, low, high):
    model.write_model(tmp_path / "model", WEIGHTS)
    theirs = models.reference(tmp_path / "model").to(dtype)
    theirs.lm_head.register_forward_hook(lambda _, __, logits: logits.float())
    samples = samples_of(lambda *given: models.response_log_probs(theirs, *given))
    assert low <= verdicts.gap_to(WEIGHTS, samples) < high


def test_the_logs_that_are_kept_hold_no_secrets(tmp_path, temporary, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-private-value")
    (tmp_path / "serve.log").write_text("Denied: a-private-value\nThe proxy is http://me:hunter22@proxy:3128\n")
    kept = (command._keep_logs(tmp_path) / "serve.log").read_text()
    assert kept == "Denied: REDACTED\nThe proxy is http://REDACTED@proxy:3128\n"


@pytest.mark.slow
def test_the_trainer_alone_passes_and_leaves_nothing_behind(tmp_path, temporary):
    with Command(tmp_path / "log", "doctor", **without(SERVER, tmp_path)) as doctor:
        output = doctor.finish()
        assert doctor.survivors() == []
    passed = re.findall(r"^ok +(.*?):", output, re.MULTILINE)
    assert passed[-5:] == ["attention kernel", "training", "logprob gap", "weight update", "save and export"]
    assert "The trainer alone" in output
    assert list(temporary.iterdir()) == []


@pytest.mark.slow
def test_a_server_that_keeps_its_first_weights_fails_the_run_and_the_logs_are_kept(
    tmp_path, temporary, monkeypatch, capsys
):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("PYTHONPATH", without(SERVER, tmp_path)["PYTHONPATH"])
    monkeypatch.setattr(command, "has_server", lambda: False)
    monkeypatch.setattr(trials.Trials, "kernel", lambda _: iter(()))
    monkeypatch.setattr(reference_server, "Reference", lambda _: model.Reference(WEIGHTS))
    assert not command.doctor(None, 600)
    output = capsys.readouterr().out
    assert failed_checks(output) == ["logprob gap", "weight update", "save and export"]
    [logs] = temporary.iterdir()
    assert logs.name in output
    assert "step 3/3" in (logs / "tandem-train.log").read_text()
    _, first, second, third = read_lines(logs / "metrics.jsonl")
    assert first["logprob_gap"] < 1e-3
    assert third["logprob_gap"] > 2 * verdicts.GAP_BOUNDS["bfloat16"]  # Even a GPU's wide bound would catch it.
    # The run tries both ways of publishing.
    assert first["publish_bytes"] < sum(array.nbytes for array in WEIGHTS.values()) / 2 < second["publish_bytes"]


@pytest.mark.slow
def test_a_server_alone_fails_if_its_logprobs_are_wrong(tmp_path):
    environment = without(TRAINER, tmp_path)
    environment["PYTHONPATH"] += f":{Path(__file__).parents[3]}"
    with (tmp_path / "site" / "sitecustomize.py").open("a") as start:  # Its engine gives every token -4.
        start.write("import sys, tests.support.light_server as light\nsys.modules['rollout.server.engine'] = light\n")
    with Command(tmp_path / "log", "doctor", TMPDIR=str(tmp_path), **environment) as doctor:
        assert failed_checks(doctor.finish(status=1)) == ["logprob gap"]
        assert doctor.survivors() == []


@pytest.mark.slow
def test_a_host_with_neither_side_fails_with_status_1(tmp_path):
    with Command(tmp_path / "log", "doctor", **without(TRAINER + SERVER, tmp_path)) as doctor:
        assert failed_checks(doctor.finish(status=1)) == ["sides"]


def test_a_command_that_crashes_is_quoted_without_secrets(tmp_path, temporary, monkeypatch, capsys):
    (tmp_path / "jax.py").write_text("import os\nraise SystemExit(f'No device for {os.environ[\"HF_TOKEN\"]}.')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[3]}")
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert not command.doctor(None, 600)
    output = capsys.readouterr().out
    assert "`kernel check` ended with status 1." in output
    assert "| No device for REDACTED." in output


def test_the_report_hides_passwords_and_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    line = report.describe_finding(Finding("check", "/home/ada/env uses http://ada:pw@proxy:80, not /home/adam/env"))
    assert line.endswith("~/env uses http://REDACTED@proxy:80, not /home/adam/env")


HANGS = """
import subprocess, sys, time
server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print("server", server.pid, flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_a_command_past_its_time_limit_is_ended_with_the_servers_that_it_started(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text(HANGS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Child("hangs", ["hangs"], tmp_path, 600) as child:
        child.wait_until(lambda: child.output.endswith("\n"))
        server = psutil.Process(int(child.output.split()[1]))
        processes = [server, server.parent()]
        monkeypatch.setattr(Child, "seconds_left", -1)
        with pytest.raises(ChildFailed, match="time-limit of 600 s"):
            child.finish()
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_the_run_fits_one_small_gpu_and_leaves_the_size_of_the_cache_to_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "jax_cuda", lambda: 13)
    list_gpus(monkeypatch, 8192)
    config = load_config(trials.Trials(tmp_path, 600).write_config("127.0.0.1:0", []), {})
    placement = share_memory(place(config.server_groups(), ["0"], {}), config, {})
    [server] = placement.servers
    assert "kv_cache_memory_bytes" not in server.settings.engine_args
    assert server.settings.gpu_memory_utilization + float(placement.trainer_environment["XLA_CLIENT_MEM_FRACTION"]) < 1


@pytest.mark.parametrize(("visible", "platforms"), [("", "cpu"), ("0", "unset")])
def test_hidden_gpus_keep_the_kernel_check_off_cuda(tmp_path, monkeypatch, visible, platforms):
    list_gpus(monkeypatch, 8192)
    (tmp_path / "shows.py").write_text("import os\nprint(os.environ.get('JAX_PLATFORMS', 'unset'))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("JAX_PLATFORMS")
    with Child("shows", ["shows"], tmp_path, 600) as child:
        child.finish()
    assert child.output.strip() == platforms


def write_run(folder, lines=None, exported=None, checkpoint=True):
    """A run folder as a sound run leaves it, but for the changes given."""
    run, trained = RunFolder(folder), model.random_weights(seed=1)
    for step in (1, 2, 3):
        line = {"step": step, "skipped": False, "trained_tokens": 128, "logprob_gap": 1e-6}
        run.append_metrics(line | (lines or {}).get(step, {}))
    samples = samples_of(model.Reference(trained).log_probs)[:2]
    run.write_samples("rollouts", 3, samples)
    run.write_samples("evals", 3, samples)
    model.write_model(run.model, exported or trained)
    if checkpoint:
        (run.checkpoints / "3").mkdir(parents=True)
    return run


@pytest.mark.parametrize(
    ("changes", "dtype", "failed"),
    [
        ({}, "float32", []),
        ({"lines": {2: {"skipped": True}}}, "float32", ["training"]),
        ({"lines": {3: {"logprob_gap": 0.01}}}, "float32", ["logprob gap"]),
        ({"lines": {3: {"logprob_gap": 0.01}}}, "bfloat16", []),
        ({"lines": {2: {"logprob_gap": None}}}, "bfloat16", ["logprob gap"]),
        ({"exported": WEIGHTS}, "bfloat16", ["save and export"]),
        ({"exported": dict(list(WEIGHTS.items())[1:])}, "bfloat16", ["save and export"]),
        ({"checkpoint": False}, "float32", ["save and export"]),
    ],
)
def test_each_flaw_of_a_run_fails_its_own_check(tmp_path, changes, dtype, failed):
    findings = verdicts.judge_run(write_run(tmp_path, **changes), WEIGHTS, "vLLM", dtype)
    assert [finding.check for finding in findings if finding.failed] == failed


@pytest.mark.parametrize(
    ("platform", "kernel", "failed"),
    [("gpu", "flash", []), ("gpu", None, ["attention kernel"]), ("cpu", None, ["JAX's devices"])],
)
def test_on_a_gpu_host_jax_must_find_the_gpu_and_a_kernel(monkeypatch, platform, kernel, failed):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(verdicts, "visible_gpus", lambda: ["0"])
    monkeypatch.setattr(packages, "jax_cuda", lambda: 13)
    found = {"platform": platform, "devices": "1 x any", "kernel": kernel, "float32_kernel": kernel}
    findings = verdicts.judge_probe(found, "The reason.\n")
    faults = [finding for finding in findings if finding.failed]
    assert [finding.check for finding in faults] == failed
    assert all("The reason." in finding.seen for finding in faults)


def test_a_kernel_that_is_wrong_only_in_float32_is_a_warning(tmp_path, monkeypatch, caplog):
    exact = blockwise(8)

    def in_tf32(spec, plan, *arrays):
        return exact.attend(spec, plan, *(jax.lax.reduce_precision(each, 8, 10) for each in arrays))

    kernels = {"bfloat16": [exact], "float32": [exact._replace(attend=in_tf32)]}
    choose = probe.choose_attention
    monkeypatch.setattr(probe, "choose_attention", lambda trial: choose(replace(trial, given=(*kernels[trial.dtype],))))
    model.write_model(tmp_path / "model", WEIGHTS)
    *_, usual, wide = verdicts.judge_probe(probe.probe(tmp_path / "model"), caplog.text)
    assert (usual.level, wide.level) == (Level.OK, Level.WARNING)
    assert "is off by" in wide.seen
