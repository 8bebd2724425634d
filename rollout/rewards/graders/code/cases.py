"""Reads a task's label as tests. Every function here raises `ValueError` for a label that cannot test a reply."""

import ast
import builtins
import json
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from rollout.rewards.graders.code.runner import SOLUTION_MODULE

FORMS = 'Python code with assert statements, {"inputs": [...], "outputs": [...]}, or [{"input": ..., "output": ...}]'
# These tests call one function. They compare its results as JSON, which the expected values are written in.
# In Python, True equals 1, so each truth value is replaced by something that equals only itself.
CALLS = """
import json
from {module} import {name} as function
def strict(value):
    if isinstance(value, dict):
        return dict(zip(value, map(strict, value.values())))
    if isinstance(value, list):
        return list(map(strict, value))
    return ("bool", value) if isinstance(value, bool) else value
for arguments, accepted in json.loads({cases!r}):
    assert strict(json.loads(json.dumps(function(*arguments)))) in strict(accepted)
"""


class Case(NamedTuple):
    """What a program reads, and what it must print."""

    input: str
    output: str


class Script(NamedTuple):
    """Python code that calls the reply's functions, and raises an exception if they are wrong."""

    source: str
    functions: list[str]
    """The names that stand for functions of the reply, unless the code defines them itself."""
    modules: list[str]
    """The standard modules that the code uses, whether or not it imports them."""


def read_tests(label: Any, entry_point: Any = None) -> list[Case] | Script:
    """Return the tests in a label. `entry_point` names the reply's function, for tests that do not name it."""
    if isinstance(label, str):
        with suppress(ValueError):
            label = json.loads(label)
    if isinstance(label, list) and label and all(isinstance(each, str) for each in label):
        label = "\n".join(label)
    if isinstance(label, str):
        return _script(label, entry_point)
    if isinstance(label, list) and all(isinstance(each, dict) and {"input", "output"} <= each.keys() for each in label):
        label = {
            "inputs": [each["input"] for each in label],
            "outputs": [each["output"] for each in label],
            "fn_name": _called_function(label, entry_point),
        }
    if not (isinstance(label, dict) and all(isinstance(label.get(key), list) for key in ("inputs", "outputs"))):
        raise ValueError(f"The label must be {FORMS}, not {label!r:.100}.")
    inputs = label["inputs"]
    outputs = label["outputs"]
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(
            f"The label has {len(inputs)} inputs and {len(outputs)} outputs. It needs the same number of each, "
            "and at least one."
        )
    return _calls(label["fn_name"], inputs, outputs) if label.get("fn_name") else _cases(inputs, outputs)


def _called_function(cases: list[dict[str, Any]], entry_point: Any) -> str | None:
    """Return the function that cases in LiveCodeBench's form call, or None if they are a program's input."""
    is_call = [each.get("testtype") == "functional" for each in cases]
    if not any(is_call):
        return None
    if not all(is_call):
        raise ValueError("Some of the tests are functional and others are not. A task can have only one kind.")
    metadata = cases[0].get("metadata")
    name = metadata.get("func_name") if isinstance(metadata, dict) else None
    return _function_name(name or entry_point, "The tests are functional, so the column func_name or entry_point")


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int) for line in lines):
        raise ValueError(f"A program reads and prints text, not {value!r:.100}. To call a function, give its fn_name.")
    return "\n".join(map(str, lines))


def _cases(inputs: list[Any], outputs: list[Any]) -> list[Case]:
    cases = [Case(_text(given), _text(expected)) for given, expected in zip(inputs, outputs, strict=True)]
    if not any(case.output.strip() for case in cases):
        raise ValueError("Every expected output is empty, so a program that does nothing would pass.")
    return cases


def _function_name(name: Any, key: str) -> str:
    if not (isinstance(name, str) and name.strip().isidentifier()):
        raise ValueError(f"{key} must be the name of a function, not {name!r:.100}.")
    return name.strip()


