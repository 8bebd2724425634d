"""Assembles one version from the chunks that a client receives, and verifies each entry."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bridge.hf.tensors import Layout, layout_of
from bridge.transfer import delta
from bridge.transfer.delta import Changes, Decoded, Patch
from bridge.transfer.framing import Frame, chunks_of
from bridge.transfer.manifest import Snapshot, digest_of, payload_of, place_of, read_layout
from bridge.v1.weights_pb2 import Chunk, Entry, Manifest, Want

_NO_POSITIONS = np.zeros(0, np.int64)


@dataclass(slots=True)
class _Progress:
    """The state of one entry's download."""

    entry: Entry
    place: str
    size: int
    itemsize: int
    base: np.ndarray | None  # The bytes that the client holds in this place. None once patching them has failed.
    base_digest: bytes
    content: bytes = b""  # The digest of what is in the buffer, or is arriving there.
    filled: int = 0  # How many bytes of the buffer have arrived.
    patches: list[Patch] = field(default_factory=list)  # They apply to the buffer if it has content, else to the base.
    done: bool = False
    buffer: np.ndarray | None = None  # See `Download._buffer`.
    changes: Changes | None = None  # How the finished entry differs from the base, if only a few values do.
    failures: int = 0

    @property
    def start(self) -> bytes:
        """The digest of the bytes that patches would apply to."""
        return self.content or self.base_digest

    @property
    def cut_at(self) -> int | None:
        """How many bytes had arrived when the transfer was cut, or None if the entry is not partly received."""
        return self.filled if self.content and self.filled < self.size else None


def _can_overwrite(arrays: Collection[np.ndarray]) -> bool:
    """Whether `arrays` can be patched in place: all are writeable, and no two share memory.

    A tied head may share memory with the embedding, and the same patch would then be applied to it twice.
    """
    bounds = sorted(byte_bounds(array) for array in arrays if array.size)
    disjoint = all(end <= next_start for (_, end), (next_start, _) in pairwise(bounds))
    return disjoint and all(array.flags.writeable for array in arrays)


def _are_sparse(patches: list[Patch], item: _Progress) -> bool:
    """Whether the patches change few of the entry's values, with one word for each value."""
    width = item.itemsize
    aligned = all(patch.word_bytes == width and patch.offset % width == 0 for patch in patches)
    return aligned and sum(patch.changes for patch in patches) * width <= delta.SPARSE_SHARE * item.size


