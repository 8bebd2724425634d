import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.errors import UserError
from rollout.gateway.messages import Call, Chat, Message, as_message, function_tool
from rollout.gateway.parsing import ReplyParser, choose_format, hidden_tokens, parse_reply
from rollout.gateway.template import Template
from rollout.gateway.tool_call_formats import FORMATS
from tests.support.scripted_server import hermes, smollm2

TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}, "flags": {"type": "array"}}
TOOLS = [function_tool("write", "Writes.", {"type": "object", "properties": TYPES})]
ARGUMENTS = {"text": '7 {"é"}\n  indented', "count": 3, "flags": [True]}


def chosen(name, template=None):
    return choose_format(name, smollm2(template), Template(smollm2(template), {}))


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3", "hermes"),
        ("qwen3_coder", "qwen3_coder"),
        ("llama3_1", "llama3_json"),
        ("llama3_2", "llama3_json"),
        ("glm4moe", "glm45"),
    ],
)
def test_a_call_is_read_back_as_the_models_own_template_writes_it(template, name):
    call = {"type": "function", "function": {"name": "write", "arguments": ARGUMENTS}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    text = smollm2(template).apply_chat_template(messages, TOOLS, tokenize=False).partition("Go.")[2]
    assert chosen("auto", template) is FORMATS[name]
    assert as_message(parse_reply(FORMATS[name], text.removesuffix("<|eot_id|>"), "", TOOLS)).calls == (
        Call("write", ARGUMENTS),
    )


def test_bare_values_take_their_types_through_references_and_need_no_closing_tag():
    properties = {"at": {"$ref": "#/$defs/Point"}, "level": {"enum": [1, 2]}, "text": {"type": "string"}}
    tool = function_tool("f", "", {"properties": properties, "$defs": {"Point": {"type": "object"}}})
    text = '<tool_call><function=f><parameter=at>{"x": 1}</parameter><parameter=level>2<parameter=text>3'
    said = as_message(parse_reply(FORMATS["qwen3_coder"], text, "", [tool]))
    assert said.calls == (Call("f", {"at": {"x": 1}, "level": 2, "text": "3"}),)


def test_several_system_messages_reach_a_template_that_takes_one():
    roles = ("system", "system", "user", "assistant", "system", "user")
    text = Template(smollm2("qwen3_5_think"), {}).text(Chat([Message(r, f"[{n}]") for n, r in enumerate(roles)]))
    assert "system\n[0]\n\n[1]<|im_end|>" in text
    assert "user\n[4]" in text


def test_a_template_whose_calls_no_parser_reads_draws_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        chosen("auto", "lfm2_2_5")
    assert "Set gateway.tool_parser" in caplog.text


def test_a_parser_may_be_a_response_template_in_a_file(tmp_path):
    calls = {"open": "[", "close": "]", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    file = tmp_path / "own.json"
    file.write_text(json.dumps({"start_anchor": "A:", "fields": {"content": {}, "tool_calls": calls}}), "utf-8-sig")
    said = as_message(parse_reply(chosen(str(file)), 'So [{"name": "write"}]', "A:", TOOLS))
    assert said == Message("assistant", "So ", calls=(Call("write", {}),))
    file.write_text(file.read_text("utf-8-sig").replace("tool_calls", "tool_call"))
    with pytest.raises(UserError, match="no fields other than content"):
        chosen(str(file))
    file.write_text("{}")
    with pytest.raises(UserError, match=r"own\.json is not a response template"):
        chosen(str(file))
    with pytest.raises(UserError, match="Did you mean hermes"):
        chosen("herms")


@pytest.mark.parametrize(
    "inside",
    [
        '{"name": "write", "arguments": {"text": ',
        "[1]",
        '{"arguments": {}}',
        '{"name": "write", "parameters": {"count": 1}}',
        '{"name": "write", "arguments": "x"}',
        '{"name": "write", "arguments": {"count": NaN}}',
        '{"name": "write", "arguments": {"text": "\\ud800"}}',
        "[" * 5000,
        "",
    ],
    ids=lambda inside: inside[:50],
)
def test_a_broken_call_stays_text(inside):
    text = f"Well. <tool_call>{inside}</tool_call>"
    assert as_message(parse_reply(FORMATS["hermes"], text, "", TOOLS)) == Message("assistant", text)


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("assistant\n<think>\n", "Begun.\n</think>\n\nSo.", "Begun.", "So."),
        ("assistant\n<think>\n\n</think>\n\n", "So.", "", "So."),
        ("user: <think> is a tag\nassistant\n", "Write <think>this</think>.", "", "Write <think>this</think>."),
        ("", f"<think>Perhaps {hermes('write')}</think>No.", f"Perhaps {hermes('write')}", "No."),
    ],
)
def test_reasoning_opens_only_at_the_start(prompt, text, reasoning, content):
    assert as_message(parse_reply(FORMATS["hermes"], text, prompt, TOOLS)) == Message("assistant", content, reasoning)


PIECES = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    hermes("write", count=1),
    "STOP",
    "ST",
    "\n",
    " ",
    "a",
    "🙂",
    "<",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.integers(1, 5), st.booleans())
def test_a_streamed_reply_is_the_one_read_whole(text, size, cut):
    tokenizer, format = smollm2(), FORMATS["hermes"]
    reader = ReplyParser(tokenizer, format, hidden_tokens(tokenizer, format), Chat([], TOOLS, stop=["STOP"]), "")
    tokens = tokenizer.encode(text)
    parts = [part for at in range(0, len(tokens), size) for part in reader.feed(tokens[at : at + size])]
    parts += reader.finish([tokenizer.eos_token_id], cut)
    assert as_message(parts) == as_message(parse_reply(format, text.partition("STOP")[0], "", [] if cut else TOOLS))
    assert reader.stop_text == ("STOP" if "STOP" in text else None)
