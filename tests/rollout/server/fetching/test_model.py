"""A server without MODEL, up to the folder that vLLM would start on, against a source's real services."""

import asyncio
import json
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest

from bridge import WeightStore, serve_weights
from bridge.errors import UserError
from bridge.hf import untrained
from bridge.hf.adapter import Adapter
from bridge.hf.fp8 import config_for, in_fp8
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.hf.tensors import as_lazy, read_all
from bridge.net.rpc import Server
from bridge.offer.cache import RESERVED_BYTES, Cache, entry_of
from bridge.offer.folder import FolderOffer
from bridge.offer.local import LocalOffer
from bridge.offer.service import OfferService
from bridge.sync.publisher import FolderPublisher
from bridge.transfer.manifest import content_digest
from bridge.transfer.service import UntrainedService, WeightService
from bridge.v1.offer_pb2 import OfferedSettings
from bridge.versions import Version
from rollout.model_identity import describe, difference
from rollout.server.fetching import model as fetching
from rollout.server.fetching import refreshing, saved_weights
from rollout.server.fetching import settings as merging
from rollout.server.fetching.model import fetched_model
from rollout.server.main import identify
from rollout.server.preparing import prepared
from rollout.server.settings import ServeSettings
from rollout.server.weights.follower import Follower
from rollout.server.weights.gate import Gate
from tests.support import models, towers
from tests.support.link import Link
from tests.support.processes import Command, free_address
from tests.support.states import bits, nudged, size_of, state
from tests.support.tiers import repeat


class Source:
    """A trainer's services for the model in `path`. It counts what it sends."""

    def __init__(self, path, multi_token=False, fp8=False, **settings):
        self.folder = ModelFolder(path, multi_token=multi_token)
        self.config = config_for(self.folder.config, "fp8" if fp8 else None)
        self.files = read_companions(path)
        base = sorted(path.glob("*.safetensors")) if settings.get("max_lora_rank") else []
        self.offer = LocalOffer("policy", OfferedSettings(fp8=fp8, **settings), self.files, base)
        self.store = WeightStore()
        self._weights, self._untrained = WeightService(self.store), UntrainedService()
        self._untrained.offer(read_all(untrained.of_folder(self.folder)))
        self._file_bytes = 0
        self.state = state(0, **weights_in(self.folder))
        if fp8:
            self.state = state(0, **read_all(in_fp8(*as_lazy(self.state["weights"]), self.config)))
        if not base:
            self.store.push(self.state, config=self.config, files=self.files)

    def get(self):
        return self.offer.get()

    def read(self, sha256, offset):
        for chunk in self.offer.read(sha256, offset):
            self._file_bytes += len(chunk)
            yield chunk

    def take_count(self):
        count = self._file_bytes + self._weights.bytes_sent + self._untrained.bytes_sent
        self._file_bytes = self._weights.bytes_sent = self._untrained.bytes_sent = 0
        return count

    def step(self):
        self.state = nudged(self.state, 0.002)
        self.store.push(self.state, config=self.config, files=self.files)

    @contextmanager
    def listening(self, address="127.0.0.1:0"):
        services = {**self._weights.as_services(), **self._untrained.as_services(), **OfferService(self).as_services()}
        with Server(address, services) as server:
            yield server.address

    def assert_is_the_model_of(self, fetched):
        found = identify(fetched.name, fetched.folder, fetched.settings)
        wanted = describe("policy", self.folder.config, self.files)
        assert (difference(found, wanted), found.tokenizer) == ("", wanted.tokenizer)
        weights = weights_in(ModelFolder(fetched.folder.path, multi_token=None))
        assert bits(state(0, **weights)) == bits(state(0, **self.state["weights"]))


def weights_in(folder):
    return {name: folder.read(name) for name in folder.shapes}


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(refreshing, "POLL_SECONDS", 0.01)

    def start(source, **flags):
        return fetched_model(ServeSettings(weights=str(source), cache_dir=str(tmp_path / "cache"), **flags))

    return start


