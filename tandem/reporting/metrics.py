"""Computes the metrics that depend only on a step's samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from rollout.sample import Sample, by_data_source, episode_rewards


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def mean_reward(samples: Iterable[Sample]) -> float | None:
    return _mean(episode_rewards(samples))


def _response_metrics(samples: Sequence[Sample]) -> dict[str, float | None]:
    return {
        "response_length": _mean(sample.response_length for sample in samples),
        "truncated": _mean(sample.status == Sample.Status.TRUNCATED for sample in samples),
    }


def _source_metrics(samples: Sequence[Sample]) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for source, of_source in by_data_source(samples).items():
        values = {"reward": mean_reward(of_source), **_response_metrics(of_source)}
        metrics |= {f"source/{source}/{name}": value for name, value in values.items()}
    return metrics


def sample_metrics(samples: Sequence[Sample]) -> dict[str, float | None]:
    """Return the mean reward, also by named score, task set and data source, and the means that describe responses."""
    scores: dict[str, list[float]] = defaultdict(list)
    by_set: dict[str | None, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_set[sample.task_set].append(sample)
        if sample.reward is not None:
            reward_parts = sample.reward if isinstance(sample.reward, dict) else {}
            for name, score in (sample.scores or reward_parts).items():
                scores[name].append(score)
    named_sets = {name: of_set for name, of_set in by_set.items() if name not in (None, "train")}
    return {
        "reward": mean_reward(samples),
        **{f"reward/{name}": fmean(values) for name, values in scores.items()},
        **{f"set/{name}/reward": mean_reward(of_set) for name, of_set in named_sets.items()},
        **_source_metrics(samples),
        **_response_metrics(samples),
        "unscored": _mean(sample.reward is None for sample in samples),
    }
