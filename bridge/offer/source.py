"""Defines what every source of an offer can do, and the limits of an offer. `offer.proto` describes its fields."""

import re
from collections.abc import Iterator
from typing import IO, Protocol

from bridge.errors import UserError
from bridge.v1.offer_pb2 import Offer

CHUNK_BYTES = 2**20
MAX_FILES = 4096
MAX_SMALL_FILE_BYTES = 256 * 2**20
SHA256 = re.compile("[0-9a-f]{64}")


class OfferSource(Protocol):
    """Something that has an offer: a trainer's own model, a service, a sync folder or a relay.

    A call raises `ConnectionError` if it may succeed later, and `UserError` if it will not.
    """

    def get(self) -> Offer | None:
        """Return the offer, or None if this source has only versions."""

    def read(self, sha256: str, offset: int) -> Iterator[bytes]:
        """Yield the content of one of the offer's files, from `offset` on."""

    def close(self) -> None:
        """End the calls that other threads are in."""


def checked(offer: Offer, source: str) -> Offer:
    """Return an offer that was received from `source`, or raise `UserError` if it is malformed or too large."""
    files = [*offer.files, *offer.base]
    if len(files) > MAX_FILES:
        raise UserError(f"{source} offers {len(files)} files, and the limit is {MAX_FILES}.")
    if not all(SHA256.fullmatch(file.sha256) for file in files):
        raise UserError(f"{source} offers a file whose digest is not a SHA-256.")
    if sum(file.size for file in offer.files) > MAX_SMALL_FILE_BYTES:
        raise UserError(f"The config and tokenizer of {source} are over the limit of {MAX_SMALL_FILE_BYTES} bytes.")
    return offer


def chunks_from(opened: IO[bytes], offset: int) -> Iterator[bytes]:
    opened.seek(offset)
    while chunk := opened.read(CHUNK_BYTES):
        yield chunk
