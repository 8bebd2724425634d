"""`tandem train`: check the inputs, put the parts of a run together, run the loop, and export the model.

Modules that import JAX are imported inside functions, because JAX reads variables that `run_trainer` must set first.
"""

import atexit
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridge import WeightClient
from bridge.errors import UserError, exit_status
from bridge.hf.adapter import ADAPTER_CONFIG
from bridge.net.rpc import check_exposure, dialable
from rollout.args import Args
from rollout.data.sets import TaskMix
from rollout.episodes.validation import StalenessBound
from rollout.scheduling.batch_sources import BatchSource, mark_finished, open_batch_source
from rollout.scheduling.cursor import DataCursor
from rollout.scheduling.demonstrations import DemonstrationSource, HeldOutLoss
from rollout.scheduling.evaluation import Evaluator
from rollout.scheduling.replay import ReplaySource
from rollout.scheduling.scheduler import Position, Scheduler
from rollout.settings import MEMORY
from tandem.config import RunConfig, load_config
from tandem.doctor.host import jax_environment, require_host
from tandem.doctor.packages import require_trainer
from tandem.inputs.demonstrations import read_demonstrations, read_held_out_loss
from tandem.inputs.lengths import longest_prompt
from tandem.inputs.model import CheckedModel, read_model, run_identity
from tandem.inputs.origin import check_is_not_own_output
from tandem.inputs.rollout_args import check_algorithm_plugins, distills, make_args
from tandem.inputs.tasks import count_steps, read_evaluator, read_tasks
from tandem.inputs.unused_settings import refuse_unused_settings
from tandem.launch.colocation import Colocation
from tandem.launch.gpu_shares import lone_trainer_environment
from tandem.launch.launcher import Launcher
from tandem.launch.placement import Placement
from tandem.records.run_folder import RunFolder
from tandem.reporting.console import ConsoleReporter, print_comparison
from tandem.reporting.join_command import log_join_command
from tandem.reporting.recorder import recording
from tandem.reporting.sinks import check_sinks
from tandem.reporting.status_service import StatusService
from tandem.training.process_setup import configure_process

if TYPE_CHECKING:
    from tandem.records.resuming import StartingPoint

log = logging.getLogger(__name__)


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    config = load_config(arguments.CONFIG, flags)
    require_trainer()
    require_host(trainer=True, servers=[])
    run_trainer(config, replay_folder=arguments.replay)


def run_trainer(config: RunConfig, placement: Placement | None = None, replay_folder: Path | None = None) -> None:
    """Run this process's part of the trainer. `tandem run` passes the `placement` of the servers to start."""
    # These must be set before anything imports JAX, including a plugin.
    os.environ.update(placement.trainer_environment if placement else {})
    os.environ.update(jax_environment())
    os.environ.update(lone_trainer_environment(os.environ))
    configure_process(config.trainer.hosts.several)
    with _joining_hosts(config) as process_index:
        if process_index == 0:
            _train_and_export(_make_plan(config, placement, replay_folder))
        else:
            from tandem.training.distributed import follow

            follow(config, read_model(config))


@contextmanager
def _joining_hosts(config: RunConfig) -> Iterator[int]:
    """Connect to the trainer's other processes, if it has any, and yield the index of this one."""
    if not config.trainer.hosts.several:
        yield 0
        return
    from trainer_jax.parallel.hosts import join

    index = join(config.trainer.hosts)
    try:
        yield index
    except BaseException as error:
        # JAX's exit handler would wait for the other hosts, which are waiting for this one. Exit before it runs, so
        # that they see the failure and stop too.
        atexit.register(os._exit, exit_status(error))
        raise


@dataclass(frozen=True)
class _Plan:
    """Everything that process 0 reads and checks before the weights load."""

    config: RunConfig
    model: CheckedModel
    placement: Placement
    last_step: int

    args: Args | None
    """None unless this process reads tasks or calls the user's log hook."""

    tasks: TaskMix | None
    """None unless this process generates, or trains on demonstrations."""

    evaluator: Evaluator | HeldOutLoss | None
    replay: ReplaySource | None


