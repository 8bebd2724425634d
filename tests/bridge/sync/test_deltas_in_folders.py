"""A sync folder with `weights.whole_every` above 1."""

import json
import uuid
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from bridge import WeightStore, serve_weights
from bridge.errors import UserError
from bridge.hf import untrained
from bridge.hf.adapter import Adapter, peft_config
from bridge.hf.fp8 import FP8
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.sync import folder_client, whole_model
from bridge.sync.mirror import mirror
from bridge.sync.publisher import FolderPublisher
from bridge.sync.weight_source import WeightSource
from bridge.transfer.shards import Shards
from bridge.versions import Version
from tandem.config import RunConfig, validate
from tests.bridge.convert.test_exports import MTP, with_further_layer
from tests.support import models
from tests.support.folder_run import CONFIG, FILES, MODEL, Run, bits
from tests.support.states import nudged, random_state, size_of, state


def copy_of(weights):
    return {name: array.copy() for name, array in weights.items()}


@pytest.fixture(params=["local", "url"])
def url(request, tmp_path):
    return str(tmp_path / "sync") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def whole_reads(monkeypatch):
    """The name of every tensor that is read from a whole model."""
    names, read = [], ModelFolder.read
    monkeypatch.setattr(ModelFolder, "read", lambda folder, name: names.append(name) or read(folder, name))
    return names


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reader_reads_one_whole_version_and_then_only_deltas(url, whole_reads, in_place):
    run, source = Run(url), WeightSource(url, in_place=in_place)
    run.publish(0)
    first = source.pull()
    assert (run.number_of(first), first.changed) == (0, None)
    for number in range(1, 10):
        before = run.weights
        run.publish(number)
        assert run.number_of(pulled := source.pull()) == number
        assert source.pull() is None
        for name, array in run.weights.items():
            assert pulled.changed[name].tolist() == np.flatnonzero(array.view("u2") != before[name].view("u2")).tolist()
    assert bits(first.weights) == bits(run.weights if in_place else run.published[first.version])
    assert sorted(whole_reads) == sorted(run.weights)
    assert source.client.bytes_received < 9 * 0.03 * size_of(state(0, **run.weights))
    assert FILES.items() <= source.files().items()
    assert source.client.config["model_type"] == "any"


def test_pruning_keeps_what_the_kept_versions_need_and_a_late_reader_always_joins(url):
    run, kept = Run(url, whole_every=4, keep=2), []
    for number in range(10):
        run.publish(number)
        kept.append(run.having("tandem.json")[0])
        assert run.number_of(WeightSource(url).pull()) == number
    assert kept == [0, 0, 0, 0, 0, 4, 4, 4, 4, 8]
    assert (run.having("config.json"), run.having("delta.bin")) == ([8], [8, 9])


def test_with_the_default_every_version_is_whole_and_in_format_1(tmp_path):
    run = Run(tmp_path, whole_every=1)
    run.publish(0, 1, 2)
    assert (run.having("config.json"), run.having("delta.bin")) == ([1, 2], [])
    expected = f'{{"format_version": 1, "lineage": "{run.lineage}", "version": 2}}\n'
    assert run.fs.read_text(run.path(2, "tandem.json")) == expected


def test_skipped_numbers_break_no_chain_and_put_off_no_whole_version(url):
    run, source = Run(url, keep=10), WeightSource(url)
    for number in (1, 3, 5, 6, 13, 15):
        run.publish(number)
        assert run.number_of(source.pull()) == run.number_of(WeightSource(url).pull()) == number
    assert run.having("config.json") == [1, 5, 13]


def test_a_reader_whose_deltas_were_pruned_starts_again_from_a_whole_version(url):
    run, source = Run(url, keep=1), WeightSource(url, in_place=True)
    run.publish(0, 1)
    source.pull()
    run.publish(2, 3, 4, 5)
    assert run.number_of(source.pull()) == 5


def test_a_reader_whose_whole_version_is_pruned_while_it_reads_gets_the_next_one(url, monkeypatch):
    run, read_companions = Run(url, keep=1), whole_model.read_companions
    run.publish(0, 1, 2)

    def be_slow(path):
        monkeypatch.undo()
        run.publish(3, 4, 5)
        return read_companions(path)

    monkeypatch.setattr(whole_model, "read_companions", be_slow)
    assert run.number_of(WeightSource(url).pull()) == 5


