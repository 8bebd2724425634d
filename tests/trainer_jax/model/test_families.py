"""What every family must do, against transformers and PEFT.

Prompts and responses are longer than the windows and than a recurrent layer's chunk, and no multiple of either.
"""

from functools import cache

import numpy as np
import peft
import pytest
import torch

from bridge.hf.adapter import Adapter, peft_config, write_adapter
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules
from rollout import Sample
from tests.support import models
from tests.support.algorithm_formulas import TEMPERATURE, assert_same, gradient_of, loss_of
from tests.support.gradients import policy_gradient
from tests.support.published import own_weights
from tests.support.tiers import repeat
from tests.support.transformer import as_in_transformers
from trainer_jax.packing import Item

pytestmark = pytest.mark.slow

# The lengths of each group's prompt and responses. The last two groups start and branch within one chunk.
GROUPS = [(83, (71, 5, 67)), (1, (9, 2)), (6, (3, 1, 4))]
WIDTH = 256
IN_EVERY_RUN = models.FAMILIES[0]
FAMILIES = [IN_EVERY_RUN, *map(repeat, models.FAMILIES[1:])]
REPEATS = list(map(repeat, models.FAMILIES))


def samples_for(model):
    random, samples = np.random.default_rng(0), []
    for group, (prompt_length, lengths) in enumerate(GROUPS):
        prompt = random.integers(len(models.WORDS), size=prompt_length).tolist()
        for length in lengths:
            tokens = prompt + random.integers(len(models.WORDS), size=length).tolist()
            exact = models.response_log_probs(model, tokens, length, TEMPERATURE).detach().numpy()
            sample = Sample(group_index=group, tokens=tokens, response_length=length, reward=random.random())
            sample.rollout_log_probs = np.minimum(exact + 0.1 * random.normal(size=length), 0).tolist()
            sample.loss_mask = [1] * length
            samples.append(sample)
    return samples


@pytest.fixture(scope="module")
def expected(tiny):
    """Gives a family's samples, and transformers' loss and gradient for them, one sequence at a time."""

    @cache
    def of(variant):
        model = models.reference(tiny(variant))
        samples = samples_for(model)
        loss = loss_of(model, samples, "grpo")
        return samples, loss.item(), gradient_of(loss, model)

    return of


def assert_matches(trainer, folder, samples, loss, gradient):
    totals = policy_gradient(trainer, samples)
    assert totals.sums["loss"] == pytest.approx(loss, abs=1e-5)
    assert_same(as_in_transformers(totals.gradient, folder), gradient)


@pytest.mark.parametrize("variant", FAMILIES)
def test_the_gradient_with_shared_prompts_matches_transformers(tiny, make_trainer, expected, variant):
    assert_matches(make_trainer(variant, tokens_per_microbatch=WIDTH), tiny(variant), *expected(variant))


@pytest.mark.parametrize("variant", ["qwen3", repeat("gemma4-shared-kv")])
def test_the_gradient_of_unrolled_layers_matches_transformers(tiny, make_trainer, expected, variant, monkeypatch):
    monkeypatch.setattr("trainer_jax.engine.memory.Budget.unrolls", lambda budget, width: True)
    trainer = make_trainer(variant, tokens_per_microbatch=WIDTH, remat="matmuls")
    assert trainer.plan.runtime.unrolls(WIDTH)
    assert_matches(trainer, tiny(variant), *expected(variant))


@pytest.mark.parametrize("variant", REPEATS)
def test_the_gradient_on_a_mesh_matches_transformers(tiny, make_trainer, expected, variant):
    """The rows are too narrow for the first group, which is then split."""
    has_experts = read_architecture(ModelFolder(tiny(variant)).config).experts
    mesh = {"context": 2, "tensor": 2} | ({"fsdp": 1, "expert": 2} if has_experts else {"fsdp": 2})
    trainer = make_trainer(variant, mesh=mesh, tokens_per_microbatch=176, remat="full")
    assert_matches(trainer, tiny(variant), *expected(variant))


@pytest.mark.parametrize("variant", REPEATS)
def test_in_bfloat16_the_gradient_is_close_to_that_of_transformers(tiny, make_trainer, expected, variant):
    """An accelerator computes so. Rounding clips a few more or fewer tokens, and sends a few to other experts."""
    samples, _, theirs = expected(variant)
    totals = policy_gradient(make_trainer(variant, compute="bfloat16", tokens_per_microbatch=WIDTH), samples)
    ours = as_in_transformers(totals.gradient, tiny(variant))
    ours, theirs = (np.concatenate([each[name].ravel() for name in theirs]) for each in (ours, theirs))
    assert np.linalg.norm(ours - theirs) < 0.2 * np.linalg.norm(theirs)


@pytest.mark.parametrize("variant", REPEATS)
def test_a_trained_adapter_has_the_gradient_that_it_has_in_peft(tiny, make_trainer, expected, variant, tmp_path):
    samples, *_ = expected(variant)
    trainer = make_trainer(variant, lora={"rank": 2, "alpha": 4}, learning_rate=1e-2, tokens_per_microbatch=WIDTH)
    trainer.step(samples)
    policy = trainer.policy
    config = peft_config("", 2, 4, adapted_modules(policy.model.architecture))
    write_adapter(tmp_path, own_weights(policy, "bfloat16"), Adapter(config, ""), {})

    model = peft.PeftModel.from_pretrained(models.reference(tiny(variant)), tmp_path, is_trainable=True)
    theirs = gradient_of(loss_of(model, samples, "grpo"), model)
    gradient = policy_gradient(trainer, samples).gradient
    ours = {
        name: np.asarray(gradient[parameter.name])[index]
        for parameter in policy.params.parameters
        for name, index in parameter.tensors.items()
    }
    assert_same(ours, {name.replace(".default", ""): value for name, value in theirs.items()})
    assert all(np.any(value) for value in ours.values())


@pytest.mark.parametrize("variant", REPEATS)
def test_the_critic_reads_the_last_hidden_states_of_transformers(tiny, make_trainer, expected, variant):
    [sample, *_], *_ = expected(variant)
    critic = make_trainer(variant, "ppo", tokens_per_microbatch=WIDTH).critic
    weight = critic.params["value_head.weight"]
    critic.params["value_head.weight"] = weight + np.linspace(-1, 1, len(weight)).round()
    [values] = critic.forward([Item(sample.tokens, {"mask": np.ones(sample.response_length)})])
    with torch.no_grad():
        hidden = models.reference(tiny(variant)).model(torch.tensor([sample.tokens[:-1]])).last_hidden_state
    theirs = hidden[0, -sample.response_length :].numpy() @ np.asarray(critic.params["value_head.weight"])
    np.testing.assert_allclose(values, theirs, atol=1e-3, rtol=0)
