"""Divides this machine's GPUs, or their memory, between the trainer and the servers."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.errors import UserError
from rollout.server.gpus import select_gpus
from rollout.server.settings import FrozenModel, ServerGroup

# Of a shared GPU's memory. What is left over holds the CUDA contexts.
SHARED_TOTAL = 0.85
SHARED_SERVER = 0.3
# vLLM's operations on a CPU are too small to keep more busy.
MOST_THREADS = 4

Groups = Mapping[str, ServerGroup]


class ServerPlace(NamedTuple):
    group: str
    number: int
    settings: ServerGroup
    environment: dict[str, str]

    @property
    def name(self) -> str:
        return f"{self.group}-{self.number}"


class Placement(NamedTuple):
    trainer_environment: dict[str, str]
    servers: list[ServerPlace]


def _label(name: str, group: ServerGroup) -> str:
    return f"models.{name}" if isinstance(group, FrozenModel) else name if name == "server" else f"server.groups.{name}"


def _named_gpus(name: str, group: ServerGroup, gpus: Sequence[str]) -> list[str]:
    chosen, size, label = select_gpus(group.devices or [], gpus), group.tensor_parallel_size, _label(name, group)
    if len(chosen) != size * (group.count or len(chosen) // size):
        raise UserError(f"{label}.devices must name {label}.tensor_parallel_size = {size} GPUs for each server.")
    return chosen


def _claims(groups: Groups, gpus: Sequence[str], share: float) -> dict[str, list[str]]:
    """Groups without `devices` take the last GPUs that are free. A lone one for the policy takes a `share` of those."""
    claims = {name: _named_gpus(name, group, gpus) for name, group in groups.items() if group.devices}
    lone = sum(not isinstance(group, FrozenModel) for group in groups.values()) == 1
    for name in sorted(groups, key=lambda n: (not isinstance(groups[n], FrozenModel), groups[n].colocate)):
        if name in claims:
            continue
        group, free = groups[name], [gpu for gpu in gpus if not any(gpu in each for each in claims.values())]
        portion = 0 if isinstance(group, FrozenModel) else 1 if group.colocate else share * lone
        size = group.tensor_parallel_size
        if (needed := size * (group.count or max(1, int(len(free) * portion) // size))) > len(free):
            label = _label(name, group)
            raise UserError(
                f"{label}.count x {label}.tensor_parallel_size is {needed}, but {len(free)} GPUs are free. "
                "Groups can share one if each has devices and gpu_memory_utilization."
            )
        claims[name] = free[-needed:]
    users = Counter(gpu for each in claims.values() for gpu in each)
    for name, group in groups.items():
        if not group.gpu_memory_utilization and any(users[gpu] > 1 for gpu in claims[name]):
            raise UserError(f"{_label(name, group)} shares a GPU with other servers. Set its gpu_memory_utilization.")
    return claims


def _on_gpus(groups: Groups, claims: Mapping[str, Sequence[str]]) -> list[ServerPlace]:
    servers = []
    for name, group in groups.items():
        size = group.tensor_parallel_size
        for number in range(len(claims[name]) // size):
            visible = ",".join(claims[name][number * size :][:size])
            servers.append(ServerPlace(name, number, group, {"CUDA_VISIBLE_DEVICES": visible}))
    return servers


def _on_cpu(groups: Groups, environment: Mapping[str, str], take_turns: bool) -> list[ServerPlace]:
    servers = [ServerPlace(name, n, group, {}) for name, group in groups.items() for n in range(group.count or 1)]
    for server in (server for server in servers if take_turns or server.settings.colocate):
        threads = min(len(os.sched_getaffinity(0)) // len(servers) or 1, MOST_THREADS)
        server.environment["OMP_NUM_THREADS"] = environment.get("OMP_NUM_THREADS", str(threads))
    return servers


def _with_share(group: ServerGroup, share: float) -> ServerGroup:
    return group.model_copy(update={"gpu_memory_utilization": group.gpu_memory_utilization or share})


def place(groups: Groups, gpus: Sequence[str], environment: Mapping[str, str], take_turns: bool = False) -> Placement:
    """The trainer has the GPUs that no server keeps. If there are none, it shares the memory of them all.

    On a CPU, servers that never generate during the trainer's step have its cores too.
    """
    groups = {name: group for name, group in groups.items() if group.count != 0}
    if not (groups and (gpus or any(group.devices for group in groups.values()))):
        return Placement({}, _on_cpu(groups, environment, take_turns))
    claims, kept = _claims(groups, gpus, 0.5), dict.fromkeys(gpus, 0.0)
    for name, group in groups.items():
        for gpu in () if group.colocate else claims[name]:
            kept[gpu] += group.gpu_memory_utilization or SHARED_SERVER
    training = [gpu for gpu in gpus if not kept[gpu]]
    trainer = {"CUDA_VISIBLE_DEVICES": ",".join(training or gpus)}
    if any(group.colocate for group in groups.values()):
        trainer["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # The others never give memory back to the driver.
    # JAX has two names for its share, and refuses to be given both.
    if not (training or {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & environment.keys()):
        if (most := max(kept.values())) >= SHARED_TOTAL:
            raise UserError(
                f"server.gpu_memory_utilization = {most} leaves the trainer no room on the GPU they share. "
                f"The two have {SHARED_TOTAL} between them."
            )
        trainer["XLA_CLIENT_MEM_FRACTION"] = f"{SHARED_TOTAL - most:.2f}"
    for name, group in groups.items():
        if group.colocate or not training:
            groups[name] = _with_share(group, SHARED_TOTAL if group.colocate else SHARED_SERVER)
    return Placement(trainer, _on_gpus(groups, claims))


def place_alone(groups: Groups, gpus: Sequence[str]) -> Placement:
    """With no trainer beside them, servers take every GPU."""
    groups = {name: group for name, group in groups.items() if group.count != 0}
    if not (gpus or any(group.devices for group in groups.values())):
        return place(groups, gpus, {})
    return Placement({}, _on_gpus(groups, _claims(groups, gpus, 1)))