def _make_plan(config: RunConfig, placement: Placement | None, replay_folder: Path | None) -> _Plan:
    """Read what this trainer needs, and raise `UserError` for every mistake that shows without the weights."""
    check_exposure(config.weights.listen, config.insecure)
    check_sinks(config.metrics, config.insecure)
    check_is_not_own_output(config)
    model = read_model(config)
    model.trained_folder.checked_parameters()
    refuse_unused_settings(config, has_experts=model.architecture.experts is not None)
    check_algorithm_plugins(config)

    args = tasks = replay = None
    evaluator: Evaluator | HeldOutLoss | None = None
    if config.algorithm.is_supervised:
        if replay_folder:
            raise UserError('--replay trains on scored samples, but algorithm.name is "sft". Remove one of the two.')
        args = make_args(config, model)
        tasks = read_demonstrations(config, args)
        evaluator = read_held_out_loss(config, args)
    # `tandem train` leaves generating to `tandem explore` if the two can share a buffer.
    elif not replay_folder and (placement is not None or config.buffer.url == MEMORY):
        args = make_args(config, model)
        tasks = read_tasks(config, args)
        evaluator = read_evaluator(config, args)
    else:
        if config.rollout.custom_rollout_log_function_path:
            args = make_args(config, model)
        if replay_folder:
            replay = _open_replay(config, model, replay_folder)
        if config.eval.all_sets(config.data):
            log.info("This trainer has no servers, so it does not evaluate. `tandem eval` scores its checkpoints.")

    last_step = replay.steps if replay else config.trainer.steps
    if not last_step:
        last_step = count_steps(config, tasks or read_tasks(config, args or make_args(config, model)))
    return _Plan(config, model, placement or Placement({}, []), last_step, args, tasks, evaluator, replay)


def _open_replay(config: RunConfig, model: CheckedModel, folder: Path) -> ReplaySource:
    if folder.resolve() in (Path(config.run_dir, kind).resolve() for kind in ("rollouts", "evals")):
        raise UserError(f"The run would overwrite {folder}, which it is to replay. Give it another --run-dir.")
    return ReplaySource(folder, model.limits, config.trainer.steps)


def _train_and_export(plan: _Plan) -> None:
    config = plan.config
    run = RunFolder(config.run_dir)
    progress = ConsoleReporter(plan.last_step)
    with run.claimed(), progress.shown():
        progress.waiting("the model to load")
        from tandem.records.resuming import find_start
        from trainer_jax.parallel import lockstep

        start = find_start(run, config, plan.model, plan.tasks)
        saved_step = progress.step = start.step
        if plan.tasks:
            plan.tasks.recall_weights(run.first_settings.get("data", {}))
        if start.record:
            run.complete(start.record)
        if start.step < plan.last_step:
            run.record_export(None)  # After a rollback, the exported step will be trained again, to other weights.
        if start.step < plan.last_step or (start.step == plan.last_step and _lacks_evaluation(plan, run, start)):
            saved_step = _run_loop(plan, run, progress, start)
        else:
            log.info("%s has reached step %d already. Raise trainer.steps to continue it.", run.path, start.step)
        lockstep.release()
        if saved_step < plan.last_step:
            log.info("Stopped after step %d. The same command goes on from there.", saved_step)
            sys.exit(128 + signal.SIGTERM)
        if not plan.replay:
            mark_finished(config.buffer.url, run_identity(config, plan.model), saved_step)
        _export(plan, run, progress, saved_step)
    _compare_evaluations(run, saved_step)
    log.info("The trained model is in %s.", run.model)


def _lacks_evaluation(plan: _Plan, run: RunFolder, start: "StartingPoint") -> bool:
    """Return whether the run was stopped between saving a step and finishing that step's evaluation."""
    return bool(plan.evaluator and start.record and start.record.evaluation_due and not run.has_evaluation(start.step))


