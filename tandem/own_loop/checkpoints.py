"""Saves, opens and exports the weights of a `Trainer`, in the formats of a run."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bridge.checkpoint import untrained
from bridge.checkpoint.format import Checkpoint, is_checkpoint, save
from bridge.convert.folders import export_model
from bridge.errors import UserError
from bridge.hf.export import atomic_folder
from tandem.config import RunConfig
from tandem.inputs.model import CheckedModel
from tandem.records.resuming import check_same_model
from tandem.training.recipe import checkpoint_info


def save_checkpoint(
    folder: Path,
    config: RunConfig,
    model: CheckedModel,
    step: int,
    state: Mapping[str, Any],
    kernels: Mapping[str, str],
) -> None:
    """Write an engine's `state` as a checkpoint, which appears only once it is complete."""
    others = untrained.as_trees(model.untrained)
    with atomic_folder(folder) as path:
        save(path, checkpoint_info(config, model, step, kernels), model.files, {**state, **others})


def open_checkpoint(path: str | PathLike[str], model: CheckedModel) -> Checkpoint:
    """Open the checkpoint at `path`, and check that it is whole and was trained from `model`."""
    if not is_checkpoint(path):
        raise UserError(f"resume_from must be a folder that Trainer.save wrote, but {path} is not a checkpoint.")
    checkpoint = Checkpoint(path)
    checkpoint.verify()
    check_same_model(checkpoint, model, advice="Give the model and the LoRA settings that it was trained with.")
    return checkpoint


def export_weights(folder: Path, config: RunConfig, model: CheckedModel, params: Any, merge: bool) -> None:
    """Write the trained weights as a HuggingFace folder, by way of a temporary checkpoint beside it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        path = Path(scratch, "checkpoint")
        save(path, checkpoint_info(config, model, 0), model.files, {"params": params})
        base = model.folder if merge and model.adapter else None
        dtype = "float32" if config.weights.dtype == "float32" else None  # A merge would take the base's dtype.
        export_model(Checkpoint(path), folder, dtype=dtype, base=base, original=model.folder)
