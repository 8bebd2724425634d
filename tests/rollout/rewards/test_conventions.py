"""Rewards that were written for verl or TRL run as they are."""

import asyncio
import copy
import dataclasses
import re

import pytest

from bridge.errors import UserError
from bridge.settings import naming_objects
from rollout import Args, Sample
from rollout.episodes.groups import generate_group
from rollout.log_probs import VersionSpan
from rollout.scheduling.hooks import check_plugins

CHAT = [{"role": "user", "content": "What is 1 + 1?"}]
PLACES = [pytest.param(0, id="thread"), pytest.param(1, id="worker", marks=pytest.mark.slow)]


@pytest.fixture
def named():
    with naming_objects() as name:
        yield lambda function: name(function, "reward")


def finished(response, **fields):
    return Sample(response=response, status=Sample.Status.COMPLETED, **copy.deepcopy(fields))


def score(args, *samples):
    check_plugins(args, [])
    return asyncio.run(generate_group(args, list(samples), {}, False))


@pytest.mark.parametrize("workers", PLACES)
@pytest.mark.parametrize("group_rm", [False, True])
def test_verls_reward_gets_the_row_and_its_dictionary_may_hold_text(plugin, workers, group_rm):
    source = """
        def reward(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
            is_right = solution_str == ground_truth
            return {"score": is_right * extra_info.get("worth", kwargs["worth"]), "acc": is_right, "pred": data_source}
        """
    args = Args(custom_rm_path=plugin(source), reward_kwargs={"worth": 7}, reward_workers=workers, group_rm=group_rm)
    row = {"data_source": "gsm8k", "extra_info": {"worth": 3}}
    samples = score(args, finished("2", label="2", metadata=row), finished("1", label="2"), finished("2", label="2"))
    assert [sample.reward for sample in samples] == [3, 0, 7]
    assert samples[0].scores == {"score": 3, "acc": 1}
    assert samples[0].metadata["reward_details"] == {"pred": "gsm8k"}


