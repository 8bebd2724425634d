"""Chooses each token's experts and their gates, and measures the experts' load."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Bool, Float, Int

from bridge.models.experts import Experts

# The backward pass always keeps the array of this name. Computed again, a near tie could be rounded the other way.
CHOICE = "chosen_experts"
SCORING = {"softmax": jax.nn.log_softmax, "sigmoid": jax.nn.log_sigmoid}


class Routes(NamedTuple):
    chosen: Int[Array, "rows tokens per_token"]
    gates: Float[Array, "rows tokens per_token"]
    probabilities: Float[Array, "rows tokens experts"]
    replayed: Bool[Array, "rows tokens"]
    """Whether the token went to the experts that the sampler had chosen."""
    overruled: Bool[Array, "rows tokens"]
    """Whether this router would have chosen other experts for it."""


def _choose(scores: Float[Array, "... experts"], experts: Experts) -> Int[Array, "... per_token"]:
    if experts.groups_kept < experts.groups:
        grouped = scores.reshape(*scores.shape[:-1], experts.groups, -1)
        best_two, _ = jax.lax.top_k(grouped, 2)
        _, best_groups = jax.lax.top_k(best_two.sum(-1), experts.groups_kept)
        kept = (best_groups[..., None] == jnp.arange(experts.groups)).any(-2)
        scores = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
    return jax.lax.top_k(scores, experts.per_token)[1]


def route(
    logits: Float[Array, "rows tokens experts"],
    bias: Float[Array, "experts"] | None,
    sampler_choice: Int[Array, "rows tokens per_token"],
    experts: Experts,
) -> Routes:
    """Route each token as the sampler did, unless `sampler_choice` is negative. The gates are always this router's."""
    log_scores = SCORING[experts.scoring](logits)
    own_choice = _choose(jax.lax.stop_gradient(logits if bias is None else jnp.exp(log_scores) + bias), experts)
    replayed = sampler_choice[..., 0] >= 0
    chosen = checkpoint_name(jnp.where(replayed[..., None], sampler_choice, own_choice), CHOICE)
    # Work in logarithms: the scores of experts that only the sampler would choose may all round to zero.
    log_gates = jnp.take_along_axis(log_scores, chosen, -1)
    gates = experts.scale * (jax.nn.softmax(log_gates) if experts.normalise else jnp.exp(log_gates))
    agreed = (own_choice[..., None] == chosen[..., None, :]).any(-1).all(-1)
    return Routes(chosen, gates, jax.nn.softmax(log_scores), replayed, ~agreed)


def usage(routes: Routes, mask: Float[Array, "rows tokens"], weight: Float[Array, "rows tokens"]) -> dict[str, Array]:
    """Sum one layer's routing statistics over the trained tokens.

    `load` counts each expert's tokens. `mass` sums each expert's probability times the token's `weight` in the loss.
    """
    sent = (routes.chosen[..., None] == jnp.arange(routes.probabilities.shape[-1])).any(-2)
    return {
        "load": (sent * mask[..., None]).sum((0, 1)),
        "mass": (routes.probabilities * weight[..., None]).sum((0, 1)),
        "routed": mask.sum(),
        "replayed": (routes.replayed * mask).sum(),
        "overruled": (routes.overruled * mask).sum(),
    }


def balance(load: Float[Array, "layers experts"], mass: Float[Array, "layers experts"]) -> Array:
    """Compute the load-balancing loss of Switch Transformer, which is 1 for an even load.

    If `load` is that of the whole batch, the losses of its micro-batches add up to the batch's.
    """
    return (load.shape[-1] * load / load.sum(-1, keepdims=True) * mass).sum(-1).mean()
