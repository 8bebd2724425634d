import gzip
import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from bridge.errors import UserError
from rollout import TaskReader
from rollout.data import locations
from rollout.data.settings import SetSettings
from rollout.data.stream import task_at
from rollout.data.task_set import TaskSet

ROWS = [
    {"prompt": 'Grüße\u2028aus "Köln",\nbitte', "label": "007", "topic": "x"},
    {"prompt": "NA", "label": "1e3", "topic": "2024-01-02"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CSV = 'prompt,label,topic\n"Grüße\u2028aus ""Köln"",\nbitte",007,x\nNA,1e3,2024-01-02\n'


def read(path, **settings):
    return [
        {"prompt": t.prompt, "label": t.label, **t.metadata} for t in TaskSet(SetSettings(path=str(path), **settings))
    ]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("a.jsonl", "\n" + " \n\n\ufeff".join(LINES) + "\n\n"),
        ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode())),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", "\n".join(LINES)),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",,\r\n\r\n"),
        ("a.csv", "sep=;\nMy tasks;;\n\n" + CSV.replace(",", ";").replace(";\nbitte", ",\nbitte")),
        ("a.tsv", CSV.replace(",", "\t").replace("\t\nbitte", ",\nbitte")),
        ("a.csv", CSV.replace("\nNA", "\nprompt,label,topic\nNA").replace("prompt,", "prompt, ", 1)),
        ("a [1].parquet", ROWS),
        ("a.csv", CSV.replace("prompt,label", "PROMPT,LABEL")),
        ("a.csv", "Prompt\n\n" + CSV.replace("prompt,label", "Prompt,label")),
        ("a.jsonl", "\n".join(LINES).replace("prompt", "Prompt")),
        *(
            (name, pandas.DataFrame(ROWS, index=[7, 3]).to_json(orient=orient))
            for name in ("a.json", "a.jsonl")
            for orient in (None, "index", "split", "records")
        ),
        ("a.json", pandas.DataFrame(ROWS).to_json(orient="table", index=False)),
        ("a.json", pandas.DataFrame(ROWS).rename(columns={"prompt": "PROMPT"}).to_json()),
        ("a.json", json.dumps(pandas.DataFrame(ROWS).to_dict("list"))),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a") else "",
)
def test_a_file_gives_the_same_tasks_however_it_was_saved(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == ROWS


def test_each_label_of_a_json_file_keeps_its_own_type(tmp_path):
    labels = [0, "0", 2.5, 2**70, False, ["a", 1], {"k": None}, ""]
    file = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"prompt": "p", "label": label}) for label in labels))
    assert repr([task["label"] for task in read(file)]) == repr(labels)


@pytest.mark.parametrize("spelt", [json.dumps, repr])
def test_a_cell_may_hold_messages_and_metadata_as_text(tmp_path, spelt):
    messages = [{"role": "user", "content": "a"}]
    row = {"prompt": spelt(messages), "label": "[1, 2]", "metadata": spelt({"rm_type": "f1"}), "choices": spelt(["x"])}
    pandas.DataFrame([row]).to_csv(tmp_path / "a.csv")
    for file in (tmp_path / "a.csv", write(tmp_path / "a.parquet", [row])):
        assert read(file) == [{"prompt": messages, "label": "[1, 2]", "rm_type": "f1", "choices": ["x"]}]


