"""Judges the results of the kernel check and the test run. Logprobs are compared with the NumPy model's."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bridge.errors import UserError
from rollout.sample import Sample
from rollout.server.gpu.devices import visible_gpus
from tandem.doctor.findings import Finding, Level
from tandem.doctor.host import trainer_uses_gpus
from tandem.doctor.model import Reference, Weights, read_weights
from tandem.records.run_folder import RunFolder

STEPS = 3
QUOTED_CHARACTERS = 1000
# The largest mean difference of logprobs that rounding explains, by the dtype that either side computes in.
GAP_BOUNDS = {"float32": 1e-3, "bfloat16": 0.05}
# An update must move the logprobs by at least this much, or stale weights could stay within the bounds.
MIN_CHANGE = 3 * GAP_BOUNDS["bfloat16"]
REPORT = "This is a fault in Tandem or in a kernel for this hardware. Please report it, with the logs."


def gap_to(weights: Weights, samples: Sequence[Sample]) -> float:
    """Return the mean absolute difference between the samples' logprobs and those that `weights` give their tokens."""
    model = Reference(weights)
    gaps = [
        model.log_probs(sample.tokens, sample.response_length) - sample.rollout_log_probs
        for sample in samples
        if sample.rollout_log_probs
    ]
    return float(np.abs(np.concatenate(gaps)).mean()) if gaps else math.nan


def _verdict(check: str, passed: bool, seen: str) -> Finding:
    return Finding(check, seen) if passed else Finding(check, seen, Level.FAULT, REPORT)


def _judge_float32(kernel: str | None, log_tail: str) -> Finding:
    """Judge the float32 kernel. A failure is only a warning, since a run computes in bfloat16 by default."""
    if kernel:
        return Finding("float32 kernel", f"{kernel} matches the plain formula.")
    advice = 'Only runs with weights.dtype = "float32" are affected: they use plain attention. Please report this.'
    return Finding("float32 kernel", f"No kernel works in float32 on these devices. {log_tail}", Level.WARNING, advice)


def judge_probe(probe: dict[str, Any], output: str) -> Iterator[Finding]:
    """Judge JAX's devices and kernels by the result of `trainer_jax.kernels.probe`, which logged `output`."""
    on_cpu = probe["platform"] == "cpu"
    log_tail = " ".join(output.split())[-QUOTED_CHARACTERS:]
    if on_cpu and visible_gpus() and trainer_uses_gpus(os.environ):
        advice = "Take any other CUDA off LD_LIBRARY_PATH, and install the `cuda` extra again."
        yield Finding("JAX's devices", f"JAX has its CUDA plugin, but found no GPU. {log_tail}", Level.FAULT, advice)
    else:
        yield Finding("JAX's devices", f"{probe['devices']}.")
    if probe["kernel"]:
        yield Finding("attention kernel", f"{probe['kernel']} matches the plain formula.")
        yield _judge_float32(probe["float32_kernel"], log_tail)
    elif on_cpu:
        yield Finding("attention kernel", "None to check: on a CPU, attention is ordinary JAX.")
    else:
        advice = (
            "A run still trains, more slowly, if plain attention has the memory for its longest sample. "
            "Install the JAX of constraints.txt, or report this."
        )
        yield Finding("attention kernel", f"No kernel works on these devices. {log_tail}", Level.FAULT, advice)


def judge_gaps(check: str, between: str, gaps: Sequence[float], dtype: str) -> Finding:
    """Pass if rounding in `dtype` explains the largest gap. `between` names the two things that were compared."""
    worst = float(np.max(gaps))  # Unlike Python's maximum, NumPy's keeps a NaN, which then fails.
    bound = GAP_BOUNDS[dtype]
    return _verdict(check, worst < bound, f"{between} differ by {worst:.1e}. The bound for {dtype} is {bound:g}.")


def judge_update(changes: Sequence[float]) -> Finding:
    """Pass if each update took effect. `changes` are the gaps of each version's samples to the previous weights."""
    smallest = float(np.min(changes))
    seen = f"An update moved the server's logprobs by {smallest:.2f}, and must move them by {MIN_CHANGE:.2f}."
    return _verdict("weight update", smallest >= MIN_CHANGE, seen)


def _judge_export(run: RunFolder, dtype: str) -> Finding:
    """Pass if the exported model gives the logprobs that the server reported in the last evaluation."""
    check = "save and export"
    if not (run.checkpoints / str(STEPS)).is_dir():
        return _verdict(check, False, f"There is no checkpoint of step {STEPS}.")
    try:
        exported = read_weights(run.model)
    except UserError as error:
        return _verdict(check, False, str(error))
    gap = gap_to(exported, run.read_samples("evals", STEPS))
    return judge_gaps(check, "The exported model and the server's last version", [gap], dtype)


def judge_run(run: RunFolder, initial: Weights, server: str, dtype: str) -> Iterator[Finding]:
    """Judge a finished test run, which started from the weights `initial`. `server` names what sampled."""
    lines = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if line["step"] and not line["skipped"]]
    tokens = sum(line["trained_tokens"] for line in steps)
    seen = f"{len(steps)} of {STEPS} steps updated the weights, on {tokens} tokens from {server}."
    yield _verdict("training", len(steps) == STEPS, seen)
    if not steps:
        return
    gaps = [math.nan if line["logprob_gap"] is None else line["logprob_gap"] for line in steps]
    yield judge_gaps("logprob gap", f"The trainer and {server}", gaps, dtype)
    # Step 3 is sampled after one large update, since the first is too small to show.
    yield judge_update([gap_to(initial, run.read_samples("rollouts", 3))])
    yield _judge_export(run, dtype)
