"""Turns a step's scored samples into the items that it trains on, with their advantages and weights in the loss.

Those weights only normalise the loss. The importance weights are in `trainer_jax.rl.losses`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.errors import UserError
from rollout.kept_tokens import as_kept_tokens
from rollout.sample import Sample, episode_reward, episodes
from trainer_jax.packing import Item
from trainer_jax.rl.advantages import Advantage, Scored


@dataclass
class StepItem(Item):
    """A sample that is ready to be packed, with the episode and the group that it belongs to.

    Besides `mask`, its columns are:

    - `sampled`: 1 for a trained token whose logprob came from the sampler.
    - `sampler`, `old`, `reference`: the logprobs of the sampler, the policy before the step, and the KL reference.
    - `advantage`, and `weight`, which is the token's share of the loss.
    - `value` and `return` for a critic, `teacher_gap` for distillation, and `episode_log_ratio` for GSPO.
    - `untruncated`: for distillation at top-p or top-k, the policy's logprob over the whole vocabulary.
    """

    episode: int = 0
    group: int | None = None
    position: int = 0
    """Its index among the step's scored samples."""
    skips_passes: bool = False
    """Whether the policy never runs on it, because its episode has zero advantage. It still counts in `weight`."""


def scored_samples(samples: Sequence[Sample]) -> list[Scored]:
    """Return the samples that have a reward, each with the number and the reward of its episode."""
    scored = []
    for number, siblings in enumerate(episodes(sample for sample in samples if sample.reward is not None)):
        reward = episode_reward(siblings)
        scored += [Scored(sample, number, reward) for sample in siblings]
    return scored


def _check_lengths(sample: Sample) -> None:
    for name in ("loss_mask", "rollout_log_probs", "teacher_log_probs", "rollout_kept_tokens"):
        values = getattr(sample, name)
        if values is not None and len(values) != sample.response_length:
            raise ValueError(f"Sample {sample.index} has {len(values)} {name} for {sample.response_length} tokens.")
    if sample.response_length >= len(sample.tokens):
        raise ValueError(f"Sample {sample.index} has no prompt before its {sample.response_length} response tokens.")


def _make_item(position: int, scored: Scored) -> StepItem:
    sample = scored.sample
    _check_lengths(sample)
    mask = np.fromiter(sample.response_mask, float, sample.response_length)
    length = int(np.flatnonzero(mask)[-1]) + 1
    columns = {"mask": mask[:length], "sampled": mask[:length] * (sample.rollout_log_probs is not None)}
    if sample.rollout_log_probs is not None:
        columns["sampler"] = np.fromiter(sample.rollout_log_probs, float, length)
    prompt_length = len(sample.tokens) - sample.response_length
    kept = sample.rollout_kept_tokens
    return StepItem(
        sample.tokens[: prompt_length + length],
        columns,
        experts=sample.rollout_routed_experts,
        kept=None if kept is None else as_kept_tokens(kept)[:length],
        episode=scored.episode,
        group=sample.group_index,
        position=position,
    )


def trained_items(scored: Sequence[Scored]) -> list[StepItem]:
    """Return an item for each sample with tokens to train. The others' rewards still count in their group's mean."""
    return [
        _make_item(position, each)
        for position, each in enumerate(scored)
        if not each.sample.remove_sample and any(each.sample.response_mask)
    ]


def demonstrated_items(samples: Sequence[Sample]) -> list[StepItem]:
    """Return the items of supervised training. Every token has the advantage 1, and none has a sampler."""
    unrewarded = [
        Scored(sample, number, 0.0) for number, siblings in enumerate(episodes(samples)) for sample in siblings
    ]
    items = trained_items(unrewarded)
    for item in items:
        item.columns["advantage"] = np.ones(item.length)
        item.columns["sampler"] = item.columns["sampled"] = np.zeros(item.length)
        item.kept = None
    return items


