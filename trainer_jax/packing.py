"""Packs samples of any lengths into micro-batches of a few fixed shapes, so that few programs are compiled.

Samples with the same prompt share one copy of it. Each response sees that copy and itself, so the gradient is that
of the separate sequences.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainer_jax.credit import Item

T = TypeVar("T")
# For the items in a micro-batch, by their number: the row and the columns of the response.
Places = dict[int, tuple[int, slice]]


class Microbatch(NamedTuple):
    """Arrays of shape [rows, tokens]. Each column is one prediction: it reads `tokens` and is scored on `targets`."""

    tokens: Any
    positions: Any
    segments: Any  # Tells a row's prompts apart, from 1. Padding is 0.
    branches: Any  # Tells a prompt's responses apart, from 1. The prompt itself is 0.
    targets: Any
    columns: dict[str, Any]  # The items', and zero for each token that is not trained.


class _Segment(NamedTuple):
    stem: tuple[int, ...]  # The prompt but for its last token, which each response reads to predict its first.
    items: list[tuple[int, Item]]
    length: int


def row_width(length: int, tokens_per_row: int) -> int:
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
            room[row] = row_width(taken + size(item), tokens_per_row) - taken
        rows[row].append(item)
        room[row] -= size(item)
    return rows


def _segments(items: Iterable[Item], tokens_per_row: int) -> list[_Segment]:
    """A group that outgrows a row is split, and each part has its own copy of the prompt."""
    by_stem = defaultdict(list)
    for number, item in enumerate(items):
        by_stem[tuple(item.tokens[: -item.length - 1])].append((number, item))
    return [
        _Segment(stem, part, len(stem) + sum(item.length for _, item in part))
        for stem, group in by_stem.items()
        for part in _first_fit(group, lambda numbered: numbered[1].length, len(stem), tokens_per_row)
    ]


def _balanced(rows: list[list[_Segment]], count: int, width: int) -> list[list[_Segment]]:
    """The same segments, each on the emptiest of `count` rows. If they then overflow, the rows stay as they were."""
    spread: list[list[_Segment]] = [[] for _ in range(count)]
    loads = np.zeros(count, int)
    for segment in sorted((segment for row in rows for segment in row), key=lambda s: s.length, reverse=True):
        spread[row := int(loads.argmin())].append(segment)
        loads[row] += segment.length
    return spread if loads.max() <= width else rows


def _write_row(batch: Microbatch, places: Places, row: int, segments: Iterable[_Segment]) -> None:
    end = 0
    for number, segment in enumerate(segments, 1):
        stem = len(segment.stem)
        batch.segments[row, end : end + segment.length] = number
        batch.tokens[row, end : end + stem], batch.positions[row, end : end + stem] = segment.stem, np.arange(stem)
        end += stem
        for branch, (index, item) in enumerate(segment.items, 1):
            at = places[index] = (row, slice(end, end := end + item.length))
            batch.tokens[at], batch.targets[at] = item.tokens[stem:-1], item.tokens[stem + 1 :]
            batch.positions[at], batch.branches[at] = stem + np.arange(item.length), branch
            # What a masked token's logprob holds is arbitrary, and must not reach the loss.
            for name, column in batch.columns.items():
                column[at] = np.where(item.columns["mask"], item.columns[name], 0)


def pack(
    items: Sequence[Item], rows_per_batch: int, tokens_per_row: int, columns: Iterable[str] = ()
) -> Iterator[tuple[Microbatch, Places]]:
    rows = _first_fit(_segments(items, tokens_per_row), lambda segment: segment.length, 0, tokens_per_row)
    for first in range(0, len(rows), rows_per_batch):
        shape = rows_per_batch, row_width(rows[first][0].length, tokens_per_row)
        integers: Any = np.zeros((5, *shape), np.int32)
        batch, places = Microbatch._make([*integers, {name: np.zeros(shape, np.float32) for name in columns}]), Places()
        for row, segments in enumerate(_balanced(rows[first : first + rows_per_batch], *shape)):
            _write_row(batch, places, row, segments)
        yield batch, places
