"""Task sets under a tokenizer: what reaches the template, what is skipped, and how a run resumes."""

import csv
import json
import tomllib

import datasets
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bridge.errors import UserError
from rollout import Args
from rollout.data.sets import PromptSet, TaskMix
from rollout.data.settings import DataSettings, TrainingSet
from rollout.scheduling.prompt_queue import PromptQueue, PromptQueueState

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}"
)
PROPERTIES = {"to": {"type": "string"}, "body": {"default": None, "type": "string"}, "name": {"type": "string"}}
TOOL = {"type": "function", "function": {"name": "send", "parameters": {"type": "object", "properties": PROPERTIES}}}


def tokenizer_of(backend):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


def by_character():
    """Each character is a token."""
    backend = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    backend.decoder = decoders.Fuse()
    return tokenizer_of(backend)


def by_word():
    """Each word is a token, however long, and spaces are none."""
    backend = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer_of(backend)


def write(file, rows):
    file.write_text("".join(json.dumps({"label": "1"} | row) + "\n" for row in rows))
    return file


def prompt_set(file, tokenizer=None, args=(), **settings):
    args = Args(**{"rm_type": "f1"} | dict(args), tokenizer=tokenizer or by_character())
    return PromptSet(file.stem, TrainingSet(path=str(file), **settings), args, "train")


def text_of(prompts):
    return "".join(map(chr, prompts.sample(prompts.tasks[0]).tokens))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "text.parquet", "texts.parquet"])
def test_a_tool_reaches_the_template_with_its_order_and_its_nulls(tmp_path, name):
    file, row = tmp_path / name, {"prompt": "Hi", "label": "1", "tools": [TOOL]}
    if name.endswith("parquet"):
        tools = json.dumps([TOOL]) if name == "text.parquet" else [json.dumps(TOOL)]
        datasets.Dataset.from_list([row | {"tools": tools}]).to_parquet(file)
    elif name.endswith("csv"):
        with file.open("w") as text:
            csv.writer(text).writerows([row, ["Hi", "1", json.dumps([TOOL])]])
    else:
        file.write_text(json.dumps([row] if name == "a.json" else row))
    assert text_of(prompt_set(file)) == json.dumps([TOOL]) + "<user>Hi"


def test_a_calls_arguments_are_as_written_but_a_messages_null_field_is_absent(tmp_path):
    call = {"function": {"name": "send", "arguments": {"to": "Al", "body": None}}}
    messages = [
        {"role": "user", "content": "Hi", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Sent", "tool_calls": None},
    ]
    prompts = prompt_set(write(tmp_path / "a.jsonl", [{"prompt": messages}]))
    assert '{"to": "Al", "body": null}' in text_of(prompts)
    assert [list(message) for message in prompts.tasks[0].prompt[:2]] == [["role", "content"], ["role", "tool_calls"]]


@pytest.mark.parametrize("place", ["text", "message", "tool"])
def test_a_huge_prompt_is_skipped_after_tokenizing_a_small_part_of_it(tmp_path, monkeypatch, place):
    huge, tokenizer, sizes = "word " * 2_000_000, by_character(), []
    row = {
        "text": {"prompt": huge},
        "message": {"prompt": [{"role": "user", "content": huge}]},
        "tool": {"prompt": "Hi", "tools": [{"description": huge}]},
    }[place]
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how))
    prompts = prompt_set(write(tmp_path / "a.jsonl", [{"prompt": "Hi"}, row]), tokenizer, max_prompt_tokens=500)
    assert [task.row for task in prompts.tasks] == [0]
    assert "line 2: the column 'prompt' makes more than the 500 tokens that fit" in prompts.tasks.first_skipped
    assert 0 < sum(sizes) < len(huge) / 100


def test_a_long_prompt_is_kept_exactly_if_its_tokens_fit(tmp_path):
    texts = ["x" * 300_000, "a" + " " * 300_000 + "b", ("x" * 99 + " ") * 3000, ("x" * 99 + " ") * 3001]
    file = write(tmp_path / "a.jsonl", [{"prompt": text} for text in texts])
    assert [task.row for task in prompt_set(file, by_word(), max_prompt_tokens=3000).tasks] == [0, 1, 2]


@pytest.mark.parametrize("label", ["", "#DIV/0!", "(12)"])
def test_a_label_that_its_grader_cannot_use_is_reported_with_its_line(tmp_path, label):
    file = write(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "b", "label": label}])
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: .*label"):
        prompt_set(file, rm_type="gsm8k")


@pytest.mark.parametrize(
    "change", [{"rm_type": "gsm8k"}, {"args": {"rm_type": "gsm8k"}}, {"args": {"rewards": {"r": {"rm_type": "gsm8k"}}}}]
)
def test_labels_are_checked_again_when_the_grader_changes(tmp_path, change):
    file = write(tmp_path / "a.jsonl", [{"prompt": "a", "label": "Paris"}])
    assert len(prompt_set(file).tasks) == 1
    with pytest.raises(UserError, match="line 1: "):
        prompt_set(file, **change)


def test_a_set_whose_choices_may_count_from_0_or_1_is_refused_until_it_says_which(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"prompt": "a", "label": n, "choices": list("wxyz")} for n in ("1", "3")])
    for _ in ("from the file", "not from a cache"):
        with pytest.raises(UserError, match=r"a\.jsonl.*label_kind"):
            prompt_set(file, rm_type="gpqa")
    prompts = prompt_set(file, rm_type="gpqa", label_kind="from_1")
    assert prompts.sample(prompts.tasks[0]).metadata["label_kind"] == "from_1"


