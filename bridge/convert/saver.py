"""Writes a run's checkpoints in the background, and keeps the last few."""

from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from bridge.convert import checkpoint
from bridge.errors import UserError

TIMEOUT_SECONDS = 3600


def claim(folder: Any, run: str) -> None:
    """For a folder outside any run's own, which another run would otherwise resume from and prune."""
    owner = checkpoint.as_path(folder) / ".owner"
    if not owner.exists():
        owner.parent.mkdir(parents=True, exist_ok=True)
        owner.write_text(run)
    if (found := owner.read_text().strip()) != run:
        raise UserError(f"{folder} has the checkpoints of {found}. Use another, or remove {owner} to take them over.")


class Saver:
    """Every process of a trainer has one, and writes its own shards."""

    def __init__(self, folder: Any, keep: int) -> None:
        self._folder, self._keep = checkpoint.as_path(folder), keep
        self._writing: ocp.AsyncCheckpointer | None = None

    def save(self, info: checkpoint.Info, files: Mapping[str, bytes], trees: Mapping[str, Any]) -> None:
        """Returns once the arrays have been copied, having waited for the save before, and removed older ones."""
        self.settle()
        handler, items = checkpoint.saving(info, files, trees)
        with checkpoint.explaining(self._folder):
            self._writing = ocp.AsyncCheckpointer(handler, async_options=ocp.AsyncOptions(timeout_secs=TIMEOUT_SECONDS))
            # What is in the way is left from a save that was cut short.
            self._writing.save(self._folder / str(info.step), args=items, force=True)

    def check(self) -> None:
        """Raise, without waiting, if the last save has failed."""
        if self._writing:
            with checkpoint.explaining(self._folder):
                self._writing.check_for_errors()

    def settle(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with checkpoint.explaining(self._folder):
                writing.close()
            self._prune()

    def _prune(self) -> None:
        if jax.process_index() == 0:
            for step in checkpoint.saved_steps(self._folder)[: -self._keep]:
                (self._folder / str(step) / checkpoint.INFO).unlink()  # From here on, it is no checkpoint.
                (self._folder / str(step)).rmtree()
