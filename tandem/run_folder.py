"""The folder that a run writes, and resumes from."""

import io
import json
import logging
import math
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from filelock import FileLock, Timeout

from bridge.errors import UserError
from bridge.huggingface import read_json
from rollout.explorer import Position
from rollout.replay import read_samples
from rollout.sample import Sample, to_json
from tandem.config import RunConfig
from tandem.stopwatch import Span

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TIMELINE = "timeline.jsonl"
# What a run overwrites or prunes. In a folder that is not yet a run, these are somebody else's.
OWNED = ("config.toml", "metrics.jsonl", "rollouts", "evals", "checkpoints", "model", "gaps", TIMELINE)


def _replace(path: Path, content: str | bytes) -> None:
    """A kill leaves either the old content or the new."""
    path.parent.mkdir(exist_ok=True)
    scratch = path.with_name(f".{path.name}.tmp")
    scratch.write_bytes(content.encode() if isinstance(content, str) else content)
    scratch.replace(path)


def _without_none(value: Any) -> Any:
    """TOML has no null. A setting left out reads back as None."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return value


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints, self.model, self.logs = (self.path / name for name in ("checkpoints", "model", "logs"))
        self._metrics, self._config, self._marker = (
            self.path / n for n in ("metrics.jsonl", "config.toml", "run.json")
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder or check the one that exists, and keep other trainers out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._marker.exists():
            for name in (name for name in OWNED if (self.path / name).exists()):
                raise UserError(f"{self.path} is not a run folder, and its {name} would be lost. Use a new run_dir.")
            _replace(self._marker, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        if (found := read_json(self._marker).get("format_version")) != FORMAT_VERSION:
            raise UserError(f"{self.path} has run format {found}, and this Tandem reads {FORMAT_VERSION}. Upgrade it.")
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another trainer is using {self.path}.") from None
        with lock:
            yield

    def check_continuation(self, config: RunConfig, step: int, fixed: Sequence[str] = ()) -> None:
        """Make sure that starting after `step` with `config` continues this run, and loses nothing."""
        if not step and self.model.exists():
            raise UserError(f"{self.path} has a trained model but no checkpoint to resume. Use a new run_dir.")
        if not (step and self._config.exists()):
            return
        try:
            earlier = _flat(tomllib.loads(self._config.read_text(encoding="utf-8-sig")))
        except ValueError as error:
            raise UserError(f"{self._config} is not valid TOML in UTF-8: {error}") from None
        now = _flat(_without_none(config.model_dump()))
        changed = [name for name in earlier if now.get(name) != earlier[name]]
        for name in (name for name in changed if name in fixed):
            raise UserError(f"{self.path} has {name} = {earlier[name]}, not {now.get(name)}. Use a new run_dir.")
        if changed := [name for name in changed if name not in ("run_dir", "trainer.steps", "trainer.epochs")]:
            log.warning("These settings differ from the run so far: %s.", ", ".join(changed))

    @property
    def exported_step(self) -> int | None:
        """The step whose weights `model` holds."""
        return read_json(self._marker).get("exported_step") if self.model.exists() else None

    def record_export(self, step: int | None) -> None:
        _replace(self._marker, json.dumps(read_json(self._marker) | {"exported_step": step}) + "\n")

    @property
    def explored(self) -> Position:
        """How far `tandem explore` has filled this folder."""
        return Position.model_validate(read_json(self._marker).get("explored", {}))

    def record_explored(self, position: Position) -> None:
        _replace(self._marker, json.dumps(read_json(self._marker) | {"explored": position.model_dump()}) + "\n")

    def write_config(self, config: RunConfig) -> None:
        _replace(self._config, tomli_w.dumps(_without_none(config.model_dump())))

    def rewind(self, step: int) -> None:
        """Drop the record of the steps after `step`, which are about to run again. At 0, drop it all."""
        last = step or -1
        for file in filter(Path.exists, (self._metrics, self.path / TIMELINE)):
            lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
            # A line without its end was being written when the run was killed.
            kept = (line for line in lines if line.endswith("\n") and line.strip() and json.loads(line)["step"] <= last)
            _replace(file, "".join(kept))
        for file in (
            *self.path.glob("rollouts/*.jsonl"),
            *self.path.glob("evals/*.jsonl"),
            *self.path.glob("gaps/*.npz"),
        ):
            if file.stem.isdecimal() and int(file.stem) > last:
                file.unlink()
        for unfinished in (*self.checkpoints.glob("*.orbax-checkpoint-tmp*"), *self.path.glob(".model-*")):
            shutil.rmtree(unfinished)

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(to_json(finite) + "\n")

    def append_timeline(self, step: int, spans: Sequence[Span]) -> None:
        rounded = [(who, what, round(start, 3), round(end, 3)) for who, what, start, end in spans]
        with (self.path / TIMELINE).open("a", encoding="utf-8") as file:
            file.write(to_json({"step": step, "spans": rounded}) + "\n")

    def write_gaps(self, step: int, gaps: Mapping[int, np.ndarray]) -> None:
        """By line of the step's rollouts."""
        content, values = io.BytesIO(), np.concatenate([[], *gaps.values()], dtype=np.float32)
        np.savez(content, line=np.array([*gaps], int), length=np.array([*map(len, gaps.values())], int), gap=values)
        _replace(self.path / "gaps" / f"{step}.npz", content.getvalue())

    def write_samples(self, kind: str, step: int, samples: Sequence[Sample]) -> None:
        _replace(self.path / kind / f"{step}.jsonl", "".join(f"{sample.to_json()}\n" for sample in samples))

    def read_samples(self, kind: str, step: int) -> list[Sample]:
        """Empty if that step has none."""
        file = self.path / kind / f"{step}.jsonl"
        return read_samples(file) if file.exists() else []
