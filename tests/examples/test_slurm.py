"""`train.sbatch` under a real Slurm, with a real trainer on two nodes, and real servers around a stand-in for vLLM."""

import re

import pytest

from tests.examples.test_clusters import SCRIPT
from tests.support import light_server
from tests.support.processes import TANDEM, read_lines, write_project
from tests.support.slurm import PATH, slurm_cluster

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

# It is the `tandem` that the job finds.
WRAPPER = """#!/bin/sh
echo "Starting $1 on the GPUs $CUDA_VISIBLE_DEVICES."
if [ "$1" = serve ]; then exec '{server}' "$@"; else exec '{trainer}' "$@"; fi
"""


def test_a_job_saves_on_sigterm_is_requeued_and_finishes(tiny, tmp_path):
    config = write_project(tmp_path, tiny())
    text = config.read_text().replace("save_every = 8", "save_every = 10000").split("[eval]")[0]
    config.write_text(text.replace("steps = 16", "steps = 10000"))
    (tmp_path / "tandem").write_text(WRAPPER.format(server=light_server.write_program(tmp_path), trainer=TANDEM))
    (tmp_path / "tandem").chmod(0o755)
    log, metrics = tmp_path / "job.log", tmp_path / "run/metrics.jsonl"
    log.touch()
    variables = {"PATH": f"{tmp_path}:{PATH}", "JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}

    with slurm_cluster(nodes=3, gpus=2) as slurm:
        options = ["--parsable", "--nodes=3", "--gpus-per-node=2", f"--output={log}"]
        job = slurm.run("sbatch", *options, SCRIPT, config, cwd=tmp_path, **variables).strip()

        def until(condition):
            slurm.until(lambda: condition() or slurm.job(job)["JobState"] == "FAILED", log.read_text)
            assert condition(), log.read_text()

        until(lambda: log.read_text().count("Taking work from") == 2 and "step 2/" in log.read_text())
        slurm.run("scancel", "--signal=TERM", job)  # Like --signal, it reaches the tasks and spares the batch shell.
        until(lambda: slurm.job(job)["JobState"] == "PENDING")
        saved = read_lines(metrics)[-1]["step"]
        assert (tmp_path / f"run/checkpoints/{saved}").is_dir()
        first_log = log.read_text()

        config.write_text(text.replace("steps = 16", f"steps = {saved + 2}"))
        # A requeued job would wait for two minutes. Slurm refuses to start it in the second in which it ended.
        slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        until(lambda: slurm.job(job)["JobState"] == "COMPLETED")
        assert slurm.job(job)["Restarts"] == "1"

    assert [line["step"] for line in read_lines(metrics)] == list(range(1, saved + 3))
    assert (tmp_path / "run/model/config.json").is_file()
    started = re.findall(r"Starting (\w+) on the GPUs ([\d,]+)", first_log)
    assert sorted(started) == [("serve", "0"), ("serve", "1"), ("train", "0,1"), ("train", "0,1")]
    assert first_log.count("Handing the running requests back") == 2
    assert not re.search("Traceback|failed a request|Terminated", first_log), first_log
