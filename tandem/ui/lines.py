"""An index of a JSON Lines file that another process appends to, replaces or removes."""

import json
import os
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

T = TypeVar("T")


def parse(text: bytes) -> Any:
    """NaN and the infinities become None, since a browser's JSON has neither."""
    return json.loads(text, parse_constant=lambda _: None)


class Line(NamedTuple, Generic[T]):
    number: int
    offset: int
    summary: T


@dataclass
class _Progress(Generic[T]):
    edition: str = field(default_factory=lambda: secrets.token_hex(8))
    lines: list[Line[T]] = field(default_factory=list)
    count: int = 0
    end: int = 0
    last: bytes = b""
    stat: os.stat_result | None = None

    def continues_in(self, file: BinaryIO, now: os.stat_result) -> bool:
        if self.stat is None:
            return True
        untouched = (now.st_size, now.st_mtime_ns) == (self.stat.st_size, self.stat.st_mtime_ns)
        if now.st_ino != self.stat.st_ino or not (untouched or now.st_size > self.stat.st_size):
            return False
        # A file's replacement may reuse its inode, and outgrow it between two looks.
        file.seek(self.end - len(self.last))
        return file.read(len(self.last)) == self.last


class Lines(Generic[T]):
    """Keeps a summary of each whole line. Lines that `summarise` cannot read are left out."""

    def __init__(self, path: Path, summarise: Callable[[bytes], T]) -> None:
        self._path, self._summarise = path, summarise
        self._lock, self._progress = threading.Lock(), _Progress[T]()

    def index(self) -> tuple[str, list[Line[T]]]:
        """The lines so far, and a name that stays the same for as long as the file only grows."""
        with self._lock:
            try:
                with self._path.open("rb") as file:
                    self._catch_up(file)
            except FileNotFoundError:
                if self._progress.stat:
                    self._progress = _Progress()
            return self._progress.edition, list(self._progress.lines)

    def _catch_up(self, file: BinaryIO) -> None:
        now = os.fstat(file.fileno())
        if not self._progress.continues_in(file, now):
            self._progress = _Progress()
        seen = self._progress
        seen.stat = now
        file.seek(seen.end)
        for text in file:
            if not text.endswith(b"\n"):
                break
            try:
                seen.lines.append(Line(seen.count, seen.end, self._summarise(text)))
            except (ValueError, LookupError, TypeError, AttributeError):
                continue
            finally:
                seen.count, seen.end, seen.last = seen.count + 1, seen.end + len(text), text

    def read(self, lines: Iterable[Line[T]]) -> list[Any]:
        """Their whole content. Nothing, if the file has been dropped or rewritten since it was indexed."""
        found = []
        try:
            with self._path.open("rb") as file:
                for line in lines:
                    file.seek(line.offset)
                    found.append(parse(file.readline()))
        except (FileNotFoundError, ValueError):
            return []
        return found
