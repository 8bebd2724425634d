import shutil
import sys

import pytest

from tests.support import models
from tests.support.processes import Command, write_project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.toml", "Cannot read absent.toml"),
        ("run config.toml --data.prompt-key question", "tasks.jsonl, line 1: no value in the column 'question'"),
        ("run config.toml --rollout.custom-rm-path reward.py:share", "has no function share"),
        ("run config.toml --model.path ./absent", "does not exist"),
        ("run config.toml --model.path gelu", "hidden_act = 'gelu'"),
        ("run config.toml --server.max-model-len 4", "tasks.jsonl, line 1: the column 'prompt' makes 4 tokens"),
        ("train config.toml --replay run/rollouts", "would overwrite"),
        ("train config.toml --replay gelu", "no steps to replay"),
        ("explore config.toml --buffer.url b.db", "needs a port"),
        ("run config.toml --server.python ./absent", "server.python"),
        ("train config.toml --weights.listen 0.0.0.0:0", "TANDEM_TOKEN"),
        ("serve --name a ./absent", "does not exist"),
        ("serve", "Give MODEL, or a source"),
        ("serve gelu --weigths 127.0.0.1:1", "Did you mean --weights?"),
        ("convert-checkpoint . out", "holds neither"),
        ("convert-checkpoint model out/a[1]", "because of the brackets"),
        ("launch", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line_and_status_2_before_anything_is_written(tiny, tmp_path, arguments, message):
    write_project(tmp_path, tiny())
    (tmp_path / "model").symlink_to(tiny())
    models.edit_config(shutil.copytree(tiny(), tmp_path / "gelu"), hidden_act="gelu")
    with Command(tmp_path / "log", *arguments.split()) as command:
        [line] = command.finish(status=2).splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()
    assert not list(tmp_path.glob("out/*"))


def test_a_sync_folder_that_cannot_be_written_ends_the_run_instead_of_stranding_it(tiny, tmp_path):
    write_project(tmp_path, tiny())
    with Command(tmp_path / "log", "train", "config.toml", "--weights.folder", "tasks.jsonl/sync") as command:
        assert "Cannot write a version" in command.finish(status=2)


IMPORTS_EVERY_COMMAND = """
import importlib, pkgutil, sys, tandem.commands
names = [module.name for module in pkgutil.iter_modules(tandem.commands.__path__)]
modules = [importlib.import_module(f"tandem.commands.{name}") for name in names]
print(sum(hasattr(module, "main") for module in modules), *{"jax", "orbax", "torch", "vllm"} & sys.modules.keys())
"""


def test_every_command_can_be_imported_without_the_trainers_or_the_servers_extra(tmp_path):
    with Command(tmp_path / "log", "-c", IMPORTS_EVERY_COMMAND, program=sys.executable) as command:
        assert command.finish().split() == ["13"]
