"""Evens out the work of devices that wait for each other: the rows of a micro-batch, and the context shards of a row.

Work has two parts. Matrix products grow with the tokens, and attention with the pairs of a query and a key that it
sees. Models weigh the two differently, so rows are evened out in both.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

# One token's products cost about as much as this many pairs. This only matters where the two cannot both be even.
PAIRS_PER_TOKEN = 4096
WEIGHTS = np.array([PAIRS_PER_TOKEN, 1])
# Rows are even enough when none exceeds the mean by more than this share of the mean row's work.
TOLERANCE = 0.02
# These bound the search: the swaps for each row, and the pieces of the busiest row and of the rest that a swap tries.
SWAPS_PER_ROW = 8
OWN_CANDIDATES = 16
OTHER_CANDIDATES = 512


class Pieces(NamedTuple):
    """The parts of a micro-batch that can change rows. A size is a number of tokens and a number of pairs."""

    rows: Int[np.ndarray, "pieces"]
    sizes: Int[np.ndarray, "pieces 2"]
    prefixes: Int[np.ndarray, "pieces"]
    """The number of the prefix that each piece needs. A row holds one copy for all its pieces that need it."""
    prefix_sizes: Int[np.ndarray, "prefixes 2"]


class _Search:
    """The rows' loads, as pieces are swapped. Each row also has an empty piece, and a swap with that is a move."""

    def __init__(self, pieces: Pieces, count: int) -> None:
        self.empty = len(pieces.rows) + np.arange(count)
        self.rows = np.append(pieces.rows, np.arange(count))
        self.sizes = np.pad(pieces.sizes, [(0, count), (0, 0)])
        self.prefixes = np.append(pieces.prefixes, np.full(count, len(pieces.prefix_sizes)))
        self.prefix_sizes = np.pad(pieces.prefix_sizes, [(0, 1), (0, 0)])
        self.users = np.zeros((count, len(self.prefix_sizes)), int)
        """How many pieces of each row need each prefix."""
        np.add.at(self.users, (self.rows, self.prefixes), 1)
        self.loads = (self.users > 0) @ self.prefix_sizes
        np.add.at(self.loads, self.rows, self.sizes)

    def load_after(self, leaving: Any, arriving: Any) -> Any:
        """Return the load that the row of the piece `leaving` would have with `arriving` in its place."""
        row, old, new = self.rows[leaving], self.prefixes[leaving], self.prefixes[arriving]
        is_freed = (old != new) & (self.users[row, old] == 1)
        is_copied = self.users[row, new] == 0
        removed = self.sizes[leaving] + is_freed[..., None] * self.prefix_sizes[old]
        added = self.sizes[arriving] + is_copied[..., None] * self.prefix_sizes[new]
        return self.loads[row] - removed + added

    def swap(self, own: int, other: int) -> None:
        here, there = self.rows[[own, other]]
        self.loads[[here, there]] = self.load_after(own, other), self.load_after(other, own)
        self._move(own, there)
        if other < self.empty[0]:
            self._move(other, here)

    def _move(self, piece: int, row: int) -> None:
        self.users[self.rows[piece], self.prefixes[piece]] -= 1
        self.users[row, self.prefixes[piece]] += 1
        self.rows[piece] = row

    def best_swap(self, width: int) -> tuple[int, int] | None:
        """Find the two pieces whose swap relieves the busiest row most, or None if it needs none or none helps."""
        mean = self.loads.sum(0) // len(self.loads)

        def excess(loads: np.ndarray) -> Any:
            return np.maximum(loads - mean, 0) @ WEIGHTS

        busiest = excess(self.loads).argmax()
        present = excess(self.loads[busiest])
        if present <= TOLERANCE * (mean @ WEIGHTS):
            return None
        is_own = self.rows[: self.empty[0]] == busiest
        own = _spaced(np.flatnonzero(is_own), OWN_CANDIDATES)
        others = np.append(_spaced(np.flatnonzero(~is_own), OTHER_CANDIDATES), np.delete(self.empty, busiest))
        here, there = self.load_after(own[:, None], others), self.load_after(others, own[:, None])
        fits = (here[..., 0] <= width) & (there[..., 0] <= width)
        outcome = np.where(fits, np.maximum(excess(here), excess(there)), present)
        first, second = np.unravel_index(outcome.argmin(), outcome.shape)
        return (own[first], others[second]) if outcome[first, second] < present else None


def _spaced(values: np.ndarray, most: int) -> np.ndarray:
    """Take at most `most` of the values, at equal distances."""
    return values[:: len(values) // (most + 1) + 1]


def even_rows(pieces: Pieces, count: int, width: int) -> Int[np.ndarray, "pieces"]:
    """Return a row for each piece, so that the `count` rows have similar work and still fit in `width` tokens."""
    search = _Search(pieces, count)
    for _ in range(SWAPS_PER_ROW * count):
        if (swap := search.best_swap(width)) is None:
            break
        search.swap(*swap)
    return search.rows[: len(pieces.rows)]


def deal_blocks(ends: Any, starts: Any, block: int, window: int | None, devices: int) -> Any:
    """Share a row's blocks of queries evenly by work. Returns each device's blocks, as [devices, rounds].

    The blocks begin at the columns `starts`, and `ends` is the row's, in whole blocks. A round is `devices` consecutive
    blocks, of which each device gets one. The arrays may be NumPy's or JAX's.
    """
    xp = ends.__array_namespace__()
    has_begun = xp.arange(0, len(ends), block) < starts[:, None] + block
    has_not_ended = starts[:, None] < ends.reshape(-1, block).max(1)
    work = (has_begun & has_not_ended).sum(1)
    if window is not None:
        work = xp.minimum(work, -(-window // block) + 1)

    # This is Karmarkar and Karp's differencing. It merges pairs of rounds, the heaviest share of one with the lightest
    # of the other, until one is left. Rounds without work fill their number up to a power of two.
    rounds = len(starts) // devices
    filled = 1 << (rounds - 1).bit_length()
    loads = xp.pad(work.reshape(rounds, devices), [(0, filled - rounds), (0, 0)])
    shares = xp.arange(filled * devices).reshape(filled, devices, 1)
    while len(loads) > 1:
        by_spread = xp.argsort(loads.max(1) - loads.min(1), stable=True)
        order = by_spread[:, None], xp.argsort(loads[by_spread], axis=1, stable=True)
        loads, shares = loads[order], shares[order]
        loads = loads[::2] + loads[1::2, ::-1]
        shares = xp.concatenate([shares[::2], shares[1::2, ::-1]], axis=2)
    return xp.sort(shares[0], axis=1)[:, :rounds]
