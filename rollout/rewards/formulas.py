"""Compares formulas in processes of their own, because SymPy can hang, and only a process can be killed."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rollout.rewards.answers import plain_digits


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        # It ends when its input does, so it needs no Ctrl-C.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("formula_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def equal(self, label: str, answer: str, seconds: float) -> bool:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(json.dumps([label, answer, seconds]).encode() + b"\n")
        self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._process.communicate()
        if self._process.returncode == -signal.SIGALRM:
            raise TimeoutError(f"Comparing {answer[:100]!r} with the label took over rm_timeout = {seconds} s.")
        self._log.seek(0)
        ending = self._log.read()[-2000:].decode(errors="replace")
        raise RuntimeError(
            f"The process that compares formulas ended with status {self._process.returncode}.\n{ending}"
        )


# Each thread has one worker.
_threads = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "formulas")
_own = threading.local()


def _compare(label: str, answer: str, seconds: float) -> bool:
    if not (hasattr(_own, "worker") and _own.worker.alive):
        _own.worker = _Worker()
    return _own.worker.equal(label, answer, seconds)


_TEXT = r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]{0,200})\}"
_UNIT = re.compile(rf"(?:{_TEXT}|(?<=\d) ([a-zA-Z]{{3,}}))(?:\^\{{?\d\}}?)?$")
_SCALES = ("hundred", "thousand", "million", "billion", "trillion")


def _split(formula: str) -> tuple[str, str]:
    """The formula in a form that Math-Verify reads rightly, and any unit that is written out after it."""
    formula = re.sub(r"(?<=[\d.])[eE]\+?(-?\d+)$", r"\\times10^{\1}", plain_digits(formula).strip().removesuffix("."))
    if not (unit := _UNIT.search(formula)):
        return formula, ""
    name = unit[1] or unit[2] or ""
    if not (body := formula[: unit.start()].removesuffix("\\,").rstrip("\\~ ")):
        return name.strip(), ""
    return body, re.sub(r"\W", "", name).lower()


async def formulas_equal(label: str, answer: str, seconds: float) -> bool:
    """Both are LaTeX. Raises `TimeoutError` after `seconds` of work on them."""
    (label, right_unit), (answer, unit) = _split(label), _split(answer)
    if not answer or (unit != right_unit and ((unit and right_unit) or (unit or right_unit).startswith(_SCALES))):
        return False
    if label == answer or re.fullmatch(r"[a-zA-Z ]{4,}", label):  # As products, any anagrams would be equal.
        return label.lower() == answer.lower()
    return await asyncio.wrap_future(_threads.submit(_compare, label, answer, seconds))
