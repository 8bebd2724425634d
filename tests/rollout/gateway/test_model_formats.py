"""Whole episodes of models that reason and call tools, each in its own markup and under its own chat template."""

import json
import re
from functools import cache
from typing import NamedTuple

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.gateway.messages import Call, Chat, Message, as_message, function_tool
from rollout.gateway.parsing import ReplyParser, choose_format, hidden_tokens, parse_reply
from rollout.gateway.template import Template
from tests.support import scripted_server
from tests.support.scripted_server import ScriptedServer, played
from tests.support.templates import tokenizer_with
from tests.support.tiers import repeat

TYPES = {"n": "integer", "text": "string", "sure": "boolean", "tags": "array", "-h": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": type, "description": "Any."} for key, type in TYPES.items()}}
TOOLS = [function_tool("note", "Notes.", SCHEMA)]
USER = {"role": "user", "content": "Hello."}
AWKWARD = {"-h": {"Content-Type": "a,b:c", "x": [1.5]}, "n": 3, "sure": True, "tags": ["]"], "text": '7 {"é"}\n \\n'}
BAR, BLOCK = "\uff5c", "\u2581"


def deepseek(text):
    return re.sub(r"<([a-z ]+)>", lambda name: f"<{BAR}{name[1].replace(' ', BLOCK)}{BAR}>", text)


class Model(NamedTuple):
    """How a model writes a thought (T), a call with the argument N, and an answer (A), and the tokens that end them."""

    thought: str
    call: str
    call_stop: str
    stop: str
    answer: str = "A"
    variables: dict = {}  # noqa: RUF012
    keeps_thoughts: bool = False
    """Whether the template still shows reasoning after the user's next message."""
    writes_calls: bool = True
    """Whether the template can render the episode as it is, with no rewrite."""


END = "<|im_end|>"
HERMES = '<tool_call>\n{"name": "note", "arguments": {"n": N}}\n</tool_call>'
XML = "<tool_call>\n<function=note>\n<parameter=n>\nN\n</parameter>\n</function>\n</tool_call>"
QWEN3_5 = Model("T\n</think>\n\n", XML, END, END)
TAUGHT = Model("<think>\nT\n</think>\n\n", HERMES, END, END, keeps_thoughts=True, writes_calls=False)
GEMMA4 = Model(
    "<|channel>thought\nT\n<channel|>",
    "<|tool_call>call:note{n:N}<tool_call|>",
    "<|tool_response>",
    "<turn|>",
    variables={"enable_thinking": True},
)
MISTRAL = Model("[THINK]T[/THINK]", '[TOOL_CALLS]note[ARGS]{"n": N}', "</s>", "</s>", keeps_thoughts=True)
DEEPSEEK_END = deepseek("<end of sentence>")
DEEPSEEK = Model("", "", DEEPSEEK_END, DEEPSEEK_END, keeps_thoughts=True, writes_calls=False)
DEEPSEEK_CALL = deepseek("<tool calls begin><tool call begin>%s<tool call end><tool calls end>")
MODELS = {
    "gptoss": Model(
        "<|channel|>analysis<|message|>T<|end|><|start|>assistant",
        ' to=functions.note<|channel|>commentary json<|message|>{"n": N}',
        "<|call|>",
        "<|return|>",
        "<|channel|>final<|message|>A",
    ),
    "gemma4_v10": GEMMA4,
    "gemma4_v5": GEMMA4,
    "gemma4": GEMMA4,
    "qwen3_5_think": QWEN3_5,
    "qwen3_6": QWEN3_5._replace(variables={"preserve_thinking": True}, keeps_thoughts=True),
    "qwen3_5_nothink": QWEN3_5._replace(thought=""),
    "qwen3_thinking_2507": QWEN3_5._replace(call=HERMES),  # Qwen3-Next has this template and the next.
    "qwen3_instruct_2507": Model("", HERMES, END, END, keeps_thoughts=True),
    "qwen2_5": TAUGHT,  # MiMo's.
    "glm4_7": Model(
        "T</think>",
        "<tool_call>note<arg_key>n</arg_key><arg_value>N</arg_value></tool_call>",
        "<|observation|>",
        "<|user|>",
    ),
    "deepseekv3_v4": DEEPSEEK._replace(call=DEEPSEEK_CALL % deepseek('function<tool sep>note\n```json\n{"n": N}\n```')),
    "deepseekv3_v5": DEEPSEEK._replace(call=DEEPSEEK_CALL % deepseek('note<tool sep>{"n": N}')),
    "deepseekv3_v3": DEEPSEEK._replace(call=HERMES),
    "mistral_medium_3_5": MISTRAL,
    "mistral_with_ids": MISTRAL._replace(call='[TOOL_CALLS]note[CALL_ID]callid00N[ARGS]{"n": N}', writes_calls=False),
    "mistral_with_list": MISTRAL._replace(
        call='[TOOL_CALLS][{"name": "note", "arguments": {"n": N}, "id": "callid00N"}]', writes_calls=False
    ),
    "smollm3": TAUGHT,
    "moonlight": TAUGHT._replace(thought=""),
    "gemma3": TAUGHT._replace(thought="", call_stop="<end_of_turn>", stop="<end_of_turn>"),
}


def turn(model, number, calls):
    """A scripted reply. It is a function of the prompt, which may have opened the thought."""
    thought = re.sub(r"\bT\b", f"Thought {number}.", model.thought)
    said = re.sub(r"N(?![A-Z_])", str(number), model.call) if calls else model.answer.replace("A", f"Answer {number}.")
    stop = model.call_stop if calls else model.stop
    opening = "<|channel>thought\n"
    return lambda prompt: ((thought.removeprefix(opening) if prompt.endswith(opening) else thought) + said, stop)


@pytest.fixture(autouse=True)
def special_tokens_are_sampled_whole(monkeypatch):
    monkeypatch.setattr(scripted_server, "oddly_tokenized", lambda tokenizer, text, draws: tokenizer.encode(text))


def episode(name, turns, talk, variables=None):
    """Returns the server and the samples. `talk` gets an HTTP client, the gateway's URL and the key."""

    def agent(task, url, key):
        with httpx2.Client(verify=False) as http:  # Loading certificates takes longer than the episode.
            talk(http, url, key)
        return 1

    waiting = list(turns)
    variables = MODELS[name].variables if variables is None else variables
    with ScriptedServer(lambda prompt: waiting.pop(0)(prompt), tokenizer_with(name)) as server:
        samples = played(server, agent, max_total_tokens=16384, chat_template_kwargs=variables)
    assert not waiting
    server.assert_each_token_is_trained_once_in_its_context(samples)
    return server, samples


def chat_loop(messages, requests):
    """An agent that makes this many requests. It answers each call with a result, and each answer with "More."."""

    def talk(http, url, key):
        for number in range(requests):
            body = {"messages": messages, "tools": TOOLS}
            response = http.post(f"{url}/chat/completions", json=body, headers={"x-api-key": key})
            assert response.status_code == 200, response.text
            reply = response.json()["choices"][0]["message"]
            result = {"role": "tool", "content": f"Result {number}."}
            results = [result | {"tool_call_id": call["id"]} for call in reply.get("tool_calls", ())]
            messages.extend([reply, *(results or [USER | {"content": "More."}])])

    return talk


def with_parsed_arguments(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": message["content"] or ""} | ({"tool_calls": calls} if calls else {})


ONE_OF_EACH_KIND = ("gptoss", "gemma4_v10", "qwen3_5_think", "glm4_7", "deepseekv3_v4", "mistral_medium_3_5", "smollm3")


@pytest.mark.parametrize("name", [name if name in ONE_OF_EACH_KIND else repeat(name) for name in MODELS])
def test_calls_and_results_are_one_sample_until_the_template_rewrites_history(name, caplog):
    model, messages = MODELS[name], [USER]
    turns = [turn(model, number, calls=number < 3) for number in range(5)]
    server, samples = episode(name, turns, chat_loop(messages, 5))
    assert "gateway.tool_parser" not in caplog.text

    for number, reply in enumerate(map(with_parsed_arguments, messages[1::2])):
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        assert calls == [{"name": "note", "arguments": {"n": number}}] * (number < 3)
        assert reply["content"] == f"Answer {number}." * (number >= 3)
        assert reply.get("reasoning_content", "") == f"Thought {number}." * bool(model.thought)
    assert len(samples) == (1 if model.keeps_thoughts else 2)
    assert re.findall(r"Result \d", server.prompts[3]) == ["Result 0", "Result 1", "Result 2"]
    assert "Answer 3." in server.tokenizer.decode(samples[0].tokens)
    if model.writes_calls:
        history = list(map(with_parsed_arguments, messages))
        options = {"tools": TOOLS, "add_generation_prompt": True, "tokenize": False} | model.variables
        assert server.prompts == [
            server.tokenizer.apply_chat_template(history[: 2 * n + 1], **options) for n in range(5)
        ]


def chat_completions(http, url, key, stream):
    client, messages = openai.OpenAI(base_url=url, api_key=key, http_client=http), [USER]
    while True:
        if stream:
            with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as chunks:
                reply = chunks.get_final_completion().choices[0].message
        else:
            reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            return reply.reasoning_content, reply.content
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Seen."}
        messages += [reply.model_dump(exclude_none=True), result]


def responses(http, url, key, stream):
    client, items = openai.OpenAI(base_url=url, api_key=key, http_client=http), [USER]
    asked = {"model": "any", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    while True:
        reply = client.responses.create(input=items, stream=stream, **asked)
        output = (list(reply)[-1].response if stream else reply).output
        if output[-1].type != "function_call":
            return output[0].content[0].text, output[1].content[0].text
        items += [*output, {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Seen."}]


def anthropic_messages(http, url, key, stream):
    client, messages = anthropic.Anthropic(base_url=url, api_key=key, http_client=http), [USER]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    asked = {
        "model": "any",
        "max_tokens": 2000,
        "thinking": thinking,
        "tools": [{"name": "note", "input_schema": SCHEMA}],
    }
    while True:
        if stream:
            with client.messages.stream(messages=messages, **asked) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(messages=messages, **asked).content
        if blocks[-1].type != "tool_use":
            return blocks[0].thinking, blocks[1].text
        result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "Seen."}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("stream", [True, repeat(False)])
@pytest.mark.parametrize("api", [chat_completions, responses, anthropic_messages])
@pytest.mark.parametrize(
    "name", ["gptoss", "mistral_with_ids", *map(repeat, ["gemma4_v10", "qwen3_5_think", "glm4_7"])]
)
def test_each_api_carries_reasoning_and_calls_there_and_back(name, api, stream):
    def talk(http, url, key):
        assert api(http, url, key, stream) == ("Thought 2.", "Answer 2.")

    server, samples = episode(name, [turn(MODELS[name], number, calls=number < 2) for number in range(3)], talk)
    assert len(samples) == 1
    if name == "mistral_with_ids":
        assert re.findall(r"\[TOOL_RESULTS\](\w+)", server.prompts[-1]) == ["callid000", "callid001"]


def read(name, text, prompt="", size=1, cut=False):
    """Parse a reply that is streamed `size` tokens at a time."""
    tokenizer, format = parsing_of(name)
    parser = ReplyParser(tokenizer, format, hidden_tokens(tokenizer, format), Chat([], TOOLS), prompt)
    tokens = tokenizer.encode(text)
    parts = [part for at in range(0, len(tokens), size) for part in parser.feed(tokens[at : at + size])]
    return as_message(parts + parser.finish([], cut))


@cache
def parsing_of(name):
    tokenizer = tokenizer_with(name)
    return tokenizer, choose_format("auto", tokenizer, Template(tokenizer, {}))


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.call != HERMES])
def test_what_the_template_writes_is_read_back(name):
    model = MODELS[name]
    template = Template(tokenizer_with(name), model.variables)
    calls = (Call("note", AWKWARD, "one"), Call("note", {}, "two"))
    reply = Message("assistant", "I will.", "Hmm, {so}." * bool(model.thought), calls)
    if name == "gptoss":  # Its template has room for only one call, and for no text beside reasoning.
        reply = Message("assistant", "", reply.reasoning, calls[:1])
    elif name == "gemma4":  # This revision ends the turn between the text and the calls.
        reply = Message("assistant", "", reply.reasoning, calls)
    question = Message("user", "Go.")
    prompt = template.text(Chat([question], TOOLS))
    results = [Message("tool", "Seen.", call_id=call.id) for call in reply.calls]
    whole = template.text(Chat([question, reply, *results], TOOLS))
    assert whole.startswith(prompt)
    written = whole.removeprefix(prompt).partition(model.call_stop)[0]
    assert read(name, written + model.call_stop, prompt) == reply


def test_a_mistral_result_quotes_the_id_that_the_model_chose():
    model = MODELS["mistral_with_list"]
    server, _ = episode("mistral_with_list", [turn(model, 7, True), turn(model, 8, False)], chat_loop([USER], 2))
    assert server.prompts[1].endswith('[TOOL_RESULTS]{"content": "Result 0.", "call_id": "callid007"}[/TOOL_RESULTS]')


def test_deepseek_is_shown_its_own_form_of_call_and_gets_its_own_form_of_result():
    model = MODELS["deepseekv3_v5"]
    server, _ = episode("deepseekv3_v5", [turn(model, 0, True), turn(model, 1, False)], chat_loop([USER], 2))
    assert deepseek("<tool call begin>the function's name<tool sep>") in server.prompts[0]
    assert server.prompts[1].endswith(deepseek("<end of sentence><tool output begin>Result 0.<tool output end>"))


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_the_token_that_ends_a_call_stops_sampling_even_if_the_models_config_lacks_it(name):
    server, _ = episode(name, [turn(MODELS[name], 0, True)], chat_loop([USER], 1))
    assert server.tokenizer.decode(list(server.requests[0].sampling.stop_token_ids)) == MODELS[name].call_stop


def test_gemmas_text_before_a_call_stays_before_it_and_the_turn_goes_on():
    model = GEMMA4._replace(call=f"I will.{GEMMA4.call}")
    turns = [turn(model, number, calls=number < 2) for number in range(3)]
    server, samples = episode("gemma4_v5", turns, chat_loop([USER], 3))
    result = '<|tool_response>response:note{value:<|"|>Result 0.<|"|>}<tool_response|>'
    assert server.prompts[1] == server.prompts[0] + turns[0]("")[0] + result + "<|channel>thought\n"
    assert len(samples) == 1


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5"])
def test_a_result_is_shown_although_the_user_speaks_right_after_it(name):
    def talk(http, url, key):
        messages = [USER]
        chat_loop(messages, 1)(http, url, key)
        chat_loop([*messages, USER | {"content": "Hurry."}], 1)(http, url, key)

    model = MODELS[name]._replace(thought="")
    server, samples = episode(name, [turn(model, 0, True), turn(model, 1, False)], talk)
    assert re.findall("Result 0|Hurry", server.prompts[1]) == ["Result 0", "Hurry"]
    assert len(samples) == 1


def test_a_call_that_ends_with_the_wrong_token_starts_a_sample_with_the_right_one():
    model = MODELS["gptoss"]._replace(call_stop="<|return|>")
    server, samples = episode("gptoss", [turn(model, 0, True), turn(model, 1, False)], chat_loop([USER], 2))
    assert '{"n": 0}<|call|><|start|>functions.note to=assistant' in server.prompts[1]
    assert len(samples) == 2


THOUGHT = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"n": 1}'
ONE = (Call("note", {"n": 1}),)


def test_gpt_oss_keeps_its_reasoning_when_it_announces_a_call_and_drops_it_after_its_answer():
    model = MODELS["gptoss"]._replace(call=PREAMBLE + CALL)
    turns = [turn(model, number, calls=number not in (2, 4)) for number in range(5)]
    server, samples = episode("gptoss", turns, chat_loop([USER], 5))
    assert server.prompts[2].count(PREAMBLE + CALL) == 2
    assert re.findall(r"Thought \d", server.prompts[2]) == ["Thought 0", "Thought 1"]
    assert re.findall(r"Thought \d|I will", server.prompts[4]) == ["I will", "I will", "Thought 3", "I will"]
    assert len(samples) == 2


@pytest.mark.parametrize(
    ("name", "model", "variables", "samples"),
    [
        ("gemma4_v10", GEMMA4._replace(thought=""), {}, 2),  # Its history lacks the first prompt's empty thought.
        repeat("gemma4_v5", GEMMA4._replace(thought=""), {}, 1),
        repeat("glm4_7", MODELS["glm4_7"], {"clear_thinking": False}, 1),
        repeat("deepseekv3_v2", MODELS["deepseekv3_v4"]._replace(thought=TAUGHT.thought), {}, 4),
        repeat("deepseekv3_v2", MODELS["deepseekv3_v4"], {}, 1),
    ],
)
def test_the_templates_own_rule_for_history_decides_where_an_episode_splits(name, model, variables, samples):
    turns = [turn(model, number, calls=number < 2) for number in range(4)]
    assert len(episode(name, turns, chat_loop([USER], 4), variables)[1]) == samples


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gptoss", THOUGHT + CALL + "<|call|>", ("", "Hmm.", ONE)),
        ("gptoss", THOUGHT + PREAMBLE + CALL, ("I will.", "Hmm.", ONE)),
        ("gptoss", CALL.replace(" <|constrain|>json", ""), ("", "", ONE)),
        ("gptoss", CALL.replace("commentary", "analysis"), ("", "", ONE)),
        ("gptoss", THOUGHT + CALL[:-1], ('to=functions.note {"n": 1', "Hmm.", ())),
        ("gptoss", "<|channel|>final <|constrain|>JSON<|message|>{} to=x<|return|>", ("{} to=x", "", ())),
        ("gptoss", "<|channel|>analysis<|message|>Hmm.<|channel|>final<|message|>So.", ("So.", "Hmm.", ())),
        ("gptoss", "<|channel|>analysis<|message|>Never done", ("", "Never done", ())),
        ("gptoss", "No channel.", ("No channel.", "", ())),
        ("gemma4", "<|channel>thought\n<channel|>So.<turn|>", ("So.", "", ())),
        (
            "gemma4",
            "<|tool_call>call:note{ n: 1, at:None }<tool_call|>",
            ("", "", (Call("note", {"n": 1, "at": None}),)),
        ),
        ("gemma4", '<|tool_call>call:note{"n": 1}<tool_call|>', ("", "", ONE)),
        ("gemma4", "<|tool_call>call:note{n:one}<tool_call|>", ("<|tool_call>call:note{n:one}<tool_call|>", "", ())),
        ("mistral_medium_3_5", '[TOOL_CALLS]note{"n": 1}', ("", "", ONE)),
        ("mistral_medium_3_5", '[TOOL_CALLS]note[ARGS]{"n": ', ('[TOOL_CALLS]note[ARGS]{"n": ', "", ())),
    ],
)
def test_forms_that_models_write_and_templates_do_not(name, text, expected):
    assert read(name, text) == read(name, text, size=1000) == Message("assistant", *expected)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "mistral_with_ids", "deepseekv3_v4"])
@settings(max_examples=60)
@given(st.data())
def test_any_jumble_of_markup_streams_as_it_is_read_whole_and_can_be_sent_back(name, data):
    model = MODELS[name]
    call = model.call.replace("N}", "1}")
    markup = re.split(r"(<[^<>]+>|\[[/A-Z_]+\])", model.thought + call + model.answer)
    pieces = st.sampled_from([*filter(None, markup), model.thought, call, " ", "\n", "{", '"', "<"])
    text = "".join(data.draw(st.lists(pieces, max_size=8)))
    reply = read(name, text, size=data.draw(st.integers(1, 5)))
    assert reply == as_message(parse_reply(parsing_of(name)[1], text, "", TOOLS))
    answers = [Message("tool", "Seen.", call_id=call.id) for call in reply.calls] or [Message("user", "Seen.")]
    assert "Seen." in template_of(name).text(Chat([Message("user", "Go."), reply, *answers], TOOLS))


@cache
def template_of(name):
    return Template(tokenizer_with(name), MODELS[name].variables)
