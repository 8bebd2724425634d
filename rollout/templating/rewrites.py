"""Rewrites a dialogue for a chat template that would otherwise refuse it, or leave part of it out.

Every rewrite keeps all of the text, and does not change a dialogue that lacks the feature it deals with.
"""

import json
import re
from collections.abc import Callable
from itertools import groupby

from xxhash import xxh3_64_hexdigest

from rollout.templating.messages import REASONING_KEYS, Dialogue, Json, function_of, standard_role

Rewrite = Callable[[Dialogue], Dialogue]

TOOLS_NOTE = """You can call these functions:
{tools}

To call one, write:
{example}"""
EXAMPLE_FUNCTION = {"name": "the function's name", "arguments": {"a parameter": "its value"}}
# The only form of a call's id that Mistral's templates take.
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}


def _each_message(replacement: Callable[[Json], list[Json]]) -> Rewrite:
    """Make a rewrite from a function that returns the messages to put in place of one message."""

    def rewrite(dialogue: Dialogue) -> Dialogue:
        return dialogue._replace(messages=[new for message in dialogue.messages for new in replacement(message)])

    return rewrite


@_each_message
def standard_roles(message: Json) -> list[Json]:
    return [message | {"role": standard_role(message["role"])}]


@_each_message
def text_as_parts(message: Json) -> list[Json]:
    """Wrap the text in a list of parts, which is all that some vision models' templates read."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]}]


@_each_message
def reasoning_in_text(message: Json) -> list[Json]:
    """Move reasoning into the text, between <think> tags, for a template that ignores the reasoning field."""
    if not message.get("reasoning_content"):
        return [message]
    text = f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}"
    return [_without(message, *REASONING_KEYS) | {"content": text}]


@_each_message
def reasoning_as_part(message: Json) -> list[Json]:
    """Make reasoning the first part of the content, which is where the templates of Mistral's reasoning models look."""
    if not message.get("reasoning_content"):
        return [message]
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return [_without(message, *REASONING_KEYS) | {"content": [thought, *parts]}]


def text_in_reasoning(dialogue: Dialogue) -> Dialogue:
    """Add the text before a call to its reasoning, for gpt-oss's template, which takes only one of the two.

    Calls before the latest answer stay as they are, since the template drops their reasoning.
    """
    messages = list(dialogue.messages)
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "assistant" and "tool_calls" not in message:
            break
        if "tool_calls" in message and message["content"] and message.get("reasoning_content"):
            reasoning = f"{message['reasoning_content']}\n\n{message['content']}"
            messages[index] = _without(message, *REASONING_KEYS) | {"content": "", "reasoning_content": reasoning}
    return dialogue._replace(messages=messages)


def merge_turns(dialogue: Dialogue) -> Dialogue:
    """Join consecutive messages of one role, for a template whose roles must alternate."""
    merged: list[Json] = []
    for message in dialogue.messages:
        pair = [*merged[-1:], message]
        are_plain = all(each["role"] != "tool" and "tool_calls" not in each for each in pair)
        if merged and merged[-1]["role"] == message["role"] and are_plain:
            text = "\n\n".join(each["content"] for each in pair if each["content"])
            merged[-1] = merged[-1] | message | {"content": text}
        else:
            merged.append(message)
    return dialogue._replace(messages=merged)


@_each_message
def drop_empty_replies(message: Json) -> list[Json]:
    is_empty = not (message["content"].strip() or "tool_calls" in message or message.get("reasoning_content"))
    return [] if message["role"] == "assistant" and is_empty else [message]


def system_in_user(dialogue: Dialogue) -> Dialogue:
    """Turn system messages into user messages, for a template that has no system role."""
    messages = [each | {"role": "user"} if each["role"] == "system" else each for each in dialogue.messages]
    return merge_turns(dialogue._replace(messages=messages)) if messages != dialogue.messages else dialogue


def one_system(dialogue: Dialogue) -> Dialogue:
    """Join the leading system messages and make later ones user messages, for a template that takes only one."""
    messages = dialogue.messages
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    first = merge_turns(dialogue._replace(messages=messages[:count])).messages
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[count:]]
    return dialogue._replace(messages=first + later)


