"""The stage that profiles one training step, and reports the kernels that take the most time."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import workloads
from benchmarks.random_model import random_model
from benchmarks.stages import Report, Setup
from benchmarks.tandem_step import make_step, make_trainer, take_lone_share

TOP, NAME_LENGTH = 20, 80
# Except on a GPU, these operations have their own events, which would count the operations inside them twice.
NESTING = ("while", "conditional", "cond.", "call")


def kernel_events(profile: Any, platform: str) -> Iterator[Any]:
    """Yield one event for each run of a kernel, skipping the profile's lines that repeat or enclose those events."""
    for plane in profile.planes:
        for line in plane.lines:
            if platform == "gpu":
                if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                    yield from line.events
                continue
            for event in line.events:
                is_operation = line.name == "XLA Ops" if platform == "tpu" else "hlo_op" in dict(event.stats)
                if is_operation and not event.name.lstrip("%").startswith(NESTING):
                    yield event


def measure(report: Report, setup: Setup) -> None:
    take_lone_share()
    trainer = make_trainer(random_model(setup.config, setup.scratch))
    step = make_step(trainer, workloads.ROWS["uneven"](setup.scale), setup.config["vocab_size"])
    for _ in range(2):  # Warm up, so that the profile has no compilation.
        step()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing Python would slow the packing.
    with tempfile.TemporaryDirectory(dir=setup.scratch) as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            began = time.perf_counter()
            step()
            step_ms = 1e3 * (time.perf_counter() - began)
        [file] = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    milliseconds, calls = Counter[str](), Counter[str]()
    for event in kernel_events(profile, jax.default_backend()):
        milliseconds[event.name] += event.duration_ns / 1e6
        calls[event.name] += 1
    if not (total := milliseconds.total()):
        raise RuntimeError("The profile has no kernels. On a GPU, JAX needs CUPTI and the permission to use it.")
    top = [
        {"name": name[:NAME_LENGTH], "calls": calls[name], "ms": own, "share": own / total}
        for name, own in milliseconds.most_common(TOP)
    ]
    report({"step_ms": step_ms, "kernels_ms": total, "top": top})
