"""Defines `Sample`: one sequence of tokens with its prompt, logprobs and reward."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic_core
from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError, with_config

from rollout.kept_tokens import KeptTokens, as_kept_tokens
from rollout.log_probs import LogProbs, VersionSpan, join_spans
from rollout.routed_experts import as_routing, routing_to_json

PER_TOKEN_FIELDS = ("tokens", "loss_mask", "rollout_log_probs", "teacher_log_probs")
ROUTING = "rollout_routed_experts"
KEPT_TOKENS = "rollout_kept_tokens"


class DecodedResponse(NamedTuple):
    """The text that Tandem last decoded for a sample, and the response tokens that it came from."""

    text: str
    tokens: list[int]


@with_config(ConfigDict(extra="forbid"))
@dataclass(kw_only=True)
class Sample:
    """One prompt and its response. An episode is one sample, or several siblings that share a `rollout_id`."""

    class Status(StrEnum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    index: int | None = None
    """The sample's number in the run. Its sampling seed is derived from this."""
    group_index: int | None = None
    """The samples of one prompt share this number, and are each other's baseline."""
    rollout_id: int | None = None
    """The samples of one episode share this number. With None, the sample is an episode by itself."""

    prompt: str | list[dict[str, Any]] = ""
    """The task's text or chat messages, without the chat template."""
    label: Any = None
    """The ground truth, which rewards compare the response with."""
    metadata: dict[str, Any] = field(default_factory=dict)
    task_set: str | None = None
    """The name of the task set that the prompt comes from."""
    row: int | None = None
    """The task's row in that set, counted from 0."""

    tokens: list[int] = field(default_factory=list)
    """The prompt's tokens, followed by the response's."""
    response_length: int = 0
    """How many of `tokens` belong to the response."""
    response: str = ""
    """The response's text. Tandem decodes it from `tokens`, unless a plugin sets a text of its own."""
    decoded: DecodedResponse | None = field(default=None, compare=False, repr=False)
    """Tells a `response` that Tandem decoded from one that a plugin set. It is not stored."""

    loss_mask: list[int] | None = None
    """For each response token, 1 to train on it or 0 to ignore it. None means all ones."""
    rollout_log_probs: list[float] | None = None
    """The sampler's logprob of each response token. With None, the current weights are taken to be the sampler."""
    teacher_log_probs: list[float] | None = None
    """The teacher's logprob of each response token, for distillation."""
    weight_versions: list[VersionSpan] = field(default_factory=list)
    """Which version of the weights sampled which response tokens."""
    rollout_routed_experts: Annotated[np.ndarray, PlainValidator(as_routing)] | None = field(
        default=None, compare=False
    )
    """The experts that the sampler chose, as [tokens, layers, per_token], from the prompt's first token on."""
    rollout_kept_tokens: Annotated[KeptTokens, PlainValidator(as_kept_tokens)] | None = None
    """For each response token, the tokens that top-p and top-k kept. With None, the sampler kept all of them."""

    reward: float | dict[str, float] | None = None
    """A number, or named parts that add up to it. None means unscored, which is not the same as zero."""
    scores: dict[str, float] = field(default_factory=dict)
    """The named numbers that the rewards returned, before weighting. Some may be logged without counting."""
    advantage: float | None = None
    """If set, it replaces the advantage that the algorithm would compute."""
    remove_sample: bool = False
    """If true, the sample counts in its group's baseline, but not in the loss."""

    status: Status = Status.PENDING
    error: str | None = None
    """Why the sample failed. This is usually a traceback."""
    timed_out: bool = False
    """Whether the failure was a time-out."""

    generate_function_path: str | None = None
    """The generate function for this sample, in place of the run's."""
    custom_rm_path: str | None = None
    """The reward function for this sample, in place of the run's."""

    @property
    def total_reward(self) -> float | None:
        """The reward as one number."""
        return sum(self.reward.values()) if isinstance(self.reward, dict) else self.reward

    @property
    def response_mask(self) -> list[int]:
        """`loss_mask`, or all ones if there is none.

        The mask is never derived from token ids, because a model may use one id for padding and for ending a turn.
        """
        return [1] * self.response_length if self.loss_mask is None else self.loss_mask

    @property
    def effective_response_length(self) -> int:
        """How many response tokens are trained on."""
        return sum(self.response_mask)

    def get_reward_value(self, args: object) -> float | None:
        """Return `total_reward`, under slime's name. `reward_key` was applied when the sample was scored."""
        return self.total_reward

    def append(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> None:
        """Add tokens to the response. Tokens without logprobs were not sampled, so they are masked.

        Logprobs from `args.servers.generate`, or a slice of them, also fill in `weight_versions`,
        `rollout_routed_experts` and `rollout_kept_tokens`.
        """
        if log_probs is not None and len(log_probs) != len(tokens):
            raise ValueError(f"Got {len(log_probs)} logprobs for {len(tokens)} tokens.")
        kept = log_probs.kept_tokens if isinstance(log_probs, LogProbs) else None
        if kept is not None and len(kept) != len(tokens):
            raise ValueError("These logprobs were changed in place, so their kept tokens no longer match. Slice them.")
        if not self.response_length:  # A sample that is generated again may have another prompt by now.
            self.rollout_routed_experts = None
            self.rollout_kept_tokens = None
        if isinstance(log_probs, LogProbs):
            self._extend_routing(log_probs.routing_after(len(self.tokens)))
            self.weight_versions = join_spans(self.weight_versions, log_probs.weight_versions, self.response_length)
        self._extend_kept_tokens(kept, len(tokens))
        # Invented logprobs for earlier trained tokens would bias their ratios. They get NaN, which validation refuses.
        earlier = self.rollout_log_probs or [math.nan if trained else 0.0 for trained in self.response_mask]
        added = [0.0] * len(tokens) if log_probs is None else log_probs
        self.loss_mask = self.response_mask + [int(log_probs is not None)] * len(tokens)
        self.rollout_log_probs = [*earlier, *added]
        self.tokens = [*self.tokens, *tokens]
        self.response_length += len(tokens)

    def _extend_routing(self, routing: np.ndarray | None) -> None:
        """Take the rows of the new tokens from `routing`, which starts at the prompt's first token.

        Earlier tokens keep the experts that their logprobs came from, even if the server has since chosen others.
        """
        if routing is None:
            return
        own = self.rollout_routed_experts
        earlier = routing[:0] if own is None else own[: len(self.tokens) - 1]
        self.rollout_routed_experts = np.concatenate([earlier, routing[len(earlier) :]])

    def _extend_kept_tokens(self, kept: KeptTokens | None, count: int) -> None:
        """Add the sets of `count` new tokens. Once any token has a set, the others have empty ones."""
        own = self.rollout_kept_tokens
        if own is None and kept is None:
            return
        earlier = KeptTokens.empty(self.response_length) if own is None else as_kept_tokens(own)
        self.rollout_kept_tokens = KeptTokens.joined([earlier, KeptTokens.empty(count) if kept is None else kept])

    def _stored_fields(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STORED_FIELDS}
        spans = self.weight_versions
        values["weight_versions"] = [vars(span) if isinstance(span, VersionSpan) else span for span in spans]
        return values

    def to_dict(self) -> dict[str, Any]:
        """Return the fields in the form in which they are stored."""
        values = self._stored_fields()
        if values[ROUTING] is not None:
            values[ROUTING] = routing_to_json(values[ROUTING])
        # A reader that does not know this field refuses it, so only a sample that needs it has it.
        if (kept := values.pop(KEPT_TOKENS)) is not None:
            values[KEPT_TOKENS] = as_kept_tokens(kept).to_json()
        return values

    def to_json(self) -> str:
        """Return the sample as one line of JSON."""
        fields = self.to_dict()
        # The per-token lists are nearly all of the line, and pydantic writes numbers several times faster than `json`.
        per_token = {name: fields.pop(name) for name in (*PER_TOKEN_FIELDS, ROUTING)}
        first_part = to_json(fields).removesuffix("}")
        second_part = pydantic_core.to_json(per_token, fallback=_json_fallback).decode().removeprefix("{")
        return f"{first_part}, {second_part}"

    def checked_copy(self) -> "Sample":
        """Return a copy whose fields have their declared types. Raises `ValueError` if one cannot be converted."""
        return Sample.from_dict(self._stored_fields())

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Sample":
        """Build a sample. Missing fields take their defaults, and an unknown or mistyped one raises `ValueError`."""
        try:
            return _SCHEMA.validate_python(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "a sample"
            raise ValueError(f"{where}: {problem['msg']}") from None


_SCHEMA = TypeAdapter(Sample)
_STORED_FIELDS = [each.name for each in dataclasses.fields(Sample) if each.name != "decoded"]

Group = list[Sample]


def _json_fallback(value: Any) -> Any:
    if isinstance(value, Sample):
        return value.to_dict()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json(value: Any) -> str:
    """Write any value as one line of ASCII JSON. Arrays become lists, and other unknown types become their text."""
    return json.dumps(value, default=_json_fallback)


def with_samples(fields: Mapping[str, Any], samples: Iterable[Sample]) -> str:
    """Write one JSON object that has `fields`, and the samples as a list under the key `samples`."""
    opening = to_json({**fields, "samples": []}).removesuffix("]}")
    return opening + ", ".join(map(Sample.to_json, samples)) + "]}"


def episodes(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Group samples by episode, and yield each episode's siblings."""
    found: dict[Any, list[Sample]] = {}
    for position, sample in enumerate(samples):
        key = position if sample.rollout_id is None else (sample.task_set, sample.group_index, sample.rollout_id)
        found.setdefault(key, []).append(sample)
    return iter(found.values())


def by_data_source(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Group whole episodes by their task's `data_source` column, in the order of its names. Others are left out."""
    sources: dict[str, list[Sample]] = defaultdict(list)
    for siblings in episodes(samples):
        names = (sample.metadata.get("data_source") for sample in siblings)
        if found := [str(name) for name in names if isinstance(name, str | int) and name != ""]:
            sources[found[0]] += siblings
    return dict(sorted(sources.items()))


def episode_reward(siblings: Sequence[Sample]) -> float:
    """Return the mean reward of one episode's scored samples."""
    first, *others = (sample.total_reward or 0 for sample in siblings)
    # Averaging differences keeps the mean of equal rewards exact, so that rounding cannot look like an advantage.
    return first + sum(reward - first for reward in others) / len(siblings)


def episode_rewards(samples: Iterable[Sample]) -> list[float]:
    """Return the reward of each episode that has a scored sample."""
    scored = (sample for sample in samples if sample.reward is not None)
    return [episode_reward(siblings) for siblings in episodes(scored)]
