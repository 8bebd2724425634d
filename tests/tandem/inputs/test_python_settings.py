import copy
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest

from bridge.errors import UserError
from bridge.settings import named_object, split_plugin
from tandem.config import load_config
from tandem.inputs.python_settings import config_from_python
from tandem.records.saved_settings import SavedSettings

BASE = {"run_dir": "run", "model": {"path": "some/model"}, "trainer": {"steps": 3, "learning_rate": 0.5}}
FILE = 'run_dir = "run"\nmodel.path = "some/model"\n[trainer]\nsteps = 3\nlearning_rate = 0.5\n'
ROWS = [{"prompt": "a", "label": 1}]


def reward(args, sample, scale=1):
    return scale


@pytest.mark.parametrize(
    "overrides",
    [{"trainer": {"steps": 7}}, {"trainer.steps": 7}, {"trainer_steps": 7}, {"trainer__steps": np.int64(7)}],
)
def test_a_dictionary_with_keywords_equals_a_file_with_flags(tmp_path, monkeypatch, overrides):
    monkeypatch.chdir(tmp_path)
    Path("config.toml").write_text(FILE)
    given = copy.deepcopy(BASE)
    with config_from_python(given, overrides) as config:
        assert config == load_config(Path("config.toml"), {"trainer": {"steps": 7}})
    assert given == BASE


def test_a_files_paths_start_at_the_file_and_a_keywords_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    Path("project/config.toml").write_text(FILE)
    with config_from_python("project/config.toml", {"data": Path("tasks.jsonl")}) as config:
        assert config.run_dir == str(tmp_path / "project" / "run")
        assert config.data.path == str(tmp_path / "tasks.jsonl")


def test_functions_and_rows_are_found_under_their_names_until_the_block_ends():
    first, second, scaled = (lambda args, sample: 0), (lambda args, sample: 1), partial(reward, scale=2)
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))
    overrides = {
        "data": ROWS,
        "eval": {"sets": {"easy": splits}, "custom_rm_path": scaled},
        "rollout_custom_rm_path": first,
        "algorithm": {"advantage": second},
    }
    with config_from_python(BASE, overrides) as config:
        assert named_object(config.data.path) is ROWS
        assert named_object(config.eval.sets["easy"].path) is splits
        assert named_object(config.rollout.custom_rm_path) is first
        assert named_object(config.algorithm.advantage) is second
        assert config.eval.custom_rm_path == "<python>:eval.custom_rm_path:reward"
    with pytest.raises(UserError, match="was not saved with the run"):
        named_object(config.data.path)


def test_an_objects_name_does_not_depend_on_the_other_objects():
    first, second, third = (lambda args, sample: 0), (lambda args, sample: 1), (lambda args, sample: 2)
    written = BASE | {"data": [], "eval_custom_rm_path": first, "rollout_custom_rm_path": second}
    with config_from_python(written, {"data": ROWS, "rollout_custom_rm_path": third}) as config:
        assert config.data.path == "<python>:data.path"
        assert named_object(config.data.path) is ROWS
        paths = [config.eval.custom_rm_path, config.rollout.custom_rm_path]
        assert [split_plugin(path)[1] for path in paths] == ["lambda", "lambda"]  # A reward's name in the metrics.
        assert list(map(named_object, paths)) == [first, third]


def test_the_same_call_made_again_changes_no_saved_setting(tmp_path):
    saved = SavedSettings(tmp_path)
    with config_from_python(BASE, {"data": ROWS, "rollout_custom_rm_path": lambda args, sample: 0}) as config:
        saved.write(config, 0)
    assert saved.values()["data.path"] == "<python>:data.path"
    with config_from_python(BASE, {"data": list(ROWS), "rollout_custom_rm_path": lambda args, sample: 0}) as config:
        assert not saved.changes(config)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (ROWS, {}, "must be a TOML file's path or a dictionary, not a list"),
        ("missing.toml", {}, "Cannot read missing.toml"),
        ({}, {}, "run_dir is required. model.path is required"),
        ({1: 2}, {}, "The config has the key 1"),
        (BASE, {"steps": 5}, "steps is not a setting. Did you mean trainer.steps"),
        (BASE, {"lr": 0.1}, "lr is not a setting. Did you mean trainer.learning_rate"),
        (BASE, {"rollout": {"custom_rm": reward}}, "rollout.custom_rm is not a setting"),
        (BASE, {"trainer_epochs": 2}, "^trainer.epochs would have no effect, because trainer.steps in the config"),
        (BASE, {"trainer": 5}, "trainer = 5"),
        (BASE, {"trainer_steps": -1}, "trainer.steps = -1"),
        (BASE, {"rollout_rm_type": reward}, "rollout.rm_type cannot be an object of type function"),
        (BASE, {"model": object()}, "model.path cannot be an object of type object"),
        (BASE, {"rollout_plugin_options": {"seen": {1}}}, "plugin_options.seen cannot be an object of type set"),
        (BASE, {"rollout_plugin_options": {"stops": [None]}}, "plugin_options.stops cannot be a list that holds None"),
    ],
)
def test_a_mistake_is_named(config, overrides, message):
    with pytest.raises(UserError, match=message), config_from_python(config, overrides):
        pass
