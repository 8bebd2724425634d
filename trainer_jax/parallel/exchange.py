"""Moves a row's blocks to the context shards that they were dealt to, and back. This runs inside `shard_map`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int


class Route(NamedTuple):
    """One device's part in an all-to-all, in which it sends the same number of blocks to every device."""

    sent: Int[Array, "slots"]
    """Which of its blocks fills each slot. A slot that is not needed holds any block."""
    taken: Int[Array, "blocks"]
    """Which of the slots that arrive it keeps, in order."""


def routes(dealt: Int[Array, "devices rounds"]) -> tuple[Route, Route]:
    """Return this device's route to the layout that `deal_blocks` gave, and its route back to the row's own order.

    Each device gets one block of each round. So a sender needs one slot to each device for each round that it is in.
    """
    devices, rounds = dealt.shape
    here = jax.lax.axis_index("context")
    first_rounds = [device * rounds // devices for device in range(devices)]
    last_rounds = [((device + 1) * rounds - 1) // devices for device in range(devices)]
    slots = max(last - first + 1 for first, last in zip(first_rounds, last_rounds, strict=True))
    first_round = jnp.array(first_rounds)
    round_in_slot = jnp.minimum(first_round[:, None] + jnp.arange(slots), rounds - 1)

    sent = jnp.clip(dealt[:, round_in_slot[here]] - here * rounds, 0, rounds - 1)
    senders = dealt[here] // rounds
    out = Route(sent.ravel(), senders * slots + jnp.arange(rounds) - first_round[senders])

    own = here * rounds + jnp.arange(rounds)
    receivers = jnp.argsort(dealt.ravel())[own] // rounds
    back = Route(round_in_slot.ravel(), receivers * slots + own // devices - first_round[here])
    return out, back


def _send(x: Array, route: Route) -> Array:
    blocks = x.reshape(len(route.taken), -1, *x.shape[1:])
    arrived = jax.lax.all_to_all(blocks[route.sent], "context", 0, 0, tiled=True)
    return arrived[route.taken].reshape(x.shape)


@jax.custom_vjp
def exchange(x: Array, route: Route, inverse: Route) -> Array:
    """Send the blocks of `x`'s first axis along `route`. Its gradient takes `inverse`, and so needs no scatter."""
    return _send(x, route)


exchange.defvjp(
    lambda x, route, inverse: (_send(x, route), inverse),
    lambda inverse, gradient: (_send(gradient, inverse), None, None),
)
