"""Writes down each step, in the run folder and on the screen, unless the user's hook does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollout import background, plugins
from rollout.sample import Sample
from tandem.inputs import Inputs
from tandem.progress import Progress
from tandem.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Recorder:
    inputs: Inputs
    run: RunFolder
    progress: Progress

    def step(self, metrics: dict[str, Any], samples: Sequence[Sample]) -> None:
        self.progress.step = metrics["step"]
        if not (metrics["step"] and self._hook_has_logged(metrics, samples)):
            self.run.append_metrics(metrics)
            self.progress.finished(metrics)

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