def test_a_float32_label_is_the_number_that_was_typed(tmp_path):
    pandas.DataFrame({"prompt": ["a"], "label": [0.1]}).astype({"label": "float32"}).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0]["label"] == 0.1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES[0] + '\n{"prompt": "a", "label": ', "a.jsonl, line 2, column"),
        ("a.jsonl", LINES[0] + "\n[1]", "line 2: each row must be one JSON object"),
        ("a.jsonl", '{"q": "a", "label": 1}', "line 1: no value in the column 'prompt'. Its columns are 'q', 'label'"),
        ("a.jsonl", '{"prompt": "a", "label": null}', "line 1: no value in the column 'label'"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": null}], "label": 1}', "the column 'prompt' must be text"),
        ("a.jsonl", '{"prompt": 5, "label": 1}', "line 1: the column 'prompt' must be text"),
        ("a.jsonl", '{"prompt": "a", "label": 1, "tools": "hammer"}', "line 1: the column 'tools' must be a list"),
        ("a.jsonl", "\n", "no tasks"),
        ("a.jsonl", LINES[0].encode("utf-16"), "not UTF-8"),
        ("a.json", '[\n{"prompt": "a",}]', "a.json, line 2, column"),
        ("a.csv", CSV + "a, b,1,x\n", "a.csv, line 5: 4 cells under 3 columns"),
        ("a.csv", CSV + "What is 1,000?,1000,\n", "a.csv, line 5: 4 cells under 3 columns"),
        ("a.csv", "prompt,label\n[{'role': 'user'} {}],1\n", "looks like chat messages"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "one list of rows, not an object of 'train', 'test'"),
        ("a.jsonl.gz", gzip.compress(LINES[0].encode())[:-12], "Cannot read the tasks in"),
        ("a.csv", CSV + "a,,x\n", "a.csv, line 5: no value in the column 'label'"),
        ("a.csv", CSV + '"a,1,x\nb,2,y\n', "a.csv, line 5: unexpected end of data"),
        ("a.csv", "prompt,label,label\na,1,2\n", "several columns named 'label'"),
        ("a.csv", "question,label\na,1\n", "no header has the column 'prompt'"),
        ("a.parquet", [ROWS[0], {"prompt": "a"}], "a.parquet, row 2: no value in the column 'label'"),
        ("a.json", '[["a", 1]]', "row 1: no value in the column 'prompt'. Its columns are '0', '1'"),
        ("a.json", json.dumps({"prompt": ["a", "b"], "label": [1]}), "must hold one list of rows"),
        ("a.json", json.dumps({"prompt": {"0": "a", "1": "b"}, "label": {"0": 1}}), "row 2: no value in the column"),
        ("a.csv", "PROMPT,Prompt,label\na,b,1\n", "line 2: no value in the column 'prompt'"),
        ("a.parquet", "text", "Cannot read the tasks in"),
        ("a.xlsx", "text", "not a task file"),
    ],
    ids=lambda value: "",
)
def test_a_bad_file_is_reported_with_its_row_and_column(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / name, content))


def test_columns_may_have_other_names_be_nested_or_be_absent(tmp_path):
    row = {"q": "a", "reward_model": {"ground_truth": 3}, "metadata": {"rm_type": "math"}}
    file = write(tmp_path / "a.jsonl", json.dumps(row))
    [task] = read(file, prompt_key="q", label_key="reward_model.ground_truth")
    assert (task["prompt"], task["label"], task["rm_type"]) == ("a", 3, "math")
    assert read(file, prompt_key="q", label_key="")[0]["label"] is None


def test_a_folder_gives_its_files_in_order_and_keeps_its_splits_apart(tmp_path):
    write(tmp_path / "plain" / "2.jsonl", LINES[1])
    write(tmp_path / "plain" / "1.parquet", ROWS[:1])
    write(tmp_path / "plain" / "README.md", "Notes.")
    assert read(tmp_path / "plain") == ROWS
    write(tmp_path / "split" / "train.csv", CSV)
    write(tmp_path / "split" / "test.csv", "prompt,label\nheld,01\n")
    assert read(tmp_path / "split") == ROWS
    assert read(tmp_path / "split", split="test") == [{"prompt": "held", "label": "01"}]
    with pytest.raises(UserError, match=r"no split 'dev'\. Set split to one of test, train"):
        read(tmp_path / "split", split="dev")


def test_a_held_out_file_in_a_folder_is_never_trained_on_unasked(tmp_path):
    write(tmp_path / "test.csv", CSV)
    with pytest.raises(UserError, match="no split 'train'"):
        read(tmp_path)
    write(tmp_path / "data.csv", CSV)
    with pytest.raises(UserError, match=r"test\.csv is named for a split, and .*data\.csv is not"):
        read(tmp_path)