@contextmanager
def following(fetched):
    """Follow the source as a server does, with an engine that does nothing. Yields the engine and the gate."""
    engine, gate = AsyncMock(rounds_float32=False, needs_weights=False), Gate(drain=False)
    follower = Follower(engine, gate, fetched.folder, fetched.settings.weights, 0, is_fetched=True)
    fetched.hand_over(follower)
    done = threading.Event()

    async def run():
        task = asyncio.create_task(follower.run())
        await asyncio.to_thread(done.wait)
        task.cancel()

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, run())
        try:
            until(lambda: gate.version.number >= 0)
            yield engine, gate
        finally:
            done.set()
        running.result()


def saved_in(cache):
    [entry] = cache.glob("weights-*[0-9a-f]")
    return bits(state(0, **saved_weights.read_saved(entry)))[1]


def test_a_restart_downloads_only_the_changes(tiny, start, tmp_path):
    source = Source(tiny())
    size = size_of(source.state)
    with source.listening() as address:
        with start(address) as fetched, following(fetched) as (engine, gate):
            assert source.take_count() == size + sum(map(len, source.files.values()))
            assert not engine.load.called
            assert not list(fetched.folder.path.glob("*.safetensors"))
            source.step()
            until(lambda: gate.version.number == 1)
        source.take_count()
        with start(address) as fetched:
            source.assert_is_the_model_of(fetched)
            assert source.take_count() == 0
        for _ in range(3):
            source.step()
        with start(address) as fetched:
            source.assert_is_the_model_of(fetched)
            assert 0 < source.take_count() < 0.02 * size
    with source.listening() as elsewhere, start(elsewhere) as fetched:
        source.assert_is_the_model_of(fetched)
        assert source.take_count() == 0
    assert not list((tmp_path / "cache").glob("private-*"))


def test_a_running_server_keeps_its_copy_within_reach_of_the_sources_deltas(tiny, start, tmp_path, monkeypatch):
    monkeypatch.setattr(refreshing, "DUE_VERSIONS", 2)
    source = Source(tiny())
    with source.listening() as address, start(address) as fetched, following(fetched) as (_, gate):
        for number in (1, 2):
            source.step()
            until(lambda number=number: gate.version.number == number)
        until(lambda: saved_in(tmp_path / "cache") == bits(source.state)[1])


@pytest.mark.parametrize("damage", ["a byte", "cut short"])
def test_a_damaged_copy_costs_only_what_was_damaged(tiny, start, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(saved_weights, "SHARD_BYTES", 2**15)
    source = Source(tiny())
    with source.listening() as address:
        with start(address):
            source.take_count()
        [shard] = (tmp_path / "cache").glob("weights-*/2.safetensors")
        content = shard.read_bytes()
        shard.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "a byte" else b""))
        with start(address) as fetched:
            source.assert_is_the_model_of(fetched)
        assert 0 < source.take_count() <= len(content)


