import shutil

import pytest

from tests import models
from tests.processes import Command, write_project


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.toml", "Cannot read absent.toml"),
        ("run config.toml --data.prompt-key question", "tasks.jsonl, line 1: no value in the column 'question'"),
        ("run config.toml --rollout.custom-rm-path reward.py:share", "has no function share"),
        ("run config.toml --model.path ./absent", "does not exist"),
        ("run config.toml --model.path gelu", "hidden_act = 'gelu'"),
        ("run config.toml --server.max-model-len 6", "tasks.jsonl, line 3"),
        ("run config.toml --server.python ./absent", "server.python"),
        ("train config.toml --weights.listen 0.0.0.0:0", "TANDEM_TOKEN"),
        ("serve ./absent", "does not exist"),
        ("serve gelu --weigths 127.0.0.1:1", "Did you mean --weights?"),
        ("convert-checkpoint . out", "holds neither"),
        ("launch", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line_and_status_2_before_anything_is_written(tiny, tmp_path, arguments, message):
    write_project(tmp_path, tiny())
    models.edit_config(shutil.copytree(tiny(), tmp_path / "gelu"), hidden_act="gelu")
    with Command(tmp_path / "log", *arguments.split()) as command:
        [line] = command.finish(status=2).splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "out").exists()
