"""Decides which samples a step trains on, and with what advantage and weight."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollout.sample import Sample
from trainer_jax.algorithms import Algorithm


class Credited(NamedTuple):
    sample: Sample
    advantage: float
    token_weight: float


def _trimmed(sample: Sample) -> Sample:
    """Nothing that is trained depends on the masked tokens at its end, which may be a tool's reply of any length."""
    for name in ("loss_mask", "rollout_log_probs"):
        if (values := getattr(sample, name)) is not None and len(values) != sample.response_length:
            raise ValueError(f"Sample {sample.index} has {len(values)} {name} for {sample.response_length} tokens.")
    if sample.response_length >= len(sample.tokens):
        raise ValueError(f"Sample {sample.index} has no prompt before its {sample.response_length} response tokens.")
    length = int(np.flatnonzero(sample.response_mask)[-1]) + 1
    return replace(
        sample,
        tokens=sample.tokens[: len(sample.tokens) - sample.response_length + length],
        response_length=length,
        loss_mask=sample.response_mask[:length],
        rollout_log_probs=sample.rollout_log_probs and sample.rollout_log_probs[:length],
    )


def assign_credit(samples: Sequence[Sample], algorithm: Algorithm) -> list[Credited]:
    """Unscored samples count nowhere. Removed and wholly masked ones count only in their group's baseline."""
    groups: dict[int | None, dict[Hashable, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for position, sample in enumerate(samples):
        if sample.total_reward is not None:
            episode = ("alone", position) if sample.rollout_id is None else sample.rollout_id
            groups[sample.group_index][episode].append(sample)

    episodes = []
    for group in groups.values():
        rewards = np.array([np.mean([s.total_reward for s in siblings]) for siblings in group.values()], float)
        for siblings, advantage in zip(group.values(), algorithm.advantage(rewards), strict=True):
            if trained := [_trimmed(s) for s in siblings if not s.remove_sample and any(s.response_mask)]:
                episodes.append((trained, advantage))

    tokens = np.array([sum(np.count_nonzero(s.response_mask) for s in trained) for trained, _ in episodes])
    return [
        Credited(sample, advantage if sample.advantage is None else sample.advantage, weight)
        for (trained, advantage), weight in zip(episodes, algorithm.normalisation(tokens), strict=True)
        for sample in trained
    ]
