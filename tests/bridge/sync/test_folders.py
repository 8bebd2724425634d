import os
import shutil
import subprocess
import uuid
from pathlib import Path
from unittest.mock import Mock

import fsspec
import numpy as np
import pytest
from safetensors.numpy import save

from bridge.errors import UserError
from bridge.hf import model_folder
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.sync import folder_client
from bridge.sync.publisher import FolderPublisher
from bridge.sync.weight_source import WeightSource
from bridge.versions import Version
from tests.support import models
from tests.support.states import bits, state

MODEL = "actor/huggingface"


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(folder_client, "UNCHANGED_SECONDS", 0.01)


@pytest.fixture(params=["local", "url"])
def url(request, tmp_path):
    return str(tmp_path / "sync") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def publisher(tiny, url):
    publisher = FolderPublisher(url, 2, ModelFolder(tiny()).config, read_companions(tiny()))

    def publish(number, lineage="first"):
        publisher.publish(Version(lineage, number), models.weights_of(tiny(), number))
        publisher.wait()

    yield publish
    publisher.close()


def steps_in(url):
    fs, root = fsspec.url_to_fs(url)
    return sorted(path.rpartition("/")[2] for path in fs.ls(root, detail=False))


def assert_holds(pulled, number, weights):
    assert bits(state(pulled.version.number, **pulled.weights)) == bits(state(number, **weights))


def test_a_reader_follows_the_newest_version_and_the_last_few_are_kept(tiny, url, publisher):
    source = WeightSource(url)
    assert source.pull() is None
    for number in (8, 9, 10):
        publisher(number)
        assert_holds(pulled := source.pull(), number, models.weights_of(tiny(), number))
        assert (pulled.version.lineage, source.pull()) == ("first", None)
    assert source.files()["tokenizer.json"] == (tiny() / "tokenizer.json").read_bytes()
    assert steps_in(url) == ["global_step_10", "global_step_9"]


@pytest.mark.parametrize("restart", [4, 6])
def test_after_a_restart_abandoned_versions_go_and_a_reader_rewinds(url, publisher, restart):
    source = WeightSource(url)
    publisher(5), publisher(6), source.pull()
    publisher(restart, "second")
    assert source.pull().version == Version("second", restart)
    assert steps_in(url)[-1] == f"global_step_{restart}"


def test_a_version_is_invisible_until_it_is_whole(url, publisher, monkeypatch):
    seen, write_text = [], Path.write_text

    def look_before_each_write(path, text):
        seen.append(WeightSource(url).pull())
        assert not url.startswith("/") or "global_step_1" not in steps_in(url)
        return write_text(path, text)

    monkeypatch.setattr("pathlib.Path.write_text", look_before_each_write)
    publisher(1)
    assert seen == [None] * 3  # Before the marker, the index and the config, which follows the shards.
    assert WeightSource(url).pull().version.number == 1


def test_a_published_folder_loads_in_transformers(tiny, tmp_path):
    publisher, weights = FolderPublisher(str(tmp_path), 1, ModelFolder(tiny()).config, {}), models.weights_of(tiny(), 1)
    publisher.publish(Version("any", 3), weights)
    publisher.close()
    ours, theirs = models.reference(tmp_path / "global_step_3" / MODEL), models.reference(tiny(), weights)
    np.testing.assert_array_equal(models.logits(ours, range(64)), models.logits(theirs, range(64)))


def test_a_folder_with_the_checkpoints_of_another_program_is_not_published_to(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path / "global_step_7" / MODEL)
    with pytest.raises(UserError, match=r"did not write .*global_step_7"):
        FolderPublisher(str(tmp_path), 1, {}, {})