def _calls(name: Any, inputs: list[Any], outputs: list[Any]) -> Script:
    """Write the tests of one function, given the arguments and the result of each call."""
    if all(isinstance(each, str) for each in (*inputs, *outputs)):  # LiveCodeBench has a line of JSON for each value.
        try:
            inputs = [[json.loads(line) for line in each.strip().split("\n")] for each in inputs]
            accepted = [[json.loads(each)] for each in outputs]
        except ValueError:
            raise ValueError(
                "With fn_name, an input that is text must have a line of JSON for each argument."
            ) from None
    elif all(isinstance(each, list) and len(each) == 1 for each in outputs):  # APPS may wrap each result in a list.
        accepted = [[each, each[0]] for each in outputs]
    else:
        accepted = [[each] for each in outputs]
    if not all(isinstance(each, list) for each in inputs):
        raise ValueError("With fn_name, each input must be a list of arguments.")
    try:
        cases = json.dumps(list(zip(inputs, accepted, strict=True)))
    except TypeError as error:
        raise ValueError(f"With fn_name, the inputs and outputs must be JSON values. {error}.") from None
    return Script(CALLS.format(module=SOLUTION_MODULE, name=_function_name(name, "fn_name"), cases=cases), [], [])


def _script(source: str, entry_point: Any) -> Script:
    """Check tests that are written in Python, and add the calls of any test functions that they only define."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"The label is neither JSON nor Python: {error.msg}, in line {error.lineno}.") from None
    nodes = list(ast.walk(tree))
    for node in nodes:
        _refuse_unsupported(node)
    if not any(isinstance(node, ast.Assert) for node in nodes):
        raise ValueError(f"The label has no assert statement. It must be {FORMS}.")
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = owners & sys.stdlib_module_names
    # A reply must not replace a built-in function such as `abs`, which the tests may compare with.
    functions = {name for name in names - modules if not hasattr(builtins, name) and not name.startswith("__")}
    lines = [source]
    for node in nodes:
        if not isinstance(node, ast.FunctionDef) or node.name in names:
            continue
        if node in tree.body:
            lines += _call_of(node, entry_point)
        elif node.name.startswith("test"):
            raise ValueError(f"{node.name} would not be run. Define it at the top level, outside any class or block.")
    return Script("\n".join(lines), sorted(functions), sorted(modules))


def _call_of(function: ast.FunctionDef, entry_point: Any) -> list[str]:
    """Return the lines that run a function which the tests define but never call. There are none if it is no test."""
    if function.name == "check":
        name = _function_name(entry_point, "The tests never call check(), so the column entry_point")
        return [f"check(__import__({SOLUTION_MODULE!r}).{name})"]
    if not (function.name.startswith("test") or _runs_tests(function)):
        return []
    if function.args.args:
        raise ValueError(f"The test {function.name} takes arguments, but the tests do not run under pytest.")
    return [f"{function.name}()"]


def _runs_tests(function: ast.FunctionDef) -> bool:
    """Return whether a function such as `main` takes no arguments, and has an assert statement or names a test."""
    nodes = list(ast.walk(function))
    names_test = any(isinstance(node, ast.Name) and node.id.startswith(("test", "check")) for node in nodes)
    has_assert = any(isinstance(node, ast.Assert) for node in nodes)
    return not ast.unparse(function.args) and (has_assert or names_test)


def _refuse_unsupported(node: ast.AST) -> None:
    """Refuse code that would fail every reply, or that would be skipped."""
    imported = []
    if isinstance(node, ast.Import):
        imported = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        imported = [node.module or "."]
    for module in imported:
        if module.partition(".")[0] not in (*sys.stdlib_module_names, SOLUTION_MODULE):
            raise ValueError(f"The tests import {module}, but the sandbox has only Python's standard library.")
    if isinstance(node, ast.ClassDef | ast.AsyncFunctionDef) and "test" in node.name.lower():
        raise ValueError(f"{node.name} would not be run. Write tests as assert statements, or as plain functions.")
    if isinstance(node, ast.Name) and node.id == "Solution":
        raise ValueError("The tests cannot use a class of the reply. Call a method of Solution as a plain function.")
