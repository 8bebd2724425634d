"""Computes the scores of one held-out set from its episodes: the mean reward, pass@k and the failures."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import Any

from rollout.episodes.failures import count_failures, has_failed
from rollout.sample import Sample, by_data_source, episode_rewards, episodes

TaskRewards = list[list[float | None]]


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that `k` of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def _episode_reward(siblings: Sequence[Sample]) -> float | None:
    """Return an episode's reward, or None if it failed or was left unscored."""
    rewards = episode_rewards(siblings)
    return rewards[0] if rewards and not any(map(has_failed, siblings)) else None


def rewards_by_task(samples: Sequence[Sample]) -> TaskRewards:
    """Return the rewards of each task's episodes, with None for an episode that failed or is unscored."""
    tasks = defaultdict(list)
    for position, siblings in enumerate(episodes(samples)):
        group_index = siblings[0].group_index
        task = ("ungrouped", position) if group_index is None else group_index
        tasks[task].append(_episode_reward(siblings))
    return list(tasks.values())


def _missing_reward(tasks: TaskRewards) -> float:
    """Return what an episode without a reward counts as: 0 or the lowest reward of `tasks`, whichever is less."""
    return min([0.0, *(reward for task in tasks for reward in task if reward is not None)])


def _reward_and_passes(tasks: TaskRewards, pass_reward: float, missing_reward: float) -> dict[str, Any]:
    rewards = [missing_reward if reward is None else reward for task in tasks for reward in task]
    outcomes = [[reward is not None and reward >= pass_reward for reward in task] for task in tasks]
    group_size = max(map(len, outcomes), default=0)
    passes = {}
    for k in range(1, group_size + 1):
        if k == group_size or k.bit_count() == 1:
            passes[f"pass@{k}"] = fmean(pass_at(k, len(task), sum(task)) for task in outcomes if len(task) >= k)
    return {"reward": fmean(rewards) if rewards else None, **passes}


def summarise(samples: Sequence[Sample], pass_reward: float = 1.0) -> dict[str, Any]:
    """Return the mean reward, pass@k for each power of two and the group size, and counts of episodes with no reward.

    An episode without a reward does not pass, and counts as 0 or as the set's lowest reward, whichever is less.
    Leaving it out would favour a model that fails on the hard tasks.
    """
    tasks = rewards_by_task(samples)
    scores = _reward_and_passes(tasks, pass_reward, _missing_reward(tasks))
    failures = count_failures(samples)
    without_reward = sum(task.count(None) for task in tasks)
    return {**scores, **failures, "unscored": without_reward - sum(failures.values())}


def summarise_sources(samples: Sequence[Sample], pass_reward: float = 1.0) -> dict[str, dict[str, Any]]:
    """Return the mean reward and pass@k of each data source in a set. Each episode counts as it does in `summarise`."""
    missing_reward = _missing_reward(rewards_by_task(samples))
    return {
        name: _reward_and_passes(rewards_by_task(of_source), pass_reward, missing_reward)
        for name, of_source in by_data_source(samples).items()
    }
