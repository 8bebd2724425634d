"""Reads tasks from a JSONL file, and orders them into an endless stream."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from bridge.errors import UserError, some_of


@dataclass(frozen=True)
class Task:
    row: int
    prompt: str | list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]
    origin: str  # File and line, for error messages.


def _is_message(turn: Any) -> bool:
    return isinstance(turn, dict) and "role" in turn and (turn.get("content") is not None or "tool_calls" in turn)


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return bool(prompt) and all(map(_is_message, prompt))
    return isinstance(prompt, str) and bool(prompt.strip())


def _parse(line: str, row: int, origin: str, prompt_key: str, label_key: str) -> Task:
    try:
        columns = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{origin}, column {error.colno}: {error.msg}. Each line must be one JSON object.") from None
    if not isinstance(columns, dict):
        raise UserError(f"{origin}: each line must be one JSON object, not a {type(columns).__name__}.")
    for key, setting in ((prompt_key, "data.prompt_key"), (label_key, 'data.label_key ("" for no label)')):
        if columns.get(key) is None and (key or setting == "data.prompt_key"):
            found = some_of((repr(name) for name, value in columns.items() if value is not None), 10) or "none"
            raise UserError(f"{origin}: no value in the column {key!r}. Its columns are {found}. Check {setting}.")
    if not _is_prompt(columns[prompt_key]):
        raise UserError(f"{origin}: the column {prompt_key!r} must be text, or messages with a role and content.")
    metadata = {key: value for key, value in columns.items() if key not in (prompt_key, label_key)}
    return Task(row, columns[prompt_key], columns.get(label_key), metadata, origin)


def read_tasks(path: str | Path, prompt_key: str = "prompt", label_key: str = "label") -> list[Task]:
    tasks: list[Task] = []
    try:
        with Path(path).open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    tasks.append(_parse(line, len(tasks), f"{path}, line {number}", prompt_key, label_key))
    except OSError as error:
        raise UserError(f"Cannot read the tasks in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as JSONL in UTF-8.") from None
    if not tasks:
        raise UserError(f"{path} holds no tasks.")
    return tasks


def _shuffled(offset: int, rows: int, key: str) -> int:
    """A permutation that needs no table: a Feistel network, applied until it lands on a row."""
    bits = max(4, (rows.bit_length() + 1) // 2)
    while True:
        left, right = divmod(offset, 1 << bits)
        for turn in range(6):
            left, right = right, left ^ xxh3_64_intdigest(f"{key} {turn} {right}".encode()) % (1 << bits)
        if (offset := left << bits | right) < rows:
            return offset


def task_at(tasks: Sequence[Task], position: int, shuffle: bool, seed: int) -> Task:
    """The task at `position` in epoch after epoch. No state is involved, so a resumed run needs only the position."""
    epoch, offset = divmod(position, len(tasks))
    return tasks[_shuffled(offset, len(tasks), f"{seed} {epoch}") if shuffle else offset]