def assign_advantages(items: Sequence[StepItem], scored: Sequence[Scored], advantage: Advantage, settings: Any) -> None:
    """Fill the column `advantage`, and with a critic `return`. If `sample.advantage` is set, it is used instead."""
    values = {item.position: item.columns.get("value") for item in items}
    with_values = [each._replace(values=values.get(position)) for position, each in enumerate(scored)]
    advantages = advantage(with_values, settings)
    for item in items:
        sample = scored[item.position].sample
        computed = np.broadcast_to(advantages[item.position], sample.response_length)[: item.length]
        if "value" in item.columns:
            item.columns["return"] = computed + item.columns["value"]
        item.columns["advantage"] = computed if sample.advantage is None else np.full(item.length, sample.advantage)


def add_teacher(items: Sequence[StepItem], scored: Sequence[Scored], weight: float) -> None:
    """Add `weight * (teacher's logprob - sampler's logprob)` to each token's advantage.

    The teacher's logprobs are over the whole vocabulary, so `untruncated` takes the sampler's place if it is there.
    """
    for item in items:
        sample, columns = scored[item.position].sample, item.columns
        if sample.teacher_log_probs is None:
            raise UserError(f"Distilling needs teacher_log_probs, and sample {sample.index} has none.")
        student = columns.pop("untruncated", columns["sampler"])
        columns["teacher_gap"] = np.array(sample.teacher_log_probs[: item.length]) - student
        columns["advantage"] = columns["advantage"] + weight * columns["teacher_gap"]


def skip_zero_advantage(items: Sequence[StepItem], updates: int) -> None:
    """Set `skips_passes` in the episodes whose advantages are all zero, since they add nothing to the gradient.

    The first update keeps at least one episode, to measure the logprob gap on. An episode without the sampler's
    logprobs is kept too, because only a pass can tell its entropy.
    """
    needed = {item.episode for item in items if item.columns["advantage"][item.columns["mask"] > 0].any()}
    needed |= {item.episode for item in items if not item.columns["sampled"].any()}
    first_update = minibatches(items, updates)[0]
    measurable = [item for item in first_update if item.columns["sampled"].any()] or first_update
    if needed.isdisjoint(item.episode for item in measurable):
        needed.add(measurable[0].episode)
    for item in items:
        item.skips_passes = item.episode not in needed


def active(items: Sequence[StepItem]) -> list[StepItem]:
    """Return the items that go through the policy's passes."""
    return [item for item in items if not item.skips_passes]


def assign_weights(items: Sequence[StepItem], normalisation: str, max_new_tokens: int = 1) -> None:
    """Set each token's `weight` in the loss. This precedes packing, so micro-batching cannot change the gradient."""
    episode_tokens: Counter[int] = Counter()
    for item in items:
        episode_tokens[item.episode] += item.trained
    total = episode_tokens.total()
    for item in items:
        divisors = {
            "episodes": len(episode_tokens) * episode_tokens[item.episode],
            "tokens": total,
            "constant": len(episode_tokens) * max_new_tokens,
        }
        item.columns["weight"] = item.columns["mask"] / divisors[normalisation]


def assign_episode_ratios(items: Sequence[StepItem], log_probs: Sequence[np.ndarray], baseline: str) -> None:
    """Fill `episode_log_ratio` with the episode's mean of `log_probs` minus the column `baseline`.

    This is done on the host, because the samples of an episode need not share a micro-batch.
    """
    log_ratios: dict[int, list[np.ndarray]] = defaultdict(list)
    for item, current in zip(items, log_probs, strict=True):
        log_ratios[item.episode].append((current - item.columns[baseline])[item.columns["mask"] > 0])
    for item in items:
        item.columns["episode_log_ratio"] = np.full(item.length, np.concatenate(log_ratios[item.episode]).mean())


def minibatches(items: Sequence[StepItem], count: int) -> list[list[StepItem]]:
    """Divide the items into at most `count` minibatches.

    Groups stay whole, so that they share their prompt. If there are too few groups, episodes stay whole.
    """
    by_group = len({item.group for item in items}) >= count
    keys = [item.group if by_group else item.episode for item in items]
    order = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    result: list[list[StepItem]] = [[] for _ in range(min(count, len(order)))]
    for item, key in zip(items, keys, strict=True):
        result[order[key] * len(result) // len(order)].append(item)
    return result
