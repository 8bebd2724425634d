"""Keeps a copy of a source's weights in the cache, so that the next start downloads only what has changed since.

The copy is only a starting point: a pull hashes what was read, and fetches whatever is wrong. So it may be stale,
incomplete, damaged, or a mixture of versions. A sync folder's deltas apply only to one whole version, though.
"""

import json
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from bridge.errors import UserError
from bridge.hf.model_folder import FLOAT_DTYPES, OTHER_DTYPES, StoredTensor, read_header, read_stored, stored_dtype
from bridge.offer.cache import Cache
from bridge.transfer.manifest import bytes_of

log = logging.getLogger(__name__)

Tensors = Mapping[str, np.ndarray]

SHARD_BYTES = 2**30
# How often a download in progress is saved.
PROGRESS_SECONDS = 5.0
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in (FLOAT_DTYPES | OTHER_DTYPES).items()}


def _write_safetensors(file: Path, tensors: Tensors) -> None:
    """Write the arrays straight from their memory. The library holds the GIL, which would stall a running server."""
    header = {}
    end = 0
    for name, array in tensors.items():
        if array.dtype not in DTYPE_NAMES:
            raise UserError(f"The source's {name[:100]} has the unsupported dtype {array.dtype}.")
        start, end = end, end + array.nbytes
        header[name] = {"dtype": DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for array in tensors.values():
            opened.write(bytes_of(array).data)


def _shards(tensors: Tensors) -> list[dict[str, np.ndarray]]:
    """Split tensors into groups of about `SHARD_BYTES`. In each, the wider dtypes come first, which aligns them all."""
    shards: list[dict[str, np.ndarray]] = []
    size = SHARD_BYTES
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):
        if size >= SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensors[name]
        size += tensors[name].nbytes
    return shards


def _equals(stored: StoredTensor | None, array: np.ndarray) -> bool:
    if stored is None or (stored.dtype, stored.shape) != (DTYPE_NAMES.get(array.dtype), array.shape):
        return False
    return np.array_equal(bytes_of(read_stored(stored, array.dtype)), bytes_of(array))


def _holds(file: Path, tensors: Tensors) -> bool:
    with suppress(UserError):
        stored = read_header(file)
        return len(stored) == len(tensors) and all(_equals(stored.get(name), tensors[name]) for name in tensors)
    return False


def _newest_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Locate each tensor in the newest of the folder's files that has it. Damaged files are left out."""
    stored: dict[str, StoredTensor] = {}
    for file in sorted(folder.glob("*.safetensors"), key=lambda file: file.stat().st_mtime_ns):
        with suppress(UserError):
            stored |= read_header(file)
    return stored


def read_saved(folder: Path) -> dict[str, np.ndarray]:
    """Read an entry's tensors. It need not be locked, but if it changes meanwhile, some may be missing."""
    tensors = {}
    with suppress(UserError, OSError):
        for name, stored in _newest_tensors(folder).items():
            tensors[name] = read_stored(stored, stored_dtype(stored))
    return tensors


class SavedWeights:
    """Writes to the cache's entry in `folder`, which the caller has locked."""

    def __init__(self, cache: Cache, folder: Path) -> None:
        self._cache = cache
        self._folder = folder
        self._stored = _newest_tensors(folder)
        for left_by_a_kill in folder.glob("*.staged"):
            left_by_a_kill.unlink()

    def replace(self, tensors: Tensors, deadline: float = math.inf) -> list[Path]:
        """Make the entry hold just `tensors`, and return its files. At the `deadline`, the rest stays as it was."""
        files: list[Path] = []
        for number, shard in enumerate(_shards(tensors)):
            if time.monotonic() > deadline:
                return files
            files.append(self._folder / f"{number}.safetensors")
            if not _holds(files[-1], shard):
                self._write(files[-1], shard)
            self._note(files[-1])
        self._remove_all_but(set(files))
        return files

    def replace_at_once(self, tensors: Tensors, may_go_on: Callable[[], bool]) -> bool:
        """Make the entry hold just `tensors`, if `may_go_on` is true after each shard. If not, change nothing.

        Returns whether the entry was changed. This needs room on the disk for a second copy.
        """
        shards = {self._folder / f"{number}.staged": shard for number, shard in enumerate(_shards(tensors))}
        try:
            for file, shard in shards.items():
                self._write(file, shard)
                if not may_go_on():
                    return False
            self._remove_all_but({file.replace(file.with_suffix(".safetensors")) for file in shards})
            return True
        finally:
            for file in shards:
                file.unlink(missing_ok=True)

    @contextmanager
    def saving_progress(self, finished: Callable[[], Tensors]) -> Iterator[None]:
        """During the block, keep adding the tensors that a download has `finished`, in case this process is killed."""
        done = threading.Event()

        def save() -> None:
            seen: set[str] = set()
            # A full disk is reported once the whole version is saved.
            with suppress(UserError, OSError):
                while not done.wait(PROGRESS_SECONDS):
                    new = {name: array for name, array in finished().items() if name not in seen}
                    seen.update(new)
                    self._add({name: each for name, each in new.items() if not _equals(self._stored.get(name), each)})

        thread = threading.Thread(target=save, name="progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _add(self, tensors: Tensors) -> None:
        for shard in _shards(tensors):
            file = self._folder / f"{uuid.uuid4().hex}.safetensors"
            self._write(file, shard)
            self._note(file)

    def _write(self, file: Path, tensors: Tensors) -> None:
        """Replace `file` by a rename, since a server that is starting may have a link to the old one."""
        size = sum(array.nbytes for array in tensors.values())
        self._cache.make_room(size, keep={self._folder.name})
        unfinished = self._folder / "unfinished"
        try:
            _write_safetensors(unfinished, tensors)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)

    def _note(self, file: Path) -> None:
        """Record that `file` has the newest copy of its tensors, and remove the files that no longer have any."""
        self._stored |= read_header(file)
        self._remove_all_but({tensor.file for tensor in self._stored.values()})

    def _remove_all_but(self, files: set[Path]) -> None:
        for file in set(self._folder.glob("*")) - files:
            file.unlink()
