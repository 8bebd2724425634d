"""A setting that cannot affect the training is refused, for every algorithm."""

import tomllib

import pytest
import tomli_w

from bridge.errors import UserError
from tandem.commands.check import check
from tandem.config import RunConfig, load_config, validate
from tandem.inputs.unused_settings import refuse_unused_settings
from tests.support.processes import write_project
from trainer_jax.rl.algorithms import ALGORITHMS, AlgorithmSettings

CLIPPED = {"grpo", "dr_grpo", "dapo", "rloo", "gspo", "cispo", "reinforce_pp", "ppo"}
# For each setting, a value that is not its default, and the algorithms whose formulas have it.
USERS = {
    "clip_low": (0.1, CLIPPED),
    "clip_high": (0.5, CLIPPED),
    "max_ratio": (3, {"cispo", "dppo", "distill"}),
    "max_shift": (0.1, {"dppo", "distill"}),
    "gamma": (0.9, {"reinforce_pp", "ppo"}),
    "gae_lambda": (0.5, {"ppo"}),
    "value_clip": (0.5, {"ppo"}),
    "critic_learning_rate": (1e-3, {"ppo"}),
    "critic_warmup_steps": (2, {"ppo"}),
    "teacher": (["127.0.0.1:7800"], {"distill"}),
    "kl_estimator": ("k1", set()),
    "correction_low": (0.1, set()),
    "correction_high": (3, set()),
    "normalisation": ("constant", set(ALGORITHMS)),
    "correction": ("masked", set(ALGORITHMS)),
    "minibatches": (2, set(ALGORITHMS)),
    "passes": (2, set(ALGORITHMS)),
    "mtp_weight": (0.2, set(ALGORITHMS)),
    **dict.fromkeys(("kl_weight", "entropy_weight", "balance_weight", "distill_weight"), (0.1, set(ALGORITHMS))),
}


@pytest.fixture
def configured(tmp_path):
    return lambda **sections: validate(RunConfig, {"run_dir": str(tmp_path), "model": {"path": "model"}} | sections)


def refusal(config, has_experts=False):
    try:
        refuse_unused_settings(config, has_experts)
    except UserError as error:
        return str(error)
    return ""


def test_each_algorithm_takes_exactly_the_settings_that_it_uses(configured):
    assert {*USERS, "name", "advantage", "loss"} == set(AlgorithmSettings.model_fields)
    for setting, (value, users) in USERS.items():
        refusals = {name: refusal(configured(algorithm={"name": name, setting: value})) for name in ALGORITHMS}
        assert {name for name, message in refusals.items() if not message} == users, setting
        assert all(message.startswith(f"algorithm.{setting} = ") for message in refusals.values() if message)


@pytest.mark.parametrize(
    ("section", "unused", "remedy"),
    [
        ("algorithm", {"clip_high": 0.3}, {"loss": "clip"}),
        ("algorithm", {"clip_high": 0.3}, {"loss": "mine.py:loss"}),
        ("algorithm", {"gamma": 0.9}, {"advantage": "mine.py:advantage"}),
        ("algorithm", {"kl_estimator": "k2"}, {"kl_weight": 0.1}),
        ("algorithm", {"correction_low": 0.1, "correction": "truncated"}, {"correction": "masked"}),
        ("algorithm", {"correction_high": 3}, {"correction": "truncated"}),
        ("algorithm", {"teacher": ["127.0.0.1:7800"]}, {"distill_weight": 0.5}),
        ("algorithm", {"gae_lambda": 0.5, "name": "ppo", "advantage": "centred"}, {"advantage": "gae"}),
        ("algorithm", {"max_ratio": 8, "name": "cispo", "clip_high": 1}, {"clip_high": 7}),
        ("algorithm", {"clip_high": 9, "name": "cispo", "max_ratio": 2}, {"max_ratio": 10}),
        ("trainer", {"final_rate_share": 0.1}, {"schedule": "cosine"}),
        ("trainer", {"muon_momentum": 0.5}, {"optimizer": "muon"}),
        ("lora", {"alpha": 16}, {"rank": 8}),
        ("lora", {"targets": ["q_proj"]}, {"rank": 8}),
        ("lora", {"merge": True}, {"rank": 8}),
    ],
)
def test_a_setting_is_refused_until_what_it_belongs_to_is_chosen(configured, section, unused, remedy):
    assert refusal(configured(**{section: unused})).startswith(f"{section}.{next(iter(unused))} = ")
    assert not refusal(configured(**{section: unused | remedy}))


def test_with_muon_adams_settings_are_refused_only_if_every_trained_parameter_is_an_adapter(configured):
    trainer, lora = {"optimizer": "muon", "adam_beta2": 0.9}, {"rank": 8}
    assert refusal(configured(trainer=trainer, lora=lora)).startswith("trainer.adam_beta2 = 0.9 has no effect")
    assert not refusal(configured(trainer=trainer))
    assert not refusal(configured(trainer=trainer, lora=lora, algorithm={"name": "ppo"}))


def test_only_a_mixture_of_experts_has_a_router_to_freeze(configured):
    config = configured(trainer={"freeze_router": True})
    assert "trainer.freeze_router = True has no effect" in refusal(config)
    assert not refusal(config, has_experts=True)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_config_with_every_setting_written_out_is_taken(configured, name):
    written = configured(algorithm={"name": name}).model_dump(exclude_none=True)
    assert written["algorithm"]["gae_lambda"] == 0.95
    assert not refusal(validate(RunConfig, tomllib.loads(tomli_w.dumps(written))))


def test_a_run_that_has_recorded_an_unused_setting_can_be_resumed_but_gets_no_other(configured, tmp_path, caplog):
    config = configured(algorithm={"clip_high": 0.3})
    (tmp_path / "config.toml").write_text(tomli_w.dumps(config.model_dump(exclude_none=True)))
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    assert not refusal(config)
    assert "algorithm.clip_high = 0.3 has no effect" in caplog.text
    assert refusal(configured(algorithm={"clip_high": 0.4})).startswith("algorithm.clip_high = 0.4 ")


def test_check_refuses_one_that_other_commands_can_still_load(tiny, tmp_path):
    config = load_config(write_project(tmp_path, tiny()), {"algorithm": {"name": "dppo", "clip_high": 0.28}})
    with pytest.raises(UserError, match=r"algorithm\.clip_high = 0\.28 has no effect, .* is trust_region, .* Remove"):
        check(config, None)
