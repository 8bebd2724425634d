import json

import pytest

from bridge.errors import UserError
from rollout.tasks import read_tasks, task_at

ROWS = [
    {"prompt": "Grüße\u2028aus Köln", "label": "007", "topic": "x"},
    {"prompt": [{"role": "user", "content": "b"}], "label": 0},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tasks.jsonl"


@pytest.mark.parametrize(
    "text",
    ["\n".join(LINES), "\r\n".join(LINES) + "\r\n", "\ufeff" + "\n".join(LINES), "\n" + " \n\n".join(LINES) + "\n\n"],
)
def test_a_file_reads_the_same_however_it_was_saved(file, text):
    file.write_bytes(text.encode())
    assert [(t.row, t.prompt, t.label, t.metadata) for t in read_tasks(file)] == [
        (0, ROWS[0]["prompt"], "007", {"topic": "x"}),
        (1, ROWS[1]["prompt"], 0, {}),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "label": ', "line 2, column"),
        ("[1]", "line 2: each line must be one JSON object"),
        (
            '{"question": "a", "label": 1}',
            "line 2: no value in the column 'prompt'. Its columns are 'question', 'label'",
        ),
        ('{"prompt": "a", "label": null}', "line 2: no value in the column 'label'"),
        ('{"prompt": [{"role": "user", "content": null}], "label": 1}', "line 2: the column 'prompt' must be text"),
        ('{"prompt": 5, "label": 1}', "line 2: the column 'prompt' must be text"),
        ('{"prompt": [{"content": "a"}], "label": 1}', "line 2: the column 'prompt' must be text"),
    ],
)
def test_a_bad_row_is_reported_with_file_line_and_column(file, line, message):
    file.write_text(f"{LINES[0]}\n{line}\n")
    with pytest.raises(UserError, match=f"tasks.jsonl, {message}"):
        read_tasks(file)


@pytest.mark.parametrize(("content", "message"), [(b"\n", "no tasks"), (LINES[0].encode("utf-16"), "not UTF-8")])
def test_an_unusable_file_is_refused(file, content, message):
    file.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_tasks(file)


def test_tasks_may_have_other_columns_and_no_label(file):
    file.write_text('{"question": "a"}')
    [task] = read_tasks(file, prompt_key="question", label_key="")
    assert (task.prompt, task.label) == ("a", None)


def test_each_epoch_holds_every_task_once_in_an_order_of_its_own():
    def epoch(number, seed=0, shuffle=True):
        return [task_at(range(20), number * 20 + offset, shuffle, seed) for offset in range(20)]

    orders = [epoch(0), epoch(1), epoch(0, seed=1), epoch(3, shuffle=False)]
    assert all(sorted(order) == orders[-1] for order in orders)
    assert len(set(map(tuple, orders))) == 4
    assert epoch(0) == orders[0]
