"""Records each step in the run folder, in the metrics sinks and on the console, unless the user's log hook does."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rollout import event_loop, plugins
from rollout.args import Args
from rollout.client.pool import ServerPool
from rollout.sample import Sample
from tandem.config import RunConfig
from tandem.records.rollout_writer import RolloutWriter
from tandem.records.run_folder import RunFolder, Span
from tandem.reporting import sinks
from tandem.reporting.alerts import Alerts
from tandem.reporting.console import ConsoleReporter
from trainer_jax.rl.algorithms import BY_GROUP

log = logging.getLogger(__name__)


@contextmanager
def recording(
    config: RunConfig,
    run: RunFolder,
    progress: ConsoleReporter,
    start: int,
    args: Args | None = None,
    servers: ServerPool | None = None,
) -> Iterator["Recorder"]:
    """Open a recorder for the steps after `start`. `args` and `servers` are as in `Recorder`."""
    with sinks.opened(config, run.path, start) as send:
        alerts = Alerts(needs_rewards=config.algorithm.filled().advantage in BY_GROUP)
        rollouts = RolloutWriter(run, config.metrics.rollout_megabytes)
        yield Recorder(run, progress, send, alerts, rollouts, args, servers)


@dataclass
class Recorder:
    run: RunFolder
    progress: ConsoleReporter

    send: Callable[[Mapping[str, Any]], None]
    """Sends a step's metrics to TensorBoard, Prometheus and wandb."""

    alerts: Alerts
    rollouts: RolloutWriter

    args: Args | None
    """Names the user's log hook, and is passed to it."""

    servers: ServerPool | None
    """The servers that generate for this process. The timeline shows when each was busy."""

    def step(self, metrics: dict[str, Any], samples: Sequence[Sample], spans: Sequence[Span] = ()) -> None:
        """Record one step. The log hook may add to `metrics`, or log them itself."""
        step = metrics["step"]
        self.progress.step = step
        spans = [*spans, *self._generation_spans()]
        metrics |= self._prompt_counts()
        hook_has_logged = step > 0 and self._call_log_hook(metrics, samples)
        if not hook_has_logged:
            self.run.append_metrics(metrics)
        self.run.append_timeline(step, spans)  # A resume takes this line to mean that the step is recorded.
        if not hook_has_logged:
            self.send(metrics)
            self.progress.finished(metrics)
        self.alerts.check(metrics)

    def late_evaluation(self, step: int, scores: Mapping[str, Any]) -> None:
        """Add the scores to a step that was recorded without them."""
        self.run.metrics.extend(step, scores)
        self.send({"step": step, **scores})

    def _generation_spans(self) -> list[Span]:
        """Return the periods in which each server was generating, since the last call."""

        async def collect(servers: ServerPool) -> list[Span]:
            spans: list[Span] = []
            for router in servers.routers.values():
                for connection in router.connections:
                    spans += [(connection.name, "generate", start, end) for start, end in connection.take_busy()]
            return spans

        return event_loop.wait(collect(self.servers)) if self.servers else []

    def _prompt_counts(self) -> dict[str, int]:
        """Return how many prompt tokens the prefill and the decode servers have computed since the last call."""

        async def collect(servers: ServerPool) -> dict[str, int]:
            return servers.prefiller.take_metrics()

        return event_loop.wait(collect(self.servers)) if self.servers else {}

    def _call_log_hook(self, metrics: dict[str, Any], samples: Sequence[Sample]) -> bool:
        """Call the user's log hook, keep the metrics that it adds, and return whether it has logged the step itself."""
        if not (self.args and (path := self.args.custom_rollout_log_function_path)):
            return False
        self.rollouts.flush()  # The hook may change the samples.
        hook_metrics = dict(metrics)
        arguments = (metrics["step"], self.args, samples, hook_metrics, metrics["step_seconds"])
        try:
            has_logged = event_loop.wait(plugins.call(plugins.load_function(path), *arguments))
        except Exception as error:  # A failing logger must not end the run.
            log.warning("%s failed at step %d: %s", path, metrics["step"], plugins.describe_failure(error))
            return False
        metrics |= {name: value for name, value in hook_metrics.items() if name not in metrics}
        return bool(has_logged)
