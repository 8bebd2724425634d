"""The engine's verbs, with losses and data that have nothing to do with RL."""

from contextlib import contextmanager

import jax
import numpy as np
import pytest
import torch

from tests.support import models
from tests.support.algorithm_formulas import TEMPERATURE, assert_same, by_tensor, gradient_of
from tests.support.gradients import take_gradient
from trainer_jax.engine.gradient import Loss
from trainer_jax.packing import Item


def cross_entropy(scores, columns):
    return {"loss": -scores[0], "log_probs": scores[0]}


def squared(scores, columns):
    return {"loss": scores[0] ** 2}


CROSS_ENTROPY = Loss(cross_entropy, returned_terms=("log_probs",))


def item(length):
    """Return a sequence of one prompt token and `length` trained tokens."""
    return Item(list(range(length + 1)), {"mask": np.ones(length)})


@contextmanager
def compilations():
    """Yield a list that grows with each program that is compiled, or read from the cache on disk."""
    events = []

    def note(event, *_, **__):
        if event.endswith("/backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(scope="module")
def engine(make_trainer):
    """No test may update its weights, or leave it a gradient."""
    return make_trainer(tokens_per_microbatch=8).policy


def test_the_gradients_of_several_calls_with_different_losses_add_up(tiny, engine):
    model = models.reference(tiny())
    log_probs = {n: models.response_log_probs(model, item(n).tokens, n, TEMPERATURE) for n in (3, 5, 7)}
    first = engine.forward_backward([item(3), item(7)], CROSS_ENTROPY)
    second = engine.forward_backward([item(5)], Loss(squared))
    gradient = take_gradient(engine)

    losses = -log_probs[3].sum() - log_probs[7].sum(), torch.square(log_probs[5]).sum()
    assert [first.sums["loss"], second.sums["loss"]] == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    for ours, length in zip(first.by_token["log_probs"], (3, 7), strict=True):
        np.testing.assert_allclose(ours, log_probs[length].detach(), atol=1e-5)
    assert_same(by_tensor(gradient, tiny()), gradient_of(sum(losses), model))


def test_a_loss_is_compiled_once_however_often_it_is_made_and_passed(engine):
    for loss in (CROSS_ENTROPY, Loss(squared)):
        engine.forward_backward([item(3)], loss)
    with compilations() as later:
        for loss in (CROSS_ENTROPY, Loss(squared)):
            engine.forward_backward([item(5)], loss)
    take_gradient(engine)
    assert later == []


def test_a_loss_that_is_not_finite_in_an_earlier_call_skips_the_update_and_is_then_forgotten(engine):
    before = jax.tree.map(np.array, engine.state)
    infinite = Loss(lambda scores, columns: {"loss": scores[0] + np.inf})  # Its gradient is finite.
    engine.forward_backward([item(3)], infinite)
    engine.forward_backward([item(3)], CROSS_ENTROPY)
    update = engine.optim_step(learning_rate=0.1)
    assert update.skipped
    assert 0 < update.grad_norm < np.inf
    jax.tree.map(np.testing.assert_array_equal, engine.state, before)
    assert engine.optim_step(None) == (0, False)


def test_after_compiling_ahead_a_row_of_a_new_width_compiles_nothing(make_trainer):
    engine = make_trainer(tokens_per_microbatch=8, options={"compile_ahead": True, "longest": 10}).policy
    with compilations() as first:
        engine.forward_backward([item(3)], CROSS_ENTROPY)
    with compilations() as later:
        result = engine.forward_backward([item(9)], CROSS_ENTROPY)
    assert (len(first) >= 2, later) == (True, [])
    assert result.sums["loss"] > 0


def test_forward_starts_each_micro_batch_before_it_waits_for_the_one_before(make_trainer):
    policy, events = make_trainer(tokens_per_microbatch=8).policy, []

    class Pending:
        """Stands for scores that a device is still computing."""

        def __init__(self, params, frozen, batch, carry):
            self.number, self.scores = sum(kind == "start" for kind, _ in events), np.asarray(batch.targets)
            events.append(("start", self.number))

        def block_until_ready(self):
            events.append(("wait", self.number))

        def __array__(self, *_, **__):
            self.block_until_ready()
            return self.scores

    policy._pipeline.last._program = lambda *_, **__: Pending
    scores = policy.forward([Item([1] + [token] * 8, {"mask": np.ones(8)}) for token in range(4)])
    assert [own.tolist() for own in scores] == [[token] * 8 for token in range(4)]
    assert all(events.index(("start", n + 1)) < events.index(("wait", n)) for n in range(3))
    assert events.index(("wait", 0)) < events.index(("start", 3))  # Nor does it queue the whole step.
