"""The figures that come from a step's samples."""

from collections.abc import Sequence
from statistics import fmean

from rollout.sample import Sample


def mean_reward(samples: Sequence[Sample]) -> float | None:
    rewards = [sample.total_reward for sample in samples if sample.total_reward is not None]
    return fmean(rewards) if rewards else None


def sample_metrics(samples: Sequence[Sample], version: int) -> dict[str, float | None]:
    """`version` is that of the weights which are trained on these samples."""
    return {
        "reward": mean_reward(samples),
        "staleness": max((version - span.version for s in samples for span in s.weight_versions), default=0),
        "response_length": fmean(sample.response_length for sample in samples),
        "truncated": fmean(sample.status == Sample.Status.TRUNCATED for sample in samples),
        "unscored": fmean(sample.reward is None for sample in samples),
    }
