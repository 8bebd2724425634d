"""`tandem.run` in this process and in a child. A rollout function stands in for the servers."""

import gc
import logging
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import jax
import psutil
import pytest

import tandem
from rollout import workers
from tandem.api import accelerators
from tandem.launch.placement import Placement
from tests.support.local_runs import steps_in, write_project
from tests.support.processes import is_guardian, read_lines
from tests.support.tiers import repeat

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@pytest.fixture
def config(tiny, tmp_path):
    write_project(tmp_path, tiny())
    return {
        "run_dir": tmp_path / "run",
        "model": tiny(),
        "data": {"path": tmp_path / "tasks.jsonl", "label_key": ""},
        "rollout": {"prompts_per_step": 2, "n_samples_per_prompt": 2, "rollout_function_path": rollout_with(0.25)},
        "trainer": {"steps": 2, "learning_rate": 1e-3, "tokens_per_microbatch": 64, "mesh": {"fsdp": 1}},
        "server_count": 0,
        "weights_listen": "127.0.0.1:0",
        "metrics_tensorboard": False,
    }


def rollout_with(mean_reward, before_step=lambda step: None):
    def rollout(args, step, source, evaluation):
        before_step(step)
        groups, draws = source.get_samples(args.prompts_per_step), random.Random(step)
        for group in groups:
            for sample, reward in zip(group, (0, 2 * mean_reward), strict=True):
                sample.append(draws.choices(range(6, 42), k=3), [-4.0] * 3)
                sample.reward = reward
        return groups

    return rollout


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "tandem", "rollout")]
    children = [child for child in psutil.Process().children() if not is_guardian(child)]
    return {
        "signals": [signal.getsignal(number) for number in SIGNALS],
        "environment": dict(os.environ),
        "logging": [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers],
        "tuning": (sys.getswitchinterval(), gc.get_threshold(), sys.excepthook),
        "children": children,
    }


def array_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture
def unchanged_process():
    workers.shut_down()  # Those of earlier tests.
    before = process_state()
    yield
    after = process_state()
    for state in (before, after):
        del state["environment"]["PYTEST_CURRENT_TEST"]
        del state["logging"][0]  # pytest changes the root's handlers between a test's phases.
    assert after == before


@pytest.mark.slow
def test_importing_the_package_imports_nothing_else():
    program = "import sys, tandem; print({'pydantic', 'numpy', 'grpc', 'jax'} & set(sys.modules), 'run' in dir(tandem))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() True\n"


@pytest.mark.slow
def test_a_second_run_goes_on_from_the_first_ones_model_and_both_free_their_weights(config, unchanged_process):
    bytes_before = array_bytes()
    first = tandem.run(config)
    assert first.metrics == read_lines(config["run_dir"] / "metrics.jsonl")
    assert [(line["step"], line["reward"]) for line in first.metrics] == [(1, 0.25), (2, 0.25)]

    other = {"run_dir": config["run_dir"].with_name("second"), "rollout_rollout_function_path": rollout_with(0.5)}
    with ThreadPoolExecutor() as threads:  # Only the main thread may handle signals.
        second = threads.submit(tandem.run, config, model=first.model_path, **other).result()
    assert [line["reward"] for line in second.metrics] == [0.5, 0.5]
    models = (config["model"], first.model_path, second.model_path)
    assert len({next(folder.glob("*.safetensors")).read_bytes() for folder in models}) == 3
    assert array_bytes() - bytes_before < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("separate_process", [False, repeat(True)])
def test_sigterm_saves_and_raises_and_the_same_call_resumes(config, unchanged_process, separate_process):
    caller = os.getpid()

    def stop_in_step_2(step):
        if step == 2:
            os.kill(caller, signal.SIGTERM)
            threading.Event().wait(600)

    stopping = rollout_with(0.25, stop_in_step_2)
    with pytest.raises(tandem.RunStopped):
        tandem.run(config, separate_process=separate_process, rollout_rollout_function_path=stopping)
    assert steps_in(config["run_dir"] / "checkpoints") == [1]
    assert [line["step"] for line in tandem.run(config).metrics] == [1, 2]


@pytest.mark.slow
def test_ctrl_c_raises_and_its_traceback_holds_no_weights(config, unchanged_process):
    def interrupted_advantage(samples, settings):
        signal.raise_signal(signal.SIGINT)

    bytes_before = array_bytes()
    with pytest.raises(KeyboardInterrupt) as raised:
        tandem.run(config, algorithm_advantage=interrupted_advantage)
    assert raised.tb
    assert array_bytes() - bytes_before < 10_000


@pytest.mark.slow
def test_a_child_process_shows_its_output_and_returns_the_result(config, capsys, unchanged_process):
    announcing = rollout_with(0.25, lambda step: print(f"In process {os.getpid()}."))
    result = tandem.run(config, separate_process=True, trainer_steps=1, rollout_rollout_function_path=announcing)
    assert [line["reward"] for line in result.metrics] == [0.25]
    assert (result.model_path / "config.json").exists()
    output = capsys.readouterr().out
    assert "In process " in output
    assert f"In process {os.getpid()}." not in output