def test_a_folders_card_says_which_files_make_a_subset(tmp_path):
    write(
        tmp_path / "README.md",
        "---\nconfigs:\n- {config_name: a, data_files: x.csv}\n- {config_name: b, data_files: y.csv}\n---",
    )
    write(tmp_path / "x.csv", "prompt,label\na,1\n")
    write(tmp_path / "y.csv", CSV)
    assert read(tmp_path, subset="b") == ROWS


@pytest.mark.parametrize("layout", ["%s/train.jsonl", "%s.jsonl", "train/%s.jsonl", "%s_train.jsonl"])
def test_without_a_card_a_subset_is_the_files_that_have_its_name(tmp_path, layout):
    for name in ("algebra", "linear_algebra", "algebra_hard"):
        write(tmp_path / (layout % name), json.dumps({"prompt": name, "label": 1}))
    assert [task["prompt"] for task in read(tmp_path, subset="algebra")] == ["algebra"]
    with pytest.raises(UserError, match="no subset 'geometry'"):
        read(tmp_path, subset="geometry")


def test_a_local_copy_of_one_subset_is_read_under_the_config_for_the_hub(tmp_path):
    file = write(tmp_path / "train.csv", CSV)
    write(tmp_path / "test.jsonl", LINES[0])
    assert read(tmp_path, subset="main") == read(file, subset="main", split="train") == ROWS


@pytest.mark.parametrize("split", ["test", "train", "train[:1]"])
def test_a_split_of_what_has_no_splits_is_refused(tmp_path, split):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for path in (write(tmp_path / "all.csv", CSV), tmp_path / "saved"):
        with pytest.raises(UserError, match="has no splits"):
            read(path, split=split)


def test_choices_that_pandas_wrote_from_parquet_stay_apart(tmp_path):
    choices = ["it's", "b c", "x" * 90, "d"]
    table = pandas.read_parquet(write(tmp_path / "a.parquet", [{"prompt": "p", "label": "B", "choices": choices}]))
    table.to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv")[0]["choices"] == choices


