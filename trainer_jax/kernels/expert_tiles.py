"""Cuts a device's pairs of token and expert, which are sorted by expert, into the tiles that it multiplies."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bridge.models.experts import round_size, tile_sizes


class Load(NamedTuple):
    """The pairs that a device has to compute."""

    ends: Int[Array, "experts"]
    """Where the pairs of each of its experts end."""
    pairs: int
    """How many pairs there are on all `devices` together. This device may have all of them, or none."""
    devices: int


class Tiles(NamedTuple):
    """Tiles of one shape. Each has `rows` consecutive pairs, and computes those of `experts` consecutive experts."""

    rows: int
    experts: int
    used: Array
    """How many entries of `starts` and `first_experts` are tiles."""
    starts: Int[Array, "most"]
    first_experts: Int[Array, "most"]


Tiling = Callable[[Load], list[Tiles]]


def across_experts(load: Load) -> list[Tiles]:
    """Make tiles that span all experts, for a device with a ragged product. An even load needs one."""
    rows = round_size(load.pairs, load.devices)
    starts = jnp.arange(0, load.pairs, rows)
    return [Tiles(rows, len(load.ends), (starts < load.ends[-1]).sum(), starts, jnp.zeros_like(starts))]


def by_expert(platform: str, load: Load) -> list[Tiles]:
    """Make tiles of one expert each, for plain products.

    An expert's pairs fill tiles of the largest size, and the rest goes into the smallest tile that holds it.
    """
    experts = len(load.ends)
    sizes = tile_sizes(load.pairs, load.devices * experts, platform)
    step, largest = sizes[0], sizes[-1]
    pairs = jnp.diff(load.ends, prepend=0)
    full_tiles, rest = jnp.divmod(pairs + -pairs % step, largest)

    def listed(rows: int, counts: Array, starts: Array, most: int) -> Tiles:
        """List the tiles of each expert, which has `counts` of them from `starts` on."""
        numbers = jnp.arange(most)
        expert = (numbers[:, None] >= counts.cumsum()[:-1]).sum(-1)
        within_expert = numbers - (counts.cumsum() - counts)[expert]
        return Tiles(rows, 1, counts.sum(), starts[expert] + rows * within_expert, expert)

    starts = load.ends - pairs
    smaller = [listed(rows, (rest == rows).astype(int), starts + full_tiles * largest, experts) for rows in sizes[:-1]]
    return [listed(largest, full_tiles, starts, load.pairs // largest + experts), *smaller]


def tiling_for(platform: str) -> Tiling:
    """Choose the tiling. Outside a TPU, XLA's ragged product would multiply every row with every expert."""
    return across_experts if platform == "tpu" else partial(by_expert, platform)
