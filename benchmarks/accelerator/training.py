"""The two stages that run the real `tandem train`: one checks its logprobs, and one measures its publishing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.accelerator.replayed_run import Weights, replayed_run
from benchmarks.random_model import random_model
from benchmarks.stages import Report, Setup
from rollout.sample import Sample

# The mean difference from transformers' float32 logprobs that the trainer may have, in float32 and in bfloat16.
GAP_ON_CPU, GAP_ON_ACCELERATOR = 1e-4, 0.05
REPORTED_METRICS = ("train_seconds", "publish_seconds", "publish_bytes", "pulled_bytes", "seconds_until_pulled")


def _samples(setup: Setup) -> list[Sample]:
    """Return one group that fits in one micro-batch, so that the trainer compiles only one program."""
    return workloads.samples(workloads.uneven_responses(1, setup.scale), setup.config["vocab_size"])


class Reference:
    """The model in transformers, in float32. It fits in the quarter of a GPU's memory that JAX leaves free."""

    def __init__(self, folder: Path) -> None:
        import torch  # Imported here because it is slow, and the other stage does not need it.
        import transformers

        self._torch, self._device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(self._device)

    def load(self, weights: Weights) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.data.copy_(self._torch.from_numpy(weights[name].astype(np.float32)))

    def scored(self, sample: Sample) -> Sample:
        """Return the sample as if this model had generated it."""
        torch, length = self._torch, sample.response_length
        tokens = torch.tensor(sample.tokens, device=self._device)
        with torch.no_grad():
            logits = self._model(tokens[None, :-1], use_cache=False, logits_to_keep=length).logits[0]
            log_probs = -torch.nn.functional.cross_entropy(logits, tokens[-length:], reduction="none")
        return replace(sample, rollout_log_probs=log_probs.tolist())


def _mean_difference(first: list[Sample], second: list[Sample]) -> float:
    one, other = (np.concatenate([sample.rollout_log_probs for sample in samples]) for samples in (first, second))
    return float(abs(one - other).mean())


def _reported(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: metrics[name] for name in REPORTED_METRICS}


def check_logprobs(report: Report, setup: Setup, steps: int = 3) -> None:
    """Give each step the logprobs that transformers computes on the pulled weights, and check its `logprob_gap`.

    The learning rate is high, so that the check would fail with the previous version's logprobs.
    """
    folder, samples = random_model(setup.config, setup.scratch), _samples(setup)
    on_cpu = setup.earlier.get("device", {}).get("platform") == "cpu"
    with replayed_run(folder, setup.scratch, steps, learning_rate=1e-4, shares_gpu=True) as run:
        reference = Reference(folder)
        run.pull()
        for step in range(1, steps + 1):
            reference.load(run.weights)
            before, samples = samples, [reference.scored(sample) for sample in samples]
            metrics = run.step(samples)
            results = {"logprob_gap": metrics["logprob_gap"]}
            limit = GAP_ON_CPU if on_cpu else GAP_ON_ACCELERATOR
            if step > 1:
                results["change_since_last_version"] = _mean_difference(before, samples)
                limit = min(limit, results["change_since_last_version"] / 2)
            report({f"step {step}": results | _reported(metrics)})
            if not metrics["logprob_gap"] < limit:
                report.failures.append(f"the logprob_gap of step {step}, whose limit is {limit:.2g}")
        run.finish()
    report({"export": "equals the pulled weights"})


def measure_publishing(report: Report, setup: Setup, steps: int = 6) -> None:
    """Report how long each publish stalls training and how many bytes it copies, at a typical RL learning rate."""
    samples, random = _samples(setup), np.random.default_rng(0)
    with replayed_run(random_model(setup.config, setup.scratch), setup.scratch, steps, learning_rate=1e-6) as run:
        run.pull()
        report({"model_bytes": sum(array.nbytes for array in run.weights.values())})
        for step in range(1, steps + 1):
            # With the same advantages in every step, each weight would keep moving one way, unlike in real RL.
            metrics = run.step([replace(sample, advantage=random.normal()) for sample in samples])
            report({f"step {step}": _reported(metrics)})
        run.finish()
    report({"export": "equals the pulled weights"})
