"""Tandem's side of a benchmark: the real `Trainer`, on one device and random weights."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import workloads
from benchmarks.random_model import random_model
from benchmarks.stages import Report, Setup
from benchmarks.timing import GIB, time_step
from bridge.checkpoint.format import Checkpoint
from bridge.hf.model_folder import ModelFolder
from tandem.launch.gpu_shares import lone_trainer_environment
from trainer_jax.engine.planning import DeviceOptions
from trainer_jax.kernels.attention import Kernel
from trainer_jax.model.precision import Precision
from trainer_jax.rl.algorithms import AlgorithmSettings
from trainer_jax.rl.trainer import Recipe, Trainer
from trainer_jax.settings import TrainerSettings


def make_trainer(
    folder: Path,
    algorithm: str = "grpo",
    compute: str | None = None,
    kernels: Sequence[Kernel] | None = None,
    resume_from: Checkpoint | None = None,
    **settings: Any,
) -> Trainer:
    """Build a trainer with the product's defaults, on one device unless `settings` has a mesh."""
    precision = Precision("bfloat16", compute) if compute else Precision.for_backend("bfloat16")
    trainer = TrainerSettings(**{"mesh": {"fsdp": 1}} | settings)
    recipe = Recipe(trainer, AlgorithmSettings(name=algorithm), precision, devices=DeviceOptions(kernels=kernels))
    return Trainer(ModelFolder(folder), recipe, resume_from)


def take_lone_share() -> None:
    """Take as much of a GPU as `tandem train` would. JAX reads this when it first uses a device."""
    os.environ.update(lone_trainer_environment(os.environ))


def kernel_name(trainer: Trainer) -> str:
    kernel = trainer.plan.runtime.kernel
    return kernel.name if kernel else "plain attention"


def make_step(trainer: Trainer, groups: list[workloads.Group], vocabulary: int) -> Callable[[], None]:
    """Return a function that takes one whole step, packing included, and waits for the new weights."""
    samples = workloads.samples(groups, vocabulary)

    def step() -> None:
        if trainer.step(samples)["skipped"]:
            raise RuntimeError("The update was skipped, because the loss or the gradient is not finite.")
        jax.block_until_ready(trainer.state)

    return step


def measure(report: Report, setup: Setup, rows: Sequence[str], rounds: int = 3, **settings: Any) -> None:
    """Time the step on each of the workloads `rows`. Each peak of memory includes the earlier workloads."""
    take_lone_share()
    trainer = make_trainer(random_model(setup.config, setup.scratch), **settings)
    report({"attention": kernel_name(trainer), "tokens_per_microbatch": trainer.plan.budget.width()})
    for row in rows:
        with report.attempt(row):
            groups = workloads.ROWS[row](setup.scale)
            results = time_step(make_step(trainer, groups, setup.config["vocab_size"]), setup, groups, rounds)
            if memory := jax.devices()[0].memory_stats():
                results["peak_gib"] = memory["peak_bytes_in_use"] / GIB
            report({row: results})
