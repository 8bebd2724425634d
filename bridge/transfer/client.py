"""Pulls whole, verified versions from a weight service."""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from itertools import chain, cycle, islice
from threading import Event, Lock
from typing import Any, Self

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from bridge.hf.adapter import Adapter
from bridge.net.rpc import check_address, open_channel
from bridge.net.security import token_metadata
from bridge.transfer import framing
from bridge.transfer.download import Download
from bridge.transfer.framing import Frame
from bridge.transfer.manifest import MAX_ENTRIES, MAX_MANIFEST_BYTES, adapter_of, take_snapshot, with_entries
from bridge.transfer.other_hosts import OtherHosts
from bridge.transfer.service import SERVICE
from bridge.v1 import weights_pb2 as wire
from bridge.v1.weights_pb2_grpc import WeightServiceStub
from bridge.versions import WEIGHTS_SEQ_NO, Version, from_wire

# These two limits keep a request under gRPC's 4 MB.
MAX_HELD_DIGESTS = 200_000
MAX_WANTS = 50_000
# A pull of up to this size comes in one round trip, on one connection.
MAX_INLINE_BYTES = 16 * 2**20
MAX_FILE_BYTES = 256 * 2**20
RECONNECT_SECONDS = 0.1
# gRPC has one status code for these failures and for a failed TLS handshake, so only its text tells them apart.
_NO_CONNECTION = re.compile("Failed to connect to remote host|errors resolving|DNS resolution failed")


class _Superseded(ConnectionError):
    """The service dropped a version while it was being pulled, because a newer one replaced it."""


class _HostLost(ConnectionError):
    """A fetch from one of the trainer's other hosts failed, and the service can forward that host's share."""


class _NotStarted(ConnectionError):
    """Nothing listens at the service's address, and this client has never reached anything there."""


class NoSuchService(ConnectionError):
    """Something answers at the address, but it lacks the service that was called."""


