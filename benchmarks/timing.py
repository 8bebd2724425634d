"""Times a training step, and computes the metrics that are reported for Tandem and for the baselines."""

import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.stages import Setup
from benchmarks.workloads import Group
from bridge.models.architecture import read_architecture
from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.layers import LayerSpec

GIB = 2**30


def timed(work: Callable[[], object], rounds: int) -> tuple[float, float]:
    """Return the median seconds of `rounds` calls, and the seconds of one call before them, which compiles."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times[1:]), times[0]


def _products_per_token(layer: LayerSpec, hidden_size: int) -> float:
    """Count the multiplications of one token with a layer's matrices, and with its recurrent state."""
    # A token's key reads the state and writes to it, and its query reads it.
    products = 3.0 * layer.mixer.state_size if isinstance(layer.mixer, GatedDeltaNet) else 0
    for parameter in layer.parameters(hidden_size):
        sizes = dict(parameter.axes)
        experts = layer.mlp.per_token if sizes.pop("experts", None) else 1
        if len(sizes) == 2:
            products += experts * math.prod(sizes.values())
    return products


def operations(config: dict[str, Any], groups: list[Group]) -> float:
    """Return the fewest FLOPs that the forward and backward passes need.

    That counts each prompt once, the head only on response tokens, and attention only on unmasked pairs of tokens.
    """
    model = read_architecture(config)
    trained = sum(len(response) for _, responses in groups for response in responses)
    tokens = trained + sum(len(prompt) - 1 for prompt, _ in groups)
    pairs = sum(len(p) ** 2 / 2 + sum(len(r) * (len(p) + len(r) / 2) for r in rs) for p, rs in groups)
    products = model.hidden_size * model.vocab_size * trained
    for layer in model.layers:
        products += tokens * _products_per_token(layer, model.hidden_size)
        if attention := layer.mixer.kernel_spec(layer.window):
            products += pairs * attention.query_heads * (attention.key_width + attention.value_width)
    return 6 * products


def time_step(step: Callable[[], object], setup: Setup, groups: list[Group], rounds: int) -> dict[str, Any]:
    """Time `step` on `groups`. The share of the matrix-product rate needs the results of the `device` stage."""
    seconds, first = timed(step, rounds)
    tokens = sum(len(prompt) + len(response) for prompt, responses in groups for response in responses)
    results = {"tokens": tokens, "seconds": seconds, "first_seconds": first, "tokens_per_second": tokens / seconds}
    if tflops := setup.earlier.get("device", {}).get("matmul_tflops"):
        results["matmul_share"] = operations(setup.config, groups) / seconds / (tflops * 1e12)
    return results
