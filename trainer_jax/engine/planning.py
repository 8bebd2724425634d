"""Decides how training uses the devices: the mesh, the attention kernel, and the widths of the packed rows."""

import logging
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import Architecture, fp8_block
from bridge.models.names import published_dtype
from trainer_jax.engine.compiling import share_cache
from trainer_jax.engine.memory import ADVICE, Budget, ExtraState, state_memory
from trainer_jax.engine.mesh_choice import Hardware, Job, choose_mesh
from trainer_jax.kernels.attention import Kernel
from trainer_jax.kernels.selection import choose, kernels_for
from trainer_jax.kernels.tiled import TILED
from trainer_jax.model.precision import Precision
from trainer_jax.model.weights import Runtime
from trainer_jax.packing import row_width
from trainer_jax.parallel import hosts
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


class DevicePlan(NamedTuple):
    runtime: Runtime
    budget: Budget
    widths_to_compile: Sequence[int]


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
    capacity = min(hosts.gather(options.capacity or device_memory()))
    devices = jax.devices()
    platform = devices[0].platform
    hardware = Hardware(platform, len(devices), capacity, _count_hosts(devices, settings.hosts), hosts.several())
    shape, reasons = choose_mesh(
        Job(model, settings, lora, extra, precision.published, longest, options.top_k), hardware
    )
    if len(devices) > 1 and not settings.mesh.is_given:
        level = logging.WARNING if shape.size < len(devices) else logging.INFO
        log.log(level, "The mesh is %s. %s", shape, " ".join(reasons))
    mesh = arrange(shape, devices)
    if options.shared_cache and hosts.several():
        share_cache(options.shared_cache)

    candidates = (options.kernels or kernels_for(platform, precision.compute)) if settings.fused_attention else []
    kernel, problems = choose(candidates, mesh, model, precision.compute)
    if platform == "cpu" and settings.fused_attention and not candidates:
        kernel = TILED  # It is ordinary JAX, so it needs no trial.
    chosen = set(hosts.gather(kernel.name if kernel else "plain attention"))
    if len(chosen) > 1:  # The hosts would run different programs, and wait for each other for ever.
        raise UserError(
            f"The hosts chose different kernels: {' and '.join(sorted(chosen))}. Set trainer.fused_attention = false."
        )

    state = state_memory(model, shape, settings, lora, extra, precision.published, frozen_dtype)
    room = capacity - sum(state.values())
    budget = Budget(model, shape, settings, room, platform, kernel is not None, precision.compute, options.top_k)
    budget = budget._replace(dense_mask=kernel is not None and kernel.dense_mask)

    if problems and not kernel:
        _check_plain_attention_fits(budget, longest, problems)
    widths = budget.widths(longest, longest_prompt) if options.compile_ahead else []
    return DevicePlan(Runtime(mesh, precision, platform, kernel, budget.remat, budget.unrolls), budget, widths)


def _count_hosts(devices: Sequence[Any], settings: HostSettings) -> int:
    """Count the groups of devices that have fast links within them. All processes get the same number."""
    if devices[0].platform == "tpu":
        return len({getattr(device, "slice_index", 0) for device in devices})
    if devices[0].platform == "cpu":
        return 1
    # A cluster may start a process for each GPU.
    return len(set(hosts.gather(socket.gethostname()))) if settings.detect else settings.count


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
