"""The algorithm: sample from version N - 1, take step N, publish version N."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.versions import Version
from rollout.experience import Experience
from tandem.config import RunConfig
from tandem.metrics import mean_reward, sample_metrics
from tandem.progress import Progress
from tandem.publishing import Publisher
from tandem.run_folder import RunFolder
from trainer_jax.trainer import Trainer


@dataclass
class Loop:
    config: RunConfig
    trainer: Trainer
    experience: Experience
    publisher: Publisher
    run: RunFolder
    progress: Progress
    model_files: Mapping[str, bytes]

    def train(self, start: int) -> None:
        settings, service = self.config.trainer, self.publisher.service
        version = self.publisher.publish(self.trainer, start)
        if start == 0 and self.experience.eval_tasks:
            self.record({"step": 0} | self.evaluate(version))
        ended, sent = time.monotonic(), 0
        for step in range(start + 1, settings.steps + 1):
            samples = self.experience.next_step(version)
            # Servers pull between a publish and the next samples, so this is the one moment with none under way.
            sync_bytes, sent = service.bytes_sent - sent, service.bytes_sent
            self.run.write_samples("rollouts", step, samples)

            self.progress.waiting("the training step")
            metrics = {"step": step, **sample_metrics(samples, version.number), **self.trainer.step(samples)}
            trained = time.monotonic()
            version = self.publisher.publish(self.trainer, step)
            metrics["publish_seconds"] = time.monotonic() - trained

            last = step == settings.steps
            if self.experience.eval_tasks and (last or step % (self.config.eval.every or settings.steps) == 0):
                metrics |= self.evaluate(version)
            now = time.monotonic()
            # Recorded before the save: a resumed run drops the lines after its checkpoint, but cannot add any.
            self.record(metrics | {"step_seconds": now - ended, "sync_bytes": sync_bytes})
            ended = now
            if last or step % settings.save_every == 0:
                self.progress.waiting("the checkpoint")
                self.trainer.save(self.run.checkpoints / str(step), self.model_files, step, self.experience.tasks_taken)
        self.publisher.settle()

    def evaluate(self, version: Version) -> dict[str, Any]:
        samples = self.experience.evaluate(version)
        self.run.write_samples("evals", version.number, samples)
        return {"eval_reward": mean_reward(samples)}

    def record(self, metrics: Mapping[str, Any]) -> None:
        self.run.append_metrics(metrics)
        self.progress.finished(metrics)
