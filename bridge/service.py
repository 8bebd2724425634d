"""The gRPC service in front of a store."""

import time
from collections.abc import Iterator
from functools import partial

import grpc

from bridge.manifest import Snapshot
from bridge.network import Server, Services
from bridge.store import NO_VERSION, Version, WeightStore
from bridge.v1 import weights_pb2 as wire
from bridge.v1.weights_pb2_grpc import WeightServiceServicer, add_WeightServiceServicer_to_server

CHUNK_BYTES = 2**20
# A large mixture of experts has enough tensors for its manifest to pass gRPC's 4 MB limit.
ENTRIES_PER_MESSAGE = 1024


def to_wire(version: Version) -> wire.Version:
    return wire.Version(lineage=version.lineage, number=version.number)


def from_wire(version: wire.Version) -> Version:
    return Version(version.lineage, version.number)


def manifest_parts(manifest: wire.Manifest, version: Version) -> Iterator[wire.Manifest]:
    yield wire.Manifest(
        version=to_wire(version), kind=manifest.kind, digest=manifest.digest, config_json=manifest.config_json
    )
    for start in range(0, len(manifest.entries), ENTRIES_PER_MESSAGE):
        yield wire.Manifest(entries=manifest.entries[start : start + ENTRIES_PER_MESSAGE])


def chunks(snapshot: Snapshot, held_digests: set[bytes]) -> Iterator[wire.Chunk]:
    for index, (entry, payload) in enumerate(zip(snapshot.manifest.entries, snapshot.payloads, strict=True)):
        if entry.digest not in held_digests:
            for offset in range(0, len(payload), CHUNK_BYTES):
                yield wire.Chunk(entry=index, offset=offset, data=payload[offset : offset + CHUNK_BYTES].tobytes())


class WeightService(WeightServiceServicer):
    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self.bytes_sent = 0

    def as_services(self) -> Services:
        return {"bridge.v1.WeightService": partial(add_WeightServiceServicer_to_server, self)}

    def GetVersion(self, request: wire.GetVersionRequest, context: grpc.ServicerContext) -> wire.GetVersionResponse:
        return wire.GetVersionResponse(version=to_wire(self._store._wait().version))

    def PullIfNewer(
        self, request: wire.PullIfNewerRequest, context: grpc.ServicerContext
    ) -> Iterator[wire.PullIfNewerResponse]:
        held = from_wire(request.held) if request.HasField("held") else NO_VERSION
        deadline = time.monotonic() + request.wait_seconds
        newest = self._store._wait(held)
        while not newest.version.is_newer_than(held):
            left = deadline - time.monotonic()
            if not (left > 0 and context.is_active()):
                yield wire.PullIfNewerResponse(current=to_wire(newest.version))
                return
            # Waiting in slices frees the thread soon after the caller has left.
            newest = self._store._wait(held, min(left, 0.5))
        try:
            snapshot = newest.snapshot()
        except (TypeError, ValueError) as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"Version {newest.version.number}: {error}")
        for part in manifest_parts(snapshot.manifest, newest.version):
            yield wire.PullIfNewerResponse(manifest=part)
        for chunk in chunks(snapshot, set(request.held_digests)):
            self.bytes_sent += len(chunk.data)
            yield wire.PullIfNewerResponse(chunk=chunk)


def serve_weights(store: WeightStore, address: str, *, insecure: bool = False) -> Server:
    """Serve `store` in the background. The result has `address` and `close()`, and is a context manager.

    An address beyond loopback needs a token in TANDEM_TOKEN, or `insecure`.
    """
    return Server(address, WeightService(store).as_services(), insecure)
