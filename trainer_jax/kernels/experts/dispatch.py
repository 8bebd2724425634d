"""Sends tokens to the devices that hold their experts, and adds up what comes back. This runs inside `shard_map`."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bridge.models.experts import exchanged_tokens

Carry = TypeVar("Carry")


def take_rows(x: Array, places: Array, fill: int = 0) -> Array:
    """Take rows out of `x`. A place that is out of bounds gives a row of `fill`."""
    return x.at[places].get(mode="fill", fill_value=fill)


def add_rows(total: Array, places: Array, rows: Array) -> Array:
    """Add rows to `total`. A place that is out of bounds is skipped."""
    return total.at[places].add(rows.astype(total.dtype), mode="drop")


class NoExchange:
    """The round of a device that has all experts. A CPU would run a collective of one device as a copy."""

    def send(self, x: Array, fill: int = 0) -> Array:
        return x

    def add_returned(self, total: Array, results: Array) -> Array:
        return total + results


class AllGather:
    """A round in which every device along the `expert` axis gets every token."""

    def send(self, x: Array, fill: int = 0) -> Array:
        return jax.lax.all_gather(x, "expert", tiled=True)

    def add_returned(self, total: Array, results: Array) -> Array:
        return total + jax.lax.psum_scatter(results, "expert", tiled=True)


class AllToAll(NamedTuple):
    """A round in which each device gets only tokens that chose one of its experts, and each of them once."""

    tokens: Int[Array, "slots"]
    """The token in each slot, with the same number of slots for each receiver. That of a free slot is out of bounds."""

    def send(self, x: Array, fill: int = 0) -> Array:
        """Return the rows that arrive from all devices. A free slot holds `fill`."""
        return jax.lax.all_to_all(take_rows(x, self.tokens, fill), "expert", 0, 0, tiled=True)

    def add_returned(self, total: Array, results: Array) -> Array:
        """Send back a result for each row that arrived, and add those that come back to their tokens' `total`."""
        return add_rows(total, self.tokens, jax.lax.all_to_all(results, "expert", 0, 0, tiled=True))


Round = NoExchange | AllGather | AllToAll


def over_rounds(
    chosen: Int[Array, "tokens per_token"], experts: int, add: Callable[[Round, Carry], Carry], sums: Carry
) -> Carry:
    """Update `sums` with as many rounds as it takes to bring each token to its experts. A device has `experts`."""
    tokens, per_token = chosen.shape
    devices = jax.lax.axis_size("expert")
    slots = exchanged_tokens(tokens, per_token, devices)
    if slots == tokens:
        return add(AllGather() if devices > 1 else NoExchange(), sums)

    is_wanted = (chosen // experts == jnp.arange(devices)[:, None, None]).any(-1)
    queues = jnp.sort(jnp.where(is_wanted, jnp.arange(tokens), tokens))
    queues = jnp.pad(queues, ((0, 0), (0, -tokens % slots)), constant_values=tokens).reshape(devices, -1, slots)
    # Devices that run one program must start the same collectives, so all of them take the same number of rounds.
    longest = jax.lax.pmax(is_wanted.sum(1).max(), ("data", "fsdp", "context", "tensor", "expert"))

    def add_round(number: Array, sums: Carry) -> Carry:
        return add(AllToAll(queues[:, number].ravel()), sums)

    return jax.lax.fori_loop(0, -(-longest // slots), add_round, sums)
