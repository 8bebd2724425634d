"""`optim_step`, `save` and `export`, and the settings of a `Trainer`."""

import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel

import tandem
from bridge.errors import UserError
from tests.support import models, towers
from tests.support.algorithm_formulas import TEMPERATURE
from tests.support.own_loop import small_trainer
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow


def cross_entropy(model, samples):
    def trained(sample):
        log_probs = models.response_log_probs(model, sample.tokens, sample.response_length, TEMPERATURE)
        return log_probs @ torch.tensor(sample.loss_mask, dtype=torch.float32)

    return -sum(map(trained, samples))


@pytest.mark.parametrize("mesh", [{"fsdp": 1}, repeat({"pipeline": 2, "fsdp": 1})], ids=str)
def test_updates_follow_torchs_adamw_across_a_save_and_reach_the_export(tiny, samples, tmp_path, mesh):
    model = models.reference(tiny())
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, eps=1e-5)
    settings = {"weights_dtype": "float32", "adam_epsilon": 1e-5, "learning_rate": 2e-3, "mesh": mesh}

    def step_both(trainer, batch, rate, given):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = rate
        cross_entropy(model, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        trainer.forward_backward(batch)
        assert trainer.optim_step(given) == (pytest.approx(norm.item(), rel=1e-3), False)

    with small_trainer(tiny(), **settings) as trainer:
        step_both(trainer, samples[:3], 1e-3, given=1e-3)
        trainer.forward_backward([replace(samples[0], remove_sample=True)])
        assert trainer.optim_step().skipped
        trainer.forward_backward(samples[:3], weights=[3e38] * 3)
        assert trainer.optim_step().skipped
        assert trainer.step == 1
        saved = trainer.save(tmp_path / "saved")
        for write in (trainer.save, trainer.export):
            with pytest.raises(UserError, match="exists already"):
                write(saved)
            with pytest.raises(UserError, match="local folder"):
                write("gs://bucket/folder")
    with pytest.raises(UserError, match="is closed"):
        trainer.forward(samples)

    with small_trainer(tiny(), resume_from=saved, **settings) as trainer:
        step_both(trainer, samples[3:], 2e-3, given=None)
        assert trainer.step == 2
        exported = models.reference(trainer.export(tmp_path / "model"))
    for name, expected in model.named_parameters():
        np.testing.assert_allclose(exported.get_parameter(name).detach(), expected.detach(), atol=3e-5, err_msg=name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "saved"]

    with pytest.raises(UserError, match=r"another model.*Give the model"):
        small_trainer(tiny("qwen2"), resume_from=saved)
    with pytest.raises(UserError, match="is not a checkpoint"):
        small_trainer(tiny(), resume_from=tmp_path / "model")


def test_a_checkpoint_may_be_the_model_but_not_a_base_that_would_vanish(tiny, samples, tmp_path):
    with small_trainer(tiny()) as trainer:
        trainer.forward_backward(samples)
        trainer.optim_step(1e-3)
        expected = trainer.forward_backward(samples).loss
        saved = trainer.save(tmp_path / "saved")
    with small_trainer(saved) as trainer:
        assert trainer.step == 0
        assert trainer.forward_backward(samples).loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(UserError, match="Give the Trainer a run_dir"):
        small_trainer(saved, lora_rank=4)


def test_an_adapter_loads_in_peft_and_the_kl_penalty_is_towards_its_base(tiny, samples, reference, tmp_path):
    with small_trainer(tiny(), lora_rank=4, kl_weight=0.5, kl_estimator="k2", weights_dtype="float32") as trainer:
        trainer.forward_backward(samples)
        trainer.optim_step(3e-3)
        result = trainer.forward(samples)
        adapted = PeftModel.from_pretrained(models.reference(tiny()), trainer.export(tmp_path / "adapter"))
        merged = models.reference(trainer.export(tmp_path / "merged", merge=True))
    with small_trainer(tmp_path / "adapter", weights_dtype="float32") as trainer:
        continued = trainer.forward(samples)

    def log_probs_under(model):
        rows = [models.response_log_probs(model, s.tokens, s.response_length, TEMPERATURE).detach() for s in samples]
        return np.concatenate(rows) * np.concatenate([sample.loss_mask for sample in samples])

    ours = np.concatenate(result.log_probs)
    np.testing.assert_allclose(np.concatenate(continued.log_probs), ours, atol=1e-5)
    for model in (adapted, merged):
        np.testing.assert_allclose(ours, log_probs_under(model), atol=1e-3)
    penalty = 0.5 * np.square(ours - log_probs_under(reference)).sum() / 2
    assert penalty > 1
    assert result.loss == pytest.approx(penalty - ours.sum(), rel=1e-4)


def test_after_an_interrupted_update_the_half_changed_weights_cannot_be_saved(tiny, samples, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with small_trainer(tiny()) as trainer:
        trainer.forward_backward(samples)
        monkeypatch.setattr("trainer_jax.engine.optimizer._update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.optim_step()
        with pytest.raises(UserError, match="cut short"):
            trainer.save(tmp_path / "saved")


def test_a_trainer_leaves_the_process_as_it_was(tiny):
    def state():
        return dict(os.environ), signal.getsignal(signal.SIGTERM), sys.getswitchinterval()

    before = state()
    with tandem.Trainer(tiny(), lora_rank=0, trainer={"mesh": {"fsdp": 1}}):
        assert state() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rnak": 4}, "lora_rnak is not a setting"),
        ({"lora_rank": -1}, "lora.rank = -1"),
        ({"lora_alpha": 8}, "lora.alpha = 8.0 has no effect"),
        ({"trainer_warmup_steps": 3}, "does not read trainer.warmup_steps"),
        ({"algorithm": {"name": "grpo"}}, "does not read algorithm.name"),
        ({"rollout_custom_rm_path": len}, "does not read rollout.custom_rm_path"),
    ],
)
def test_a_wrong_or_unread_setting_is_refused(tiny, settings, message):
    with pytest.raises(UserError, match=message):
        tandem.Trainer(tiny(), **settings)


def test_a_model_object_is_refused(reference):
    with pytest.raises(UserError, match="must be a path or a name on the hub, but it is a LlamaForCausalLM"):
        tandem.Trainer(reference)


@pytest.mark.matrix
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}])
def test_an_export_keeps_the_tower_and_the_multi_token_layer(tiny, tmp_path, settings):
    model = towers.with_tower(tiny("qwen3.5-text"), tmp_path / "model")
    with small_trainer(model, weights_dtype="bfloat16", **settings) as trainer:
        exported = towers.tensors(trainer.export(tmp_path / "export", merge=True))
    torch.testing.assert_close(exported, towers.tensors(model), rtol=0, atol=0, check_dtype=False)
