"""A task, and how a row of any format becomes one."""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.errors import UserError, some_of

# The order in which these keys of messages and tool schemas are usually written.
USUAL_ORDER = ("role", "type", "id", "function", "name", "description", "parameters", "properties", "required")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\]\s*""", re.DOTALL)


@dataclass(frozen=True)
class Task:
    row: int
    prompt: str | list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]
    origin: str  # File and line, for error messages.


class Columns(NamedTuple):
    prompt: str = "prompt"
    label: str = "label"  # Empty for none.
    tools: str = "tools"


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _in_usual_order(value: Any) -> Any:
    """Templates print dictionaries, and Parquet keeps one order of keys for a whole column."""
    if isinstance(value, dict):
        keys = [*(key for key in USUAL_ORDER if key in value), *sorted(value.keys() - set(USUAL_ORDER))]
        return {key: _in_usual_order(value[key]) for key in keys}
    return [_in_usual_order(item) for item in value] if isinstance(value, list) else value


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn)


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return bool(prompt) and all(map(_is_message, prompt))
    return isinstance(prompt, str) and bool(prompt.strip())


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _required(row: dict[str, Any], key: str, setting: str, origin: str) -> Any:
    """A key with dots may reach into a nested column."""
    value: Any = row
    for part in [key] if key in row else key.split("."):
        value = value.get(part) if isinstance(value := _structured(value), dict) else None
    if _is_missing(value):
        found = some_of(map(repr, row), 10) or "none"
        raise UserError(f"{origin}: no value in the column {key!r}. Its columns are {found}. Check {setting}.")
    return value


def _structured(value: Any) -> Any:
    """A table's cell holds a list or a dictionary as JSON, or as pandas writes it. Any other text stays text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _prompt(value: Any, column: str, origin: str) -> str | list[dict[str, Any]]:
    if isinstance(value, str) and MESSAGES_AS_TEXT.fullmatch(value) and isinstance(value := _structured(value), str):
        raise UserError(f"{origin}: the column {column!r} looks like chat messages, but is not valid JSON.")
    if not _is_prompt(value := without_nulls(value)):
        raise UserError(f"{origin}: the column {column!r} must be text, or messages with a role and content.")
    return _in_usual_order(value)


def _tools(value: Any, column: str, origin: str) -> list[dict[str, Any]]:
    tools = without_nulls(_structured(value))
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"{origin}: the column {column!r} must be a list of tool schemas. Check tools_key.")
    return _in_usual_order(tools)


def parse_task(row: Any, number: int, origin: str, columns: Columns) -> Task:
    if not isinstance(row, dict):
        raise UserError(f"{origin}: each row must be one JSON object, not a {type(row).__name__}.")
    row = {key: value for key, value in row.items() if not _is_missing(value)}
    prompt = _prompt(_required(row, columns.prompt, "prompt_key", origin), columns.prompt, origin)
    label = _required(row, columns.label, 'label_key ("" for no label)', origin) if columns.label else None
    metadata = {key: value for key, value in row.items() if key not in columns}
    if isinstance(nested := _structured(metadata.get("metadata")), dict):  # Where slime's data sets keep theirs.
        metadata = nested | {key: value for key, value in metadata.items() if key != "metadata"}
    if "choices" in metadata:
        metadata["choices"] = _structured(metadata["choices"])
    if tools := row.get(columns.tools):
        metadata["tools"] = _tools(tools, columns.tools, origin)
    return Task(number, prompt, label, metadata, origin)
