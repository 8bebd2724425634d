"""Decodes a response's text, which is the costliest part of taking in a sample."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokenizers.models import BPE

from rollout.sample import DecodedResponse, Sample
from rollout.templating.thought_tokens import decode_with_think_tags, markup_tokens

# The event loop's default executor will not do, because a plugin may keep its threads busy.
_thread = ThreadPoolExecutor(1, "decode")


async def decode(tokenizer: Any, tokens: list[int]) -> str:
    """Return what `tokenizer.decode` would without special tokens, but off the event loop where possible.

    Special tokens that mark reasoning become <think> and </think>.
    """
    if markup_tokens(tokenizer):
        return await asyncio.wrap_future(_thread.submit(decode_with_think_tags, tokenizer, tokens))
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    # For other kinds of tokenizer than BPE, transformers may post-process the backend's text.
    if not isinstance(getattr(backend, "model", None), BPE):
        return tokenizer.decode(tokens, skip_special_tokens=True)
    # Unlike `decode`, `decode_batch` releases the GIL.
    [text] = await asyncio.wrap_future(_thread.submit(backend.decode_batch, [tokens], skip_special_tokens=True))
    return text


def has_custom_response(sample: Sample) -> bool:
    """Return whether a plugin has set `sample.response` to a text of its own."""
    return bool(sample.response) and (sample.decoded is None or sample.response != sample.decoded.text)


async def decode_response(tokenizer: Any, sample: Sample) -> None:
    """Set `sample.response` to the text of the response's tokens, unless it already is that."""
    if tokenizer is None or not sample.response_length:
        return
    tokens = sample.tokens[-sample.response_length :]
    if sample.decoded != DecodedResponse(sample.response, tokens):
        sample.response = await decode(tokenizer, tokens)
        sample.decoded = DecodedResponse(sample.response, tokens)