def mixture_of(sets, **data):
    return TaskMix(sets, 1, DataSettings(**data), seed=0)


def resume(mixture, state, groups):
    """The set and row of the next groups, and the state after them as it would be read back from a file."""
    feed = PromptQueue(Args(), mixture)
    feed.load(1, state)
    drawn = [(group[0].task_set, group[0].row) for group in feed.take(2, groups)]
    return drawn, PromptQueueState.model_validate_json(feed.save(2).model_dump_json())


def rows_of(name, drawn):
    return [row for task_set, row in drawn if task_set == name]


@pytest.fixture
def weighted(tmp_path):
    files = {name: write(tmp_path / f"{name}.jsonl", [{"prompt": f"{name}{n}"} for n in range(30)]) for name in "ab"}
    return lambda **weights: [prompt_set(files[name], weight=weight) for name, weight in weights.items()]


def test_each_set_goes_on_where_it_was_when_the_weights_or_the_sets_change(weighted):
    drawn, state = [], PromptQueueState()
    for weights, shares in [({"a": 3, "b": 1}, 9), ({"b": 3, "a": 1}, 3), ({"b": 1}, 0), ({"a": 1, "b": 1}, 6)]:
        more, state = resume(mixture_of(weighted(**weights), shuffle=False, may_change=True), state, 12)
        assert len(rows_of("a", more)) == shares
        drawn += more
    assert (rows_of("a", drawn), rows_of("b", drawn)) == (list(range(18)), list(range(30)))


# What release 0.1.0 stored and drew with the files of these tests.
FORMAT_1_STATE = {
    "taken": 10,
    "unfinished": [],
    "tasks": {
        "a": "30 tasks (digest ad09d1a56430c6cb, shuffled by the seed 0)",
        "b": "30 tasks (digest 5a0346b7da5dcedb, shuffled by the seed 0)",
    },
}
FORMAT_1_STREAM = list(
    zip("aaab" * 5, [29, 16, 5, 29, 21, 27, 22, 16, 9, 3, 26, 5, 20, 17, 1, 21, 12, 13, 18, 27], strict=True)
)


def test_a_position_of_format_1_goes_on_as_an_unbroken_run_would(weighted):
    drawn, _ = resume(mixture_of(weighted(a=3, b=1)), PromptQueueState(**FORMAT_1_STATE), 10)
    assert drawn == FORMAT_1_STREAM[10:]


def test_a_position_of_format_1_is_divided_by_the_weights_of_the_stored_config(weighted):
    mixture = mixture_of(weighted(b=3, a=1))
    mixture.recall_weights(tomllib.loads("[sets.a]\nweight = 3.0\n[sets.b]\nweight = 1.0"))
    drawn, _ = resume(mixture, PromptQueueState(**FORMAT_1_STATE), 8)
    assert (len(rows_of("a", drawn)), len(rows_of("b", drawn))) == (2, 6)
    for name, count in ("a", 2), ("b", 3):
        assert rows_of(name, drawn)[:count] == rows_of(name, FORMAT_1_STREAM[10:])[:count]


FUNCTION = {"arguments": {"z": None, "a": 1}, "name": "f"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": FUNCTION}]}
CHANGED_ROWS = [
    {"prompt": "Hi", "tools": [TOOL]},
    {"prompt": "Hi", "tools": json.dumps([TOOL]), "topic": {"z": None, "a": 1}},
    {"prompt": "Hi", "metadata": {"tools": [{"z": None, "a": 1}]}},
    {"prompt": [{"content": [{"type": "text", "text": "x" * 170}], "role": "user"}]},
    {"prompt": [{"content": "Hi", "role": "user"}, CALL, {"role": "tool", "content": "Sent"}]},
    {"prompt": "Bye"},
]


@pytest.mark.parametrize(
    ("limit", "stored", "stream"),
    [
        (None, "6 tasks (digest 9cf4aa1df5c7933e, shuffled by the seed 0)", [1, 2, 5, 4, 3, 0, 3, 2]),
        # The rows with TOOL fitted only without their null, and the one with parts fits only now that they are text.
        (200, "5 tasks (digest f12b1b0ded6e6d31, shuffled by the seed 0)", [1, 2, 0, 5, 4, 4, 2, 0, 5, 1, 0, 2, 1, 5]),
    ],
)
def test_a_run_of_format_1_resumes_although_its_prompts_have_other_tokens(tmp_path, limit, stored, stream):
    file, state, drawn = write(tmp_path / "a.jsonl", CHANGED_ROWS), PromptQueueState(taken=2, tasks={"a": stored}), []
    for _ in range(2):
        more, state = resume(mixture_of([prompt_set(file, max_prompt_tokens=limit)]), state, 3)
        drawn += rows_of("a", more)
    assert drawn == [row for row in stream[2:] if not (limit and row in (0, 1))][:6]

    write(file, [*CHANGED_ROWS[:-1], {"prompt": "Another"}])
    with pytest.raises(UserError, match=r"set data\.may_change"):
        resume(mixture_of([prompt_set(file, max_prompt_tokens=limit)]), state, 1)
