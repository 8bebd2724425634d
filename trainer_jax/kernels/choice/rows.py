"""The packed rows on which attention kernels are checked and timed. The trainer's own packing makes them."""

import jax.numpy as jnp
import numpy as np

from trainer_jax.kernels.attention import Row
from trainer_jax.packing import Item, pack

TIMED_ROWS = 4
RESPONSES = 8


def packed_rows(groups: list[tuple[int, list[int]]], width: int) -> list[Row]:
    """Pack groups, each of which is the length of a prompt and the lengths of its responses."""
    items = [
        Item([number] * (prompt + length), {"mask": np.ones(length)})
        for number, (prompt, lengths) in enumerate(groups)
        for length in lengths
    ]
    batches = pack(items, 1, width, multiple=width)
    return [Row(batch.ends[0], batch.positions[0], jnp.arange(width)) for batch, _ in batches]


def checked_rows(width: int) -> list[Row]:
    """Make every kind of row: one whole sequence, long and short shared prompts, many tiny samples, and padding.

    Hardly any part ends where a block does, so the rows have blocks that are wholly, partly and not at all visible.
    """

    def tokens(*shares: float) -> list[int]:
        return [int(share * width) for share in shares]

    long, medium, short = tokens(0.31, 0.09, 0.05)
    groups_by_row = [
        [(1, [width])],
        [(short, tokens(0.89))],
        [(long, [*tokens(0.29, 0.2, 0.1, 0.04), 4, 3, 2, 1, 1])],
        [(short, tokens(0.55, 0.3, 0.03))],
        [(medium, tokens(0.05, 0.06)), (short, tokens(0.15)), (1, [1]), *[(3, [5, 2, 1])] * 5],
    ]
    return [row for groups in groups_by_row for row in packed_rows(groups, width)]


def timed_rows(width: int, longest: int, prompt: int) -> list[Row]:
    """Make a few rows from groups whose samples have evenly spread lengths of up to `longest`."""
    lengths = np.linspace(longest - prompt, 0, RESPONSES, endpoint=False).astype(int).clip(1).tolist()
    groups = -(-TIMED_ROWS * width // (prompt + sum(lengths)))
    return packed_rows([(max(prompt, 1), lengths)] * groups, width)[:TIMED_ROWS]
