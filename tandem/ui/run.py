"""What the page asks about a run folder."""

import tomllib
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bridge.errors import UserError
from bridge.huggingface import read_json
from tandem.run_folder import FORMAT_VERSION
from tandem.ui.episodes import Step
from tandem.ui.lines import Lines, parse
from tandem.ui.tokens import find_tokenizer

KINDS = ("rollouts", "evals")
MAX_TIMELINE_STEPS = 200
STEPS_KEPT_INDEXED = 8


def _numbers(text: bytes) -> dict[str, float]:
    metrics = parse(text)
    numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)}
    return numbers | {"step": int(metrics["step"])}


def _busy_seconds(spans: list[list[Any]]) -> float:
    """Time in which spans overlap counts once."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted((start, end) for what, start, end, _ in spans if what != "wait"):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


class Run:
    def __init__(self, path: Path) -> None:
        if not (path / "run.json").is_file():
            raise UserError(f"{path} is not a run folder: it has no run.json. Name the run_dir of a run.")
        if (found := read_json(path / "run.json").get("format_version")) != FORMAT_VERSION:
            raise UserError(f"{path} has run format {found}, and this Tandem reads {FORMAT_VERSION}. Upgrade it.")
        self._path = path.resolve()
        self._metrics = Lines(self._path / "metrics.jsonl", _numbers)
        self._timeline = Lines(self._path / "timeline.jsonl", lambda text: int(parse(text)["step"]))
        self._tokenizer: Tokenizer | None = None
        self.step = lru_cache(STEPS_KEPT_INDEXED)(partial(Step, self._path))

    def _config(self) -> dict[str, Any]:
        try:
            return tomllib.loads((self._path / "config.toml").read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            return {}

    def tokenizer(self) -> Tokenizer | None:
        """Looks again until there is one, since a live run's first checkpoint brings a copy."""
        self._tokenizer = self._tokenizer or find_tokenizer(self._path, self._config())
        return self._tokenizer

    def _steps(self, kind: str) -> list[int]:
        return sorted(int(file.stem) for file in self._path.glob(f"{kind}/*.jsonl") if file.stem.isdecimal())

    def news(self, edition: str, have: int) -> dict[str, Any]:
        """The metrics after the first `have`, or all of them if the file is no longer that edition."""
        current, lines = self._metrics.index()
        timeline_edition, timeline = self._timeline.index()
        return {
            "name": "/".join(self._path.parts[-2:]) if self._path.name == "explore" else self._path.name,
            "model": self._config().get("model", {}).get("path", ""),
            "edition": current,
            "metrics": [line.summary for line in lines[have if edition == current else 0 :]],
            "timeline": f"{timeline_edition}:{len(timeline)}",
            "steps": {kind: self._steps(kind) for kind in KINDS},
            "has_tokenizer": self.tokenizer() is not None,
        }

    def timeline(self, last: int | None, count: int) -> dict[str, Any]:
        """A lane for the trainer and for each server, over the `count` steps that end with `last`."""
        lines = [line for line in self._timeline.index()[1] if last is None or line.summary <= last]
        lines = lines[-max(1, min(count, MAX_TIMELINE_STEPS)) :]
        lanes: dict[str, list[list[Any]]] = defaultdict(list)
        for record in self._timeline.read(lines):
            for who, what, start, end in record.get("spans", []):
                lanes[who].append([what, start, end, record["step"]])
        return {
            "steps": [line.summary for line in lines],
            "lanes": [{"who": who, "busy": _busy_seconds(spans), "spans": spans} for who, spans in lanes.items()],
        }
