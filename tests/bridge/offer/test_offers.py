"""An offer's way from a trainer's disk into a cache: directly, through a folder, and through a relay."""

import errno
import hashlib
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from bridge.errors import UserError
from bridge.net.rpc import Server
from bridge.offer import cache as cache_module
from bridge.offer.cache import Cache, entry_of
from bridge.offer.folder import FolderOffer
from bridge.offer.local import LocalOffer
from bridge.offer.relaying import RelayedOffer, open_offer
from bridge.offer.service import OfferService
from bridge.offer.source import checked
from bridge.v1.offer_pb2 import Offer, OfferedFile, OfferedSettings
from tests.support.link import Link, patiently

MB = 2**20
FILES = {"config.json": b"{}", "merges.txt": b""}


class Counting(LocalOffer):
    sent = 0

    def read(self, sha256, offset):
        for chunk in super().read(sha256, offset):
            self.sent += len(chunk)
            yield chunk


def offer_of(folder, *sizes):
    base = [folder / f"shard-{number}" for number in range(len(sizes))]
    for path, size in zip(base, sizes, strict=True):
        path.write_bytes(os.urandom(size))
    return Counting("model", OfferedSettings(max_lora_rank=4), FILES, base)


@contextmanager
def served(source):
    with Server("127.0.0.1:0", OfferService(source).as_services()) as server:
        yield server.address


def fetch(cache, source, file):
    with cache.file(source, file) as path:
        return path.read_bytes()


@pytest.fixture
def cache(tmp_path):
    return Cache(str(tmp_path / "cache"))


@pytest.mark.parametrize("way", ["service", "folder", "bucket", "relay", "relay of a folder"])
def test_every_file_arrives_and_is_downloaded_once(tmp_path, cache, way):
    local = offer_of(tmp_path, 3 * MB + 5, 7)
    with ExitStack() as stack:
        if way in ("service", "relay"):
            source = stack.enter_context(served(local))
        else:
            source = f"memory://{tmp_path.name}" if way == "bucket" else str(tmp_path / "sync")
            with FolderOffer(source).writing(local):
                pass
        if "relay" in way:
            relay = stack.enter_context(closing(RelayedOffer(source, Cache(str(tmp_path / "relay")))))
            source = stack.enter_context(served(relay))
        client = stack.enter_context(closing(open_offer(source)))
        offer = client.get()
        assert offer.settings.max_lora_rank == 4
        assert [file.sha256 for file in offer.base] == [hashlib.sha256(p.read_bytes()).hexdigest() for p in local.base]
        for each in (cache, Cache(str(tmp_path / "other")) if "relay" in way else cache):
            assert {file.name: fetch(each, client, file) for file in offer.files} == FILES
            assert [fetch(each, client, file) for file in offer.base] == [path.read_bytes() for path in local.base]
    is_linked = "folder" in way
    assert local.sent == 2 + (0 if is_linked else 3 * MB + 12)


