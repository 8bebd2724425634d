"""The per-token losses, and the importance weights that correct for the mismatch between trainer and sampler.

The losses' inputs are zeroed at masked tokens, so those cannot cause an overflow.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from trainer_jax.engine.gradient import Loss
from trainer_jax.model.kinds.router import balance

# The key, in `loss_inputs`, of how many tokens of the whole minibatch go to each expert.
EXPERT_LOAD = "expert_load"

PerToken = Float[Array, "rows tokens"]
# Each token's loss, and whether clipping has removed or capped its gradient.
Clipped = tuple[PerToken, Bool[Array, "rows tokens"]]


class Tokens(NamedTuple):
    """The input of a token loss, built-in or a plugin. Only `log_probs` and `entropy` have a gradient."""

    log_probs: PerToken
    old_log_probs: PerToken
    """The denominator of the ratio. These are the sampler's logprobs, unless the old policy is recomputed."""
    sampler_log_probs: PerToken
    advantages: PerToken
    entropy: PerToken
    episode_log_ratio: PerToken | None
    """The mean log ratio of the token's episode. It is None unless the loss is `episode_clip`."""

    @property
    def ratio(self) -> PerToken:
        return _bounded_exp(self.log_probs - self.old_log_probs)


def _bounded_exp(x: PerToken) -> PerToken:
    # An infinite value would make the gradient NaN even where the loss does not use it.
    return jnp.exp(jnp.minimum(x, 20))


def _clipped_surrogate(ratio: PerToken, advantages: PerToken, settings: Any) -> Clipped:
    bound = jnp.where(advantages > 0, 1 + settings.clip_high, 1 - settings.clip_low)
    clipped = jnp.sign(advantages) * (ratio - bound) > 0
    return -advantages * jnp.where(clipped, bound, ratio), clipped


def clip(tokens: Tokens, settings: Any) -> Clipped:
    """Compute PPO's loss: `-min(ratio * A, clip(ratio) * A)`."""
    return _clipped_surrogate(tokens.ratio, tokens.advantages, settings)


def episode_clip(tokens: Tokens, settings: Any) -> Clipped:
    """Compute GSPO's loss, which is PPO's with the geometric mean of the episode's ratios.

    Every token gets the episode's ratio as its value, but the gradient of its own logprob. Averaging over the
    episode's tokens then gives GSPO's loss and gradient.
    """
    assert tokens.episode_log_ratio is not None
    log_ratio = tokens.episode_log_ratio + (tokens.log_probs - stop_gradient(tokens.log_probs))
    return _clipped_surrogate(_bounded_exp(log_ratio), tokens.advantages, settings)


def _weighted_within(tokens: Tokens, low: float, high: float) -> Clipped:
    weight = stop_gradient(jnp.clip(tokens.ratio, low, high))
    return -weight * tokens.advantages * tokens.log_probs, (tokens.ratio < low) | (tokens.ratio > high)


def weighted(tokens: Tokens, settings: Any) -> Clipped:
    """Compute CISPO's loss: `-stop_gradient(clip(ratio)) * A * log p`. A clipped token keeps a gradient."""
    return _weighted_within(tokens, 1 - settings.clip_low, settings.max_ratio)


def trust_region(tokens: Tokens, settings: Any) -> Clipped:
    """Compute DPPO's loss, which is CISPO's with a token masked when `sign(A) * (p - p_sampler) > max_shift`."""
    shift = jnp.sign(tokens.advantages) * (jnp.exp(tokens.log_probs) - jnp.exp(tokens.sampler_log_probs))
    losses, _ = _weighted_within(tokens, 0, settings.max_ratio)
    return jnp.where(shift > settings.max_shift, 0, losses), shift > settings.max_shift


def cross_entropy(tokens: Tokens, settings: Any) -> PerToken:
    """Compute the supervised loss, weighted by the advantage: `-A * log p`."""
    return -tokens.advantages * tokens.log_probs


TokenLoss = Callable[[Tokens, Any], "Clipped | PerToken"]
# The head applies these to a few tokens at a time, so no token's loss may depend on another token.
LOSSES: dict[str, TokenLoss] = {
    loss.__name__: loss for loss in (clip, episode_clip, weighted, trust_region, cross_entropy)
}

# Each estimates KL(p, q) from `log q - log p` of a token that was drawn from p.
KL_ESTIMATORS: dict[str, Callable[[PerToken], PerToken]] = {
    "k1": lambda log_ratio: -log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: _bounded_exp(log_ratio) - 1 - jnp.minimum(log_ratio, 20),
}


def _correction(tokens: Tokens, settings: Any) -> PerToken:
    """Return the weight `p_old / p_sampler`, truncated or masked, that corrects for the sampler's mismatch."""
    weight = _bounded_exp(tokens.old_log_probs - tokens.sampler_log_probs)
    if settings.correction == "masked":
        return jnp.where((settings.correction_low <= weight) & (weight <= settings.correction_high), weight, 0)
    return jnp.minimum(weight, settings.correction_high)


