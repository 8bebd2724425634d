"""Cuts a device's pairs of token and expert, which are sorted by expert, into the tiles that it multiplies."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bridge.models.experts import grouped_tile_sizes, tile_sizes


class Load(NamedTuple):
    """The pairs that a device has to compute."""

    ends: Int[Array, "experts"]
    """Where the pairs of each of its experts end."""
    even: int
    """How many pairs it has under an even load."""
    most: int
    """How many it can have."""


class Tiles(NamedTuple):
    """Tiles of one shape. Each has `rows` consecutive pairs, and computes those of `experts` consecutive experts."""

    rows: int
    experts: int
    used: Array | int
    """How many entries of `starts` and `first_experts` are tiles."""
    starts: Int[Array, "most"]
    first_experts: Int[Array, "most"]


Tiling = Callable[[Load], list[Tiles]]


def across_experts(block: int, load: Load) -> list[Tiles]:
    """Make tiles of whole blocks that span all experts, for a grouped product.

    The first holds an even load and always runs, so it needs no loop. Smaller ones take what is left.
    """
    first, further = (rows + -rows % block for rows in grouped_tile_sizes(load.even, load.most))

    def listed(rows: int, used: Array | int, starts: Array) -> Tiles:
        return Tiles(rows, len(load.ends), used, starts, jnp.zeros_like(starts))

    tiles = [listed(first, 1, jnp.zeros(1, int))]
    if first < load.most:
        starts = jnp.arange(first, load.most, further)
        tiles.append(listed(further, (starts < load.ends[-1]).sum(), starts))
    return tiles


def by_expert(platform: str, load: Load) -> list[Tiles]:
    """Make tiles of one expert each, for plain products.

    An expert's pairs fill tiles of the largest size, and the rest goes into the smallest tile that holds it.
    """
    experts = len(load.ends)
    sizes = tile_sizes(load.even, experts, platform)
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
    return [listed(largest, full_tiles, starts, load.most // largest + experts), *smaller]
