"""Supervised training masks all but the assistant's turns, whatever the chat template."""

import json
import re
from itertools import groupby

import numpy as np
import pytest
from tokenizers import AddedToken

from bridge.errors import UserError
from rollout import Args, Sample
from rollout.data.demonstrations import DemonstrationSet
from rollout.data.prompts import render_prompt
from rollout.data.sets import PromptSet
from rollout.data.settings import TrainingSet
from rollout.scheduling.demonstrations import HeldOutLoss
from tests.support.templates import PUBLISHED, WRITTEN, tokenizer_with
from tests.support.tiers import repeat

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells weather.", "parameters": SCHEMA}}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, *cities, **more):
    functions = {f"call_{city}": {"name": "forecast", "arguments": {"city": city}} for city in cities}
    calls = [{"id": id, "type": "function", "function": function} for id, function in functions.items()]
    return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {}), **more}


def result(city, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call_{city}", "name": "forecast"}


def runs(tokenizer, sample):
    """The sample's text in stretches, each with whether it is trained."""
    mask = [0] * (len(sample.tokens) - sample.response_length) + sample.loss_mask
    stretches = groupby(zip(sample.tokens, mask, strict=True), lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in run]), is_trained) for is_trained, run in stretches]


def marked(tokenizer, samples):
    return ["".join(f"«{text}»" if on else text for text, on in runs(tokenizer, sample)) for sample in samples]


def trained(tokenizer, samples):
    return [text for sample in samples for text, is_trained in runs(tokenizer, sample) if is_trained]


@pytest.fixture
def read(tmp_path):
    def read(tokenizer, *rows, args=(), **settings):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = TrainingSet(path=str(tmp_path / "rows.jsonl"), **settings)
        return DemonstrationSet("train", settings, Args(tokenizer=tokenizer, **dict(args)), "train")

    return read


@pytest.fixture
def shown(read):
    """Gives the samples of one row as text, with the trained tokens between « and »."""

    def shown(template, row, variables=(), **settings):
        tokenizer = tokenizer_with(template) if isinstance(template, str) else template
        if isinstance(row, list):
            row, settings = {"messages": row}, {"prompt_key": "messages"}
        rows = read(tokenizer, row, args={"chat_template_kwargs": dict(variables)}, **settings)
        return marked(tokenizer, rows.group(rows.tasks[0], 0))

    return shown


# The assistant writes the words that start with Say or Think, and no others.
TWO_TURNS = [user("Ask-one"), reply("Say-one"), user("Ask-two"), reply("Say-two")]
ONE_CALL = [user("Ask-one"), reply("", "Say-city"), result("Say-city", "Sky-one"), reply("Say-one")]
CHATS = [
    {"messages": [{"role": "system", "content": "Rule-one"}, *TWO_TURNS, user("Ask-last")]},
    {"messages": [*ONE_CALL, user("Ask-two"), reply("Say-two")], "tools": TOOLS},
    {
        "messages": [
            *(user("Ask-one"), reply("Say-one", "Say-city", "Say-town")),
            *(result("Say-city", "Sky-one"), result("Say-town", "Sky-two"), reply("Say-two")),
        ],
        "tools": TOOLS,
    },
]
THINKING_CHATS = [
    {"messages": [user("Ask-one"), first, user("Ask-two"), second]}
    for first, second in [
        (reply("Say-one", reasoning_content="Think-one"), reply("Say-two", reasoning_content="Think-two")),
        (reply("<think>\nThink-one\n</think>\n\nSay-one"), reply("<think>\nThink-two\n</think>\n\nSay-two")),
    ]
]
THINKING_CALL = [ONE_CALL[0], ONE_CALL[1] | {"reasoning_content": "Think-one"}, ONE_CALL[2]]
THINKING_CHATS += [{"messages": [*THINKING_CALL, reply("Say-two", reasoning_content="Think-two")], "tools": TOOLS}]
# These show `reasoning_content` only before a tool call.
WITHOUT_LAST_THOUGHT = re.compile(r"gemma4(_v[34789])?(_training)?")
THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}}
WORD = re.compile(r"(?<!call_)(?:Say|Think|Ask|Sky|Rule)-[a-z]+")
EVERY_TEMPLATE = [repeat(name) if re.search(r"_training|_v\d", name) else name for name in sorted(PUBLISHED | WRITTEN)]
WITH_MARKERS = [repeat(name) if re.search(r"_v\d", name) else name for name in sorted(PUBLISHED) if "_training" in name]


