"""One sequence of tokens, from its prompt to its reward."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self


@dataclass(frozen=True)
class VersionSpan:
    """Response tokens `start` to `end` were sampled by this version of the weights."""

    lineage: str
    version: int
    start: int
    end: int


@dataclass(kw_only=True)
class Sample:
    class Status(StrEnum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    index: int | None = None
    group_index: int | None = None
    """Samples of one prompt share it, and are each other's baseline."""
    rollout_id: int | None = None
    """Samples of one episode share it. None is an episode of its own."""

    prompt: str | list[dict[str, Any]] = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)

    tokens: list[int] = field(default_factory=list)
    """The prompt, then the response."""
    response_length: int = 0
    response: str = ""

    loss_mask: list[int] | None = None
    """One for each response token, as are the logprobs. None means all ones."""
    rollout_log_probs: list[float] | None = None
    teacher_log_probs: list[float] | None = None
    weight_versions: list[VersionSpan] = field(default_factory=list)

    reward: float | dict[str, float] | None = None
    """A number, or named parts that add up to it. None is unscored, which is not zero."""
    remove_sample: bool = False
    """Counts in its group's baseline, but not in the loss."""
    status: Status = Status.PENDING

    generate_function_path: str | None = None
    custom_rm_path: str | None = None

    @property
    def total_reward(self) -> float | None:
        return sum(self.reward.values()) if isinstance(self.reward, dict) else self.reward

    def append(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> None:
        """Extend the response. Tokens without logprobs were not sampled, so they are masked."""
        if log_probs is not None and len(log_probs) != len(tokens):
            raise ValueError(f"Got {len(log_probs)} logprobs for {len(tokens)} tokens.")
        mask = [1] * self.response_length if self.loss_mask is None else self.loss_mask
        earlier = self.rollout_log_probs or [0.0] * self.response_length
        self.loss_mask = mask + [int(log_probs is not None)] * len(tokens)
        self.rollout_log_probs = [*earlier, *([0.0] * len(tokens) if log_probs is None else log_probs)]
        self.tokens = [*self.tokens, *tokens]
        self.response_length += len(tokens)

    def to_json(self) -> str:
        """One line. A value that JSON lacks, which a plugin may have put in `metadata`, is written as its text."""
        return json.dumps(vars(self) | {"weight_versions": [vars(span) for span in self.weight_versions]}, default=str)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The reverse of `to_json`, once parsed. Fields left out take their defaults."""
        sample = cls(**fields)
        sample.status = cls.Status(sample.status)
        sample.weight_versions = [VersionSpan(**span) for span in fields.get("weight_versions", ())]
        return sample
