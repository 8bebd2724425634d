"""The lossless delta codec: which words changed, and by how much as integers.

A small step moves a float to a neighbouring bit pattern, so most differences are 1 or -1. It mostly moves floats near
zero, whose patterns lie closest, and both sides know where those are: counting them first makes the gaps between
changes short. Gaps and differences are split into byte planes, and zstd codes each plane by its own statistics.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import zstandard

# One patch covers at most this much, and is at most half as large, which keeps it within gRPC's message limit.
BLOCK_BYTES = 4 * 2**20
GAP_BYTES = 4

# The planes have no repeats worth finding, and short matches cost more than the bytes that they replace.
_ENTROPY_CODING = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


class Patch(NamedTuple):
    offset: int
    changes: int
    word_bytes: int
    small_below: int
    data: bytes


def size_of(patches: Iterable[Patch]) -> int:
    return sum(len(patch.data) for patch in patches)


def _planes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words.view(np.uint8).reshape(len(words), -1).T)


def _words(planes: np.ndarray) -> np.ndarray:
    return np.stack(list(planes), axis=1).view(f"<u{len(planes)}")[:, 0]


def _exponents(words: np.ndarray) -> np.ndarray:
    """The eight bits after the sign: the exponent of a bfloat16 or float32, and a like measure of other floats."""
    return ((words << 1) >> (8 * words.itemsize - 8)).astype(np.uint8)


def _small_words(words: np.ndarray, below: int) -> np.ndarray:
    """The positions of those with an exponent under `below`, ordered by exponent and then by position."""
    small = np.flatnonzero((words << 1) < below << (8 * words.itemsize - 8)) if below else np.zeros(0, int)
    return small[np.argsort(_exponents(words[small]), kind="stable")]


def _choose_small_below(words: np.ndarray, changed_exponents: np.ndarray) -> int:
    """Takes in most changes but few words, since those must be sorted. Zero if there is no such bound."""
    sample = _exponents(words[:: 1 + len(words) // 4096])
    below = int(min(np.quantile(changed_exponents, 0.9), np.quantile(sample, 0.1)))
    return below if np.mean(changed_exponents < below) > 0.3 else 0


def _patch(offset: int, before: np.ndarray, after: np.ndarray, changed: np.ndarray) -> Patch:
    """A word's rank is its place among the small words, or for any other, its position plus their number."""
    positions = np.flatnonzero(changed)
    exponents = _exponents(before[positions])
    below = _choose_small_below(before, exponents)
    small, others = _small_words(before, below), positions[exponents >= below]
    small_ranks = np.flatnonzero(changed[small])
    ranks, positions = np.append(small_ranks, len(small) + others), np.append(small[small_ranks], others)
    return Patch(offset, len(ranks), before.itemsize, below, _compress(ranks, after[positions] - before[positions]))


def _compress(ranks: np.ndarray, differences: np.ndarray) -> bytes:
    gaps = (np.diff(ranks, prepend=-1) - 1).astype(f"<u{GAP_BYTES}")
    signed = differences.view(f"<i{differences.itemsize}")
    zigzag = (signed << 1) ^ (signed >> (8 * signed.itemsize - 1))
    frame = zstandard.ZstdCompressor(compression_params=_ENTROPY_CODING).compressobj()
    planes = (*_planes(gaps), *_planes(zigzag))
    blocks = [frame.compress(plane.data) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for plane in planes]
    return b"".join([*blocks, frame.flush()])


def encode(old: np.ndarray, new: np.ndarray, itemsize: int) -> list[Patch] | None:
    """The patches that turn the bytes `old` into `new`, or None if so much changed that they would save little."""
    word, patches = math.gcd(itemsize, 8), []
    for offset in range(0, len(new), BLOCK_BYTES):
        before, after = (payload[offset : offset + BLOCK_BYTES].view(f"<u{word}") for payload in (old, new))
        changed = before != after
        changes = int(np.count_nonzero(changed))
        if 2 * changes > len(after):
            return None
        if changes:
            patches.append(_patch(offset, before, after, changed))
            if 2 * len(patches[-1].data) > after.nbytes:
                return None
    return patches


def apply(patch: Patch, payload: np.ndarray) -> None:
    """Change the bytes `payload` in place. A malformed patch raises `ValueError`.

    If they are not the bytes that the patch was made for, the result is arbitrary, which its digest will show.
    """
    block = payload[patch.offset : patch.offset + BLOCK_BYTES]
    if patch.word_bytes not in (1, 2, 4, 8) or not 0 < patch.changes * patch.word_bytes <= len(block):
        raise ValueError(f"A patch declares {patch.changes} words of {patch.word_bytes} bytes, which do not fit.")
    if patch.small_below > 255:
        raise ValueError(f"A patch has the exponent bound {patch.small_below}, which does not fit a byte.")
    words, declared = block.view(f"<u{patch.word_bytes}"), patch.changes * (GAP_BYTES + patch.word_bytes)
    try:
        # Reading as a stream ignores the size that the frame claims for itself.
        frame = zstandard.ZstdDecompressor(max_window_size=2 * BLOCK_BYTES).stream_reader(patch.data)
        content = frame.read(declared + 1)
    except zstandard.ZstdError as error:
        raise ValueError(f"A patch cannot be decompressed: {error}") from None
    if len(content) != declared:
        raise ValueError(f"A patch does not decompress to its declared size of {declared} bytes.")
    planes = np.frombuffer(content, np.uint8).reshape(-1, patch.changes)
    ranks, zigzag = np.cumsum(_words(planes[:GAP_BYTES]).astype(np.int64) + 1) - 1, _words(planes[GAP_BYTES:])
    small = _small_words(words, patch.small_below)
    split = np.searchsorted(ranks, len(small))
    positions = np.append(small[ranks[:split]], ranks[split:] - len(small))
    if positions[-1] < len(words):
        words[positions] += (zigzag >> 1) ^ -(zigzag & 1)
