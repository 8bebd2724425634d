"""Training at top-p and top-k: how the sampler truncates its distribution, and which tokens it kept at each position.

A sampler's logprob is normalised over the tokens that it kept, so the trainer must normalise over the same ones.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# The largest top-k in training. It also applies to a run that sets only top-p, whose sets would have no bound.
MAX_TOP_K = 512
# The most tokens in one set. A set exceeds top-k only if several tokens tie for its last place.
MAX_KEPT = 1024


class Truncation(NamedTuple):
    """The top-p and top-k of a sampler. The defaults keep the whole vocabulary."""

    top_p: float = 1.0
    top_k: int = 0

    @classmethod
    def of(cls, top_p: float | None, top_k: int | None) -> "Truncation":
        """Return what training samples with, given these settings. A `top_k` of None, 0 or -1 is not set."""
        top_p = 1.0 if top_p is None else top_p
        if top_k is None or top_k <= 0:
            top_k = MAX_TOP_K if top_p < 1 else 0
        return cls(top_p, top_k)

    @property
    def is_on(self) -> bool:
        return self != Truncation()

    @property
    def params(self) -> dict[str, Any]:
        """The sampling parameters that ask for it."""
        return self._asdict() if self.is_on else {}

    def __str__(self) -> str:
        return f"top_p = {self.top_p} and top_k = {self.top_k}" if self.is_on else "no top_p or top_k"


@dataclass(frozen=True, eq=False)
class KeptTokens:
    """For each of some consecutive tokens, the set of tokens among which the sampler drew it.

    It can be indexed and sliced like a list of arrays. A token that was not sampled has an empty set.
    """

    counts: np.ndarray
    """The size of each set, as uint16."""
    ids: np.ndarray
    """The sets' token ids, one set after another, as uint32."""

    @staticmethod
    def of(sets: Sequence[Sequence[int]]) -> "KeptTokens":
        ids = np.fromiter((token for each in sets for token in each), "<u4")
        return KeptTokens(np.fromiter(map(len, sets), "<u2"), ids)

    @staticmethod
    def empty(length: int = 0) -> "KeptTokens":
        """Return `length` empty sets."""
        return KeptTokens(np.zeros(length, "<u2"), np.zeros(0, "<u4"))

    @staticmethod
    def joined(parts: Iterable["KeptTokens"]) -> "KeptTokens":
        parts = [KeptTokens.empty(), *parts]
        return KeptTokens(np.concatenate([part.counts for part in parts]), np.concatenate([part.ids for part in parts]))

    @staticmethod
    def from_bytes(counts: bytes, ids: bytes) -> "KeptTokens":
        """Read the arrays' little-endian bytes. Raises `ValueError` if they do not belong together."""
        kept = KeptTokens(np.frombuffer(counts, "<u2"), np.frombuffer(ids, "<u4"))
        if kept.counts.sum() != len(kept.ids):
            raise ValueError(f"The kept tokens' counts add up to {kept.counts.sum()}, for {len(kept.ids)} ids.")
        return kept

    def to_json(self) -> dict[str, str]:
        return {name: base64.b64encode(array.tobytes()).decode() for name, array in vars(self).items()}

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int | slice) -> Any:
        ends = self.counts.cumsum(dtype=int)[index]
        counts = self.counts[index]
        if not isinstance(index, slice):
            return self.ids[ends - counts : ends]
        moved_by = ends - counts.cumsum(dtype=int)
        return KeptTokens(counts, self.ids[np.arange(counts.sum(dtype=int)) + moved_by.repeat(counts)])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, KeptTokens):
            return NotImplemented
        return np.array_equal(self.counts, other.counts) and np.array_equal(self.ids, other.ids)


def as_kept_tokens(value: Any) -> KeptTokens:
    """Convert lists of token ids, or the result of `KeptTokens.to_json`. Raises `ValueError`."""
    if isinstance(value, KeptTokens):
        return value
    try:
        if isinstance(value, dict):
            return KeptTokens.from_bytes(*(base64.b64decode(value[name], validate=True) for name in ("counts", "ids")))
        return KeptTokens.of(value)
    except (KeyError, TypeError, OverflowError):
        raise ValueError("It must be a list of token ids for each token, or have counts and ids in base64.") from None


def check_kept_tokens(
    kept: KeptTokens | None, response: Sequence[int], mask: Sequence[int], vocabulary: int, required: bool
) -> None:
    """Raise `ValueError` unless the sets fit the response. If they are `required`, each trained token must have one."""
    kept = KeptTokens.empty(len(response)) if kept is None else kept
    if len(kept) != len(response):
        raise ValueError(f"rollout_kept_tokens has {len(kept)} sets for a response_length of {len(response)}.")
    if kept.ids.max(initial=0) >= vocabulary:
        raise ValueError(f"rollout_kept_tokens has an id outside the model's vocabulary of {vocabulary}.")
    if kept.counts.max(initial=0) > MAX_KEPT:
        raise ValueError(f"rollout_kept_tokens has a set of more than {MAX_KEPT} tokens.")
    is_trained = np.array(mask, bool)
    has_set = kept.counts > 0
    if required and (is_trained & ~has_set).any():
        raise ValueError(
            "With rollout.top_p or rollout.top_k, each trained token needs the set of tokens that the sampler kept, "
            f"but rollout_kept_tokens has none for token {(is_trained & ~has_set).argmax()} of the response. Add each "
            "turn with sample.append(turn.tokens, turn.log_probs), and do not copy the logprobs into another list."
        )
    position = np.arange(len(kept)).repeat(kept.counts)
    is_in_set = np.zeros(len(kept), bool)
    is_in_set[position[kept.ids == np.array(response, int)[position]]] = True
    if (is_outside := is_trained & has_set & ~is_in_set).any():
        raise ValueError(f"Token {is_outside.argmax()} of the response is not in its set in rollout_kept_tokens.")
