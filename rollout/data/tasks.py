"""Defines `Task`, and turns a row of any file format into one."""

import ast
import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bridge.errors import UserError, some_of

# Stored digests depend on this order of keys. See `in_normal_form`.
NORMAL_ORDER = ("role", "type", "id", "function", "name", "description", "parameters", "properties", "required")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\]\s*""", re.DOTALL)
# NumPy prints a list of strings without commas, and so does pandas in a CSV file. Python would concatenate them.
TEXT = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
NUMPY_TEXTS = re.compile(rf"\s*\[(?:(?:{TEXT.pattern})\s+)+(?:{TEXT.pattern})\]\s*")

# Where verl's files keep the label.
VERL_COLUMN = "reward_model"
VERL_LABEL = f"{VERL_COLUMN}.ground_truth"

Rows = Iterator[tuple[str, Any]]
"""The rows of a file, as pairs of a place, such as "line 3", and the row."""


@dataclass(frozen=True)
class Task:
    """One row of a task set. `metadata` has the columns other than the prompt and the label."""

    row: int
    prompt: str | list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]
    origin: str  # File and line, for error messages.


class Columns(NamedTuple):
    """The names of the columns that hold a task's prompt, label and tools."""

    prompt: str = "prompt"
    label: str = "label"  # Empty if the tasks have no label.
    tools: str = "tools"


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _normalized(value: Any) -> Any:
    if isinstance(value, dict):
        keys = [*(key for key in NORMAL_ORDER if key in value), *sorted(value.keys() - set(NORMAL_ORDER), key=str)]
        return {key: _normalized(value[key]) for key in keys if value[key] is not None}
    return [_normalized(item) for item in value] if isinstance(value, list) else value


def in_normal_form(task: Task, with_tools: bool = True) -> Task:
    """Remove what differs between file formats: the nulls in messages and tools, and the order of their keys.

    A set's digest is computed from this form, so that a run still resumes after its file is converted.
    """
    metadata = task.metadata
    if with_tools and "tools" in metadata:
        metadata = metadata | {"tools": _normalized(metadata["tools"])}
    return replace(task, prompt=_normalized(task.prompt), metadata=metadata)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") is None:
        return False
    return any(message.get(key) is not None for key in ("content", "tool_calls", "function_call"))


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return bool(prompt) and all(map(_is_message, prompt))
    return isinstance(prompt, str) and bool(prompt.strip())


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _value_at(row: dict[str, Any], key: str) -> Any:
    """Return the row's value for `key`. A key with dots may name a field of a nested column."""
    value: Any = row
    for part in [key] if key in row else key.split("."):
        value = _structured(value)
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _required(row: dict[str, Any], key: str, setting: str, origin: str) -> Any:
    value = _value_at(row, key)
    if _is_missing(value):
        found = some_of(map(repr, row), 10) or "none"
        raise UserError(f"{origin}: no value in the column {key!r}. Its columns are {found}. Check {setting}.")
    return value


def _python_literal(text: str) -> Any:
    if NUMPY_TEXTS.fullmatch(text):
        text = f"[{','.join(TEXT.findall(text))}]"
    return ast.literal_eval(text)


def _structured(value: Any) -> Any:
    """Parse a cell that holds a list or a dictionary, as JSON or as pandas writes it. Return other values unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _other_spelling(names: Collection[str], key: str) -> str | None:
    """If `key` is absent, return the one name that differs from it only in case, such as `PROMPT` for `prompt`."""
    if not key or key in names:
        return None
    alike = [name for name in names if str(name).strip().casefold() == key.casefold()]
    return alike[0] if len(alike) == 1 else None


def _with_known_names(row: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Rename the prompt and label columns to the spelling that the settings use."""
    keys = [key for whole in (columns.prompt, columns.label) for key in (whole, whole.partition(".")[0])]
    names = {_other_spelling(row, key): key for key in keys}
    return {names.get(name, name): value for name, value in row.items()}


def has_prompt(row: dict[str, Any], columns: Columns) -> bool:
    return _is_prompt(_value_at(_with_known_names(row, columns), columns.prompt))


def parse_prompt(value: Any, column: str, origin: str) -> str | list[dict[str, Any]]:
    if isinstance(value, str) and MESSAGES_AS_TEXT.fullmatch(value):
        value = _structured(value)
        if isinstance(value, str):
            raise UserError(f"{origin}: the column {column!r} looks like chat messages, but is not valid JSON.")
    if isinstance(value, list):
        value = [_structured(message) for message in value]
    if not _is_prompt(value):
        raise UserError(f"{origin}: the column {column!r} must be text, or messages with a role and content.")
    if isinstance(value, str):
        return value
    # Templates test for a field with `"tool_calls" in message`, so a null one must be absent.
    return [{key: field for key, field in message.items() if field is not None} for message in value]


def _tools(value: Any, column: str, origin: str) -> list[dict[str, Any]]:
    tools = _structured(value)
    if isinstance(tools, list):
        tools = [_structured(tool) for tool in tools]
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"{origin}: the column {column!r} must be a list of tool schemas. Check tools_key.")
    return tools


def _label(row: dict[str, Any], key: str, origin: str) -> Any:
    """Return the row's label. A row in verl's format, which has no `label` column, needs no `label_key`."""
    if key == Columns().label and key not in row and VERL_COLUMN in row:
        key = VERL_LABEL
    return _required(row, key, 'label_key ("" for no label)', origin)


def parse_task(row: Any, number: int, origin: str, columns: Columns) -> Task:
    """Turn row `number` into a task. Raises a `UserError` that names `origin` if the row is not one."""
    if not isinstance(row, dict):
        raise UserError(f"{origin}: each row must be one JSON object, not a {type(row).__name__}.")
    row = _with_known_names({key: value for key, value in row.items() if not _is_missing(value)}, columns)
    prompt = parse_prompt(_required(row, columns.prompt, "prompt_key", origin), columns.prompt, origin)
    label = _label(row, columns.label, origin) if columns.label else None
    metadata = {key: value for key, value in row.items() if key not in columns}
    nested = _structured(metadata.get("metadata"))  # slime's data sets keep their metadata in this column.
    if isinstance(nested, dict):
        metadata = nested | {key: value for key, value in metadata.items() if key != "metadata"}
    if "choices" in metadata:
        metadata["choices"] = _structured(metadata["choices"])
    if tools := row.get(columns.tools):
        metadata["tools"] = _tools(tools, columns.tools, origin)
    return Task(number, prompt, label, metadata, origin)


def with_known_metadata(task: Task, columns: Columns) -> Task:
    """Copy a column such as `Tools` or `RM_TYPE` to the lower-case key that Tandem reads. The original stays too."""
    metadata = dict(task.metadata)
    if (name := _other_spelling(metadata, "metadata")) and isinstance(nested := _structured(metadata[name]), dict):
        metadata = nested | metadata
    for key in ("rm_type", "label_kind", "choices", "data_source", "entry_point", "func_name"):
        if name := _other_spelling(metadata, key):
            metadata[key] = _structured(metadata[name])
    name = None if "tools" in metadata else _other_spelling(metadata, columns.tools)
    if name and re.match(r"""\s*\[\s*['"]?\{""", str(metadata[name])):  # Other values are not meant as schemas.
        metadata["tools"] = _tools(metadata[name], name, task.origin)
    return replace(task, metadata=metadata)
