"""Counts how evenly a step's work falls on the rows of its micro-batches, and on the context shards of its rows.

Run it as `python -m benchmarks.balance`. It packs a workload and counts with NumPy, so it needs no devices.
"""

import argparse
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import Group, uneven_responses
from trainer_jax.packing import Item, Microbatch, pack

# The forward pass's operations in the products of one token, and in attention for one pair of a query and a key.
MODELS = {
    "Qwen3-0.6B": (2 * 596e6, 28 * 16 * 4 * 128),
    "Qwen3-8B": (2 * 7568e6, 36 * 32 * 4 * 128),
}
# The blocks of the GPU's and the TPU's attention kernels.
BLOCKS = (128, 512)


class Counts(NamedTuple):
    """What each row holds, as [micro-batches, rows]."""

    widths: np.ndarray
    tokens: np.ndarray
    """Its tokens without padding, with every copy of a prompt."""
    pairs: np.ndarray
    """Its pairs of a query and a key that the query sees."""


def items_of(groups: Sequence[Group]) -> list[Item]:
    return [Item(prompt + each, {"mask": np.ones(len(each))}) for prompt, responses in groups for each in responses]


def microbatches(items: Sequence[Item], rows: int, width: int) -> list[Microbatch]:
    return [batch for batch, _ in pack(items, rows, width, ["mask"])]


def count_rows(batches: Sequence[Microbatch]) -> Counts:
    by_batch = []
    for batch in batches:
        rows, width = batch.ends.shape
        viewers = batch.ends - np.arange(width)
        is_token = (viewers > 1) | (batch.columns["mask"] > 0)
        by_batch.append((np.full(rows, width), is_token.sum(1), (viewers * is_token).sum(1)))
    return Counts(*np.stack(by_batch, 1))


def slowest_over_mean(work: np.ndarray) -> float:
    """Compare the time of a step whose devices wait for each other with that of an even one. Axis 1 is the devices."""
    return float(work.max(1).sum() / work.mean(1).sum())


def visited_blocks(ends: np.ndarray, block: int) -> np.ndarray:
    """Count, for each block of a row's queries, the blocks of keys of which it sees any."""
    last_viewer = (ends.reshape(-1, block).max(1) - 1) // block
    numbers = np.arange(len(last_viewer))
    return ((numbers <= numbers[:, None]) & (numbers[:, None] <= last_viewer)).sum(1)


def shard_visits(ends: np.ndarray, block: int, shards: int, dealt: bool) -> np.ndarray:
    """Count the blocks that each context shard of a row visits, with its own queries or with those dealt to it."""
    visits = visited_blocks(ends, block)
    if not dealt:
        return visits.reshape(shards, -1).sum(1)
    from trainer_jax.balancing import deal_blocks  # With `--contiguous`, this file also counts releases that lack it.

    return visits[deal_blocks(ends, np.arange(0, len(ends), block), block, None, shards)].sum(1)


def report_rows(items: Sequence[Item], devices: int, width: int) -> None:
    began = time.process_time()
    batches = microbatches(items, devices, width)
    seconds = time.process_time() - began
    counts = count_rows(batches)
    print(f"{devices} devices: {len(batches)} micro-batches, packed in {seconds:.2f} s of CPU time")
    print(f"  {counts.widths.sum():,} columns, {counts.tokens.sum():,} tokens, {counts.pairs.sum():,} pairs")
    print(f"  attention alone: slowest row over the mean {slowest_over_mean(counts.pairs):.3f}")
    for name, (per_token, per_pair) in MODELS.items():
        for label, columns in {"without": counts.tokens, "with": counts.widths}.items():
            work = per_token * columns + per_pair * counts.pairs
            total, slowest = work.sum() / 1e12, work.max(1).sum() / 1e12
            print(f"  {name}, {label} padding: {slowest_over_mean(work):.3f};", end=" ")
            print(f"{total:.0f} TFLOP in all, {slowest:.1f} in the slowest rows")


def report_shards(name: str, rows: Sequence[np.ndarray], shards: int, dealt: bool) -> None:
    for block in BLOCKS:
        visits = np.array([shard_visits(ends, block, shards, dealt) for ends in rows])
        print(f"{name}, blocks of {block}: slowest of {shards} shards over the mean", end=" ")
        print(f"{slowest_over_mean(visits):.3f}; {visits.sum():,} visits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=64, help="The number of groups, each with 8 responses.")
    parser.add_argument("--width", type=int, default=16384, help="The usual width of a row, in tokens.")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 8, 64], help="The rows of a micro-batch.")
    parser.add_argument("--shards", type=int, default=8, help="The context shards of a row.")
    parser.add_argument("--contiguous", action="store_true", help="Leave each shard its own queries.")
    flags = parser.parse_args()
    if flags.width % (4 * flags.shards * max(BLOCKS)):
        parser.error(f"A quarter of --width must be a multiple of --shards x {max(BLOCKS)}.")
    items = items_of(uneven_responses(flags.groups))
    for devices in flags.devices:
        report_rows(items, devices, flags.width)
    uneven = [batch.ends[0] for batch in microbatches(items, 1, flags.width)]
    report_shards("uneven", uneven, flags.shards, not flags.contiguous)
    report_shards("one sequence", [np.full(flags.width, flags.width)], flags.shards, not flags.contiguous)


if __name__ == "__main__":
    main()
