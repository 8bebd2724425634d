"""The figures of a step's updates. Their sums are over all devices and hosts, so each token has the same weight."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from trainer_jax.advantages import Scored, group_rewards
from trainer_jax.packing import Item

Update = Mapping[str, float]


def _share(total: float, count: float) -> float:
    return total / count if count else math.nan


def step_metrics(
    step: Sequence[Scored],
    items: Sequence[Item],
    parts: Sequence[Sequence[Item]],
    policy: Sequence[Update],
    critic: Sequence[Update],
) -> dict[str, Any]:
    """`parts` has the items of each update. The policy's figures leave out the idle ones, which it never saw."""
    tokens, groups = sum(item.trained for item in items), group_rewards(step)
    seen = sum(item.trained for part in parts for item in part if not item.idle)
    metrics: dict[str, Any] = {
        name: fmean(u[name] for u in policy) if policy else 0.0 for name in ("loss", "grad_norm")
    }
    # Only the first update meets the weights that were published.
    compared = sum(item.columns["sampled"].sum() for part in parts[:1] for item in part if not item.idle)
    metrics["logprob_gap"] = _share(sum(update["logprob_gap"] for update in policy[:1]), float(compared))
    for name in (name for name in ("clip_fraction", "entropy", "sampler_kl", "kl") if policy and name in policy[0]):
        metrics[name] = sum(update.get(name, 0) for update in policy) / seen
    if items and "teacher_gap" in items[0].columns:
        gaps = (item.columns["teacher_gap"][item.columns["mask"] > 0].sum() for item in items)
        metrics["teacher_kl"] = -float(sum(gaps)) / tokens
    if critic:
        metrics["value"] = sum(update["value"] for update in critic) / sum(
            item.trained for part in parts for item in part
        )
        metrics["value_loss"], metrics["critic_grad_norm"] = (
            fmean(u[n] for u in critic) for n in ("loss", "grad_norm")
        )
    return metrics | {
        "no_signal": _share(sum(len(set(group.values())) == 1 for group in groups), len(groups)),
        "trained_tokens": tokens,
        "skipped": all(update["skipped"] for update in policy),
    }
