"""Kills, freezes, cuts off and damages a real run in a seeded order, and then checks its records.

Run it from the repository's root: python -m tests.chaos
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from bridge.errors import UserError
from tandem.commands.status import ask
from tandem.environment import NO_TELEMETRY
from tests.support import light_server
from tests.support.link import Link
from tests.support.processes import PATIENCE_SECONDS, TANDEM, Command, free_address, read_lines, write_project

PROMPTS, SAMPLES = 4, 8
SETTINGS = "--rollout.max-new-tokens 24 --rollout.server-timeout 2 --trainer.save-every 3 --weights.folder sync"
SETTINGS += " --rollout.rollout-sample-filter-path reward.py:hook"
# Each plugin fails once whenever a file with the name of its fault appears.
PLUGINS = """
import os, re

def due(fault):
    try:
        os.remove(fault)
    except FileNotFoundError:
        return False
    return True

def share_of_digits(args, sample):
    if due("hang_reward"):
        with open("hung", "a") as file:
            print(sample.index, file=file)
        re.fullmatch(r"(\\w+\\s?)+", "word " * 30 + "!")  # It holds the GIL for hours.
    return sum(map(str.isdigit, sample.response)) / args.max_new_tokens

def hook(args, groups):
    if due("raise_in_hook"):
        raise RuntimeError("A hook gave up.")
