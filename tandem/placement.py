"""Divides this machine's GPUs, or the memory of a single one, between the trainer and the servers."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.errors import UserError
from rollout.server.gpus import select_gpus
from rollout.server.settings import ServerSettings

# Of a shared GPU's memory. What is left over holds the CUDA contexts.
SHARED_TOTAL = 0.85
SHARED_SERVER = 0.3
# vLLM's operations on a CPU are too small to keep more busy.
MOST_THREADS = 4


class ServerPlace(NamedTuple):
    environment: dict[str, str]
    gpu_memory_utilization: float | None


class Placement(NamedTuple):
    trainer_environment: dict[str, str]
    servers: list[ServerPlace]


def _server_gpus(settings: ServerSettings, gpus: Sequence[str]) -> list[str]:
    size = settings.tensor_parallel_size
    if settings.devices:
        chosen = select_gpus(settings.devices, gpus)
        if len(chosen) != size * (settings.count or len(chosen) // size):
            raise UserError(f"server.devices must name server.tensor_parallel_size = {size} GPUs for each server.")
        return chosen
    needed = size * (settings.count or max(1, len(gpus) // 2 // size))
    if needed > len(gpus):
        raise UserError(f"server.count x server.tensor_parallel_size is {needed}, but {len(gpus)} GPUs are visible.")
    return list(gpus[-needed:])


def _servers_on(gpus: Sequence[str], size: int, utilization: float | None) -> list[ServerPlace]:
    groups = (",".join(gpus[first : first + size]) for first in range(0, len(gpus), size))
    return [ServerPlace({"CUDA_VISIBLE_DEVICES": group}, utilization) for group in groups]


def place(
    settings: ServerSettings, gpus: Sequence[str], environment: Mapping[str, str], take_turns: bool = False
) -> Placement:
    """Servers take the last GPUs and the trainer the rest. If none are left, the two share them all.

    On a CPU, servers that never generate during the trainer's step have its cores too.
    """
    utilization = settings.gpu_memory_utilization
    if settings.count == 0:
        return Placement({}, [])
    if not gpus and not settings.devices:
        count = settings.count or 1
        threads = environment.get("OMP_NUM_THREADS", min(len(os.sched_getaffinity(0)) // count or 1, MOST_THREADS))
        return Placement(
            {}, [ServerPlace({"OMP_NUM_THREADS": str(threads)} if take_turns else {}, utilization)] * count
        )
    serving = _server_gpus(settings, gpus)
    training = [gpu for gpu in gpus if gpu not in serving]
    trainer = {"CUDA_VISIBLE_DEVICES": ",".join(training or gpus)}
    if not training:
        utilization = utilization or SHARED_SERVER
        # JAX has two names for its share, and refuses to be given both.
        if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & environment.keys():
            if utilization >= SHARED_TOTAL:
                raise UserError(
                    f"server.gpu_memory_utilization = {utilization} leaves the trainer no room on the GPU they share. "
                    f"The two have {SHARED_TOTAL} between them."
                )
            trainer["XLA_CLIENT_MEM_FRACTION"] = f"{SHARED_TOTAL - utilization:.2f}"
    return Placement(trainer, _servers_on(serving, settings.tensor_parallel_size, utilization))


def place_alone(settings: ServerSettings, gpus: Sequence[str]) -> Placement:
    """With no trainer beside them, servers take every GPU."""
    if settings.count == 0 or not (gpus or settings.devices):
        return place(settings, gpus, {})
    size = settings.tensor_parallel_size
    count = settings.count or (None if settings.devices else max(1, len(gpus) // size))
    serving = _server_gpus(settings.model_copy(update={"count": count}), gpus)
    return Placement({}, _servers_on(serving, size, settings.gpu_memory_utilization))
