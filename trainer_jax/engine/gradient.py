"""What a loss is to the engine, and the traced functions that give one micro-batch's loss and gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer_jax.model.head import TokenLoss
from trainer_jax.model.transformer import Scores
from trainer_jax.model.weights import Params, to_flat
from trainer_jax.packing import Microbatch

Arrays = Mapping[str, Array]
# Takes the trained and frozen weights, a micro-batch, whether the entropy needs a gradient, and a loss for the head.
Score = Callable[[Any, Any, Microbatch, bool, TokenLoss | None], Scores]


@dataclass(frozen=True)
class Loss:
    """What `Engine.forward_backward` differentiates. Losses with the same fields share one compiled program."""

    token_terms: Callable[[Any, Arrays], dict[str, Array]]
    """Takes the model's `Scores.by_token` and the micro-batch's columns, and returns arrays of [rows, tokens].

    The one named "loss" is multiplied by the column "weight", if there is one. Each is summed over the trained tokens.
    """

    batch_term: Callable[[Arrays, Arrays], Array] | None = None
    """Takes the model's `Scores.sums` and the call's `loss_inputs`, and returns a number to add to the loss."""

    differentiates_entropy: bool = False
    """Whether the loss needs the entropy's gradient, which makes the backward pass slower."""

    returned_terms: tuple[str, ...] = ()
    """The terms that the caller wants for each token, besides their sums."""

    is_elementwise: bool = False
    """Whether a token's terms depend on that token alone, in arrays of any shape. The head is then faster."""

    def weighted_terms(self, scores: Any, columns: Arrays) -> dict[str, Array]:
        terms = self.token_terms(scores, columns)
        return terms | {"loss": terms["loss"] * columns.get("weight", 1)}


class MicrobatchTerms(NamedTuple):
    sums: dict[str, Array]
    by_token: dict[str, Array]


def loss_terms(
    score: Score,
    loss: Loss,
    trained: Any,
    frozen: Any,
    loss_inputs: Arrays,
    batch: Microbatch,
    in_head: TokenLoss | None = None,
) -> MicrobatchTerms:
    """Return the terms of the micro-batch's loss. Given `in_head`, the head sums that as the term "loss"."""
    is_trained = batch.columns["mask"] > 0
    scores = score(trained, frozen, batch, loss.differentiates_entropy, in_head)
    terms = loss.weighted_terms(scores.by_token, batch.columns)
    terms = {name: jnp.where(is_trained, values, 0) for name, values in terms.items()}
    sums = {name: values.sum(dtype=jnp.float32) for name, values in terms.items()} | dict(scores.sums)
    if loss.batch_term:
        sums["loss"] += loss.batch_term(scores.sums, loss_inputs)
    return MicrobatchTerms(sums, {name: terms[name] for name in loss.returned_terms})


def add_gradient(
    score: Score, loss: Loss, trained: Any, frozen: Any, gradient: Params, loss_inputs: Arrays, batch: Microbatch
) -> tuple[Params, MicrobatchTerms]:
    """Return `gradient` plus the gradient of the micro-batch's loss, and the loss's terms."""

    def token_loss(scores: Any, columns: Arrays) -> Array:
        return loss.weighted_terms(scores, columns)["loss"]

    def evaluate(trained: Any) -> tuple[Array, MicrobatchTerms]:
        terms = loss_terms(
            score, loss, trained, frozen, loss_inputs, batch, token_loss if loss.is_elementwise else None
        )
        return terms.sums["loss"], terms

    added, terms = jax.grad(evaluate, has_aux=True)(trained)
    return jax.tree.map(jnp.add, gradient, to_flat(added)), terms
