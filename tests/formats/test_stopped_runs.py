"""Resumes runs that commit 0c27ef7 stopped after step 2, with their checkpoints, buffers and sync folders.

The expected values are what that commit got when it resumed the same files. `make_stopped_runs.py` recorded them.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import deserialize

from rollout import open_buffer
from tests.formats.stopped_runs import checkpoint_arrays, unpack
from tests.support.local_runs import train
from tests.support.processes import Command, read_lines
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow


class Project(NamedTuple):
    old: Path
    """The project as it was stored."""
    new: Path
    """A copy that has been resumed up to step 4."""


@pytest.fixture(scope="module", params=["dense", "lora", "ppo", "mixture"])
def project(request, tmp_path_factory):
    old = unpack(request.param, tmp_path_factory.mktemp("old"))
    new = unpack(request.param, tmp_path_factory.mktemp("new"))
    train(new, "--trainer.save-every", 1, start_servers=True)
    return Project(old, new)


def stored_records(folder):
    if (folder / "steps.jsonl").exists():
        return read_lines(folder / "steps.jsonl")
    with closing(sqlite3.connect(folder / "steps.db")) as database:
        return [json.loads(text) for [text] in database.execute("SELECT record FROM tandem_records ORDER BY position")]


def published(folder, version):
    return folder / "sync" / f"global_step_{version}" / "actor" / "huggingface"


def marker(model):
    return json.loads((model / "tandem.json").read_text())


def tensors(model):
    """Return each tensor's dtype, shape and bytes."""
    found = {name: tensor for file in model.glob("*.safetensors") for name, tensor in deserialize(file.read_bytes())}
    assert found
    return found


def test_the_next_step_gives_the_weights_and_optimizer_state_that_the_release_got(project):
    found = checkpoint_arrays(project.new / "run" / "checkpoints" / "3")
    with np.load(project.old / "expected" / "checkpoint_3.npz") as expected:
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-4 * np.abs(array).max(), err_msg=name)


def test_the_metrics_keep_their_old_lines_and_go_on_as_the_release_did(project):
    old, new = (folder / "run" / "metrics.jsonl" for folder in project)
    assert new.read_bytes().startswith(old.read_bytes())
    lines, expected = read_lines(new), read_lines(project.old / "expected" / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    step_3 = {name: value for name, value in expected[2].items() if not name.endswith(("_seconds", "_bytes"))}
    assert {name: lines[2][name] for name in step_3} == pytest.approx(step_3, rel=1e-4, abs=1e-6)


def test_the_step_that_waited_in_the_buffer_is_trained_on_and_the_next_has_the_next_tasks(project):
    groups = [record["samples"] for record in stored_records(project.old) if record["kind"] == "group"]
    waiting = groups[4] + groups[5]  # Each step has two groups.
    # Only the first start labelled its samples, so samples that were generated again would differ.
    assert all(sample["weight_versions"] for sample in waiting)
    for step, expected in ((3, waiting), (4, read_lines(project.old / "expected" / "rollouts" / "4.jsonl"))):
        samples = read_lines(project.new / "run" / "rollouts" / f"{step}.jsonl")
        for sample, fields in zip(samples, expected, strict=True):
            assert fields.items() <= sample.items()


def test_the_buffer_keeps_its_records_and_takes_new_ones(project):
    old = stored_records(project.old)
    [file] = [path for path in (project.new / "steps.jsonl", project.new / "steps.db") if path.exists()]
    with open_buffer(str(file)) as buffer:
        records = buffer.read(100)
    assert records[: len(old)] == old
    assert [record["position"]["step"] for record in records if record["kind"] == "step"] == [1, 2, 3, 4]


def test_the_trainer_publishes_into_the_sync_folder_and_prunes_the_oldest_version(project):
    old, new = project
    assert {path.name for path in (new / "sync").iterdir()} == {
        "tandem_model",
        *(f"global_step_{n}" for n in (1, 2, 3, 4)),
    }
    assert marker(published(new, 1)) == marker(published(old, 1))
    # Version 2 is published again, from the checkpoint and under a new lineage.
    assert marker(published(new, 2))["lineage"] != marker(published(old, 2))["lineage"]
    assert tensors(published(new, 2)) == tensors(published(old, 2))
    assert tensors(published(new, 4)) != tensors(published(old, 2))


@pytest.mark.parametrize("project", ["dense", repeat("lora")], indirect=True)
def test_pull_takes_the_newest_old_version_and_then_the_newest_new_one(project, tmp_path):
    for folder, version in ((project.old, 2), (project.new, 4)):
        with Command(tmp_path / "log", "pull", folder / "sync", "pulled") as command:
            command.finish()
        assert marker(tmp_path / "pulled") == marker(published(folder, version))
        assert tensors(tmp_path / "pulled") == tensors(published(folder, version))