@pytest.mark.slow
def test_ctrl_c_lets_a_child_process_clean_up_and_then_raises(config, tmp_path, unchanged_process):
    (tmp_path / "plugin.py").write_text(f"""
import os, pathlib, signal, threading
try:
    os.kill({os.getpid()}, signal.SIGINT)
    threading.Event().wait(600)
except KeyboardInterrupt:
    pathlib.Path(__file__).with_name("interrupted").write_text(str(os.getpid()))
    raise
""")
    with pytest.raises(KeyboardInterrupt):
        tandem.run(config, separate_process=True, algorithm_advantage=f"{tmp_path}/plugin.py:advantage")
    assert not psutil.pid_exists(int((tmp_path / "interrupted").read_text()))


@pytest.mark.slow
def test_a_thread_that_a_plugin_leaves_in_a_child_process_does_not_keep_the_call_from_ending(config, tmp_path):
    (tmp_path / "plugin.py").write_text("""
import threading, tandem.api.separate_process as child
child.EXIT_SECONDS = 0
threading.Thread(target=threading.Event().wait, daemon=False).start()
""")
    with pytest.raises(tandem.UserError, match="has no function advantage"):
        tandem.run(config, separate_process=True, algorithm_advantage=f"{tmp_path}/plugin.py:advantage")


@pytest.mark.matrix
@pytest.mark.slow
def test_a_child_process_that_is_killed_raises_with_the_likely_cause(config, tmp_path, unchanged_process):
    (tmp_path / "plugin.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    with pytest.raises(RuntimeError, match=r"status -9\. .* when memory runs out"):
        tandem.run(config, separate_process=True, algorithm_advantage=f"{tmp_path}/plugin.py:advantage")


@pytest.mark.slow
def test_a_mistake_that_a_child_process_finds_is_a_user_error(config):
    with pytest.raises(tandem.UserError, match=r"Did you mean trainer.steps"):
        tandem.run(config, separate_process=True, steps=1)


def test_a_function_that_cannot_be_copied_to_a_child_process_is_named(config):
    lock = threading.Lock()
    with pytest.raises(tandem.UserError, match=r"rollout.custom_rm_path cannot be copied .*lock"):
        tandem.run(config, separate_process=True, rollout={"custom_rm_path": lambda args, sample: lock.locked()})
    assert not config["run_dir"].exists()


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("import sys; sys.exit(3)", RuntimeError, r"sys.exit\(3\)"),
        ("import tandem; tandem.run({})", tandem.UserError, "A run is under way"),
        ("raise OSError('postgres://me:hunter22@db/x')", tandem.UserError, "postgres://(?!.*hunter22)"),
    ],
)
def test_a_plugin_that_fails_on_import_raises(config, tmp_path, unchanged_process, source, error, message):
    (tmp_path / "plugin.py").write_text(source)
    with pytest.raises(error, match=message):
        tandem.run(config, algorithm_advantage=f"{tmp_path}/plugin.py:advantage")


def test_the_next_run_reads_an_edited_plugin_file(config, tmp_path):
    for parameters in ("one", "one, two, three"):
        (tmp_path / "plugin.py").write_text(f"def advantage({parameters}): ...")
        with pytest.raises(tandem.UserError, match=rf"but it takes \({parameters}\)"):
            tandem.run(config, algorithm_advantage=f"{tmp_path}/plugin.py:advantage")


def test_the_programs_progress_bars_stay_on(config):
    datasets.enable_progress_bars()
    with pytest.raises(tandem.UserError, match="holds no tasks"):
        tandem.run(config, data=[])
    assert not datasets.are_progress_bars_disabled()


def test_a_file_is_refused_as_the_run_folder(config):
    config["run_dir"].write_text("notes")
    with pytest.raises(tandem.UserError, match="run_dir must be a folder"):
        tandem.run(config)
    assert config["run_dir"].read_text() == "notes"


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_several_hosts_are_refused(config, algorithm):
    with pytest.raises(tandem.UserError, match="is for one machine"):
        tandem.run(config, algorithm_name=algorithm, trainer_hosts={"count": 2, "coordinator": "127.0.0.1:1"})


@pytest.mark.parametrize(
    ("gpus", "platform", "separate"),
    [([], None, False), (["0"], None, True), (["0"], "cpu", True), (["0"], "gpu", False)],
)
def test_gpus_are_used_from_a_child_process_unless_this_one_holds_them(monkeypatch, gpus, platform, separate):
    monkeypatch.setattr(accelerators, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(accelerators, "trainer_uses_gpus", lambda environment: True)
    monkeypatch.setattr(accelerators, "jax_platform", lambda: platform)
    assert accelerators.needs_separate_process() == separate


def test_gpus_cannot_be_divided_once_jax_has_started(monkeypatch):
    monkeypatch.setattr(accelerators, "visible_gpus", lambda: ["0", "1"])
    monkeypatch.setattr(accelerators, "trainer_uses_gpus", lambda environment: True)
    jax.devices()
    accelerators.check_gpus_can_be_divided(Placement({}, []))
    with pytest.raises(tandem.UserError, match="already chosen this process's GPUs"):
        accelerators.check_gpus_can_be_divided(Placement({"CUDA_VISIBLE_DEVICES": "0"}, []))