def _run_loop(plan: _Plan, run: RunFolder, progress: ConsoleReporter, start: "StartingPoint") -> int:
    """Start the trainer and the servers, train, and return the last step that was saved."""
    from tandem import loop
    from tandem.records.resuming import warn_of_rate_jump
    from tandem.training.distributed import open_trainer
    from tandem.training.phases import Phases

    config = plan.config
    pool = plan.args.servers if plan.args and plan.tasks and not config.algorithm.is_supervised else None
    status = StatusService(progress, pool)
    launcher = Launcher(config, plan.placement, pool, run.logs, progress)
    with ExitStack() as stack:
        trainer = stack.enter_context(open_trainer(config, plan.model, launcher.services(status)))
        if plan.placement.servers:
            _check_reachable(trainer.address)
        if pool:
            log_join_command(config, trainer.address, trainer.address)
        if start.step:
            log.info("Resuming from step %d.", start.step)
        if 0 < start.step < plan.last_step:
            warn_of_rate_jump(run, start, config.trainer, plan.last_step)
        # The stack closes in reverse, so the scheduler stops first. It would report stopped servers as failing.
        stack.enter_context(closing(launcher))
        batches = stack.enter_context(closing(_open_batches(plan, start.cursor, status)))
        trainer.load(start.step, plan.last_step, longest_prompt(config, plan.tasks))
        run.rewind(start.step)
        run.write_config(config)
        recorder = stack.enter_context(recording(config, run, progress, start.step, plan.args, pool))

        # vLLM measures a GPU's free memory as it starts, so the trainer must have taken its share by then.
        colocation = Colocation(launcher, trainer.move)
        colocation.offload_trainer()
        launcher.start(plan.model.folder.path, trainer.address, config.weights.folder or dialable(trainer.address))

        phases = Phases(
            config, trainer, batches, plan.evaluator, recorder, colocation.trainer_on_gpus, launcher.on_wait
        )
        return loop.train(phases, start.step, plan.last_step, _lacks_evaluation(plan, run, start))


def _check_reachable(trainer_address: str) -> None:
    """Connect as the servers will. With a TLS certificate that lacks this address, they would retry forever."""
    with WeightClient(dialable(trainer_address)) as client:
        client.get_version()


def _open_batches(plan: _Plan, cursor: DataCursor, status: StatusService) -> BatchSource:
    if plan.replay:
        return plan.replay.resumed(cursor)
    if plan.tasks and plan.config.algorithm.is_supervised:
        return DemonstrationSource(plan.tasks, plan.config.rollout.prompts_per_step, cursor)

    def make_scheduler(position: Position, bound: StalenessBound) -> Scheduler:
        assert plan.args
        assert plan.tasks
        scheduler = Scheduler(plan.args, plan.tasks, plan.model.limits, position, bound, distills(plan.config))
        status.watch(scheduler)
        return scheduler

    config = plan.config
    return open_batch_source(
        config.buffer.url,
        run_identity(config, plan.model),
        config.rollout.max_staleness,
        cursor,
        plan.last_step,
        make_scheduler if plan.tasks else None,
    )


def _export(plan: _Plan, run: RunFolder, progress: ConsoleReporter, step: int) -> None:
    """Write the checkpoint of `step` as a HuggingFace folder, unless it is there already in the form asked for."""
    from bridge.checkpoint.format import Checkpoint
    from bridge.convert.folders import export_model

    lora = plan.config.lora
    as_adapter = bool(lora.rank) and not lora.merge
    if run.exported_step == step and as_adapter == (run.model / ADAPTER_CONFIG).exists():
        return
    progress.waiting("the export")
    checkpoint = Checkpoint(f"{plan.config.checkpoint_folder}/{step}")
    checkpoint.verify()
    base_to_merge_into = plan.model.folder if lora.rank and lora.merge else None
    export_model(checkpoint, run.model, base=base_to_merge_into, original=plan.model.folder)
    run.record_export(step)


def _compare_evaluations(run: RunFolder, last_step: int) -> None:
    try:
        before = run.read_samples("evals", 0)
        after = run.read_samples("evals", last_step)
    except UserError as error:
        log.warning("The held-out replies cannot be shown, because a file is damaged. %s", error)
        return
    if after:
        print_comparison(before, after)
