"""Test and measure the trainer on a GPU or TPU. It needs neither vLLM nor a network.

Each stage has its own process and time limit, and ends with a JSON line. If a stage fails, the later ones still
run, and the exit status is 1. Each run ends within nine minutes.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.shapes import PUBLISHED, TINY
from benchmarks.stages import Setup, running_stages
from bridge.errors import suggestion


class Stage(NamedTuple):
    function: str
    seconds: int
    options: dict[str, Any]
    model: str = "Qwen3-0.6B"


# This stage always runs first.
DEVICE = Stage("benchmarks.device:measure", 40, {})
LARGER_ROWS = {"rows": ["uneven", "prompts"]}
# Two samples of the workload `prompts` fill a micro-batch of this size, so the peer computes no padding there.
PACKED = LARGER_ROWS | {"layout": "packed", "sizes": [9216], "against": "larger"}
STAGES = {
    "tests": Stage("benchmarks.accelerator.tests:run", 190, {}),
    "train": Stage("benchmarks.accelerator.training:check_logprobs", 300, {}),
    "publish": Stage("benchmarks.accelerator.training:measure_publishing", 240, {}),
    "tandem": Stage("benchmarks.tandem_step:measure", 420, {"rows": ["long", "uneven", "prompts"]}),
    "padded": Stage("benchmarks.torch_step:measure", 75, {"rows": ["uneven"], "layout": "padded", "sizes": [8192]}),
    "profile": Stage("benchmarks.accelerator.profiling:measure", 100, {}),
    "larger": Stage("benchmarks.tandem_step:measure", 290, LARGER_ROWS, "Qwen3-1.7B"),
    "packed": Stage("benchmarks.torch_step:measure", 200, PACKED, "Qwen3-1.7B"),
    "gradients": Stage("benchmarks.accelerator.gradients:compare", 250, {}),
    "attention": Stage("benchmarks.accelerator.attention:measure", 390, {}),
}
# The most important stages come first. The later runs' time limits assume that the first two have chosen the kernels
# and compiled the step.
RUNS = {
    "correctness": ["tests", "train"],
    "speed": ["tandem", "padded"],
    "peer": ["larger", "packed"],
    "kernels": ["profile", "attention"],
    "details": ["publish", "gradients"],
}
# A model's config, and a factor that multiplies every sequence length.
SMALL = TINY, 1 / 128


def _stages_of(name: str) -> list[str]:
    if name not in RUNS and name not in STAGES:
        raise argparse.ArgumentTypeError(f"{name} is neither a run nor a stage.{suggestion(name, [*RUNS, *STAGES])}")
    return RUNS.get(name, [name])


def main() -> None:
    runs = "; ".join(f"{name} ({', '.join(stages)})" for name, stages in RUNS.items())
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("STAGE", nargs="*", type=_stages_of, help=f"Runs or their stages, by default all: {runs}.")
    parser.add_argument("--output", type=Path, default=Path("runs/accelerator.jsonl"), metavar="FILE")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="Overrides every stage's own time limit.")
    parser.add_argument("--small", action="store_true", help="Use a tiny model and short rows, which a CPU can run.")
    flags = parser.parse_args()
    names = dict.fromkeys(name for stages in flags.STAGE or RUNS.values() for name in stages)
    with running_stages(flags.output) as runner:
        earlier: dict[str, dict[str, Any]] = {}

        def run(name: str, stage: Stage) -> None:
            config, scale = SMALL if flags.small else (PUBLISHED[stage.model], 1)
            setup = Setup(config, scale, runner.scratch, earlier)
            earlier[name] = runner.run(name, stage.function, flags.limit or stage.seconds, setup, **stage.options)

        run("device", DEVICE)
        if earlier["device"].get("platform") == "cpu" and not flags.small:
            parser.error("JAX sees no accelerator. Install the `cuda` or `tpu` extra, or pass --small for a CPU.")
        for name in names:
            run(name, STAGES[name])
        runner.exit()


if __name__ == "__main__":
    main()