def test_a_base_is_read_from_disk_and_never_held_in_memory(tmp_path):
    local = offer_of(tmp_path, 24 * MB)
    tracemalloc.start()
    try:
        size = sum(map(len, local.read(local.get().base[0].sha256, 0)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 24 * MB
    assert peak < 4 * MB


def test_a_download_that_is_cut_goes_on_where_it_stopped(tmp_path, cache):
    local = offer_of(tmp_path, 8 * MB)
    [file] = local.get().base
    with served(local) as address, Link(address) as link, closing(open_offer(link.address)) as client:
        link.allowance = 5.5 * MB
        with pytest.raises(ConnectionError):
            fetch(cache, client, file)
        missing = cache.missing_bytes(file)
    assert 0 < missing < file.size
    again = Counting("model", OfferedSettings(), FILES, local.base)  # The trainer has restarted too.
    with served(again) as address, closing(open_offer(address)) as client:
        assert fetch(cache, client, file) == local.base[0].read_bytes()
    assert again.sent == missing


@pytest.mark.parametrize("damaged", [b"wrong", b"x" * 100, b"x" * 200])
def test_a_damaged_file_in_the_cache_is_downloaded_again(tmp_path, cache, damaged):
    local = offer_of(tmp_path, 100)
    [file] = local.get().base
    with cache.file(local, file) as path:
        path.write_bytes(damaged)
    assert fetch(cache, local, file) == local.base[0].read_bytes()


@pytest.mark.parametrize("size", [0, 100, 3 * MB])
def test_a_file_that_differs_from_its_description_is_refused_and_not_kept(tmp_path, cache, size):
    local = offer_of(tmp_path, 100)
    [file] = local.get().base
    local.base[0].write_bytes(b"x" * size)
    with pytest.raises(UserError, match="base does not match its digest"):
        fetch(cache, local, file)
    assert cache.missing_bytes(file) == 100
    assert local.sent <= MB


def test_a_base_that_was_deleted_is_reported_to_the_client(tmp_path):
    local = offer_of(tmp_path, 100)
    local.base[0].unlink()
    with served(local) as address, closing(open_offer(address)) as client, pytest.raises(UserError, match="shard-0"):
        client.get()


def test_only_offered_files_can_be_read(tmp_path):
    local = offer_of(tmp_path, 100)
    with served(local) as address, closing(open_offer(address)) as client:
        with pytest.raises(ConnectionError, match="no longer offered"):
            list(client.read(str(local.base[0]), 0))
        assert list(client.read(client.get().base[0].sha256, 2**63 + 1)) == []


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        (Offer(base=[OfferedFile(sha256="../outside")]), "not a SHA-256"),
        (Offer(files=[OfferedFile(sha256="a" * 64, size=2**30)]), "over the limit"),
        (Offer(base=[OfferedFile(sha256="a" * 64)] * 5000), "5000 files"),
    ],
)
def test_a_malformed_offer_is_refused(offer, message):
    with pytest.raises(UserError, match=message):
        checked(offer, "source")


def test_servers_that_share_a_cache_download_a_file_once(tmp_path, cache):
    local = offer_of(tmp_path, 4 * MB)
    [file] = local.get().base
    with ThreadPoolExecutor(4) as threads:
        copies = list(threads.map(lambda _: fetch(Cache(str(cache.folder)), local, file), range(4)))
    assert copies == [local.base[0].read_bytes()] * 4
    assert local.sent == 4 * MB


def test_the_cache_drops_what_was_used_least_recently_and_nothing_that_is_locked_or_foreign(tmp_path):
    cache = Cache(str(tmp_path / "cache"), gigabytes=3500e-9)
    local = offer_of(tmp_path, 1000, 1000, 1000)
    files = local.get().base
    for age, file in enumerate(files):
        fetch(cache, local, file)
        os.utime(cache.folder / entry_of(file), (age, age))
    (cache.folder / "file-of-mine").mkdir()
    fetch(cache, local, files[0])
    cache.make_room(1000)
    assert [cache.missing_bytes(file) for file in files] == [0, 1000, 0]
    with cache.entry(entry_of(files[2])):
        cache.make_room(3500)
    assert [cache.missing_bytes(file) for file in files] == [1000, 1000, 0]
    assert (cache.folder / "file-of-mine").exists()


def test_a_users_folders_with_similar_names_are_neither_removed_nor_waited_for(tmp_path, monkeypatch):
    identifier = "123e4567-e89b-42d3-a456-426614174000"
    names = ["private-models", f"private-{identifier}", f"weights-{identifier}", f"weights-{'a' * 40}"]
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(b"mine")
    cache = Cache(str(tmp_path), gigabytes=0)
    cache.trim()
    assert {file.parent.name for file in tmp_path.glob("*/model.safetensors")} == set(names)
    monkeypatch.setattr(cache_module, "time", SimpleNamespace(sleep=lambda _: pytest.fail("It waits.")))
    with pytest.raises(UserError, match="is full"):
        cache.make_room(2**62)


def test_the_private_folder_of_a_dead_server_is_removed_and_that_of_a_live_one_is_not(cache):
    with cache.private_folder() as live:
        dead = cache.folder / f"private-{'0' * 32}"
        dead.mkdir()
        cache.trim()
        assert (live.exists(), dead.exists()) == (True, False)
    assert list(cache.folder.iterdir()) == []


def test_a_full_disk_costs_old_entries_only_if_that_makes_enough_room(tmp_path, cache, monkeypatch):
    local = offer_of(tmp_path, 1000)
    [file] = local.get().base
    fetch(cache, local, file)
    usage = lambda _: SimpleNamespace(free=cache_module.RESERVED_BYTES + 100 + cache.missing_bytes(file))  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", usage)
    with pytest.raises(UserError, match=r"is full.*--cache-dir"):
        cache.make_room(1101)
    assert cache.missing_bytes(file) == 0
    cache.make_room(1100)
    assert cache.missing_bytes(file) == 1000


