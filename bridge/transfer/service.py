"""Serves a store's versions over gRPC. `proto/bridge/v1/weights.proto` defines the protocol."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import chain, groupby
from typing import Any

import grpc
import numpy as np

from bridge.net.rpc import Server, Services
from bridge.transfer import framing
from bridge.transfer.framing import Payload
from bridge.transfer.store import WeightStore
from bridge.transfer.version_cache import Route, Transfer, VersionGone
from bridge.v1 import weights_pb2 as wire
from bridge.versions import NO_VERSION, WEIGHTS_SEQ_NO, Version, from_wire, to_wire

SERVICE = "bridge.v1.WeightService"
UNTRAINED_SERVICE = "bridge.v1.UntrainedService"
CHUNK_BYTES = 2**20
# A large mixture of experts has enough tensors for its manifest to pass gRPC's 4 MB limit.
ENTRIES_PER_MESSAGE = 1024
# How long a deferred pull keeps its version retained, which gives the client time to start its Fetch calls.
HANDOVER_SECONDS = 10


def manifest_parts(manifest: wire.Manifest, version: Version) -> Iterator[wire.Manifest]:
    """Split a manifest into messages that fit gRPC's size limit. The first has every field but the entries."""
    fields: dict[str, Any] = {field.name: value for field, value in manifest.ListFields() if field.name != "entries"}
    fields["version"] = to_wire(version)
    yield wire.Manifest(**fields)
    for start in range(0, len(manifest.entries), ENTRIES_PER_MESSAGE):
        yield wire.Manifest(entries=manifest.entries[start : start + ENTRIES_PER_MESSAGE])


