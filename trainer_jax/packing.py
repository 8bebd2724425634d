"""Packs samples of any lengths into micro-batches of a few fixed shapes, so that few programs are compiled.

Samples with the same prompt share one copy of it. Each response sees that copy and itself, so the gradient is that
of the separate sequences.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainer_jax.credit import Credited

T = TypeVar("T")


class Microbatch(NamedTuple):
    """Arrays of shape [rows, tokens]. Each column is one prediction: it reads `tokens` and is scored on `targets`."""

    tokens: Any
    positions: Any
    segments: Any  # Tells a row's prompts apart, from 1. Padding is 0.
    branches: Any  # Tells a prompt's responses apart, from 1. The prompt itself is 0.
    targets: Any
    sampled: Any  # 1 for a trained token that has a logprob from the sampler. Any other is taken as on-policy.
    sampler_log_probs: Any
    advantages: Any
    weights: Any  # The token's share of the step's loss, and 0 for one that is not trained.

    @classmethod
    def empty(cls, rows: int, width: int) -> "Microbatch":
        return cls(*np.zeros((6, rows, width), np.int32), *np.zeros((3, rows, width), np.float32))


class _Segment(NamedTuple):
    stem: tuple[int, ...]  # The prompt but for its last token, which each response reads to predict its first.
    items: list[Credited]

    @property
    def length(self) -> int:
        return len(self.stem) + sum(item.sample.response_length for item in self.items)


def _width(length: int, tokens_per_row: int) -> int:
    """Doubling until a sample fits keeps the number of shapes logarithmic."""
    return tokens_per_row << (-(-length // tokens_per_row) - 1).bit_length()


def _first_fit(items: Sequence[T], size: Callable[[T], int], taken: int, tokens_per_row: int) -> list[list[T]]:
    """Fill rows that each begin with `taken` tokens. A row's first item sets its width, so the widest come first."""
    rows: list[list[T]] = []
    room = np.zeros(len(items), int)
    for item in sorted(items, key=size, reverse=True):
        row = int((room >= size(item)).argmax())
        if room[row] < size(item):
            row = len(rows)
            rows.append([])
            room[row] = _width(taken + size(item), tokens_per_row) - taken
        rows[row].append(item)
        room[row] -= size(item)
    return rows


def _segments(items: Iterable[Credited], tokens_per_row: int) -> list[_Segment]:
    """A group that outgrows a row is split, and each part has its own copy of the prompt."""
    by_stem = defaultdict(list)
    for item in items:
        by_stem[tuple(item.sample.tokens[: -item.sample.response_length - 1])].append(item)
    return [
        _Segment(stem, part)
        for stem, group in by_stem.items()
        for part in _first_fit(group, lambda item: item.sample.response_length, len(stem), tokens_per_row)
    ]


def _write_row(batch: Microbatch, row: int, segments: Iterable[_Segment]) -> None:
    end = 0
    for number, segment in enumerate(segments, 1):
        stem = len(segment.stem)
        batch.segments[row, end : end + segment.length] = number
        batch.tokens[row, end : end + stem], batch.positions[row, end : end + stem] = segment.stem, np.arange(stem)
        end += stem
        for branch, (sample, advantage, token_weight) in enumerate(segment.items, 1):
            at = (row, slice(end, end := end + sample.response_length))
            batch.tokens[at], batch.targets[at] = sample.tokens[stem:-1], sample.tokens[stem + 1 :]
            batch.positions[at], batch.branches[at] = stem + np.arange(sample.response_length), branch
            # What a masked token's logprob holds is arbitrary, and must not reach the loss.
            mask = np.array(sample.response_mask, bool)
            if sample.rollout_log_probs is not None:
                batch.sampled[at] = mask
                batch.sampler_log_probs[at] = np.where(mask, np.array(sample.rollout_log_probs, float), 0)
            batch.advantages[at], batch.weights[at] = mask * advantage, mask * token_weight


def pack(items: Sequence[Credited], rows_per_batch: int, tokens_per_row: int) -> Iterator[Microbatch]:
    rows = _first_fit(_segments(items, tokens_per_row), lambda segment: segment.length, 0, tokens_per_row)
    for first in range(0, len(rows), rows_per_batch):
        batch = Microbatch.empty(rows_per_batch, _width(rows[first][0].length, tokens_per_row))
        for row, segments in enumerate(rows[first : first + rows_per_batch]):
            _write_row(batch, row, segments)
        yield batch
