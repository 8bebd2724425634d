"""Packs samples of any lengths into micro-batches of a few fixed shapes, so that few programs are compiled."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer_jax.credit import Credited, response_mask


class Microbatch(NamedTuple):
    """Arrays of shape [rows, tokens]. Each column is one prediction: it reads `tokens` and is scored on `targets`."""

    tokens: Any
    positions: Any
    segments: Any  # Tells a row's samples apart, from 1. Padding is 0.
    targets: Any
    sampler_log_probs: Any
    advantages: Any
    weights: Any  # The token's share of the step's loss, and 0 for one that is not trained.

    @classmethod
    def empty(cls, rows: int, width: int) -> "Microbatch":
        return cls(*np.zeros((4, rows, width), np.int32), *np.zeros((3, rows, width), np.float32))


def _length(item: Credited) -> int:
    return len(item.sample.tokens) - 1  # The last token is only ever a target.


def _width(length: int, tokens_per_row: int) -> int:
    """Doubling until a sample fits keeps the number of shapes logarithmic."""
    return tokens_per_row << (-(-length // tokens_per_row) - 1).bit_length()


def _fill_rows(items: Sequence[Credited], tokens_per_row: int) -> list[list[Credited]]:
    """First fit, longest first. A row's first sample sets its width, so the widest rows come first."""
    rows: list[list[Credited]] = []
    room = np.zeros(len(items), int)
    for item in sorted(items, key=_length, reverse=True):
        row = int((room >= _length(item)).argmax())
        if room[row] < _length(item):
            row = len(rows)
            rows.append([])
            room[row] = _width(_length(item), tokens_per_row)
        rows[row].append(item)
        room[row] -= _length(item)
    return rows


def _write_row(batch: Microbatch, row: int, items: Sequence[Credited]) -> None:
    end = 0
    for segment, item in enumerate(items, 1):
        sample, start, end = item.sample, end, end + _length(item)
        whole, response = (row, slice(start, end)), (row, slice(end - sample.response_length, end))
        batch.tokens[whole], batch.targets[whole] = sample.tokens[:-1], sample.tokens[1:]
        batch.positions[whole], batch.segments[whole] = np.arange(end - start), segment
        # What a masked token's logprob holds is arbitrary, and must not reach the loss.
        mask = np.array(response_mask(sample), bool)
        batch.sampler_log_probs[response] = np.where(mask, np.array(sample.rollout_log_probs, float), 0)
        batch.advantages[response], batch.weights[response] = mask * item.advantage, mask * item.token_weight


def pack(items: Sequence[Credited], rows_per_batch: int, tokens_per_row: int) -> Iterator[Microbatch]:
    rows = _fill_rows(items, tokens_per_row)
    for first in range(0, len(rows), rows_per_batch):
        batch = Microbatch.empty(rows_per_batch, _width(_length(rows[first][0]), tokens_per_row))
        for row, row_items in enumerate(rows[first : first + rows_per_batch]):
            _write_row(batch, row, row_items)
        yield batch
