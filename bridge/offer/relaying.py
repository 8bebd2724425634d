"""Opens the offer of any source, and passes it on for a relay."""

from collections.abc import Iterator
from contextlib import ExitStack

from bridge.net.rpc import ADDRESS, Services
from bridge.offer.cache import Cache, entry_of
from bridge.offer.folder import FolderOffer
from bridge.offer.service import OfferClient, OfferService
from bridge.offer.source import OfferSource, chunks_from
from bridge.v1.offer_pb2 import Offer, OfferedFile


def open_offer(source: str, trainer: str | None = None) -> OfferSource:
    """Open the offer of `source`, which is an address, or the path or URL of a sync folder.

    A sync folder usually lacks an adapter's base. In that case the offer is that of `trainer`, if one is given.
    """
    offer = OfferClient(source) if ADDRESS.fullmatch(source) else FolderOffer(source)
    return _WithTrainersBase(offer, OfferClient(trainer)) if trainer and trainer != source else offer


def lacks_base(offer: Offer) -> bool:
    return bool(offer.settings.max_lora_rank) and not offer.base


class _WithTrainersBase:
    """An `OfferSource` that asks `trainer` whenever the offer of `source` lacks its base."""

    def __init__(self, source: OfferSource, trainer: OfferSource) -> None:
        self._source = source
        self._trainer = trainer
        self._in_use = source

    def get(self) -> Offer | None:
        offer = self._source.get()
        of_trainer = self._trainer.get() if offer and lacks_base(offer) else None
        self._in_use = self._trainer if of_trainer else self._source
        return of_trainer or offer

    def read(self, sha256: str, offset: int) -> Iterator[bytes]:
        return self._in_use.read(sha256, offset)

    def close(self) -> None:
        self._source.close()
        self._trainer.close()


class RelayedOffer:
    """An `OfferSource` that downloads each file of `source` once, when the first client asks for it."""

    def __init__(self, source: str, cache: Cache | None = None, trainer: str | None = None) -> None:
        self._upstream = open_offer(source, trainer)
        self._cache = cache or Cache()
        # A client that shares the cache holds its entry's lock while it asks, so the relay needs other entries.
        self._scope = source
        self._offer: Offer | None = None

    def as_services(self) -> Services:
        return OfferService(self).as_services()

    def get(self) -> Offer | None:
        """Return the source's offer. While the source is down, return its last one, as a relay does with versions."""
        try:
            self._offer = self._upstream.get()
        except ConnectionError:
            if self._offer is None:
                raise
        return self._offer

    def read(self, sha256: str, offset: int) -> Iterator[bytes]:
        offer = self._offer or self.get() or Offer()
        files: dict[str, OfferedFile] = {file.sha256: file for file in (*offer.files, *offer.base)}
        if (file := files.get(sha256)) is None:
            raise ConnectionError("That file is no longer offered.")
        keep = {entry_of(each, self._scope) for each in files.values()}
        self._cache.make_room(self._cache.missing_bytes(file, self._scope), keep)
        with ExitStack() as stack:
            with self._cache.file(self._upstream, file, self._scope) as path:
                opened = stack.enter_context(path.open("rb"))
            yield from chunks_from(opened, min(offset, file.size))

    def close(self) -> None:
        self._upstream.close()