def test_what_had_arrived_when_a_server_was_killed_is_not_downloaded_again(tiny, start, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_weights, "PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr("bridge.transfer.framing.BATCH_BYTES", 1)
    source = Source(tiny())
    size = size_of(source.state)

    def run(address):
        with start(address):
            pass

    with source.listening() as address, Link(address) as link, ThreadPoolExecutor(1) as thread:
        link.allowance, link.exhausted = 0.7 * size, link.flowing.clear
        running = thread.submit(run, link.address)
        try:
            until(lambda: not link.flowing.is_set())
            until(lambda: list((tmp_path / "cache").glob("weights-*/*.safetensors")))
            # A kill leaves the files as they are at that moment.
            ignored = shutil.ignore_patterns("unfinished")
            shutil.copytree(tmp_path / "cache", tmp_path / "after the kill", ignore=ignored)
        finally:
            link.flowing.set()
        running.result()
        shutil.rmtree(tmp_path / "cache")
        (tmp_path / "after the kill").rename(tmp_path / "cache")
        [entry] = (tmp_path / "cache").glob("weights-*[0-9a-f]")
        kept = sum(array.nbytes for array in saved_weights.read_saved(entry).values())
        source.take_count()
        with start(link.address) as fetched:
            source.assert_is_the_model_of(fetched)
            assert [path.name for path in (tmp_path / "cache").glob("private-*[0-9a-f]")] == [fetched.folder.path.name]
    assert 0 < kept < size
    assert source.take_count() == size - kept
    assert [file.name for file in entry.iterdir()] == ["0.safetensors"]


def test_servers_that_start_together_and_before_the_trainer_download_the_model_once(tiny, start, monkeypatch):
    source, address, waiting = Source(tiny()), free_address(), []
    monkeypatch.setattr(fetching.log, "warning", lambda *_: waiting.append(threading.get_ident()))
    together = threading.Barrier(3)

    def run():
        with start(address) as fetched:
            together.wait(120)
            source.assert_is_the_model_of(fetched)
            return (fetched.folder.path / "model-0.safetensors").stat().st_ino

    with ThreadPoolExecutor(3) as threads:
        servers = [threads.submit(run) for _ in range(3)]
        until(lambda: len(set(waiting)) == 3)
        with source.listening(address):
            assert len({server.result() for server in servers}) == 1
    assert source.take_count() == size_of(source.state) + sum(map(len, source.files.values()))


def test_a_server_that_awaits_a_version_notices_that_another_run_has_taken_the_address(tiny, start, monkeypatch):
    first, second = Source(tiny(), max_lora_rank=4), Source(tiny("qwen3"), max_lora_rank=8)
    first.offer = LocalOffer("no version yet", OfferedSettings(), first.files)

    def poll(_):
        first.offer = second.offer

    monkeypatch.setattr(fetching.WeightSource, "poll", poll)
    with first.listening() as address, start(address) as fetched:
        second.assert_is_the_model_of(fetched)
        assert fetched.settings.max_lora_rank == 8


@pytest.mark.parametrize("kind", ["another model", "the same in FP8"])
def test_a_version_that_an_earlier_run_left_behind_is_not_started_on(tiny, start, monkeypatch, kind):
    if kind == "another model":
        source, earlier = Source(tiny()), Source(tiny("qwen3"))
    else:
        source, earlier = (Source(tiny("glm4-moe-blocks"), fp8=fp8) for fp8 in (False, True))
    poll, warnings = fetching.WeightSource.poll, []
    monkeypatch.setattr(fetching.log, "warning", lambda text, *parts: warnings.append(text % parts))
    source.store.push(earlier.state, lineage="earlier", config=earlier.config)

    def poll_then_publish(self):
        pulled = poll(self)
        if source.store.lineage == "earlier":
            source.store.push(source.state, lineage="later", config=source.config)
        return pulled

    monkeypatch.setattr(fetching.WeightSource, "poll", poll_then_publish)
    with source.listening() as address, start(address) as fetched:
        source.assert_is_the_model_of(fetched)
    assert any("waits for another" in warning for warning in warnings)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, repeat(0)])
def test_a_relay_passes_everything_on_and_downloads_it_once(tiny, tmp_path, rank):
    source = Source(tiny(), max_lora_rank=rank, max_model_len=100)
    size = sum(file.size for file in source.get().files) + (
        source.get().base[0].size if rank else size_of(source.state)
    )
    address = free_address()
    with (
        source.listening() as trainer,
        Command(tmp_path / "log", "relay", trainer, "--listen", address, XDG_CACHE_HOME=str(tmp_path)) as relay,
    ):
        relay.wait_for("Relaying")
        for machine in ("a", "b"):
            with fetched_model(ServeSettings(weights=address, cache_dir=str(tmp_path / machine))) as fetched:
                source.assert_is_the_model_of(fetched)
                assert (fetched.settings.max_lora_rank, fetched.settings.max_model_len) == (rank, 100)
    assert source.take_count() == size


def test_a_restart_reads_only_deltas_from_a_folder_that_has_them(tiny, start, tmp_path):
    source, url = Source(tiny()), str(tmp_path / "sync")
    publisher = FolderPublisher(url, 5, source.config, source.files, whole_every=10)

    def publish():
        publisher.publish(Version("run", source.store.get_version()), source.state["weights"])
        publisher.wait()

    with FolderOffer(url).writing(source.offer):
        publish()
    with start(url):
        pass
    for _ in range(2):
        source.step()
        publish()
    [whole] = (tmp_path / "sync").glob("global_step_0/actor/huggingface/*.safetensors")
    whole.write_bytes(whole.read_bytes()[:-1000] + bytes(1000))  # Whoever read this would get other weights.
    with start(url) as fetched, following(fetched):
        assert saved_in(tmp_path / "cache") == bits(source.state)[1]


