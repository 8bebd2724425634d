"""Pulls whole, verified versions from a weight service."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, Self

import grpc
import numpy as np

from bridge.errors import some_of
from bridge.manifest import Snapshot, allocate, digest_of, take_snapshot
from bridge.network import channel_options, check_address, token_metadata
from bridge.store import WEIGHTS_SEQ_NO
from bridge.v1 import weights_pb2 as wire
from bridge.v1.weights_pb2_grpc import WeightServiceStub

# Keeps a request within gRPC's 4 MB limit. Entries beyond it are simply sent again.
MAX_HELD_DIGESTS = 200_000


class WeightClient:
    """Follows the weight service at `address`. Use it from one thread at a time.

    It keeps the last weights it returned, and downloads only tensors that differ from them. `held` names
    arrays that the caller has already, to the same effect. A failed call raises `ConnectionError`, or
    `PermissionError` for a wrong token, or `ValueError` for a version that cannot be sent or read.
    """

    def __init__(self, address: str, *, held: Mapping[str, np.ndarray] | None = None) -> None:
        self.address = check_address(address)
        self.bytes_received = 0
        """Payload bytes downloaded so far."""
        self.lineage = ""
        """The lineage of the source's last answer. Whatever it holds under another counts as newer."""
        self._held = take_snapshot(held or {})
        self._metadata = token_metadata()
        self._channel = grpc.insecure_channel(address, channel_options())
        self._stub = WeightServiceStub(self._channel)

    @property
    def digest(self) -> str:
        """Identifies the content of the weights last returned, or at first of `held`."""
        return self._held.manifest.digest.hex()

    @property
    def config(self) -> dict[str, Any] | None:
        """The HuggingFace config published with the weights last returned."""
        return json.loads(self._held.manifest.config_json or "null")

    def get_version(self) -> int:
        """The source's newest version, or -1 if it has none."""
        with self._plain_errors():
            return self._stub.GetVersion(wire.GetVersionRequest(), metadata=self._metadata).version.number

    def pull(self) -> dict[str, Any] | None:
        """The source's newest state, or None if it has none."""
        return self.pull_if_newer(-1)

    def pull_if_newer(self, version: int, *, wait: float = 0) -> dict[str, Any] | None:
        """`{WEIGHTS_SEQ_NO: ..., "weights": ...}` if the source is past `version` within `wait` seconds, else None."""
        held = wire.Version(lineage=self.lineage, number=version)
        reusable = dict(islice(self._held.by_digest().items(), MAX_HELD_DIGESTS))
        while True:
            request = wire.PullIfNewerRequest(held=held, wait_seconds=wait, held_digests=reusable)
            with self._plain_errors():
                received = self._download(request)
            if received is None:
                return None
            weights, snapshot = received
            damaged = self._complete(snapshot, reusable)
            if not damaged:
                self._held, self.lineage = snapshot, snapshot.manifest.version.lineage
                return {WEIGHTS_SEQ_NO: snapshot.manifest.version.number, "weights": weights}
            if not reusable:
                raise ValueError(
                    f"{some_of(damaged)} from {self.address} did not match the manifest's digest. "
                    "Was a pushed array altered afterwards?"
                )
            reusable = {}  # The caller may have written to the arrays it was given.

    def _download(self, request: wire.PullIfNewerRequest) -> tuple[dict[str, np.ndarray], Snapshot] | None:
        manifest, target = wire.Manifest(), None
        for reply in self._stub.PullIfNewer(request, metadata=self._metadata):
            if reply.HasField("current"):
                if reply.current.number >= 0:
                    self.lineage = reply.current.lineage
                return None
            if reply.HasField("manifest"):
                manifest.MergeFrom(reply.manifest)
            elif reply.HasField("chunk"):
                target = target or allocate(manifest)
                chunk, data = reply.chunk, np.frombuffer(reply.chunk.data, np.uint8)
                target[1].payloads[chunk.entry][chunk.offset : chunk.offset + len(data)] = data
                self.bytes_received += len(data)
        return target or allocate(manifest)

    @staticmethod
    def _complete(snapshot: Snapshot, reusable: Mapping[bytes, np.ndarray]) -> list[str]:
        """Copy in the entries that were not sent, and name those that then fail their digest."""
        damaged = []
        for entry, payload in zip(snapshot.manifest.entries, snapshot.payloads, strict=True):
            if entry.digest in reusable:
                payload[:] = reusable[entry.digest]
            if digest_of(payload) != entry.digest:
                damaged.append(entry.name)
        return damaged

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            kinds = {grpc.StatusCode.UNAUTHENTICATED: PermissionError, grpc.StatusCode.FAILED_PRECONDITION: ValueError}
            kind = kinds.get(error.code(), ConnectionError)
            raise kind(f"The weight service at {self.address}: {error.details()}") from None

    def close(self) -> None:
        """Also ends a call that another thread is waiting in."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
