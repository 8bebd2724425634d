"""`tandem check`: read everything that a run would read and print its plan, with no accelerator and no server."""

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from bridge.errors import UserError
from bridge.hf.model_folder import holds_weights
from bridge.net.rpc import check_exposure
from rollout.args import Args
from rollout.data.sets import PromptSet, TaskMix
from rollout.scheduling.prompt_queue import PromptQueue
from rollout.server.gpu.devices import visible_gpus
from rollout.server.latent_cache import check_runs_without_latent_cache
from tandem.config import RunConfig, load_config
from tandem.inputs.demonstrations import read_demonstrations, read_held_out_loss
from tandem.inputs.lengths import longest_prompt, longest_sample
from tandem.inputs.model import CheckedModel, read_model
from tandem.inputs.rollout_args import check_algorithm_plugins, make_args
from tandem.inputs.tasks import count_steps, read_evaluator, read_tasks
from tandem.inputs.unused_settings import refuse_unused_settings
from tandem.launch.memory_needs import training_job
from tandem.previews.demonstrations import show_trained_tokens
from tandem.previews.rewards import try_filters, try_reward
from tandem.reporting.console import printable, show
from tandem.reporting.sinks import check_sinks
from trainer_jax.engine.memory import ADVICE, GIB, GPU_SHARE, capacity_of, platform_of, usual_capacity
from trainer_jax.engine.mesh_choice import Hardware, Job, choose_mesh
from trainer_jax.packing import row_width
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.stages import divide_layers

# Unless it is told how many hosts there are, the plan assumes this many GPUs in each.
GPUS_PER_HOST = 8


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # A plugin may use JAX, which would take the accelerator.
    config = load_config(arguments.CONFIG, flags)
    check(config, arguments.response, arguments.accelerator, arguments.devices, arguments.hosts, arguments.slices)


def check(
    config: RunConfig,
    response: str | None,
    accelerator: str | None = None,
    devices: int | None = None,
    hosts: int | None = None,
    slices: int | None = None,
) -> None:
    check_exposure(config.weights.listen, config.insecure)
    check_sinks(config.metrics, config.insecure)
    model = read_model(config, with_weights=False)
    has_weights = Path(model.base_name).exists() and holds_weights(model.folder.path)
    if has_weights:
        model.trained_folder.checked_parameters()
    refuse_unused_settings(config, has_experts=model.architecture.experts is not None)
    check_algorithm_plugins(config)
    if _serves_without_latent_cache(config, accelerator):
        check_runs_without_latent_cache(model.architecture)
    args = make_args(config, model)
    supervised = config.algorithm.is_supervised
    tasks = read_demonstrations(config, args) if supervised else read_tasks(config, args)
    evaluator = read_held_out_loss(config, args) if supervised else read_evaluator(config, args)
    held_out = list[PromptSet[Any]](evaluator.sets.values())

    _show_model(config, model, has_weights)
    _show_plan(config, tasks, held_out)
    if accelerator:
        hardware = _hardware(config, accelerator, devices, hosts, slices)
        _show_devices(_job(config, model, tasks), hardware, accelerator)
    elif (devices, hosts, slices) != (None, None, None):
        raise UserError("Give --accelerator NAME, and with --devices how many of them the trainer has.")
    elif not config.trainer.mesh.is_given:
        show("Mesh: chosen for the devices that the trainer finds. --accelerator NAME --devices N shows the choice")
    if supervised:
        show_trained_tokens(args, [*tasks.sets, *held_out], response)
        return
    if args.has_agent:
        show(f"An agent has {args.max_turns} replies of {args.max_new_tokens} tokens, and writes its own prompts")
    _try_first_tasks(args, tasks, held_out, response)


def _serves_without_latent_cache(config: RunConfig, accelerator: str | None) -> bool:
    """Say whether the run would start servers of the policy in which VLLM_MLA_DISABLE is on, as it is on a CPU."""
    groups = config.server.all_groups().values()
    if config.algorithm.is_supervised or config.rollout.publish_only or all(group.count == 0 for group in groups):
        return False
    if "VLLM_MLA_DISABLE" in os.environ:
        return os.environ["VLLM_MLA_DISABLE"].strip() != "0"
    return not (accelerator or visible_gpus())


def _show_model(config: RunConfig, model: CheckedModel, has_weights: bool) -> None:
    show(f"Model: {model.name}, {model.folder.config['model_type']}, a context of {model.limits.context} tokens")
    if model.base_name != model.name:
        show(f"Its weights come from {model.base_name}")
    if not has_weights:
        show("The weights were not checked: this plan is from the config and the tokenizer alone")
    if adapter := model.adapter_config:
        show(
            f"LoRA: rank {config.lora.rank} and alpha {config.lora.alpha:g}, on {', '.join(adapter['target_modules'])}"
        )


