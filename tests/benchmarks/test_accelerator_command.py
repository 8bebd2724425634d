"""`python -m benchmarks.accelerator`, in its small form. Most stages run in this process, which saves their imports."""

import json
import pkgutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from benchmarks import stages
from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import attention, replayed_run, training
from benchmarks.stages import Report, Runner, Setup


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def setup(scratch):
    return Setup(*command.SMALL, scratch, {"device": {"platform": "cpu", "matmul_tflops": 1.0}})


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path / "lines.jsonl", tmp_path)


@pytest.fixture
def run_here(setup, tmp_path):
    """Run a stage of the command's table. Return its results and its failures."""

    def run(name, **changes):
        stage, report = command.STAGES[name], Report(tmp_path / name)
        pkgutil.resolve_name(stage.function)(report, setup, **stage.options | changes)
        setup.earlier[name] = report.read()
        return setup.earlier[name], report.failures

    return run


def lines_of(folder):
    return [json.loads(line) for line in (folder / "lines.jsonl").read_text().splitlines()]


def test_each_stage_is_in_one_run_and_each_run_ends_within_nine_minutes():
    assert sorted(name for names in command.RUNS.values() for name in names) == sorted(command.STAGES)
    for names in command.RUNS.values():
        own = [command.DEVICE, *(command.STAGES[name] for name in names)]
        assert sum(stage.seconds + stages.GRACE_SECONDS for stage in own) < 9 * 60


@pytest.mark.slow
def test_a_stage_that_hangs_keeps_its_results_shows_its_stack_and_leaves_no_process(runner, setup, tmp_path):
    for seconds in (1, 4, 16, 64):  # A busy machine may need longer to reach the hang.
        if results := runner.run("hang", "tests.support.stage_doubles:hang", seconds, setup):
            break
    line = lines_of(tmp_path)[-1]
    assert (line["status"], line["results"]) == ("timed out", results)
    assert " in hang\n" in line["error"]
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(results["child"])
        psutil.wait_procs([child], timeout=0.5)
        assert child.status() == psutil.STATUS_ZOMBIE


def test_later_stages_run_after_a_failure_and_the_exit_status_tells(monkeypatch, tmp_path, capsys):
    def double(name):
        return command.Stage(f"tests.support.stage_doubles:{name}", 600, {})

    monkeypatch.setattr(command, "DEVICE", double("crash"))
    monkeypatch.setitem(command.STAGES, "train", double("fail_in_part"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["accelerator", "train", f"--output={tmp_path / 'lines.jsonl'}"])
    with pytest.raises(SystemExit, match="These stages did not pass: device, train"):
        command.main()
    crashed, failed = lines = lines_of(tmp_path)
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == lines
    assert (crashed["status"], crashed["exit_status"], crashed["results"]) == ("failed", -9, {"before": 1})
    assert (failed["status"], failed["results"]) == ("failed", {"first": "ValueError: no such tiling", "second": "nan"})


@pytest.mark.slow
def test_a_later_stage_finds_what_an_earlier_one_compiled(runner, setup, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setattr(stages, "CACHE", tmp_path / "compiled")
    results = [runner.run("compile", "tests.support.stage_doubles:compile_a_program", 600, setup) for _ in range(2)]
    assert results == [{"value": 6, "cached": False}, {"value": 6, "cached": True}]


@pytest.mark.slow
def test_the_command_names_the_device_and_runs_the_accelerator_tests(tmp_path):
    arguments = ["tests", "--small", "--limit=600", f"--output={tmp_path / 'lines.jsonl'}"]
    subprocess.run([sys.executable, "-m", "benchmarks.accelerator", *arguments], cwd=stages.ROOT, check=True)
    device, tests = lines_of(tmp_path)
    assert (device["stage"], device["status"], device["results"]["platform"]) == ("device", "passed", "cpu")
    assert (tests["stage"], tests["status"], list(tests["results"].values())) == ("tests", "passed", ["passed"])


def test_the_full_form_refuses_a_cpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Runner, "run", lambda *_, **__: {"platform": "cpu"})
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["accelerator", f"--output={tmp_path / 'lines.jsonl'}"])
    with pytest.raises(SystemExit):
        command.main()
    assert "JAX sees no accelerator" in capsys.readouterr().err


