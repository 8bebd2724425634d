"""Measures a trainer with many dialled or outbound servers: its intake, its memory, and what each server costs it.

The real `tandem train` runs a model of one small layer, with the quick start's tokenizer. Every reward is the same, so
all but one episode of a step skip the passes, and that one has 16 trained tokens. The allocator is as on a host with
an accelerator. Run it from the repository's root: python -m benchmarks.fleet
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.simulated_fleet import VOCABULARY
from bridge.net.rpc import open_async_channel
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tandem.commands.status import ask
from tandem.environment import NO_TELEMETRY
from tests.support.processes import Command, free_address

SERVERS, SAMPLES, REST_SECONDS = 200, 8, 5
KINDS = ["dialled", "outbound"]
CONFIG = """
model.path = "model"
data.path = "tasks.jsonl"
trainer.learning_rate = 1e-6
[rollout]
custom_rm_path = "reward.py:same"
max_staleness = 2
max_concurrent_episodes = 12800
"""
REWARD = """
async def same(args, sample):
    if sample.index % (args.prompts_per_step * args.n_samples_per_prompt) == 0:
        sample.loss_mask[16:] = [0] * (sample.response_length - 16)
    return 1
"""


def write_project(folder: Path, is_async: bool = True) -> None:
    import transformers

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=8192, tie_word_embeddings=True, **shape
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder / "model")
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Task {n}.", "label": n}) + "\n" for n in range(999))
    )
    (folder / "reward.py").write_text(REWARD if is_async else REWARD.replace("async ", ""))
    (folder / "config.toml").write_text(CONFIG)


@contextmanager
def fleet(trainer: str, count: int, kind: str, *flags: str) -> Iterator[tuple[subprocess.Popen, list[str]]]:
    """Run simulated servers. Yields their process, and their addresses if they are dialled."""
    command = [sys.executable, "-m", "benchmarks.simulated_fleet", trainer, str(count), kind, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, [process.stdout.readline().strip() for _ in range(count)]
        finally:
            process.kill()


class Reading(NamedTuple):
    """The trainer's process at one moment, or the difference between two moments."""

    step: int
    seconds: float
    processor: float
    memory: int
    threads: int
    files: int

    def __sub__(self, earlier: "Reading") -> "Reading":
        return Reading(*(now - then for now, then in zip(self, earlier, strict=True)))


class Trainer(Command):
    """A `tandem train` process, whose run folder is `run`."""

    def __init__(self, run: Path, **rollout: int) -> None:
        self.run, self.address = run, free_address()
        flags = {"run-dir": run.name, "weights.listen": self.address, "trainer.steps": 100_000}
        flags |= {f"rollout.{name.replace('_', '-')}": value for name, value in rollout.items()}
        super().__init__(run.with_suffix(".log"), "train", "config.toml", *(f"--{k}={v}" for k, v in flags.items()))

    @property
    def step(self) -> int:
        """The newest step in the run folder. Asking for the trainer's status would be slow with 200 servers."""
        return max((int(file.stem) for file in self.run.glob("gaps/*.npz")), default=0)

    def read(self, step: int = 0) -> Reading:
        """Wait until the run has reached `step`, and measure the process."""
        while self.step < step:
            assert self.process.poll() is None, self.output
            time.sleep(0.1)
        process = self.process
        sizes = process.memory_info().rss, process.num_threads(), process.num_fds()
        return Reading(self.step, time.monotonic(), sum(process.cpu_times()[:2]), *sizes)

    def report_servers(self) -> None:
        servers = ask(self.address).servers
        worked = sum(server.tokens > 0 for server in servers)
        print(f"{worked} of {len(servers)} servers had work, and {self.output.count('Moving ')} seemed lost.")

    def __exit__(self, *details: object) -> None:
        self.process.kill()  # Without servers, it could not finish its step.
        self.process.wait()
        super().__exit__(*details)


async def bare_client(addresses: list[str], requests: int, length: int) -> float:
    """Return the token rate of a client that reads the same streams and does nothing else."""
    stubs = [RolloutServiceStub(open_async_channel(address)) for address in addresses]
    request = wire.GenerateRequest(sampling={"max_new_tokens": length}, tokens_per_reply=1024)

    async def read(number: int) -> int:
        return sum([len(reply.tokens) async for reply in stubs[number % len(stubs)].Generate(request)])

    began = time.monotonic()
    return sum(await asyncio.gather(*map(read, range(requests)))) / (time.monotonic() - began)


