"""Describes how each model family writes reasoning and tool calls, as response templates for transformers' parser.

The patterns use the syntax of the `regex` module.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from rollout.gateway.messages import Json

CALLS = "tool_calls"
# In an opening pattern, this stands for the names of a request's tools.
TOOL_NAMES = "TOOL_NAMES"

# A value that is never closed matches to the end. Otherwise the search would restart at each quote or brace in it.
JSON_STRING = r'"(?:[^"\\]++|\\.?)*+(?:"|\Z)'
JSON_OBJECT = rf"(?P<object>\{{(?:{JSON_STRING}|[^{{}}]|(?&object))*+(?:\}}|\Z))"
NAME_THEN_ARGUMENTS = (
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:parameters|arguments)"\s*:'
)
NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}

# The patterns that open and close reasoning.
THINK = ("<think>", "</think>")
MISTRAL_THINK = (r"(?:\[THINK\]|<think>)", r"(?:\[/THINK\]|</think>)")
GEMMA_THINK = (r"<\|channel>thought", r"<channel\|>")

# Gemma 4 writes arguments as JSON, but with bare keys, and with strings between two of this token and unescaped.
GEMMA_QUOTE = r'<\|"\|>'
GEMMA_STRING = rf"{GEMMA_QUOTE}(?P<string>.*?)(?:{GEMMA_QUOTE}|\Z)"
GEMMA_PIECE = re.compile(rf'{GEMMA_STRING}|{JSON_STRING}|(?<=[{{,])(?P<key>[^][{{}},:"<]++)(?=:)|\bNone\b', re.DOTALL)

# gpt-oss writes messages of the form <|start|>assistant<|channel|>CHANNEL<|message|>TEXT<|end|>. A call has its
# recipient, to=functions.NAME, either before or after the channel.
HARMONY_MARKUP = r"<\|start\|>\w*+|<\|channel\|>\w*+ ?|<\|constrain\|>\w*+|<\|message\|>|<\|end\|>"
HARMONY_CALL = (
    r"(?:<\|channel\|>\w++\s++)?to=(?:functions\.)?(?P<name>[^\s<]++)"
    r"[^<]{0,40}(?:<\|channel\|>[^<]{0,40})?(?:<\|constrain\|>[^<]{0,40})?<\|message\|>"
)


def _deepseek(name: str) -> str:
    """Spell one of DeepSeek's tokens, which have full-width bars, and low blocks in place of spaces."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


def gemma_arguments(text: str) -> Any:
    """Parse arguments in Gemma 4's notation. transformers' own dialect of JSON refuses keys such as Content-Type."""

    def as_json(piece: re.Match[str]) -> str:
        if piece["string"] is not None:
            return json.dumps(piece["string"])
        if piece["key"]:
            return json.dumps(piece["key"].strip())
        return "null" if piece[0] == "None" else piece[0]

    return json.loads(GEMMA_PIECE.sub(as_json, text))


def _outside(value: str, closing: str) -> str:
    """Match `closing` and the space after it, except inside a `value`, since an argument may contain that tag."""
    return rf"{closing}\s*|{value}(*SKIP)(*FAIL)"


def _format(
    opening: str, closing: str, content: str, transform: Json, think: tuple[str, str] = THINK, **more: Any
) -> Json:
    """Build a response template with reasoning at the very start, and the given form of tool calls."""
    start, end = think
    calls = {"open_pattern": rf"\s*{opening}", "close_pattern": closing, "repeats": True, "content": content}
    return {
        "start_anchor_pattern": rf"\A.*?(?={start}\s*\Z|\Z)",
        "fields": {
            "reasoning_content": {"open_pattern": rf"\A\s*{start}\s*", "close_pattern": rf"\s*{end}\s*"},
            CALLS: calls | {"transform": transform, **more},
            "content": {},
        },
    }


def _harmony_format() -> Json:
    """Build gpt-oss's response template. Reasoning is the channel `analysis`, and the other channels are text."""
    format = _format(HARMONY_CALL, _outside(JSON_STRING, r"<\|end\|>"), "json", NAMED)
    reasoning = {"open_pattern": r"<\|channel\|>analysis\s*<\|message\|>", "close_pattern": HARMONY_MARKUP}
    fields = {"reasoning_content": reasoning, "content": {"close_pattern": HARMONY_MARKUP}}
    return {"start_anchor_pattern": r"\A.*", "fields": format["fields"] | fields}


