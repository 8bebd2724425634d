"""Keeps a run folder's `config.toml`, and its log of changed settings. Secrets are redacted from both."""

import time
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from bridge.redaction import redact_settings
from rollout.sample import to_json
from tandem.config import RunConfig
from tandem.precedence import by_dotted_name
from tandem.records.record_files import StepLines, replace_text

CONFIG = "config.toml"
FIRST_CONFIG = "config.first.toml"
CHANGES = "changes.jsonl"
# Settings that say only where a run takes place and how long it is. A job scheduler may change them at each start.
_INCIDENTAL = (
    "run_dir",
    "trainer.steps",
    "trainer.epochs",
    "trainer.hosts",
    "trainer.mesh",
    "weights.listen",
    "buffer.listen",
    "rollout.servers",
    "metrics.prometheus",
)


class Change(NamedTuple):
    name: str
    before: Any
    after: Any

    @property
    def is_incidental(self) -> bool:
        return any(self.name == name or self.name.startswith(f"{name}.") for name in _INCIDENTAL)

    def __str__(self) -> str:
        return f"{self.name} (was {_shown(self.before)}, is {_shown(self.after)})"


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value!s:.80}"


def _without_none(value: Any) -> Any:
    """Leave out the settings that are None, since TOML has no null. They read back as None."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return value


def _to_save(config: RunConfig, exclude_defaults: bool = False) -> dict[str, Any]:
    return redact_settings(_without_none(config.model_dump(exclude_defaults=exclude_defaults)))


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values by their dotted names, without the tables that hold them."""
    return {name: value for name, value in by_dotted_name(settings).items() if not isinstance(value, Mapping)}


def _read(path: Path) -> dict[str, Any]:
    """Return a saved config, or nothing if it is missing or damaged. Secrets that the file holds are redacted."""
    try:
        return redact_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (FileNotFoundError, ValueError):
        return {}


class SavedSettings:
    """The settings that a run folder has on record: the current ones, the first ones, and each change."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / CONFIG
        self._changes = StepLines(folder / CHANGES)
        self._first = folder / FIRST_CONFIG

    def first(self) -> dict[str, Any]:
        """Return the oldest settings on record, as nested tables."""
        return _read(self._first) or _read(self.path)

    def values(self) -> dict[str, Any]:
        """Return the saved settings by their dotted names. There are none if the file is missing or damaged."""
        return _flat(_read(self.path))

    @property
    def is_damaged(self) -> bool:
        return self.path.exists() and not _read(self.path)

    def changes(self, config: RunConfig) -> list[Change]:
        """Return how `config` differs from the saved settings.

        A setting that the file lacks is no change while it has its default.
        """
        if not (saved := self.values()):
            return []
        now = _flat(_to_save(config))
        changes = []
        for name in saved | _flat(_to_save(config, exclude_defaults=True)):
            before, after = saved.get(name), now.get(name)
            if before != after and to_json(before) != to_json(after):  # NaN differs from itself, but its JSON does not.
                changes.append(Change(name, before, after))
        return changes

    def write(self, config: RunConfig, step: int) -> None:
        """Save `config` as the settings of the steps after `step`, and log the values that it replaces."""
        if changes := self.changes(config):
            if not self._first.exists():
                self.copy_to(self._first)
            before = {change.name: change.before for change in changes}
            after = {change.name: change.after for change in changes}
            self._changes.append({"step": step, "time": round(time.time()), "before": before, "after": after})
            self._changes.sync()
        if self.is_damaged:
            self.path.replace(self.path.with_name(f"{CONFIG}.damaged"))
        replace_text(self.path, tomli_w.dumps(_to_save(config)))

    def copy_to(self, path: Path) -> None:
        if settings := _read(self.path):
            replace_text(path, tomli_w.dumps(settings))