def intake(folder: Path, options: argparse.Namespace, prompts: int = 200, length: int = 2048) -> None:
    for number, kind in enumerate(options.kinds):
        trainer = Trainer(folder / f"intake-{number}", prompts_per_step=prompts, max_new_tokens=length)
        with trainer, fleet(trainer.address, SERVERS, kind):
            first, last = trainer.read(3), trainer.read(9)  # Steps come in waves of three.
            trainer.report_servers()
        taken = last - first
        rate, cores = taken.step * prompts * SAMPLES * length / taken.seconds, taken.processor / taken.seconds
        print(f"{kind}: {rate:,.0f} tokens a second, on {cores:.2f} cores and {last.memory / 2**30:.1f} GiB.")
    with fleet(free_address(), SERVERS, "dialled") as (_, addresses):
        print(f"A bare client: {asyncio.run(bare_client(addresses, 3 * prompts * SAMPLES, length)):,.0f} a second.")


def memory(folder: Path, options: argparse.Namespace) -> None:
    for number, kind in enumerate(options.kinds):
        trainer = Trainer(folder / f"memory-{number}", prompts_per_step=4, max_new_tokens=64)
        with trainer, fleet(trainer.address, SERVERS, kind):
            seen = [trainer.read(round(share * options.steps)) for share in (0.1, 0.25, 0.5, 0.75, 1)]
            trainer.report_servers()
        print(f"{kind}:", *(f"Step {each.step}: {each.memory / 2**20:.0f} MiB." for each in seen))
        taken = seen[-1] - seen[0]
        seconds, processor = taken.seconds / taken.step, taken.processor / taken.step
        print(f"A step takes {seconds:.3f} s, and {processor:.3f} s of the trainer's processor time.")


def _steps_then_rest(trainer: Trainer, servers: subprocess.Popen) -> tuple[Reading, Reading, Reading]:
    """Return what two steps take, what a rest takes in which the servers answer no request, and the final state."""
    first = trainer.read(trainer.step + 2)
    steps = trainer.read(first.step + 2) - first
    trainer.report_servers()
    servers.send_signal(signal.SIGUSR1)
    time.sleep(REST_SECONDS)  # The requests of the next step go out first.
    before = trainer.read()
    time.sleep(REST_SECONDS)
    after = trainer.read()
    return steps, after - before, after


def cost(folder: Path, options: argparse.Namespace, few: int = 10, many: int = 1000) -> None:
    """Compare the same steps on `few` and on `many` servers. Each server pulls every version, and gets a group."""
    for number, kind in enumerate(options.kinds):
        settings = {"prompts_per_step": many, "n_samples_per_prompt": 2, "max_new_tokens": 16, "max_staleness": 0}
        with Trainer(folder / f"cost-{number}", **settings) as trainer:
            with fleet(trainer.address, few, kind, "--each-pulls") as (servers, _):
                few_steps, few_rest, few_state = _steps_then_rest(trainer, servers)
            with fleet(trainer.address, many, kind, "--each-pulls") as (servers, _):
                steps, rest, state = _steps_then_rest(trainer, servers)
        added, grown = many - few, state - few_state
        resting = rest.processor / rest.seconds - few_rest.processor / few_rest.seconds
        stepping = steps.processor / steps.step - few_steps.processor / few_steps.step
        print(
            f"{kind}: each server adds {grown.memory / added / 1024:.0f} KiB, {grown.threads / added:.1f} threads, "
            f"{grown.files / added:.1f} open files, {1000 * resting / added:.2f} ms of processor time a second at "
            f"rest, and {1000 * stepping / added:.1f} ms a step. A step takes {steps.seconds / steps.step:.1f} s, "
            f"against {few_steps.seconds / few_steps.step:.1f} s on {few} servers."
        )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The trainer has its own session, and must be ended.
    parts = {"intake": intake, "memory": memory, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="The kinds of server, in order.")
    parser.add_argument("--steps", type=int, default=1000, help="The length of the run that measures memory.")
    parser.add_argument("--sync-reward", action="store_true", help="Run the reward in worker processes.")
    options = parser.parse_args()
    os.environ.update(NO_TELEMETRY, JAX_PLATFORMS="cpu", GLIBC_TUNABLES="")
    with tempfile.TemporaryDirectory() as scratch:
        write_project(Path(scratch), not options.sync_reward)
        for name in [options.only] if options.only else parts:
            parts[name](Path(scratch), options)