# `auto` takes the first format that parses the chat template's call, so the more lenient formats come later.
FORMATS = {
    "hermes": _format("<tool_call>", _outside(JSON_STRING, "</tool_call>"), "json", {"function": "{content}"}),
    "qwen3_coder": _format(
        r"(?:<tool_call>\s*)?<function=(?P<name>[^>\n]+)>",
        _outside(r"<parameter=(?:(?!<parameter=).)*?</parameter>", r"</function>(?:\s*</tool_call>)?"),
        "xml-inline",
        NAMED,
        content_args={
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)"
        },
    ),
    "glm45": _format(
        r"<tool_call>(?P<name>[^<\s]+)\s*(?=<)",
        _outside(r"<arg_value>(?:(?!<arg_key>|<arg_value>).)*?</arg_value>", "</tool_call>"),
        "xml-inline",
        NAMED,
        content_args={
            "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)"
            r"(?:</arg_value>|(?=<arg_key>)|\Z)"
        },
    ),
    "mistral": _format(
        r"\[TOOL_CALLS\](?P<id>)",  # The empty id is for a call that has none of its own.
        _outside(JSON_OBJECT, r"(?<=\])(?<!\[TOOL_CALLS\])"),
        "json",
        {"function": {"name": "{name}", "arguments": "{arguments}"}, "id": "{id}"},
        MISTRAL_THINK,
        transform_each=True,
    ),
    "mistral_v11": _format(
        r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]++)\s*(?:\[CALL_ID\])?(?P<id>\w*+)(?:\[ARGS\])?\s*(?=\{)",
        _outside(JSON_OBJECT, r"(?<=\})"),
        "json",
        NAMED | {"id": "{id}"},
        MISTRAL_THINK,
    ),
    # DeepSeek-V3 puts the name after the separator, and V3.1 before it.
    "deepseek_v3": _format(
        rf"(?:{_deepseek('tool calls begin')}\s*)?{_deepseek('tool call begin')}"
        rf"(?:function{_deepseek('tool sep')}(?P<name>[^\s<{{]+)\s*```json|(?P<name>[^\s<]+){_deepseek('tool sep')})",
        _outside(JSON_STRING, rf"(?:```\s*)?{_deepseek('tool call end')}(?:\s*{_deepseek('tool calls end')})?"),
        "json",
        NAMED,
    ),
    "gemma4": _format(
        r"<\|tool_call>call:(?P<name>[^\s<{]+)",
        _outside(GEMMA_STRING, r"<tool_call\|>"),
        "text",
        {"function": {"name": "{name}"}, "gemma_arguments": "{content}"},
        GEMMA_THINK,
    ),
    "gpt_oss": _harmony_format(),
    "llama3_json": _format(
        NAME_THEN_ARGUMENTS,
        _outside(JSON_OBJECT, r"(?P<brace>\})(?:\s*;|\s*,(?=\s*\{))?"),
        "json",
        NAMED | {"closed_by": "{brace}"},  # Using the last brace makes a call that lacks it malformed.
    ),
    # Only a tool's name on a line of its own marks a call. These models also write the Hermes form when shown it.
    "glm4": _format(
        rf"(?:(?:<\|assistant\|>\s*|(?<![^\n])|(?<=</think>))(?P<name>{TOOL_NAMES}) *\n\s*(?=\{{)"
        rf"|<tool_call>\s*{NAME_THEN_ARGUMENTS})",
        _outside(JSON_OBJECT, r"(?<=\})(?:\s*\}\s*</tool_call>)?"),
        "json",
        NAMED,
    ),
}


def calls_field(format: Json, tools: Sequence[Json]) -> Json | None:
    """Return the field that finds calls of these tools, or None if there can be no call."""
    field = format["fields"].get(CALLS) if tools else None
    if not field or "open_pattern" not in field:
        return field
    names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
    return field | {"open_pattern": field["open_pattern"].replace(TOOL_NAMES, names)}


def with_calls(format: Json, field: Json | None) -> Json:
    """Return the format with this field for its calls, or with none."""
    fields = {name: each for name, each in format["fields"].items() if name != CALLS}
    return format | {"fields": fields | ({CALLS: field} if field else {})}
