"""What a person sees: a live line on a terminal, plain lines in a log file, and the scores at the end."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from itertools import islice
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rollout.sample import Sample
from tandem.metrics import mean_reward
from tandem.stopwatch import PARTS

# Prompts and replies pass through here, so nothing is read as markup.
console = Console(markup=False, emoji=False, highlight=False)

REMINDER_SECONDS = 30
SHOWN_REPLIES = 4


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console.print(printable(record.getMessage(), keep="\n\t"), style="yellow" if warning else None, soft_wrap=True)


def show_logs() -> None:
    for package in ("bridge", "rollout", "trainer_jax", "tandem"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO)


def _number(value: float | None, form: str = ".3f") -> str:
    return "none" if value is None else format(value, form)


class Progress:
    def __init__(self, steps: int | None) -> None:
        self.step = 0
        self.steps = steps
        self.version: int | None = None
        self.awaited, self.seconds = "the start", dict[str, float]()
        self._reward: float | None = None
        self._durations: deque[float] = deque(maxlen=5)
        self._spinner = Spinner("dots")
        self._printed_at = time.monotonic()
        self._waiting_for = ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        live = Live(self._spinner, console=console, transient=True, refresh_per_second=4)
        with live if console.is_terminal else nullcontext():
            yield

    def _summary(self) -> str:
        if self.steps is None:
            return ""
        parts = [f"step {self.step}/{self.steps}"]
        if self._durations:
            # The median ignores the steps that included compiling, or waiting for a server to start.
            seconds = sorted(self._durations)[(len(self._durations) - 1) // 2] * (self.steps - self.step)
            parts += [f"reward {_number(self._reward)}", f"{timedelta(seconds=round(seconds))} left"]
        return "  ".join(parts)

    def _print(self, line: str) -> None:
        console.print(line, soft_wrap=True)
        self._printed_at = time.monotonic()

    def waiting(self, what: str) -> None:
        self.awaited, what = what, printable(what)
        line = f"{self._summary()}  waiting for {what}".lstrip()
        self._spinner.update(text=Text(line))
        # With no terminal, a line says what start-up is at, and later what a long silence is about.
        stage = what.partition(" (")[0]
        starting = not self._durations and stage != self._waiting_for
        if not console.is_terminal and (starting or time.monotonic() - self._printed_at > REMINDER_SECONDS):
            self._print(line)
        self._waiting_for = stage

    def finished(self, metrics: Mapping[str, Any]) -> None:
        self.step, details = metrics["step"], []
        if self.step:
            self._reward = metrics["reward"]
            self.seconds = {part: seconds for part in PARTS if (seconds := metrics.get(f"{part}_seconds"))}
            self._durations.append(metrics["step_seconds"])
            details = [f"gap {metrics['logprob_gap']:.1e}"] if "logprob_gap" in metrics else []
            details += [f"{metrics[kind]} {kind}" for kind in ("errors", "timeouts") if metrics.get(kind)]
            details.append(f"{metrics['step_seconds']:.1f} s")
        if "eval_reward" in metrics:
            details.append(f"held-out {_number(metrics['eval_reward'])}")
        self._print("  ".join([self._summary(), *details]))


def printable(value: Any, keep: str = "") -> str:
    """Escapes what a terminal would act on."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(value))


def show(text: str) -> None:
    console.print(text, soft_wrap=True)


def print_scores(results: Sequence[tuple[str, Mapping[str, Mapping[str, Any]]]]) -> None:
    for model, sets in results:
        show(model)
        for name, figures in sets.items():
            shown = (f"{key} {value if isinstance(value, int) else _number(value)}" for key, value in figures.items())
            show("  ".join([f"  {name}:", *shown]))


def _excerpt(value: Any) -> str:
    text = printable(value)
    return text if len(text) <= 160 else f"{text[:157]}..."


def print_comparison(before: Sequence[Sample], after: Sequence[Sample]) -> None:
    table = Table("Prompt", "Label", "Before", "After")
    earlier = {repr(sample.prompt): sample.response for sample in before}
    for sample in islice({repr(sample.prompt): sample for sample in after}.values(), SHOWN_REPLIES):
        prompt = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1].get("content")
        table.add_row(*map(_excerpt, (prompt, sample.label, earlier.get(repr(sample.prompt), ""), sample.response)))
    console.print(table)
    for name in dict.fromkeys(sample.task_set for sample in after):
        first, last = ([sample for sample in samples if sample.task_set == name] for samples in (before, after))
        scores = f"{_number(mean_reward(first))} before, {_number(mean_reward(last))} after"
        tasks = len({-n - 1 if sample.group_index is None else sample.group_index for n, sample in enumerate(last)})
        show(f"Held-out reward on {tasks} tasks{'' if name == 'test' else f' of {name}'}: {scores}.")
