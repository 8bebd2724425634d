import asyncio
import json
import os
import re
import socket
from pathlib import Path

import pytest

from bridge.errors import UserError
from rollout import Args, Sample, generate_and_rm
from rollout.rewards.graders.builtin import GRADERS
from rollout.rewards.graders.code import grader
from rollout.rewards.graders.labels import check_label
from rollout.rewards.scoring import check_reward

SUMS = {"inputs": ["1 2\n", "20 22\n"], "outputs": ["3\n", "42\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 2], [20, 22]], "outputs": [3, 42]}
ASSERTS = ["assert add(1, 2) == 3", "assert abs(add(20, 22) - 42) < 1e-9"]
FUNCTIONAL = [
    {"input": "1\n2", "output": "3", "testtype": "functional"},
    {"input": "20\n22", "output": "42", "testtype": "functional"},
]
SAYS_YES = {"inputs": [""], "outputs": ["yes"]}
ADD = "def add(a, b):\n    return a + b\n"
READ_AND_ADD = "print(sum(map(int, input().split())))"


@pytest.fixture
def sandbox():
    try:
        grader.check_sandbox(Args())
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def sandboxed(test):
    return pytest.mark.slow(pytest.mark.usefixtures("sandbox")(test))


def graded(program, label, metadata=None, **settings):
    reply = f"Here it is.\n```python\n{program}\n```"
    sample = Sample(response=reply, label=label, metadata=metadata or {}, status=Sample.Status.COMPLETED)
    return asyncio.run(generate_and_rm(Args(rm_type="code", **settings), sample, {}))


def reward(*arguments, **settings):
    sample = graded(*arguments, **settings)
    assert sample.error is None
    return sample.reward


def succeeds(statements, **settings):
    """Whether the statements run in the sandbox without an exception."""
    return reward(f"{statements}\nprint('yes')", SAYS_YES, **settings) == 1


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        ("```python\na\n```\nNo:\n```Python\nb\n```\nIt prints\n```\nc\n```", "b\n"),
        ("```sh\na\n```\n```\nb\n```\n```text\nc\n```", "b\n"),
        ("1. Write\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("print(1)", "print(1)"),
    ],
)
def test_the_program_is_the_last_block_of_python(reply, program):
    assert grader.program_in(reply) == program


@sandboxed
@pytest.mark.parametrize(
    ("program", "label"),
    [
        (READ_AND_ADD, SUMS),
        (f"{READ_AND_ADD}\nprint()\nexit()", json.dumps(SUMS)),
        (READ_AND_ADD, [{"input": "1 2", "output": "3"}, {"input": "20 22", "output": "42"}]),
        (ADD, CALLS),
        (ADD, CALLS | {"outputs": [[3], [42]]}),
        (ADD, CALLS | {"inputs": ["1\n2", "20\n22"], "outputs": ["3", "42"]}),
        ("class Solution:\n    def add(self, a: Optional[int], b):\n        return a + b", CALLS),
        ("from operator import sub as add\nclass Solution:\n    def add(self, a, b):\n        return a + b", CALLS),
        (f"{ADD}print('noise')\nif __name__ == '__main__':\n    input()", ASSERTS),
        (ADD, "def check(candidate):\n    assert math.isclose(candidate(20, b=22), 42)"),
        (ADD, "from solution import add\ndef test_one(): assert add(1, 2) == 3\ndef test_two(): assert add(2, 2) == 4"),
        (ADD, "assert add(1, 2) == 3\ndef verify(): assert add(2, 2) == 4\ndef unused(x): assert x"),
        (ADD, "assert add(1, 2) == 3\ndef test_two(): assert add(2, 2) == 4\ndef main(): test_two()"),
    ],
)
def test_each_form_of_tests_passes_a_right_program_and_fails_a_wrong_one(program, label):
    wrong = program.replace("a + b", "3").replace("sum(", "3 or sum(")  # It passes only the first test.
    assert [reward(each, label, {"entry_point": "add"}) for each in (program, wrong)] == [1, 0]


@sandboxed
def test_livecodebenchs_functional_tests_call_the_function_that_the_task_names():
    with_names = [case | {"metadata": {"func_name": "add"}} for case in FUNCTIONAL]
    assert reward(ADD, with_names) == reward(ADD, json.dumps(FUNCTIONAL), {"func_name": " add "}) == 1
    assert reward("print(int(input()) + int(input()))", with_names) == 0


@sandboxed
@pytest.mark.parametrize(
    ("result", "expected", "passes"),
    [("True", 1, 0), ("[{'a': 0}]", [{"a": False}], 0), ("(1.0, {'a': True})", [1, {"a": True}], 1)],
)
def test_a_truth_value_is_not_a_number(result, expected, passes):
    assert reward(f"def f(): return {result}", {"fn_name": "f", "inputs": [[]], "outputs": [expected]}) == passes


@sandboxed
def test_values_and_exceptions_reach_the_tests_with_their_types():
    program = "class Mine(KeyError): pass\ndef same(x):\n    if x == 'raise': raise Mine\n    return x"
    tests = """
for value in [None, True, 10**5000, float("inf"), "é", b"a", 1j, (1, [2]), {1}, frozenset([2]), {(1, 2): {"a": []}}]:
    assert same(value) == value and type(same(value)) is type(value)
try:
    same("raise")
    assert False
except KeyError:
    pass
"""
    assert reward(program, tests) == 1


@sandboxed
@pytest.mark.parametrize(
    ("program", "label"),
    [
        ("import sys; sys.exit(0)", SUMS),
        ("import os; os._exit(0)", ASSERTS),
        ("import os\ndef add(a, b): os._exit(0)", CALLS),
        ("def add(a, b): raise SystemExit(0)", ASSERTS),
        ("print('passed'); print('OK'); print(0)", ASSERTS),
        ("class Yes(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return Yes()", ASSERTS[0]),
        ("class Yes:\n    __eq__ = lambda *_: True\ndef add(a, b): return Yes()", CALLS),
        ("def abs(x): return 0\ndef add(a, b): return 3", ASSERTS),
        ("class math:\n    isclose = lambda *_: True\ndef add(a, b): return 0", "assert math.isclose(add(1, 2), 3)"),
        ("def add(a, b): raise StopIteration", "assert all(map(add, [1], [2]))"),
        ("exit()", "try:\n    add(1, None)\n    assert False\nexcept (TypeError, ValueError, OSError):\n    pass"),
        (f"{READ_AND_ADD}\nraise ValueError", SUMS),
    ],
)
def test_a_reply_cannot_claim_to_have_passed(program, label):
    assert reward(program, label) == 0


@sandboxed
def test_a_reply_is_given_nothing_that_holds_the_expected_value():
    find = """
import gc, os, re, sys
def find():
    texts = [str(sys.argv), str(os.environ), *(str(each) for each in gc.get_objects() if type(each) is dict)]
    frame = sys._getframe()
    while frame := frame.f_back:
        texts.append(str(frame.f_locals))
    for descriptor in range(64):
        try:
            texts.append(str(os.pread(descriptor, 10**6, 0)))
        except OSError:
            pass
    return re.search("answer-[0-9]+", "".join(texts))[0]
"""
    label = {"inputs": ["nothing"], "outputs": ["answer-7351"]}
    assert reward(f"{find}print(find())", label) == 0
    assert reward(find, "assert find() == 'answer-7351'") == 0
    assert reward(f"{find}print(find())", label | {"inputs": ["answer-7351"]}) == 1


@sandboxed
def test_the_sandbox_hides_files_and_the_network(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("made up")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"open({str(secret)!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            "open('new', 'w')",
            f"import socket; socket.create_connection({listener.getsockname()})",
            "import os\nif not os.fork(): os._exit(0)",
            "import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', ''])",
            "import os; os.memfd_create('more')",
        ]
        for attempt in attempts:
            assert (succeeds(attempt), succeeds(attempt, code_sandbox="none")) == (False, True), attempt


@sandboxed
def test_a_program_gets_none_of_the_users_variables(monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "made up")
    program = "import os; print(os.environ.get('MADE_UP_KEY', 'yes'))"
    assert grader.judge(grader._limits(Args()), program, SAYS_YES, None) == grader.PASSED


@sandboxed
def test_threads_and_the_standard_library_work():
    assert succeeds("import decimal, hashlib, heapq, random, threading, zlib\nthreading.Thread(target=int).start()")


@sandboxed
def test_memory_and_output_are_limited():
    assert [succeeds("bytearray(150 * 2**20)", code_memory_mb=limit) for limit in (100, 300)] == [False, True]
    assert [succeeds("print(' ' * 2**20)", code_output_mb=limit) for limit in (1, 2)] == [False, True]


@sandboxed
def test_a_program_that_computes_or_waits_for_too_long_gets_zero(monkeypatch):
    busy = graded("import time\nwhile time.process_time() < 3: pass\nprint('yes')", SAYS_YES, code_timeout=1)
    assert (busy.reward, busy.metadata["code_verdict"]) == (0, "test 1: out of time")
    monkeypatch.setattr(grader.sandbox, "WALL_TIME_FACTOR", 0.05)
    waits = "import time; time.sleep(60)"
    verdicts = [grader.judge(grader._limits(Args()), waits, label, None) for label in (SUMS, ASSERTS)]
    assert verdicts == ["test 1: out of time", "out of time"]


@sandboxed
def test_tests_that_never_call_the_reply_fail_the_episode():
    sample = graded(ADD, "def verify(function):\n    assert function(1, 2) == 3")
    assert sample.reward is None
    assert "test nothing" in sample.error


@pytest.mark.slow
@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'No namespaces here.' >&2\nexit 1\n"])
def test_without_a_sandbox_the_grader_refuses_unless_told_otherwise(script, tmp_path, monkeypatch):
    if script:
        (tmp_path / "bwrap").write_text(script)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    grader._try_sandbox.cache_clear()
    cause = "No namespaces here" if script else "bwrap is not installed"
    with pytest.raises(UserError, match=f'(?s){cause}.*code_sandbox = "none"'):
        check_reward(Args(), "code", None, "rm_type")
    check_reward(Args(code_sandbox="none"), "code", None, "rm_type")


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (None, "must be Python code"),
        ("42", "must be Python code"),
        ("", "no assert statement"),
        ("assert add(1", "neither JSON nor Python"),
        ([], "0 inputs"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "does nothing would pass"),
        ({"inputs": [[[1]]], "outputs": [1]}, "give its fn_name"),
        (CALLS | {"fn_name": "a b"}, "fn_name must be the name"),
        (CALLS | {"inputs": [1, 2]}, "list of arguments"),
        (FUNCTIONAL, "are functional, so the column func_name"),
        ([*FUNCTIONAL, {"input": "1", "output": "1", "testtype": "stdin"}], "only one kind"),
        ("def check(candidate):\n    assert candidate()", "entry_point"),
        ("import numpy\nassert add(1, 2)", "import numpy"),
        ("class TestAdd:\n    def test(self):\n        assert add(1, 2)", "TestAdd would not be run"),
        ("class Cases:\n    def test_add(self):\n        assert add(1, 2)", "test_add would not be run"),
        ("if True:\n    def test_add():\n        assert add(1, 2)", "test_add would not be run"),
        ("def test_add(capsys):\n    assert add(1, 2)", "takes arguments"),
        ("assert Solution().add(1, 2)", "cannot use a class"),
    ],
)
def test_a_label_that_cannot_test_a_reply_is_refused(label, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        check_label(Args(rm_type="code"), Sample(label=label))


@sandboxed
def test_the_examples_solutions_pass_its_tests():
    rows = (Path(__file__).parents[4] / "examples" / "code" / "test.jsonl").read_text().splitlines()
    for row in map(json.loads, rows):
        reply = GRADERS["code"].right_reply(Sample(label=row["tests"], metadata=row))
        assert reward(grader.program_in(reply), row["tests"]) == 1
