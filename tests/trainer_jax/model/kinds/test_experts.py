"""Mixtures of experts against transformers, whose routers a hook forces where a test replays routing."""

import copy

import jax
import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.saver import Saver
from bridge.convert.folders import convert
from bridge.hf.fp8 import quantized_parameters
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.models.architecture import read_architecture
from bridge.models.names import ROUTER, ROUTER_BIAS, ROUTER_LOGIT_BIAS
from bridge.transfer.manifest import content_digest
from tests.support import models
from tests.support.algorithm_formulas import assert_same, gradient_of, loss_of
from tests.support.gradients import policy_gradient
from tests.support.published import own_weights
from tests.support.tiers import repeat
from tests.support.transformer import as_in_transformers
from trainer_jax.engine import planning
from trainer_jax.engine.update_rules import Adam, Muon, update_rule
from trainer_jax.kernels.experts.grouped import plain_kernel, ragged_dot
from trainer_jax.settings import TrainerSettings

MODEL, LAYERS, SPARSE, COUNT, PER_TOKEN = "qwen3-moe", 3, [0, 2], 8, 3


def randomly_routed(samples):
    """Each prompt is routed in one of two ways. Every third sample has routing for only half of its tokens."""
    for number, sample in enumerate(samples):
        own, prompt = np.random.default_rng(number), np.random.default_rng([sample.group_index, number % 2])
        sizes = len(sample.tokens) - sample.response_length, sample.response_length - 1
        scores = np.concatenate([r.random((n, LAYERS, COUNT)) for r, n in zip((prompt, own), sizes, strict=True)])
        sample.rollout_routed_experts = scores.argsort()[: len(scores) // (1 if number % 3 else 2), :, :PER_TOKEN]
    return samples


@pytest.fixture(scope="module")
def trainer(make_trainer):
    """For gradients only, so that its weights stay as loaded."""
    return make_trainer(MODEL, tokens_per_microbatch=512)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [repeat("glm4"), repeat("mixtral"), "qwen3-moe", "glm4-moe"])
def test_the_gradient_matches_transformers(tiny, trainer, make_trainer, make_samples, variant):
    samples, model = make_samples(variant), models.reference(tiny(variant))
    totals = policy_gradient(trainer if variant == MODEL else make_trainer(variant, tokens_per_microbatch=512), samples)
    loss = loss_of(model, samples, "grpo")
    assert totals.sums["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same(as_in_transformers(totals.gradient, tiny(variant)), gradient_of(loss, model))
    assert not np.any(totals.gradient.get(ROUTER_BIAS, 0))


@pytest.mark.slow
def test_replayed_experts_get_the_trainers_own_gates(tiny, trainer, make_samples):
    samples, model = randomly_routed(make_samples(MODEL)), models.reference(tiny(MODEL))
    samples[5].rollout_routed_experts = None
    totals, unforced = policy_gradient(trainer, samples), gradient_of(loss_of(model, samples, "grpo"), model)
    with models.routed_as(model, samples):
        expected = gradient_of(loss_of(model, samples, "grpo"), model)
    assert_same(as_in_transformers(totals.gradient, tiny(MODEL)), expected)
    router = "model.layers.2.mlp.gate.weight"
    assert abs(expected[router] - unforced[router]).max() > 0.1 * abs(expected[router]).max() > 0


@pytest.mark.slow
@pytest.mark.matrix
def test_the_step_uses_the_kernel_that_was_chosen_for_the_experts(monkeypatch, trainer, make_trainer, make_samples):
    matrices = []

    def product(x, weight, sizes, inputs_first):
        matrices.append(len(weight))
        return ragged_dot(x, weight, sizes, inputs_first)

    kernel = plain_kernel("tpu")._replace(product=product)
    monkeypatch.setattr(planning, "choose_expert_kernel", lambda trial, stored: kernel)
    samples = randomly_routed(make_samples(MODEL))
    grouped = policy_gradient(make_trainer(MODEL, tokens_per_microbatch=512), samples)
    assert set(matrices) == {COUNT}
    assert_same(grouped.gradient, policy_gradient(trainer, samples).gradient)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "remat"),
    [
        repeat({"fsdp": 1, "expert": 4}, "full"),
        repeat({"fsdp": 1, "expert": 8}, "matmuls"),
        ({"fsdp": 1, "expert": 2, "tensor": 2, "context": 2}, "none"),
    ],
)
def test_the_gradient_is_the_same_over_the_expert_axis(trainer, make_trainer, make_samples, mesh, remat):
    split = make_trainer(MODEL, mesh=mesh, remat=remat)
    assert {shard.data.shape[1] for shard in split.policy.params["layers.experts.up.weight"].addressable_shards} == {
        COUNT // mesh["expert"]
    }
    crowded = make_samples(MODEL)
    for sample in crowded:  # One device gets nearly everything, and drops none of it.
        sample.rollout_routed_experts = np.tile([0, 1, 2], (len(sample.tokens) - 1, LAYERS, 1))
    for samples in (make_samples(MODEL), crowded):
        ours, theirs = (policy_gradient(each, samples) for each in (split, trainer))
        assert_same(ours.gradient, theirs.gradient)
        np.testing.assert_array_equal(ours.sums["load"], theirs.sums["load"])


