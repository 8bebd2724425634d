"""Defines `LogProbs`: a server's logprobs, with the weight versions, expert routing and kept tokens behind them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.kept_tokens import KeptTokens


@dataclass(frozen=True)
class VersionSpan:
    """Says that this version of the weights sampled the response tokens `[start:end]`."""

    lineage: str
    version: int
    start: int
    end: int


def join_spans(spans: Sequence[VersionSpan], later: Iterable[VersionSpan], offset: int = 0) -> list[VersionSpan]:
    """Return `spans`, followed by `later` shifted by `offset` tokens. Adjacent spans of one version are merged."""
    result = list(spans)
    for span in later:
        start = span.start + offset
        if result and (result[-1].lineage, result[-1].version, result[-1].end) == (span.lineage, span.version, start):
            start = result.pop().start
        result.append(VersionSpan(span.lineage, span.version, start, span.end + offset))
    return result


class LogProbs(list[float]):
    """The logprobs of one response, as a list that also says how they were sampled.

    A plugin passes only tokens and logprobs to `Sample.append`, so the versions, the routing and the kept tokens
    travel with the logprobs. A slice keeps them. `list(log_probs)` gives the bare numbers.
    """

    def __init__(
        self,
        values: Iterable[float] = (),
        weight_versions: Sequence[VersionSpan] = (),
        routing: Sequence[np.ndarray] = (),
        prompt_length: int = 0,
        start: int | None = 0,
        kept_parts: Iterable[KeptTokens] = (),
    ) -> None:
        super().__init__(values)
        self.weight_versions = weight_versions
        """The spans count from the first of these values."""
        self.routing = routing
        """The experts of the prompt and the response, as consecutive arrays of [tokens, layers, per_token]."""
        self.prompt_length = prompt_length
        """How many tokens the request's prompt had."""
        self.start = start
        """Where in the response these values start. None for a slice with a step, whose values are not consecutive."""
        self.kept_parts = list(kept_parts)
        """`kept_tokens`, in the consecutive parts in which they arrived."""

    @property
    def kept_tokens(self) -> KeptTokens | None:
        """The tokens over which each of these values is normalised. None unless training samples at top-p or top-k."""
        return KeptTokens.joined(self.kept_parts) if self.kept_parts else None

    def __getitem__(self, index: Any) -> Any:
        values = super().__getitem__(index)
        if not isinstance(index, slice):
            return values
        first, end, step = index.indices(len(self))
        kept = self.kept_tokens
        kept_parts = [] if kept is None else [kept[index]]
        if step != 1 or self.start is None:
            return LogProbs(values, (), self.routing, self.prompt_length, start=None, kept_parts=kept_parts)
        spans = [
            VersionSpan(span.lineage, span.version, max(span.start, first) - first, min(span.end, end) - first)
            for span in self.weight_versions
            if max(span.start, first) < min(span.end, end)
        ]
        return LogProbs(values, spans, self.routing, self.prompt_length, self.start + first, kept_parts)

    def routing_after(self, length: int) -> np.ndarray | None:
        """Return the routing of a sample that has `length` tokens and is about to get the tokens of these logprobs.

        Returns None if there is no routing, or if the server was sent a prompt other than the sample. Raises
        `ValueError` if a slice has moved the tokens from the positions at which they were routed.
        """
        if not self.routing:
            return None
        if self.start is not None and self.prompt_length + self.start == length:
            # The last token was sampled but never read, so it has no experts.
            return np.concatenate(self.routing)[: length + len(self) - 1]
        if self.start == 0 or not self:
            return None
        raise ValueError(
            "This slice of a response's logprobs would put its tokens at other positions than they were sampled at, "
            "so their expert routing would be lost. Append the response from its first token on, without gaps, "
            "or pass list(log_probs) to train on these tokens without routing replay."
        )
