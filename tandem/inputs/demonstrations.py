"""Reads the training and held-out data of a supervised run."""

from bridge.errors import UserError
from rollout.args import Args
from rollout.data.demonstrations import DemonstrationSet
from rollout.data.locations import refuse_training_on_held_out_files
from rollout.data.sets import TaskMix
from rollout.scheduling.demonstrations import HeldOutLoss
from rollout.settings import MEMORY
from tandem.config import RunConfig


def _refuse_other_sources(config: RunConfig) -> None:
    """Refuse settings that promise other data or outputs. Those of rewards and servers are merely not read."""
    is_set = {
        "rollout.data_source_path": config.rollout.data_source_path,
        "rollout.rollout_function_path": config.rollout.rollout_function_path,
        "buffer.url": config.buffer.url != MEMORY,
        "weights.folder": config.weights.folder,
    }
    if names := [name for name, value in is_set.items() if value]:
        raise UserError(
            f"Supervised training reads only the sets in [data] and publishes no weights. Remove {' and '.join(names)}."
        )


def read_demonstrations(config: RunConfig, args: Args) -> TaskMix:
    """Read the training sets, and check that the tokens to train can be found in every row."""
    _refuse_other_sources(config)
    if not config.data.all_sets():
        raise UserError("data.path is required.")
    refuse_training_on_held_out_files(config.data.all_sets().values(), config.eval.all_sets(config.data).values())
    sets = [DemonstrationSet(name, settings, args, "train") for name, settings in config.data.all_sets().items()]
    return TaskMix(sets, 1, config.data, config.seed)


def read_held_out_loss(config: RunConfig, args: Args) -> HeldOutLoss:
    """Read and check the held-out sets. The result is falsy if there are none."""
    sets = config.eval.all_sets(config.data)
    return HeldOutLoss([DemonstrationSet(name, settings, args, "test") for name, settings in sets.items()])