def policy_terms(
    loss: TokenLoss, settings: Any, scores: tuple[PerToken, PerToken], columns: Mapping[str, PerToken]
) -> dict[str, PerToken]:
    """Return each token's `loss`, and the terms whose sums become metrics."""
    log_probs, entropy = (jnp.where(columns["mask"] > 0, score, 0) for score in scores)
    sampler = columns["sampler"]
    old = sampler if settings.correction == "none" else columns["old"]
    advantages = columns["advantage"]
    if settings.kl_weight:
        kl = KL_ESTIMATORS[settings.kl_estimator](columns["reference"] - log_probs)
        # As a term of the loss, k1 would have the gradient of `log_probs`, whose expectation is zero. As a penalty
        # on the advantage it has E[k1 * grad(log_probs)], which is the gradient of the KL.
        if settings.kl_estimator == "k1":
            advantages = advantages - settings.kl_weight * stop_gradient(kl)
    tokens = Tokens(log_probs, old, sampler, advantages, entropy, columns.get("episode_log_ratio"))
    result = loss(tokens, settings)
    losses, clipped = result if isinstance(result, tuple) else (result, jnp.zeros_like(log_probs))
    if jnp.shape(losses) != log_probs.shape:
        raise ValueError(f"A loss must have a value for each token, not the shape {jnp.shape(losses)}.")
    terms = {
        "loss": losses if settings.correction == "none" else losses * _correction(tokens, settings),
        "clip_fraction": clipped,
        "entropy": entropy,
        "unsampled_entropy": entropy * (1 - columns["sampled"]),
        "sampler_kl": KL_ESTIMATORS["k3"](log_probs - sampler),
        "logprob_gap": jnp.abs(log_probs - sampler) * columns["sampled"],
    }
    if settings.is_supervised:
        terms["log_probs"] = log_probs
    if settings.kl_weight:
        terms["kl"] = kl
        if settings.kl_estimator != "k1":
            terms["loss"] += settings.kl_weight * kl
    if settings.entropy_weight:
        terms["loss"] -= settings.entropy_weight * entropy
    return terms


def summed_terms(
    loss: TokenLoss, settings: Any, scores: tuple[PerToken, PerToken], columns: Mapping[str, PerToken]
) -> dict[str, PerToken]:
    """Return each token's `loss` and `log_probs`. Where no sampler gave a logprob, the current weights stand in."""
    log_probs, _ = scores
    sampler = jnp.where(columns["sampled"] > 0, columns["sampler"], stop_gradient(log_probs))
    terms = policy_terms(loss, settings, scores, {**columns, "sampler": sampler})
    return {"loss": terms["loss"], "log_probs": log_probs}


def critic_terms(settings: Any, scores: tuple[PerToken], columns: Mapping[str, PerToken]) -> dict[str, PerToken]:
    """Return each token's clipped value loss, as in PPO, and its value."""
    [values] = scores
    old_values, returns = columns["value"], columns["return"]
    clipped_values = jnp.clip(values, old_values - settings.value_clip, old_values + settings.value_clip)
    unclipped = (values - returns) ** 2
    clipped = (clipped_values - returns) ** 2
    return {"loss": jnp.where(clipped > unclipped, clipped, unclipped) / 2, "value": values}


def policy_loss(settings: Any, plugin: TokenLoss | None = None) -> Loss:
    """Return the policy's whole loss for the engine. `plugin` replaces the algorithm's token loss."""

    def batch_term(sums: Mapping[str, Array], inputs: Mapping[str, Array]) -> Array:
        term = jnp.zeros(())
        if settings.balance_weight:
            term += settings.balance_weight * balance(inputs[EXPERT_LOAD], sums["mass"])
        if settings.mtp_weight:
            term += settings.mtp_weight * sums["mtp_weighted_loss"]
        return term

    return Loss(
        partial(policy_terms, plugin or LOSSES[settings.loss], settings),
        batch_term=batch_term if settings.balance_weight or settings.mtp_weight else None,
        differentiates_entropy=bool(settings.entropy_weight or plugin),
        returned_terms=("log_probs",) if settings.is_supervised else ("logprob_gap",),
        is_elementwise=plugin is None,
    )


def summed_loss(settings: Any, plugin: TokenLoss | None = None) -> Loss:
    """Return a loss for the engine that also gives each token's logprob. `plugin` replaces `settings.loss`."""
    return Loss(
        partial(summed_terms, plugin or LOSSES[settings.loss], settings),
        differentiates_entropy=bool(settings.entropy_weight or plugin),
        returned_terms=("log_probs",),
        is_elementwise=plugin is None,
    )


def critic_loss(settings: Any) -> Loss:
    """Return the critic's loss for the engine."""
    return Loss(partial(critic_terms, settings))
