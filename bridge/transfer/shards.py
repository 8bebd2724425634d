"""Lets the host that serves a version reach the tensors that the trainer's other hosts hold."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from bridge.hf.tensors import LazyTensors, layout_of
from bridge.net.rpc import open_channel
from bridge.net.security import token_metadata
from bridge.transfer.client import WeightClient
from bridge.transfer.framing import Frame
from bridge.transfer.service import SERVICE
from bridge.v1.weights_pb2 import Entry, FetchRequest, Want
from bridge.versions import Version

# How long to wait for a host's manifest. All hosts publish at once, so it only has to finish hashing and encoding.
TIMEOUT_SECONDS = 600
# How often to try again, once a second, to reach a host that does not answer.
RETRIES = 10
# A host may send this far ahead of a client that it reaches through process 0. gRPC would otherwise let that grow.
FIXED_WINDOW = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2 * 2**20))


class Shards:
    """The weight services of a trainer's other hosts.

    Each of them publishes the same versions, but different tensors. None may publish a version before `entries` has
    been called for the previous one.
    """

    def __init__(self, addresses: Sequence[str]) -> None:
        self._clients = {address: WeightClient(address) for address in addresses}
        # Forwarded fetches have connections of their own, so that they never delay a manifest.
        self._forwarding = {address: open_channel(address, FIXED_WINDOW) for address in addresses}

    def entries(self, version: Version) -> list[Entry]:
        """Return the other hosts' entries for `version`, each marked with its host's address."""
        with ThreadPoolExecutor(len(self._clients)) as threads:
            by_host = threads.map(lambda client: _entries_at(client, version), self._clients.values())
            return [entry for entries in by_host for entry in entries]

    def start_fetch(self, address: str, request: FetchRequest) -> Any:
        """Start a Fetch call to one of the hosts, for a client that cannot reach it. Its replies stay serialised."""
        fetch: Any = self._forwarding[address].unary_stream(f"/{SERVICE}/Fetch", FetchRequest.SerializeToString)
        return fetch(request, metadata=token_metadata())

    def fetch_frames(self, address: str, wants: Sequence[Want]) -> Iterator[Frame]:
        """Yield the replies of the host at `address` for `wants`."""
        return self._clients[address].fetch_frames(wants)

    def with_own(self, version: Version, own: Mapping[str, np.ndarray]) -> LazyTensors:
        """Return the whole version: this host's tensors `own`, and those of the others, which are fetched when read."""
        by_name: dict[str, list[Entry]] = {}
        for entry in self.entries(version):
            by_name.setdefault(entry.name, []).append(entry)

        def read(name: str) -> np.ndarray:
            if name in own:
                return own[name]
            entries = by_name[name]
            return self._clients[entries[0].address].get_tensor(entries)

        remote = {name: (np.dtype(first.dtype), tuple(first.shape)) for name, (first, *_) in by_name.items()}
        return dict(sorted((layout_of(own) | remote).items())), read

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
        for channel in self._forwarding.values():
            channel.close()


def _entries_at(client: WeightClient, version: Version) -> Sequence[Entry]:
    unreachable = retry_if_exception_type(ConnectionError)
    retrying = Retrying(retry=unreachable, stop=stop_after_attempt(1 + RETRIES), wait=wait_fixed(1), reraise=True)
    retrying(client.get_version)
    entries = client.get_manifest(version, TIMEOUT_SECONDS).entries
    for entry in entries:
        entry.address = client.address
    return entries
