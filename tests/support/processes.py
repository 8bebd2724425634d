"""Runs the `tandem` command as a user would, on a task that a random model can learn."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

TANDEM = Path(sys.executable).with_name("tandem")
WITHOUT_TORCH = [sys.executable, "-P", Path(__file__).with_name("without_torch.py")]
PATIENCE_SECONDS = 600

REWARD = """
def share_of_digits(args, sample):
    return sum(map(str.isdigit, sample.response)) / args.max_new_tokens
"""
CONFIG = """
run_dir = "run"
[model]
path = "{model}"
[data]
path = "tasks.jsonl"
[rollout]
prompts_per_step = 4
n_samples_per_prompt = 8
max_new_tokens = 4
temperature = 0.8
custom_rm_path = "reward.py:share_of_digits"
[algorithm]
name = "grpo"
[trainer]
steps = 16
learning_rate = 1e-3
save_every = 8
tokens_per_microbatch = 128
[weights]
listen = "127.0.0.1:0"
[eval]
path = "tasks.jsonl"
"""


def write_project(folder, model):
    (folder / "reward.py").write_text(REWARD)
    rows = ({"prompt": " ".join("abcdefghijklm"[row : row + 1 + row % 4]), "label": row} for row in range(10))
    (folder / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "config.toml").write_text(CONFIG.format(model=model))
    return folder / "config.toml"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_learnt(run, steps=16):
    start, *trained = read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in (start, *trained)] == list(range(steps + 1))
    rewards = [line["reward"] for line in trained]
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.4
    assert trained[-1]["eval_reward"] > start["eval_reward"] + 0.4
    assert all(line["logprob_gap"] < 1e-3 and line["staleness"] == 0 for line in trained)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def is_guardian(process):
    """A guardian outlives its owner by design, and is a descendant only in the moment before it detaches."""
    return any(argument.endswith("rollout/processes/guardian.py") for argument in process.cmdline())


class Command:
    """A `tandem` process in a group of its own. Leaving the block ends it and whatever it was seen to start."""

    def __init__(self, log, *arguments, program=TANDEM, prefix=(), **environment):
        self.log, self.descendants = log, set()
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | environment
        start = WITHOUT_TORCH if program == TANDEM and arguments[:1] != ("serve",) else [program]
        with log.open("w") as output:
            self.process = psutil.Popen(
                [*prefix, *start, *map(str, arguments)],
                cwd=log.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def _until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.output
            self._note_descendants()
            time.sleep(0.2)

    def _note_descendants(self):
        """Guardians are left out, not waited for: they would end a leaked process, and so hide the leak."""
        with suppress(psutil.NoSuchProcess):
            for process in self.process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if not is_guardian(process):
                        self.descendants.add(process)

    def wait_for(self, text):
        self._until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output

    def finish(self, status=0):
        self._until(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, self.output
        return self.output

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def survivors(self):
        alive = []
        for process in (self.process, *self.descendants):
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def wait_for_no_survivors(self):
        self._until(lambda: not self.survivors())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            psutil.wait_procs([self.process], timeout=20)
        for process in self.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()
