"""Finds and verifies what leads to a version in format 2: a whole version, and the chain of deltas since."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError

from bridge.errors import UserError
from bridge.models.names import is_derived
from bridge.sync.delta_file import parse_delta
from bridge.sync.folder import DELTA, DELTA_FORMAT, MODEL, Marker, SyncFolder
from bridge.sync.whole_model import WholeModel, read_whole, whole_fingerprint
from bridge.transfer.framing import Payload
from bridge.transfer.manifest import Snapshot, content_digest, take_snapshot

# These mean that a version is damaged or incomplete, and not that the folder is out of reach.
UNREADABLE = (UserError, SafetensorError, FileNotFoundError)

Result = TypeVar("Result")


class Chains:
    """One look at a sync folder. Many versions need the same files, so each is read once, even if it is damaged."""

    def __init__(self, folder: SyncFolder, with_untrained: bool) -> None:
        self.steps = folder.steps()
        self._folder = folder
        self._with_untrained = with_untrained
        self._results: dict[tuple[str, int], Any] = {}
        self._problems: dict[tuple[str, int], str] = {}

    def marker(self, number: int) -> Marker:
        return self._once(self._read_marker, number)

    def chain_from(self, digest: str, number: int) -> list[Marker] | None:
        """Return the versions whose deltas lead from the content `digest` to version `number`, if there are any."""
        chain: list[Marker] = []
        for marker in self._ancestors(number):
            if marker.digest == digest:
                return chain
            chain.insert(0, marker)
            if marker.delta and marker.delta.base_digest == digest:  # The base itself may have been pruned.
                return chain
        return None

    def whole_before(self, number: int) -> tuple[int, list[Marker]]:
        """Return the newest whole version that leads to version `number`, and the versions whose deltas do that."""
        chain: list[Marker] = []
        for marker in self._ancestors(number):
            if self._once(self._is_whole, marker.version):
                return marker.version, chain
            chain.insert(0, marker)
        oldest = chain[0]
        missing = oldest.delta.base_version if oldest.delta else oldest.version
        raise UserError(f"It needs version {missing}, which is missing or incomplete.")

    def deltas(self, chain: list[Marker], max_bytes: int) -> list[list[Payload]]:
        """Return the chunks of each delta in `chain`. Together the files may have `max_bytes`."""
        if size_of_deltas(chain) > max_bytes:
            raise UserError("Its deltas are larger than the model.")
        return [self._once(self._read_delta, marker.version) for marker in chain]

    def stored_bytes(self, number: int) -> int:
        return sum(self._folder.sizes_in(self._model(number)).values())

    def whole(self, number: int) -> tuple[WholeModel, Snapshot]:
        """Return a whole version and the snapshot of its trained tensors, after checking their digests."""
        return self._once(self._read_verified, number)

    def small_files(self, number: int) -> WholeModel:
        """Return a whole version without reading its weights."""
        return self._read_whole(number, with_weights=False)

    def _ancestors(self, number: int) -> Iterator[Marker]:
        """Yield the marker of version `number`, then that of its base, and so on while the folder has them."""
        marker = self.marker(number)
        yield marker
        while (delta := marker.delta) and delta.base_version in self.steps:
            base = self.marker(delta.base_version)
            if (base.lineage, base.digest) != (marker.lineage, delta.base_digest):
                return
            marker = base
            yield marker

    def _once(self, read: Callable[[int], Result], number: int) -> Result:
        key = read.__name__, number
        if key not in self._results and key not in self._problems:
            try:
                self._results[key] = read(number)
            except UNREADABLE as error:
                self._problems[key] = str(error)
        if key in self._problems:
            raise UserError(self._problems[key])
        return self._results[key]

    def _model(self, number: int) -> str:
        return f"{self.steps[number]}/{MODEL}"

    def _read_marker(self, number: int) -> Marker:
        marker = self._folder.read_marker(self.steps[number])
        if marker.format_version == DELTA_FORMAT:
            delta = marker.delta
            if marker.version != number or (delta and (delta.base_version >= number or delta.size < 0)):
                raise UserError(f"The marker in {self._model(number)} does not describe version {number}.")
        return marker

    def _read_delta(self, number: int) -> list[Payload]:
        path = f"{self._model(number)}/{DELTA}"
        info = self.marker(number).delta
        assert info is not None
        content = self._folder.read(path, info.size)
        try:
            return parse_delta(content, info.checksum)
        except ValueError as error:
            raise UserError(f"{path} is damaged. {error}") from None

    def _is_whole(self, number: int) -> bool:
        return whole_fingerprint(self._folder, self._model(number)) is not None

    def _read_whole(self, number: int, with_weights: bool) -> WholeModel:
        model = self._model(number)
        fingerprint = whole_fingerprint(self._folder, model)
        whole = fingerprint and read_whole(self._folder, model, fingerprint, with_weights, self._with_untrained)
        if not whole:
            raise UserError(f"{model} changed while it was being read.")
        return whole

    def _read_verified(self, number: int) -> tuple[WholeModel, Snapshot]:
        marker = self.marker(number)
        whole = self._read_whole(number, with_weights=True)
        # RoPE's frequencies are read with the weights, but no version has them.
        snapshot = take_snapshot({name: each for name, each in whole.weights.items() if not is_derived(name, False)})
        untrained_matches = not self._with_untrained or digest_of(whole.untrained) == marker.untrained_digest
        if snapshot.manifest.digest.hex() != marker.digest or not untrained_matches:
            raise UserError(f"The weights in {self._model(number)} do not match their digest.")
        return whole, snapshot


def size_of_deltas(chain: list[Marker]) -> int:
    return sum(marker.delta.size for marker in chain if marker.delta)


def digest_of(weights: Mapping[str, np.ndarray]) -> str:
    return content_digest(weights, weights.__getitem__)
