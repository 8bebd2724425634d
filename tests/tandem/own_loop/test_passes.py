"""`forward` and `forward_backward`, against formulas in torch."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bridge.errors import UserError
from rollout import Sample
from tests.support import algorithm_formulas, models
from tests.support.algorithm_formulas import TEMPERATURE, assert_same, gradient_of
from tests.support.own_loop import pending_gradient, small_trainer
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow
ADVANTAGES = [0.5, -1.0, 2.0, -0.3, 0.0, 1.5]


@pytest.fixture(scope="module")
def shared(tiny):
    with small_trainer(tiny()) as trainer:
        yield trainer


@pytest.fixture
def trainer(shared):
    """It has the model's own weights, and no gradient."""
    yield shared
    shared.forward_backward([Sample(tokens=[1, 2], response_length=1)], weights=[0])
    shared.optim_step(learning_rate=0)


def log_probs_of(model, sample):
    values = models.response_log_probs(model, sample.tokens, sample.response_length, TEMPERATURE)
    return values * torch.tensor(sample.response_mask)


def with_advantages(samples):
    return [replace(sample, advantage=advantage) for sample, advantage in zip(samples, ADVANTAGES, strict=True)]


def episodes_of(model, samples):
    return [algorithm_formulas.Episode(model, [replace(sample, reward=0.0)]) for sample in samples]


