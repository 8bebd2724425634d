"""The one copy of the weights in a server's host memory. Pulls patch it, and all of vLLM's workers map it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bridge.hf.expert_layouts import TensorPart, parts_of
from bridge.hf.model_folder import ModelFolder
from bridge.hf.tensors import Layout
from bridge.models.names import Shape, is_derived
from bridge.transfer.delta import changed_positions
from rollout.server.weights.drafter import drafter_parts
from rollout.server.weights.shared_arrays import Location, SharedArrays

# By tensor: the sorted flat positions of its changed values, or None if it may have changed anywhere.
ChangedPositions = dict[str, np.ndarray | None]
# If more than this share of a tensor changed, it is copied whole. That is about as fast, and stores no positions.
MAX_SPARSE_SHARE = 1 / 32
COMPARED_AT_ONCE = 2**22


def loaded_parts(shapes: Mapping[str, Shape], model: ModelFolder) -> dict[str, TensorPart]:
    """Locate the tensors that vLLM loads among a version's. Each expert is one, even if the version fuses them."""
    return {name: part for name, part in parts_of(shapes, model.config).items() if not is_derived(name, model.tied)}


class HostCopy:
    """The weights in shared memory. It starts with the tensors of `layout`, each filled from `read(name)`."""

    def __init__(
        self, layout: Layout, read: Callable[[str], np.ndarray], model: ModelFolder, drafts: bool = False
    ) -> None:
        self._shared = SharedArrays("tandem-weights", layout)
        self.path = self._shared.path
        self.weights = self._shared.arrays
        for name, array in self.weights.items():
            array[...] = read(name)
        shapes = {name: shape for name, (_, shape) in layout.items()}
        self._parts = loaded_parts(shapes, model)
        self.locations = {name: self._locate(part) for name, part in self._parts.items()}
        """For each tensor that vLLM loads, where it is in the shared file."""
        of_drafter = drafter_parts(shapes, model.config) if drafts else {}
        self.drafter_locations = {name: self._locate(part) for name, part in of_drafter.items()}
        """The same for the drafter. It is empty unless the server `drafts` and the weights have a multi-token layer."""

    def _locate(self, part: TensorPart) -> Location:
        whole = self.weights[part.source]
        location = self._shared.locations[part.source]
        skipped = 0 if part.expert is None else part.expert * whole.strides[0] + part.start * whole.strides[1]
        return Location(location.dtype, part.shape_in(whole.shape), location.offset + skipped)

    def holds(self, weights: Mapping[str, np.ndarray]) -> bool:
        """Return whether `weights` are this copy's own array objects, as they are after a pull in place."""
        return weights.keys() == self.weights.keys() and all(weights[name] is self.weights[name] for name in weights)

    def overwrite(self, weights: Mapping[str, np.ndarray]) -> ChangedPositions:
        """Copy in a version of the same layout, and return how it differs from what was here."""
        changes: ChangedPositions = {}
        for name, array in self.weights.items():
            positions = _sparse_difference(array.reshape(-1), weights[name].reshape(-1))
            if positions is None or len(positions):
                changes[name] = positions
                array[...] = weights[name]
        return changes

    def changes_by_part(self, changes: ChangedPositions) -> dict[str, tuple[np.ndarray, np.ndarray] | None]:
        """Return the changed positions and values of each changed tensor in `locations`, or None to copy it whole."""
        found: dict[str, tuple[np.ndarray, np.ndarray] | None] = {}
        for name, part in self._parts.items():
            if part.source not in changes:
                continue
            whole = self.weights[part.source]
            positions = changes[part.source]
            if positions is None or len(positions) > MAX_SPARSE_SHARE * whole.size:
                found[name] = None
                continue
            own = whole[part.index].reshape(-1)
            if part.expert is not None:
                first = (self.locations[name].offset - self._shared.locations[part.source].offset) // whole.itemsize
                start, stop = np.searchsorted(positions, [first, first + own.size])
                positions = positions[start:stop] - first
            if len(positions):
                found[name] = positions, own[positions]
        return found


class WorkerUpdate:
    """What vLLM's workers need in order to catch up with a host copy. It must stay alive until they have done so.

    With `changes`, they patch their weights if they can. With None, they reload all of them.
    """

    def __init__(self, copy: HostCopy, changes: ChangedPositions | None) -> None:
        self._copy = copy
        self._is_reload = changes is None
        by_part = copy.changes_by_part(changes or {})
        self._whole = [name for name, change in by_part.items() if change is None]
        sparse = {name: change for name, change in by_part.items() if change is not None}
        self._names = list(sparse)
        arrays = {"reloaded": np.zeros(1, np.uint8)}
        for name, (positions, values) in sparse.items():
            arrays |= {f"{name} positions": positions, f"{name} values": values}
        self._shared = SharedArrays("tandem-changes", {name: (a.dtype, a.shape) for name, a in arrays.items()})
        for name, array in arrays.items():
            self._shared.arrays[name][...] = array

    def message(self, reload: bool) -> dict[str, Any]:
        """Return the fields of `worker.UpdateMessage`. Positions and values stay in shared memory."""
        locations = self._shared.locations
        return {
            "weights_path": self._copy.path,
            "reload": self._copy.locations if reload or self._is_reload else None,
            "whole": self._whole,
            "changes_path": self._shared.path,
            "sparse": {name: (locations[f"{name} positions"], locations[f"{name} values"]) for name in self._names},
            "reloaded": locations["reloaded"],
            "drafter": self._copy.drafter_locations,
        }

    @property
    def reloaded(self) -> bool:
        """Whether any worker reloaded. They set a shared flag, since vLLM's calls for an update return nothing."""
        return bool(self._shared.arrays["reloaded"][0])


def _sparse_difference(old: np.ndarray, new: np.ndarray) -> np.ndarray | None:
    """Return the positions at which two flat arrays differ, or None if they are more than `MAX_SPARSE_SHARE`."""
    found = [np.empty(0, np.int64)]
    count = 0
    for start in range(0, len(old), COMPARED_AT_ONCE):
        block = slice(start, start + COMPARED_AT_ONCE)
        found.append(changed_positions(old[block], new[block]) + start)
        count += len(found[-1])
        if count > MAX_SPARSE_SHARE * len(old):
            return None
    return np.concatenate(found)