@_each_message
def short_call_ids(message: Json) -> list[Json]:
    """Shorten each call's id for Mistral's templates: to what follows its last underscore, or else to a hash."""

    def short(identifier: object) -> str:
        ending = str(identifier).rpartition("_")[2]
        return ending if SHORT_ID.fullmatch(ending) else xxh3_64_hexdigest(str(identifier).encode())[:9]

    if message["role"] == "tool":
        return [message | {"tool_call_id": short(message.get("tool_call_id"))}]
    if "tool_calls" in message:
        return [message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}]
    return [message]


@_each_message
def arguments_as_json(message: Json) -> list[Json]:
    """Write each call's arguments as JSON text, since DeepSeek's templates print them as they are."""
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return [message | {"tool_calls": calls} if calls else message]


@_each_message
def calls_as_metadata(message: Json) -> list[Json]:
    """Write each call as a turn that names the function, and its result as an observation, as GLM-4-0414 expects."""
    if message["role"] == "tool":
        return [message | {"role": "observation"}]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [{"role": "assistant", "metadata": each["name"], "content": _json(each["arguments"])} for each in functions]
    return [_without(message, "tool_calls"), *calls] if message["content"].strip() or not calls else calls


@_each_message
def text_before_calls(message: Json) -> list[Json]:
    """Give text its own turn, for a template that shows only the calls of a message that has both."""
    if not ("tool_calls" in message and message["content"].strip()):
        return [message]
    calls = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
    return [_without(message, "tool_calls"), calls]


def text_before_answered_calls(dialogue: Dialogue) -> Dialogue:
    """Do as `text_before_calls`, except in the last message, whose calls have no results yet."""
    earlier = text_before_calls(dialogue._replace(messages=dialogue.messages[:-1]))
    return dialogue._replace(messages=earlier.messages + dialogue.messages[-1:])


@_each_message
def one_call_per_turn(message: Json) -> list[Json]:
    """Give each tool call its own turn, for a template that renders only one call in a message."""
    calls = message.get("tool_calls", [])
    if len(calls) < 2:
        return [message]
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later]


def reply_after_results(dialogue: Dialogue) -> Dialogue:
    """Put an empty assistant turn between a tool's result and the user's text, for a template that demands one."""
    messages: list[Json] = []
    for message in dialogue.messages:
        if messages and (messages[-1]["role"], message["role"]) == ("tool", "user"):
            messages.append({"role": "assistant", "content": ""})
        messages.append(message)
    return dialogue._replace(messages=messages)


def _hermes_call(function: Json) -> str:
    return f"<tool_call>\n{_json(function)}\n</tool_call>"


def calls_as_text(dialogue: Dialogue) -> Dialogue:
    """Write calls and their results as plain text, in the Hermes convention."""
    messages = []
    for role, run in groupby(dialogue.messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            messages.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            calls = (_hermes_call(call["function"]) for call in message.get("tool_calls", ()))
            text = "\n".join(filter(None, [message["content"], *calls]))
            messages.append(_without(message, "tool_calls") | {"content": text})
    return dialogue._replace(messages=messages)


def tools_in_system(example: str, dialogue: Dialogue) -> Dialogue:
    """List the tools in the system message with an `example` of a call, for a template that ignores tools."""
    if not dialogue.tools:
        return dialogue
    note = TOOLS_NOTE.format(tools="\n".join(_json(function_of(tool)) for tool in dialogue.tools), example=example)
    first, *later = dialogue.messages
    if first["role"] == "system":
        return dialogue._replace(messages=[first | {"content": f"{first['content']}\n\n{note}"}, *later], tools=[])
    return dialogue._replace(messages=[{"role": "system", "content": note}, first, *later], tools=[])


def tools_as_text(dialogue: Dialogue) -> Dialogue:
    """List the tools in the system message and use the Hermes convention, for a template that knows no tools."""
    return tools_in_system(_hermes_call(EXAMPLE_FUNCTION), calls_as_text(dialogue)) if dialogue.tools else dialogue
