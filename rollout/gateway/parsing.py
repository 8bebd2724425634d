"""Parses sampled tokens into reasoning, text and tool calls, with transformers' response parser."""

import ast
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from transformers.utils.chat_parsing import ResponseParser

from bridge.errors import UserError, suggestion
from rollout.gateway.messages import Chat, Json, ReplyPart, as_message, function_tool
from rollout.gateway.template import PROBE_CALL, Template
from rollout.gateway.tool_call_formats import CALLS, FORMATS, calls_field, gemma_arguments, with_calls
from rollout.templating.checks import PROBE_TOOL
from rollout.templating.rewrites import SHORT_ID

log = logging.getLogger(__name__)

# The kind of reply part that each of the parser's fields becomes.
KINDS: dict[str, Literal["text", "reasoning"]] = {
    "content": "text",
    "reasoning_content": "reasoning",
    "thinking": "reasoning",
}
# The parser needs only the end of a prompt, where a template may have opened the reasoning.
PROMPT_TAIL = 1000


def _types(schema: Any) -> set[str]:
    """Return every type that a JSON schema allows."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type") or []
    own = {declared} if isinstance(declared, str) else set(declared)
    return own.union(*map(_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))


def _python_literal(value: Any, schema: Any) -> Any:
    """Parse an array or object that is written as in Python, such as ['a', 'b']. The parser reads only JSON."""
    types = _types(schema)
    if isinstance(value, str) and "string" not in types and types & {"array", "object"}:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = json.loads(json.dumps(ast.literal_eval(value.strip()), allow_nan=False))
            if (isinstance(literal, list) and "array" in types) or (isinstance(literal, dict) and "object" in types):
                return literal
    return value


def _parts(events: Iterable[Json], tools: Sequence[Json] = ()) -> Iterator[ReplyPart]:
    """Turn the parser's events into parts. Raises `ValueError`, `LookupError` or `TypeError` for a malformed call."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    for event in events:
        if event["type"] == "region_chunk" and event["field"] in KINDS:
            yield ReplyPart(KINDS[event["field"]], event["text"])
        elif event["type"] == "region_close" and event["field"] == CALLS:
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for call in calls:
                yield _call_part(call, schemas)


def _call_part(call: Json, schemas: dict[str, Json]) -> ReplyPart:
    function = call["function"]
    name = function["name"]
    arguments = function["arguments"] if len(function) > 1 else {}
    if "gemma_arguments" in call:
        arguments = gemma_arguments(call["gemma_arguments"])
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A call needs a name, and an object of arguments.")
    properties = schemas.get(name, {})
    arguments = {key: _python_literal(value, properties.get(key)) for key, value in arguments.items()}
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # Raises for half a surrogate pair, which JSON can express but no request may contain.
    part = ReplyPart("call", text, name)
    # Mistral's models choose an id, and expect it back with the result. Ours stays unique, and ends with theirs.
    if isinstance(call.get("id"), str) and SHORT_ID.fullmatch(call["id"]):
        part.id += f"_{call['id']}"
    return part


def _with_types(tool: Json) -> Json:
    """Make the type of each of the tool's parameters explicit, by resolving `$ref` and typing enums of integers.

    Some formats write values as bare text. The parser then takes their types from the schema, but follows no `$ref`.
    """
    schema = tool["function"]["parameters"]

    def typed(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        part = schema.get("$defs", {}).get(str(part.get("$ref")).rpartition("/")[2], part)
        if {type(value) for value in part.get("enum", ())} == {int}:
            part = {"type": "integer"} | part
        alternatives = {key: [typed(each) for each in part[key]] for key in ("anyOf", "oneOf") if key in part}
        return part | alternatives

    properties = {name: typed(part) for name, part in schema.get("properties", {}).items()}
    return function_tool(tool["function"]["name"], "", schema | {"properties": properties})


def parse_reply(format: Json, text: str, prompt: str, tools: Sequence[Json]) -> list[ReplyPart]:
    """Parse a whole reply. If any call is malformed, all calls stay text.

    The agent can then tell the model about its mistake, or score the reply as wrong.
    """

    def read(tools: Sequence[Json]) -> list[ReplyPart]:
        typed = list(map(_with_types, tools))
        parser = ResponseParser(with_calls(format, calls_field(format, tools)), prompt[-PROMPT_TAIL:], tools=typed)
        events = list(parser.feed(text))
        _, last_events = parser.finalize()
        return list(_parts([*events, *last_events], typed))

    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return read(tools)
    return read([])


def _load_format(path: str) -> Json:
    """Read a user's response template."""
    try:
        format = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        ResponseParser(format, prefix="")
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"gateway.tool_parser: {path} is not a response template: {error}") from None
    if "content" not in format["fields"] or format["fields"].keys() - {*KINDS, CALLS}:
        fields = ", ".join([*KINDS, CALLS])
        raise UserError(f"gateway.tool_parser: {path} must have the field content, and no fields other than {fields}.")
    return format