def test_a_version_that_cannot_be_written_is_an_error_for_the_trainer(tmp_path):
    (tmp_path / "file").touch()
    publisher = FolderPublisher(str(tmp_path / "file" / "sync"), 1, {}, {})
    publisher.publish(Version("any", 0), {"w": np.zeros(1)})
    with pytest.raises(UserError, match="Cannot write a version"):
        publisher.wait()


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Two models in several shards, as transformers saves them."""
    folder = tmp_path_factory.mktemp("foreign")
    return [models.write_model(folder / str(seed), seed=seed, max_shard_size="100KB") for seed in (1, 2)]


@pytest.mark.parametrize("linked", ["nothing", "step", "model", "files"])
def test_folders_of_another_program_are_followed_through_links(foreign, tmp_path, linked):
    source, step = WeightSource(str(tmp_path / "sync")), tmp_path / "sync" / "global_step_5"
    for number, model in enumerate(foreign):  # The second replaces the first, under the same name.
        step.unlink() if step.is_symlink() else shutil.rmtree(step, ignore_errors=True)
        (step if linked != "step" else step.parent).mkdir(parents=True, exist_ok=True)
        if linked == "step":
            step.symlink_to(shutil.copytree(model, tmp_path / str(number) / MODEL).parents[1])
        elif linked == "model":
            (step / "actor").mkdir()
            (step / MODEL).symlink_to(model)
        else:
            shutil.copytree(model, step / MODEL, copy_function=os.symlink if linked == "files" else shutil.copy2)
        assert_holds(source.pull(), 5, models.weights_of(model))
        assert source.pull() is None


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "model-00002-of-*"])
@pytest.mark.parametrize("fault", ["absent", "half written", "a link to nothing"])
def test_an_incomplete_folder_is_waited_for(foreign, tmp_path, file, fault):
    shutil.copytree(foreign[0], tmp_path / "global_step_9" / MODEL)
    [path] = shutil.copytree(foreign[1], tmp_path / "global_step_10" / MODEL).glob(file)
    content = path.read_bytes()
    path.unlink()
    if fault == "half written":
        path.write_bytes(content[: len(content) // 2])
    elif fault == "a link to nothing":
        path.symlink_to(tmp_path / "later")
    source = WeightSource(str(tmp_path))
    assert_holds(source.pull(), 9, models.weights_of(foreign[0]))
    assert source.pull() is None
    path.write_bytes(content)
    assert_holds(source.pull(), 10, models.weights_of(foreign[1]))


def test_a_folder_that_changes_while_it_is_read_is_read_again(foreign, tmp_path, monkeypatch):
    model, read = shutil.copytree(foreign[0], tmp_path / "global_step_1" / MODEL), ModelFolder.read

    def read_then_overwrite(folder, name):
        monkeypatch.setattr(ModelFolder, "read", read)
        array = read(folder, name)
        shutil.copytree(foreign[1], model, dirs_exist_ok=True)
        return array

    monkeypatch.setattr(ModelFolder, "read", read_then_overwrite)
    assert_holds(WeightSource(str(tmp_path)).pull(wait=60), 1, models.weights_of(foreign[1]))


def test_a_reader_goes_back_when_the_newest_folder_is_removed(foreign, tmp_path):
    for number, model in enumerate(foreign):
        shutil.copytree(model, tmp_path / f"global_step_{number}" / MODEL)
    source = WeightSource(str(tmp_path))
    source.pull()
    shutil.rmtree(tmp_path / "global_step_1")
    assert_holds(source.pull(), 0, models.weights_of(foreign[0]))


MOMENTS = [f"{when} {what}" for what in ("the header", "tensor a", "tensor b") for when in ("before", "after")]


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_file_truncated_during_a_read_gives_no_version_until_it_is_whole_again(tmp_path, monkeypatch, moment):
    model = tmp_path / "global_step_1" / MODEL
    model.mkdir(parents=True)
    (model / "config.json").write_text("{}")
    (model / "tandem.json").write_text("{}")  # With this marker, reading starts at once.
    weights = {"a": np.arange(2**14, dtype=np.float32), "b": -np.arange(2**14, dtype=np.float32)}
    file, content = model / "model.safetensors", save(weights)
    file.write_bytes(content)
    moments = iter(MOMENTS)

    def truncate_if_due():
        if next(moments) == moment:
            os.truncate(file, 0)

    def truncating_around(read):
        def wrapper(*arguments):
            truncate_if_due()
            result = read(*arguments)
            truncate_if_due()
            return result

        return wrapper

    source = WeightSource(str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "read_header", truncating_around(model_folder.read_header))
        patch.setattr(model_folder, "read_stored", truncating_around(model_folder.read_stored))
        assert source.pull() is None
    assert file.stat().st_size == 0
    file.write_bytes(content)
    assert_holds(source.pull(wait=60), 1, weights)


@pytest.mark.slow
def test_a_file_truncated_by_another_process_in_the_middle_of_a_tensor_is_survived(tmp_path):
    """Reading through a memory map would end the process with a bus error."""
    model = tmp_path / "global_step_1" / MODEL
    model.mkdir(parents=True)
    (model / "config.json").write_text("{}")
    (model / "tandem.json").write_text("{}")  # With this marker, reading starts at once.
    ones = np.ones(2**24, np.float32)
    content = save({"w": ones})
    for delay in np.linspace(0, 0.05, 8):
        (model / "model.safetensors").write_bytes(content)
        source = WeightSource(str(tmp_path))
        with subprocess.Popen(["sh", "-c", f"sleep {delay}; : > model.safetensors"], cwd=model):
            pulled = source.pull()
        if pulled is None:  # The truncation came first, so the version must arrive once the file is whole again.
            (model / "model.safetensors").write_bytes(content)
            pulled = source.pull(wait=60)
        assert np.array_equal(pulled.weights["w"], ones)


def test_a_passing_fault_of_the_filesystem_does_not_lose_a_version(url, publisher, monkeypatch):
    publisher(1)
    source = WeightSource(url)
    monkeypatch.setattr(folder_client, "RETRY_SECONDS", 0)
    with monkeypatch.context() as faulty:
        faulty.setattr("bridge.hf.model_folder.safe_open", Mock(side_effect=OSError("Stale file handle")))
        assert source.pull() is None
    assert source.pull().version.number == 1


def test_a_folder_that_is_only_touched_is_no_new_version(tmp_path, foreign):
    model, source = shutil.copytree(foreign[0], tmp_path / "global_step_1" / MODEL), WeightSource(str(tmp_path))
    assert source.pull()
    (model / "config.json").chmod(0o600)
    assert source.pull() is None


def test_what_appears_in_the_folder_later_is_neither_removed_nor_counted(tmp_path):
    publisher, theirs = FolderPublisher(str(tmp_path), 1, {}, {}), tmp_path / "global_step_2" / "optimizer.pt"
    theirs.parent.mkdir()
    theirs.write_text("theirs")
    publisher.publish(Version("any", 1), {"w": np.zeros(1)})
    publisher.publish(Version("any", 2), {"w": np.zeros(1)})
    with pytest.raises(UserError, match="did not write"):
        publisher.wait()
    assert (theirs.read_text(), steps_in(str(tmp_path))) == ("theirs", ["global_step_1", "global_step_2"])