@pytest.mark.slow
def test_train_passes_the_pulled_version_and_fails_a_stale_one(run_here, monkeypatch):
    load, loaded = training.Reference.load, []

    def miss_the_third(reference, weights):
        loaded.append(weights)
        load(reference, loaded[0] if len(loaded) == 3 else weights)

    monkeypatch.setattr(training.Reference, "load", miss_the_third)
    results, failures = run_here("train")
    assert results["step 2"]["logprob_gap"] < 1e-5 < 1e-3 < results["step 2"]["change_since_last_version"]
    assert [failure.partition(",")[0] for failure in failures] == ["the logprob_gap of step 3"]
    assert results["export"] == "equals the pulled weights"


@pytest.mark.slow
def test_publish_reports_every_step_and_notices_one_wrong_bit(run_here, tmp_path, monkeypatch):
    finish = replayed_run.ReplayedRun.finish

    def finish_with_a_wrong_bit(run):
        wrong = run.weights["model.norm.weight"] = run.weights["model.norm.weight"].copy()
        wrong.view("uint16")[5] ^= 1
        finish(run)

    monkeypatch.setattr(replayed_run.ReplayedRun, "finish", finish_with_a_wrong_bit)
    monkeypatch.setattr(replayed_run, "distributions", lambda name: [])  # As if Tandem were not installed.
    with pytest.raises(RuntimeError, match=r"The pulled model\.norm\.weight differs from the export's"):
        run_here("publish", steps=2)
    results = Report(tmp_path / "publish").read()
    for step in ("step 1", "step 2"):
        assert 0 < results[step]["pulled_bytes"] < results["model_bytes"] / 4
        assert 0 < results[step]["publish_bytes"] < results["model_bytes"] / 4


@pytest.mark.slow
def test_the_peers_are_timed_on_tandems_tokens_and_the_profile_finds_kernels(run_here):
    for own, peer in (("tandem", "padded"), ("larger", "packed")):
        assert command.STAGES[own].model == command.STAGES[peer].model
        ours, failures = run_here(own, rows=["uneven"], rounds=1)
        assert not failures
        theirs, failures = run_here(peer, rows=["uneven"], rounds=1)
        assert not failures
        assert theirs["uneven"]["tokens"] == ours["uneven"]["tokens"]
        ratio = ours["uneven"]["matmul_share"] / theirs["uneven"]["matmul_share"]
        assert theirs["uneven"]["tandem_speedup"] == pytest.approx(ratio, rel=0.01)
    profile, _ = run_here("profile")
    times = [kernel["ms"] for kernel in profile["top"]]
    assert times == sorted(times, reverse=True)
    assert 0 < sum(times) <= 1.01 * profile["kernels_ms"]


@pytest.mark.slow
def test_the_bfloat16_gradient_is_near_the_float32_one_but_not_equal(run_here):
    results, failures = run_here("gradients")
    assert not failures
    assert 1e-3 < results["relative_error"] < 0.05


def test_attention_reports_a_tiling_that_does_not_compile_and_fails_one_that_is_wrong(run_here, monkeypatch):
    [(name, flash)] = attention._kernels("cpu").items()
    others = {
        "broken": flash._replace(attend=lambda *_: 1 / 0),
        "wrong": attention._peer("xla")._replace(attend=lambda spec, plan, query, key, value: query),
    }
    monkeypatch.setattr(attention, "_kernels", lambda platform: others | {name: flash})
    results, failures = run_here("attention")
    assert results["broken"] == "ZeroDivisionError: division by zero"
    assert [failure.partition(",")[0] for failure in failures] == ["wrong"]
    assert max(results[name]["error"], results["xla"]["error"]) < 0.01
    assert 0 < results["packed rows, tiled attention"]["error"] < 0.02
