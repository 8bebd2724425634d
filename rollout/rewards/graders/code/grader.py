"""Finds the program in a reply, runs it against the task's tests, and decides whether it passes.

The verdict never rests on what the reply's process says about itself. Its answers are compared in another process.
"""

import re
import signal
import textwrap
from functools import cache
from typing import Any

from bridge.errors import UserError
from rollout import workers
from rollout.args import Args
from rollout.rewards.graders.code import runner, sandbox
from rollout.rewards.graders.code.cases import Case, Script, read_tests
from rollout.rewards.graders.code.sandbox import Limits, SandboxError
from rollout.rewards.graders.thoughts import final_reply
from rollout.sample import Sample

PASSED = "passed"
# Linux kills a process that has used up its CPU time. bubblewrap reports a signal as a shell does.
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
PYTHON_TAGS = ("python", "python3", "py")
_BLOCK = re.compile(r"```(?P<tag>[\w+#-]*)[ \t\r]*\n(?P<code>.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


def program_in(reply: str) -> str:
    """Return the last block of Python, or else the last block that names no language, or else the whole reply."""
    blocks = list(_BLOCK.finditer(reply))
    tagged = [block["code"] for block in blocks if block["tag"].lower() in PYTHON_TAGS]
    untagged = [block["code"] for block in blocks if not block["tag"]]
    return textwrap.dedent((tagged or untagged or [reply])[-1])


def _words_by_line(text: bytes) -> list[list[bytes]]:
    return [line.split() for line in text.strip().splitlines()]


def _run_case(limits: Limits, program: str, case: Case) -> str:
    with sandbox.start(limits, {"role": "program", "source": program}, case.input) as running:
        status = running.wait()
        output = running.output()
    if output is None:
        return "too much output"
    if status is None or status in KILLED:
        return "out of time"
    if status:
        return f"exit status {status}"
    return PASSED if _words_by_line(output) == _words_by_line(case.output.encode()) else "wrong output"


def _run_script(limits: Limits, program: str, script: Script) -> str:
    with (
        sandbox.pipe() as (calls_in, calls_out),
        sandbox.pipe() as (results_in, results_out),
        sandbox.start(limits, {"role": "solution", "source": program}, pipes=(calls_in, results_out)),
        sandbox.start(limits, {"role": "tests", **script._asdict()}, pipes=(results_in, calls_out)) as tests,
    ):
        status = tests.wait()
    if status == runner.NOTHING_CALLED:
        raise ValueError("The task's tests ended before they called any function of the reply, so they test nothing.")
    if status is None:
        return "out of time"
    return PASSED if status == runner.PASSED else "a test failed"


def judge(limits: Limits, program: str, label: Any, entry_point: Any) -> str:
    """Run the tests until one fails. Return `PASSED`, or else what went wrong."""
    tests = read_tests(label, entry_point)
    if isinstance(tests, Script):
        return _run_script(limits, program, tests)
    for number, case in enumerate(tests, 1):
        verdict = _run_case(limits, program, case)
        if verdict != PASSED:
            return f"test {number}: {verdict}"
    return PASSED


def _limits(args: Args) -> Limits:
    is_isolated = args.code_sandbox != "none"
    return Limits(is_isolated, args.code_timeout, args.code_memory_mb * 2**20, args.code_output_mb * 2**20)


@cache
def _try_sandbox(limits: Limits) -> None:
    with sandbox.start(limits, {"role": "program", "source": ""}):
        pass


def check_sandbox(args: Args) -> None:
    """Raise `UserError` unless the sandbox starts on this host."""
    try:
        _try_sandbox(_limits(args))
    except SandboxError as error:
        if args.code_sandbox == "none":
            raise UserError(f"The code grader cannot run a program. {error}") from None
        raise UserError(
            f"The code grader runs what the model writes, so it needs a sandbox. {error}\n"
            "bubblewrap must be allowed to create namespaces, which a container may forbid. If the whole run is "
            'isolated already, set rollout.code_sandbox = "none".'
        ) from None


def _entry_point(sample: Sample) -> Any:
    """Return the name of the function to test, from HumanEval's column or LiveCodeBench's."""
    return sample.metadata.get("entry_point") or sample.metadata.get("func_name")


def known_solutions(sample: Sample) -> list[str]:
    """Check the sample's tests, and return a program for `tandem check` to try: its `solution` column, if any."""
    read_tests(sample.label, _entry_point(sample))
    return [program_in(str(sample.metadata.get("solution") or "pass"))]


async def code(args: Args, sample: Sample) -> float:
    """Score 1 if the reply's program passes all of the task's tests, and otherwise 0."""
    program = program_in(final_reply(sample, args.tokenizer))
    entry_point = _entry_point(sample)
    verdict = await workers.call(judge, _limits(args), program, sample.label, entry_point, most=args.reward_workers)
    sample.metadata = sample.metadata | {"code_verdict": verdict}
    return float(verdict == PASSED)