def test_a_disk_that_fills_during_a_write_is_named(cache):
    with pytest.raises(UserError, match=f"{cache.folder} is full"), cache.entry(f"file-{'0' * 64}"):
        Path("/dev/full").write_bytes(b"x")


def test_a_folder_says_whether_to_wait_for_an_offer_or_to_do_without(tmp_path):
    folder = FolderOffer(str(tmp_path / "sync"))
    with pytest.raises(ConnectionError, match="does not hold a model yet"):
        folder.get()
    (tmp_path / "sync" / "global_step_1").mkdir(parents=True)
    assert folder.get() is None
    (tmp_path / "sync" / "tandem_model").mkdir()
    index = tmp_path / "sync" / "tandem_model" / "offer.json"
    index.touch()
    with pytest.raises(ConnectionError, match="has not finished"):
        folder.get()
    index.write_text('{"name": "m", "a_later_field": 1}')
    assert folder.get() == Offer(name="m")
    index.write_text('{"name"')
    with pytest.raises(UserError, match="is damaged"):
        folder.get()


def test_a_restarted_trainer_writes_its_base_only_if_it_has_changed(tmp_path):
    url = f"memory://{tmp_path.name}"
    local = offer_of(tmp_path, 1000)
    for _ in range(2):
        with FolderOffer(url).writing(local):
            pass
    assert local.sent == 1000 + 2 * 2
    other = offer_of(tmp_path, 500)
    with FolderOffer(url).writing(other):
        pass
    names = {Path(path).name for path in fsspec.filesystem("memory").find(url)}
    assert names == {"offer.json", *(file.sha256 for file in (*other.get().files, *other.get().base))}


def test_a_base_that_does_not_fit_the_folder_is_removed_and_the_run_goes_on(tmp_path, caplog, monkeypatch):
    def read(*_):
        yield b"x"
        raise OSError(errno.ENOSPC, "No space left on device")

    local = offer_of(tmp_path, 1000)
    monkeypatch.setattr(local, "read", read)
    monkeypatch.setattr("bridge.offer.folder.log.handlers", [caplog.handler])
    with FolderOffer(str(tmp_path / "sync")).writing(local):
        pass
    assert "need MODEL: [Errno 28]" in caplog.text
    assert list((tmp_path / "sync" / "tandem_model").iterdir()) == []


def test_a_server_and_the_relays_before_it_may_share_a_cache(tmp_path, cache, monkeypatch):
    lock = Cache._lock

    def impatient_lock(self, entry):  # A deadlock then fails the test, and does not hang it.
        made = lock(self, entry)
        made.timeout = 5
        return made

    monkeypatch.setattr(Cache, "_lock", impatient_lock)
    source = offer_of(tmp_path, 1000)
    with ExitStack() as stack:
        for _ in range(2):
            source = stack.enter_context(closing(RelayedOffer(stack.enter_context(served(source)), cache)))
        client = stack.enter_context(closing(open_offer(stack.enter_context(served(source)))))
        assert fetch(cache, client, client.get().base[0]) == (tmp_path / "shard-0").read_bytes()


def test_a_relay_keeps_offering_while_its_source_is_down(tmp_path, cache):
    local = offer_of(tmp_path, 1000)
    with served(local) as address, Link(address) as link, closing(RelayedOffer(link.address, cache)) as relay:
        link.go_down()
        with pytest.raises(ConnectionError):
            relay.get()
        link.down = False
        [file] = patiently(relay.get).base
        content = b"".join(relay.read(file.sha256, 0))
        link.go_down()
        assert relay.get() == local.get()
        assert b"".join(relay.read(file.sha256, 10)) == content[10:]


def test_a_source_without_the_service_has_no_offer_and_neither_has_its_relay(cache):
    with (
        Server("127.0.0.1:0", {}) as old,
        closing(RelayedOffer(old.address, cache)) as relay,
        served(relay) as address,
        closing(open_offer(address)) as client,
    ):
        assert client.get() is None


def test_a_wrong_token_is_final(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", "right")
    with served(offer_of(tmp_path)) as address, closing(open_offer(address)) as client:
        monkeypatch.setenv("TANDEM_TOKEN", "wrong")
        with pytest.raises(UserError, match="TANDEM_TOKEN"):
            client.get()
