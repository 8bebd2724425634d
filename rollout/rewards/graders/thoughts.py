"""Separates a model's reply from its reasoning. The built-in graders read only the reply.

A *thought* is one block of reasoning between tags such as <think> and </think>.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rollout.sample import Sample
from rollout.templating.thought_tokens import decode_with_think_tags, markup_tokens

# The tag that opens a thought, and the tag that closes it.
TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
_ALL_TAGS = (*TAGS, *TAGS.values())
_TAG = re.compile("|".join(map(re.escape, _ALL_TAGS)))
# In a prompt, a tag in the middle of a sentence is an instruction such as "reason inside <think> tags".
_TAG_IN_USE = re.compile(rf"(?:^|(?i:assistant):?) ?(?P<tag>{_TAG.pattern})", re.MULTILINE)


class Reply(NamedTuple):
    """What has been found in a text so far."""

    text: str = ""
    """What follows the last thought. It is empty while a thought is open."""
    closing_tag: str | None = None
    """The tag that would close the thought that is open, or None if none is."""
    has_thought: bool = False
    """Whether a thought has been closed."""


def _read(text: str, before: Reply) -> Reply:
    """Scan `text`, starting in the state `before`. A closing tag without an opening one also ends a thought."""
    closing_tag = before.closing_tag
    has_thought = before.has_thought
    start = 0
    for tag in _TAG.finditer(text):
        if tag[0] in TAGS:
            closing_tag = closing_tag or TAGS[tag[0]]
        elif closing_tag in (None, tag[0]):
            closing_tag = None
            has_thought = True
            start = tag.end()
    return Reply("" if closing_tag else text[start:], closing_tag, has_thought)


class _Vocabulary(NamedTuple):
    turn_tokens: frozenset[int]
    """The added tokens other than tags. Chat templates start each turn with one."""
    hides_tags: bool
    """Whether a tag is a special token, which is left out of a response's text."""


_vocabularies: WeakKeyDictionary[Any, _Vocabulary] = WeakKeyDictionary()


def _vocabulary(tokenizer: Any) -> _Vocabulary:
    if not hasattr(tokenizer, "added_tokens_decoder"):
        return _Vocabulary(frozenset(), False)
    if tokenizer not in _vocabularies:
        added = tokenizer.added_tokens_decoder
        tags = {number for number, token in added.items() if token.content in _ALL_TAGS}
        # gpt-oss's <|start|> is markup within a reply, but it also starts each turn.
        tags.update(number for number, name in markup_tokens(tokenizer).items() if name != "<|start|>")
        others = frozenset(number for number in added.keys() - tags if added[number].content.strip())
        _vocabularies[tokenizer] = _Vocabulary(others, any(added[number].special for number in tags))
    return _vocabularies[tokenizer]


def _decode_with_tags(tokenizer: Any, tokens: Sequence[int]) -> str:
    if markup_tokens(tokenizer):
        return decode_with_think_tags(tokenizer, tokens)
    return tokenizer.decode(tokens, skip_special_tokens=False)


def _last_turn(sample: Sample, tokenizer: Any) -> str:
    """Return the end of the prompt, from the start of the turn that the response continues."""
    end = start = len(sample.tokens) - sample.response_length
    if tokenizer is not None and end > 0:
        turn_tokens = _vocabulary(tokenizer).turn_tokens
        while start and sample.tokens[start - 1] not in turn_tokens:
            start -= 1
        return _decode_with_tags(tokenizer, sample.tokens[start:end])
    if isinstance(sample.prompt, str):
        return sample.prompt
    last = sample.prompt[-1] if sample.prompt else {}
    return str(last.get("content")) if last.get("role") == "assistant" else ""


def after_prompt(sample: Sample, tokenizer: Any) -> Reply:
    """Return the state at the prompt's end. A template may open a thought, as DeepSeek-R1's does, or close one."""
    turn = _last_turn(sample, tokenizer).rstrip()
    for tag in _ALL_TAGS:
        if turn.endswith(tag):
            return _read(tag, Reply())
    starts = [found.start("tag") for found in _TAG_IN_USE.finditer(turn)]
    return _read(turn[starts[-1] :], Reply()) if starts else Reply()


def final_reply(sample: Sample, tokenizer: Any, needs_thought: bool = False) -> str:
    """Return the part of a response that follows its last thought, or "" if it ends inside a thought.

    With `needs_thought`, the result is also "" unless the response or its prompt has closed a thought.
    """
    before = after_prompt(sample, tokenizer)
    reply = _read(sample.response, before)
    tags_matter = before.closing_tag or needs_thought or _vocabulary(tokenizer).hides_tags
    if tags_matter and tokenizer is not None and sample.response_length and not _TAG.search(sample.response):
        reply = _read_tokens(sample, tokenizer, before)
    return reply.text if reply.has_thought or not needs_thought else ""


def _read_tokens(sample: Sample, tokenizer: Any, before: Reply) -> Reply:
    """Look for tags in the tokens. The text lacks them if they are special, or if the gateway removed the thought."""
    tokens = sample.tokens[-sample.response_length :]
    reply = _read(_decode_with_tags(tokenizer, tokens), before)
    if reply.closing_tag:
        return reply
    plainly_decoded = (tokenizer.decode(tokens, skip_special_tokens=skip) for skip in (True, False))
    if not reply.has_thought or sample.response not in plainly_decoded:
        return reply._replace(text=sample.response)
    specials = [token.content for token in getattr(tokenizer, "added_tokens_decoder", {}).values() if token.special]
    text = reply.text
    for special in specials:
        text = text.replace(special, "")
    return reply._replace(text=text)