class WeightService:
    """Answers clients' calls for the versions in `store`. Pass `as_services()` to a gRPC server."""

    def __init__(self, store: WeightStore) -> None:
        self.cache = store.version_cache()
        self.bytes_sent = 0
        self.fetch_from_host: Callable[[str, wire.FetchRequest], Any] | None = None
        """If set, this starts a Fetch call to the trainer's host at an address, and returns the call.

        Clients can then fetch the other hosts' entries here. Only `bytes_sent` of those hosts counts them.
        """
        self._store = store
        self._counting = threading.Lock()

    def as_services(self) -> Services:
        handlers: dict[str, Any] = {
            "GetVersion": grpc.unary_unary_rpc_method_handler(
                self._get_version, None, wire.GetVersionResponse.SerializeToString
            ),
            "GetFiles": grpc.unary_stream_rpc_method_handler(
                self._get_files, None, wire.GetFilesResponse.SerializeToString
            ),
        }
        return self._with_pulls(SERVICE, handlers)

    def _with_pulls(self, name: str, handlers: dict[str, Any]) -> Services:
        """Return the service `name`, which has `handlers` and the two calls that send tensors."""
        # The generated registration cannot be used, because pulls answer with messages that are already serialised.
        pulls: dict[str, Any] = {
            "PullIfNewer": grpc.unary_stream_rpc_method_handler(self._pull, wire.PullIfNewerRequest.FromString),
            "Fetch": grpc.unary_stream_rpc_method_handler(self._fetch, wire.FetchRequest.FromString),
        }
        generic = grpc.method_handlers_generic_handler(name, handlers | pulls)
        return {name: lambda server: server.add_generic_rpc_handlers([generic])}

    def _get_version(self, request: bytes, context: grpc.ServicerContext) -> wire.GetVersionResponse:
        return wire.GetVersionResponse(version=to_wire(self._store.newest.version))

    def _get_files(self, request: bytes, context: grpc.ServicerContext) -> Iterator[wire.GetFilesResponse]:
        for name, content in (self._store.newest.files or {}).items():
            for offset in range(0, max(len(content), 1), CHUNK_BYTES):
                yield wire.GetFilesResponse(name=name, data=content[offset : offset + CHUNK_BYTES])

    def _pull(self, request: wire.PullIfNewerRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        held = from_wire(request.held) if request.HasField("held") else NO_VERSION
        deadline = time.monotonic() + request.wait_seconds
        with self.cache.transfer(context.cancel) as transfer:
            context.add_callback(transfer.wake.set)  # This frees the thread when the client disconnects.
            offer = self.cache.offer(held, transfer)
            while not offer.version.is_newer_than(held):
                seconds_left = deadline - time.monotonic()
                if not (seconds_left > 0 and context.is_active()):
                    yield framing.write(wire.PullReply(current=to_wire(offer.version)))
                    return
                self.cache.wait_for_newer(held, seconds_left, transfer)
                offer = self.cache.offer(held, transfer)
            if offer.manifest is None:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"Version {offer.version.number}: {offer.problem}")
            held_digests = set(request.held_digests)
            entries = offer.manifest.entries
            size, has_plain = self._measure(entries, held_digests, request.accept_patches)
            if not has_plain:
                transfer.reads_from = b""  # Only one version can be retained, and a pull of patches does not need it.
            # Uncompressed, the manifest's names would be a tenth of the transfer of a small delta.
            context.set_compression(grpc.Compression.Gzip)
            for part in manifest_parts(offer.manifest, offer.version):
                yield framing.write(wire.PullReply(manifest=part))
            too_large = request.HasField("max_inline_bytes") and size > request.max_inline_bytes
            if too_large or any(entry.address for entry in entries):
                ended = threading.Event()
                context.add_callback(ended.set)
                yield framing.write(wire.PullReply(deferred=True, forwards=self.fetch_from_host is not None))
                ended.wait(HANDOVER_SECONDS if context.is_active() else 0)
                return
            wants = (wire.Want(entry=index, digest=entry.digest) for index, entry in enumerate(entries))
            chunks = chain.from_iterable(
                self._chunks(want, held_digests, request.accept_patches, transfer, context) for want in wants
            )
            for message in framing.write_chunks(chunks, request.accept_batches):
                context.disable_next_message_compression()
                yield message

    def _measure(self, entries: Iterable[wire.Entry], held: Container[bytes], use_patches: bool) -> tuple[int, bool]:
        """Return how many bytes a pull would send, and whether any of them are plain data and not patches."""
        routes = list(filter(None, (self.cache.route(entry.digest, held, use_patches) for entry in entries)))
        return sum(route.size for route in routes), any(route.plain_bytes for route in routes)

    def _fetch(self, request: wire.FetchRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        entries = self.cache.newest_entries if self.fetch_from_host else ()

        def host_of(want: wire.Want) -> str:
            # The address comes from this service's own manifest, so a client cannot choose what is dialled.
            return entries[want.entry].address if want.entry < len(entries) else ""

        def chunks(wants: Iterable[wire.Want]) -> Iterator[Payload]:
            for want in wants:
                held = () if want.HasField("held_bytes") else (want.held_digest,)
                yield from self._chunks(want, held, True, transfer, context)

        with self.cache.transfer(context.cancel) as transfer:
            for address, wants in groupby(request.wants, host_of):
                if address:
                    part = wire.FetchRequest(wants=wants, accept_batches=request.accept_batches)
                    yield from self._forward(address, part, transfer, context)
                else:
                    yield from framing.write_chunks(chunks(wants), request.accept_batches)

    def _forward(
        self, address: str, request: wire.FetchRequest, transfer: Transfer, context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        """Yield another host's replies unchanged. Each is read only when the client has taken the one before."""
        assert self.fetch_from_host
        call = self.fetch_from_host(address, request)
        if not context.add_callback(call.cancel):  # The client has gone already.
            call.cancel()
        try:
            for message in call:
                transfer.last_progress = time.monotonic()
                yield message
        except grpc.RpcError as error:
            context.abort(error.code(), f"The trainer's host at {address}: {error.details()}")

    def _chunks(
        self,
        want: wire.Want,
        held: Container[bytes],
        use_patches: bool,
        transfer: Transfer,
        context: grpc.ServicerContext,
    ) -> Iterator[Payload]:
        """Yield one entry's chunks. If its version is dropped midway, start again from the retained version."""
        while route := self.cache.route(want.digest, held, use_patches):
            can_resume = route.start == want.held_digest and want.held_bytes < route.plain_bytes
            resume_at = want.held_bytes if can_resume else 0
            try:
                for offset in range(resume_at, route.plain_bytes, CHUNK_BYTES):
                    yield self._plain_chunk(want.entry, route, offset, transfer)
            except VersionGone:
                continue
            for number, patch in enumerate(route.patches, 1):
                chunk = wire.Chunk(
                    entry=want.entry,
                    offset=patch.offset,
                    changes=patch.changes,
                    word_bytes=patch.word_bytes,
                    last=number == len(route.patches),
                )
                yield self._counted(chunk, patch.data, transfer)
            return
        context.abort(grpc.StatusCode.ABORTED, "A newer version has replaced the one being pulled.")

    def _plain_chunk(self, entry: int, route: Route, offset: int, transfer: Transfer) -> Payload:
        payload = self.cache.read(route.start, transfer)
        last = offset + CHUNK_BYTES >= route.plain_bytes and not route.patches
        chunk = wire.Chunk(entry=entry, offset=offset, digest=route.start, last=last)
        return self._counted(chunk, payload[offset : offset + CHUNK_BYTES].data, transfer)

    def _counted(self, chunk: wire.Chunk, data: bytes | memoryview, transfer: Transfer) -> Payload:
        """Record that `data` is being sent, and return it with its chunk."""
        transfer.last_progress = time.monotonic()
        with self._counting:
            self.bytes_sent += len(data)
        return chunk, data


class UntrainedService(WeightService):
    """Serves the tensors that are not trained, such as a vision tower. Only a client that writes folders needs them."""

    def __init__(self) -> None:
        super().__init__(WeightStore())

    def offer(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._store.push({WEIGHTS_SEQ_NO: self._store.get_version() + 1, "weights": tensors})

    def as_services(self) -> Services:
        return self._with_pulls(UNTRAINED_SERVICE, {})


def serve_weights(store: WeightStore, address: str, *, insecure: bool = False) -> Server:
    """Serve `store` in the background. The result has `address` and `close()`, and is a context manager.

    An address beyond loopback needs a token in TANDEM_TOKEN, or `insecure`.
    """
    return Server(address, WeightService(store).as_services(), insecure)