@pytest.mark.slow
@pytest.mark.matrix
def test_a_checkpoint_from_plain_fsdp_carries_on_over_the_default_expert_axis(
    tiny, make_trainer, make_samples, tmp_path
):
    before, saver = make_trainer(MODEL, mesh={"fsdp": 2}, learning_rate=1e-2), Saver(tmp_path, 1)
    before.step(make_samples(MODEL))
    info = Info(step=1, experience={}, dtypes=ModelFolder(tiny(MODEL)).source_dtypes())
    before.policy.save(saver, info, read_companions(tiny(MODEL)))
    saver.wait()
    after = make_trainer(MODEL, mesh={}, resume_from=Checkpoint(tmp_path / "1"))
    assert after.plan.runtime.mesh.shape["expert"] == COUNT
    jax.tree.map(np.testing.assert_array_equal, after.state, before.state)
    assert_same(*(policy_gradient(each, make_samples(MODEL, seed=1)).gradient for each in (after, before)))


@pytest.mark.slow
def test_the_balancing_loss_is_that_of_the_whole_batch_however_it_is_split(tiny, make_trainer, make_samples):
    samples, model = make_samples(MODEL), models.reference(tiny(MODEL))
    for sample in samples:
        sample.reward = 1
    trainer = make_trainer(MODEL, {"name": "dapo", "balance_weight": 0.5}, devices=2, tokens_per_microbatch=72)
    logits = [[], []]
    for sample in samples:
        output = model(torch.tensor([sample.tokens[:-1]]), output_router_logits=True)
        for own, layer in zip(logits, output.router_logits, strict=True):
            own.append(layer[-sample.response_length :][torch.tensor(sample.loss_mask, dtype=bool)])
    # transformers counts each of a token's experts as a whole token.
    loss = sum(load_balancing_loss_func((torch.cat(own),), COUNT, PER_TOKEN) for own in logits) / 2 / PER_TOKEN
    ours, theirs = (
        as_in_transformers(policy_gradient(trainer, samples).gradient, tiny(MODEL)),
        gradient_of(loss / 2, model),
    )
    assert_same({name: ours.pop(name) for name in theirs}, theirs)
    assert not any(map(np.any, ours.values()))
    metrics = trainer.step(samples)
    assert (metrics["balance_loss"], 2 * metrics["loss"]) == pytest.approx((loss.item(),) * 2, rel=1e-5)


