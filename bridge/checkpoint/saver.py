"""Writes a run's checkpoints in the background, and keeps the last few.

It does not use Orbax's `CheckpointManager`. That always builds its own composite handler, which leaves no place to add
the digests before the commit, and it removes old checkpoints without checking that the new one is whole.
"""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from bridge.checkpoint.format import INFO, Info, as_path, is_whole, reporting_write_errors, save_arguments, saved_steps
from bridge.checkpoint.untrained import as_trees
from bridge.errors import UserError
from bridge.hf.tensors import NO_TENSORS, LazyTensors, read_all

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3600


def claim(folder: Any, run: str) -> None:
    """Mark `folder` as holding the checkpoints of `run`, or raise if it belongs to another run.

    This is for a checkpoint folder outside the run folder, where another run could resume from them or remove them.
    """
    owner = as_path(folder) / ".owner"
    if not owner.exists():
        owner.parent.mkdir(parents=True, exist_ok=True)
        owner.write_text(run)
    found = owner.read_text().strip()
    if found != run:
        raise UserError(f"{folder} has the checkpoints of {found}. Use another, or remove {owner} to take them over.")


class Saver:
    """Saves checkpoints in `folder`, and keeps the newest `keep`. Each process of a trainer writes its own shards.

    Every checkpoint also gets the model's `untrained` tensors, so that exporting it needs nothing else.
    """

    def __init__(self, folder: Any, keep: int, untrained: LazyTensors = NO_TENSORS) -> None:
        self._folder = as_path(folder)
        self._keep = keep
        self._writing: ocp.AsyncCheckpointer | None = None
        self._step = 0
        layout, _ = untrained
        # They are read now, so that no save depends on the model's folder still being there.
        held = read_all(untrained) if jax.process_index() == 0 else {}
        self._untrained = as_trees((layout, held.__getitem__))

    def save(self, info: Info, files: Mapping[str, bytes], trees: Mapping[str, Any]) -> None:
        """Finish the previous save, then start this one. Returns as soon as the arrays have been copied."""
        self.wait()
        handler, items = save_arguments(info, files, {**trees, **self._untrained})
        self._step = info.step
        with reporting_write_errors(self._folder):
            self._writing = ocp.AsyncCheckpointer(handler, async_options=ocp.AsyncOptions(timeout_secs=TIMEOUT_SECONDS))
            # `force` replaces whatever an interrupted save of this step left behind.
            self._writing.save(self._folder / str(info.step), args=items, force=True)

    def check(self) -> None:
        """Raise, without waiting, if the last save has failed."""
        if self._writing:
            with reporting_write_errors(self._folder):
                self._writing.check_for_errors()

    def wait(self) -> None:
        """Wait until the last save is finished, then remove old checkpoints. Raises if the save failed."""
        writing, self._writing = self._writing, None
        if writing:
            with reporting_write_errors(self._folder):
                writing.close()
            self._prune()

    def _prune(self) -> None:
        """Remove all but the last few checkpoints up to the one just written, provided that this one is whole."""
        if jax.process_index() != 0:
            return
        old = [step for step in saved_steps(self._folder) if step <= self._step][: -self._keep]
        # This process knows the digests of the new files, so the check only lists them unless one has changed.
        newest = self._folder / str(self._step)
        if old and not is_whole(newest):
            log.warning("The checkpoint %s has been damaged since it was saved, so the older ones are kept.", newest)
            return
        for step in old:
            # Without its record, a half-removed checkpoint is never loaded, and the next pruning removes the rest.
            (self._folder / str(step) / INFO).unlink(missing_ok=True)
            (self._folder / str(step)).rmtree()
