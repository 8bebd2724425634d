"""`tandem explore`: generate and score samples, into a run's files or into a buffer for `tandem train`."""

import logging
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc

from bridge.errors import UserError
from bridge.net.rpc import dialable, open_channel, split_address
from bridge.net.security import token_metadata
from bridge.v1.weights_pb2 import GetVersionRequest
from bridge.v1.weights_pb2_grpc import WeightServiceStub
from rollout import event_loop, plugins
from rollout.buffers import open_buffer
from rollout.episodes.validation import StalenessBound
from rollout.scheduling.batch_sources import OnWait
from rollout.scheduling.buffer_records import BufferLog, FinishRecord, StartRecord, VersionRecord, recover_state
from rollout.scheduling.cursor import DataCursor
from rollout.scheduling.scheduler import Batch, Position, Scheduler
from rollout.settings import MEMORY
from rollout.v1.status_pb2 import GetStatusRequest
from rollout.v1.status_pb2_grpc import StatusServiceStub
from tandem.config import RunConfig, load_config
from tandem.inputs.model import read_model, run_identity
from tandem.inputs.offer import offering
from tandem.inputs.rollout_args import distills, make_args
from tandem.inputs.tasks import count_steps, read_tasks
from tandem.launch.launcher import Launcher, plan_servers
from tandem.records.run_folder import RunFolder
from tandem.reporting.console import ConsoleReporter
from tandem.reporting.join_command import log_join_command
from tandem.reporting.metrics import sample_metrics
from tandem.reporting.recorder import recording
from tandem.reporting.sinks import check_sinks
from tandem.reporting.status_service import StatusService

log = logging.getLogger(__name__)

BUFFER_POLL_SECONDS = 0.05
# How often the explorer asks the trainer for its lineage, and how long it waits for the answer.
TRAINER_CHECK_SECONDS = 2


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    explore(load_config(arguments.CONFIG, flags))


def explore(config: RunConfig) -> None:
    has_buffer = config.buffer.url != MEMORY
    if has_buffer and not config.weights.folder and not split_address(config.weights.listen)[1]:
        raise UserError("The servers must find the trainer, so weights.listen needs a port other than 0.")
    check_sinks(config.metrics, config.insecure)
    explorer = _Explorer(config)
    with explorer.run.claimed(), explorer.progress.shown():
        if has_buffer:
            explorer.fill_buffer()
        else:
            explorer.fill_folder()