"""
# The relative frequency of each fault in a long run. A short run has each fault once.
FAULTS = {
    "kill_server": 2,
    "stop_server": 1,
    "freeze_server": 3,
    "freeze_engine": 2,
    "cut_connections": 5,
    "kill_trainer": 1,
    "kill_trainer_saving": 1,
    "kill_trainer_publishing": 1,
    "freeze_trainer": 1,
    "lose_every_server": 1,
    "hang_reward": 1,
    "raise_in_hook": 1,
    "damage_checkpoint": 1,
}


def until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.001)


def send(command, number, to_leader=True):
    for process in [*([command.process] if to_leader else []), *command.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Chaos:
    """One server follows the trainer, and the other the sync folder. Every connection goes through a link.

    The servers whose numbers are in `outbound` dial the trainer for their work. It dials the others.
    """

    def __init__(self, folder, model, seed, program, outbound, stack):
        self.folder, self.model, self.program, self.outbound, self.stack = folder, model, program, outbound, stack
        self.random, self.run, self.started = random.Random(seed), folder / "run", 0
        self.address, self.addresses = free_address(), [free_address(), free_address()]
        for_work = [self.address if number in outbound else self.addresses[number] for number in range(2)]
        self.links = [stack.enter_context(Link(address)) for address in (*for_work, self.address)]
        write_project(folder, model)
        (folder / "reward.py").write_text(PLUGINS)
        (folder / "hung").touch()
        self.servers = [self.serve(number) for number in range(2)]
        self.train()

    def command(self, *arguments, **options):
        self.started += 1
        log = self.folder / f"{self.started}-{arguments[0]}.log"
        return self.stack.enter_context(Command(log, *arguments, **options))

    def serve(self, number):
        trainer = self.links[-1].address
        flags = ["--weights", "sync" if number else trainer, "--name", f"server-{number}"]
        if number in self.outbound:
            flags += ["--trainer", self.links[number].address]
        else:
            flags += [
                "--trainer",
                trainer,
                "--listen",
                self.addresses[number],
                "--advertise",
                self.links[number].address,
            ]
        flags += ["--engine-args", '{"kv_cache_memory_bytes": 67108864}']
        return self.command("serve", self.model, *flags, program=self.program)

    def train(self, steps=100_000, *further):
        flags = [*SETTINGS.split(), *further, "--weights.listen", self.address, "--trainer.steps", steps]
        self.trainer = self.command("train", "config.toml", *flags, "--rollout.max-staleness", self.random.randrange(3))

    def status(self):
        time.sleep(0.05)
        assert self.trainer.process.poll() is None, self.trainer.output
        with suppress(UserError):
            return ask(self.address)

    def progress(self):
        until(lambda: (status := self.status()) and status.HasField("version"), "the trainer")
        step = self.status().step
        until(lambda: self.status().step >= step + 2, "two more steps")

    def victim(self):
        """Pick a server, wait until it has requests and both servers are healthy, and return its number."""

        def ready():
            servers = {each.name: each for each in self.status().servers if not each.problem}
            return len(servers) == 2 and servers[f"server-{number}"].requests

        number = self.random.randrange(2)
        until(ready, "both servers")
        return number

    def kill_server(self):
        send(self.servers[number := self.victim()], signal.SIGKILL)
        self.progress()
        self.servers[number] = self.serve(number)

    def stop_server(self):
        """As a scheduler does, this signals the engine's process too."""
        send(server := self.servers[number := self.victim()], signal.SIGTERM)
        server.finish()
        self.progress()
        self.servers[number] = self.serve(number)

    def freeze_server(self, engine_only=False):
        send(server := self.servers[self.victim()], signal.SIGSTOP, to_leader=not engine_only)
        try:
            self.progress()
        finally:
            send(server, signal.SIGCONT)

    def freeze_engine(self):
        self.freeze_server(engine_only=True)

    def cut_connections(self):
        self.victim()
        for link in self.random.sample(self.links, self.random.randint(1, 3)):
            link.cut()

    def kill_trainer(self, during=None):
        time.sleep(self.random.random())
        until(lambda: not during or any(self.folder.glob(during)), during)
        self.trainer.process.kill()
        self.trainer.process.wait()
        self.train()

    def kill_trainer_saving(self):
        self.kill_trainer("run/checkpoints/*tmp*")

    def kill_trainer_publishing(self):
        self.kill_trainer("sync/.global_step_*")

    def freeze_trainer(self):
        send(self.trainer, signal.SIGSTOP)
        time.sleep(3)
        send(self.trainer, signal.SIGCONT)

    def lose_every_server(self):
        for link in self.links[:2]:
            link.go_down()
        until(lambda: re.search(r"server \S+: ", self.status().waiting_for), "the trainer to blame a server")
        for link in self.links[:2]:
            link.down = False

    def stop_trainer(self):
        self.trainer.process.terminate()
        self.trainer.finish(status=143)

    def hang_reward(self):
        """Only this fault has a short time limit. Others may hold up a healthy episode for longer."""

        def timeouts():
            self.status()  # The trainer must go on answering.
            return [line for line in (self.run / "metrics.jsonl").read_text().splitlines() if '"timeouts": 1' in line]

        self.stop_trainer()
        self.train(100_000, "--rollout.episode-timeout", 10)
        self.progress()
        before = len(timeouts())
        (self.folder / "hang_reward").touch()
        until(lambda: len(timeouts()) > before, "the episode to time out")
        self.progress()
        self.stop_trainer()
        self.train()

    def saved_steps(self):
        return sorted(int(folder.name) for folder in self.run.glob("checkpoints/*") if folder.name.isdecimal())

    def raise_in_hook(self):
        (self.folder / "raise_in_hook").touch()
        assert "A hook gave up." in self.trainer.finish(status=2)
        assert self.saved_steps()[-1] == read_lines(self.run / "metrics.jsonl")[-1]["step"]
        self.train()

    def damage_checkpoint(self):
        """The trainer refuses it, and the user follows the advice."""
        until(lambda: self.status() and len(self.saved_steps()) > 1, "two checkpoints")
        self.trainer.process.kill()
        self.trainer.process.wait()
        whole, newest = (self.run / "checkpoints" / str(step) for step in self.saved_steps()[-2:])
        largest = max((newest / "params").rglob("*"), key=lambda path: path.is_file() and path.stat().st_size)
        with largest.open("r+b") as file:
            file.seek(largest.stat().st_size // 2)
            file.write(bytes(4096))
        self.train()
        message = self.trainer.finish(status=2).splitlines()[-1]
        assert str(newest) in message
        assert str(whole) in message
        shutil.rmtree(newest)
        self.train()

    def finish(self):
        self.stop_trainer()
        self.train(steps := read_lines(self.run / "metrics.jsonl")[-1]["step"] + 2)
        self.trainer.finish()
        return steps


def audit(folder, steps, real):
    run = folder / "run"
    metrics = read_lines(run / "metrics.jsonl")
    for lines in (metrics, read_lines(run / "timeline.jsonl")):
        assert [line["step"] for line in lines] == list(range(steps + 1))
    assert {file.name for file in (run / "rollouts").iterdir()} == {f"{step}.jsonl" for step in range(1, steps + 1)}
    samples = [sample for step in range(1, steps + 1) for sample in read_lines(run / "rollouts" / f"{step}.jsonl")]
    assert sorted(sample["index"] for sample in samples) == list(range(steps * PROMPTS * SAMPLES))
    hung = set(map(int, (folder / "hung").read_text().split()))
    assert {sample["index"] for sample in samples if sample["reward"] is None} <= hung
    rows = [row for _, row in sorted({sample["group_index"]: sample["row"] for sample in samples}.items())]
    assert all(sorted(rows[first : first + 10]) == list(range(10)) for first in range(0, len(rows) - 9, 10))
    assert all(line["staleness"] <= 2 for line in metrics[1:])
    on_policy = [line["logprob_gap"] for line in metrics[1:] if not line["staleness"]]
    assert not real or max(on_policy) < 1e-3  # So no server stayed on abandoned weights.
    markers = [json.loads(file.read_text()) for file in (folder / "sync").glob("*/actor/huggingface/tandem.json")]
    assert sorted(marker["version"] for marker in markers) == [steps - 2, steps - 1, steps]
    assert len({marker["lineage"] for marker in markers}) == 1
    return f"{steps} steps and {len(rows)} prompts, each once. The largest on-policy gap is {max(on_policy):.1e}."


def endure(folder, model, faults, seed, real, outbound, left_out=()):
    """Without `real`, the servers have a stand-in for vLLM. The faults in `left_out` do not occur."""
    with ExitStack() as stack:
        chaos = Chaos(folder, model, seed, TANDEM if real else light_server.write_program(folder), outbound, stack)
        kinds = [kind for kind in FAULTS if kind not in left_out and (real or kind != "freeze_engine")]
        kinds += chaos.random.choices(kinds, [FAULTS[kind] for kind in kinds], k=max(0, faults - len(kinds)))
        chaos.random.shuffle(kinds)
        chaos.progress()
        until(chaos.saved_steps, "a checkpoint")  # Without one, a restart may not change max_staleness.
        for number, kind in enumerate(kinds, 1):
            print(f"{time.strftime('%X')} fault {number}: {kind}", flush=True)
            getattr(chaos, kind)()
            chaos.progress()
        steps = chaos.finish()
    print(dict(Counter(kinds)), audit(folder, steps, real), sep="\n")


if __name__ == "__main__":
    from tests.support.models import write_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--outbound", type=int, choices=range(3), default=1, help="how many servers only dial out")
    flags = parser.parse_args()
    os.environ.update(NO_TELEMETRY, JAX_PLATFORMS="cpu")
    folder = Path(tempfile.mkdtemp(prefix="tandem-chaos-"))
    print(f"The run and the logs are in {folder}.")
    endure(
        folder,
        write_model(folder / "model", "qwen3"),
        flags.faults,
        flags.seed,
        real=True,
        outbound=range(flags.outbound),
    )