def check_words(tokenizer, rows, chats):
    for task, chat in zip(rows.tasks, chats, strict=True):
        replies = trained(tokenizer, rows.group(task, 0))
        written = [word for word in WORD.findall(json.dumps(chat)) if word.startswith(("Say", "Think"))]
        assert sorted(WORD.findall(" ".join(replies))) == sorted(written)
        assert all(text.endswith(">") and text.count("</think>") <= 1 for text in replies)


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_every_template_trains_each_word_of_the_assistant_once_and_no_other(read, name):
    tokenizer = tokenizer_with(name)
    check_words(tokenizer, read(tokenizer, *CHATS, prompt_key="messages"), CHATS)
    chats = THINKING_CHATS[1:2] if WITHOUT_LAST_THOUGHT.fullmatch(name) else THINKING_CHATS
    check_words(tokenizer, read(tokenizer, *chats, args=THINKING, prompt_key="messages"), chats)


def marked_by_template(tokenizer, messages, tools=None):
    """The replies that a template's generation markers enclose, which is what TRL trains."""
    encoded = tokenizer.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    tokens, mask = encoded["input_ids"], encoded["assistant_masks"]
    return trained(tokenizer, [Sample(tokens=tokens, response_length=len(tokens), loss_mask=mask)])


@pytest.mark.parametrize("name", WITH_MARKERS)
def test_the_replies_are_those_that_trl_marks_but_for_white_space_around_them(read, name):
    tokenizer = tokenizer_with(name)
    rows = read(tokenizer, {"messages": TWO_TURNS}, prompt_key="messages")
    ours = trained(tokenizer, rows.group(rows.tasks[0], 0))
    messages = TWO_TURNS
    if name.startswith(("idefics", "llava", "smolvlm")):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    theirs = [marked_by_template(tokenizer, messages[:end])[-1] for end in (2, 4)]
    if name.startswith("nemotron"):  # TRL also trains this tag, which a server's prompt already has.
        theirs = [text.removeprefix("<think>") for text in theirs]
    if name.startswith("phi"):  # TRL also trains an EOS after the end of the turn.
        theirs = [text.removesuffix("</s>") for text in theirs]
    assert [text.strip() for text in ours] == [text.strip() for text in theirs]


def test_turns_share_a_sample_while_the_template_leaves_earlier_ones_alone(shown):
    assert shown("phi3", TWO_TURNS) == [
        "<|user|>\nAsk-one<|end|>\n<|assistant|>\n«Say-one<|end|>»\n"
        "<|user|>\nAsk-two<|end|>\n<|assistant|>\n«Say-two<|end|>»"
    ]


@pytest.mark.parametrize("chat", THINKING_CHATS[:2])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nThink-{0}\n</think>\n\nSay-{0}<|im_end|>"),
        ("deepseek_r1_distill", "Think-{0}\n</think>\n\nSay-{0}<\uff5cend▁of▁sentence\uff5c>"),
    ],
)
def test_reasoning_that_a_template_drops_is_trained_after_the_prompt_that_a_server_gets(shown, name, expected, chat):
    args, messages = Args(tokenizer=tokenizer_with(name)), chat["messages"]
    prompts = [render_prompt(args, Sample(prompt=messages[:end])) for end in (1, 3)]
    assert "Think-one" not in prompts[1]
    assert shown(name, messages) == [
        f"{prompts[0]}«{expected.format('one')}»",
        f"{prompts[1]}«{expected.format('two')}»",
    ]


