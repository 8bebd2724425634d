"""Decides which samples a step trains on, and with what advantage and weight."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rollout.sample import Sample
from trainer_jax.algorithms import Algorithm


class Credited(NamedTuple):
    sample: Sample
    advantage: float
    token_weight: float


def response_mask(sample: Sample) -> list[int]:
    """From lengths alone: a token's value says nothing, since padding and the end of a turn may be one token."""
    return [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask


def _check(sample: Sample) -> None:
    if sample.response_length >= len(sample.tokens):
        raise ValueError(f"Sample {sample.index} has no prompt before its {sample.response_length} response tokens.")
    for name, values in (("loss_mask", response_mask(sample)), ("rollout_log_probs", sample.rollout_log_probs or [])):
        if len(values) != sample.response_length:
            raise ValueError(f"Sample {sample.index} has {len(values)} {name} for {sample.response_length} tokens.")


def assign_credit(samples: Sequence[Sample], algorithm: Algorithm) -> list[Credited]:
    """Unscored samples count nowhere. Removed and wholly masked ones count only in their group's baseline."""
    groups: dict[int | None, dict[Hashable, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for position, sample in enumerate(samples):
        if sample.total_reward is not None:
            _check(sample)
            episode = ("alone", position) if sample.rollout_id is None else sample.rollout_id
            groups[sample.group_index][episode].append(sample)

    episodes = []
    for group in groups.values():
        rewards = np.array([np.mean([s.total_reward for s in siblings]) for siblings in group.values()], float)
        for siblings, advantage in zip(group.values(), algorithm.advantage(rewards), strict=True):
            if trained := [s for s in siblings if not s.remove_sample and any(response_mask(s))]:
                episodes.append((trained, advantage))

    tokens = np.array([sum(np.count_nonzero(response_mask(s)) for s in trained) for trained, _ in episodes])
    return [
        Credited(sample, advantage, weight)
        for (trained, advantage), weight in zip(episodes, algorithm.normalisation(tokens), strict=True)
        for sample in trained
    ]
