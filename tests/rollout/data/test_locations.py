"""Sets that are a list of paths, a glob or a Python object, and files in verl's format."""

import copy
import json
import re

import datasets
import numpy as np
import pandas
import pytest

from bridge.errors import UserError
from bridge.settings import naming_objects
from rollout.data.locations import refuse_training_on_held_out_files
from rollout.data.settings import SetSettings
from rollout.data.task_set import TaskSet

ROWS = [{"prompt": f"p{number}", "label": str(number)} for number in range(6)]
VERL_ROWS = [
    {
        "data_source": source,
        "prompt": [{"role": "user", "content": f"What is {number} + 0?"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(number)},
        "extra_info": {"split": "train", "index": number},
    }
    for number, source in enumerate(["openai/gsm8k", "aime"])
]


def write(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(file)


def read(path, default_split="train", **settings):
    return TaskSet(SetSettings(path=path, **settings), default_split)


def read_object(rows, *arguments, **settings):
    with naming_objects() as name:
        return read(name(rows, "data.path"), *arguments, **settings)


def labels(tasks):
    return "".join(task.label for task in tasks)


def test_a_list_is_read_in_its_order_and_each_task_knows_its_file(tmp_path):
    datasets.Dataset.from_list(ROWS[:2]).to_parquet(tmp_path / "a.parquet")
    write(tmp_path / "folder/train.jsonl", ROWS[2:3])
    write(tmp_path / "folder/test.jsonl", ROWS[3:4])
    paths = [write(tmp_path / "z.jsonl", ROWS[4:]), f"{tmp_path}/*.parquet", f"{tmp_path}/folder"]
    tasks = read(paths)
    assert labels(tasks) == "45012"
    assert (tasks[3].row, tasks[3].origin) == (3, f"{tmp_path}/a.parquet, row 2")
    assert labels(read(paths[::-1], max_rows=4)) == "2014"


def test_a_glob_reads_each_task_file_once_and_sees_new_ones(tmp_path, caplog):
    folder = tmp_path / "data[1]"
    for name, row in zip(["b.jsonl", "a.jsonl", "deep/c.jsonl", ".hidden.jsonl", "notes.txt"], ROWS, strict=False):
        write(folder / name, [row])
    (folder / "latest.jsonl").symlink_to("b.jsonl")
    assert labels(read(f"{folder}/*.jsonl")) == "10"
    assert labels(read(f"{folder}/**/*")) == "102"
    assert "Not reading notes.txt in" in caplog.text
    assert labels(read(write(folder / "[ab].jsonl", ROWS[5:]))) == "5"
    assert labels(read(f"{folder}/*.jsonl")) == "510"


def test_a_glob_does_not_mix_training_and_held_out_files_unless_asked(tmp_path):
    for name, row in zip(["a/train", "a/test", "b/train", "b/val"], ROWS, strict=False):
        write(tmp_path / f"{name}.jsonl", [row])
    everything = f"{tmp_path}/*/*.jsonl"
    with pytest.raises(UserError, match=r"would train on a/test\.jsonl, b/val\.jsonl"):
        read(everything)
    with pytest.raises(UserError, match=r"would evaluate on a/train\.jsonl, b/train\.jsonl"):
        read(everything, "test")
    assert labels(read(everything, split="train")) == labels(read(f"{tmp_path}/*/train.jsonl")) == "02"
    assert labels(read(f"{tmp_path}/*/[tv][ea]*", "test")) == "13"
    assert labels(read(everything, split="")) == "1023"


@pytest.mark.parametrize(
    ("paths", "settings", "message"),
    [
        (["a/one.jsonl", "absent.jsonl"], {}, "absent.jsonl: it does not exist"),
        (["a/one.jsonl", "a/*.parquet"], {}, "*.parquet matches no task files."),
        (["?"], {}, "add /* to it"),
        (["a/one.jsonl", "a/o*"], {}, "one.jsonl would be read twice"),
        (["a/o*"], {"split": "test"}, "has no split 'test'"),
        (["a/b*"], {}, "broken.jsonl: it is a broken link"),
    ],
)
def test_a_mistake_in_a_list_or_a_glob_is_named(tmp_path, paths, settings, message):
    write(tmp_path / "a/one.jsonl", ROWS)
    (tmp_path / "a/broken.jsonl").symlink_to("gone")
    with pytest.raises(UserError, match=re.escape(message)):
        read([f"{tmp_path}/{path}" for path in paths], **settings)


def test_the_digest_that_a_resume_checks_depends_only_on_the_rows_and_their_order(tmp_path):
    parts = [write(tmp_path / "part-1.jsonl", ROWS[:2]), write(tmp_path / "part-2.jsonl", ROWS[2:])]
    same = [read(parts), read(f"{tmp_path}/part-*"), read_object(ROWS), read_object(datasets.Dataset.from_list(ROWS))]
    assert {tasks.digest for tasks in same} == {read(write(tmp_path / "whole.jsonl", ROWS)).digest}
    assert same[0].digest not in (read(parts[::-1]).digest, read_object(ROWS[::-1]).digest)


def test_a_dataset_is_read_as_its_user_sees_it():
    dataset = datasets.Dataset.from_list(ROWS)
    assert labels(read_object(dataset.select([4, 1]).with_format("numpy"))) == "41"
    assert labels(read_object(dataset.filter(lambda row: row["label"] > "3"))) == "45"
    relabelled = dataset.with_transform(lambda batch: batch | {"label": ["x"] * len(batch["label"])})
    assert labels(read_object(relabelled)) == "xxxxxx"
    splits = datasets.DatasetDict(train=dataset.select([0]), test=dataset.select([1]))
    assert (labels(read_object(splits)), labels(read_object(splits, "test"))) == ("0", "1")


def test_a_list_of_rows_keeps_its_types_and_is_not_changed():
    rows = [{"prompt": "a", "label": "007", "metadata": {"level": 1}}, {"prompt": "b", "label": np.int64(7)}]
    before = copy.deepcopy(rows)
    assert [(task.label, task.metadata) for task in read_object(rows)] == [("007", {"level": 1}), (7, {})]
    assert rows == before


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([], {}, "data.path holds no tasks"),
        ([ROWS[0], "text"], {}, "data.path, row 2: each row must be one JSON object, not a str"),
        ([ROWS[0], {"prompt": "a"}], {}, "data.path, row 2: no value in the column 'label'"),
        ([{"prompt": "a", "label": {1, 2}}], {}, "row 1: a value of the type set cannot be stored"),
        (iter(ROWS), {}, "its type is list_iterator"),
        (pandas.DataFrame(ROWS), {}, "Dataset.from_pandas"),
        (ROWS, {"split": "test"}, "data.path has no splits"),
    ],
)
def test_a_mistake_in_rows_from_python_is_named(rows, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_object(rows, **settings)


def test_verls_parquet_needs_no_settings(tmp_path):
    file = str(tmp_path / "train.parquet")
    datasets.Dataset.from_list(VERL_ROWS).to_parquet(file)
    tasks = read(file)
    assert labels(tasks) == "01"
    assert [{"prompt": task.prompt, **task.metadata} for task in tasks] == VERL_ROWS
    assert tasks.digest == read(file, label_key="reward_model.ground_truth").digest
    assert read(file, label_key="")[0].label is None


def test_verls_label_never_replaces_one_that_the_row_or_the_settings_name():
    assert labels(read_object([VERL_ROWS[0] | {"label": "own"}])) == "own"
    with pytest.raises(UserError, match="no value in the column 'answer'"):
        read_object(VERL_ROWS, label_key="answer")
    with pytest.raises(UserError, match=r"no value in the column 'reward_model\.ground_truth'"):
        read_object([VERL_ROWS[0] | {"reward_model": {"style": "model"}}])


@pytest.mark.parametrize("held_out", ["aime/2024.jsonl", "aime/*.jsonl", "aime"])
def test_a_training_glob_may_not_match_a_file_of_a_held_out_set(tmp_path, held_out):
    write(tmp_path / "math/algebra.jsonl", ROWS[:3])
    write(tmp_path / "aime/2024.jsonl", ROWS[3:])
    evaluated = [SetSettings(path=f"{tmp_path}/{held_out}"), SetSettings(path=f"{tmp_path}/missing.jsonl")]
    with pytest.raises(UserError, match=r"would train on .*aime/2024\.jsonl, which a held-out set reads"):
        refuse_training_on_held_out_files([SetSettings(path=f"{tmp_path}/*/*.jsonl")], evaluated)
    refuse_training_on_held_out_files([SetSettings(path=f"{tmp_path}/*/*.jsonl", split="")], evaluated)
    refuse_training_on_held_out_files([SetSettings(path=f"{tmp_path}/math/*.jsonl")], evaluated)


def test_a_training_folder_may_not_hold_a_file_of_a_held_out_set(tmp_path, caplog):
    for name in ("mixed/math.jsonl", "mixed/aime.jsonl", "split/train.jsonl", "split/test.jsonl"):
        write(tmp_path / name, ROWS)
    (tmp_path / "split/notes.txt").write_text("Not tasks.")

    def check(training, held_out, **settings):
        evaluated = SetSettings(path=f"{tmp_path}/{held_out}")
        refuse_training_on_held_out_files([SetSettings(path=f"{tmp_path}/{training}", **settings)], [evaluated])

    for held_out in ("mixed/aime.jsonl", "mixed"):
        with pytest.raises(UserError, match=r"would train on .*aime\.jsonl.* which a held-out set reads"):
            check("mixed", held_out)
    with pytest.raises(UserError, match=r"would train on .*test\.jsonl"):
        check("split", "split", split="test")
    check("mixed", "mixed/aime.jsonl", split="")
    check("split", "split")
    assert not caplog.text  # Reading the sets will name the files that they leave out.
