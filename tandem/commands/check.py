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
from tandem.config import RunConfig, load_config
from tandem.inputs.demonstrations import read_demonstrations, read_held_out_loss
from tandem.inputs.lengths import longest_prompt, longest_sample
from tandem.inputs.model import CheckedModel, read_model
from tandem.inputs.rollout_args import check_algorithm_plugins, make_args
from tandem.inputs.tasks import count_steps, read_evaluator, read_tasks
from tandem.inputs.unused_settings import refuse_unused_settings
from tandem.previews.demonstrations import show_trained_tokens
from tandem.previews.rewards import try_filters, try_reward
from tandem.reporting.console import printable, show
from tandem.reporting.sinks import check_sinks
from trainer_jax.engine.memory import (
    ADVICE,
    GIB,
    Budget,
    capacity_of,
    platform_of,
    state_memory,
    usual_capacity,
)
from trainer_jax.packing import row_width
from trainer_jax.parallel.mesh import choose_mesh


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # A plugin may use JAX, which would take the accelerator.
    check(load_config(arguments.CONFIG, flags), arguments.response, arguments.accelerator, arguments.devices)


def check(config: RunConfig, response: str | None, accelerator: str | None = None, devices: int | None = None) -> None:
    check_exposure(config.weights.listen, config.insecure)
    check_sinks(config.metrics, config.insecure)
    model = read_model(config, with_weights=False)
    has_weights = Path(model.base_name).exists() and holds_weights(model.folder.path)
    if has_weights:
        model.trained_folder.checked_parameters()
    refuse_unused_settings(config, has_experts=model.architecture.experts is not None)
    check_algorithm_plugins(config)
    args = make_args(config, model)
    supervised = config.algorithm.is_supervised
    tasks = read_demonstrations(config, args) if supervised else read_tasks(config, args)
    evaluator = read_held_out_loss(config, args) if supervised else read_evaluator(config, args)
    held_out = list[PromptSet[Any]](evaluator.sets.values())

    _show_model(config, model, has_weights)
    _show_plan(config, tasks, held_out)
    if accelerator or devices:
        _show_memory(config, model, tasks, accelerator, devices)
    if supervised:
        show_trained_tokens(args, [*tasks.sets, *held_out], response)
        return
    if args.has_agent:
        show(f"An agent has {args.max_turns} replies of {args.max_new_tokens} tokens, and writes its own prompts")
    _try_first_tasks(args, tasks, held_out, response)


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


def _show_memory(
    config: RunConfig, model: CheckedModel, tasks: TaskMix, accelerator: str | None, devices: int | None
) -> None:
    """Print what the trainer would need on each device, and raise `UserError` if that does not fit."""
    if not accelerator or (devices is not None and devices < 1):
        raise UserError("Give --accelerator NAME, and with --devices how many of them the trainer has.")
    settings, architecture, dtype = config.trainer, model.architecture, config.weights.dtype
    capacity = capacity_of(accelerator)
    default_capacity = usual_capacity(accelerator)
    mesh = choose_mesh(settings, architecture, devices or math.prod(size or 1 for _, size in settings.mesh))
    context = model.limits.context
    longest = min(longest_sample(config, longest_prompt(config, tasks)) or context, context)

    needs = state_memory(architecture, mesh, settings, config.lora, config.algorithm.filled().extra_state, dtype)
    free = default_capacity - sum(needs.values())
    platform, top_k = platform_of(accelerator), config.truncation.top_k
    budget = Budget(architecture, mesh, settings, free, platform, settings.fused_attention, dtype, top_k)
    width = row_width(longest - 1, budget.width())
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
    if total > default_capacity:
        share = default_capacity / capacity
        show(f"The trainer takes {share:.0%} of a GPU that it has to itself. XLA_CLIENT_MEM_FRACTION gives it more.")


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
