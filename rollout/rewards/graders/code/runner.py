"""Runs inside the sandbox: applies the resource limits, and then carries out one job. It imports nothing of Tandem's.

A job has one of three roles. A `program` is a reply that reads its input and prints its answer. A `solution` is a reply
whose functions are called, and `tests` are the task's code that calls them. Those two run in separate sandboxes, and
exchange only plain values over a pair of pipes. So a reply cannot read its tests, or change how they compare values.
"""

import builtins
import json
import os
import resource
import site
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TextIO

# The exit statuses of the tests.
PASSED = 0
FAILED = 1
NOTHING_CALLED = 3

SOLUTION_MODULE = "solution"
MAX_OPEN_FILES = 64
COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes)}


def encode(value: Any) -> Any:
    """Write a plain value as JSON can hold it, keeping its type. A subclass becomes its built-in base class."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, dict):
        return ["dict", [encode(item) for item in value.items()]]
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    if isinstance(value, Iterator | range):
        return encode(list(value))
    raise TypeError(f"A {type(value).__name__} is not a plain value.")


def decode(value: Any) -> Any:
    """Reverse `encode`. Whatever it is given, the result has only built-in types."""
    if not isinstance(value, list):
        return value
    name, encoded = value
    items = [decode(item) for item in encoded]
    if name == "complex":
        return complex(*items)
    return dict(items) if name == "dict" else COLLECTIONS[name](items)


def _send(pipe: TextIO, value: Any) -> None:
    print(json.dumps(encode(value)), file=pipe, flush=True)


def _execute(source: str, name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Run `source` as the module `name`, which starts with the variables `given`. Return its variables."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(given)
    exec(compile(source, name, "exec"), vars(module))
    return vars(module)


def _open_pipes(job: dict[str, Any]) -> tuple[TextIO, TextIO]:
    incoming, outgoing = job["pipes"]
    return os.fdopen(incoming), os.fdopen(outgoing, "w")


def run_program(job: dict[str, Any]) -> None:
    _execute(job["source"], "__main__", {})


def run_solution(job: dict[str, Any]) -> None:
    """Answer each call from the tests with the function's result, or with the classes of its exception."""
    import typing  # Starter code often has annotations such as List[int], and no import.

    calls, results = _open_pipes(job)
    variables = _execute(job["source"], SOLUTION_MODULE, {name: getattr(typing, name) for name in typing.__all__})
    for line in calls:
        name, arguments, keywords = decode(json.loads(line))
        # The method comes first, since `from heapq import *` or the like may also define its name.
        is_method = hasattr(variables.get("Solution"), name)
        function = getattr(variables["Solution"](), name) if is_method else variables[name]
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            classes = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"]
            _send(results, (classes[0], str(error)))
        else:
            _send(results, (None, result))


class _Solution:
    """Calls the functions of the reply, which runs in the other sandbox."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._results, self._calls = _open_pipes(job)
        self.was_called = False

    def function(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: self._call(name, arguments, keywords)

    def _call(self, *call: Any) -> Any:
        self.was_called = True
        try:
            _send(self._calls, call)
            error_name, result = decode(json.loads(self._results.readline()))
            if error_name is None:
                return result
            kind = vars(builtins)[error_name]
            # StopIteration would end a loop of the tests early, as if nothing were left to check.
            if not issubclass(kind, Exception) or issubclass(kind, StopIteration):
                raise TypeError(error_name)
            error = kind(result)
        except BaseException:  # The reply has exited or sent nonsense, which no test may catch as an expected error.
            os._exit(FAILED)
        raise error


def run_tests(job: dict[str, Any]) -> None:
    """Run the tests, and exit with their verdict."""
    solution = _Solution(job)
    module = sys.modules[SOLUTION_MODULE] = ModuleType(SOLUTION_MODULE)
    vars(module).update(__getattr__=solution.function, __all__=[])
    given: dict[str, Any] = {name: solution.function(name) for name in job["functions"]}
    given |= {name: __import__(name) for name in job["modules"]}
    try:
        _execute(job["source"], "__main__", given)
    except BaseException:
        os._exit(FAILED if solution.was_called else NOTHING_CALLED)
    os._exit(PASSED if solution.was_called else NOTHING_CALLED)


ROLES = {"program": run_program, "solution": run_solution, "tests": run_tests}


def main(job_file: int, started_pipe: int) -> None:
    with os.fdopen(job_file) as file:
        job = json.load(file)
    limits = {
        resource.RLIMIT_CPU: job["cpu_seconds"],
        resource.RLIMIT_AS: job["memory_bytes"],
        resource.RLIMIT_FSIZE: job["output_bytes"] + 1,  # The extra byte shows that a program went over the limit.
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    site.setquit()  # Programs expect `exit` and `quit`.
    sys.set_int_max_str_digits(0)
    del sys.argv[1:]
    # The pipe is closed before the reply runs, so a reply cannot pass its failure off as the sandbox's.
    os.write(started_pipe, b"1")
    os.close(started_pipe)
    ROLES[job["role"]](job)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
