"""A task, and how a row of any format becomes one."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.errors import UserError, some_of

# The order in which these keys of messages and tool schemas are usually written.
USUAL_ORDER = ("role", "type", "id", "function", "name", "description", "parameters", "properties", "required")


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


def _without_nulls(value: Any) -> Any:
    """Parquet gives each dictionary the keys of all those in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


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


def _required(row: dict[str, Any], key: str, setting: str, origin: str) -> Any:
    """A key with dots may reach into a nested column."""
    value: Any = row
    for part in [key] if key in row else key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        found = some_of(map(repr, row), 10) or "none"
        raise UserError(f"{origin}: no value in the column {key!r}. Its columns are {found}. Check {setting}.")
    return value


def _tools(value: Any, column: str, origin: str) -> list[dict[str, Any]]:
    try:
        tools = _without_nulls(json.loads(value)) if isinstance(value, str) else value
    except json.JSONDecodeError:
        tools = None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"{origin}: the column {column!r} must be a list of tool schemas. Check tools_key.")
    return _in_usual_order(tools)


def parse_task(row: Any, number: int, origin: str, columns: Columns) -> Task:
    if not isinstance(row, dict):
        raise UserError(f"{origin}: each row must be one JSON object, not a {type(row).__name__}.")
    row = _without_nulls(row)
    prompt = _required(row, columns.prompt, "prompt_key", origin)
    label = _required(row, columns.label, 'label_key ("" for no label)', origin) if columns.label else None
    if not _is_prompt(prompt):
        raise UserError(f"{origin}: the column {columns.prompt!r} must be text, or messages with a role and content.")
    metadata = {key: value for key, value in row.items() if key not in columns}
    if isinstance(metadata.get("metadata"), dict):  # Where slime's data sets keep theirs.
        metadata = metadata.pop("metadata") | metadata
    if tools := row.get(columns.tools):
        metadata["tools"] = _tools(tools, columns.tools, origin)
    return Task(number, _in_usual_order(prompt), label, metadata, origin)
