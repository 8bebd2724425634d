import copy
import math

import jax
import numpy as np
import pytest
import torch

from rollout import Sample
from tests.support import models
from tests.support.algorithm_formulas import assert_same, by_tensor, episodes_of, gradient_of, loss_of
from tests.support.gradients import policy_gradient
from tests.support.published import own_weights
from tests.support.tiers import repeat
from trainer_jax.rl.step_items import scored_samples


@pytest.mark.parametrize(
    ("variant", "algorithm", "noise"),
    [("llama-biased", "dppo", 3.0), repeat("qwen2", "grpo", 0.3), ("qwen3", "grpo", 0.3)],
)
def test_loss_gradient_and_gap_match_torch(tiny, make_trainer, make_samples, variant, algorithm, noise):
    samples, model = make_samples(variant, noise=noise), models.reference(tiny(variant))
    totals = policy_gradient(make_trainer(variant, algorithm), samples)
    loss = loss_of(model, samples, algorithm)
    loss.backward()
    assert totals.sums["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same(by_tensor(totals.gradient, tiny(variant)), {n: p.grad.numpy() for n, p in model.named_parameters()})
    gaps = [
        abs(ours - theirs)
        for s in samples
        for ours, theirs, trained in zip(
            models.response_log_probs(model, s.tokens, s.response_length, 0.7).tolist(),
            s.rollout_log_probs,
            s.loss_mask,
            strict=True,
        )
        if trained
    ]
    assert totals.sums["logprob_gap"] == pytest.approx(sum(gaps), rel=1e-4)


@pytest.fixture(scope="module")
def trainer(make_trainer):
    """For gradients only, so that its weights stay as loaded."""
    return make_trainer(tokens_per_microbatch=512)


@pytest.mark.parametrize(
    ("mesh", "tokens", "remat"),
    [
        repeat({"fsdp": 4}, 128, "full"),
        ({"fsdp": 1}, 32, "none"),
        repeat({"fsdp": 1, "tensor": 2, "context": 2}, 640, "full"),
        ({"fsdp": 2, "tensor": 2, "context": 2}, 128, "matmuls"),
        ({"fsdp": 2}, 512, "attention"),
        ({"data": 2, "fsdp": 2}, 128, "full"),
    ],
)
def test_the_gradient_is_the_same_for_any_split(trainer, make_trainer, make_samples, mesh, tokens, remat):
    split = make_trainer(mesh=mesh, tokens_per_microbatch=tokens, remat=remat)
    assert split.plan.runtime.mesh.size == math.prod(mesh.values())
    ours, theirs = (policy_gradient(each, make_samples()) for each in (split, trainer))
    assert_same(ours.gradient, theirs.gradient)
    assert ours.sums == pytest.approx(theirs.sums, rel=1e-4, abs=1e-6)


def test_a_group_may_spread_over_the_rows_or_leave_some_empty(trainer, make_trainer, make_samples):
    split, samples = make_trainer(mesh={"fsdp": 4}, tokens_per_microbatch=512, remat="full"), make_samples()
    # The first group's prompt is one token. The last group's is longer than its responses, so they stay together.
    for some in samples[:4], samples[-4:]:
        ours, theirs = (policy_gradient(each, some) for each in (split, trainer))
        assert_same(ours.gradient, theirs.gradient)
        assert ours.sums == pytest.approx(theirs.sums, rel=1e-4, abs=1e-6)


def test_each_device_holds_its_share_of_parameters_and_optimizer_state(make_trainer, make_samples):
    trainer = make_trainer(devices=4)
    trainer.step(make_samples())
    arrays = [leaf for leaf in jax.tree.leaves(trainer.state) if leaf.ndim]
    assert len(arrays) == 3 * len(trainer.policy.params)
    assert all([shard.data.size for shard in array.addressable_shards] == [array.size // 4] * 4 for array in arrays)


def test_what_masked_and_unscored_samples_hold_never_reaches_the_gradient(trainer, make_samples):
    clean = make_samples()
    dirty = copy.deepcopy(clean)
    for sample in dirty:
        pairs = zip(sample.rollout_log_probs, sample.loss_mask, strict=True)
        sample.rollout_log_probs = [value if trained else math.nan for value, trained in pairs]
    dirty.append(Sample(group_index=0, tokens=[1, 2, 3], response_length=2, rollout_log_probs=[-1, -1], reward=None))
    assert_same(policy_gradient(trainer, dirty).gradient, policy_gradient(trainer, clean).gradient)


@pytest.mark.parametrize("algorithm", ["grpo", "dppo", "gspo"])
def test_a_group_without_advantages_skips_the_passes_and_still_counts(tiny, make_trainer, make_samples, algorithm):
    trainer, samples, model = make_trainer(algorithm=algorithm), make_samples(noise=1e-4), models.reference(tiny())
    for sample in samples[4:8]:
        sample.reward = 0.35
    expected = gradient_of(loss_of(model, samples, algorithm), model)
    for sample in samples[4:8]:  # Any pass over these would show.
        sample.rollout_log_probs = [math.nan] * sample.response_length
    assert_same(by_tensor(policy_gradient(trainer, samples).gradient, tiny()), expected)


def test_a_step_without_any_advantage_still_measures_the_gap_and_moves_adam(make_trainer, make_samples):
    trainer, samples = make_trainer(algorithm={"name": "grpo", "minibatches": 3}), make_samples(noise=0)
    for sample in samples:
        sample.reward = 1
    samples[0].rollout_log_probs = None
    line = trainer.step(samples)
    assert (line["grad_norm"], line["skipped"], line["logprob_gap"] < 1e-4) == (0, False, True)
    assert (trainer.state["optimizer"]["count"], line["trained_tokens"]) == (3, sum(sum(s.loss_mask) for s in samples))


def test_the_entropy_covers_the_groups_that_skip_the_passes(tiny, make_trainer, make_samples):
    trainer, samples = make_trainer(algorithm={"name": "grpo", "passes": 2}, learning_rate=0), make_samples(noise=0)
    episodes = episodes_of(models.reference(tiny()), samples)
    for sample in samples[4:]:  # Two groups have collapsed: their rewards are equal, and their tokens were certain.
        sample.reward, sample.rollout_log_probs = 1, [-0.01] * sample.response_length
    samples[4].rollout_log_probs = None
    surprise = sum(-episode.sampler.sum() for episode in episodes[:4])
    certain = 0.01 * sum(sum(sample.loss_mask) for sample in samples[5:])
    expected = (surprise + episodes[4].entropy.sum() + certain) / sum(sum(sample.loss_mask) for sample in samples)
    assert trainer.step(samples)["entropy"] == pytest.approx(expected.item(), rel=1e-4)
    assert trainer.gaps.keys() == {0, 1, 2, 3}  # The passes measured no other sampled episode.


@pytest.mark.parametrize("term", ["entropy_weight", "kl_weight"])
def test_no_group_is_skipped_when_another_term_needs_it(make_trainer, make_samples, term):
    for sample in (samples := make_samples()):
        sample.reward = 1
    trainer = make_trainer(algorithm={"name": "grpo", term: 0.1})
    assert [item.skips_passes for item in trainer.prepare(scored_samples(samples))] == [False] * 12


def test_an_enormous_ratio_leaves_the_gradient_finite(trainer, make_samples):
    samples = make_samples()
    for sample in samples:
        sample.rollout_log_probs[-1] = -1e4
    assert all(np.isfinite(value).all() for value in policy_gradient(trainer, samples).gradient.values())


def test_a_step_that_is_not_finite_changes_nothing(make_trainer, make_samples):
    trainer, samples = make_trainer(), make_samples()
    samples[0].rollout_log_probs[-1] = math.nan
    before = jax.tree.map(np.array, trainer.state)
    assert trainer.step(samples)["skipped"]
    assert trainer.step([])["skipped"]
    jax.tree.map(np.testing.assert_array_equal, trainer.state, before)


def test_steps_match_clipped_adamw_in_torch_on_the_published_bits(tiny, make_trainer, make_samples):
    # A large epsilon keeps Adam from turning rounding noise in a tiny gradient into a full step.
    trainer = make_trainer(learning_rate=1e-2, weight_decay=0.1, max_grad_norm=0.5, adam_epsilon=1e-3)
    masters = dict(models.reference(tiny()).named_parameters())
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0} for p in masters.values()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    for seed in range(3):
        samples, published = make_samples(seed=seed), own_weights(trainer.policy, "bfloat16")
        assert {array.dtype.name for array in published.values()} == {"bfloat16"}
        served = models.reference(tiny(), published)
        loss_of(served, samples, "grpo").backward()
        for name, parameter in served.named_parameters():
            masters[name].grad = parameter.grad
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), 0.5)
        optimizer.step()
        assert norm > 0.5
        assert trainer.step(samples)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    for name, ours in by_tensor(trainer.policy.params, tiny()).items():
        np.testing.assert_allclose(ours, masters[name].detach(), atol=2e-6, rtol=0, err_msg=name)


def test_published_weights_are_not_touched_by_later_steps(make_trainer, make_samples):
    trainer = make_trainer(learning_rate=0.1)
    published = own_weights(trainer.policy, "bfloat16")
    kept = copy.deepcopy(published)
    trainer.step(make_samples())
    assert all(published[name].tobytes() == kept[name].tobytes() for name in kept)
    assert all(
        array.tobytes() != kept[name].tobytes() for name, array in own_weights(trainer.policy, "bfloat16").items()
    )


def test_bfloat16_compute_gives_a_float32_gradient_in_the_same_direction(trainer, make_trainer, make_samples):
    samples = make_samples(noise=0)
    exact, rough = (
        np.concatenate([np.ravel(value) for value in policy_gradient(each, samples).gradient.values()])
        for each in (trainer, make_trainer(compute="bfloat16"))
    )
    assert rough.dtype == np.float32
    assert 1e-4 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < 0.15