def test_held_weights_of_any_kept_version_spare_the_whole_one(url, whole_reads):
    run = Run(url)
    run.publish(0, 1, 2, 3)
    for weights in run.published.values():
        source = WeightSource(url, copy_of(weights), in_place=True)
        assert run.number_of(source.pull()) == 3
        assert (source.client.config["model_type"], source.files()["tokenizer.json"]) == ("any", b"{}")
    assert not whole_reads
    assert run.number_of(WeightSource(url, random_state(9, size=2**13)["weights"]).pull()) == 3


@pytest.mark.parametrize(("number", "whole_every"), [(2, 4), (3, 4), (4, 4), (2, 1), (4, 1)])
def test_a_resumed_or_rolled_back_trainer_starts_with_a_whole_version(url, number, whole_every):
    run, source = Run(url), WeightSource(url, in_place=True)
    run.publish(0, 1, 2, 3)
    source.pull()
    run.restart(whole_every=whole_every, config={"model_type": "changed"})
    run.publish(number)
    assert (run.having("config.json"), run.having("tandem.json")[-1]) == ([0, number], number)
    assert (run.number_of(source.pull()), source.client.config["model_type"]) == (number, "changed")
    run.publish(number + 1)
    assert (run.number_of(source.pull()), run.having("tandem.json")) == (number + 1, [number, number + 1])


def test_a_reader_leaves_an_abandoned_version_whose_number_is_being_written_again(url):
    run, source = Run(url), WeightSource(url)
    run.publish(0, 1, 2)
    source.pull()
    run.restart()
    run.publish(1, 2)
    run.fs.rm_file(run.path(2, "delta.bin"))  # It has not been uploaded yet.
    assert run.number_of(source.pull()) == 1


def test_the_setting_needs_a_folder():
    with pytest.raises(UserError, match=r"whole_every has no effect without weights\.folder"):
        validate(RunConfig, {"model": {"path": "any"}, "weights": {"whole_every": 2}})


def test_large_changes_are_written_whole_and_a_chain_never_outgrows_the_model(tmp_path):
    run, source = Run(tmp_path, whole_every=100, keep=100), WeightSource(str(tmp_path))
    run.publish(0, 1, share=1)
    assert (run.having("config.json"), run.having("delta.bin")) == ([0, 1], [])
    for number in range(2, 14):
        run.publish(number, share=0.4)
        assert run.number_of(source.pull()) == run.number_of(WeightSource(run.url).pull()) == number
    _, _, next_whole, *_ = run.having("config.json")
    sizes = [run.fs.size(run.path(number, "delta.bin")) for number in range(2, next_whole + 1)]
    assert sum(sizes[:-1]) <= size_of(state(0, **run.weights)) < sum(sizes)


def test_a_delta_may_hold_nothing_or_whole_entries_and_a_new_layout_is_written_whole(url):
    large = np.zeros((3, 2**20), FP8)  # Next to it, a tensor that changes everywhere is small.
    run = Run(url, whole_every=100, weights={"large": np.tile(large, (2, 1)), "scales": np.ones(99, "f4")})
    source = WeightSource(url, in_place=True)
    for number, scales in enumerate([1, 1, 2.1, 3.3, 1]):
        run.weights = run.weights | {"scales": np.full(99, scales, "f4")}
        run.publish(number, share=0 if number < 2 else 0.001)
        assert run.number_of(source.pull()) == run.number_of(WeightSource(url).pull()) == number
    run.weights = run.weights | {"scales": np.ones(98, "f4")}
    run.publish(5)
    assert (run.number_of(source.pull()), run.having("config.json")) == (5, [0, 5])


def flip(run, path, offset=-1):
    content = bytearray(run.fs.cat_file(path))
    content[offset] ^= 1
    run.fs.pipe_file(path, bytes(content))


def edit_marker(run, number, change):
    marker = json.loads(run.fs.cat_file(run.path(number, "tandem.json")))
    change(marker)
    run.fs.pipe_file(run.path(number, "tandem.json"), json.dumps(marker).encode())


def with_a_valid_checksum(run, offset):
    flip(run, run.path(2, "delta.bin"), offset)
    checksum = xxh3_128_hexdigest(run.fs.cat_file(run.path(2, "delta.bin")))
    edit_marker(run, 2, lambda marker: marker["delta"].update(checksum=checksum))


def copy_from_step_1(run, *names):
    for name in names:
        run.fs.pipe_file(run.path(2, name), run.fs.cat_file(run.path(1, name)))


