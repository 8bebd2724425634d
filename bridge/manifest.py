"""Between named arrays and a manifest's entries."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (importing it teaches NumPy names such as "bfloat16")
import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from bridge.v1.weights_pb2 import Entry, Manifest


class Snapshot(NamedTuple):
    manifest: Manifest
    payloads: list[np.ndarray]  # The bytes of each entry, as flat views of the tensors.

    def by_digest(self) -> dict[bytes, np.ndarray]:
        return {entry.digest: payload for entry, payload in zip(self.manifest.entries, self.payloads, strict=True)}


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of(payload: np.ndarray) -> bytes:
    return xxh3_128_digest(payload.data)


def content_digest(entries: Iterable[Entry]) -> bytes:
    digest = xxh3_128()
    for e in entries:
        shape = ",".join(map(str, e.shape))
        digest.update(f"{e.name} {e.dtype} [{shape}] {e.row_start} {e.row_stop} {e.digest.hex()}\n".encode())
    return digest.digest()


def plain_dtype(tensor: str, dtype: np.dtype) -> np.dtype:
    """Objects are pointers and records have no name, so neither survives being sent as bytes."""
    if dtype.hasobject or dtype.names:
        raise ValueError(f"{tensor} must be a plain array, not one of dtype {dtype}.")
    return dtype


def take_snapshot(weights: Any, config: Mapping[str, Any] | None = None) -> Snapshot:
    """Describe `weights` with one entry for each tensor. The manifest's version is left for the sender to set."""
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise ValueError('To be sent, a state needs "weights": a mapping from names to arrays.')
    entries, payloads = [], []
    for name in sorted(weights):
        array = np.asarray(weights[name])
        dtype = str(plain_dtype(name, array.dtype))
        payloads.append(bytes_of(array))
        rows = len(np.atleast_1d(array))
        entries.append(Entry(name=name, dtype=dtype, shape=array.shape, row_stop=rows, digest=digest_of(payloads[-1])))
    manifest = Manifest(
        kind=Manifest.KIND_FULL,
        digest=content_digest(entries),
        config_json=json.dumps(dict(config)) if config else "",
        entries=entries,
    )
    return Snapshot(manifest, payloads)


def allocate(manifest: Manifest) -> tuple[dict[str, np.ndarray], Snapshot]:
    """Empty tensors for a manifest that has arrived, and the views through which each entry fills them."""
    if manifest.kind != Manifest.KIND_FULL or any(entry.address for entry in manifest.entries):
        raise ValueError("This client reads only full models that are held at one address.")
    if content_digest(manifest.entries) != manifest.digest:
        raise ValueError("The manifest does not match its digest.")
    weights, payloads = {}, []
    for name, group in groupby(manifest.entries, lambda entry: entry.name):
        entries = list(group)
        tensor = np.zeros(tuple(entries[0].shape), plain_dtype(name, np.dtype(entries[0].dtype)))
        rows = np.atleast_1d(tensor)
        if name in weights or [0, *(e.row_stop for e in entries)] != [*(e.row_start for e in entries), len(rows)]:
            raise ValueError(f"The manifest does not cover each row of {name} once.")
        weights[name] = tensor
        payloads += [bytes_of(rows[entry.row_start : entry.row_stop]) for entry in entries]
    return weights, Snapshot(manifest, payloads)
