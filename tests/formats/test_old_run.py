"""A run folder, checkpoint and buffer that commit 0c27ef7 wrote. `make_old_run.py` made them."""

import tarfile
from pathlib import Path

import pytest

from tests.formats.stopped_runs import checkpoint_arrays
from tests.support.local_runs import contents, train, write_project
from tests.support.processes import read_lines


@pytest.mark.slow
def test_a_run_of_the_earlier_release_goes_on_with_its_optimizer_and_its_place_in_the_tasks(tmp_path):
    write_project(tmp_path, "model")
    with tarfile.open(Path(__file__).with_name("old_run.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    run, flags = tmp_path / "run", ["--buffer.url", tmp_path / "steps.jsonl", "--rollout.max-staleness", 1]
    rollouts, metrics = contents(run / "rollouts"), (run / "metrics.jsonl").read_bytes()

    train(tmp_path, *flags, "--server.count", 0, start_servers=True, sharded=True)

    assert rollouts.items() < contents(run / "rollouts").items()
    assert (run / "metrics.jsonl").read_bytes().startswith(metrics)
    assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == list(range(7))
    samples = [sample for step in range(1, 7) for sample in read_lines(run / "rollouts" / f"{step}.jsonl")]
    assert [sample["index"] for sample in samples] == list(range(24))
    assert len({sample["row"] for sample in samples}) == 12
    assert checkpoint_arrays(run / "checkpoints" / "6")["optimizer/count"] == 6
