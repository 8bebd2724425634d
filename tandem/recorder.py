"""Writes down each step, in the run folder and on the screen, unless the user's hook does."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rollout import background, plugins
from rollout.sample import Sample
from tandem import sinks
from tandem.alarms import Alarms
from tandem.inputs import Inputs
from tandem.progress import Progress
from tandem.run_folder import RunFolder
from tandem.stopwatch import Span
from trainer_jax.algorithms import BY_GROUP

log = logging.getLogger(__name__)


@contextmanager
def recording(inputs: Inputs, run: RunFolder, progress: Progress, start: int) -> Iterator["Recorder"]:
    with sinks.opened(inputs.config, run.path, start) as send:
        alarms = Alarms(needs_rewards=inputs.config.algorithm.filled().advantage in BY_GROUP)
        yield Recorder(inputs, run, progress, send, alarms)


@dataclass
class Recorder:
    inputs: Inputs
    run: RunFolder
    progress: Progress
    send: Callable[[Mapping[str, Any]], None]
    alarms: Alarms

    def step(self, metrics: dict[str, Any], samples: Sequence[Sample], spans: Sequence[Span] = ()) -> None:
        self.progress.step = metrics["step"]
        self.run.append_timeline(metrics["step"], [*spans, *self._generating()])
        if not (metrics["step"] and self._hook_has_logged(metrics, samples)):
            self.run.append_metrics(metrics)
            self.send(metrics)
            self.progress.finished(metrics)
        self.alarms.check(metrics)

    def _generating(self) -> list[Span]:
        async def collect() -> list[Span]:
            members = (each for roster in self.inputs.args.servers.rosters.values() for each in roster.members)
            return [(each.name, "generate", start, end) for each in members for start, end in each.take_busy()]

        return background.wait(collect()) if self.inputs.explorer else []

    def _hook_has_logged(self, metrics: dict[str, Any], samples: Sequence[Sample]) -> bool:
        if not (path := self.inputs.config.rollout.custom_rollout_log_function_path):
            return False
        own = dict(metrics)
        arguments = metrics["step"], self.inputs.args, samples, own, metrics["step_seconds"]
        try:
            done = background.wait(plugins.call(plugins.load_function(path), *arguments))
        except Exception as error:  # A logger is not worth a run.
            log.warning("%s failed at step %d: %s", path, metrics["step"], plugins.describe_failure(error))
            return False
        metrics |= {name: value for name, value in own.items() if name not in metrics}
        return bool(done)
