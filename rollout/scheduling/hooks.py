"""Calls the user's hooks that see a whole batch, and checks every plugin before a run starts."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from bridge.errors import UserError
from rollout import plugins
from rollout.args import Args
from rollout.data.settings import SetSettings
from rollout.episodes.groups import flatten_samples
from rollout.rewards.conventions import check_reward_kwargs_are_used
from rollout.rewards.scoring import check_reward
from rollout.sample import Group, episode_rewards

# The parameters of the function that each setting names.
SIGNATURES = {
    "rollout_function_path": ("args", "step", "data_source", "evaluation"),
    "eval_function_path": ("args", "step", "data_source", "evaluation"),
    "data_source_path": ("args",),
    "dynamic_sampling_filter_path": ("args", "group"),
    "buffer_filter_path": ("args", "step", "buffer", "n"),
    "rollout_sample_filter_path": ("args", "groups"),
    "custom_reward_post_process_path": ("args", "samples"),
    "custom_rollout_log_function_path": ("step", "args", "samples", "metrics", "seconds"),
}
# The methods of a data source, each with its one parameter.
SOURCE_METHODS = {"get_samples": "n", "add_samples": "groups", "save": "step", "load": "step"}


def check_plugins(args: Args, sets: Iterable[SetSettings]) -> None:
    """Load every plugin that the settings name, and raise `UserError` if one cannot be called with its arguments."""
    sets = list(sets)
    rewards: list[Any] = [args, *args.rewards.values(), *sets]
    for settings in rewards:
        check_reward(args, settings.rm_type, settings.custom_rm_path, "rm_type")
    check_reward_kwargs_are_used(args, [each.custom_rm_path for each in rewards if each.custom_rm_path])
    generate_paths = [args.custom_generate_function_path, *(settings.generate_function_path for settings in sets)]
    path: str | None
    for path in filter(None, generate_paths):
        function = plugins.load_function(path)
        keywords = plugins.evaluation_keyword(function, False)
        plugins.check_signature(path, function, "args", "sample", "sampling_params", **keywords)
    for setting, parameters in SIGNATURES.items():
        if path := getattr(args, setting):
            function = plugins.load_function(path)
            keywords = plugins.evaluation_keyword(function, False)
            positional = [parameter for parameter in parameters if parameter not in keywords]
            plugins.check_signature(path, function, *positional, **keywords)
    if path := args.agent_function_path:
        plugins.check_signature(path, plugins.load_function(path), "task", "base_url", "api_key")
    if path := args.data_source_path:
        for name, parameter in SOURCE_METHODS.items():
            method = getattr(plugins.load_function(path), name, None)
            if not callable(method) or inspect.iscoroutinefunction(method):
                raise UserError(f"{path} must be a class with a method {name}({parameter}), which is not async.")
            plugins.check_signature(f"{path}.{name}", method, "self", parameter)


async def call_rollout_function(path: str, args: Args, step: int, source: Any, evaluation: bool) -> Any:
    """Call a rollout or evaluation function, with `evaluation` as a keyword if it has a parameter of that name."""
    function = plugins.load_function(path)
    keywords = plugins.evaluation_keyword(function, evaluation)
    if keywords:
        return await plugins.call(function, args, step, source, **keywords)
    return await plugins.call(function, args, step, source, evaluation)


def _scored(group: Group) -> Group:
    return [sample for sample in group if sample.reward is not None]


async def take_waiting(args: Args, step: int, waiting: list[Group]) -> list[Group]:
    """Return the groups that the buffer filter picks for `step`, or all, and remove them from `waiting`."""
    if not (path := args.buffer_filter_path):
        taken = list(waiting)
        waiting.clear()
        return taken
    with plugins.blamed(path):
        chosen = await plugins.call(plugins.load_function(path), args, step, waiting, args.prompts_per_step)
        taken = [flatten_samples(group) for group in chosen]
    used = {id(sample) for group in taken for sample in group}
    waiting[:] = [group for group in waiting if not any(id(sample) in used for sample in group)]
    return taken


async def filter_samples(args: Args, groups: list[Group]) -> None:
    """Show the scored samples to the sample filter, which may set their `remove_sample`."""
    if path := args.rollout_sample_filter_path:
        scored_groups = [scored for group in groups if (scored := _scored(group))]
        with plugins.blamed(path):
            await plugins.call(plugins.load_function(path), args, scored_groups)


def _with_placeholders(group: Group) -> Group:
    """Replace each unscored sample by a copy with the group's mean reward, because hooks expect full groups."""
    if not (rewards := episode_rewards(group)):
        return []
    return [replace(sample, reward=fmean(rewards)) if sample.reward is None else sample for sample in group]


async def post_process(args: Args, groups: list[Group]) -> None:
    """Let the reward post-processing hook set each scored sample's reward and advantage."""
    if not (path := args.custom_reward_post_process_path):
        return
    if not (samples := flatten_samples([_with_placeholders(group) for group in groups])):
        return
    with plugins.blamed(path):
        rewards, advantages = await plugins.call(plugins.load_function(path), args, samples)
        if not len(rewards) == len(advantages) == len(samples):
            raise ValueError(
                f"It returned {len(rewards)} rewards and {len(advantages)} advantages for {len(samples)} samples."
            )
        for sample, reward, advantage in zip(samples, rewards, advantages, strict=True):
            sample.advantage = float(advantage)
            if not isinstance(reward, dict) and reward != sample.total_reward:
                sample.reward = float(reward)
