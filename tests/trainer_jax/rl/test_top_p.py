"""A step on samples that were drawn at top-p, against torch."""

import numpy as np
import pytest
import torch

from tests.support import models
from tests.support.algorithm_formulas import TEMPERATURE, assert_same, by_tensor, clip, gradient_of, over_episodes
from tests.support.gradients import policy_gradient
from tests.support.tiers import repeat
from trainer_jax.rl.step_items import scored_samples

pytestmark = pytest.mark.slow


def distribution(model, sample):
    """The model's distribution at each response token, over the sample's kept tokens."""
    logits = model(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1] / TEMPERATURE
    offsets = torch.zeros_like(logits)
    for row, kept in zip(offsets, sample.rollout_kept_tokens or (), strict=False):
        row[:] = -1e4
        row[kept] = 0
    return torch.distributions.Categorical(logits=logits + offsets)


def log_probs(model, sample):
    return distribution(model, sample).log_prob(torch.tensor(sample.tokens[-sample.response_length :]))


@pytest.fixture
def samples(tiny, make_samples):
    """Each token was drawn among up to 12 others, except in one sample. The logprobs are off by about 0.3."""
    samples, model, random = make_samples(), models.reference(tiny()), np.random.default_rng(1)
    for sample in samples:
        response = sample.tokens[-sample.response_length :]
        others = (random.integers(models.VOCABULARY, size=random.integers(13)).tolist() for _ in response)
        if sample is not samples[5]:
            sample.rollout_kept_tokens = [sorted({token, *rest}) for token, rest in zip(response, others, strict=True)]
        exact = log_probs(model, sample).detach().numpy()
        sample.rollout_log_probs = (exact + 0.3 * random.normal(size=len(exact))).tolist()
        sample.advantage = random.normal()
    return samples


@pytest.mark.parametrize(
    "mesh",
    [
        {"fsdp": 2, "tensor": 2, "context": 2},
        repeat({"fsdp": 1}),
        repeat({"data": 2, "fsdp": 2}),
        repeat({"pipeline": 2, "fsdp": 2}),
    ],
)
def test_the_gradient_with_an_entropy_bonus_is_torchs(tiny, make_trainer, samples, mesh):
    model, losses = models.reference(tiny()), []
    for sample in samples:
        ratio = (log_probs(model, sample) - torch.tensor(sample.rollout_log_probs)).exp()
        loss = clip(ratio, sample.advantage) - 0.1 * distribution(model, sample).entropy()
        losses.append(loss[torch.tensor(sample.loss_mask, dtype=bool)])
    totals = policy_gradient(make_trainer(algorithm={"name": "grpo", "entropy_weight": 0.1}, mesh=mesh), samples)
    assert totals.sums["loss"] == pytest.approx(over_episodes(losses).item(), abs=1e-5)
    assert_same(by_tensor(totals.gradient, tiny()), gradient_of(over_episodes(losses), model))


def test_a_reference_or_a_teacher_that_equals_the_policy_pulls_it_nowhere(tiny, make_trainer, samples):
    model = models.reference(tiny())
    for sample in samples:
        whole = models.response_log_probs(model, sample.tokens, sample.response_length, TEMPERATURE)
        sample.teacher_log_probs = whole.tolist()
        sample.rollout_log_probs = log_probs(model, sample).tolist()
    trainer = make_trainer(algorithm={"name": "grpo", "kl_weight": 0.1, "distill_weight": 1})
    for item, sample in zip(trainer.prepare(scored_samples(samples)), samples, strict=True):
        is_trained = item.columns["mask"] > 0
        expected = np.array(sample.rollout_log_probs)[is_trained]
        np.testing.assert_allclose(item.columns["reference"][is_trained], expected, atol=1e-4)
        np.testing.assert_allclose(item.columns["teacher_gap"][is_trained], 0, atol=1e-4)


def test_supervised_training_is_over_the_whole_vocabulary(tiny, make_trainer, samples):
    sample, model = samples[0], models.reference(tiny())
    [found] = make_trainer(algorithm="sft").log_probs([sample])
    expected = models.response_log_probs(model, sample.tokens, sample.response_length).detach().numpy()
    np.testing.assert_allclose(found, expected[np.array(sample.loss_mask, bool)], atol=1e-4)