def test_cross_entropy_is_summed_and_weighted_and_its_gradient_adds_up_over_calls(trainer, samples, reference, tiny):
    samples[0].advantage = -2.5
    samples[1].rollout_log_probs = samples[1].loss_mask = None
    samples[4].loss_mask[-2:] = [0, 0]
    expected = [log_probs_of(reference, sample) for sample in samples]
    losses = [-factor * each.sum() for factor, each in zip([-2.5, 1, 1, 1, 3, 0.5], expected, strict=True)]

    first = trainer.forward_backward(samples[:3], loss="cross_entropy")
    looked = trainer.forward(samples[3:], weights=[1, 3, 0.5])
    second = trainer.forward_backward(samples[3:], weights=[1, 3, 0.5])

    assert first.loss == pytest.approx(sum(losses[:3]).item(), rel=1e-4)
    assert [looked.loss, second.loss] == pytest.approx([sum(losses[3:]).item()] * 2, rel=1e-4)
    for ours, theirs in zip(
        first.log_probs + second.log_probs + looked.log_probs, expected + expected[3:], strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    gradient = gradient_of(sum(losses), reference)
    assert_same(pending_gradient(trainer, tiny()), gradient)
    norm = np.sqrt(sum(np.square(each).sum() for each in gradient.values()))
    assert norm > 10  # Far above the norm that it is clipped to.
    assert trainer.optim_step(learning_rate=0).grad_norm == pytest.approx(norm, rel=1e-4)


FORMULAS = {
    "clip": lambda e, a: algorithm_formulas.clip(e.ratio, a),
    "episode_clip": lambda e, a: (
        algorithm_formulas.clip(e.ratio.log().mean().exp(), a, 1 - 3e-4, 1 + 4e-4) * len(e.ratio)
    ),
    "weighted": lambda e, a: -e.ratio.clamp(max=5).detach() * a * e.log_probs,
    "trust_region": algorithm_formulas.dppo,
}


@pytest.mark.parametrize("name", ["clip", "episode_clip", repeat("weighted"), repeat("trust_region")])
def test_an_rl_loss_is_its_formula_summed_over_tokens(trainer, samples, reference, tiny, name):
    episodes = episodes_of(reference, samples)
    episodes[2].sampler = episodes[2].log_probs.detach()  # A sample without logprobs is taken to be on-policy.
    episodes[2].ratio = (episodes[2].log_probs - episodes[2].sampler).exp()
    samples[2].rollout_log_probs = None
    expected = sum(FORMULAS[name](*pair).sum() for pair in zip(episodes, ADVANTAGES, strict=True))
    assert trainer.forward_backward(with_advantages(samples), name).loss == pytest.approx(expected.item(), rel=1e-3)
    assert_same(pending_gradient(trainer, tiny()), gradient_of(expected, reference))


def test_a_function_is_differentiated_through_logprobs_and_entropy(trainer, samples, reference, tiny):
    def plugin(tokens, settings):
        return -tokens.advantages * tokens.ratio - settings.clip_low * tokens.entropy

    pairs = zip(episodes_of(reference, samples), ADVANTAGES, strict=True)
    expected = sum((-advantage * episode.ratio - 0.2 * episode.entropy).sum() for episode, advantage in pairs)
    assert trainer.forward_backward(with_advantages(samples), plugin).loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same(pending_gradient(trainer, tiny()), gradient_of(expected, reference))


def test_a_function_is_compiled_again_only_when_it_computes_something_else(trainer, samples):
    scale = {"now": 1.0}

    def scaled(tokens):
        return -scale["now"] * tokens.log_probs

    programs = trainer._engines.policy._pipeline.last._programs
    first = trainer.forward(samples, scaled).loss
    compiled = len(programs)
    assert trainer.forward(samples, lambda tokens: -1.0 * tokens.log_probs).loss == first
    assert len(programs) == compiled
    scale["now"] = 3.0
    assert trainer.forward(samples, scaled).loss == pytest.approx(3 * first)


def test_removed_and_fully_masked_samples_keep_their_places_and_add_nothing(trainer, samples):
    alone = trainer.forward(samples[2:])
    samples[0].remove_sample = True
    samples[1].loss_mask = [0] * samples[1].response_length
    result = trainer.forward(samples)
    assert result.loss == pytest.approx(alone.loss)
    assert [len(each) for each in result.log_probs] == [sample.response_length for sample in samples]
    assert [each.any() for each in result.log_probs] == [False, False, True, True, True, True]


def test_arrays_may_stand_for_lists(trainer, samples):
    arrays = [replace(each, tokens=np.array(each.tokens), loss_mask=np.array(each.loss_mask)) for each in samples]
    assert trainer.forward(arrays, weights=np.ones(6, np.float32)).loss == trainer.forward(samples).loss


GOOD = Sample(tokens=[1, 2, 3], response_length=2)
MISTAKES = [
    ({"samples": []}, "samples is empty"),
    ({"samples": GOOD}, "must be a list of rollout.Sample"),
    ({"samples": [GOOD, {"tokens": [1, 2]}]}, r"samples\[1\] must be a rollout.Sample"),
    ({"samples": [Sample(prompt="a", response="b")]}, "No sample has a response"),
    ({"samples": [replace(GOOD, response_length=3)]}, "must hold a prompt"),
    ({"samples": [replace(GOOD, tokens=[1, 2, 64])]}, "outside the model's vocabulary"),
    ({"samples": [replace(GOOD, tokens=[1] * 513)]}, "beyond the context"),
    ({"samples": [replace(GOOD, loss_mask=[1, 1, 1])]}, "loss_mask has 3 values"),
    ({"samples": [replace(GOOD, advantage=float("nan"))]}, "not finite"),
    ({"samples": [replace(GOOD, advantage=[1.0, 2.0])]}, "advantage"),
    ({"samples": [replace(GOOD, reward=1.0)], "loss": "clip"}, "a reward but no advantage"),
    ({"loss": "crossentropy"}, "Did you mean cross_entropy"),
    ({"loss": "ppo"}, 'whose loss is "clip"'),
    ({"loss": None}, "name of a loss or a function"),
    ({"loss": lambda tokens: jnp.sum(tokens.log_probs)}, "a value for each token"),
    ({"loss": lambda tokens: np.exp(tokens.log_probs)}, "compute with jax.numpy"),
    ({"loss": lambda tokens: tokens.logprobs}, "no attribute 'logprobs'"),
    ({"weights": [1, 2]}, "2 values for 1 samples"),
    ({"weights": [float("inf")]}, "finite number"),
]


def test_each_mistake_is_named_and_loses_no_gradient(trainer, samples, tiny):
    with pytest.raises(UserError, match="no gradient to apply"):
        trainer.optim_step(1e-3)
    trainer.forward_backward(samples)
    before = pending_gradient(trainer, tiny())
    for arguments, message in MISTAKES:
        with pytest.raises(UserError, match=message):
            trainer.forward_backward(**{"samples": [GOOD]} | arguments)
    for rate in (-1e-3, float("nan"), "1e-3"):
        with pytest.raises(UserError, match="learning_rate must be"):
            trainer.optim_step(rate)
    np.testing.assert_equal(pending_gradient(trainer, tiny()), before)


def test_after_an_interrupted_pass_no_partial_gradient_can_be_applied(trainer, samples, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    trainer.forward_backward(samples)
    with monkeypatch.context() as patch:
        patch.setattr(trainer._engines.policy._pipeline.last, "_start", interrupt)
        with pytest.raises(KeyboardInterrupt) as caught:
            trainer.forward_backward(samples)
    assert "Repeat each forward_backward" in caught.value.__notes__[0]
    with pytest.raises(UserError, match="no gradient to apply"):
        trainer.optim_step(1e-3)
