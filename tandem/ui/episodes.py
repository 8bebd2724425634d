"""One step's samples: a summary of each for the list, and tokens for the few that are shown."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from tokenizers import Tokenizer

from tandem.ui.lines import Line, Lines, parse
from tandem.ui.tokens import pieces, whole_text

ROWS_IN_PAGE = 50
SAMPLES_SIDE_BY_SIDE = 8
FIRST_TOKENS = 2000
PREVIEW_CHARACTERS = 160
# Nearly all of a long sample's bytes, and the list needs none of them. Inside a string, the quotes would be escaped.
PER_TOKEN = re.compile(rb'("(?:tokens|loss_mask|rollout_log_probs|teacher_log_probs)": )\[[-+.,0-9e ]*+\]')
DETAILS = ("label", "scores", "advantage", "remove_sample", "rollout_id", "task_set", "row", "metadata")

Summary = dict[str, Any]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _total(reward: Any) -> float | None:
    parts = list(reward.values()) if isinstance(reward, dict) else [reward]
    return None if None in parts or not math.isfinite(sum(parts)) else sum(parts)


def _summarise(text: bytes) -> Summary:
    sample = parse(PER_TOKEN.sub(rb"\1[]", text))
    prompt = sample.get("prompt", "")
    if isinstance(prompt, list):
        prompt = prompt[-1].get("content", "") if prompt else ""
    return {
        "set": sample.get("task_set"),
        "group": sample.get("group_index"),
        "reward": _total(sample.get("reward")),
        "status": "timed out" if sample.get("timed_out") else sample.get("status", "pending"),
        "length": sample.get("response_length", 0),
        "prompt": _text(prompt)[:PREVIEW_CHARACTERS],
        "response": _text(sample.get("response", ""))[:PREVIEW_CHARACTERS],
    }


def _shown(sample: dict[str, Any], gaps: list[float], tokenizer: Tokenizer | None, limit: int | None) -> dict[str, Any]:
    tokens, length = sample.get("tokens", []), sample.get("response_length", 0)
    prompt, response = tokens[: len(tokens) - length], tokens[len(tokens) - length :][:limit]
    mask, logprobs = sample.get("loss_mask") or [1] * length, sample.get("rollout_log_probs") or []
    versions = {at: s["version"] for s in sample.get("weight_versions", []) for at in range(s["start"], s["end"])}

    def piece(start: int, end: int, text: str) -> dict[str, Any]:
        trained = [at for at in range(start, min(end, len(mask))) if mask[at]]
        known = [gaps[at] for at in trained if at < len(gaps) and math.isfinite(gaps[at])]
        return {
            "text": text,
            "ids": response[start:end],
            "trained": bool(trained),
            "version": min((versions[at] for at in range(start, end) if at in versions), default=None),
            "logprobs": logprobs[start:end] if trained else [],
            "gap": max(known, default=None),
        }

    details = {name: sample.get(name) for name in DETAILS}
    if isinstance(sample.get("reward"), dict):
        details["reward"] = sample["reward"]
    return {
        "prompt": whole_text(tokenizer, prompt) if tokenizer and prompt else _text(sample.get("prompt", "")),
        "pieces": [piece(*each) for each in pieces(tokenizer, prompt, response)],
        "cut": len(response) < length,
        "error": sample.get("error"),
        "details": [[k, _text(v)] for k, v in details.items() if v is not None and v is not False and v != {}],
    }


class Step:
    def __init__(self, run: Path, kind: str, step: int) -> None:
        self._lines = Lines(run / kind / f"{step}.jsonl", _summarise)
        self._gaps = run / "gaps" / f"{step}.npz" if kind == "rollouts" else None

    def listed(self, low: float | None, high: float | None, status: str, page: int) -> dict[str, Any]:
        def matches(row: Summary) -> bool:
            if status and status != row["status"] and not (status == "unscored" and row["reward"] is None):
                return False
            if row["reward"] is None:
                return low is None and high is None
            return (low is None or row["reward"] >= low) and (high is None or row["reward"] <= high)

        edition, lines = self._lines.index()
        kept = [line for line in lines if matches(line.summary)]
        shown, paging = _page(kept, page, ROWS_IN_PAGE)
        rows = [line.summary | {"line": line.number} for line in shown]
        # The gaps are written after the samples, and the page redraws when anything here changes.
        has_gaps = bool(self._gaps and self._gaps.exists())
        return paging | {"rows": rows, "unfiltered": len(lines), "edition": edition, "has_gaps": has_gaps}

    def group(self, number: int, page: int | None, tokenizer: Tokenizer | None) -> dict[str, Any]:
        """The samples that share that line's prompt: by default, the page of them that holds the line."""
        _, lines = self._lines.index()
        keys = {line.number: (line.summary["set"], line.summary["group"]) for line in lines}
        members = [line for line in lines if keys[line.number] == keys.get(number)]
        if page is None:
            page = sum(line.number < number for line in members) // SAMPLES_SIDE_BY_SIDE
        shown, paging = _page(members, page, SAMPLES_SIDE_BY_SIDE)
        return paging | {"samples": self._decoded(shown, tokenizer, FIRST_TOKENS)}

    def whole(self, number: int, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
        return self._decoded([line for line in self._lines.index()[1] if line.number == number], tokenizer, None)

    def _decoded(self, lines: list[Line[Summary]], tokenizer: Tokenizer | None, limit: int | None) -> list[Summary]:
        gaps = self._read_gaps({line.number for line in lines})
        return [
            line.summary | {"line": line.number} | _shown(sample, gaps.get(line.number, []), tokenizer, limit)
            for line, sample in zip(lines, self._lines.read(lines), strict=False)
        ]

    def _read_gaps(self, wanted: set[int]) -> dict[int, list[float]]:
        if self._gaps is None:
            return {}
        try:
            with self._gaps.open("rb") as file, np.load(file) as arrays:
                numbers, values = arrays["line"].tolist(), np.split(arrays["gap"], np.cumsum(arrays["length"])[:-1])
        except (OSError, ValueError, EOFError, KeyError, BadZipFile):
            return {}
        return {number: gaps.tolist() for number, gaps in zip(numbers, values, strict=False) if number in wanted}


def _page(lines: Sequence[Line[Summary]], page: int, size: int) -> tuple[list[Line[Summary]], dict[str, Any]]:
    page = max(0, min(page, (len(lines) - 1) // size))
    return list(lines[page * size : (page + 1) * size]), {"page": page, "size": size, "total": len(lines)}
