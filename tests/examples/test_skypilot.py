"""The SkyPilot example. Nothing here launches a machine, or contacts a cloud."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.examples.test_clusters import CLUSTER, ROOT, port_of, settings_of

# It cannot share Tandem's environment, since their dependencies conflict.
SKYPILOT = "skypilot==0.14.1"
FILES = [CLUSTER / "skypilot/trainer.yaml", CLUSTER / "skypilot/server.yaml"]
TRAINER, SERVER = (yaml.safe_load(path.read_text()) for path in FILES)


def run_with_a_stand_in(task, home, **given):
    """Return the exit status of the task's `run` script, and the settings and TLS variables that `tandem` got."""
    (home / "tandem/bin").mkdir(parents=True)
    (home / "tandem/bin/activate").write_text(f"PATH={home}/tandem/bin:$PATH")
    (home / "tandem/bin/tandem").write_text('#!/bin/sh\necho "$@"; env | grep ^TANDEM_TLS_\n')
    (home / "tandem/bin/tandem").chmod(0o755)
    environment = task["envs"] | given | {"HOME": str(home), "PATH": os.defpath}
    done = subprocess.run(["bash", "-c", task["run"]], env=environment, capture_output=True, text=True)
    command, *variables = done.stdout.replace(str(home), "~").splitlines()
    return done.returncode, settings_of(command.split()), dict(line.split("=") for line in variables)


def test_the_trainer_opens_its_port_under_tls_and_the_token(tmp_path):
    status, config, tls = run_with_a_stand_in(TRAINER, tmp_path, CHECKPOINTS="gs://bucket/run")
    assert (status, port_of(config)) == (0, TRAINER["resources"]["ports"])
    assert config.trainer.checkpoint_dir == "gs://bucket/run"
    assert {tls["TANDEM_TLS_CERT"], tls["TANDEM_TLS_KEY"]} == TRAINER["file_mounts"].keys()
    assert TRAINER["secrets"] == SERVER["secrets"] == {"TANDEM_TOKEN": None}


def test_a_server_only_dials_out_and_never_counts_as_finished(tmp_path):
    status, settings, tls = run_with_a_stand_in(SERVER, tmp_path, TRAINER="192.0.2.1:7700")
    assert (status, settings.weights, settings.listen) == (1, "192.0.2.1:7700", None)
    assert tls == {"TANDEM_TLS_CA": "~/tls/cert.pem", "TANDEM_TLS_NAME": TRAINER["envs"]["TANDEM_TLS_NAME"]}
    assert SERVER["file_mounts"] == {"~/tls/cert.pem": TRAINER["file_mounts"]["~/tls/cert.pem"]}


@pytest.mark.slow
@pytest.mark.matrix
def test_skypilot_accepts_both_tasks_and_refuses_a_misspelt_one(tmp_path):
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "sky/bin/python"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, tmp_path / "sky"], cwd=tmp_path, check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, SKYPILOT], cwd=tmp_path, check=True)
    (tmp_path / ".tandem-tls").mkdir()
    for name in ("cert.pem", "key.pem"):
        (tmp_path / ".tandem-tls" / name).touch()
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text(FILES[1].read_text().replace("use_spot", "use_spots"))
    environment = {"HOME": str(tmp_path), "PATH": os.defpath, "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = [python, "-P", Path(__file__).with_name("validate_skypilot.py"), *FILES, misspelt]
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
    trainer, server, refused = json.loads(output.splitlines()[-1])
    assert trainer == {"cloud": "GCP", "spot": False, "ports": ["7700"]}
    assert server == {"cloud": "AWS", "spot": True, "ports": None}
    assert "use_spots" in refused["error"]
