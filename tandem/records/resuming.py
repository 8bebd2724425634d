"""Finds the checkpoint that a run resumes from, and checks that it is intact and belongs to that run."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

from bridge.checkpoint.format import Checkpoint, check_path, saved_steps
from bridge.checkpoint.saver import claim
from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.models.architecture import read_architecture
from rollout.data.sets import TaskMix
from rollout.scheduling.cursor import DataCursor
from tandem.config import RunConfig
from tandem.inputs.model import ADAPTER_PART, CheckedModel
from tandem.inputs.origin import check_copy_is_current
from tandem.records.run_folder import MARKER, STEP_RECORD_KEY, RunFolder, StepRecord
from trainer_jax.engine.optimizer import check_same_optimizer, rate_share
from trainer_jax.rl.algorithms import SUPERVISED
from trainer_jax.settings import TrainerSettings

log = logging.getLogger(__name__)

# The fields of a PEFT config that may not change on a resume, each with the setting that it comes from.
ADAPTER_FIELDS = {"r": "lora.rank", "lora_alpha": "lora.alpha", "target_modules": "lora.targets"}


class StartingPoint(NamedTuple):
    """The step that a run starts after, which is 0 for a new run."""

    step: int
    cursor: DataCursor
    record: StepRecord | None = None
    """The records of that step, if its checkpoint has a copy."""


def find_start(run: RunFolder, config: RunConfig, model: CheckedModel, tasks: TaskMix | None) -> StartingPoint:
    """Find the newest checkpoint and check it. If there is none, check that the run may start from step 0.

    `tasks` is None if this process does not generate.
    """
    folder = config.checkpoint_folder
    check_path(folder)
    step = max(saved_steps(folder), default=0)
    _check_no_checkpoint_is_missed(run, config, step)
    if not step:
        run.check_continuation(config, 0)
        check_copy_is_current(config)
    if config.trainer.checkpoint_dir:
        _check_not_inside_another_run(Path(folder), run)
        claim(folder, config.run_dir)
    if not step:
        return StartingPoint(0, DataCursor())

    _check_same_kind_of_training(run, config)
    saved = Checkpoint(f"{folder}/{step}")
    saved.verify()
    check_same_model(saved, model)
    check_same_optimizer(saved, config.trainer)
    cursor = DataCursor.model_validate(saved.info.experience)
    if tasks is not None:
        tasks.check_unchanged(cursor.position.prompt_queue.tasks)
    run.check_continuation(config, step)
    if run.saved_step != step:
        run.record_saved(step)
    record = saved.info.experience.get(STEP_RECORD_KEY)
    return StartingPoint(step, cursor, StepRecord.model_validate(record) if record else None)


def _check_same_kind_of_training(run: RunFolder, config: RunConfig) -> None:
    """Refuse to resume a supervised run with RL, or the reverse.

    It would count the other's steps as its own, keep its optimizer and its KL reference, and replace its model.
    """
    before = run.settings.values().get("algorithm.name")
    if before and (before == SUPERVISED) != config.algorithm.is_supervised:
        raise UserError(
            f"{run.path} is a run of {before}, which {config.algorithm.name} cannot resume. To go on from its weights, "
            "give it as model.path and use a new run_dir."
        )


def _check_no_checkpoint_is_missed(run: RunFolder, config: RunConfig, found: int) -> None:
    """Raise if the run's checkpoints are in another folder, or gone. `found` is the newest in the configured folder."""
    if found >= run.saved_step > 0:
        return
    earlier = run.settings.values()
    advice_by_folder = {str(run.checkpoints): "Leave trainer.checkpoint_dir unset"}
    # A copied run folder that has a checkpoint of its own does not need the original's later ones.
    is_copy = found and earlier.get("run_dir") != config.run_dir
    if (earlier_folder := earlier.get("trainer.checkpoint_dir")) and not is_copy:
        advice_by_folder[earlier_folder] = f"Set trainer.checkpoint_dir to {earlier_folder}"
    for folder, advice in advice_by_folder.items():
        if (newest := max(saved_steps(folder), default=0)) > found:
            raise UserError(
                f"The newest checkpoint of {run.path} is step {newest} in {folder}, but these settings look in "
                f"{config.checkpoint_folder}. {advice} to go on from it, or move the checkpoints."
            )
    if run.saved_step and not found:
        raise UserError(
            f"{run.path} had a checkpoint of step {run.saved_step}, but there is none in {config.checkpoint_folder}. "
            "Put the checkpoints back or set trainer.checkpoint_dir to their folder. To start again, use a new run_dir."
        )