@pytest.mark.slow
def test_a_step_reports_the_load_and_leaves_frozen_routers_alone(tiny, make_trainer, make_samples):
    variant, samples = "glm4-moe", make_samples("glm4-moe")
    model = models.reference(tiny(variant))
    for sample in samples:
        sample.loss_mask, sample.rollout_routed_experts = None, models.routing_of(model, sample.tokens[:-1])
    # Only the last token and layer, so that nothing else changes its mind.
    last = samples[0].rollout_routed_experts[-1, -1]
    last[0] = min(set(range(16)) - set(last))
    chosen = np.concatenate([sample.rollout_routed_experts[-sample.response_length :, 1:] for sample in samples])
    load = np.array([np.bincount(chosen[:, layer].ravel(), minlength=16) for layer in range(2)])

    trainer = make_trainer(variant, freeze_router=True, weight_decay=0.5, learning_rate=0.01, tokens_per_microbatch=512)
    before, metrics = jax.device_get(copy.deepcopy(dict(trainer.policy.params))), trainer.step(samples)
    assert metrics["routing_replayed"] == 1
    assert metrics["routing_mismatch"] == pytest.approx(1 / (2 * len(chosen)))
    assert metrics["expert_load"] == pytest.approx((load.max(1) / load.mean(1)).mean())
    assert metrics["idle_experts"] == (load == 0).mean()
    same = {name for name, value in before.items() if np.array_equal(value, trainer.policy.params[name])}
    assert same == {ROUTER, ROUTER_BIAS}
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert own_weights(trainer.policy, "bfloat16")[bias].tobytes() == models.weights_of(tiny(variant))[bias].tobytes()


@pytest.mark.slow
@pytest.mark.matrix
def test_gpt_oss_replays_routing_and_freezes_its_routers_bias_too(tiny, make_trainer, make_samples):
    samples, model, forced = make_samples("gpt-oss"), models.reference(tiny("gpt-oss")), [6, 1, 4]
    for sample in samples:
        sample.rollout_routed_experts = np.tile(forced, (len(sample.tokens) - 1, 2, 1))

    def force(router, inputs, outputs):
        logits = outputs[0]
        return logits, logits[:, forced].softmax(-1), torch.tensor(forced).expand(len(logits), -1)

    for layer in model.model.layers:
        layer.mlp.router.register_forward_hook(force)
        layer.mlp.router.requires_grad_(False)
    expected = gradient_of(loss_of(model, samples, "grpo"), model)
    trainer = make_trainer("gpt-oss", freeze_router=True, tokens_per_microbatch=512)
    gradient = policy_gradient(trainer, samples).gradient
    ours = as_in_transformers(gradient, tiny("gpt-oss"))
    assert_same({name: ours[name] for name in expected}, expected)
    assert {name for name, values in gradient.items() if not np.any(values)} == {ROUTER, ROUTER_LOGIT_BIAS}


def test_muon_and_weight_decay_take_the_experts_matrices_and_not_their_biases(tiny):
    settings = TrainerSettings(optimizer="muon", weight_decay=0.1)
    parameters = [each for each in ModelFolder(tiny("gpt-oss")).checked_parameters() if ".experts." in each.name]
    rules = {each.name.removeprefix("layers.experts."): update_rule(settings, each) for each in parameters}
    assert {name: (type(rule.method), rule.weight_decay) for name, rule in rules.items()} == {
        "gate_up.weight": (Muon, 0.1),
        "gate_up.bias": (Adam, 0),
        "down.weight": (Muon, 0.1),
        "down.bias": (Adam, 0),
    }


def test_the_trainer_publishes_the_fp8_that_the_converter_writes(tiny, make_trainer, tmp_path):
    convert(str(tiny("glm4-moe-blocks")), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "fp8", quantization="fp8")
    policy, folder = (
        make_trainer("glm4-moe-blocks", mesh={"fsdp": 2, "expert": 2}).policy,
        ModelFolder(tmp_path / "fp8"),
    )
    published = own_weights(policy, "bfloat16", quantized_parameters(read_architecture(folder.config)))
    assert content_digest(published, published.__getitem__) == content_digest(folder.shapes, folder.read)