def test_an_empty_thought_that_only_the_prompt_has_is_kept(shown):
    [text] = shown("gemma4_v10", TWO_TURNS[:2])
    assert text.endswith("<|turn>model\n<|channel>thought\n<channel|>«Say-one<turn|>»")


def test_without_an_end_of_turn_token_the_next_speakers_token_or_eos_is_trained(shown):
    [text] = shown("glm4moe", {"messages": ONE_CALL, "tools": TOOLS}, prompt_key="messages")
    assert "</tool_call><|observation|>»\n<tool_response>" in text
    assert text.endswith("Say-one<|user|>»")
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert shown(plain, TWO_TURNS[:2]) == ["user: Ask-one\nassistant:« Say-one</s>»"]


def test_a_header_that_swallows_a_replys_spaces_is_not_trained(shown):
    tokenizer = tokenizer_with("phi4_mini")
    tokenizer.add_tokens([AddedToken("<|assistant|>", rstrip=True, special=True)])
    assert shown(tokenizer, [user("a"), reply(" b")]) == ["<|user|>a<|end|><|assistant|>«b<|end|>»"]


def test_a_user_who_quotes_the_reply_or_its_header_is_not_trained(shown):
    quote = "b<|end|><|assistant|>b"
    assert shown("phi4_mini", [user(quote), reply("b")]) == [f"<|user|>{quote}<|end|><|assistant|>«b<|end|>»"]


def test_a_greeting_and_a_message_of_weight_zero_are_only_context(shown):
    [text] = shown("phi4_mini", [reply("a"), user("b"), reply("c", weight=0), user("d"), reply("e", weight=1)])
    assert re.findall("«(.*?)»", text) == ["e<|end|>"]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "a", "label": 42}, {}, ["42<|end|>"]),
        ({"prompt": "a", "answer": "b", "label": "c"}, {"label_key": "answer"}, ["b<|end|>"]),
        ({"prompt": TWO_TURNS[:3], "completion": [reply("b")]}, {}, ["b<|end|>"]),
        ({"prompt": [user("a")], "completion": TWO_TURNS[1:]}, {}, ["Say-one<|end|>", "Say-two<|end|>"]),
        ({"messages": TWO_TURNS[:3], "label": "good"}, {"prompt_key": "messages"}, ["Say-one<|end|>"]),
        ({"prompt": TWO_TURNS[:2], "label": "good"}, {"label_key": ""}, ["Say-one<|end|>"]),
        ({"prompt": "2+2=", "completion": "4"}, {"apply_chat_template": False}, ["4</s>"]),
    ],
)
def test_a_completion_alone_is_trained_and_a_whole_chat_needs_none(shown, row, settings, expected):
    [text] = shown("phi4_mini", row, **settings)
    assert re.findall("«(.*?)»", text) == expected


def test_a_plain_prompt_keeps_its_tokens_where_one_would_span_the_boundary(shown):
    tokenizer = tokenizer_with("phi3")
    tokenizer.add_tokens([" yes"])
    assert shown(tokenizer, {"prompt": "So: ", "label": "yes"}, apply_chat_template=False) == ["So: «yes</s>»"]


