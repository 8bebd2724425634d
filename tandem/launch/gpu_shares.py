"""Divides the memory of shared GPUs between the trainer and the servers, by what their models need.

Each process gets the least that it needs, and the processes on a GPU split the rest of it evenly. A share that the
user has set is kept. A trainer that shares its GPUs with nobody takes nearly all of them.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from bridge.errors import UserError
from rollout.server.gpu.devices import describe_gpus, least_memory, visible_gpus
from rollout.server.gpu.memory import CONTEXT_BYTES
from rollout.server.settings import ServerGroup
from tandem.config import RunConfig
from tandem.doctor.host import trainer_uses_gpus
from tandem.launch.memory_needs import server_needs, trainer_needs
from tandem.launch.placement import Placement, section_of
from trainer_jax.engine.memory import GIB, GPU_SHARE, lone_share

log = logging.getLogger(__name__)

# At most this share of a GPU is set aside for the CUDA contexts of its processes.
MAX_CONTEXT_SHARE = 0.15
# With colocation, the idle side leaves some memory on the GPU. So a colocated server takes only this share, and the
# trainer only JAX's default, unless they need more.
COLOCATED_SHARE = 0.85
# JAX has two names for its share, and refuses to be given both.
JAX_SHARE = "XLA_CLIENT_MEM_FRACTION"
OLD_JAX_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# The driver itself holds less than this of an idle GPU.
IDLE_BYTES = GIB
TRAINER = "the trainer"
ADVICE = (
    "Lower rollout.max_total_tokens, server.max_model_len or a share that is set above, or use more GPUs. With a "
    "trainer, server.colocate, lora.rank and trainer.offload_optimizer also save memory."
)


@dataclass(frozen=True)
class _Demand:
    """The memory that the trainer, or each server of a group, needs on a GPU."""

    parts: dict[str, int]
    """The bytes within its share, by purpose."""
    fixed: bool = False
    """Whether the user has set the share."""
    update: int = 0
    """The bytes that must stay free outside its share, for a weight update."""

    @property
    def least(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = self.parts | ({"a weight update": self.update} if self.update else {})
        listed = ", ".join(f"{size / GIB:.1f} for {purpose}" for purpose, size in parts.items())
        return f"{sum(parts.values()) / GIB:.1f} GiB ({listed})"


def share_memory(
    placement: Placement,
    config: RunConfig,
    environment: Mapping[str, str],
    updates: bool = True,
    memory_of: Callable[[Sequence[str]], int] = least_memory,
) -> Placement:
    """Return the placement with a share for every process on a shared GPU. Raise `UserError` if they cannot fit.

    `updates` says whether the policy's servers will be sent versions.
    """
    groups = {section_of(server.group, server.settings): server.settings for server in placement.servers}
    users = _users_of_shared_gpus(placement, trainer_uses_gpus(environment))
    if not users:
        return placement
    # One share holds on all of a group's GPUs, so it is worked out for the smallest.
    memory = memory_of(list(users))
    sharing = {name for names in users.values() for name in names}
    demands = {name: _server_demand(config, name, groups[name], memory, updates) for name in groups if name in sharing}
    colocated = {name for name, group in groups.items() if group.colocate}

    # The trainer's mesh depends on its share, and its share on what that mesh needs. So start from the mesh that needs
    # the least, and divide again until the trainer would keep its mesh.
    tried: list[_Demand] = []
    shares = {} if TRAINER in sharing else _shares(users, memory, demands, colocated)
    while TRAINER in sharing:
        demand = _trainer_demand(config, len(placement.trainer_gpus), memory, environment, shares.get(TRAINER, 0))
        if demand in tried:
            break
        tried.append(demand)
        shares = _shares(users, memory, demands | {TRAINER: demand}, colocated)
    if shares:
        listed = ", ".join(f"{share:.0%} for {name}" for name, share in shares.items())
        log.info("Shares of a GPU's memory: %s.", listed)
    return _with_shares(placement, shares)


def _shares(
    users: Mapping[str, list[str]], memory: int, demands: Mapping[str, _Demand], colocated: set[str]
) -> dict[str, float]:
    """Return the share of each process whose share is not fixed. It holds on all the GPUs of that process."""
    shares: dict[str, float] = {}
    for gpu, names in users.items():
        for awake in _awake_together(names, colocated):
            divided = _divide(gpu, memory, {name: demands[name] for name in awake}, processes=len(names))
            for name, share in divided.items():
                cap = _share_cap(name, awake, colocated)
                taken = min(share, cap) if demands[name].least < cap * memory else share
                shares[name] = min(shares.get(name, 1), math.floor(1000 * taken) / 1000)
    return shares


def lone_trainer_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that gives the trainer nearly all of each visible GPU, if they are idle and it has no share.

    Call this once the placement's variables are set: they hide the servers' GPUs, and give the share of shared ones.
    """
    if JAX_SHARE in environment or OLD_JAX_SHARE in environment:
        return {}
    if not (visible_gpus() and trainer_uses_gpus(environment)):
        return {}
    shares = []
    for gpu in describe_gpus(visible_gpus()):
        if gpu.memory is None or gpu.free is None or gpu.memory - gpu.free > IDLE_BYTES:
            return {}
        shares.append(lone_share(gpu.memory))
    return {JAX_SHARE: str(min(shares))}


