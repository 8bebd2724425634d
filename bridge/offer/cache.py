"""A bounded folder of downloads, which all the servers and relays of a machine can share.

Each entry is a folder with a lock of its own. Whatever is read from an entry is verified first, so a process may be
killed at any time, and the user may delete any of it.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bridge.errors import UserError
from bridge.offer.source import OfferSource, chunks_from
from bridge.settings import CACHE_GIGABYTES, cache_folder
from bridge.v1.offer_pb2 import OfferedFile

log = logging.getLogger(__name__)

# The cache leaves this much of its disk free.
RESERVED_BYTES = 2**28
WAIT_SECONDS = 1
CONTENT = "content"
PRIVATE = "private-"
# Nothing else in the cache's folder is ever deleted.
_ENTRY = re.compile(r"file-[0-9a-f]{64}|(weights|untrained)(-[0-9a-f]{16}){2}|private-[0-9a-f]{32}")


def _size_of(folder: Path) -> int:
    size = 0
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return size


def entry_of(file: OfferedFile, scope: str = "") -> str:
    """Name the entry of `file`. Each `scope` has a copy of its own, and so a lock of its own."""
    digest = hashlib.sha256(f"{scope} {file.sha256}".encode()).hexdigest() if scope else file.sha256
    return f"file-{digest}"


def link_or_copy(file: Path, target: Path) -> None:
    """Give `file` a second name, which keeps its content even if the cache drops or replaces it."""
    try:
        target.hardlink_to(file)
    except OSError:  # Some file systems have no links.
        shutil.copyfile(file, target)


class Cache:
    """Keeps up to `gigabytes` in `folder`, and drops the entries that were used least recently."""

    def __init__(self, folder: str | None = None, gigabytes: float = CACHE_GIGABYTES) -> None:
        self.folder = Path(folder or cache_folder("models")).expanduser().absolute()
        self.max_bytes = int(gigabytes * 1e9)

    def entries(self) -> list[Path]:
        """Return the entries, the least recently used first."""
        used_at = {}
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    used_at[path] = path.stat().st_mtime_ns
        return sorted(used_at, key=used_at.__getitem__)

    @contextmanager
    def entry(self, name: str, gives_up: Callable[[], bool] | None = None) -> Iterator[Path]:
        """Lock an entry and yield its folder. If another process has it, waits, or `gives_up` with `TimeoutError`."""
        path = self.folder / name
        with self.explaining_errors(), self._lock(path).acquire(cancel_check=gives_up):
            path.mkdir(exist_ok=True)
            os.utime(path)
            yield path

    @contextmanager
    def private_folder(self) -> Iterator[Path]:
        """Yield a new folder, which is removed after the block. If this process is killed, the next one removes it."""
        path = self.folder / f"{PRIVATE}{uuid.uuid4().hex}"
        lock = self._lock(path)
        with self.explaining_errors():
            lock.acquire()
            path.mkdir()
        try:
            yield path
        finally:
            lock.release()
            self._remove(path)

    def make_room(self, size: int, keep: Container[str] = ()) -> None:
        """Drop entries until `size` more bytes fit the limit and the disk. Raises `UserError` if the disk stays full.

        The entries in `keep` and those that are locked stay, even if they are over the limit.
        """
        is_waiting = False
        while not self.trim(size, keep):
            private = (path for path in self.entries() if path.name.startswith(PRIVATE))
            if not any(file for path in private for file in path.glob("*.safetensors")):
                raise self._full(f"{size / 1e9:.1f} GB more are needed, and {self._free() / 1e9:.1f} GB are free")
            if not is_waiting:
                log.info("Waiting for other servers to load their weights, which frees space in %s.", self.folder)
                is_waiting = True
            time.sleep(WAIT_SECONDS)

    def trim(self, size: int = 0, keep: Container[str] = ()) -> bool:
        """Drop entries as `make_room` does, and return whether the disk has room for `size` bytes."""
        sizes = {}
        with self.explaining_errors():
            for path in self.entries():
                if path.name.startswith(PRIVATE):
                    self._remove(path)
                else:
                    sizes[path] = _size_of(path)
        droppable = [path for path in sizes if path.name not in keep]
        # Emptying the cache is pointless if that would not be enough, as when a source claims an absurd size.
        if size > self._free() + sum(sizes[path] for path in droppable):
            return False
        total = sum(sizes.values())
        for path in droppable:
            if (total + size > self.max_bytes or size > self._free()) and self._remove(path):
                total -= sizes[path]
        return size <= self._free()

    def missing_bytes(self, file: OfferedFile, scope: str = "") -> int:
        return max(0, file.size - _size_of(self.folder / entry_of(file, scope)))

    @contextmanager
    def file(
        self, source: OfferSource, file: OfferedFile, scope: str = "", gives_up: Callable[[], bool] | None = None
    ) -> Iterator[Path]:
        """Yield the path of a verified copy of `file`. Only the part that the cache lacks is downloaded."""
        with self.entry(entry_of(file, scope), gives_up) as folder:
            path = folder / CONTENT
            had_some = path.exists()
            # If the first attempt fails, the damage may have been in the cache's own part.
            if not (_complete(path, source, file) or (had_some and _complete(path, source, file))):
                raise UserError(
                    f"The source's {file.name[:100] or 'base'} does not match its digest. Was the file changed or "
                    "damaged after the trainer started?"
                )
            yield path

    def _free(self) -> int:
        return max(0, shutil.disk_usage(self.folder).free - RESERVED_BYTES)

    def _lock(self, entry: Path) -> FileLock:
        return FileLock(f"{entry}.lock", thread_local=False)

    def _remove(self, entry: Path) -> bool:
        """Remove an entry unless it is locked, and return whether it was removed."""
        with suppress(Timeout), self._lock(entry).acquire(blocking=False):
            shutil.rmtree(entry, ignore_errors=True)
            Path(f"{entry}.lock").unlink(missing_ok=True)
            return True
        return False

    def _full(self, detail: str) -> UserError:
        return UserError(
            f"The disk of the cache in {self.folder} is full: {detail}. Free some space, or choose another disk with "
            "--cache-dir or XDG_CACHE_HOME."
        )

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Create the cache's folder, and turn a failure of its disk during the block into a `UserError`."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            yield
        except (ConnectionError, Timeout):
            raise
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._full(str(error.strerror)) from None
            raise UserError(f"Cannot use the cache in {self.folder}: {error}") from None


def _complete(path: Path, source: OfferSource, file: OfferedFile) -> bool:
    """Append to `path` what it lacks of `file`, and return whether it then has the right digest. If not, remove it."""
    digest = hashlib.sha256()
    with path.open("a+b") as opened:
        for chunk in chunks_from(opened, 0):
            digest.update(chunk)
        if opened.tell() < file.size:
            for chunk in source.read(file.sha256, opened.tell()):
                digest.update(chunk)
                if opened.tell() + len(chunk) > file.size:
                    break
                opened.write(chunk)
        is_right = digest.hexdigest() == file.sha256 and opened.tell() == file.size
    if not is_right:
        path.unlink()
    return is_right
