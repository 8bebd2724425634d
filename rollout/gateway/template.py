"""Renders an agent's requests, and finds what the chat template puts after a reply that the model wrote."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from bridge.errors import UserError
from rollout.gateway.messages import Call, Chat, Json, Message, new_id
from rollout.templating import rewrites
from rollout.templating.chat_template import ChatTemplate, Plan
from rollout.templating.checks import PROBE_TOOL
from rollout.templating.messages import Dialogue, PromptError

# This marker stands in for a message's text, to reveal what the template puts around it.
MARK = new_id("mark")
PROBE_CALL = Call("probe_tool", {"word": "probe"}, "probe1234")
PROBE_QUESTION = Message("user", "Probe.")
PROBE_RESULT = Message("tool", new_id("result"), call_id=PROBE_CALL.id)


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
            "tool_call_id": message.call_id,
            "name": message.call_id and names.get(message.call_id),
        }
        present = {key: value for key, value in optional.items() if value}
        dicts.append({"role": message.role, "content": message.content} | present)
    return dicts


def _with_marked_call(message: Message) -> Message:
    """Put the marker in place of the arguments of the message's last call."""
    *earlier, last = message.calls
    return replace(message, calls=(*earlier, replace(last, arguments={"word": MARK})))


class Template:
    """The model's chat template, applied to the gateway's chats.

    `text` and `tokens` raise `PromptError` if the template would leave out part of a chat.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise UserError("An agent needs a tokenizer with a chat template. Set model.chat_template.")
        tokenizer = copy.deepcopy(tokenizer)
        # If a message spells a special token, as a fetched web page may, it must stay text. Added tokens that are not
        # special, such as <think>, still become one token.
        tokenizer.chat_control_tokens = []
        tokenizer.add_tokens([MARK])
        self._mark = tokenizer.convert_tokens_to_ids(MARK)
        self._special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._template = ChatTemplate(tokenizer, variables)
        self._shows_results_without_calls = self._probe_result_without_call()
        self._after_last_reply = self._tokens_at_end(Message("assistant", MARK))
        after_call = self._tokens_at_end(_with_marked_call(Message("assistant", calls=(PROBE_CALL,))))
        self._call_closing: list[int] | None = None  # The tokens between a call's last argument and the turn's end.
        self.stop_tokens: list[int] = []
        """The token that ends a call, if it is not the one that ends other replies. A model's config may lack it."""
        specials = [index for index, token in enumerate(after_call) if token in self._special]
        if specials and self._special.intersection(self._after_last_reply):
            self._call_closing = after_call[: specials[-1]]
            self.stop_tokens = list({after_call[specials[-1]]}.difference(self._after_last_reply))

    def _probe_result_without_call(self) -> bool:
        """Return whether the template still shows a tool's result if the reply before it loses its call."""
        reply = Message("assistant", MARK, calls=(PROBE_CALL,))
        with suppress(PromptError):
            called = self._read(Chat([PROBE_QUESTION, reply, PROBE_RESULT], [PROBE_TOOL]))
            uncalled = self._read(Chat([PROBE_QUESTION, replace(reply, calls=()), PROBE_RESULT], [PROBE_TOOL]))
            return PROBE_RESULT.content in self._template.text(uncalled, self._template.plan(called))
        return False

    def _tokens_at_end(self, marked_reply: Message) -> list[int]:
        """Return the tokens after the marker, in a chat that ends with this reply."""
        with suppress(PromptError):
            tools = [PROBE_TOOL] if marked_reply.calls else []
            answered = self._closed(Chat([PROBE_QUESTION, marked_reply], tools))
            return self._tokens_after_mark(answered, self._template.plan(answered)) or []
        return []

    def _read(self, chat: Chat) -> Dialogue:
        return self._template.read(_as_dicts(chat.messages), chat.tools, chat.prefilled)

    def _closed(self, chat: Chat) -> Dialogue:
        """Read a chat that ends after its last message, with no prompt for another reply."""
        return self._read(chat)._replace(ending="closed")

    def _tokens_after_mark(self, dialogue: Dialogue, plan: Plan) -> list[int] | None:
        tokens = self._template.tokens(dialogue, plan)
        return tokens[tokens.index(self._mark) + 1 :] if self._mark in tokens else None

    def text(self, chat: Chat) -> str:
        return self._template.render(self._read(chat))

    def tokens(self, chat: Chat) -> list[int]:
        dialogue = self._read(chat)
        return self._template.tokens(dialogue, self._template.plan(dialogue))

    def tokens_after(self, chat: Chat, position: int, text: str) -> list[int] | None:
        """Return the tokens that follow the model's reply at `position`, starting with those that end its turn.

        `text` is the whole rendered chat. Returns None if the template drops part of the reply, or if what follows the
        reply depends on its content.
        """
        before = chat.messages[:position]
        message = chat.messages[position]
        after = chat.messages[position + 1 :]
        plan = self._template.plan(self._read(chat))

        def with_reply(stand_in: Message) -> Dialogue:
            return self._read(replace(chat, messages=[*before, stand_in, *after]))

        def shows(stand_in: Message) -> bool:
            return MARK in self._template.text(with_reply(stand_in), plan)

        with suppress(PromptError):
            if message.reasoning.strip() and not shows(replace(message, reasoning=MARK)):
                return None
            if self._shows_results_without_calls or not message.calls:
                marked = with_reply(Message("assistant", MARK))
                start, found, rest = self._template.text(marked, plan).partition(MARK)
                reply = text[len(start) : len(text) - len(rest)]
                if found and text.endswith(rest) and message.content.strip() in reply:
                    return self._tokens_after_mark(marked, plan)
            # Some templates write a result according to its call, so the calls must stay in the stand-in.
            if message.calls and (not message.content.strip() or shows(replace(message, content=MARK))):
                return self._tokens_after_calls(with_reply(_with_marked_call(message)), plan)
        return None

    def _tokens_after_calls(self, marked: Dialogue, plan: Plan) -> list[int] | None:
        """Return the tokens that follow the call that holds the marker, starting with the one that ends its turn."""
        closing = self._call_closing
        tokens = self._tokens_after_mark(marked, plan)
        if closing is None or tokens is None or tokens[: len(closing)] != closing:
            return None
        rest = tokens[len(closing) :]
        return rest if self._special.intersection(rest[:1]) else None

    def replaced_by_stop(self, stop_token: int, after: list[int]) -> int | None:
        """Count the tokens at the start of `after` that end the turn. The model's `stop_token` replaces them.

        They need not be the same token: Llama 3.1 ends a call with eom_id, where its template writes eot_id.
        Returns None if the stop token must be dropped instead, because the template's token says who speaks next, as in
        GLM.
        """
        if after[:1] == [stop_token]:
            return 1
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(after, self._after_last_reply, strict=False))
        closing = [token for token, _ in shared]
        if stop_token in closing:
            return closing.index(stop_token) + 1
        for count, token in enumerate(closing, 1):
            if token in self._special:
                return count
        return None if self._special.intersection(after[:1]) else 0

    def _probe_dialogue(self) -> Dialogue:
        return self._closed(Chat([Message("user", MARK), Message("assistant", calls=(PROBE_CALL,))], [PROBE_TOOL]))

    def rendered_probe_call(self) -> str:
        """Return `PROBE_CALL` as the template writes it, which is how the model learnt to, or "" if it cannot."""
        with suppress(PromptError):
            return self._template.render(self._probe_dialogue()).partition(MARK)[2]
        return ""

    def has_no_form_for_calls(self) -> bool:
        """Return whether the template lists tools, but neither writes a call nor asks for one in the Hermes form."""
        with suppress(PromptError):
            asks_for_hermes = "<tool_call>" in self.text(Chat([PROBE_QUESTION], [PROBE_TOOL]))
            return rewrites.calls_as_text in self._template.plan(self._probe_dialogue()) and not asks_for_hermes
        return False
