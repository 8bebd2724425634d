"""Offers a model that this process has: its small files from memory, and its base from disk."""

import hashlib
import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bridge.errors import UserError
from bridge.offer.source import chunks_from
from bridge.v1.offer_pb2 import Offer, OfferedFile, OfferedSettings

HASHING_THREADS = 4


class LocalOffer:
    """An `OfferSource` of the model `name`. The safetensors files in `base` are first read when it is asked for."""

    def __init__(
        self, name: str, settings: OfferedSettings, files: Mapping[str, bytes], base: Sequence[Path] = ()
    ) -> None:
        self.base = base
        self._name = name
        self._settings = settings
        self._files = files
        self._offer: Offer | None = None
        self._contents: dict[str, bytes | Path] = {}  # By digest.
        self._hashing = threading.Lock()
        self._closed = threading.Event()

    def get(self) -> Offer:
        with self._hashing:
            if self._offer is None:
                with ThreadPoolExecutor(HASHING_THREADS) as threads:
                    base = list(threads.map(self._describe, self.base))
                files = [self._describe(content, name) for name, content in sorted(self._files.items())]
                self._offer = Offer(name=self._name, settings=self._settings, files=files, base=base)
            return self._offer

    def read(self, sha256: str, offset: int) -> Iterator[bytes]:
        self.get()  # A client may resume a file that an earlier start of the trainer offered.
        if sha256 not in self._contents:
            raise ConnectionError("That file is no longer offered.")
        yield from self._chunks(self._contents[sha256], offset)

    def path_of(self, sha256: str) -> Path | None:
        """Return where a file of the offer is on disk, or None if it is in memory."""
        content = self._contents[sha256]
        return content if isinstance(content, Path) else None

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        self._closed.set()

    def _describe(self, content: bytes | Path, name: str = "") -> OfferedFile:
        digest = hashlib.sha256()
        size = 0
        for chunk in self._chunks(content, 0):
            digest.update(chunk)
            size += len(chunk)
        self._contents[digest.hexdigest()] = content
        return OfferedFile(name=name, size=size, sha256=digest.hexdigest())

    def _chunks(self, content: bytes | Path, offset: int) -> Iterator[bytes]:
        if isinstance(content, bytes):
            yield from chunks_from(io.BytesIO(content), min(offset, len(content)))
            return
        try:
            with content.open("rb") as opened:
                for chunk in chunks_from(opened, min(offset, content.stat().st_size)):
                    if self.is_closed:
                        break
                    yield chunk
        except OSError as error:
            raise UserError(f"The trainer cannot read its model's file {content}: {error.strerror}.") from None
        if self.is_closed:
            raise ConnectionError("The trainer is stopping.")