def _users_of_shared_gpus(placement: Placement, with_trainer: bool) -> dict[str, list[str]]:
    """Return the users of each GPU that has several: `TRAINER`, or the config section of a server's group."""
    users = {gpu: [TRAINER] for gpu in sorted(placement.trainer_gpus) if with_trainer}
    for server in placement.servers:
        for gpu in sorted(server.gpus):
            users.setdefault(gpu, []).append(section_of(server.group, server.settings))
    return {gpu: names for gpu, names in users.items() if len(names) > 1}


def _awake_together(names: list[str], colocated: set[str]) -> list[list[str]]:
    """Return the sets of a GPU's users that hold memory at once. Colocated servers and the trainer never do."""
    if TRAINER not in names or colocated.isdisjoint(names):
        return [names]
    return [[name for name in names if name != TRAINER], [name for name in names if name not in colocated]]


def _share_cap(name: str, awake: list[str], colocated: set[str]) -> float:
    """Return the largest share that a process takes, unless it needs more."""
    if name in colocated:
        return COLOCATED_SHARE
    return GPU_SHARE if awake == [TRAINER] else 1


def _server_demand(config: RunConfig, name: str, group: ServerGroup, memory: int, updates: bool) -> _Demand:
    needs = server_needs(config, group, updates)
    given = group.gpu_memory_utilization
    if not given:
        parts = {"weights": needs.weights, "one sequence's cache": needs.cache, "work": needs.work}
        return _Demand(parts, update=needs.update)
    # `needs.work` is only an estimate, so the user's share is not refused for lack of it.
    if given * memory < needs.weights + needs.cache:
        raise UserError(
            f"{name}.gpu_memory_utilization = {given} is {given * memory / GIB:.1f} GiB, but the server needs "
            f"{needs.weights / GIB:.1f} GiB for weights and {needs.cache / GIB:.1f} GiB for one sequence's cache. "
            "Raise the setting or remove it."
        )
    return _Demand({f"gpu_memory_utilization = {given}": int(given * memory)}, fixed=True, update=needs.update)


def _trainer_demand(config: RunConfig, gpus: int, memory: int, environment: Mapping[str, str], share: float) -> _Demand:
    """Return the share that the user has set, or else the needs of the mesh that the trainer chooses for `share`."""
    for variable in (JAX_SHARE, OLD_JAX_SHARE):
        if given := environment.get(variable):
            try:
                return _Demand({f"{variable}={given}": int(float(given) * memory)}, fixed=True)
            except ValueError:
                raise UserError(f"{variable} must be a number such as 0.5, not {given!r}.") from None
    return _Demand(trainer_needs(config, gpus, int(share * memory)))


def _divide(gpu: str, memory: int, demands: Mapping[str, _Demand], processes: int) -> dict[str, float]:
    """Return a share for each demand that the user has not fixed. `processes` also counts those that are asleep."""
    flexible = [name for name, demand in demands.items() if not demand.fixed]
    contexts = min(processes * CONTEXT_BYTES, MAX_CONTEXT_SHARE * memory)
    within_shares = sum(demand.least for demand in demands.values())
    total = within_shares + contexts + sum(demand.update for demand in demands.values())
    # If the user has set every share, only shares that add up to more than the GPU are refused.
    if (total if flexible else within_shares) > memory:
        lines = [
            f"GPU {gpu} has {memory / GIB:.1f} GiB, and no room for the {total / GIB:.1f} GiB that its users need:"
        ]
        lines += [f"  {name}: {demand}" for name, demand in demands.items()]
        raise UserError("\n".join([*lines, f"  CUDA contexts: {contexts / GIB:.1f} GiB", ADVICE]))
    return {name: (demands[name].least + (memory - total) / len(flexible)) / memory for name in flexible}


def _with_shares(placement: Placement, shares: Mapping[str, float]) -> Placement:
    servers = []
    for server in placement.servers:
        share = shares.get(section_of(server.group, server.settings), server.settings.gpu_memory_utilization)
        servers.append(server._replace(settings=server.settings.model_copy(update={"gpu_memory_utilization": share})))
    trainer = {JAX_SHARE: str(shares[TRAINER])} if TRAINER in shares else {}
    return Placement(placement.trainer_environment | trainer, servers)