def _show_plan(config: RunConfig, tasks: TaskMix, held_out: list[PromptSet[Any]]) -> None:
    total_weight = sum(prompts.settings.weight for prompts in tasks.sets)
    for prompts in tasks.sets:
        show(f"Training set {_describe_set(prompts)}, {prompts.settings.weight / total_weight:.0%} of the prompts")
    for prompts in held_out:
        show(f"Held-out set {_describe_set(prompts)}")
    rollout = config.rollout
    if config.algorithm.is_supervised:
        show(f"Plan: {count_steps(config, tasks)} supervised steps of {rollout.prompts_per_step} rows")
        return
    show(
        f"Plan: {count_steps(config, tasks)} steps of {rollout.prompts_per_step} prompts x "
        f"{rollout.n_samples_per_prompt} samples, with {config.algorithm.name} at a staleness of at most "
        f"{rollout.max_staleness}"
    )


def _describe_set(prompts: PromptSet[Any]) -> str:
    skipped = f" and {prompts.tasks.skipped} too long" if prompts.tasks.skipped else ""
    return f"{prompts.name}: {len(prompts.tasks)} tasks{skipped} in {prompts.settings.location}"


def _hardware(
    config: RunConfig, accelerator: str, devices: int | None, hosts: int | None, slices: int | None
) -> Hardware:
    """Describe the trainer's devices from the command's flags, as the trainer would find them."""
    settings, platform, memory = config.trainer, platform_of(accelerator), usual_capacity(accelerator)
    if any(count is not None and count < 1 for count in (devices, hosts, slices)):
        raise UserError("--devices, --hosts and --slices must be at least 1.")
    if hosts if platform == "tpu" else slices:
        raise UserError("--hosts is for GPUs, and --slices for TPUs.")
    devices = devices or math.prod(size or 1 for _, size in settings.mesh)
    groups = slices or hosts or 1
    if platform == "gpu" and not hosts:
        if settings.hosts.count > 1:
            groups = settings.hosts.count
        elif devices % GPUS_PER_HOST == 0:
            groups = devices // GPUS_PER_HOST
    if devices % groups:
        kind = "slices" if platform == "tpu" else "hosts"
        raise UserError(
            f"{devices} devices cannot be divided evenly among {groups} {kind}. Give --devices for them all."
        )
    if platform == "gpu" and any(group.colocate for group in config.server.all_groups().values()):
        memory = int(GPU_SHARE * capacity_of(accelerator))
    return Hardware(platform, devices, memory, groups, use_all=settings.hosts.several or groups > 1)


def _job(config: RunConfig, model: CheckedModel, tasks: TaskMix) -> Job:
    context = model.limits.context
    longest = min(longest_sample(config, longest_prompt(config, tasks)) or context, context)
    return training_job(config, model.architecture, longest)


def _show_devices(job: Job, hardware: Hardware, accelerator: str) -> None:
    mesh, reasons = choose_mesh(job, hardware)
    show(f"\nMesh: {mesh}")
    for reason in reasons:
        show(f"  {reason}")
    if mesh.pipeline > 1:
        counts = ", ".join(str(len(stage.layers)) for stage in divide_layers(job.model, mesh.pipeline))
        show(f"  The stages have {counts} layers. Below are the largest state and the largest activations among them.")
    _show_memory(job, hardware, mesh, accelerator)


def _show_memory(job: Job, hardware: Hardware, mesh: MeshShape, accelerator: str) -> None:
    """Print what the trainer would need on each device, and raise `UserError` if that does not fit."""
    capacity = capacity_of(accelerator)
    needs = job.state(mesh)
    budget = job.budget(mesh, hardware.platform, hardware.memory - sum(needs.values()))
    width = row_width(job.longest - 1, budget.width())
    remat = budget.remat(width)
    needs |= budget.activations(width, remat)
    total = sum(needs.values())

    show(f"\nMemory on each of {mesh.size} x {accelerator}, with the mesh {mesh} and rows of {width} tokens:")
    for purpose, size in (*needs.items(), ("in all", total)):
        show(f"{size / GIB:10.2f} GiB {size:>18,} bytes  {purpose}")
    if total > capacity:
        raise UserError(f"That does not fit in the {capacity / GIB:.0f} GiB of one {accelerator}. {ADVICE}")
    show(f"That is {total / capacity:.0%} of its {capacity / GIB:.0f} GiB. The last two parts are estimates.")
    show(f"The backward pass has remat = {remat}.")
    if total > hardware.memory:
        share = hardware.memory / capacity
        show(f"By default the trainer takes {share:.0%} of such a GPU. XLA_CLIENT_MEM_FRACTION gives it more.")


def _try_first_tasks(args: Args, tasks: TaskMix, held_out: list[PromptSet[Any]], response: str | None) -> None:
    """Try the reward on the first task of each set. For the very first, also print the prompt and try the filters."""
    samples = [prompts.sample(prompts.tasks[0]) for prompts in (*tasks.sets, *held_out)]
    if args.data_source_path:
        samples = [group[0] for group in PromptQueue(args, tasks).take(1, 1)] + samples
    for index, sample in enumerate(samples):
        show(f"\nThe first task of {sample.task_set or args.data_source_path}, in {len(sample.tokens)} tokens:")
        if index == 0:
            show(printable(args.tokenizer.decode(sample.tokens), keep="\n"))
        show(f"Label: {sample.label!r}")
        scored = try_reward(args, sample, response)
        if index == 0:
            try_filters(args, scored)
