"""`tandem train` and `tandem run`: check the inputs, set the parts up, run the loop, export."""

import logging
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from bridge import WeightClient
from bridge.errors import UserError
from bridge.network import Server, check_exposure, dialable
from rollout.buffers import MEMORY, open_buffer
from rollout.evaluation import Evaluator
from rollout.exchange import Bookmark, Exchange, Finished
from rollout.experience import Experience
from rollout.replay import Replay
from rollout.server.gpus import visible_gpus
from tandem.config import RunConfig
from tandem.inputs import Inputs
from tandem.launcher import Launcher, check_server_python
from tandem.placement import Placement, place
from tandem.progress import Progress, print_comparison
from tandem.recorder import Recorder
from tandem.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Plan:
    inputs: Inputs
    placement: Placement
    steps: int
    replay: Replay | None
    evaluator: Evaluator | None
    explores: bool


def _plan(config: RunConfig, start_servers: bool, replayed: Path | None) -> Plan:
    """Find every mistake that can be found before the weights load."""
    placement = Placement({}, [])
    if start_servers and not config.rollout.publish_only:
        placement = place(config.server, visible_gpus(), os.environ)
        check_server_python(config.server, placement)
    # Before anything imports JAX, a plugin included.
    os.environ.update(placement.trainer_environment)
    check_exposure(config.weights.listen, config.insecure)
    inputs = Inputs(config)
    inputs.model.checked_table()
    explores = not replayed and (start_servers or config.buffer.url == MEMORY)
    if explores or config.rollout.custom_rollout_log_function_path:
        inputs.read(tasks=explores)
    if replayed and replayed.resolve() in (Path(config.run_dir, kind).resolve() for kind in ("rollouts", "evals")):
        raise UserError(f"The run would overwrite {replayed}, which it is to replay. Give it another --run-dir.")
    replay = Replay(replayed, inputs.limits, config.trainer.steps) if replayed else None
    evaluator = inputs.evaluator if explores else None
    if not explores and config.eval.all_sets(config.data):
        log.info("This trainer has no servers, so it does not evaluate. `tandem eval` scores its checkpoints.")
    return Plan(inputs, placement, replay.steps if replay else inputs.steps, replay, evaluator, explores)


def run_job(config: RunConfig, start_servers: bool, replayed: Path | None = None) -> None:
    plan = _plan(config, start_servers, replayed)
    run, progress = RunFolder(config.run_dir), Progress(plan.steps)
    with run.claimed(), progress.shown():
        progress.waiting("the model to load")
        from bridge.convert.checkpoint import Checkpoint, check_path, saved_steps
        from bridge.convert.folders import export_model

        start = progress.step = max(saved_steps(run.checkpoints), default=0)
        check_path(run.path)
        run.check_continuation(config, start)
        if start < plan.steps:
            run.record_export(None)  # After a rollback, the same step will have other weights.
            _train(config, plan, run, progress, start)
        else:
            log.info("%s has reached step %d already. Raise trainer.steps to continue it.", run.path, start)
        last = max(start, plan.steps)
        if not plan.replay:
            with open_buffer(config.buffer.url) as buffer:
                Exchange(buffer, plan.inputs.identity).tell(Finished(step=last))
        if run.exported_step != last:
            progress.waiting("the export")
            export_model(Checkpoint(run.checkpoints / str(last)), run.model)
            run.record_export(last)
    if after := run.read_samples("evals", last):
        print_comparison(run.read_samples("evals", 0), after)
    log.info("The trained model is in %s.", run.model)


def _train(config: RunConfig, plan: Plan, run: RunFolder, progress: Progress, start: int) -> None:
    from bridge.convert.checkpoint import Checkpoint
    from tandem.loop import Loop
    from tandem.publishing import Publisher
    from trainer_jax.precision import Precision
    from trainer_jax.trainer import Trainer

    inputs, model = plan.inputs, plan.inputs.model
    with ExitStack() as stack:
        publisher = stack.enter_context(closing(Publisher(config.weights, model.config, inputs.files)))
        services = dict(publisher.service.as_services())
        if plan.explores and not config.rollout.publish_only:
            services |= inputs.args.servers.as_services()
        server = stack.enter_context(Server(config.weights.listen, services, config.insecure))
        log.info("Publishing weights at %s.", server.address)
        if plan.placement.servers:  # They dial as this does, and a certificate without this address would strand them.
            with WeightClient(dialable(server.address)) as client:
                client.get_version()
        saved = Checkpoint(run.checkpoints / str(start)) if start else None
        if saved:
            log.info("Resuming from step %d.", start)
        bookmark = Bookmark.model_validate(saved.info.experience if saved else {})
        # Its servers stop after the exploring does, which would otherwise report them as failing.
        launcher = stack.enter_context(closing(Launcher(run.logs)))
        experience: Experience | Replay
        if plan.replay:
            experience = plan.replay.resumed(bookmark)
        else:
            explorer_at = inputs.explorer_at if plan.explores else None
            url, staleness = config.buffer.url, config.rollout.max_staleness
            experience = Experience(url, inputs.identity, staleness, bookmark, plan.steps, explorer_at)
            stack.callback(experience.close)
        precision = Precision.for_backend(config.weights.dtype)
        trainer = Trainer(model, config.trainer, config.algorithm, config.rollout.temperature, precision, saved)
        log.info(
            "Training on %d x %s in %s.", trainer.mesh.size, trainer.mesh.devices[0].device_kind, precision.compute
        )
        run.rewind(start)
        run.write_config(config)

        # Only now: vLLM measures a GPU's free memory as it starts, so JAX must have taken its share.
        weights = config.weights.folder or dialable(server.address)
        launcher.start(model.path, config.server, plan.placement, server.address, weights)

        def on_wait(what: str) -> None:
            publisher.check()
            launcher.check()
            progress.waiting(what)

        record = Recorder(inputs, run, progress)
        Loop(inputs, trainer, experience, plan.evaluator, publisher, record, on_wait).train(start, plan.steps)
