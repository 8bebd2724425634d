"""Builds a HuggingFace folder for vLLM from a source's offer and its newest version, by way of the cache."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bridge.errors import UserError, some_of
from bridge.hf.model_folder import CONFIG, INDEX, ModelFolder, read_header, read_json, write_companions
from bridge.models.architecture import fp8_block
from bridge.offer.cache import Cache, entry_of, link_or_copy
from bridge.offer.folder import FOLDER
from bridge.offer.relaying import lacks_base, open_offer
from bridge.offer.service import CONNECTIONS
from bridge.offer.source import OfferSource
from bridge.redaction import redact_text
from bridge.sync.weight_source import Pulled, WeightSource, is_address
from bridge.transfer.client import WeightClient
from bridge.v1.offer_pb2 import Offer, OfferedFile
from rollout.server.fetching.allowed import FILE_NAMES, allowed_files, computation_in
from rollout.server.fetching.refreshing import Refresher
from rollout.server.fetching.saved_weights import SavedWeights, read_saved
from rollout.server.fetching.settings import with_offered
from rollout.server.preparing import discard_weights
from rollout.server.settings import ServeSettings
from rollout.server.weights.follower import Follower

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
MAX_NAME_LENGTH = 200


@dataclass
class FetchedModel:
    """A model that vLLM can start on."""

    name: str
    """The source's name for it, which is only ever displayed."""
    folder: ModelFolder
    settings: ServeSettings
    cache: Cache
    entry: str | None
    """The cache's entry for the versions. It is None if the folder holds a base, which never changes."""
    least_context: int
    _refresher: Refresher | None = None

    def check_context(self, context: int) -> None:
        """Raise `UserError` if the context that vLLM has fitted to its memory would cut the run's responses short."""
        if self.settings.max_model_len is None and context < self.least_context:
            raise UserError(
                f"This server's memory holds a context of only {context} tokens, and the run's "
                f"rollout.max_total_tokens is {self.least_context}. Use a larger GPU, or --tensor-parallel-size."
            )

    @property
    def quantization(self) -> str | None:
        """What the folder has yet to be quantized to."""
        if self.entry and fp8_block(self.folder.config):
            # A version is in FP8 already, but a multi-token layer that is not trained is not.
            return "fp8" if self.settings.speculative_tokens else None
        return self.settings.quantization

    def hand_over(self, follower: Follower) -> None:
        """Free the folder's weights, which vLLM and `follower` have loaded, and keep the cache up to date."""
        discard_weights(self.folder)
        self.cache.trim()
        if self.entry:
            self._refresher = Refresher(
                self.cache, self.entry, follower, may_mix=is_address(self.settings.weights or "")
            )

    def close(self) -> None:
        if self._refresher:
            self._refresher.close()


@contextmanager
def fetched_model(settings: ServeSettings) -> Iterator[FetchedModel]:
    """Yield the model of the source `settings.weights`, after waiting for that source as long as it takes."""
    cache = Cache(settings.cache_dir, settings.cache_gigabytes)
    problem = ""
    while True:
        with cache.private_folder() as folder:
            try:
                with closing(_Fetch(settings, cache, folder)) as fetch:
                    model = fetch.run()
            except ConnectionError as error:
                if str(error) != problem:
                    log.warning("Waiting for the source. %s", error)
                problem = str(error)
            else:
                with closing(model):
                    yield model
                return
        time.sleep(RETRY_SECONDS)


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_of_another_run(source: WeightSource, config: bytes, is_fp8: bool) -> bool:
    """A relay or a folder still has the last run's version, until a new trainer publishes its first."""
    if source.client.adapter:
        return True
    if not (published := source.client.config):
        return False
    if fp8_block(published) and not is_fp8:  # vLLM would start in FP8, and could load no later version.
        return True
    return computation_in(json.dumps(published).encode()) != computation_in(config)