def test_a_folder_that_datasets_saved_is_read(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", max_rows=1) == ROWS[:1]


def test_a_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    reads, read_rows = [], locations.read_rows
    monkeypatch.setattr(locations, "read_rows", lambda *file: reads.append(1) or read_rows(*file))
    file = write(tmp_path / "a.csv", CSV)
    assert (read(file), read(file), len(reads)) == (ROWS, ROWS, 1)
    assert read(write(file, CSV.replace("007", "008")))[0]["label"] == "008"


@pytest.fixture
def sixteen(tmp_path):
    return write(tmp_path / "a.jsonl", "\n".join(json.dumps({"prompt": f"p{n}", "label": n}) for n in range(16)))


@pytest.mark.parametrize(
    ("options", "first", "count"),
    [
        ({}, 0, 16),
        ({"total_epochs": 2, "index": 4}, 4, 28),
        ({"total_steps": 5, "index": 8}, 8, 12),
        ({"total_epochs": 3, "index": 20}, 20, 28),
        ({"total_steps": 10, "index": 24}, 24, 16),
        ({"total_epochs": 2, "batch_size": 5}, 0, 30),
        ({"index": 99}, 99, 0),
    ],
)
def test_a_reader_gives_whole_batches_from_its_index_to_its_end(sixteen, options, first, count):
    batches = list(TaskReader(sixteen, **options))
    assert all(len(batch) == options.get("batch_size", 4) for batch in batches)
    expected = [(n % 16, f"p{n % 16}", n % 16) for n in range(first, first + count)]
    assert [(task.row, task.prompt, task.label) for batch in batches for task in batch] == expected


def test_a_shuffled_stream_does_not_depend_on_where_or_how_it_is_read(sixteen):
    def rows(**options):
        return [task.row for batch in TaskReader(sixteen, total_epochs=3, shuffle=True, **options) for task in batch]

    assert rows(index=20, batch_size=7) == rows()[20:] != rows(seed=1)[20:]


@pytest.mark.parametrize("rows", [20, 255, 256, 257, 1000])
def test_each_epoch_holds_every_task_once_in_an_order_of_its_own(rows):
    def epoch(number, seed=0, shuffle=True):
        return [task_at(range(rows), number * rows + offset, shuffle, seed) for offset in range(rows)]

    orders = [epoch(0), epoch(1), epoch(0, seed=1), epoch(3, shuffle=False)]
    assert all(sorted(order) == orders[-1] for order in orders)
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize("header", ["PROMPT,LABEL", "prompt,label"])
def test_a_header_in_capitals_also_names_the_grader_the_choices_and_the_tools(tmp_path, header):
    rows = "a,B,gpqa,['x'],[{'name': 'f'}],7\nb,C,f1,,hammer,8\n"
    first, second = read(write(tmp_path / "a.csv", f"{header},RM_TYPE,Choices,Tools,ID\n{rows}"))
    assert [first[key] for key in ("label", "rm_type", "choices", "tools")] == ["B", "gpqa", ["x"], [{"name": "f"}]]
    assert second == {"prompt": "b", "label": "C", "rm_type": "f1", "RM_TYPE": "f1", "Tools": "hammer", "ID": "8"}


@pytest.mark.parametrize("orient", ["values", "columns"])
def test_a_table_without_names_has_columns_numbered_from_zero(tmp_path, orient):
    file = write(tmp_path / "a.json", pandas.DataFrame([["a", "1"], ["b", "2"]]).to_json(orient=orient))
    assert read(file, prompt_key="0", label_key="1") == [{"prompt": "a", "label": "1"}, {"prompt": "b", "label": "2"}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_single_row_of_lists_or_objects_is_not_taken_for_a_table(tmp_path, name):
    row = {"prompt": [{"role": "user", "content": "a"}], "label": ["b"]}
    assert read(write(tmp_path / name, json.dumps(row))) == [row]
    nested = write(tmp_path / name, json.dumps({"q": {"text": "a"}, "a": {"text": "b"}}))
    assert read(nested, prompt_key="q.text", label_key="a.text")[0]["label"] == "b"


def test_the_files_of_a_train_folder_are_all_read_whatever_words_their_names_have(tmp_path, caplog):
    for name in ("train/math", "train/code_eval", "test/math"):
        write(tmp_path / f"{name}.jsonl", json.dumps({"prompt": name, "label": 1}))
    assert [task["prompt"] for task in read(tmp_path)] == ["train/code_eval", "train/math"]
    assert "code_eval.jsonl, since its path says train" in caplog.text
    assert [task["prompt"] for task in read(tmp_path, split="test")] == ["test/math"]
    with pytest.raises(UserError, match="no split 'eval'"):
        read(tmp_path, split="eval")


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize(
    "other",
    [
        "test.jsonl",
        "code_eval.jsonl",
        "held-out.jsonl",
        "train/test-00000-of-00001.jsonl",
        "train/validation/a.jsonl",
        "test/train.jsonl",
        "train_test_split/test.jsonl",
        "train/more.xlsx",
    ],
)
def test_a_file_that_is_held_out_or_unreadable_is_left_out_and_named(tmp_path, caplog, other, split):
    caplog.set_level("INFO")
    write(tmp_path / "train" / "a.jsonl", LINES[0])
    write(tmp_path / other, LINES[1])
    assert read(tmp_path, split=split) == ROWS[:1]
    assert f"Not reading {other} in" in caplog.text


def test_a_linked_folder_is_read_once_and_a_broken_link_is_an_error(tmp_path):
    folder = write(tmp_path / "tasks" / "a.jsonl", LINES[0]).parent
    (folder / "more").symlink_to(write(tmp_path / "elsewhere" / "b.jsonl", LINES[1]).parent)
    (folder / "more" / "back").symlink_to(folder)
    assert read(folder) == ROWS
    (folder / "c.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(UserError, match=r"c\.jsonl"):
        read(folder)


def test_the_column_that_names_a_tested_function_may_have_capitals(tmp_path):
    [row] = read(write(tmp_path / "a.csv", "Prompt,Label,Entry_Point\na,b,add\n"))
    assert row["entry_point"] == "add"