@pytest.mark.parametrize("interruption", [None, "the deadline", "a version"])
def test_a_folders_follower_saves_one_whole_version_or_nothing(tiny, start, tmp_path, monkeypatch, interruption):
    monkeypatch.setattr(saved_weights, "SHARD_BYTES", 2**15)
    source, url = Source(tiny()), str(tmp_path / "sync")
    publisher = FolderPublisher(url, 5, source.config, source.files, whole_every=10)
    write, versions = saved_weights._write_safetensors, []

    def publish():
        publisher.publish(Version("run", len(versions)), source.state["weights"])
        publisher.wait()
        versions.append(bits(source.state)[1])
        source.step()

    def interrupted_write(file, tensors):
        monkeypatch.setattr(saved_weights, "_write_safetensors", write)
        write(file, tensors)
        if interruption == "the deadline":
            time.sleep(refreshing.CLOSING_SECONDS)
        elif interruption == "a version":
            publish()
            until(lambda: gate.version.number == 2)

    with FolderOffer(url).writing(source.offer):
        publish()
    with start(url) as fetched, following(fetched) as (_, gate):
        publish()
        until(lambda: gate.version.number == 1 and fetched._refresher._follower.is_copy_intact())
        monkeypatch.setattr(refreshing, "CLOSING_SECONDS", 0.2 if interruption == "the deadline" else 600)
        monkeypatch.setattr(saved_weights, "_write_safetensors", interrupted_write)
        fetched.close()
        assert saved_in(tmp_path / "cache") == versions[0 if interruption else 1]
        assert {file.suffix for file in (tmp_path / "cache").glob("weights-*/*")} == {".safetensors"}
        monkeypatch.setattr(refreshing, "CLOSING_SECONDS", 600)
    assert saved_in(tmp_path / "cache") == versions[-1]


def test_a_server_that_waits_for_anothers_download_can_be_stopped(tiny, start, tmp_path, monkeypatch):
    class Interrupted(ThreadPoolExecutor):
        def map(self, function, *inputs):
            until(self.submit(function, *(each[0] for each in inputs)).running)
            raise KeyboardInterrupt  # As the main thread does on a signal, while it waits for the downloads.

    source = Source(tiny(), max_lora_rank=4)
    monkeypatch.setattr(fetching, "ThreadPoolExecutor", Interrupted)
    with source.listening() as address, Cache(str(tmp_path / "cache")).entry(entry_of(source.get().base[0])):
        with pytest.raises(KeyboardInterrupt), start(address):
            pass
        assert source.take_count() == sum(map(len, source.files.values()))


def test_an_adapters_base_has_the_trainers_digest_and_is_downloaded_once(start, tmp_path):
    path = models.write_model(tmp_path / "sharded", max_shard_size="100kB")
    source = Source(path, max_lora_rank=4)
    with source.listening() as address:
        for expected in (sum(file.size for file in (*source.get().files, *source.get().base)), 0):
            with start(address) as fetched:
                source.assert_is_the_model_of(fetched)
                digests = [content_digest(each.shapes, each.read) for each in (fetched.folder, source.folder)]
                assert (digests[0], fetched.settings.max_lora_rank) == (digests[1], 4)
            assert source.take_count() == expected


def test_the_base_that_a_folder_lacks_comes_from_the_trainer(tiny, start, tmp_path):
    source, url = Source(tiny(), max_lora_rank=4), str(tmp_path / "sync")
    with FolderOffer(url).writing(LocalOffer("policy", source.get().settings, source.files)):
        with source.listening() as address, start(url, trainer=address) as fetched:
            source.assert_is_the_model_of(fetched)
            assert (fetched.settings.weights, fetched.settings.max_lora_rank) == (url, 4)
        with Server("127.0.0.1:0", {}) as without_offer:
            for trainer in (None, without_offer.address):
                with pytest.raises(UserError, match=r"weights\.write_base"), start(url, trainer=trainer):
                    pass


@pytest.mark.slow
def test_a_relay_takes_the_base_that_its_folder_lacks_from_the_trainer(tiny, start, tmp_path):
    source, url, address = Source(tiny(), max_lora_rank=4), str(tmp_path / "sync"), free_address()
    with FolderOffer(url).writing(LocalOffer("policy", source.get().settings, source.files)), source.listening() as at:
        flags = "--listen", address, "--trainer", at
        with Command(tmp_path / "log", "relay", url, *flags, XDG_CACHE_HOME=str(tmp_path)), start(address) as fetched:
            source.assert_is_the_model_of(fetched)


