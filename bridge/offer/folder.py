"""Keeps an offer in a sync folder, as `tandem_model/offer.json` and one file for each digest."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem
from google.protobuf import json_format

from bridge.errors import UserError
from bridge.offer.local import LocalOffer
from bridge.offer.source import SHA256, checked, chunks_from
from bridge.v1.offer_pb2 import Offer, OfferedFile

log = logging.getLogger(__name__)

FOLDER = "tandem_model"
# It is empty while the trainer writes the files that it will list.
INDEX = "offer.json"
MAX_INDEX_BYTES = 4 * 2**20
# How long a trainer that stops goes on copying its base.
CLOSING_SECONDS = 10


class FolderOffer:
    """An `OfferSource` in the sync folder at `url`."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._fs, self._root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise UserError(f"Cannot open {url}: {error}") from None
        self._path = f"{self._root}/{FOLDER}"
        self._closed = threading.Event()

    def get(self) -> Offer | None:
        with self._translating_errors():
            self._fs.invalidate_cache()
            # A trainer writes the index before its first version, so the versions must be looked for first.
            has_versions = any("global_step_" in Path(child).name for child in self._fs.ls(self._root, detail=False))
            if has_versions and not self._fs.exists(f"{self._path}/{INDEX}"):
                return None
            with self._fs.open(f"{self._path}/{INDEX}", "rb") as opened:
                content = opened.read(MAX_INDEX_BYTES)
        if not content:
            raise ConnectionError(f"The trainer has not finished writing its model to {self._url}.")
        try:
            return checked(json_format.Parse(content, Offer(), ignore_unknown_fields=True), self._url)
        except (json_format.ParseError, UnicodeDecodeError) as error:
            raise UserError(f"{FOLDER}/{INDEX} in {self._url} is damaged: {str(error)[:200]}") from None

    def read(self, sha256: str, offset: int) -> Iterator[bytes]:
        with self._translating_errors(), self._fs.open(f"{self._path}/{sha256}", "rb") as opened:
            for chunk in chunks_from(opened, offset):
                if self._closed.is_set():
                    raise ConnectionError("The download was stopped.")
                yield chunk

    def close(self) -> None:
        self._closed.set()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ConnectionError(f"{self._url} does not hold a model yet.") from None
        except PermissionError as error:
            raise UserError(f"Cannot read {self._url}: {error}") from None
        except Exception as error:  # Each of fsspec's back ends has exceptions of its own.
            raise ConnectionError(f"Cannot read {self._url}: {error}") from error

    @contextmanager
    def writing(self, source: LocalOffer) -> Iterator[None]:
        """Replace the folder's offer with that of `source`. A base is copied in the background, during the block."""
        try:
            self._fs.makedirs(self._path, exist_ok=True)
            self._write_index(b"")
            if not source.base:
                self._write(source)
        except Exception as error:
            raise UserError(f"Cannot write a version's config and tokenizer to {self._url}: {error}") from error
        copying = threading.Thread(target=self._write_or_warn, args=(source,), name="base", daemon=True)
        if source.base:
            copying.start()
        try:
            yield
        finally:
            if copying.is_alive():
                copying.join(CLOSING_SECONDS)

    def _write_or_warn(self, source: LocalOffer) -> None:
        """Servers that have the base do not need the offer, so a failure does not stop the run."""
        try:
            self._write(source)
        except Exception as error:
            if source.is_closed:  # The trainer's next start goes on with it.
                return
            log.warning("Cannot write the base to %s, so the servers that read it need MODEL: %s", self._url, error)
            with suppress(Exception):  # The versions need the space, and servers should not wait for the offer.
                self._remove_all_but(set())
                self._fs.rm_file(f"{self._path}/{INDEX}")

    def _write(self, source: LocalOffer) -> None:
        offer = source.get()
        files = {file.sha256: file for file in (*offer.files, *offer.base)}
        self._remove_all_but(set(files))
        for file in files.values():
            self._write_file(source, file)
        self._write_index(json_format.MessageToJson(offer, preserving_proto_field_name=True).encode())

    def _remove_all_but(self, digests: set[str]) -> None:
        self._fs.invalidate_cache()
        for path in self._fs.ls(self._path, detail=False):
            if SHA256.fullmatch(Path(path).name) and Path(path).name not in digests:
                self._fs.rm_file(path)

    def _write_file(self, source: LocalOffer, file: OfferedFile) -> None:
        """Write a file, unless an earlier start wrote all of it. On the same disk, a base is linked and not copied."""
        target = f"{self._path}/{file.sha256}"
        original = source.path_of(file.sha256)
        if self._fs.exists(target):
            if original and self._fs.size(target) == file.size:
                return
            self._fs.rm_file(target)  # It may be a link, and writing through it would change the model.
        if original and isinstance(self._fs, LocalFileSystem):
            with suppress(OSError):
                os.link(original.resolve(), target)
                return
        with self._fs.open(target, "wb") as opened:
            for chunk in source.read(file.sha256, 0):
                opened.write(chunk)

    def _write_index(self, content: bytes) -> None:
        target = f"{self._path}/{INDEX}"
        if isinstance(self._fs, LocalFileSystem):
            Path(f"{target}.new").write_bytes(content)
            Path(f"{target}.new").replace(target)
        else:
            self._fs.pipe_file(target, content)