class Download:
    """A version that is being downloaded, on top of the version `held`.

    It survives a cut connection, and does not alter the held arrays until `commit`.
    """

    def __init__(self, held: Snapshot, in_place: bool) -> None:
        self.manifest = Manifest()
        self._held = held
        self._may_overwrite = in_place
        self._in_place = False  # It also depends on the manifest.
        self._layout: Layout = {}
        self._tensors: dict[str, np.ndarray] = {}
        self._progress: list[_Progress] = []
        self._room_for_patches = 0

    @property
    def started(self) -> bool:
        return any(item.done or item.content or item.failures for item in self._progress)

    def finished_tensors(self) -> dict[str, np.ndarray]:
        """Return the tensors that have arrived in full so far. A later manifest may still alter them."""
        tensors = dict(self._tensors)
        for item in self._progress:
            if not item.done or item.buffer is None:
                tensors.pop(item.entry.name, None)
        return tensors

    def set_manifest(self, manifest: Manifest, max_bytes: int) -> None:
        """Check `manifest` and make it the version to download. Data received for an earlier manifest is kept."""
        held = self._held
        held_layout = layout_of(held.weights)
        entries = list(manifest.entries)
        places = list(map(place_of, entries))
        layout = read_layout(manifest, max_bytes, held_layout if places == list(held.digests) else None)
        earlier = {item.place: item for item in self._progress}
        if layout != self._layout:
            self._layout = layout
            self._tensors = {}
            earlier = {}
        self._in_place = self._may_overwrite and layout == held_layout and _can_overwrite(held.weights.values())
        self.manifest = manifest
        self._progress = []
        for entry, place in zip(entries, places, strict=True):
            if (item := earlier.get(place)) is None:
                dtype, shape = layout[entry.name]
                size = (entry.row_stop - entry.row_start) * math.prod(shape[1:]) * dtype.itemsize
                base = held.digests.get(place, b"")
                item = _Progress(entry, place, size, dtype.itemsize, held.payloads.get(base), base)
            if not (item.done and item.entry.digest == entry.digest):
                item.entry = entry
                item.done = False
                item.patches = []
                if item.base_digest == entry.digest:
                    item.content = b""
            self._progress.append(item)
        self._room_for_patches = sum(item.size for item in self._progress)

    def _buffer(self, item: _Progress) -> np.ndarray:
        """Return new memory for the entry's bytes. An in-place update needs it only if much of the entry changes."""
        if item.buffer is None:
            dtype, shape = self._layout[item.entry.name]
            self._tensors.setdefault(item.entry.name, np.empty(shape, dtype))  # Unused pages cost nothing.
            item.buffer = payload_of(item.entry, self._tensors)
        return item.buffer

    def wants(self) -> list[Want]:
        """Return what is still missing. Entries whose bytes the client already has are marked as done."""
        wants = []
        for index, item in enumerate(self._progress):
            if not item.done and (not item.size or (item.start == item.entry.digest and item.cut_at is None)):
                self._finish([item])
            if not item.done:
                wants.append(
                    Want(entry=index, digest=item.entry.digest, held_digest=item.start, held_bytes=item.cut_at)
                )
        return wants

    def receive(self, frames: Iterable[Frame]) -> None:
        """Take in one stream's chunks. Several threads may call this at once, for different entries."""
        for frame in frames:
            complete = {}
            for chunk, data in chunks_of(frame):
                index = chunk.entry
                if index >= len(self._progress) or self._progress[index].done or index in complete:
                    raise ValueError(f"A chunk is for entry {index}, which was not asked for.")
                self._take(self._progress[index], chunk, data)
                if chunk.last:
                    complete[index] = self._progress[index]
            self._finish(complete.values())

    def _take(self, item: _Progress, chunk: Chunk, data: memoryview) -> None:
        if chunk.changes:
            item.patches.append(Patch(chunk.offset, chunk.changes, chunk.word_bytes, chunk.small_below, bytes(data)))
            self._room_for_patches -= max(len(data), 16)
            if self._room_for_patches < 0:
                raise ValueError("The patches are larger than the weights.")
        else:
            if chunk.offset not in (0, item.filled) or chunk.offset + len(data) > item.size:
                raise ValueError(f"A chunk does not fit its place in {item.entry.name}.")
            self._buffer(item)[chunk.offset : chunk.offset + len(data)] = np.frombuffer(data, np.uint8)
            item.content = chunk.digest
            item.filled = chunk.offset + len(data)
            item.patches = []

    def _finish(self, items: Collection[_Progress]) -> None:
        decoded = delta.decode([(patch, item.size) for item in items for patch in item.patches])
        for item in items:
            self._verify(item, decoded)

    def _verify(self, item: _Progress, decoded: Iterator[Decoded]) -> None:
        """Apply the entry's patches, which are next in `decoded`, and check its digest.

        After a mismatch, the entry is requested again in full. A second mismatch is an error.
        """
        patches, item.patches = item.patches, []
        base = None if item.content else item.base
        sparse = base is not None and _are_sparse(patches, item)
        if base is not None and sparse and self._in_place:
            result = base.copy() if patches else base  # Once all is verified, `commit` writes only what changed.
        else:
            result = self._buffer(item)
            if base is not None:
                result[:] = base
        positions = []
        for _ in patches:
            changed = next(decoded).apply(result)
            if sparse:  # Otherwise a few small patches could list many times the entry's size in positions.
                positions.append(changed)
        item.done = digest_of(item.place, result) == item.entry.digest
        item.changes = None
        if not item.done:
            item.base = None
            item.base_digest = item.content = b""
            item.failures += 1
            if item.failures > 1:
                raise ValueError(
                    f"{item.entry.name} did not match the manifest's digest. Was a pushed array altered afterwards?"
                )
            return
        if sparse:
            changed = positions[0] if len(positions) == 1 else np.unique(np.concatenate([_NO_POSITIONS, *positions]))
            item.changes = Changes(changed, result.view(f"<u{item.itemsize if patches else 1}")[changed])
        if result is item.buffer:
            item.content = item.entry.digest
            item.filled = len(result)

    def commit(self) -> tuple[Snapshot, dict[str, np.ndarray | None]]:
        """Return the new version, and where each tensor changed (see `WeightClient.changed`).

        Call it once `wants` is empty. An in-place download now writes into the held arrays.
        """
        weights = self._held.weights if self._in_place else {name: self._tensors[name] for name in self._layout}
        payloads = {}
        changed: dict[str, np.ndarray | None] = {}
        for name, group in groupby(self._progress, lambda item: item.entry.name):
            positions = []
            start = 0  # The entry's first position in its tensor.
            everywhere = False
            for item in group:
                payloads[item.entry.digest] = self._write_in_place(item) if self._in_place else self._buffer(item)
                if item.changes is None:
                    everywhere = True
                elif len(item.changes.positions):
                    positions.append(item.changes.positions + start if start else item.changes.positions)
                start += item.size // item.itemsize
                item.changes = None  # So that the positions are not held twice.
            if everywhere or positions:
                changed[name] = None if everywhere else np.concatenate(positions)
        digests = {item.place: item.entry.digest for item in self._progress}
        return Snapshot(self.manifest, weights, payloads, digests), changed

    def _write_in_place(self, item: _Progress) -> np.ndarray:
        target = payload_of(item.entry, self._held.weights) if item.base is None else item.base
        if item.changes is None:
            target[:] = self._buffer(item)
        else:
            target.view(item.changes.values.dtype)[item.changes.positions] = item.changes.values
        return target