def test_the_downloaded_version_is_not_in_memory_while_vllm_starts(tiny, start, monkeypatch):
    source, arrays, replace = Source(tiny()), [], saved_weights.SavedWeights.replace

    def watching(self, tensors):
        arrays.extend(map(weakref.ref, tensors.values()))
        return replace(self, tensors)

    monkeypatch.setattr(saved_weights.SavedWeights, "replace", watching)
    with source.listening() as address, start(address):
        assert arrays
        assert all(array() is None for array in arrays)


def test_a_model_over_the_caches_limit_is_served_and_not_kept(tiny, start, tmp_path):
    source = Source(tiny())
    with source.listening() as address, start(address, cache_gigabytes=1e-4) as fetched:
        source.assert_is_the_model_of(fetched)
        with following(fetched) as (_, gate):
            source.step()
            until(lambda: gate.version.number == 1)
    assert sum(file.stat().st_size for file in (tmp_path / "cache").glob("*/*")) <= 1e5


def test_a_full_disk_stops_a_start_but_not_a_running_server(tiny, start, tmp_path, monkeypatch):
    source, full, warnings = Source(tiny()), SimpleNamespace(free=RESERVED_BYTES + 10_000), []
    monkeypatch.setattr(refreshing, "DUE_VERSIONS", 1)
    monkeypatch.setattr(refreshing.log, "warning", lambda *parts: warnings.append(parts))
    with source.listening() as address:
        with start(address) as fetched, following(fetched) as (_, gate):
            before = saved_in(tmp_path / "cache")
            monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
            source.step()
            until(lambda: warnings)
            source.step()
            until(lambda: gate.version.number == 2)
        with pytest.raises(UserError, match=r"is full.*--cache-dir"), start(address):
            pass
    assert saved_in(tmp_path / "cache") == before


@pytest.mark.parametrize("has_offer", [True, False])
def test_a_sync_folder_is_enough(tiny, start, tmp_path, has_offer):
    source = Source(tiny(), report_kept_tokens=True)
    url = str(tmp_path / "sync")
    with FolderOffer(url).writing(source.offer) if has_offer else nullcontext():
        publisher = FolderPublisher(url, 2, source.config, source.files)
        publisher.publish(Version("run", 0), source.state["weights"])
        publisher.wait()
    with start(url) as fetched:
        source.assert_is_the_model_of(fetched)
        assert fetched.settings.report_kept_tokens == has_offer


def test_a_plain_weight_service_is_enough_if_it_sends_a_config_and_a_tokenizer(tiny, start):
    source = Source(tiny())
    with serve_weights(source.store, "127.0.0.1:0") as server:
        with start(server.address) as fetched:
            source.assert_is_the_model_of(fetched)
        weights = source.state["weights"]
        for number, (tensors, options, message) in enumerate(
            [
                (weights, {}, "no config or no tokenizer"),
                (weights, {"adapter": Adapter({"r": 4}, "")}, "does not offer their base"),
                ({"w": np.zeros(2, "f4")}, {"config": source.config, "files": source.files}, "Missing"),
                ({"w": np.zeros(2, complex)}, {"config": source.config, "files": source.files}, "unsupported dtype"),
            ],
            1,
        ):
            source.store.push(state(number, **tensors), **options)
            with pytest.raises(UserError, match=message), start(server.address):
                pass


