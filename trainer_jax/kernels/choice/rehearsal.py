"""Runs a candidate in a process of its own, where a crash, a hang or a ruined CUDA context does no harm.

The rehearsal judges nothing else. Its process has only the memory that the trainer leaves free, and on some hosts it
cannot open the device at all.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from trainer_jax.kernels.choice.trial import Trial

LIMIT_SECONDS = 600
READY = "The rehearsal has its device."
SURVIVED = "The rehearsal's device still works."
# The usual allocator asks for more than it needs. Its log of a refusal would then excuse a crash that came later.
ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
OUT_OF_MEMORY = ("out of memory", "out_of_memory", "resource_exhausted", "alloc_failed")


def crash_in_rehearsal(trial: Trial[Any], name: str) -> str | None:
    """Say how the candidate of this name brought its process down, or return None if it did not."""
    environment = os.environ | ALLOCATOR | {"PYTHONPATH": os.pathsep.join(sys.path)}
    request = pickle.dumps((trial, name, jax.local_devices()[0].local_hardware_id))
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=LIMIT_SECONDS,
            check=False,
        )
        output, how = ended.stdout, f"crashed with status {ended.returncode}"
    except subprocess.TimeoutExpired as timeout:
        output, how = timeout.stdout or b"", f"did not finish in {LIMIT_SECONDS} s"
    except OSError:
        return None
    _, ready, since_ready = output.decode(errors="replace").partition(READY)
    if not ready or SURVIVED in since_ready or any(words in since_ready.lower() for words in OUT_OF_MEMORY):
        return None
    return f"{how}: {' '.join(since_ready.split())[-300:]}".removesuffix(": ")


def _rehearse(trial: Trial[Any], name: str, device: int) -> None:
    if trial.platform == "gpu":
        jax.config.update("jax_cuda_visible_devices", str(device))
    if jax.default_backend() != trial.platform:
        return
    [candidate] = (each for each in trial.candidates() if each.name == name)
    jnp.arange(2).sum().block_until_ready()
    print(READY, flush=True)
    with suppress(Exception):  # The trainer's own check will meet the same error, and report it.
        trial.deviation(candidate)
        jax.block_until_ready(trial.workload(candidate)())
    jnp.arange(2).sum().block_until_ready()  # After an illegal access, every use of a GPU raises.
    print(SURVIVED, flush=True)


if __name__ == "__main__":
    _rehearse(*pickle.load(sys.stdin.buffer))