@pytest.mark.parametrize("workers", PLACES)
@pytest.mark.parametrize(("group_rm", "size"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("parameter", ["completions", "solution_strs"])
def test_a_reward_of_lists_gets_one_sample_or_with_group_rm_the_group(plugin, workers, group_rm, size, parameter):
    source = (
        f"import numpy\ndef reward({parameter}): return numpy.array(list(map(int, {parameter}))) * len({parameter})"
    )
    args = Args(custom_rm_path=plugin(source), reward_workers=workers, group_rm=group_rm)
    assert [sample.reward for sample in score(args, finished("3"), finished("5"))] == [3 * size, 5 * size]


def test_trls_reward_gets_the_prompts_the_columns_and_completions_of_the_prompts_shape(named):
    calls = []

    async def reward(prompts, completions, **kwargs):
        calls.append({"prompts": prompts, "completions": completions, **kwargs})
        return [1, 1]

    args = Args(custom_rm_path=named(reward), group_rm=True)
    args.add_columns("math", ["function", "hint"], "solution")
    args.add_columns("code", [], "tests")
    tokens = {"tokens": [5, 6, 7], "response_length": 2, "weight_versions": [VersionSpan("a", 4, 0, 2)]}
    chat = finished("2", prompt=CHAT, label="two", task_set="math", metadata={"function": "add"}, **tokens)
    score(args, chat, finished("pass", prompt="def f():", label="f()", task_set="code", tokens=[5]))
    [call] = calls
    assert call["trainer_state"].global_step == 4
    expected = {
        "prompts": [CHAT, "def f():"],
        "completions": [[{"role": "assistant", "content": "2"}], "pass"],
        "completion_ids": [[6, 7], []],
        "solution": ["two", None],
        "tests": [None, "f()"],
        "function": ["add", None],
        "hint": [None, None],
    }
    assert {name: call[name] for name in expected} == expected


@pytest.mark.parametrize("held_out", ["test", "train"])
def test_trls_reward_does_not_get_a_column_that_only_another_set_has(named, held_out):
    def scored(reward):
        args = Args(custom_rm_path=named(reward), reward_workers=0)
        args.add_columns("train", ["solution"], "")
        args.add_columns(held_out, ["answer"], "")
        return score(args, finished("2", task_set=held_out, metadata={"answer": "2"}))[0]

    with pytest.raises(UserError, match=f"needs the column 'solution', but the tasks of the set {held_out} have only"):
        scored(lambda completions, solution, **kwargs: [completions == solution])
    assert "KeyError: 'solution'" in scored(lambda completions, **kwargs: [completions == kwargs["solution"]]).error
    assert scored(lambda completions, solution=(7,), **kwargs: solution).reward == 7


def test_reward_kwargs_must_reach_one_of_the_rewards(named):
    settings = {"reward_kwargs": {"worth": 7}, "reward_workers": 0}
    trl = named(lambda completions, **kwargs: [kwargs.get("worth", 1)])
    for rewards in ({"rm_type": "math"}, {"rewards": {"trl": {"custom_rm_path": trl}}}):
        with pytest.raises(UserError, match="reward_kwargs is only for rewards with verl's parameters"):
            check_plugins(Args(**rewards, **settings), [])
    verl = {"custom_rm_path": named(lambda solution_str, worth: worth)}
    assert score(Args(custom_rm_path=trl, rewards={"verl": verl}, **settings), finished("a"))[0].total_reward == 8


@pytest.mark.parametrize("workers", PLACES)
def test_none_skips_only_that_trl_reward_and_what_it_logs_does_not_count(plugin, workers, caplog):
    source = """
        def digits(completions, log_metric, log_extra, **kwargs):
            log_metric("length", len(completions[0]))
            log_extra("seen", completions)
            return [int(text) if text.isdigit() else None for text in completions]
        def short(completions, **kwargs):
            return [1.0 if len(text) < 3 else float("nan") for text in completions]
        """
    digits = plugin(source, "digits")
    rewards = {"short": {"custom_rm_path": digits.replace(":digits", ":short"), "weight": 0.5}}
    args = Args(custom_rm_path=digits, rewards=rewards, reward_workers=workers)
    samples = score(args, *map(finished, ["12", "no", "100", "neither"]))
    assert [sample.total_reward for sample in samples] == [12.5, 0.5, 100, None]
    assert [sample.error for sample in samples] == [None] * 4
    assert samples[0].scores == {"digits": 12, "digits/length": 2, "short": 1}
    assert samples[0].metadata["reward_details"] == {"seen": "12"}
    assert "weights a part" not in caplog.text


def test_rewards_of_all_three_kinds_add_up_and_only_trls_none_is_skipped(named):
    @dataclasses.dataclass
    class Unhashable:
        worth: int

        def __call__(self, completions, **kwargs):
            return [self.worth] * len(completions)

    def verl(solution_str, ground_truth, method="strict"):
        return {"score": 10, "pred": method} if solution_str else None

    rewards = {"verl": {"custom_rm_path": named(verl)}, "trl": {"custom_rm_path": named(Unhashable(100))}}
    own = named(lambda config, completions: [1] * len(completions))
    args = Args(custom_rm_path=own, rewards=rewards, group_rm=True, reward_workers=0)
    assert [sample.total_reward for sample in score(args, finished("a"), finished(""))] == [111, None]


@pytest.mark.parametrize(
    ("signature", "keywords", "message"),
    [
        ("predict_str, ground_truth", {}, "needs the argument predict_str, but .* solution_str"),
        ("solution_str, weight=1", {"wieght": 2}, "has no such parameter. Did you mean weight"),
        ("solution_str, **kwargs", {"ground_truth": 2}, "ground_truth, which comes from each sample"),
        ("args, sample", {"weight": 2}, "reward_kwargs is only for rewards with verl's parameters"),
        ("text", {}, r"must take \(args, sample\).*verl's.*TRL's"),
        ("completions, solutions, **kwargs", {}, "needs the column 'solutions'.*Did you mean solution"),
    ],
)
def test_a_reward_that_cannot_be_called_stops_the_run(plugin, signature, keywords, message):
    args = Args(custom_rm_path=plugin(f"def reward({signature}): return 0"), reward_kwargs=keywords, reward_workers=0)
    with pytest.raises(UserError, match=message):
        score(args, finished("a", metadata={"solution": "a"}))


@pytest.mark.parametrize("signature", ["args, s, prompts=0", "_, sample, completions=0", "a, s, ground_truth=0"])
def test_a_reward_of_args_and_a_sample_may_have_a_parameter_with_another_frameworks_name(plugin, signature):
    path = plugin(f"async def reward({signature}): return int({signature.split(', ')[1]}.response)")
    assert score(Args(custom_rm_path=path), finished("4"))[0].reward == 4


@pytest.mark.parametrize("returned", [1.0, None, [1, 2], "1", {"a": 1}])
def test_a_trl_reward_must_return_one_value_for_each_completion(named, returned):
    [sample] = score(Args(custom_rm_path=named(lambda completions: returned), reward_workers=0), finished("a"))
    assert sample.status == Sample.Status.FAILED
    assert re.fullmatch(r"The reward <lambda> must return a list of 1, .*", sample.error)


@pytest.mark.slow
def test_the_rewards_that_trl_ships_give_in_a_worker_what_their_formulas_do(named):
    from trl import rewards

    functions = {
        "accuracy": rewards.accuracy_reward,
        "reasoning": rewards.reasoning_accuracy_reward,
        "format": rewards.think_format_reward,
        "cosine": rewards.get_cosine_scaled_reward(max_len=8),
        "repetition": rewards.get_repetition_penalty_reward(ngram_size=2),
        "overlong": rewards.get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=4),
    }
    args = Args(rewards={name: {"custom_rm_path": named(each)} for name, each in functions.items()}, reward_workers=1)
    args.add_columns("train", [], "solution")
    fields = {"prompt": CHAT, "task_set": "train", "tokens": [9, 1, 2, 1, 2], "response_length": 4}
    right, wrong, unreadable = score(
        args,
        finished(r"<think>Easy.</think> \boxed{2}", label="$2$", **fields),
        finished(r"\boxed{3}", label="$2$", **fields),
        finished(r"<think>Hm.</think> \boxed{2}", label="", **fields),
    )
    # The response has half of the cosine's length, two distinct pairs among three, and half of the overlong span.
    by_tokens = {"repetition": -1 / 3, "overlong": -0.5}
    assert right.reward == pytest.approx({"accuracy": 1, "reasoning": 1, "format": 1, "cosine": 0.75, **by_tokens})
    assert wrong.reward == pytest.approx({"accuracy": 0, "reasoning": 0, "format": 0, "cosine": -0.75, **by_tokens})
    assert unreadable.reward == pytest.approx({"format": 1, **by_tokens})
    assert wrong.metadata["reward_details"]["solution"] == "$2$"


@pytest.mark.parametrize(("label_key", "expected"), [(None, 1), ("", 1), ("answer", 2)])
def test_verls_reward_gets_verls_ground_truth_unless_label_key_names_another(named, label_key, expected):
    args = Args(custom_rm_path=named(lambda solution_str, ground_truth: ground_truth), reward_workers=0)
    args.add_columns("train", ["reward_model"], label_key)
    sample = finished("a", label=2, task_set="train", metadata={"reward_model": {"ground_truth": 1}})
    assert score(args, sample)[0].reward == expected
