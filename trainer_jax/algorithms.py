"""Each algorithm is a row: an advantage, a token loss and a normalisation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Tokens = Float[Array, "rows tokens"]


def centred(rewards: Float[np.ndarray, "group"]) -> Float[np.ndarray, "group"]:
    # Shifting first makes equal rewards exactly zero. The mean of eight times 0.35 is not 0.35.
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()


def standardised(rewards: Float[np.ndarray, "group"]) -> Float[np.ndarray, "group"]:
    spread = centred(rewards).std(ddof=1) if len(rewards) > 1 else 0
    return centred(rewards) / (spread + 1e-6)


def _ratio(log_probs: Tokens, sampler_log_probs: Tokens) -> Tokens:
    # An infinite ratio would make the gradient NaN even where the loss does not use it.
    return jnp.exp(jnp.minimum(log_probs - sampler_log_probs, 20))


def clipped_loss(log_probs: Tokens, sampler_log_probs: Tokens, advantages: Tokens) -> Tokens:
    """PPO's pessimistic clip."""
    ratio = _ratio(log_probs, sampler_log_probs)
    return -advantages * jnp.where(advantages > 0, jnp.minimum(ratio, 1.2), jnp.maximum(ratio, 0.8))


def trust_region_loss(log_probs: Tokens, sampler_log_probs: Tokens, advantages: Tokens) -> Tokens:
    """Importance-weighted REINFORCE, without the tokens whose probability has already moved far enough."""
    weight = jax.lax.stop_gradient(jnp.minimum(_ratio(log_probs, sampler_log_probs), 20))
    moved = jnp.sign(advantages) * (jnp.exp(log_probs) - jnp.exp(sampler_log_probs))
    return jnp.where(moved > 0.2, 0, -weight * advantages * log_probs)


def mean_of_episodes(tokens: Int[np.ndarray, "episodes"]) -> Float[np.ndarray, "episodes"]:
    return 1 / (tokens * len(tokens))


def mean_of_tokens(tokens: Int[np.ndarray, "episodes"]) -> Float[np.ndarray, "episodes"]:
    return np.ones(len(tokens)) / tokens.sum()


class Algorithm(NamedTuple):
    advantage: Callable[[np.ndarray], np.ndarray]  # From the rewards of one group's episodes.
    token_loss: Callable[[Tokens, Tokens, Tokens], Tokens]
    # From each episode's number of trained tokens, the weight of one of them in the step's loss. Fixing the weights
    # before packing is what makes the gradient the same for any split over micro-batches and devices.
    normalisation: Callable[[np.ndarray], np.ndarray]


ALGORITHMS = {
    "grpo": Algorithm(standardised, clipped_loss, mean_of_episodes),
    "dppo": Algorithm(centred, trust_region_loss, mean_of_tokens),
}
