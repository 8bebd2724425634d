"""What a loss is to the engine, and the traced functions that give one micro-batch's loss and gradient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from trainer_jax.model.head import TokenLoss
from trainer_jax.model.transformer import Carry, Scores
from trainer_jax.model.weights import Params, to_flat
from trainer_jax.packing import Microbatch

Arrays = Mapping[str, Array]
# Takes the trained and frozen weights, a micro-batch, and its carry from an earlier pipeline stage if there is one.
# It may also take whether the entropy needs a gradient, and a loss for the head.
Score = Callable[..., Scores]
Saved = list[Array | None]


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


def first_scores(score: Score, *inputs: Any) -> Array:
    """Return each token's logprob, or its value if the model is a critic."""
    return score(*inputs).by_token[0]


def expert_load(score: Score, *inputs: Any) -> Array:
    """Count the trained tokens that go to each expert of each sparse layer."""
    return score(*inputs).sums["load"]


def loss_terms(
    score: Score,
    loss: Loss,
    trained: Any,
    frozen: Any,
    batch: Microbatch,
    carry: Carry | None,
    loss_inputs: Arrays | None = None,
    in_head: TokenLoss | None = None,
) -> MicrobatchTerms:
    """Return the terms of the micro-batch's loss. Given `in_head`, the head sums that as the term "loss"."""
    is_trained = batch.columns["mask"] > 0
    scores = score(trained, frozen, batch, carry, loss.differentiates_entropy, in_head)
    terms = loss.weighted_terms(scores.by_token, batch.columns)
    terms = {name: jnp.where(is_trained, values, 0) for name, values in terms.items()}
    sums = {name: values.sum(dtype=jnp.float32) for name, values in terms.items()} | dict(scores.sums)
    if loss.batch_term:
        sums["loss"] += loss.batch_term(scores.sums, loss_inputs or {})
    return MicrobatchTerms(sums, {name: terms[name] for name in loss.returned_terms})


def add_gradient(
    score: Score,
    loss: Loss,
    trained: Any,
    frozen: Any,
    gradient: Params,
    loss_inputs: Arrays,
    batch: Microbatch,
    carry: Carry | None,
) -> tuple[Params, Carry | None, MicrobatchTerms]:
    """Return `gradient` plus the gradient of the micro-batch's loss, the carry's gradient, and the loss's terms."""

    def token_loss(scores: Any, columns: Arrays) -> Array:
        return loss.weighted_terms(scores, columns)["loss"]

    def evaluate(trained: Any, carry: Carry | None) -> tuple[Array, MicrobatchTerms]:
        in_head = token_loss if loss.is_elementwise else None
        terms = loss_terms(score, loss, trained, frozen, batch, carry, loss_inputs, in_head)
        return terms.sums["loss"], terms

    (added, d_carry), terms = jax.grad(evaluate, argnums=(0, 1), has_aux=True)(trained, carry)
    return jax.tree.map(jnp.add, gradient, to_flat(added)), d_carry, terms


class TwoPasses:
    """Splits the gradient of a pipeline stage into a forward and a backward pass, to be compiled as two programs.

    The backward pass needs some arrays of the forward pass. Only those that depend on the micro-batch are saved. It
    makes the others again from the weights, since each micro-batch in flight would hold a copy of those.
    """

    def __init__(self, run_layers: Callable[[Any, Any, Microbatch, Carry | None], Carry]) -> None:
        def linearise(trained: Any, frozen: Any, batch: Microbatch, carry: Carry | None) -> Any:
            return jax.vjp(lambda trained, carry: run_layers(trained, frozen, batch, carry), trained, carry)

        self._linearise = jax.jit(linearise)  # Both passes then use one trace.

    def forward(self, trained: Any, frozen: Any, batch: Microbatch, carry: Carry | None) -> tuple[Carry, Saved]:
        """Return the stage's output, and the arrays to save."""
        output, pullback = self._linearise(trained, frozen, batch, carry)
        jaxpr = self._linearise.trace(trained, frozen, batch, carry).jaxpr
        varying = _computed_from(jaxpr, jaxpr.invars[len(jax.tree.leaves((trained, frozen))) :])
        variables = jaxpr.outvars[len(jax.tree.leaves(output)) :]
        needed = zip(jax.tree.leaves(pullback), variables, strict=True)
        return output, [array if id(variable) in varying else None for array, variable in needed]

    def backward(
        self,
        trained: Any,
        frozen: Any,
        gradient: Params,
        d_output: Carry,
        saved: Saved,
        batch: Microbatch,
        carry: Carry | None,
    ) -> tuple[Params, Carry | None]:
        """Return `gradient` plus the micro-batch's, and the carry's gradient."""
        # The compiler drops all of this forward pass that the saved arrays replace.
        _, pullback = self._linearise(trained, frozen, batch, carry)
        again, structure = jax.tree.flatten(pullback)
        needed = [new if old is None else old for old, new in zip(saved, again, strict=True)]
        added, d_carry = jax.tree.unflatten(structure, needed)(d_output)
        return jax.tree.map(jnp.add, gradient, to_flat(added)), d_carry


def _computed_from(jaxpr: Any, inputs: Sequence[Any]) -> set[int]:
    """Return the ids of the variables of a traced program that are computed from any of these `inputs`."""
    given = set(map(id, inputs))
    reached = set(given)
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return reached - given
