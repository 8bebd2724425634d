"""The algorithm: take the batch of step N, train on it, publish version N. The explorer fills batches meanwhile."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bridge.versions import Version
from rollout.evaluation import Evaluator
from rollout.experience import Experience, OnWait
from rollout.replay import Replay
from rollout.validation import staleness
from tandem.config import RunConfig
from tandem.metrics import sample_metrics
from tandem.recorder import Recorder
from tandem.team import Team


class _Stop(Exception):
    """Ends a wait after SIGTERM."""


@dataclass
class Loop:
    config: RunConfig
    team: Team
    experience: Experience | Replay
    evaluator: Evaluator | None
    record: Recorder
    on_wait: OnWait

    def train(self, start: int, last: int) -> int:
        """Gives the step that is saved at the end: `last`, or after SIGTERM an earlier one."""
        done = saved = start
        version = self.publish(start)
        if start == 0 and (scores := self.evaluate(version)):
            self.record.step({"step": 0} | scores, [])
        ended, sent = time.monotonic(), 0
        with suppress(_Stop):
            for step in range(start + 1, last + 1):
                self.wait()
                batch = self.experience.take(step, self.wait)
                samples, taken = batch.samples, time.monotonic()
                self.record.run.write_samples("rollouts", step, samples)
                self.record.progress.waiting("the training step")
                metrics = {
                    "step": step,
                    **sample_metrics(samples),
                    "staleness": staleness(samples, step),
                    **batch.metrics,
                }
                metrics |= self.team.step(samples, step)
                trained = time.monotonic()
                version = self.publish(step)
                metrics |= {"wait_seconds": taken - ended, "train_seconds": trained - taken}
                metrics |= {"publish_seconds": time.monotonic() - trained, "sync_bytes": self.team.bytes_sent - sent}

                if step == last or step % (self.config.eval.every or last) == 0:
                    metrics |= self.evaluate(version)
                began, ended, sent, done = ended, time.monotonic(), self.team.bytes_sent, step
                # Recorded before the save: a resumed run drops the lines after its checkpoint, but cannot add any.
                self.record.step(metrics | {"step_seconds": ended - began}, samples)
                if step % self.config.trainer.save_every == 0:
                    saved = self.save(step)
        if saved < done:
            self.save(done)
        self.record.progress.waiting("the checkpoint")
        self.team.settle()
        return done

    def wait(self, what: str = "") -> None:
        self.team.pulse()
        if self.team.stopping:
            raise _Stop
        if what:
            self.on_wait(what)

    def publish(self, step: int) -> Version:
        version = self.team.publish(step)
        self.experience.publish(version)
        return version

    def save(self, step: int) -> int:
        self.team.save(step, self.experience.bookmark.model_dump(mode="json"))
        return step

    def evaluate(self, version: Version) -> dict[str, Any]:
        """Nothing newer is published meanwhile, so every server stays on this version."""
        with suppress(_Stop):
            if self.evaluator:
                evaluation = self.evaluator.run(version, version.number, self.wait)
                self.record.run.write_samples("evals", version.number, evaluation.samples)
                return evaluation.metrics
        return {}
