import asyncio
import os.path
import subprocess
import sys
from pathlib import Path

import pytest

from bridge.errors import UserError
from rollout import Args, Sample, load_function
from rollout.episode import score
from rollout.plugins import check_signature


@pytest.fixture
def plugin(tmp_path):
    def write(source, file="reward.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(source)
        return f"{tmp_path / file}:reward"

    return write


def reward_of(path, **fields):
    return asyncio.run(score(Args(custom_rm_path=path), Sample(**fields))).reward


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def reward(args, sample): return sample.response == 'yes'", 1.0),
        ("async def reward(args, sample): return args.n_samples_per_prompt", 8.0),
        ("import numpy\ndef reward(args, sample): return {'a': numpy.float32(0.5)}", {"a": 0.5}),
        ("def reward(args, sample): return 0", 0.0),
        ("def reward(args, sample): return None", None),
    ],
)
def test_a_reward_is_a_float_named_floats_or_none(plugin, source, expected):
    assert repr(reward_of(plugin(source), response="yes")) == repr(expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("float('nan')", "gave nan"),
        ("next(iter([]))", "StopIteration"),
        ("__import__('sys').exit(3)", "SystemExit"),
        ("'1'", "gave '1'"),
        ("1 / 0", r"ZeroDivisionError.*reward.py, line 1"),
    ],
)
def test_a_broken_reward_is_an_error_and_never_a_zero(plugin, body, message):
    with pytest.raises(UserError, match=message):
        reward_of(plugin(f"def reward(args, sample): return {body}"))


def test_a_samples_own_reward_wins_even_from_a_file_of_the_same_name(plugin):
    first, second = (plugin(f"def reward(args, sample): return {n}", f"{n}/reward.py") for n in (1, 2))
    assert (reward_of(first), reward_of(first, custom_rm_path=second)) == (1, 2)


def test_a_plugin_is_named_by_module_or_by_file(plugin):
    assert load_function("os.path.join") is os.path.join
    plugin("ANSWER = 42", "beside_the_plugin.py")
    assert load_function(plugin("from beside_the_plugin import ANSWER\ndef reward(): return ANSWER"))() == 42


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(args, sample): ...", "Did you mean rewards"),
        ("def reward(sample): ...", r"must take \(args, sample\)"),
        ("\nimport not_installed", r"No module named 'not_installed'.*line 2"),
        ("def reward(:", "SyntaxError"),
    ],
)
def test_a_wrong_plugin_is_explained(plugin, source, message):
    with pytest.raises(UserError, match=message):
        check_signature(plugin(source), "args", "sample")


@pytest.mark.parametrize(("response", "reward"), [("There are 75.", 1), ("43 or 75", 0), ("750", 0), ("none", 0)])
def test_the_quick_start_rewards_the_first_number(response, reward):
    path = Path(__file__).parents[2] / "examples" / "stock" / "reward.py"
    assert reward_of(f"{path}:first_number", response=response, label="75") == reward


def test_a_reward_that_hangs_does_not_keep_the_process_alive():
    script = (
        "import asyncio, threading; from rollout.plugins import call\n"
        "asyncio.run(asyncio.wait_for(call(threading.Event().wait), 0.1))"
    )
    assert (
        "TimeoutError"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stderr
    )
