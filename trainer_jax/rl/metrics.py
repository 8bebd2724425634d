"""Computes a step's training metrics. The sums are over all devices and hosts, so each token has the same weight."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rollout.sample import Sample, by_data_source, episodes
from trainer_jax.model.kinds.router import balance
from trainer_jax.rl.advantages import Scored, group_rewards
from trainer_jax.rl.step_items import StepItem, active

# The sums of one update's loss terms, with its `grad_norm` and `skipped`.
UpdateSums = Mapping[str, Any]


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


def _mean(updates: Sequence[UpdateSums], name: str) -> float:
    return fmean(update[name] for update in updates) if updates else 0.0


def _count_trained(items: Sequence[StepItem]) -> int:
    return sum(item.trained for item in items)


def _routing_metrics(updates: Sequence[UpdateSums]) -> dict[str, float]:
    """Describe the experts' load. The sampler's routing is compared in the first update alone, as its logprobs are."""
    routed = [update for update in updates if "load" in update]
    if not routed:
        return {}
    load = np.sum([update["load"] for update in routed], 0)
    mass = np.sum([update["mass"] for update in routed], 0)
    shares = load / load.sum(-1, keepdims=True)
    first = routed[0]
    return {
        "expert_load": float(shares.max(-1).mean() * load.shape[-1]),
        "idle_experts": float((load == 0).mean()),
        "balance_loss": float(balance(load, mass / mass.sum(-1, keepdims=True))),
        "routing_replayed": float(first["replayed"].sum() / first["routed"].sum()),
        "routing_mismatch": _ratio(float(first["overruled"].sum()), float(first["replayed"].sum())),
    }


def _multi_token_metrics(updates: Sequence[UpdateSums]) -> dict[str, float]:
    """Return the multi-token layer's mean cross-entropy, and how often its likeliest token is the right one."""
    measured = [update for update in updates if "mtp_tokens" in update]
    tokens = sum(update["mtp_tokens"] for update in measured)
    names = ("mtp_loss", "mtp_accuracy") if measured else ()
    return {name: _ratio(sum(update[name] for update in measured), tokens) for name in names}


def _estimated_entropy(items: Sequence[StepItem], updates: Sequence[UpdateSums]) -> float:
    """Estimate the mean entropy of all trained tokens, those that skipped the passes too, from the sampler's logprobs.

    Minus a drawn token's logprob is an unbiased estimate of the entropy. It stands in for every sampled token, and not
    only for the skipped ones: episodes with zero advantage drew likelier tokens than the rest, so a mixture with exact
    values would be too low.
    """
    drawn_log_probs = sum(item.columns["sampler"][item.columns["sampled"] > 0].sum() for item in items)
    exact = sum(update.get("unsampled_entropy", 0) for update in updates)
    return float(exact - drawn_log_probs) / _count_trained(items)


def _logprob_gap(minibatches: Sequence[Sequence[StepItem]], updates: Sequence[UpdateSums]) -> float:
    """Return the mean gap in the first update, which alone sees the weights that were published."""
    if not updates:
        return math.nan
    compared = sum(item.columns["sampled"].sum() for item in active(minibatches[0]))
    return _ratio(updates[0]["logprob_gap"], float(compared))


def supervised_metrics(
    items: Sequence[StepItem], minibatches: Sequence[Sequence[StepItem]], updates: Sequence[UpdateSums]
) -> dict[str, Any]:
    """Return the metrics of a supervised step, which made one update on each of `minibatches`."""
    visits = sum(map(_count_trained, minibatches))
    return {
        "loss": _mean(updates, "loss"),
        "grad_norm": _mean(updates, "grad_norm"),
        "entropy": _ratio(sum(update["entropy"] for update in updates), visits),
        **_routing_metrics(updates),
        **_multi_token_metrics(updates),
        "tokens": sum(len(item.tokens) for item in items),
        "trained_tokens": _count_trained(items),
        "skipped": all(update["skipped"] for update in updates),
    }


def source_losses(samples: Sequence[Sample], visits: Sequence[tuple[StepItem, np.ndarray]]) -> dict[str, float]:
    """Return each data source's mean cross-entropy. `visits` has each item and its logprobs, once for each pass."""
    sources_of_episode = [list(by_data_source(siblings)) for siblings in episodes(samples)]
    totals: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for item, log_probs in visits:
        for source in sources_of_episode[item.episode]:
            totals[source] -= float(log_probs[item.columns["mask"] > 0].sum())
            counts[source] += item.trained
    return {f"source/{source}/loss": totals[source] / counts[source] for source in sorted(totals)}


def step_metrics(
    scored: Sequence[Scored],
    items: Sequence[StepItem],
    minibatches: Sequence[Sequence[StepItem]],
    policy: Sequence[UpdateSums],
    critic: Sequence[UpdateSums],
) -> dict[str, Any]:
    """Return the metrics of a step, whose policy and critic made one update on each of `minibatches`.

    The metrics that compare two policies leave out the items that skipped the passes.
    """
    trained_tokens = _count_trained(items)
    visits = [item for minibatch in minibatches for item in minibatch]  # An item is here once for each pass.
    metrics: dict[str, Any] = {
        "loss": _mean(policy, "loss"),
        "grad_norm": _mean(policy, "grad_norm"),
        "logprob_gap": _logprob_gap(minibatches, policy),
    }
    active_tokens = _count_trained(active(visits))
    for name in ("clip_fraction", "entropy", "sampler_kl", "kl"):
        if policy and name in policy[0]:
            metrics[name] = sum(update.get(name, 0) for update in policy) / active_tokens
    if any(item.skips_passes for item in items):
        metrics["entropy"] = _estimated_entropy(visits, policy)
    if items and "teacher_gap" in items[0].columns:
        gap = sum(item.columns["teacher_gap"][item.columns["mask"] > 0].sum() for item in items)
        metrics["teacher_kl"] = -float(gap) / trained_tokens
    if critic:
        metrics["value"] = sum(update["value"] for update in critic) / _count_trained(visits)
        metrics["value_loss"] = _mean(critic, "loss")
        metrics["critic_grad_norm"] = _mean(critic, "grad_norm")
    metrics |= _routing_metrics(policy) | _multi_token_metrics(policy)

    groups = group_rewards(scored)
    with_equal_rewards = sum(len(set(rewards.values())) == 1 for rewards in groups)
    return metrics | {
        "no_signal": _ratio(with_equal_rewards, len(groups)),
        "trained_tokens": trained_tokens,
        "skipped": all(update["skipped"] for update in policy),
    }
