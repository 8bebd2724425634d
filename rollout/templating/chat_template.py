"""Defines `ChatTemplate`, which renders every part of a dialogue or raises an error.

Many chat templates silently drop what they do not know, such as a system message or a tool call. A dialogue is then
rewritten into a form that the template does render. Small probe dialogues show which rewrites a template needs.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from rollout.templating import rewrites
from rollout.templating.checks import (
    PROBE_TOOL,
    THOUGHT_END,
    THOUGHT_MARKER,
    THOUGHT_START,
    TextCheck,
    missing_marker,
    outline,
)
from rollout.templating.messages import Dialogue, Json, PromptError, can_be_continued, read_message
from rollout.templating.rewrites import Rewrite

# The rewrites that a dialogue goes through, in order, before the template sees it.
Plan = tuple[Rewrite, ...]

CACHED_PLANS = 1024
DEEPSEEK_CALL = "<\uff5ctool\u2581call\u2581begin\uff5c>"


def _calling(*numbers: int) -> Json:
    calls = [{"id": f"probe_call_{n}", "type": "function", "function": {}} for n in numbers]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def tool_result(number: int) -> Json:
    return {"role": "tool", "content": "text", "tool_call_id": f"probe_call_{number}", "name": "tool"}


def _probe(*messages: Json, **options: Any) -> Dialogue:
    return outline(Dialogue(list(messages), [])._replace(**options))


SYSTEM, USER, ASSISTANT = ({"role": role, "content": "text"} for role in ("system", "user", "assistant"))
# A template needs a rewrite if it renders the whole probe only with it. Later rewrites in this list run first.
PROBES: list[tuple[Rewrite, Dialogue]] = [
    (rewrites.text_as_parts, _probe(USER)),
    (rewrites.merge_turns, _probe(USER, USER)),
    (rewrites.drop_empty_replies, _probe(USER, ASSISTANT | {"content": ""}, USER)),
    (rewrites.system_in_user, _probe(SYSTEM, USER)),
    (rewrites.system_in_user, _probe(SYSTEM, USER, ASSISTANT, ending="closed")),
    (rewrites.one_system, _probe(SYSTEM, SYSTEM, USER, ASSISTANT, SYSTEM, USER)),
    (rewrites.short_call_ids, _probe(USER, _calling(1), tool_result(1))),
    (rewrites.arguments_as_json, _probe(USER, _calling(1), tool_result(1))),
    (rewrites.calls_as_metadata, _probe(USER, _calling(1), tool_result(1))),
    (rewrites.one_call_per_turn, _probe(USER, _calling(1, 2), tool_result(1), tool_result(2))),
    (rewrites.text_before_calls, _probe(USER, _calling(1) | ASSISTANT, tool_result(1), ASSISTANT, USER)),
    (rewrites.reply_after_results, _probe(USER, _calling(1), tool_result(1), USER)),
    (rewrites.tools_as_text, _probe(USER, tools=[PROBE_TOOL])),
]
THINKING = {"reasoning_content": "text"}
REASONING_PROBES = [
    _probe(USER, ASSISTANT | THINKING, ending="closed"),
    _probe(USER, _calling(1) | THINKING, tool_result(1)),
]


class ChatTemplate:
    """A model's chat template. Call `read`, then `render`. Both may raise `PromptError`, and both are thread-safe."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        templates = tokenizer.chat_template
        source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._template_roles = frozenset(re.findall(r"""role["'\]]*\s*[=!]=\s*["'](\w+)""", source))
        reads_thinking_parts = re.search(r"""type["'\]]*\s*==\s*["']thinking""", source)
        self._reasoning_is_a_part = bool(reads_thinking_parts) and "reasoning_content" not in source
        self._text_check = TextCheck(source)
        self._plan_for_outline = lru_cache(CACHED_PLANS)(self._choose_plan)

    def read(self, messages: Sequence[Json], tools: Sequence[Json] | None, continued: bool = True) -> Dialogue:
        """Normalize messages. With `continued`, the model will continue the last one if it is the assistant's."""
        dialogue = Dialogue([read_message(message, self._template_roles) for message in messages], list(tools or ()))
        if any(message.get("reasoning_content") for message in dialogue.messages):
            if not self._renders_reasoning:
                dialogue = rewrites.reasoning_in_text(dialogue)
            elif self._refuses_text_beside_reasoning:
                dialogue = rewrites.text_in_reasoning(dialogue)
        if not (continued and messages and can_be_continued(dialogue.messages[-1])):
            return dialogue
        last = dialogue.messages[-1]
        # Two kinds of text bypass the template. It would close or remove a <think> block, and for an empty text it
        # would trim its own opening of the turn.
        has_thought = THOUGHT_START in last["content"] or THOUGHT_END in last["content"]
        if not last.get("reasoning_content") and (has_thought or not last["content"].strip()):
            return dialogue._replace(messages=dialogue.messages[:-1], prefill=last["content"])
        return dialogue._replace(ending="continued")

    def render(self, dialogue: Dialogue) -> str:
        """Return the prompt's text, which is checked to hold every message, call and tool."""
        prompt = self.text(dialogue, self.plan(dialogue))
        if missing := self._text_check.missing_text(dialogue, prompt):
            raise PromptError(f"The model's chat template leaves out {missing}.")
        return prompt

    def plan(self, dialogue: Dialogue) -> Plan:
        """Return the rewrites with which the template renders all of a dialogue of this shape. Most need none."""
        return self._plan_for_outline(json.dumps(outline(dialogue), default=str))

    def text(self, dialogue: Dialogue, plan: Plan) -> str:
        """Render the dialogue without checking the result."""
        opening = self._apply(dialogue, plan, tokenize=False)
        return opening + prefill_after(opening, dialogue.prefill)

    def tokens(self, dialogue: Dialogue, plan: Plan) -> list[int]:
        """Tokenize what `text` returns. If a message spells a special token, that stays ordinary text."""
        options = {"return_dict": False, "sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
        tokens = self._apply(dialogue, plan, **options)
        if dialogue.prefill:
            prefill = prefill_after(self._apply(dialogue, plan, tokenize=False), dialogue.prefill)
            alone = [{"role": "assistant", "content": prefill}]
            tokens += self._tokenizer.apply_chat_template(alone, chat_template="{{ messages[0].content }}", **options)
        return tokens

    def _apply(self, dialogue: Dialogue, plan: Plan, **options: Any) -> Any:
        try:
            for rewrite in plan:
                dialogue = rewrite(dialogue)
            if any("tool_calls" in message for message in dialogue.messages) and self._moves_text_after_results:
                dialogue = rewrites.text_before_answered_calls(dialogue)
            if self._reasoning_is_a_part:
                dialogue = rewrites.reasoning_as_part(dialogue)
            options["tools"] = dialogue.tools or None
            options["add_generation_prompt"] = dialogue.ending == "new_turn"
            options["continue_final_message"] = dialogue.ending == "continued"
            return self._tokenizer.apply_chat_template(dialogue.messages, **{**self._variables, **options})
        except Exception as error:  # A template is a program, and may raise anything.
            raise PromptError(f"The model's chat template refuses this conversation: {error}") from error

    def _problem(self, outlined: Dialogue, plan: Plan) -> str | None:
        """Return why the template does not render all of an outline under this plan, or None if it does."""
        try:
            missing = missing_marker(outlined, self.text(outlined, plan))
        except PromptError as error:
            return str(error)
        return missing and f"The model's chat template leaves out {missing}."

    def _choose_plan(self, outline_json: str) -> Plan:
        outlined = Dialogue(*json.loads(outline_json))
        if not self._problem(outlined, ()):
            return ()
        for first in ((rewrites.standard_roles,), (rewrites.standard_roles, rewrites.calls_as_text)):
            plan = (*first, *self._needed_rewrites)
            problem = self._problem(outlined, plan)
            if not problem:
                return plan
        raise PromptError(problem)

    @cached_property
    def _needed_rewrites(self) -> Plan:
        """The rewrites that the probes show this template to need."""
        plan: Plan = ()
        for rewrite, probe in PROBES:
            if self._problem(probe, plan) and not self._problem(probe, (rewrite, *plan)):
                example = self._own_example_call(plan) if rewrite is rewrites.tools_as_text else None
                plan = (partial(rewrites.tools_in_system, example) if example else rewrite, *plan)
        return plan

    def _own_example_call(self, plan: Plan) -> str | None:
        """Return a call as DeepSeek's templates write it, or None for any other template.

        They leave it to the system message to list the tools. The earliest ones garble a second round of calls, so they
        give None too.
        """
        first_round = [USER, _calling(1), tool_result(1)]
        example = {"type": "function", "function": rewrites.EXAMPLE_FUNCTION}
        with suppress(PromptError):
            two_rounds = self.text(_probe(*first_round, _calling(2), tool_result(2)), plan)
            if DEEPSEEK_CALL in two_rounds and two_rounds.startswith(self.text(_probe(*first_round), plan)):
                answered = _probe(USER, ASSISTANT, ending="closed")
                question, answer = answered.messages
                before, _, after = self.text(answered, plan).partition(answer["content"])
                called = answered._replace(messages=[question, _calling() | {"tool_calls": [example]}])
                return self.text(called, plan).removeprefix(before).removesuffix(after)
        return None

    @cached_property
    def _moves_text_after_results(self) -> bool:
        """Whether the template shows the text that led up to a call after its result. Gemma 4's then ends the turn."""
        probe = _probe(USER, _calling(1) | ASSISTANT, tool_result(1))
        _, reply, result = (message["content"] for message in probe.messages)
        with suppress(Exception):  # A template is a program, and may raise anything.
            text = self._tokenizer.apply_chat_template(probe.messages, **{**self._variables, "tokenize": False})
            return reply in text.partition(result)[2]
        return False

    @cached_property
    def _refuses_text_beside_reasoning(self) -> bool:
        """Whether a message with a call may have text or reasoning, but not both."""
        only_text = _probe(USER, _calling(1) | ASSISTANT, tool_result(1))
        both = _probe(USER, _calling(1) | ASSISTANT | THINKING, tool_result(1))
        return bool(self._problem(both, ())) and not self._problem(only_text, ())

    @cached_property
    def _renders_reasoning(self) -> bool:
        """Whether the template renders the latest reasoning. If so, any earlier reasoning is dropped on purpose."""
        for probe in REASONING_PROBES:
            with suppress(PromptError):
                if THOUGHT_MARKER in self.text(probe, self.plan(probe)):
                    return True
        return False


def prefill_after(opening: str, prefill: str) -> str:
    """Return `prefill`, without its <think> tag if the template's `opening` already ends with one."""
    if prefill.lstrip().startswith(THOUGHT_START) and opening.rstrip().endswith(THOUGHT_START):
        thought = prefill.lstrip().removeprefix(THOUGHT_START)
        return thought.lstrip() if opening[-1].isspace() else thought
    return prefill
