"""Training the multi-token layer, against that layer in torch, run on one sequence at a time."""

from functools import cache

import numpy as np
import pytest
import torch

from bridge.models.names import is_of_multi_token
from rollout import Sample
from tests.support import models
from tests.support.algorithm_formulas import TEMPERATURE, assert_same, gradient_of
from tests.support.gradients import policy_gradient
from tests.support.multi_token import Drafter
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow

WEIGHT = 0.2
ALGORITHM = {"name": "dapo", "mtp_weight": WEIGHT}
# The lengths of each group's prompt and responses. After a prompt of one token, the first has no prediction.
GROUPS = [(23, (31, 5, 17)), (1, (9, 2)), (2, (3, 1, 4))]


def make_samples(reward=lambda number: 1.0):
    """The prompts of a group differ in their last token, so they share a prefix and then continue differently."""
    random, samples = np.random.default_rng(0), []
    for group, (prompt_length, lengths) in enumerate(GROUPS):
        prefix = random.integers(models.VOCABULARY, size=prompt_length - 1).tolist()
        for length in lengths:
            tokens = prefix + random.integers(models.VOCABULARY, size=length + 1).tolist()
            sample = Sample(group_index=group, tokens=tokens, response_length=length, reward=reward(len(samples)))
            sample.rollout_log_probs = [-4.0] * length
            sample.loss_mask = [int(random.random() < 0.8) for _ in range(length - 1)] + [1]
            samples.append(sample)
    return samples


def predictions(drafter, samples):
    """Return the logprob of each trained token that the layer predicts, and whether it is the likeliest."""
    log_probs, hits = [], []
    for sample in samples:
        scores = (drafter(sample.tokens) / TEMPERATURE).log_softmax(-1)
        targets = torch.tensor(sample.tokens[2:])
        mask = [0] * (len(sample.tokens) - sample.response_length) + sample.loss_mask
        is_trained = torch.tensor(mask[2:]).bool()
        log_probs.append(scores.gather(1, targets[:, None])[is_trained, 0])
        hits.append((scores.argmax(-1) == targets)[is_trained])
    return torch.cat(log_probs), torch.cat(hits)


@pytest.fixture(scope="module")
def expected(with_multi_token):
    @cache
    def of(name):
        drafter, samples = Drafter(with_multi_token(name).parent, name), make_samples()
        log_probs, _ = predictions(drafter, samples)
        loss = -WEIGHT * log_probs.sum() / sum(sum(sample.loss_mask) for sample in samples)
        return loss.item(), drafter.in_checkpoint(gradient_of(loss, drafter))

    return of


def with_fused_experts(by_tensor):
    fused = {name: each for name, each in by_tensor.items() if ".experts." not in name and "e_score" not in name}
    for block in {name.partition(".experts.")[0] for name in by_tensor if ".experts." in name}:
        gate, up, down = (
            np.stack([each for name, each in by_tensor.items() if ".experts." in name and kind in name])
            for kind in ("gate_proj", "up_proj", "down_proj")
        )
        fused |= {f"{block}.experts.gate_up_proj": np.concatenate([gate, up], 1), f"{block}.experts.down_proj": down}
    return fused


def assert_only_the_layer_has_a_gradient(trainer, loss, gradient):
    totals = policy_gradient(trainer, make_samples())
    assert totals.sums["loss"] == pytest.approx(loss, abs=1e-5)
    ours = {}
    for parameter in trainer.policy.params.parameters:
        array = np.asarray(totals.gradient[parameter.name])
        if is_of_multi_token(parameter.name):
            ours |= {name: array[index] for name, index in parameter.tensors.items()}
        else:
            assert not array.any(), parameter.name
    assert_same(with_fused_experts(ours), gradient)


OTHERS = ["deepseek-v3", "glm4-moe-lite", "qwen3.5-moe-nested", "qwen3-next"]


@pytest.mark.parametrize("name", ["mimo", *map(repeat, OTHERS)])
def test_with_zero_advantages_only_the_layer_has_a_gradient_and_it_is_torchs(
    with_multi_token, make_trainer, expected, name
):
    assert_only_the_layer_has_a_gradient(make_trainer(with_multi_token(name), ALGORITHM), *expected(name))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "mesh"),
    [("mimo", {"data": 2, "fsdp": 2, "context": 2}), ("glm4-moe", {"fsdp": 1, "context": 2, "tensor": 2, "expert": 2})],
)
def test_the_gradient_is_the_same_on_a_mesh(with_multi_token, make_trainer, expected, name, mesh):
    """The rows are too narrow for the first group, which is then split."""
    trainer = make_trainer(with_multi_token(name), ALGORITHM, mesh=mesh, tokens_per_microbatch=64, remat="full")
    assert_only_the_layer_has_a_gradient(trainer, *expected(name))


def test_a_step_reports_the_layers_loss_and_accuracy_and_updates_the_policy_as_without_it(
    with_multi_token, make_trainer
):
    folder = with_multi_token("mimo")
    drafter, samples = Drafter(folder.parent, "mimo"), make_samples(lambda number: number % 2)
    for sample in samples:  # Random tokens would hardly ever be the likeliest.
        sample.tokens[-1] = int(drafter(sample.tokens)[-1].argmax())
    log_probs, hits = predictions(drafter, samples)

    # With so large an epsilon, Adam's update is proportional to the clipped gradient.
    settings = {"max_grad_norm": 0.01, "adam_epsilon": 1.0, "learning_rate": 1.0}
    trainer, without = make_trainer(folder, ALGORITHM, **settings), make_trainer(folder, "dapo", **settings)
    before = {name: np.array(array) for name, array in trainer.policy.params.items()}
    metrics, metrics_without = trainer.step(samples), without.step(samples)

    assert metrics["mtp_loss"] == pytest.approx(-log_probs.mean().item(), abs=1e-4)
    assert metrics["mtp_accuracy"] == pytest.approx(hits.float().mean().item())
    assert metrics["grad_norm"] == pytest.approx(metrics_without["grad_norm"], rel=1e-5)
    assert metrics.keys() - metrics_without.keys() == {"mtp_loss", "mtp_accuracy"}
    for name, array in without.policy.params.items():
        np.testing.assert_allclose(trainer.policy.params[name], array, atol=2e-7, rtol=0, err_msg=name)
    changes = [trainer.policy.params[name] - array for name, array in before.items() if is_of_multi_token(name)]
    assert np.sqrt(sum(np.square(change).sum() for change in changes)) == pytest.approx(0.01, rel=0.02)


@pytest.mark.matrix
def test_it_trains_with_muon_beside_a_critic_and_a_reference_that_lack_it(with_multi_token, make_trainer):
    algorithm = {"name": "ppo", "mtp_weight": WEIGHT, "kl_weight": 0.1}
    trainer = make_trainer(with_multi_token("mimo"), algorithm, optimizer="muon", learning_rate=3e-3)
    first, second = (trainer.step(make_samples(), step)["mtp_loss"] for step in (1, 2))
    assert second < first - 0.1
    assert not any(map(is_of_multi_token, [*trainer.critic.params, *trainer.reference.frozen]))


@pytest.mark.matrix
def test_supervised_training_trains_it_too(with_multi_token, make_trainer):
    trainer = make_trainer(with_multi_token("mimo"), {"name": "sft", "mtp_weight": WEIGHT}, learning_rate=1e-3)
    first, second = (trainer.step(make_samples(), step)["mtp_loss"] for step in (1, 2))
    assert second < first - 0.1
