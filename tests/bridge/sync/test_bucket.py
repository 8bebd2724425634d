"""A sync folder with deltas in a bucket of a real S3-compatible server."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import closing

import fsspec
import pytest

from bridge import WeightClient
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.sync.weight_source import WeightSource
from bridge.versions import Version
from tests.support import models
from tests.support.folder_run import Run, bits
from tests.support.processes import Command, free_address
from tests.support.s3 import BUCKET, can_serve_s3, s3_server
from tests.support.tiers import repeat

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not can_serve_s3():
        assert not os.environ.get("CI"), "s3fs or rclone 1.65 is not installed"
        pytest.skip("s3fs or rclone 1.65 is not installed")
    with s3_server(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
        fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def url(server):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


# A whole version takes 5 or 6 uploads, and a delta takes 2. Pruning and rolling back remove one file at a time.
@pytest.mark.parametrize("kills", [(11, 14, 9, 3), repeat(tuple(range(30, -1, -1)))])
def test_wherever_the_writer_is_killed_readers_get_only_true_versions_and_a_restart_tidies_up(url, kills):
    from tests.bridge.sync.dying_writer import weights_of

    command = [sys.executable, "-m", "tests.bridge.sync.dying_writer", url]
    follower = WeightSource(url, in_place=True)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writers:

        def write(*arguments):
            print(*arguments, file=writers.stdin, flush=True)
            *finished, end = writers.stdout.readline().split()
            return list(map(int, finished)), end

        first = 0
        for lineage, changes in enumerate(kills):
            finished, end = write(lineage, first, first + 20, changes)
            assert end == "killed"
            for pulled in (follower.pull(), WeightSource(url).pull()):
                if finished:
                    assert pulled.version.satisfies(Version(str(lineage), finished[-1]))
                if pulled:
                    assert bits(pulled.weights) == bits(weights_of(pulled.version))
            first = max([first, *finished[:-1]]) % 6  # The next writer resumes from a checkpoint, or rolls back.
        assert write(99, first, 10, -1) == (list(range(first, 11)), "exit-0")
    assert bits(follower.pull().weights) == bits(weights_of(Version("99", 10)))
    fs, root = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    assert {file.removeprefix(root).split("/")[1] for file in fs.find(root)} == {"global_step_9", "global_step_10"}


@pytest.mark.matrix
def test_serve_pull_and_relay_join_late_and_follow(url, tiny, tmp_path):
    model = ModelFolder(tiny())
    weights = {name: model.read(name) for name in model.shapes}
    run = Run(url, weights=weights, config=model.config, files=read_companions(model.path))
    run.publish(0, 1, 2)
    address = free_address()
    serving = ["-m", "tests.support.light_server", "serve", tiny(), "--weights", url, "--listen", "127.0.0.1:0"]
    with (
        Command(tmp_path / "pull-log", "pull", url, "pulled", "--follow") as pull,
        Command(tmp_path / "relay-log", "relay", url, "--listen", address) as relay,
        Command(tmp_path / "log", *serving, program=sys.executable, PYTHONPATH=os.pathsep.join(sys.path)) as serve,
        closing(WeightClient(address)) as client,
    ):
        for number in range(2, 7):
            if number > 2:
                run.publish(number)
            serve.wait_for(f"Serving version {number} ")
            pull.wait_for(f"holds version {number}.")
            relay.wait_for(f"Relaying version {number}.")
            assert bits(models.weights_of(tmp_path / "pulled")) == bits(client.pull()["weights"]) == bits(run.weights)
            assert json.loads((tmp_path / "pulled/tandem.json").read_text())["lineage"] == client.lineage == run.lineage
        assert (tmp_path / "pulled/tokenizer.json").read_bytes() == (tiny() / "tokenizer.json").read_bytes()
        assert "Waiting for" not in serve.output + pull.output + relay.output