class WeightClient:
    """Pulls versions from the weight service at `address`. Use it from one thread at a time.

    The client holds the weights that it last returned, or `held` before the first pull, and downloads only what differs
    from them. With `in_place`, a pull writes the new version into those same arrays, once all of it has arrived and
    been verified. A version larger than `max_bytes`, by default the machine's memory, is refused. `service` is the
    gRPC service that pulls go to.

    A failed call raises `ConnectionError`, or `PermissionError` for a wrong token, or `ValueError` for a version
    that cannot be sent or read.
    """

    def __init__(
        self,
        address: str,
        *,
        held: Mapping[str, np.ndarray] | None = None,
        in_place: bool = False,
        connections: int = 4,
        max_bytes: int | None = None,
        service: str = SERVICE,
    ) -> None:
        if connections < 1:
            raise ValueError(f"connections must be at least 1, not {connections}.")
        self.address = check_address(address)
        self.bytes_received = 0
        """Payload bytes downloaded so far."""
        self.lineage = ""
        """The lineage of the service's last answer. Any version of another lineage counts as newer."""
        self.commits = 0
        """How many versions have been pulled. It increases just before an in-place pull writes to the held arrays."""
        self.changed: dict[str, np.ndarray | None] = {}
        """For each tensor, the flat positions that the last pull changed, in ascending order.

        None stands for a tensor that may have changed anywhere. A tensor that did not change is left out.
        """
        self.made_contact = False
        """Whether any call has reached the service."""
        self._closed = Event()
        self._service = service
        self._in_place = in_place
        self._counting = Lock()
        self._max_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if max_bytes is None else max_bytes
        self.hold(held or {})
        self._metadata = token_metadata()
        self._channels = [open_channel(address) for _ in range(connections)]  # Each connects when first used.
        self._stub = WeightServiceStub(self._channels[0])
        self._other_hosts = OtherHosts(address, connections)

    def hold(self, weights: Mapping[str, np.ndarray]) -> None:
        """Make `weights` the arrays that the next pull starts from, and drop any partial download."""
        self._held = take_snapshot(weights)
        self._download = Download(self._held, self._in_place)

    @property
    def digest(self) -> str:
        """The content digest of the held weights."""
        return self._held.manifest.digest.hex()

    @property
    def config(self) -> dict[str, Any] | None:
        """The HuggingFace config published with the weights last returned."""
        return json.loads(self._held.manifest.config_json or "null")

    @property
    def adapter(self) -> Adapter | None:
        """The PEFT `config` and the `base_digest` if the weights last returned are a LoRA adapter, or else None."""
        return adapter_of(self._held.manifest)

    def finished_tensors(self) -> dict[str, np.ndarray]:
        """Return the tensors that the pull in progress has received in full. Any thread may call this."""
        return self._download.finished_tensors()

    def get_version(self) -> int:
        """Return the number of the service's newest version, or -1 if it has none."""
        with self._translating_errors():
            return self._stub.GetVersion(wire.GetVersionRequest(), metadata=self._metadata).version.number

    def get_files(self) -> dict[str, bytes]:
        """Return the files published with the service's newest version, such as its tokenizer."""
        files: dict[str, bytearray] = defaultdict(bytearray)
        room = MAX_FILE_BYTES
        with self._translating_errors():
            for part in self._stub.GetFiles(wire.GetFilesRequest(), metadata=self._metadata):
                room -= len(part.name) + len(part.data)
                if room < 0:
                    raise ValueError(f"Its files are over the limit of {MAX_FILE_BYTES} bytes.")
                files[part.name] += part.data
        return {name: bytes(content) for name, content in files.items()}

    def pull(self) -> dict[str, Any] | None:
        """Return the service's newest state, or None if it has none."""
        return self.pull_if_newer(-1)

    def pull_if_newer(self, version: int, *, wait: float = 0) -> dict[str, Any] | None:
        """Return the newest state if it is newer than `version`, or else None. Waits up to `wait` seconds for one.

        A state is `{WEIGHTS_SEQ_NO: number, "weights": arrays by name}`. If the connection is cut, the transfer resumes
        at once. If that fails too, this raises, and the next call resumes the transfer.

        Until the first contact, `wait` also covers a service that has not started, and this raises only at its end.
        """
        deadline = time.monotonic() + wait
        retries_left = 0
        while True:
            received = self.bytes_received
            try:
                with self._translating_errors(), ExitStack() as calls:
                    if not self._download_newer(version, wait, calls):
                        return None
                break
            except _NotStarted:
                if not wait > 0 or self._closed.wait(min(wait, RECONNECT_SECONDS)):
                    raise
                wait = max(0, deadline - time.monotonic())
            except ConnectionError as error:
                if self.bytes_received > received:
                    # Several connections may have been cut, and each fails only when it is next used.
                    retries_left = len(self._channels)
                elif not isinstance(error, _Superseded | _HostLost):
                    if not retries_left:
                        raise
                    retries_left -= 1
            except ValueError:
                self._download = Download(self._held, self._in_place)
                raise
        self.commits += 1
        self._held, self.changed = self._download.commit()
        self._download = Download(self._held, self._in_place)
        self.lineage = self._held.manifest.version.lineage
        return {WEIGHTS_SEQ_NO: self._held.manifest.version.number, "weights": dict(self._held.weights)}

    def _download_newer(self, version: int, wait: float, calls: ExitStack) -> bool:
        """Download a version newer than `version` without committing it. Returns False if there is none."""
        request = wire.PullIfNewerRequest(
            held=wire.Version(lineage=self.lineage, number=version),
            wait_seconds=wait,
            held_digests=islice(self._held.payloads, MAX_HELD_DIGESTS),
            max_inline_bytes=0 if self._download.started else MAX_INLINE_BYTES,  # Only Fetch can resume.
            accept_patches=True,
            accept_batches=True,
        )
        frames = self._call(self._channels[0], "PullIfNewer", request, calls)
        manifest, next_frame = _read_manifest(frames)
        if next_frame and next_frame.reply.HasField("current"):
            if next_frame.reply.current.number >= 0:
                self.lineage = next_frame.reply.current.lineage
            return False
        self._download.set_manifest(manifest, self._max_bytes)
        if next_frame and not next_frame.reply.deferred:
            self._download.receive(chain([next_frame], frames))
        forwards = bool(next_frame and next_frame.reply.forwards)
        for _ in range(2):  # The second round fetches entries that failed their digest check after patching.
            if wants := self._download.wants():
                self._fetch(self._download, wants, forwards)
        if self._download.wants():
            raise ValueError("It did not send all that was asked for.")
        return True

    def _fetch(self, download: Download, wants: list[wire.Want], forwards: bool) -> None:
        """Fetch each wanted entry from the host that holds it, spread over all the connections.

        If the service `forwards`, it is asked for the entries of the hosts that this client cannot reach.
        """
        direct = self._other_hosts.direct_channels(download.manifest, forwards)
        shares = self._divide(wants, download.manifest, direct)
        for start in range(0, max(len(share) for _, share in shares), MAX_WANTS):
            # After a failure the calls are cancelled first, which lets the threads end.
            with ThreadPoolExecutor(len(shares)) as threads, ExitStack() as calls:
                streams = {}
                for channel, share in shares:
                    request = wire.FetchRequest(wants=share[start : start + MAX_WANTS], accept_batches=True)
                    streams[threads.submit(download.receive, self._call(channel, "Fetch", request, calls))] = channel
                for stream in as_completed(streams):
                    if forwards and streams[stream] not in self._channels and _is_lost(stream.exception()):
                        self._other_hosts.stop_using()
                        raise _HostLost
                    stream.result()

    def _divide(
        self, wants: list[wire.Want], manifest: wire.Manifest, direct: Mapping[str, list[grpc.Channel]]
    ) -> list[tuple[grpc.Channel, list[wire.Want]]]:
        """Return the channels to fetch on, each with its share of `wants`.

        Each host gets calls of its own, even through the service. They all start at once, and a host retains a version
        only while it is being read. Read one after another, the later hosts might never still have the version.
        """
        by_host: dict[str, list[wire.Want]] = defaultdict(list)
        for want in wants:
            by_host[manifest.entries[want.entry].address].append(want)
        own_channels = cycle(self._channels)
        calls_per_host = max(1, len(self._channels) // max(1, len(by_host.keys() - direct.keys())))
        shares = []
        for address, host_wants in by_host.items():
            channels = direct.get(address) or list(islice(own_channels, calls_per_host))
            channels = channels[: len(host_wants)]
            shares += [(channel, host_wants[first :: len(channels)]) for first, channel in enumerate(channels)]
        return shares

    def get_manifest(self, version: Version, wait: float) -> wire.Manifest:
        """Return the manifest of exactly `version`, without its weights, waiting up to `wait` seconds for it."""
        held = wire.Version(lineage=version.lineage, number=version.number - 1)
        request = wire.PullIfNewerRequest(held=held, wait_seconds=wait, max_inline_bytes=0)
        with self._translating_errors(), ExitStack() as calls:
            manifest, _ = _read_manifest(self._call(self._channels[0], "PullIfNewer", request, calls))
            if from_wire(manifest.version) != version:
                raise ValueError(f"It does not have version {version.number}.")
        return manifest

    def get_tensor(self, entries: list[wire.Entry]) -> np.ndarray:
        """Download the one tensor that `entries` cover. The held weights do not change."""
        manifest = with_entries(wire.Manifest(kind=wire.Manifest.KIND_FULL), entries)
        download = Download(take_snapshot({}), in_place=False)
        with self._translating_errors():
            download.set_manifest(manifest, self._max_bytes)
            while wants := download.wants():
                self._fetch(download, wants, forwards=False)
        snapshot, _ = download.commit()
        return snapshot.weights[entries[0].name]

    def fetch_frames(self, wants: Sequence[wire.Want]) -> Iterator[Frame]:
        """Yield the service's replies for `wants` as they are, without applying them."""
        for start in range(0, len(wants), MAX_WANTS):
            request = wire.FetchRequest(wants=wants[start : start + MAX_WANTS], accept_batches=True)
            with self._translating_errors(), ExitStack() as calls:
                yield from self._call(self._channels[0], "Fetch", request, calls)

    def _call(self, channel: grpc.Channel, method: str, request: Any, calls: ExitStack) -> Iterator[Frame]:
        path = f"/{self._service}/{method}"
        call: Any = channel.unary_stream(path)(request.SerializeToString(), metadata=self._metadata)
        calls.callback(call.cancel)
        return map(self._read, call)

    def _read(self, message: bytes) -> Frame:
        self.made_contact = True
        frame = framing.read(message)
        with self._counting:
            self.bytes_received += len(frame.data)
        return frame

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn gRPC's errors into the built-in ones that this class documents, and add the service's address."""
        try:
            yield
            self.made_contact = True
        except grpc.RpcError as error:
            kinds = {
                grpc.StatusCode.UNAUTHENTICATED: PermissionError,
                grpc.StatusCode.FAILED_PRECONDITION: ValueError,
                grpc.StatusCode.ABORTED: _Superseded,
                grpc.StatusCode.UNIMPLEMENTED: NoSuchService,
            }
            self.made_contact |= not _nothing_listens(error)
            kind = kinds.get(error.code(), ConnectionError) if self.made_contact else _NotStarted
            raise kind(f"The weight service at {self.address}: {error.details()}") from None
        except (ValueError, DecodeError) as error:
            raise ValueError(f"The weight service at {self.address}: {error}") from None

    def close(self) -> None:
        """Close the connections. This also ends a call that another thread is waiting in."""
        self._closed.set()
        for channel in self._channels:
            channel.close()
        self._other_hosts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_lost(error: BaseException | None) -> bool:
    """Whether a fetch failed for any reason but a newer version."""
    return isinstance(error, grpc.RpcError) and error.code() != grpc.StatusCode.ABORTED


def _nothing_listens(error: grpc.RpcError) -> bool:
    """Whether a call failed because the host's name is unknown, or because nothing accepted the connection."""
    return error.code() == grpc.StatusCode.UNAVAILABLE and bool(_NO_CONNECTION.search(error.details() or ""))


def _read_manifest(frames: Iterable[Frame]) -> tuple[wire.Manifest, Frame | None]:
    """Merge the parts of the manifest at the start of a stream. Returns it and the next frame, if there is one."""
    manifest, size = wire.Manifest(), 0
    for frame in frames:
        if not frame.reply.HasField("manifest"):
            return manifest, frame
        size += frame.reply.ByteSize()
        if size > MAX_MANIFEST_BYTES or len(manifest.entries) + len(frame.reply.manifest.entries) > MAX_ENTRIES:
            raise ValueError(f"The manifest is over the limit of {MAX_ENTRIES} entries or {MAX_MANIFEST_BYTES} bytes.")
        manifest.MergeFrom(frame.reply.manifest)
    return manifest, None
