"""Decodes the replies of models that mark their reasoning with special tokens: gpt-oss, Gemma 4 and Mistral's.

Leaving those tokens out would run the reasoning and the answer together. They become <think> and </think> instead, so
that a reward function reads every model's reply as it reads Qwen3's.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from rollout.templating.checks import THOUGHT_END, THOUGHT_START

# Each family's tokens, with a pattern for the label after each one. A label is markup too, though it is ordinary text.
FAMILIES = (
    {"<|start|>": r"\w*", "<|channel|>": r"\w* ?", "<|constrain|>": r"\w*", "<|message|>": "", "<|end|>": ""},
    {"<|channel>": "(?:thought)?", "<channel|>": ""},
    {"[THINK]": "", "[/THINK]": ""},
)
LABELS = {token: re.compile(label) for family in FAMILIES for token, label in family.items()}
# Tokens with their labels.
OPENINGS = ("<|channel|>analysis", "<|channel>thought", "<|channel>", "[THINK]")
# These are written even if the reply opened no thought, since its prompt may have.
CLOSINGS = ("<channel|>", "[/THINK]")
# In gpt-oss's replies, a thought ends with its message.
MESSAGE_BOUNDARIES = ("<|end|>", "<|start|>", "<|channel|>")

_found: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()


def markup_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the special tokens that mark this model's reasoning, by id. Most models have none."""
    if not hasattr(type(tokenizer), "added_tokens_decoder"):
        return {}
    if tokenizer not in _found:
        special = {added.content: token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        names = next((family for family in FAMILIES if family.keys() <= special.keys()), {})
        _found[tokenizer] = {special[name]: name for name in names}
    return _found[tokenizer]


def _pieces(tokenizer: Any, tokens: Sequence[int]) -> Iterator[tuple[str, str]]:
    """Yield each markup token, joined to its label, with the text after it. The first piece has no markup."""
    markup = markup_tokens(tokenizer)
    cuts = [index for index, token in enumerate(tokens) if token in markup]
    for cut, end in zip([-1, *cuts], [*cuts, len(tokens)], strict=True):
        text = tokenizer.decode(tokens[cut + 1 : end], skip_special_tokens=True)
        name = markup[tokens[cut]] if cut >= 0 else ""
        label = LABELS[name].match(text) if name else None
        length = label.end() if label else 0
        yield name + text[:length].strip(), text[length:]


def decode_with_think_tags(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Decode tokens without the special ones, but with any reasoning between <think> and </think>."""
    texts = []
    is_thinking = False
    for markup, text in _pieces(tokenizer, tokens):
        if markup in CLOSINGS or (is_thinking and markup.startswith(MESSAGE_BOUNDARIES)):
            texts.append(THOUGHT_END)
            is_thinking = False
        if markup in OPENINGS:
            texts.append(THOUGHT_START)
            is_thinking = True
        texts.append(text)
    return "".join(texts)