DAMAGE = {
    "no delta": lambda run: run.fs.rm_file(run.path(2, "delta.bin")),
    "no marker": lambda run: run.fs.rm_file(run.path(2, "tandem.json")),
    "no step": lambda run: run.fs.rm(f"{run.root}/global_step_2", recursive=True),
    "an empty delta": lambda run: run.fs.pipe_file(run.path(2, "delta.bin"), b""),
    "an empty marker": lambda run: run.fs.pipe_file(run.path(2, "tandem.json"), b""),
    "a flipped bit": lambda run: flip(run, run.path(2, "delta.bin"), 100),
    "a wrong patch": lambda run: with_a_valid_checksum(run, 100),
    "a wrong length": lambda run: with_a_valid_checksum(run, 8),
    "another delta": lambda run: copy_from_step_1(run, "delta.bin"),
    "another step": lambda run: copy_from_step_1(run, "delta.bin", "tandem.json"),
    "its own base": lambda run: edit_marker(run, 2, lambda marker: marker["delta"].update(base_version=2)),
    "a huge size": lambda run: edit_marker(run, 2, lambda marker: marker["delta"].update(size=2**60)),
    "another digest": lambda run: edit_marker(run, 2, lambda marker: marker.update(digest="00" * 16)),
    "format 1": lambda run: edit_marker(run, 2, lambda marker: marker.update(format_version=1, delta=None)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_delta_stops_readers_before_it_until_the_next_whole_version(url, damage, caplog):
    run, follower = Run(url, keep=10), WeightSource(url, in_place=True)
    run.publish(0, 1)
    held = follower.pull()
    run.publish(2, 3)
    DAMAGE[damage](run)
    assert (follower.pull(), run.number_of(held), follower.client.commits) == (None, 1, 0)
    assert "Waiting for" in caplog.text
    assert run.number_of(WeightSource(url).pull()) == 1
    run.publish(4)
    assert run.number_of(follower.pull()) == run.number_of(WeightSource(url).pull()) == 4


def test_a_delta_that_is_put_back_is_read(url, monkeypatch):
    monkeypatch.setattr(folder_client, "RETRY_SECONDS", 0)
    run, source = Run(url), WeightSource(url, in_place=True)
    run.publish(0, 1, 2)
    flip(run, run.path(1, "delta.bin"))
    assert run.number_of(source.pull()) == 0
    flip(run, run.path(1, "delta.bin"))
    assert run.number_of(source.pull()) == 2


@pytest.mark.parametrize(("number", "name"), [(1, "delta.bin"), (0, "model.safetensors")])
def test_the_trainer_writes_a_whole_version_as_soon_as_its_chain_lacks_a_file(url, number, name):
    run = Run(url, whole_every=100)
    run.publish(0, 1)
    run.fs.rm_file(run.path(number, name))
    run.publish(2)
    assert run.number_of(WeightSource(url).pull()) == 2


def test_a_damaged_whole_version_is_not_loaded(url, caplog):
    run = Run(url)
    run.publish(0, 1)
    flip(run, run.path(0, "model.safetensors"))
    assert WeightSource(url).pull() is None
    assert "do not match their digest" in caplog.text


def test_held_weights_that_were_altered_are_replaced_from_a_whole_version(url):
    run, source = Run(url), WeightSource(url, in_place=True)
    run.publish(0)
    source.pull().weights["t1"].view("u2")[5] += 1
    run.publish(1)
    assert run.number_of(source.pull()) == 1


def test_a_later_format_is_refused_by_name(tmp_path, caplog):
    run = Run(tmp_path)
    run.publish(0)
    edit_marker(run, 0, lambda marker: marker.update(format_version=3))
    assert WeightSource(run.url).pull() is None
    assert "format 3, which needs a newer release" in caplog.text


def test_after_a_failed_write_the_next_version_is_whole(monkeypatch):
    run = Run(f"memory://{uuid.uuid4().hex}", whole_every=100)
    run.publish(0, 1)
    with monkeypatch.context() as full, pytest.raises(UserError, match="Cannot write a version"):  # noqa: PT012
        full.setattr(run.fs, "put_file", lambda *_: 1 / 0)
        run.publish(2)
    run.publish(3)
    assert (run.number_of(WeightSource(run.url).pull()), run.having("config.json")) == (3, [0, 3])


def test_an_adapter_keeps_its_config_and_base_through_deltas(url):
    adapter = Adapter(peft_config("base", 2, 4, ["q_proj"]), "ab" * 16)
    run = Run(url, adapter=adapter)
    run.publish(0, 1, 2)
    source = WeightSource(url)
    assert (run.number_of(source.pull()), source.client.adapter) == (2, adapter)
    run.publish(3, 4, 5)
    assert (run.number_of(source.pull()), source.client.adapter) == (5, adapter)
    assert (run.having("adapter_config.json"), run.having("tandem.json")) == ([4], [4, 5])


def test_a_pull_has_the_untrained_tensors_and_a_second_one_reads_only_deltas(tiny, tmp_path):
    model = ModelFolder(with_further_layer(tiny("glm4-moe"), tmp_path / "model"))
    trained = {name: array for name, array in models.weights_of(model.path).items() if not name.startswith(MTP)}
    others = {name: array for name, array in models.weights_of(model.path).items() if name.startswith(MTP)}
    about = {"config": model.config, "files": read_companions(model.path), "untrained": untrained.of_folder(model)}
    run = Run(tmp_path / "sync", weights=trained, **about)
    run.publish(0, 1)
    mirror(run.url, tmp_path / "pulled", follow=False)
    assert bits(models.weights_of(tmp_path / "pulled")) == bits(run.weights | others)
    run.publish(2, 3)
    (tmp_path / "sync/global_step_0" / MODEL / "model.safetensors").write_bytes(b"")
    mirror(run.url, tmp_path / "pulled", follow=False)
    assert bits(models.weights_of(tmp_path / "pulled")) == bits(run.weights | others)
    assert json.loads((tmp_path / "pulled/tandem.json").read_text())["format_version"] == 1


def test_damaged_untrained_tensors_are_not_pulled(tiny, tmp_path):
    model = ModelFolder(with_further_layer(tiny("glm4-moe"), tmp_path / "model"))
    trained = {name: model.read(name) for name in model.shapes}
    run = Run(tmp_path / "sync", weights=trained, config=model.config, untrained=untrained.of_folder(model))
    run.publish(0)
    tensor, *_ = ModelFolder(run.path(0, "")).untrained.values()
    flip(run, str(tensor.file), tensor.start)
    assert run.number_of(WeightSource(run.url).pull()) == 0
    with pytest.raises(UserError):
        mirror(run.url, tmp_path / "pulled", follow=False)


def test_a_delta_has_the_patches_of_every_host_and_moves_no_whole_tensor(tmp_path):
    stores = [WeightStore() for _ in range(3)]
    parts = [
        state(0, **{name: random_state(ord(name), 1, 2**16)["weights"]["t0"] for name in names})
        for names in ("ad", "c", "be")
    ]
    cache, source = stores[0].version_cache(), WeightSource(str(tmp_path))
    with ExitStack() as stack:
        others = [stack.enter_context(serve_weights(store, "127.0.0.1:0")).address for store in stores[1:]]
        shards = stack.enter_context(closing(Shards(others)))
        cache.remote_entries = shards.entries
        publisher = stack.enter_context(closing(FolderPublisher(str(tmp_path), 9, CONFIG, {}, whole_every=3)))
        for number in range(5):
            for store, part in zip(stores, parts, strict=True):
                store.push(part, lineage="run")
            publisher.publish_from(Version("run", number), cache, shards)
            publisher.wait()
            expected = {name: array for part in parts for name, array in part["weights"].items()}
            assert bits(source.pull().weights) == bits(WeightSource(str(tmp_path)).pull().weights) == bits(expected)
            parts = [nudged(part) for part in parts]
    assert 0 < source.client.bytes_received < 4 * 0.02 * sum(map(size_of, parts))


EVENTS = st.one_of(
    st.tuples(st.just("publish"), st.integers(1, 3), st.sampled_from([0, 0.01, 0.4, 1])),
    st.tuples(st.just("restart"), st.integers(0, 4), st.integers(1, 5)),
    st.tuples(st.just("pull"), st.booleans(), st.none()),
)


@pytest.mark.matrix
@given(keep=st.integers(1, 3), events=st.lists(EVENTS, min_size=5, max_size=25))
def test_after_any_history_a_reader_gets_the_newest_version(keep, events):
    run = Run(f"memory://{uuid.uuid4().hex}", keep=keep)
    follower, number = WeightSource(run.url, in_place=True), 0
    run.publish(0)
    held = follower.pull()
    for event, first, second in events:
        if event == "publish":
            run.publish(number := number + first, share=second)
        elif event == "restart":
            run.restart(whole_every=second)
            run.publish(number := max(0, number - first))
        else:
            pulled = (held := follower.pull() or held) if first else WeightSource(run.url).pull()
            assert (pulled.version.lineage, run.number_of(pulled)) == (run.lineage, number)
    run.fs.rm(run.root, recursive=True)
