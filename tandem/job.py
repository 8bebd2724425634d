"""`tandem train` and `tandem run`: check the inputs, set the parts up, run the loop, export."""

import logging
import os
from contextlib import ExitStack, closing

from bridge import WeightClient
from bridge.architecture import read_architecture
from bridge.huggingface import CHAT_TEMPLATE, ModelFolder, read_companions
from bridge.network import Server, check_exposure, dialable
from rollout.experience import Experience
from rollout.plugins import check_signature
from rollout.prompts import PromptEncoder
from rollout.server.gpus import visible_gpus
from rollout.tasks import read_tasks
from tandem.config import RunConfig
from tandem.launcher import Launcher, check_server_python
from tandem.placement import Placement, place
from tandem.progress import Progress, print_comparison
from tandem.run_folder import RunFolder

log = logging.getLogger(__name__)


def run_job(config: RunConfig, start_servers: bool) -> None:
    placement = Placement({}, [])
    if start_servers and not config.rollout.publish_only:
        placement = place(config.server, visible_gpus(), os.environ)
        check_server_python(config.server, placement)
    # Before anything imports JAX, a plugin included.
    os.environ.update(placement.trainer_environment)
    check_exposure(config.weights.listen, config.insecure)
    model, experience, files = _read_inputs(config)

    run, progress = RunFolder(config.run_dir), Progress(config.trainer.steps)
    with closing(experience), run.claimed(), progress.shown():
        progress.waiting("the model to load")
        from bridge.convert.checkpoint import Checkpoint, check_path, saved_steps
        from bridge.convert.folders import export_model

        start = progress.step = max(saved_steps(run.checkpoints), default=0)
        check_path(run.path)
        run.check_continuation(config, start)
        if start < config.trainer.steps:
            run.record_export(None)  # After a rollback, the same step will have other weights.
            _train(config, placement, model, files, experience, run, progress, start)
        else:
            log.info("%s has reached step %d already. Raise trainer.steps to continue it.", run.path, start)
        last = max(start, config.trainer.steps)
        if run.exported_step != last:
            progress.waiting("the export")
            export_model(Checkpoint(run.checkpoints / str(last)), run.model)
            run.record_export(last)
    if after := run.read_samples("evals", last):
        print_comparison(run.read_samples("evals", 0), after)
    log.info("The trained model is in %s.", run.model)


def _read_inputs(config: RunConfig) -> tuple[ModelFolder, Experience, dict[str, bytes]]:
    """Find every mistake that can be found before the weights load, the quickest first."""
    data, held_out = config.data, config.eval.path
    tasks = read_tasks(data.path, data.prompt_key, data.label_key)
    eval_tasks = read_tasks(held_out, data.prompt_key, data.label_key) if held_out else []
    check_signature(config.rollout.custom_rm_path or "", "args", "sample")
    if config.rollout.n_samples_per_prompt == 1:
        log.warning("With rollout.n_samples_per_prompt = 1 every advantage is zero, and nothing is learnt.")
    model = ModelFolder(config.model.path)
    context_length = config.server.max_model_len or read_architecture(model.config).max_position_embeddings
    model.checked_table()
    encoder = PromptEncoder(model.path, config.model, data.apply_chat_template)
    encoder.check([*tasks, *eval_tasks], data.prompt_key, context_length)
    files = read_companions(model.path)
    if encoder.custom_template:
        files[CHAT_TEMPLATE] = encoder.custom_template.encode()
    experience = Experience(tasks, eval_tasks, config.rollout, config.eval, encoder, data.shuffle, config.seed)
    return model, experience, files


def _train(
    config: RunConfig,
    placement: Placement,
    model: ModelFolder,
    files: dict[str, bytes],
    experience: Experience,
    run: RunFolder,
    progress: Progress,
    start: int,
) -> None:
    from bridge.convert.checkpoint import Checkpoint
    from tandem.loop import Loop
    from tandem.publishing import Publisher
    from trainer_jax.precision import Precision
    from trainer_jax.trainer import Trainer

    with ExitStack() as stack:
        publisher = stack.enter_context(closing(Publisher(config.weights, model.config, files)))
        registry = {} if config.rollout.publish_only else experience.pool.as_services()
        services = {**publisher.service.as_services(), **registry}
        server = stack.enter_context(Server(config.weights.listen, services, config.insecure))
        log.info("Publishing weights at %s.", server.address)
        if placement.servers:  # They dial as this does, and a certificate without this address would strand them.
            with WeightClient(dialable(server.address)) as client:
                client.get_version()
        saved = Checkpoint(run.checkpoints / str(start)) if start else None
        if saved:
            log.info("Resuming from step %d.", start)
            experience.tasks_taken = saved.info.tasks_taken
        precision = Precision.for_backend(config.weights.dtype)
        trainer = Trainer(model, config.trainer, config.algorithm, config.rollout.temperature, precision, saved)
        log.info(
            "Training on %d x %s in %s.", trainer.mesh.size, trainer.mesh.devices[0].device_kind, precision.compute
        )
        run.rewind(start)
        run.write_config(config)

        # Only now: vLLM measures a GPU's free memory as it starts, so JAX must have taken its share.
        launcher = stack.enter_context(closing(Launcher(run.logs)))
        launcher.start(model.path, config.server, placement, server.address, config.weights.folder)

        def on_wait(what: str) -> None:
            publisher.check()
            launcher.check()
            progress.waiting(what)

        experience.on_wait = on_wait
        Loop(config, trainer, experience, publisher, run, progress, files).train(start)
