"""The algorithm: take the batch of step N, train on it, publish version N. The explorer fills batches meanwhile."""

import time
from dataclasses import dataclass
from typing import Any

from bridge.versions import Version
from rollout.evaluation import Evaluator
from rollout.experience import Experience, OnWait
from rollout.replay import Replay
from rollout.validation import staleness
from tandem.inputs import Inputs
from tandem.metrics import sample_metrics
from tandem.publishing import Publisher
from tandem.recorder import Recorder
from trainer_jax.trainer import Trainer


@dataclass
class Loop:
    inputs: Inputs
    trainer: Trainer
    experience: Experience | Replay
    evaluator: Evaluator | None
    publisher: Publisher
    record: Recorder
    on_wait: OnWait

    def train(self, start: int, last: int) -> None:
        config, run, service = self.inputs.config, self.record.run, self.publisher.service
        version = self.publish(start)
        if start == 0 and self.evaluator:
            self.record.step({"step": 0} | self.evaluate(version), [])
        ended, sent = time.monotonic(), 0
        for step in range(start + 1, last + 1):
            batch = self.experience.take(step, self.on_wait)
            samples, sync_bytes, sent = batch.samples, service.bytes_sent - sent, service.bytes_sent
            run.write_samples("rollouts", step, samples)
            metrics = {"step": step, **sample_metrics(samples), "staleness": staleness(samples, step), **batch.metrics}

            self.on_wait("the training step")
            metrics |= self.trainer.step(samples)
            trained = time.monotonic()
            version = self.publish(step)
            metrics["publish_seconds"] = time.monotonic() - trained

            if step == last or step % (config.eval.every or last) == 0:
                metrics |= self.evaluate(version)
            now = time.monotonic()
            # Recorded before the save: a resumed run drops the lines after its checkpoint, but cannot add any.
            self.record.step(metrics | {"step_seconds": now - ended, "sync_bytes": sync_bytes}, samples)
            ended = now
            if step == last or step % config.trainer.save_every == 0:
                self.record.progress.waiting("the checkpoint")
                bookmark = self.experience.bookmark.model_dump(mode="json")
                self.trainer.save(run.checkpoints / str(step), self.inputs.files, step, bookmark)
        self.publisher.settle()

    def publish(self, step: int) -> Version:
        version = self.publisher.publish(self.trainer, step)
        self.experience.publish(version)
        return version

    def evaluate(self, version: Version) -> dict[str, Any]:
        """Nothing newer is published meanwhile, so every server stays on this version."""
        if not self.evaluator:
            return {}
        evaluation = self.evaluator.run(version, version.number, self.on_wait)
        self.record.run.write_samples("evals", version.number, evaluation.samples)
        return evaluation.metrics
