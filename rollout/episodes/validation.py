"""Checks that a sample can be trained on, whether it comes from an episode, a plugin or a file."""

import math
from collections.abc import Iterable, Iterator
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

from pydantic import BaseModel

from bridge.models.architecture import Architecture
from bridge.versions import Version
from rollout.episodes.failures import has_failed, mark_failed
from rollout.kept_tokens import check_kept_tokens
from rollout.routed_experts import check_routing
from rollout.sample import Group, Sample, episodes, to_json


class Limits(NamedTuple):
    """What a sample must fit: the size of the vocabulary, the context length in tokens, and the model's experts."""

    vocabulary: int
    context: int
    model: Architecture | None = None
    needs_kept_tokens: bool = False
    """Whether the sampler uses top-p or top-k, so that each trained token must say which tokens were kept."""


class StalenessBound(BaseModel):
    """The staleness bound: says which weight versions may have sampled a token that is trained."""

    max_staleness: int
    lineage: str = ""
    """The trainer's current lineage."""
    ancestry: dict[str, int] = {}
    """For each earlier lineage, the last version that a resume has not abandoned. Version 0 is always accepted."""

    def admits(self, versions: Iterable[Version], step: int) -> bool:
        """Return whether `step` may train on tokens of all these versions."""
        return all(
            (lineage == self.lineage or number <= self.ancestry.get(lineage, 0))
            and step - 1 - number <= self.max_staleness
            for lineage, number in versions
        )


def check_sample(sample: Sample, limits: Limits) -> None:
    """Raise `ValueError` if a scored sample cannot be trained on.

    JAX would not report these mistakes: it clamps a wrong token id, and broadcasts a wrong length.
    """
    if sample.reward is None:
        return
    length = sample.response_length
    mask = sample.response_mask
    if not math.isfinite((sample.total_reward or 0) + (sample.advantage or 0)):
        raise ValueError(f"The reward {sample.reward} or the advantage {sample.advantage} is not finite.")
    if length and not 0 < length < len(sample.tokens):
        raise ValueError(f"tokens must hold a prompt and then {length} response tokens, but has {len(sample.tokens)}.")
    for name in ("loss_mask", "rollout_log_probs", "teacher_log_probs"):
        values = getattr(sample, name)
        if values is not None and len(values) != length:
            raise ValueError(f"{name} has {len(values)} values for a response_length of {length}.")
    if not set(mask) <= {0, 1}:
        raise ValueError("loss_mask must hold only 0 and 1.")
    if sample.tokens and not 0 <= min(sample.tokens) <= max(sample.tokens) < limits.vocabulary:
        raise ValueError(f"tokens has an id outside the model's vocabulary of {limits.vocabulary}.")
    prompt_length = len(sample.tokens) - length
    if any(mask[max(0, limits.context - prompt_length) :]):
        raise ValueError(f"It has tokens to train on beyond the context of {limits.context}.")
    for name in ("rollout_log_probs", "teacher_log_probs"):
        trained = list(compress(getattr(sample, name) or (), mask))
        if not (math.isfinite(sum(trained)) and max(trained, default=0) < 1e-3):
            raise ValueError(f"{name} has a value that is missing, positive or not finite.")
    if sample.rollout_routed_experts is not None:
        check_routing(sample.rollout_routed_experts, len(sample.tokens), limits.model)
    needs_kept_tokens = limits.needs_kept_tokens and not sample.remove_sample
    if needs_kept_tokens or sample.rollout_kept_tokens is not None:
        response = sample.tokens[prompt_length:]
        check_kept_tokens(sample.rollout_kept_tokens, response, mask, limits.vocabulary, needs_kept_tokens)


def _checked_copy(sample: Sample, limits: Limits) -> Sample:
    try:
        copy = sample.checked_copy()
        check_sample(copy, limits)
        to_json([copy.prompt, copy.label, copy.metadata])  # Raises if they cannot be stored.
        return copy
    except (ValueError, TypeError) as error:
        # Only the fields that identify the sample are kept, because the others may have any type.
        fields = {name: getattr(sample, name) for name in ("index", "group_index", "rollout_id", "row")}
        numbers: dict[str, Any] = {name: int(value) for name, value in fields.items() if isinstance(value, Integral)}
        return mark_failed(Sample(task_set=sample.task_set, **numbers), f"The sample is not valid. {error}")


def validated(group: Group, limits: Limits) -> Group:
    """Return checked copies of the samples. One that cannot be trained on fails, and so does its whole episode."""
    group = [_checked_copy(sample, limits) for sample in group]
    for siblings in episodes(group):
        cause = next(filter(has_failed, siblings), None)
        if cause is None:
            continue
        for sample in siblings:
            if not has_failed(sample):
                mark_failed(sample, cause.error or "Another sample of its episode failed.")
                sample.timed_out = cause.timed_out
    return group


def trained_versions(samples: Iterable[Sample]) -> Iterator[Version]:
    """Yield the versions that sampled a token which would enter the loss. A server's initial weights are version 0."""
    for sample in samples:
        if sample.reward is None or sample.remove_sample:
            continue
        mask = sample.response_mask
        for span in sample.weight_versions:
            if any(mask[span.start : span.end]):
                yield Version(span.lineage, max(span.version, 0))


def staleness(samples: Iterable[Sample], step: int) -> int:
    """Return how many versions old the oldest trained token is at `step`, which starts from version `step - 1`.

    A token of a later version, as in a replay of renumbered files, counts as not stale.
    """
    return max([0, *(step - 1 - version.number for version in trained_versions(samples))])
