"""A version being put together from chunks. It outlives a cut, and alters nothing that the client holds until whole."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.lib.array_utils import byte_bounds

from bridge import delta
from bridge.delta import Patch
from bridge.framing import Frame
from bridge.manifest import Layout, Snapshot, digest_of, layout_of, payload_of, place_of
from bridge.v1.weights_pb2 import Entry, Manifest, Want


@dataclass
class _Slot:
    """One entry's place in the draft."""

    entry: Entry
    buffer: np.ndarray
    base: np.ndarray | None  # What the client holds in this place, unless that proved wrong.
    base_digest: bytes
    content: bytes = b""  # The digest of what is in the buffer, or is arriving there.
    filled: int = 0
    patches: list[Patch] = field(default_factory=list)  # For the buffer if it has content, or else for the base.
    done: bool = False
    failures: int = 0

    @property
    def start(self) -> bytes:
        """The digest of the bytes that patches would apply to."""
        return self.content or self.base_digest

    @property
    def cut_at(self) -> int | None:
        return self.filled if self.content and self.filled < len(self.buffer) else None


def _can_overwrite(arrays: Collection[np.ndarray]) -> bool:
    """Not if two share memory, as a tied head and its embedding may: the same patch would be applied to it twice."""
    bounds = sorted(byte_bounds(array) for array in arrays if array.size)
    return all(array.flags.writeable for array in arrays) and all(a[1] <= b[0] for a, b in pairwise(bounds))


class Draft:
    def __init__(self, held: Snapshot, in_place: bool) -> None:
        self.manifest = Manifest()
        self._held, self._may_overwrite, self._in_place = held, in_place, False
        self._tensors: dict[str, np.ndarray] = {}
        self._slots: list[_Slot] = []
        self._room_for_patches = 0

    @property
    def started(self) -> bool:
        return any(slot.done or slot.content or slot.failures for slot in self._slots)

    def aim_at(self, manifest: Manifest, layout: Layout) -> None:
        """Start on a version. What has arrived so far is kept, even if it was for another."""
        earlier = {place_of(slot.entry): slot for slot in self._slots}
        if layout != layout_of(self._tensors):
            # Pages that are never written cost nothing, so an update in place takes memory only for plain chunks.
            self._tensors, earlier = {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()}, {}
        held = self._held.weights
        self._in_place = self._may_overwrite and layout == layout_of(held) and _can_overwrite(held.values())
        bases = {place_of(entry): entry.digest for entry in self._held.manifest.entries}
        self.manifest, self._slots = manifest, []
        for entry in manifest.entries:
            base = bases.get(place := place_of(entry), b"")
            slot = earlier.get(place) or _Slot(
                entry, payload_of(entry, self._tensors), self._held.payloads.get(base), base
            )
            if not (slot.done and slot.entry.digest == entry.digest):
                slot.entry, slot.done, slot.patches = entry, False, []
                if slot.base_digest == entry.digest:
                    slot.content = b""
            self._slots.append(slot)
        self._room_for_patches = sum(len(slot.buffer) for slot in self._slots)

    def wants(self) -> list[Want]:
        """What is missing. Entries whose bytes are at hand are finished on the way."""
        wants = []
        for index, slot in enumerate(self._slots):
            if not slot.done and (not len(slot.buffer) or (slot.start == slot.entry.digest and slot.cut_at is None)):
                self._finish(slot)
            if not slot.done:
                wants.append(
                    Want(entry=index, digest=slot.entry.digest, held_digest=slot.start, held_bytes=slot.cut_at)
                )
        return wants

    def receive(self, frames: Iterable[Frame]) -> None:
        """Take one stream's chunks. Several streams may do so at once, for different entries."""
        for reply, data in frames:
            chunk = reply.chunk
            if not reply.HasField("chunk"):
                continue
            if chunk.entry >= len(self._slots) or (slot := self._slots[chunk.entry]).done:
                raise ValueError(f"A chunk is for entry {chunk.entry}, which was not asked for.")
            if chunk.changes:
                slot.patches.append(
                    Patch(chunk.offset, chunk.changes, chunk.word_bytes, chunk.small_below, bytes(data))
                )
                self._room_for_patches -= max(len(data), 16)
                if self._room_for_patches < 0:
                    raise ValueError("The patches are larger than the weights.")
            else:
                if chunk.offset not in (0, slot.filled) or chunk.offset + len(data) > len(slot.buffer):
                    raise ValueError(f"A chunk does not fit its place in {slot.entry.name}.")
                slot.buffer[chunk.offset : chunk.offset + len(data)] = np.frombuffer(data, np.uint8)
                slot.content, slot.filled, slot.patches = chunk.digest, chunk.offset + len(data), []
            if chunk.last:
                self._finish(slot)

    def _finish(self, slot: _Slot) -> None:
        """Apply the patches and check the digest. After a mismatch, the entry is wanted again from nothing."""
        result = slot.buffer
        if not slot.content and slot.base is not None:
            # In place, this is a rehearsal: the patches are kept, and applied again once every entry has passed.
            result = np.empty_like(slot.base) if self._in_place else slot.buffer
            result[:] = slot.base
        for patch in slot.patches:
            delta.apply(patch, result)
        slot.done = digest_of(slot.entry, result) == slot.entry.digest
        if not slot.done:
            slot.base, slot.base_digest, slot.content, slot.patches = None, b"", b"", []
            slot.failures += 1
            if slot.failures > 1:
                raise ValueError(
                    f"{slot.entry.name} did not match the manifest's digest. Was a pushed array altered afterwards?"
                )
        elif result is slot.buffer:
            slot.content, slot.filled, slot.patches = slot.entry.digest, len(result), []

    def commit(self) -> Snapshot:
        """Once nothing is wanted."""
        weights = self._held.weights if self._in_place else self._tensors
        payloads = {}
        for slot in self._slots:
            payloads[slot.entry.digest] = target = payload_of(slot.entry, weights)
            if self._in_place and slot.content:
                target[:] = slot.buffer
            for patch in slot.patches:
                delta.apply(patch, target)
        return Snapshot(self.manifest, weights, payloads)
