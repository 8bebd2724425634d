"""Whole runs inside the test's process. Plugins stand in for the servers, and files tell them when to fail."""

import json
import os
from unittest import mock

from tandem.cli import parse
from tandem.commands.train import run_trainer
from tandem.config import load_config
from tandem.launch.launcher import plan_servers
from tandem.launch.server_process import SETTINGS_VARIABLE

PLUGINS = """
import pathlib, random

HERE = pathlib.Path(__file__).parent

def obey(name):
    if (HERE / name).exists():
        exec((HERE / name).read_text())

def rollout(args, step, source, evaluation):
    obey(f"rollout-{step}")
    groups, draws = source.get_samples(args.prompts_per_step), random.Random(step)
    for sample in (sample for group in groups for sample in group):
        sample.append(draws.choices(range(6, 42), k=3), [-4.0] * 3)
        sample.reward = None if (HERE / "unscored").exists() else draws.random()
    return groups

def evaluate(args, step, source, evaluation):
    obey(f"eval-{step}")
    return {"held": [step / 8]}

def advantage(samples, settings):
    obey(f"advantage-{samples[0].index // 4 + 1}")
    return [sample.reward for sample in samples]

def log(step, args, samples, metrics, seconds):
    for sample in samples:
        sample.tokens.clear()
"""
CONFIG = """
run_dir = "run"
model.path = "{model}"
data = {{ path = "tasks.jsonl", label_key = "" }}
weights.listen = "127.0.0.1:0"
metrics.tensorboard = false
[rollout]
prompts_per_step = 2
n_samples_per_prompt = 2
rollout_function_path = "plugins.py:rollout"
eval_function_path = "plugins.py:evaluate"
custom_rollout_log_function_path = "plugins.py:log"
[trainer]
steps = 6
learning_rate = 1e-3
tokens_per_microbatch = 64
"""
FAIL = "raise RuntimeError('The service is down.')"


def write_project(folder, model):
    (folder / "plugins.py").write_text(PLUGINS)
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": letter}) + "\n" for letter in "abcdefghijklmnop"))
    (folder / "config.toml").write_text(CONFIG.format(model=model))
    return folder


def train(folder, *flags, start_servers=False, sharded=False):
    """Do what `tandem train` or `tandem run` does, but leave this process's environment and tuning as they are.

    Unless the run is `sharded` over all devices, it has one. It is then several times as fast.
    """
    flags = flags if sharded else ("--trainer.mesh.fsdp", 1, *flags)
    args, settings = parse(["train", str(folder / "config.toml"), *map(str, flags)])
    config = load_config(args.CONFIG, settings)
    with mock.patch.dict(os.environ), mock.patch("tandem.commands.train.configure_process"):
        run_trainer(config, plan_servers(config, beside_trainer=True) if start_servers else None)


def server_name(process):
    """The name of the server that a psutil process is, if a launcher started it."""
    return json.loads(process.environ().get(SETTINGS_VARIABLE, "{}")).get("name")


def steps_in(folder):
    """The numbers in the names of a folder's checkpoints or files."""
    return sorted(int(path.stem) for path in folder.glob("[0-9]*") if path.stem.isdecimal())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