REORDERS = "{% for m in messages | reverse %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize(
    ("template", "row", "settings", "cause"),
    [
        ("qwen3", {"prompt": TWO_TURNS[:3], "answer": "b"}, {}, "the prompt has no completion"),
        ("qwen3", [user("a")], {}, "no assistant's message to train on"),
        ("qwen3", {"prompt": "a", "label": {"b": 1}}, {}, "must be text, or messages"),
        ("qwen3", {"prompt": "a", "label": " "}, {}, "must be text, or messages"),
        ("qwen3", {"prompt": TWO_TURNS, "label": "b"}, {}, "has a completion too"),
        ("qwen3", {"prompt": "a"}, {"apply_chat_template": False}, "needs a completion that is text"),
        ("", {"prompt": "a", "label": "b"}, {}, "no chat template"),
        (REORDERS, {"prompt": "a", "label": "b"}, {}, "leaves out its reasoning or some of its text"),
        ("deepseekv3_v5", {"prompt": "a", "label": "<think>b</think>c"}, {}, "thinking turned off"),
        ("gemma4", THINKING_CHATS[0]["messages"], {}, "leaves out its reasoning"),
        ("gemma4", {"prompt": "a", "label": "<|channel>thought\nb<channel|>c"}, {}, "leaves out its reasoning"),
    ],
)
def test_a_row_that_cannot_be_masked_is_refused_with_its_line(shown, template, row, settings, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{cause}"):
        shown(template, row, **settings)


def test_a_row_that_does_not_fit_is_skipped_and_never_cut(read, caplog):
    rows = [{"prompt": "a", "label": "b" * length} for length in (8, 9, 100_000)]
    found = read(tokenizer_with("phi3"), *rows, args={"max_total_tokens": 10}, apply_chat_template=False)
    assert [task.row for task in found.tasks] == [0]
    assert (found.tasks.skipped, found.tasks.longest) == (2, 10)


def test_the_held_out_loss_weighs_tokens_equally_within_a_set_and_a_data_source(read, monkeypatch):
    monkeypatch.setattr("rollout.scheduling.demonstrations.ROWS_AT_ONCE", 2)
    rows = [
        {"prompt": "a", "label": "b" * length, "data_source": name}
        for length, name in zip((1, 3, 5), "xyx", strict=True)
    ]
    held_out = HeldOutLoss([read(tokenizer_with("phi3"), *rows, apply_chat_template=False)])

    def minus_length(samples):
        return [np.full(sample.response_length, -sample.response_length) for sample in samples]

    assert held_out.measure(minus_length, 0, on_wait=len) == {
        "eval_loss": (4 + 16 + 36) / 12,
        "eval/train/loss": (4 + 16 + 36) / 12,
        "eval/train/source/x/loss": (4 + 36) / 8,
        "eval/train/source/y/loss": 4,
    }


def test_a_file_that_was_checked_for_rl_is_checked_again(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
    settings = TrainingSet(path=str(tmp_path / "rows.jsonl"), label_key="")
    args = Args(tokenizer=tokenizer_with("qwen3"), custom_rm_path="rollout.episodes.teacher.no_reward")
    PromptSet("train", settings, args, "train")
    with pytest.raises(UserError, match="no assistant's message"):
        DemonstrationSet("train", settings, args, "train")


def test_rows_that_were_checked_as_whole_chats_are_checked_again_as_prompts_with_completions(read):
    tokenizer = tokenizer_with("qwen2_5")
    chats = read(tokenizer, {"prompt": TWO_TURNS, "completion": "Say-three"}, label_key="")
    with pytest.raises(UserError, match="the row has a completion too"):
        DemonstrationSet("train", TrainingSet(path=chats.settings.path), Args(tokenizer=tokenizer), "train")


def test_a_row_with_images_is_refused_if_the_model_could_see_them_or_the_prompt_points_to_them(read):
    tokenizer = tokenizer_with("qwen2_5")
    row = {"prompt": "Ask-one", "completion": "Say-one", "images": ["cat.png"]}
    settings = read(tokenizer, row).settings
    with pytest.raises(UserError, match="line 1: the column 'images' adds image input"):
        DemonstrationSet("train", settings, Args(tokenizer=tokenizer, model_has_tower=True), "train")
    with pytest.raises(UserError, match="line 1: the column 'images' adds image input"):
        read(tokenizer, row | {"prompt": "<image> Ask-one"})
