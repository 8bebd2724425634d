"""Writes and applies a delta file, which holds the chunks that a weight service would send for one version.

The file is `MAGIC` and then `PullReply` messages, each after its length in 8 little-endian bytes. It has no manifest.
Instead, every chunk's `digest` is the new digest of its entry.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from xxhash import xxh3_128

from bridge.errors import UserError
from bridge.transfer import framing
from bridge.transfer.download import Download
from bridge.transfer.framing import Frame, Payload
from bridge.transfer.manifest import Snapshot, payload_of, with_entries
from bridge.transfer.shards import Shards
from bridge.transfer.version_cache import VersionCache
from bridge.v1.weights_pb2 import Chunk, Manifest, PullReply, Want

MAGIC = b"TANDEMD2"
LENGTH_BYTES = 8


def changed_chunks(base: Manifest, cache: VersionCache, shards: Shards | None) -> Iterator[Payload]:
    """Yield the chunks that turn the version `base` into the newest version of `cache`, which has the same layout.

    Nothing is encoded again: the patches are those in the cache, and in the caches of the other hosts, `shards`.
    """
    entries = cache.newest_manifest().entries
    weights = cache.newest_weights()
    wants_by_host: dict[str, list[Want]] = defaultdict(list)
    for index, (old, new) in enumerate(zip(base.entries, entries, strict=True)):
        if old.digest != new.digest:
            wants_by_host[new.address].append(Want(entry=index, digest=new.digest, held_digest=old.digest))
    for address, wants in wants_by_host.items():
        if shards and address:
            for frame in shards.fetch_frames(address, wants):
                for chunk, data in framing.chunks_of(frame):
                    chunk.digest = entries[chunk.entry].digest
                    yield chunk, data
        else:
            for want in wants:
                yield from _own_chunks(want, cache, payload_of(entries[want.entry], weights))


def _own_chunks(want: Want, cache: VersionCache, payload: np.ndarray) -> Iterator[Payload]:
    route = cache.route(want.digest, [want.held_digest])
    if route is None or route.plain_bytes:
        yield Chunk(entry=want.entry, digest=want.digest), payload.data
        return
    for offset, changes, word_bytes, _, data in route.patches:
        yield Chunk(entry=want.entry, digest=want.digest, offset=offset, changes=changes, word_bytes=word_bytes), data


def write_delta(path: Path, chunks: Iterable[Payload], max_bytes: float) -> str | None:
    """Write `chunks` to `path`, and return the file's checksum. If it passes `max_bytes`, remove it and return None."""
    checksum = xxh3_128(MAGIC)
    with path.open("wb") as file:
        file.write(MAGIC)
        for message in framing.write_chunks(chunks, batched=True):
            for part in (len(message).to_bytes(LENGTH_BYTES, "little"), message):
                file.write(part)
                checksum.update(part)
            if file.tell() > max_bytes:
                path.unlink()
                return None
    return checksum.hexdigest()


def parse_delta(content: bytes, checksum: str) -> list[Payload]:
    """Return the chunks of a delta file. A damaged one raises `ValueError`."""
    if xxh3_128(content).hexdigest() != checksum or not content.startswith(MAGIC):
        raise ValueError("It does not match its checksum.")
    chunks: list[Payload] = []
    end = len(MAGIC)
    while end < len(content):
        start = end + LENGTH_BYTES
        end = start + int.from_bytes(content[end:start], "little")
        try:
            chunks += framing.chunks_of(framing.read(content[start:end]))
        except DecodeError as error:
            raise ValueError(str(error)) from None
    return chunks


def apply_deltas(held: Snapshot, deltas: Iterable[Iterable[Payload]], digest: str, in_place: bool) -> Download:
    """Apply consecutive deltas to `held`, and verify that the result has the content digest `digest`.

    The result is ready to be committed, and `held` stays as it is until then. Each entry is patched and hashed once,
    however many deltas there are.
    """
    by_entry: dict[int, list[Payload]] = defaultdict(list)
    for chunks in deltas:
        for chunk, data in chunks:
            by_entry[chunk.entry].append((chunk, data))
    manifest = _manifest_after(held.manifest, by_entry)
    if manifest.digest.hex() != digest:
        raise UserError("Its deltas lead to other weights than its marker names.")
    download = Download(held, in_place)
    try:
        download.set_manifest(manifest, size_of(held.weights))
        download.receive(_frames(by_entry.values()))
        is_complete = not download.wants()
    except ValueError as error:
        raise UserError(f"Its deltas cannot be applied. {error}") from None
    if not is_complete:
        raise UserError("The weights do not match their digests after its deltas are applied.")
    return download


def size_of(weights: Mapping[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in weights.values())


def _manifest_after(base: Manifest, by_entry: Mapping[int, list[Payload]]) -> Manifest:
    changed = Manifest(entries=base.entries)
    for index, entry in enumerate(changed.entries):
        if index in by_entry:
            last_chunk, _ = by_entry[index][-1]
            entry.digest = last_chunk.digest
    return with_entries(base, changed.entries)


def _frames(by_entry: Iterable[list[Payload]]) -> Iterator[Frame]:
    """Yield the chunks as a service would send them to a client that is several versions behind."""
    for chunks in by_entry:
        for number, (chunk, data) in enumerate(chunks, 1):
            reply = PullReply(chunk=chunk)
            reply.chunk.last = number == len(chunks)
            yield Frame(reply, memoryview(data))