def _check_not_inside_another_run(folder: Path, run: RunFolder) -> None:
    """Raise if `folder` is the default checkpoint folder of another run, whose checkpoints this run would prune.

    Such a folder has no `.owner` file, so `claim` would accept it.
    """
    is_inside_a_run = folder.name == run.checkpoints.name and (folder.parent / MARKER).exists()
    if is_inside_a_run and not (folder.parent.samefile(run.path) or (folder / ".owner").exists()):
        raise UserError(f"{folder} has the checkpoints of {folder.parent}. Copy them to a folder for this run.")


def check_same_model(saved: Checkpoint, model: CheckedModel, advice: str = "Use a new run_dir.") -> None:
    """Raise unless the checkpoint was trained from `model`, with the same LoRA settings."""

    def mismatch(difference: str) -> UserError:
        return UserError(f"{saved.path} is a checkpoint of a run with {difference}. {advice}")

    saved_architecture = read_architecture(saved.config)
    architecture = model.architecture.summary()
    for field, value in saved_architecture.summary().items():
        if value != architecture.get(field):
            raise mismatch(f"another model: it has {field} = {value}, and {model.name} has {architecture.get(field)}")
    if bool(saved_architecture.multi_token) != bool(model.architecture.multi_token):
        weight = "above 0" if saved_architecture.multi_token else "of 0"
        raise mismatch(f"an algorithm.mtp_weight {weight}, which cannot be turned on or off during a run")
    for part, digest in saved.info.source.items():
        if digest != model.fingerprint.get(part):
            raise mismatch(f"another model: the {part} of {model.name} are not those that it started from")
    if model.folder.adapter_factors and ADAPTER_PART not in saved.info.source:
        raise mismatch(f"another model: it did not start from the adapter {model.name}")
    before = _adapter_config(saved.info.adapter)
    now = _adapter_config(model.adapter)
    for field, setting in ADAPTER_FIELDS.items():
        if before.get(field) != now.get(field):
            raise mismatch(f"{setting} = {before.get(field)}, not {now.get(field)}")


def _adapter_config(adapter: Adapter | None) -> dict[str, object]:
    return dict(adapter.config) if adapter else {"r": 0}


def warn_of_rate_jump(run: RunFolder, start: StartingPoint, settings: TrainerSettings, last: int) -> None:
    """Warn if the schedule now gives the resumed step another learning rate than it had.

    That happens, for example, when a run with a decaying schedule is made longer.
    """
    metrics = start.record.metrics if start.record else run.metrics.get(start.step)
    recorded_rate = (metrics or {}).get("learning_rate")
    if not recorded_rate or not isinstance(recorded_rate, float):  # It is 0 while only a critic learns.
        return
    scheduled_rate = settings.learning_rate * rate_share(settings, start.step, last)
    next_rate = settings.learning_rate * rate_share(settings, start.step + 1, last)
    if not math.isclose(recorded_rate, scheduled_rate, rel_tol=1e-6):
        log.warning(
            f"The learning rate jumps from {recorded_rate:.3g} at step {start.step} to {next_rate:.3g} at step "
            f"{start.step + 1}, because the {settings.schedule} schedule now peaks at {settings.learning_rate:g} and "
            f"ends at step {last}."
        )