class _Explorer:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._model = read_model(config)
        self._args = make_args(config, self._model)
        self._tasks = read_tasks(config, self._args)
        self._last_step = count_steps(config, self._tasks)
        self.run = RunFolder(Path(config.run_dir, "explore"))  # A trainer may be using run_dir itself.
        self.progress = ConsoleReporter(self._last_step)
        self._status = StatusService(self.progress, self._args.servers)

    @contextmanager
    def _running_servers(self, weights: str | None) -> Iterator[OnWait]:
        config = self._config
        placement = plan_servers(config, beside_trainer=False, updates=weights is not None)
        launcher = Launcher(config, placement, self._args.servers, self.run.logs, self.progress)
        policy = self._model.folder.path
        with (
            # If there are weights to follow, their trainer offers the model.
            nullcontext() if weights else offering(config, self._model, has_versions=False) as offer,
            launcher.running_without_trainer(policy, config.buffer.listen, self._status, weights, offer) as address,
        ):
            log_join_command(config, address, weights and config.weights.listen)
            yield launcher.on_wait

    def _make_scheduler(self, position: Position, bound: StalenessBound | None) -> Scheduler:
        scheduler = Scheduler(self._args, self._tasks, self._model.limits, position, bound, distills(self._config))
        self._status.watch(scheduler)
        self.progress.step = position.step
        return scheduler

    def fill_folder(self) -> None:
        """Sample from the untrained model into rollouts/, starting after the last step that is there."""
        if self._model.folder.adapter_factors:
            raise UserError(
                f"{self._model.name} is an adapter, and without a trainer the servers would sample from its base. "
                "Set lora.rank = 0 to sample from the merged model."
            )
        self._tasks.recall_weights(self.run.first_settings.get("data", {}))
        position = self.run.explored
        self.run.check_continuation(self._config, position.step, fixed=["model.path"])
        if position.step < self._last_step:
            self._write_steps_after(position)
        log.info("The samples of %d steps are in %s.", max(self._last_step, position.step), self.run.path / "rollouts")

    def _write_steps_after(self, position: Position) -> None:
        config, run, args = self._config, self.run, self._args
        run.rewind(position.step)
        run.write_config(config)
        args.servers.router.expect(self._model.expected_untrained)
        scheduler = self._make_scheduler(position, None)

        def write(batch: Batch, metrics: dict[str, Any]) -> None:
            run.write_samples("rollouts", batch.position.step, batch.samples)
            recorder.step(metrics, batch.samples)
            run.record_explored(batch.position)

        async def write_in_thread(batch: Batch, metrics: dict[str, Any]) -> None:
            await plugins.call(write, batch, metrics)

        with (
            recording(config, run, self.progress, position.step, args, args.servers) as recorder,
            self._running_servers(weights=None) as on_wait,
        ):
            generating = scheduler.run(self._last_step, _with_metrics(write_in_thread))
            event_loop.wait(generating, lambda: on_wait(scheduler.activity()))

    def fill_buffer(self) -> None:
        """Write every step to the buffer, on the weights that the trainer publishes. The trainer may restart."""
        config = self._config
        # The data positions in the buffer were reached under the trainer's config, so its set weights count.
        self._tasks.recall_weights(RunFolder(config.run_dir).first_settings.get("data", {}))
        open_buffer(config.buffer.url).close()  # A bad URL is reported before any server starts.
        with self._running_servers(config.weights.folder or dialable(config.weights.listen)) as on_wait:
            while True:
                with open_buffer(config.buffer.url) as buffer:
                    if self._fill_for_one_trainer(BufferLog(buffer, run_identity(config, self._model)), on_wait):
                        break
                log.info("A trainer has started. Continuing after the last batch that it can use.")
        log.info("The buffer has all %d steps.", self._last_step)

    def _fill_for_one_trainer(self, buffer_log: BufferLog, on_wait: OnWait) -> bool:
        """Generate for the trainer that last wrote a start record, or without a trainer if none has.

        Returns False as soon as a trainer starts. Returns True once all steps are written, and the trainer, if there
        is one, has finished with them.
        """
        own_bound = StalenessBound(max_staleness=self._config.rollout.max_staleness)
        no_trainer = StartRecord(run=buffer_log.run_identity, bound=own_bound, cursor=DataCursor())
        state = recover_state(buffer_log.read_tail(), no_trainer)
        if not state.version and self._model.folder.adapter_factors:
            # The servers hold only the base, and the trainer would take its samples for those of version 0.
            while not any(isinstance(record, StartRecord) for record in buffer_log.read_new()):
                on_wait("the trainer to publish the adapter")
                time.sleep(BUFFER_POLL_SECONDS)
            return False
        trainer, finished_step = state.trainer, state.finished
        staleness = min(own_bound.max_staleness, trainer.bound.max_staleness)
        scheduler = self._make_scheduler(state.position, trainer.bound.model_copy(update={"max_staleness": staleness}))
        scheduler.advance(state.version)
        if state.version:
            self._args.servers.router.expect(self._model.expected)
        else:  # Until this run has a trainer, any version that a server holds is another run's.
            self._args.servers.router.expect(replace(self._model.expected_untrained, awaits_trainer=True))
        probe = _TrainerProbe(None if self._config.weights.folder else dialable(self._config.weights.listen))

        async def write(batch: Batch, metrics: dict[str, Any]) -> None:
            await buffer_log.write_batch(batch)
            self.progress.finished(metrics)

        with event_loop.running(scheduler.run(self._last_step, _with_metrics(write))) as generating:
            while True:
                all_written = generating.done()
                # Ask before reading the buffer. If the trainer is this run's, its start record is then in the read.
                lineage = probe.lineage()
                for record in buffer_log.read_new():
                    if isinstance(record, StartRecord):
                        return False
                    if isinstance(record, VersionRecord):
                        scheduler.advance(record.version)
                    if isinstance(record, FinishRecord):
                        finished_step = record.step
                if lineage and lineage != trainer.bound.lineage:
                    raise UserError(
                        f"The trainer at {probe.address} belongs to another run: it does not use this buffer. Give "
                        "this run's trainer and explorer a weights.listen of their own, and the same buffer.url."
                    )
                if all_written:
                    generating.result()
                    if trainer is no_trainer or finished_step >= self._last_step:
                        return True
                    on_wait("the trainer to finish, since it may need steps again")
                else:
                    on_wait(scheduler.activity())
                time.sleep(BUFFER_POLL_SECONDS)


def _with_metrics(write: Callable[[Batch, dict[str, Any]], Awaitable[None]]) -> Callable[[Batch], Awaitable[None]]:
    """Return a function that passes each batch to `write` with its metrics, among them the time since the last."""
    previous = time.monotonic()

    async def deliver(batch: Batch) -> None:
        nonlocal previous
        now = time.monotonic()
        metrics = {"step": batch.position.step, **sample_metrics(batch.samples), **batch.metrics}
        metrics["step_seconds"] = now - previous
        previous = now
        await write(batch, metrics)

    return deliver


class _TrainerProbe:
    """Asks which trainer listens where the servers pull their weights, because two runs may name the same port."""

    def __init__(self, address: str | None) -> None:
        self.address = address
        self._next_check = 0.0

    def lineage(self) -> str | None:
        """Return that trainer's lineage, or None if no trainer is ready there or it was asked a moment ago."""
        if self.address is None or time.monotonic() < self._next_check:
            return None
        lineage = None
        options: dict[str, Any] = {"metadata": token_metadata(), "timeout": TRAINER_CHECK_SECONDS}
        with open_channel(self.address) as channel, suppress(grpc.RpcError):
            # A trainer's status has a version only once the trainer has written its start record to its buffer.
            if StatusServiceStub(channel).GetStatus(GetStatusRequest(), **options).HasField("version"):
                lineage = WeightServiceStub(channel).GetVersion(GetVersionRequest(), **options).version.lineage
        self._next_check = time.monotonic() + TRAINER_CHECK_SECONDS
        return lineage