def choose_format(name: str, tokenizer: Any, template: Template) -> Json:
    """Return the response template that `gateway.tool_parser` names.

    For `auto`, that is the tokenizer's own, or else the first that parses a call as the chat template writes it.
    """
    written = template.rendered_probe_call()

    def parses_probe(format: Json) -> bool:
        hidden = hidden_tokens(tokenizer, format)
        tokens = [token for token in tokenizer.encode(written, add_special_tokens=False) if token not in hidden]
        return as_message(parse_reply(format, tokenizer.decode(tokens), "", [PROBE_TOOL])).calls == (PROBE_CALL,)

    if name.endswith(".json"):
        own = _load_format(name)
        if PROBE_CALL.name in written and not parses_probe(own):
            log.warning("%s does not read tool calls as the chat template writes them.", name)
        return own
    if name in FORMATS:
        return FORMATS[name]
    if name != "auto":
        known = ["auto", *FORMATS]
        raise UserError(f"gateway.tool_parser must be {', '.join(known)} or a .json file.{suggestion(name, known)}")
    if from_tokenizer := getattr(tokenizer, "response_template", None):
        return from_tokenizer
    if template.has_no_form_for_calls():
        log.warning(
            "The chat template lists tools but cannot write a call, so calls are read as hermes. "
            "Set gateway.tool_parser if the model writes them otherwise."
        )
    for format in FORMATS.values():
        if parses_probe(format):
            return format
    if PROBE_CALL.name in written:
        log.warning("No tool parser reads this chat template's calls, so they will stay text. Set gateway.tool_parser.")
    return FORMATS["hermes"]


def hidden_tokens(tokenizer: Any, format: Json) -> frozenset[int]:
    """Return the special tokens to leave out of a reply's text: all except those that the format looks for."""
    sought = json.dumps(format["fields"], ensure_ascii=False).replace("\\", "")
    added = tokenizer.added_tokens_decoder
    return frozenset(token for token in added if added[token].special and added[token].content not in sought)


class ReplyParser:
    """Parses a reply while it is sampled, for streaming.

    Text is returned as soon as no later token can change it. From the first tool call on, it waits for the end.
    """

    def __init__(self, tokenizer: Any, format: Json, hidden: frozenset[int], chat: Chat, prompt: str) -> None:
        self._tokenizer = tokenizer
        self._format = format
        self._hidden = hidden
        self._prompt = prompt[-PROMPT_TAIL:]
        self._tools = chat.tools + chat.deferred_tools if chat.may_call else []
        self._stops = chat.stop
        # The streaming parser gets a field for calls that opens but never closes, so it is silent after the first call.
        calls = calls_field(format, self._tools) or {}
        opening = {key: value for key, value in calls.items() if key.startswith("open")}
        never_closing: Json | None = opening | {"transform": {}} if opening else None
        self._parser = ResponseParser(with_calls(format, never_closing), prefix=self._prompt)
        self._last_decoded: list[int] = []
        self._pending: list[int] = []
        self._text = ""
        self._parsed = 0  # How many characters the streaming parser has read.
        self._returned = 0  # How many characters `feed` has returned.
        self.stop_text: str | None = None
        """The stop text that ended the reply, if one did."""

    def _decode(self, tokens: Sequence[int], last: bool) -> None:
        """Add the tokens' text. A token's text depends on the token before it, and one character may take several."""
        self._pending += (token for token in tokens if token not in self._hidden)
        before = self._tokenizer.decode(self._last_decoded)
        text = self._tokenizer.decode(self._last_decoded + self._pending)
        if len(text) > len(before) and (last or not text.endswith("\ufffd")):
            self._text += text[len(before) :]
            self._last_decoded = self._pending
            self._pending = []

    def _certain_length(self, last: bool) -> int:
        """Return how many characters come before a stop text, or before what may still become one."""
        starts = {stop: self._text.find(stop, self._parsed) for stop in self._stops}
        found = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if found:
            _, start, self.stop_text = min(found)
            return start
        held_back = 0 if last else max(map(len, self._stops), default=1) - 1
        return len(self._text) - held_back

    def feed(self, tokens: Sequence[int]) -> list[ReplyPart]:
        """Take newly sampled tokens, and return the pieces of the reply that are now certain."""
        self._decode(tokens, last=False)
        start = self._parsed
        self._parsed = max(start, self._certain_length(last=False))
        parts = list(_parts(self._parser.feed(self._text[start : self._parsed])))
        self._returned += sum(len(part.text) for part in parts)
        return parts

    def finish(self, tokens: Sequence[int], cut: bool) -> list[ReplyPart]:
        """Take the last tokens, and return all that `feed` has not.

        A reply that was `cut` short may end in the middle of a call, so its calls stay text.
        """
        self._decode(tokens, last=True)
        text = self._text[: self._certain_length(last=True)]
        rest = []
        for part in parse_reply(self._format, text, self._prompt, [] if cut else self._tools):
            already_returned = min(self._returned, len(part.text))
            self._returned -= already_returned
            part.text = part.text[already_returned:]
            if part.text:
                rest.append(part)
        return rest

    def parts_with_stop_text(self) -> list[ReplyPart]:
        """Parse all that was sampled, including the stop text."""
        return parse_reply(self._format, self._text, self._prompt, self._tools)
