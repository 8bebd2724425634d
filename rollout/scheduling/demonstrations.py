"""The data of a supervised run: the batch source that reads demonstrations, and the loss on held-out ones."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from bridge.versions import Version
from rollout.data.demonstrations import DemonstrationSet
from rollout.data.sets import TaskMix
from rollout.data.settings import EvalSet
from rollout.sample import Sample, by_data_source
from rollout.scheduling.batch_sources import BatchSource, OnWait
from rollout.scheduling.cursor import DataCursor
from rollout.scheduling.prompt_queue import PromptQueueState
from rollout.scheduling.scheduler import Batch, Position

# Returns the logprobs of each sample's trained tokens.
LogProbsOf = Callable[[Sequence[Sample]], list[np.ndarray]]

# An evaluation scores this many rows at a time, and checks for a stop signal in between.
ROWS_AT_ONCE = 256


class DemonstrationSource(BatchSource):
    """Supplies `rows_per_step` demonstrations for each step, in the order in which an RL run takes its prompts."""

    def __init__(self, tasks: TaskMix, rows_per_step: int, cursor: DataCursor) -> None:
        self.cursor = cursor
        self._tasks = tasks
        self._rows_per_step = rows_per_step

    def publish(self, version: Version) -> None:
        """Do nothing, since the demonstrations do not depend on the weights."""

    def take(self, step: int, on_wait: OnWait) -> Batch:
        before = self.cursor.position.prompt_queue
        taken = before.taken + self._rows_per_step
        drawn = dict(before.drawn)
        groups = [self._tasks.group_at(number, drawn) for number in range(before.taken, taken)]
        after = PromptQueueState(taken=taken, drawn=drawn, tasks=self._tasks.contents)
        position = Position(step=step, prompt_queue=after)
        self.cursor = self.cursor.after_batch(position)
        return Batch(groups, {}, position)

    def close(self) -> None:
        """Do nothing, since nothing runs in the background."""


class HeldOutLoss:
    """Measures the cross-entropy on the held-out sets. It is false if there are none."""

    def __init__(self, sets: Sequence[DemonstrationSet[EvalSet]]) -> None:
        self.sets = {each.name: each for each in sets}

    def __bool__(self) -> bool:
        return bool(self.sets)

    def measure(self, log_probs_of: LogProbsOf, step: int, on_wait: OnWait) -> dict[str, Any]:
        """Return the mean loss of the trained tokens of each set and data source, and the sets' mean as `eval_loss`."""
        totals: dict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        for name, held_out in self.sets.items():
            rows = range(len(held_out.tasks))
            for first in rows[::ROWS_AT_ONCE]:
                on_wait(f"the held-out loss of step {step} ({name}, {first}/{len(rows)})")
                groups = [held_out.group(held_out.tasks[row], row) for row in rows[first : first + ROWS_AT_ONCE]]
                samples = [sample for group in groups for sample in group]
                for sample, log_probs in zip(samples, log_probs_of(samples), strict=True):
                    sources = [f"{name}/source/{source}" for source in by_data_source([sample])]
                    for part in (name, *sources):
                        totals[part] -= float(log_probs.sum())
                        counts[part] += len(log_probs)
        losses = {part: total / counts[part] for part, total in totals.items()}
        mean = fmean(losses[name] for name in self.sets)
        return {"eval_loss": mean} | {f"eval/{part}/loss": loss for part, loss in losses.items()}
