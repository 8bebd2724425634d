"""The main job outside the checkout: a trainer-only host from a wheel, and a server-only host from a git URL."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.processes import Command, assert_learnt, write_project

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def call(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def repository_of_working_tree(target):
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "Snapshot"]):
        call("git", *command, cwd=target)
    return target


def install(environment, requirement):
    """Returns the names of the packages that came with it."""
    python, cwd = environment / "bin" / "python", environment.parent
    call(UV, "venv", "--python", sys.executable, environment, cwd=cwd)
    call(UV, "pip", "install", "--python", python, "--constraint", ROOT / "constraints.txt", requirement, cwd=cwd)
    return {line.partition("==")[0] for line in call(UV, "pip", "freeze", "--python", python, cwd=cwd).splitlines()}


def test_the_main_job_runs_from_a_wheel_and_from_a_git_url(tiny, tmp_path):
    source, trainer, server = repository_of_working_tree(tmp_path / "source"), tmp_path / "trainer", tmp_path / "server"
    call(UV, "build", "--wheel", "--out-dir", tmp_path, cwd=source)
    [wheel] = tmp_path.glob("*.whl")
    assert {"jax", "torch"} & install(trainer, f"{wheel}[trainer]") == {"jax"}
    assert {"jax", "torch"} & install(server, f"tandem-rl[server] @ git+{source.as_uri()}") == {"torch"}
    shutil.rmtree(source)

    write_project(tmp_path, tiny())
    arguments = ["run", "config.toml", "--server.python", "server/bin/python"]
    with Command(tmp_path / "log", *arguments, program=trainer / "bin" / "tandem") as command:
        command.finish()
        assert command.survivors() == []
    assert_learnt(tmp_path / "run")
    assert (tmp_path / "run" / "model" / "model.safetensors").is_file()
    for environment in (trainer, server):  # Gigabytes, which pytest would keep.
        shutil.rmtree(environment)