class _Fetch:
    """One attempt to fill `folder`. If it raises `ConnectionError`, the next finds its downloads in the cache."""

    def __init__(self, settings: ServeSettings, cache: Cache, folder: Path) -> None:
        assert settings.weights
        self._source = settings.weights
        self._settings = settings
        self._cache = cache
        self._folder = folder
        self._offers: OfferSource = open_offer(self._source, settings.trainer)
        self._offer = Offer()
        self._threads = ThreadPoolExecutor(CONNECTIONS, "download")
        self._closed = threading.Event()

    def run(self) -> FetchedModel:
        offer = self._offer = self._find_offer()
        self._settings = with_offered(self._settings, offer.settings)
        wanted = [file for file in offer.files if file.name in FILE_NAMES]
        needed = [*wanted, *offer.base]
        self._cache.make_room(self._missing(needed), keep=set(map(entry_of, needed)))
        files = {file.name: self._read(file) for file in wanted}
        entry = None
        if offer.files:
            allowed_files(files)  # A model that will be refused is not worth its download.
        if offer.base:
            log.info("Fetching the base model. The cache lacks %.1f MB of it.", self._missing(offer.base) / 1e6)
            list(self._threads.map(self._link_base, range(len(offer.base)), offer.base))
            self._check_same_offer()
        else:
            # Two runs of one model get an entry each, so that neither overwrites what the other will need.
            entry = f"weights-{_short_digest(files.get(CONFIG, b'').hex())}-{_short_digest(self._source)}"
            files = self._link_version(entry, files)
        name = "".join(filter(str.isprintable, offer.name[:MAX_NAME_LENGTH])) or redact_text(self._source)
        model = self._finish_folder(files)
        return FetchedModel(name, model, self._settings, self._cache, entry, offer.settings.least_context)

    def close(self) -> None:
        self._closed.set()
        self._offers.close()
        self._threads.shutdown(cancel_futures=True)

    def _find_offer(self) -> Offer:
        offer = self._offers.get() or Offer()
        if lacks_base(offer):
            raise UserError(
                f"{self._source} has LoRA adapters but not their base. Give the server MODEL and --max-lora-rank, or "
                "the trainer's own address as --trainer, or set weights.write_base on the trainer."
            )
        return offer

    def _check_same_offer(self) -> None:
        """Start again if another trainer has taken the source's place."""
        if (self._offers.get() or Offer()) != self._offer:
            raise ConnectionError("Its model changed during the download.")

    def _missing(self, files: Sequence[OfferedFile]) -> int:
        return sum(map(self._cache.missing_bytes, files))

    def _read(self, file: OfferedFile) -> bytes:
        with self._cache.file(self._offers, file) as path:
            return path.read_bytes()

    def _link_base(self, number: int, file: OfferedFile) -> None:
        with self._cache.file(self._offers, file, gives_up=self._closed.is_set) as path:
            link_or_copy(path, self._folder / f"model-{number}.safetensors")

    def _link_version(self, entry: str, offered: Mapping[str, bytes]) -> dict[str, bytes]:
        """Bring the cache's `entry` up to the newest version, and link its files. Returns the version's small files.

        The entry stays locked meanwhile, so servers that start together download the version only once.
        """
        log.info("Fetching the newest version of the weights.")
        drafts = bool(self._settings.speculative_tokens)
        with ExitStack() as stack:
            folder = stack.enter_context(self._cache.entry(entry))
            # A multi-token layer that is not trained is in no version, but the drafter needs it.
            others = stack.enter_context(self._cache.entry(entry.replace("weights", "untrained"))) if drafts else None
            held = read_saved(folder) or self._read_similar(entry)
            source = WeightSource(self._source, held, in_place=True, untrained=read_saved(others) if others else None)
            stack.enter_context(closing(source))
            del held
            saved = SavedWeights(self._cache, folder)
            pulled = self._pull(source, saved, offered.get(CONFIG))
            shards = saved.replace(pulled.weights)
            self._check_same_offer()
            if source.client.adapter:
                raise UserError(
                    f"{self._source} has LoRA adapters but does not offer their base. Give the server MODEL, and "
                    "--max-lora-rank."
                )
            files = dict(offered or source.files())
            if config := source.client.config:
                files[CONFIG] = json.dumps(config).encode()
            if others:
                shards += SavedWeights(self._cache, others).replace(source.untrained)
            for number, shard in enumerate(shards):
                link_or_copy(shard, self._folder / f"model-{number}.safetensors")
        return files

    def _read_similar(self, entry: str) -> dict[str, np.ndarray]:
        """Read the weights that were last saved for the same model, as when the trainer has moved to a new address."""
        prefix = entry.rpartition("-")[0]
        similar = [path for path in self._cache.entries() if path.name.startswith(prefix) and path.name != entry]
        return read_saved(similar[-1]) if similar else {}

    def _pull(self, source: WeightSource, saved: SavedWeights, config: bytes | None) -> Pulled:
        """Wait for a version of the model that the offer's `config` describes, or without an offer, for any."""
        client = source.client
        is_fp8 = self._offer.settings.fp8
        with saved.saving_progress(client.finished_tensors if isinstance(client, WeightClient) else dict):
            while (pulled := source.poll()) is None or (config and _is_of_another_run(source, config, is_fp8)):
                if pulled:
                    log.warning(
                        "Version %d is not of the model that the source offers, so the server waits for another. If "
                        "the source is a folder that another program has taken over, remove its %s.",
                        pulled.version.number,
                        FOLDER,
                    )
                if not source.problem:
                    self._check_same_offer()
        if client.bytes_received:
            log.info("Downloaded %.1f MB to get version %d.", client.bytes_received / 1e6, pulled.version.number)
        return pulled

    def _finish_folder(self, files: Mapping[str, bytes]) -> ModelFolder:
        """Add the small files and an index to the weights, and check that these are the ones that the config needs."""
        with self._cache.explaining_errors():
            write_companions(self._folder, allowed_files(files))
            shards = sorted(self._folder.glob("*.safetensors"))
            weight_map = {name: shard.name for shard in shards for name in read_header(shard)}
            (self._folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        model = ModelFolder(self._folder)
        model.checked_parameters()
        dropped = json.loads(files[CONFIG]).keys() - read_json(self._folder / CONFIG).keys()
        if named := [repr(key[:64]) for key in sorted(dropped) if not key.startswith("_")]:
            log.info("Ignoring %s in the source's %s.", some_of(named), CONFIG)
        return model
