"""Times the quick start's step with its server behind a slow link, and then on loopback. The staleness is 1.

Run it as `python -m benchmarks.remote_server`. The server starts on the model, so only deltas cross the link.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from benchmarks.against_trl import CONFIG, EXAMPLE, lines
from benchmarks.slow_link import slow_link
from tandem.environment import NO_TELEMETRY
from tests.support.processes import free_address

TANDEM = [sys.executable, "-m", "tandem"]
# These steps include the server's start, and have samples that were generated before any delta.
UNTIMED_STEPS = 3


def run(steps: int, folder: Path, link: dict[str, float] | None) -> list[dict]:
    """Return the metrics of `steps` timed steps. The run has one more, which saves and evaluates."""
    trainer = free_address()
    last = UNTIMED_STEPS + steps + 1
    flags = {"run-dir": folder, "weights.listen": trainer, "rollout.max_staleness": 1, "eval.max_rows": 1}
    flags |= {"trainer.steps": last, "trainer.save_every": last}
    with ExitStack() as stack:
        source = stack.enter_context(slow_link(trainer, **link))[0] if link else trainer
        server = stack.enter_context(subprocess.Popen([*TANDEM, "serve", CONFIG["model"]["path"], "--weights", source]))
        stack.callback(server.terminate)
        settings = (f"--{name}={value}" for name, value in flags.items())
        subprocess.run([*TANDEM, "train", EXAMPLE / "config.toml", *settings], check=True)
    return lines(folder / "metrics.jsonl")[1 + UNTIMED_STEPS : -1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, help="timed steps of each run")
    parser.add_argument("--delay", type=float, default=0.1, metavar="SECONDS", help="in each direction")
    parser.add_argument("--megabits", type=float, default=100, help="a second, in each direction")
    flags = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    # The slow link comes first, so that any compiling counts against it.
    links = {"slow link": {"delay": flags.delay, "bytes_per_second": flags.megabits * 1e6 / 8}, "loopback": None}
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: run(flags.steps, Path(folder, name), link) for name, link in links.items()}
    names = "step_seconds", "wait_seconds", "train_seconds", "sync_bytes", "no_signal"
    for name, metrics in runs.items():
        print(f"{name}:", *(f"{each} {fmean(line[each] for line in metrics):.3g}" for each in names))
    far, near = (fmean(line["step_seconds"] for line in metrics) for metrics in runs.values())
    print(f"Behind the link, a step takes {far / near:.2f} times as long.")


if __name__ == "__main__":
    main()
