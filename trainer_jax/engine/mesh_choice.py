"""Chooses the mesh, for the trainer, `tandem check` and the launcher alike, and says why. This needs no JAX.

A mesh that the settings give is only completed. Otherwise the meshes that divide the model are put in an order of
preference, and the first that fits in memory is taken.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from bridge.errors import UserError
from bridge.models.architecture import Architecture
from bridge.models.names import adapter_parameters, model_parameters
from trainer_jax.engine.memory import GIB, ITEMSIZE, MARGIN, Budget, ExtraState, state_memory
from trainer_jax.kernels.block_sizes import CUDNN_SCRATCH_ARRAYS
from trainer_jax.packing import row_width
from trainer_jax.parallel.mesh import LEAST_WIDTH, MeshShape, complete_mesh, dividing_shapes
from trainer_jax.parallel.traffic import Traffic, TrafficModel
from trainer_jax.settings import LoraSettings, TrainerSettings

# The most devices that the `expert` axis gets. Its traffic grows with its size, and a host has about 8 GPUs.
MOST_EXPERT_DEVICES = 8
# Hosts keep replicas, to spare the network, only if the state then takes at most this share of a device's memory.
REPLICA_SHARE = 1 / 3
# A pipeline's stages wait for each other longer the more of them there are.
MOST_STAGES = 8
# Where memory is short, a mesh is as good as the smallest if it needs at most this many times as much.
NEAR_LEAST = 1.02


class Hardware(NamedTuple):
    """The devices that the trainer has."""

    platform: str
    devices: int
    memory: int
    """The bytes that the trainer may use of each."""
    hosts: int = 1
    """How many groups of devices have fast links within them: hosts of GPUs, or slices of TPUs."""
    use_all: bool = False
    """Whether no device may stay idle, as in a trainer of several processes."""


class Needs(NamedTuple):
    """The bytes that each device needs."""

    state: int
    activations: int

    @property
    def with_margin(self) -> float:
        return self.state + MARGIN * self.activations


class Job(NamedTuple):
    """What is trained, as far as the mesh depends on it."""

    model: Architecture
    settings: TrainerSettings
    lora: LoraSettings
    extra: ExtraState
    dtype: str
    """That of the published weights."""
    longest: int
    """The most tokens in a sample."""
    top_k: int = 0

    def state(self, mesh: MeshShape) -> dict[str, int]:
        """Count the bytes on each device that do not depend on the micro-batch, by purpose."""
        return state_memory(self.model, mesh, self.settings, self.lora, self.extra, self.dtype)

    def budget(self, mesh: MeshShape, platform: str, room: int) -> Budget:
        fused = self.settings.fused_attention
        budget = Budget(self.model, mesh, self.settings, room, platform, fused, self.dtype, self.top_k)
        # The kernel is chosen after the mesh, so there must be room for the one that needs the most.
        may_use_cudnn = fused and platform == "gpu" and self.dtype == "bfloat16"
        return budget._replace(scratch_arrays=CUDNN_SCRATCH_ARRAYS if may_use_cudnn else 0)

    @property
    def least_width(self) -> int:
        """The narrowest row that holds the longest sample."""
        return row_width(max(self.longest - 1, 1), self.settings.tokens_per_microbatch or LEAST_WIDTH)

    def least_memory(self, mesh: MeshShape, platform: str) -> Needs:
        """Estimate what each device needs for the longest sample, if the backward pass keeps as little as it may."""
        budget = self.budget(mesh, platform, room=0)
        activations = budget.activations(self.least_width, budget.remat(self.least_width))
        return Needs(sum(self.state(mesh).values()), sum(activations.values()))


class MeshChoice(NamedTuple):
    shape: MeshShape
    reasons: list[str]
    """Why it was chosen, in sentences for the user."""


class _Candidate(NamedTuple):
    shape: MeshShape
    traffic: Traffic
    has_spare_replicas: bool
    """Whether `fsdp` could take devices from `data`."""
    is_usual: bool
    """Whether it keeps rows and matrix products whole, and has the largest `expert` axis."""

    @property
    def preference(self) -> tuple[int, ...]:
        """A key that sorts the best first. It does not depend on the memory."""
        return -self.shape.size, self.shape.pipeline, not self.is_usual, round(self.traffic.cost), self.shape.data


def _shapes(job: Job, hardware: Hardware, devices: int, stages: int) -> Iterator[tuple[MeshShape, bool]]:
    """Yield the meshes of this size that are worth comparing, each with whether it has more replicas than it must."""
    slices = hardware.hosts if hardware.platform == "tpu" else 1  # Only `data` can span them.
    seen = set()
    for shape in sorted(dividing_shapes(job.settings, job.model, devices // stages)):  # The fewest replicas first.
        if shape.data % slices or shape.expert > MOST_EXPERT_DEVICES:
            continue
        other_axes = shape._replace(data=1, fsdp=1)
        has_spare_replicas = other_axes in seen
        seen.add(other_axes)
        if not has_spare_replicas or hardware.hosts % (stages * shape.data) == 0:
            yield shape._replace(pipeline=stages), has_spare_replicas


def _stages_fit_hosts(stages: int, hosts: int) -> bool:
    """Say whether each stage has whole hosts, or lies within one."""
    return hosts % stages == 0 or stages % hosts == 0


def _check_fits_hosts(shape: MeshShape, hardware: Hardware) -> None:
    """Raise `UserError` if a mesh of all the devices cannot be laid over their hosts or slices."""
    hosts = hardware.hosts
    if hardware.platform == "gpu" and not _stages_fit_hosts(shape.pipeline, hosts):
        raise UserError(
            f"trainer.mesh.pipeline = {shape.pipeline} does not fit {hosts} hosts: a stage must have whole hosts, or "
            "lie within one. Choose a number that divides the hosts, or a multiple of them."
        )
    if hardware.platform == "tpu" and shape.pipeline * shape.data % hosts:
        raise UserError(
            f"Only replicas and pipeline stages can span the {hosts} TPU slices. "
            f"Set trainer.mesh.data to a multiple of {hosts // math.gcd(hosts, shape.pipeline)}."
        )


def _stage_counts(job: Job, hardware: Hardware) -> list[int]:
    """List the pipelines of GPUs in which each stage has whole hosts, or lies within one."""
    if hardware.platform != "gpu":
        return []
    counts = range(2, min(MOST_STAGES, len(job.model.layers)) + 1)
    return [count for count in counts if hardware.devices % count == 0 and _stages_fit_hosts(count, hardware.hosts)]


def _candidates(job: Job, hardware: Hardware, pipelined: bool) -> list[_Candidate]:
    """List the meshes that divide the model, the best first."""
    if pipelined:
        sizes = [(hardware.devices, stages) for stages in _stage_counts(job, hardware)]
    else:
        fewest = hardware.devices if hardware.use_all or hardware.hosts > 1 else 1
        sizes = [(devices, 1) for devices in range(fewest, hardware.devices + 1)]
    base = model_parameters(job.model)
    adapter = adapter_parameters(job.model, job.lora.rank, job.lora.targets) if job.lora.rank else []
    traffic = TrafficModel(job.model, adapter or base, base if adapter else [], ITEMSIZE[job.dtype])
    per_host = hardware.devices // hardware.hosts
    candidates = []
    for devices, stages in sizes:
        shapes = dict(_shapes(job, hardware, devices, stages))
        largest_expert = max((shape.expert for shape in shapes), default=1)
        for shape, has_spare_replicas in shapes.items():
            is_usual = shape.context == shape.tensor == 1 and shape.expert == largest_expert
            candidates.append(_Candidate(shape, traffic.on(shape, per_host), has_spare_replicas, is_usual))
    return sorted(candidates, key=lambda candidate: candidate.preference)


def _first_that_fits(candidates: Sequence[_Candidate], needs: Callable[[MeshShape], Needs], memory: int) -> _Candidate:
    """Return the first that fits with the margin. If none does, return the first that needs about the least."""
    allowed = []
    for candidate in candidates:
        if candidate.has_spare_replicas and needs(candidate.shape).state > REPLICA_SHARE * memory:
            continue
        if needs(candidate.shape).with_margin <= memory:
            return candidate
        allowed.append(candidate)
    least = min(needs(each.shape).with_margin for each in allowed)
    return next(each for each in allowed if needs(each.shape).with_margin <= NEAR_LEAST * least)


def choose_mesh(job: Job, hardware: Hardware) -> MeshChoice:
    """Return the mesh for this job on these devices. Raises `UserError` if the settings give one that cannot work."""
    if job.settings.mesh.is_given:
        shape = complete_mesh(job.settings, job.model, hardware.devices, hardware.use_all)
        if shape.size == hardware.devices:
            _check_fits_hosts(shape, hardware)
        return MeshChoice(shape, ["It follows from trainer.mesh. Set none of its axes to have a mesh chosen."])
    if hardware.devices == 1:
        return MeshChoice(MeshShape(1, 1, 1, 1), ["There is one device."])

    needs = cache(partial(job.least_memory, platform=hardware.platform))
    candidates = _candidates(job, hardware, pipelined=False)
    chosen = _first_that_fits(candidates, needs, hardware.memory)
    state_fits = sum(job.state(MeshShape(1, 1, 1, 1)).values()) < hardware.devices * hardware.memory
    if state_fits and sum(needs(chosen.shape)) > hardware.memory and _stage_counts(job, hardware):
        pipelined = _first_that_fits(_candidates(job, hardware, pipelined=True), needs, hardware.memory)
        chosen = pipelined if sum(needs(pipelined.shape)) <= hardware.memory else chosen

    reasons = [_describe_task(job, hardware)]
    usual = next(each.shape for each in candidates if not each.has_spare_replicas)
    if chosen.shape != usual and needs(usual).with_margin > hardware.memory:
        reasons.append(f"The usual mesh, {usual}, would need {needs(usual).with_margin / GIB:.1f} GiB with a margin.")
    reasons.append(_describe_fit(chosen, needs(chosen.shape), hardware.memory))
    reasons += [*_describe_axes(chosen, hardware), _describe_traffic(chosen.traffic, hardware)]
    return MeshChoice(chosen.shape, reasons)


def _hosts_word(hardware: Hardware) -> str:
    return "slices" if hardware.platform == "tpu" else "hosts"


def _describe_task(job: Job, hardware: Hardware) -> str:
    where = f" in {hardware.hosts} {_hosts_word(hardware)}" if hardware.hosts > 1 else ""
    return (
        f"It was chosen for samples of up to {job.longest} tokens, on {hardware.devices} devices{where} with "
        f"{hardware.memory / GIB:.1f} GiB each for the trainer."
    )


def _describe_fit(chosen: _Candidate, needs: Needs, memory: int) -> str:
    if needs.with_margin > memory:
        problem = "fits such samples" if sum(needs) > memory else "leaves a safe margin"
        return f"No mesh {problem}. This one comes nearest, with {sum(needs) / GIB:.1f} GiB on each device."
    fits = f"This one fits, needing at least {needs.with_margin / GIB:.1f} GiB with a margin"
    return f"{fits}." if chosen.is_usual else f"{fits}. Of those that fit, it has the least traffic."


def _describe_axes(chosen: _Candidate, hardware: Hardware) -> Iterator[str]:
    """Say what each axis of the mesh is for."""
    shape = chosen.shape
    if shape.size < hardware.devices:
        yield f"It uses only {shape.size} devices, since a larger mesh that divides the model has too little memory."
    if shape.pipeline > 1:
        yield f"The layers are divided into {shape.pipeline} stages, since no mesh without a pipeline fits."
    if hardware.platform == "tpu" and hardware.hosts > 1:
        yield f"There are {shape.data} replicas of the model, since only gradients can cross between slices."
    elif chosen.has_spare_replicas:
        yield f"There is room for {shape.data} replicas of the model, so less crosses between hosts."
    elif shape.data > 1:
        yield f"There are {shape.data} replicas of the model, since its sizes do not divide among more devices."
    if (shards := shape.size // (shape.data * shape.pipeline)) > 1:
        yield f"The weights and the optimizer's state are sharded over {shards} devices."
    if shape.expert > 1:
        yield f"The experts are divided among {shape.expert} devices, so tokens travel in place of their weights."
    if shape.context > 1:
        yield f"The tokens of each row are split over {shape.context} devices."
    if shape.tensor > 1:
        yield f"The heads, the MLPs and the vocabulary are split over {shape.tensor} devices."


def _describe_traffic(traffic: Traffic, hardware: Hardware) -> str:
    sent = f"For each token, the devices send an estimated {sum(traffic) / 1e6:.2f} MB"
    if hardware.hosts == 1:
        return f"{sent}."
    return f"{sent}, {traffic.between_hosts / 1e6:.2f} MB of it between {_hosts_word(hardware)}."
