"""Puts a conversation through the model's chat template, and supplies what that template lacks."""

import copy
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from bridge.errors import UserError
from rollout.gateway.chat import Call, Chat, Json, Message, Refusal, function_tool, new_id

# Stands in for a message's text, to show what the template puts around it.
MARK = new_id("mark")
PROBE = Call("probe_tool", {"word": "probe"}, "probe1234")
PROBE_TOOL = function_tool(PROBE.name, "Probes.", {"type": "object", "properties": {"word": {"type": "string"}}})
TOOLS_NOTE = """You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def _fold_tools(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """As plain text in the Hermes convention, for a template that would leave tools out."""
    folded = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            folded.append(Message("user", "\n".join(f"<tool_response>\n{m.content}\n</tool_response>" for m in run)))
            continue
        for message in run:
            calls = (json.dumps({"name": c.name, "arguments": c.arguments}, ensure_ascii=False) for c in message.calls)
            texts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            folded.append(replace(message, content="\n".join(filter(None, texts)), calls=()))
    if tools:
        note = TOOLS_NOTE.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        system = f"{folded.pop(0).content}\n\n" if folded[0].role == "system" else ""
        folded.insert(0, Message("system", system + note))
    return folded


def _one_system(messages: Sequence[Message]) -> list[Message]:
    """For a template that takes one system message, at the start."""
    count = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    first = [Message("system", "\n\n".join(message.content for message in messages[:count]))] if count else []
    return first + [replace(m, role="user") if m.role == "system" else m for m in messages[count:]]


def _fold_reasoning(message: Message) -> Message:
    if not message.reasoning:
        return message
    return replace(message, content=f"<think>\n{message.reasoning}\n</think>\n\n{message.content}", reasoning="")


def _as_dicts(messages: Sequence[Message]) -> list[Json]:
    names = {call.id: call.name for message in messages for call in message.calls}
    dicts = []
    for message in messages:
        optional = {
            "reasoning_content": message.reasoning,
            "tool_calls": [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in message.calls
            ],
            "tool_call_id": message.answers,
            "name": message.answers and names.get(message.answers),
        }
        dicts.append({"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v})
    return dicts


class Template:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise UserError("An agent needs a tokenizer with a chat template. Set model.chat_template.")
        self._tokenizer, self._variables = copy.deepcopy(tokenizer), variables
        # A special token's name in a message, as in a page that a tool fetched, stays text. <think> and the like don't.
        self._tokenizer.chat_control_tokens = []
        self._tokenizer.add_tokens([MARK])
        self._mark = self._tokenizer.convert_tokens_to_ids(MARK)
        self._folds_systems = self._folds_tools = self._folds_reasoning = False
        asked = Message("user", "Probe.")
        self._folds_systems = MARK not in self._try(Chat([Message("system", "Be."), Message("system", MARK), asked]))
        self._folds_tools = PROBE.name not in self._try(Chat([asked], [PROBE_TOOL]))
        self._folds_reasoning = MARK not in self._try(Chat([asked, Message("assistant", "Yes.", MARK)]), opened=False)

    def _try(self, chat: Chat, opened: bool = True) -> str:
        with suppress(Refusal):
            return self._apply(chat, opened, tokenize=False)
        return ""

    def _apply(self, chat: Chat, opened: bool, **options: Any) -> Any:
        messages, tools = _one_system(chat.messages) if self._folds_systems else chat.messages, chat.tools
        if self._folds_tools:
            messages, tools = _fold_tools(messages, tools), []
        if self._folds_reasoning:
            messages = [_fold_reasoning(message) for message in messages]
        ending = {"continue_final_message" if chat.prefilled else "add_generation_prompt": opened}
        try:
            variables = {**self._variables, "tools": tools or None, **ending, **options}
            return self._tokenizer.apply_chat_template(_as_dicts(messages), **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refusal("invalid", f"The model's chat template refuses this conversation: {error}") from error

    def text(self, chat: Chat) -> str:
        return self._apply(chat, True, tokenize=False)

    def tokens(self, chat: Chat) -> list[int]:
        quiet = {"verbose": False}
        return self._apply(chat, True, return_dict=False, sanitize_control_tokens=True, tokenizer_kwargs=quiet)

    def tokens_after(self, chat: Chat, position: int, text: str) -> list[int] | None:
        """What follows the model's own words in one of its messages, the end of that turn included.

        None if `text`, the whole chat's, lacks some of those words, or if what follows depends on them.
        """
        before, message, after = chat.messages[:position], chat.messages[position], chat.messages[position + 1 :]

        def instead(stand_in: Message) -> Chat:
            return replace(chat, messages=[*before, stand_in, *after])

        if message.reasoning.strip() and MARK not in self._try(instead(replace(message, reasoning=MARK))):
            return None
        marked = instead(Message("assistant", MARK))
        start, found, rest = self._try(marked).partition(MARK)
        if not (found and text.endswith(rest) and message.content.strip() in text[len(start) : len(text) - len(rest)]):
            return None
        tokens = self.tokens(marked)
        return tokens[tokens.index(self._mark) + 1 :]

    def written_call(self) -> str:
        """PROBE, as the model has been taught to write it."""
        asked = Message("user", MARK)
        text = self._try(Chat([asked, Message("assistant", calls=(PROBE,))], [PROBE_TOOL]), opened=False)
        return text.partition(MARK)[2]