def test_the_folder_has_only_files_that_the_server_named(tiny, start, tmp_path):
    source = Source(tiny())
    config = json.dumps(source.config | {"auto_map": {"AutoConfig": "code.Config"}}).encode()
    names = ["../../outside", str(tmp_path / "outside"), "modeling_x.py", "model.safetensors"]
    files = source.files | dict.fromkeys(names, b"x") | {"config.json": config}
    source.offer = LocalOffer("a\nb", OfferedSettings(), files)
    source.config = json.loads(config)
    source.step()
    with source.listening() as address, start(address) as fetched:
        written = {file.name for file in fetched.folder.path.iterdir()}
        assert written == {*source.files, "model-0.safetensors", "model.safetensors.index.json"}
        assert ("auto_map" in fetched.folder.config, fetched.name) == (False, "ab")
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize(
    "variant", ["glm4-moe-blocks", *(repeat(name) for name in models.FOR_FP8 if name != "glm4-moe-blocks")]
)
def test_a_version_in_fp8_is_not_quantized_again(tiny, start, variant):
    source = Source(tiny(variant), fp8=True)
    with source.listening() as address, start(address) as fetched:
        source.assert_is_the_model_of(fetched)
        assert fetched.quantization is None
        assert fetched.settings.quantization == "fp8"  # Servers of two phases pair only if they agree on this.
        source.take_count()
        with following(fetched) as (engine, _):
            assert (source.take_count(), engine.load.called) == (0, False)


@pytest.mark.matrix
@pytest.mark.parametrize("variant", [*models.VARIANTS, *towers.OUTER])
def test_every_family_passes_the_trainers_check_and_needs_no_second_download(tiny, start, tmp_path, variant):
    if variant in towers.OUTER:
        text = next(name for name, (family, _) in models.VARIANTS.items() if family == variant)
        source = Source(towers.with_tower(tiny(text), tmp_path / "model"))
    else:
        source = Source(tiny(variant))
    with source.listening() as address, start(address) as fetched:
        source.assert_is_the_model_of(fetched)
        assert source.take_count() == size_of(source.state) + sum(map(len, source.files.values()))
        with following(fetched):
            assert source.take_count() == 0


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("name", ["mimo", repeat("deepseek-v3"), repeat("qwen3.5-moe-nested")])
def test_a_drafter_gets_its_layer_whether_or_not_that_is_trained(
    with_multi_token, start, monkeypatch, name, is_trained
):
    monkeypatch.setattr(merging, "visible_gpus", lambda: ["0"])
    path = with_multi_token(name)
    source = Source(path, multi_token=is_trained, speculative_tokens=2)
    with source.listening() as address:
        for is_restart in (False, True):
            with start(address) as fetched, prepared(fetched.folder, None, False, drafts=True) as model:
                assert fetched.settings.speculative_tokens == 2
                found, wanted = (weights_in(each.with_multi_token()) for each in (model, ModelFolder(path)))
                assert bits(state(0, **found)) == bits(state(0, **wanted))
                with following(fetched):
                    assert (source.take_count() == 0) == is_restart


def test_a_server_whose_memory_is_too_small_for_the_runs_samples_does_not_start(tiny, start):
    with Source(tiny(), least_context=100).listening() as address:
        with start(address) as fetched:
            fetched.check_context(100)
            with pytest.raises(UserError, match=r"only 99 tokens.*max_total_tokens is 100"):
                fetched.check_context(99)
        with start(address, max_model_len=50) as fetched:
            fetched.check_context(50)


def test_what_a_killed_save_had_staged_is_removed_before_it_takes_anything_elses_room(tmp_path):
    (tmp_path / "3.staged").write_bytes(b"x")
    saved_weights.SavedWeights(Cache(str(tmp_path)), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_users_flags_outrank_the_sources_settings():
    offered = OfferedSettings(max_lora_rank=8, max_model_len=64, float32=True, omit_routed_experts=True, drain=True)
    offered.report_kept_tokens, offered.speculative_tokens = True, 2
    taken = merging.with_offered(ServeSettings(), offered)
    assert (taken.max_lora_rank, taken.max_model_len, taken.drain, taken.report_kept_tokens) == (8, 64, True, True)
    assert taken.engine_args == {"dtype": "float32", "enable_return_routed_experts": False}
    assert taken.speculative_tokens == 0  # This machine has no GPU.
    own = ServeSettings(max_lora_rank=16, drain=False, engine_args={"dtype": "bfloat16", "seed": 1})
    mixed = merging.with_offered(own, offered)
    assert (mixed.max_lora_rank, mixed.max_model_len, mixed.drain) == (16, 64, False)
    assert mixed.engine_args == {"dtype": "bfloat16", "seed": 1, "enable_return_routed_experts": False}
    with pytest.raises(UserError, match="the source's max_lora_rank"):
        merging.with_offered(ServeSettings(), OfferedSettings(max_lora_rank=10**6))
