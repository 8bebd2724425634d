"""The two compiled halves of a step: add up the gradient, then apply it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from bridge.names import Parameter
from trainer_jax.algorithms import Algorithm
from trainer_jax.decoder import Decoder, Params
from trainer_jax.packing import Microbatch
from trainer_jax.settings import TrainerSettings


class Totals(NamedTuple):
    """Sums over the micro-batches so far."""

    gradient: Params
    loss: Float[Array, ""]
    gap: Float[Array, ""]  # Of the absolute differences from the sampler's logprobs.
    compared: Float[Array, ""]  # How many tokens came with those.


def accumulate(
    decoder: Callable[[Params], Decoder],
    algorithm: Algorithm,
    temperature: float,
    params: Params,
    totals: Totals,
    batch: Microbatch,
) -> Totals:
    known = batch.sampled != 0

    def loss_of(params: Params) -> tuple[Array, Array]:
        model = decoder(params)
        hidden = model(batch.tokens, batch.positions, batch.segments, batch.branches)
        log_probs = jnp.where(batch.weights > 0, model.log_probs(hidden, batch.targets, temperature), 0)
        sampler_log_probs = jnp.where(known, batch.sampler_log_probs, jax.lax.stop_gradient(log_probs))
        losses = algorithm.token_loss(log_probs, sampler_log_probs, batch.advantages)
        return (losses * batch.weights).sum(), jnp.abs(log_probs - sampler_log_probs).sum()

    (loss, gap), gradient = jax.value_and_grad(loss_of, has_aux=True)(params)
    return jax.tree.map(jnp.add, totals, Totals(gradient, loss, gap, known.sum(dtype=jnp.float32)))


def make_optimizer(settings: TrainerSettings, table: list[Parameter]) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.max_grad_norm),
        optax.adamw(
            settings.learning_rate,
            settings.adam_beta1,
            settings.adam_beta2,
            settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            mask={row.name: len(row.axes) - row.stacked > 1 for row in table},
        ),
    )


def update(optimizer: optax.GradientTransformation, params: Params, state: Any, gradient: Params) -> tuple[Params, Any]:
    changes, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, changes), state
