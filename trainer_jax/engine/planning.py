"""Decides how training uses the devices: the mesh, the attention kernel, and the widths of the packed rows."""

import logging
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax

from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import Architecture, fp8_block
from bridge.models.names import published_dtype
from trainer_jax.engine.compiling import share_cache
from trainer_jax.engine.memory import ADVICE, Budget, ExtraState, state_memory
from trainer_jax.engine.mesh_choice import Hardware, Job, choose_mesh
from trainer_jax.kernels.attention import Kernel
from trainer_jax.kernels.experts.trial import ExpertsTrial, choose_expert_kernel
from trainer_jax.kernels.selection import AttentionTrial, choose_attention
from trainer_jax.model.precision import Precision
from trainer_jax.model.weights import Runtime
from trainer_jax.packing import row_width
from trainer_jax.parallel import hosts
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange, device_memory
from trainer_jax.settings import HostSettings, LoraSettings, TrainerSettings

log = logging.getLogger(__name__)


class DeviceOptions(NamedTuple):
    """What the caller knows about the devices and the data, beyond the settings."""

    kernels: Sequence[Kernel] | None = None
    """The attention kernels to try, in place of those for the platform."""
    capacity: int | None = None
    """The bytes of each device, in place of what JAX reports."""
    longest: int | None = None
    """The most tokens in a sample, if that is less than the model's context."""
    longest_prompt: int | None = None
    """The most tokens in a prompt, if that is known."""
    compile_ahead: bool = False
    """Whether each program is compiled, at its first use, for every width that rows can have."""
    shared_cache: str | None = None
    """A folder for compiled programs that all hosts see. A single host does not use it."""
    top_k: int = 0
    """The most tokens that the sampler keeps at top-p or top-k, or 0 if it keeps all."""
    stored_kernels: Mapping[str, str] = {}
    """The `DevicePlan.kernels` of the run that is being resumed."""


class DevicePlan(NamedTuple):
    runtime: Runtime
    budget: Budget
    widths_to_compile: Sequence[int]
    kernels: dict[str, str]
    """The name of the kernel that was chosen for each job, such as "attention"."""


def plan_devices(
    model: Architecture,
    settings: TrainerSettings,
    lora: LoraSettings,
    extra: ExtraState,
    precision: Precision,
    frozen_dtype: str,
    options: DeviceOptions,
) -> DevicePlan:
    """Make the plan for all the engines of a run. Every host calls this, and all get the same plan."""
    context = model.max_position_embeddings
    # Only process 0 knows the data, and all hosts must choose the same mesh and compile for the same widths.
    longest, longest_prompt = hosts.share([min(options.longest or context, context), options.longest_prompt])
    hardware = _find_hardware(settings.hosts, options.capacity)
    platform = hardware.platform
    shape = _logged_mesh(Job(model, settings, lora, extra, precision.published, longest, options.top_k), hardware)
    mesh = arrange(shape, jax.devices())
    if options.shared_cache and hosts.several():
        share_cache(options.shared_cache)

    kernel, problems = None, list[str]()
    if settings.fused_attention:
        trial = AttentionTrial.of(model, shape, precision.compute, longest, longest_prompt, options.kernels)
        kernel, problems = choose_attention(trial, options.stored_kernels.get(trial.job))
    kernels = {AttentionTrial.job: kernel.name} if kernel else {}

    state = state_memory(model, shape, settings, lora, extra, precision.published, frozen_dtype)
    room = hardware.memory - sum(state.values())
    budget = Budget(model, shape, settings, room, platform, kernel is not None, precision.compute, options.top_k)
    if kernel:
        budget = budget._replace(dense_mask=kernel.dense_mask, scratch_arrays=kernel.scratch_arrays)

    if problems and not kernel:
        _check_plain_attention_fits(budget, longest, problems)
    widths = budget.widths(longest, longest_prompt) if options.compile_ahead else []
    expert_kernel = None
    if model.experts and settings.grouped_experts:
        of_experts = ExpertsTrial.of(model.experts, model.hidden_size, shape, precision.compute, budget.width())
        expert_kernel = choose_expert_kernel(of_experts, options.stored_kernels.get(of_experts.job))
        kernels[of_experts.job] = expert_kernel.name
    runtime = Runtime(mesh, precision, platform, kernel, budget.remat, budget.unrolls, expert_kernel)
    return DevicePlan(runtime, budget, widths, kernels)


def _find_hardware(settings: HostSettings, capacity: int | None) -> Hardware:
    """Describe the devices of all hosts. Every process calls this, and all get the same."""
    devices = jax.devices()
    platform = devices[0].platform
    groups = 1
    if platform == "tpu":
        groups = len({getattr(device, "slice_index", 0) for device in devices})
    elif platform == "gpu":  # A cluster that JAX detects may start a process for each GPU.
        groups = len(set(hosts.gather(socket.gethostname()))) if settings.detect else settings.count
    memory = min(hosts.gather(capacity or device_memory()))
    return Hardware(platform, len(devices), memory, groups, use_all=hosts.several())


def _logged_mesh(job: Job, hardware: Hardware) -> MeshShape:
    """Choose the mesh, and log the reasons if there was a choice."""
    shape, reasons = choose_mesh(job, hardware)
    if hardware.devices > 1 and not job.settings.mesh.is_given:
        level = logging.WARNING if shape.size < hardware.devices else logging.INFO
        log.log(level, "The mesh is %s. %s", shape, " ".join(reasons))
    return shape


def _check_plain_attention_fits(budget: Budget, longest: int, problems: Sequence[str]) -> None:
    """Stop now if plain attention, standing in for kernels that failed, cannot hold the longest sample."""
    if budget.holds(row_width(longest - 1, budget.width())):
        return
    widths = budget.widths(longest)
    limit = f"Rows of up to {widths[-1]} tokens would fit. " if widths else ""
    raise UserError(
        f"No attention kernel works here: {'; '.join(problems)}. Plain attention does not have the memory for a "
        f"sample of {longest} tokens. {limit}Install the JAX version in constraints.txt and run `tandem doctor`, "
        f"or make room. {ADVICE} To use plain attention anyway, set trainer.fused_attention = false."
    )


def lora_base_dtype(folder: ModelFolder, precision: Precision) -> str:
    """Return the dtype in which to hold the frozen base of a LoRA run.

    Servers keep the folder's own values. So the base is rounded only where the matrix products would round it anyway.
    """
    is_bfloat16 = all(dtype == published_dtype(name, "bfloat16") for name, dtype in folder.source_dtypes().items())
    return "bfloat16" if is_bfloat16 and not fp8_block(folder.config) else precision.compute


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turn XLA's out-of-memory errors into a `UserError` that says which settings help."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        cause = str(error).splitlines()[0]
        raise UserError(f"The trainer ran out of memory. {ADVICE} `tandem check` can show the needs. {cause}") from None
