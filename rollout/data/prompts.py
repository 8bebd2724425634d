"""Loads the tokenizer, and turns prompts into token ids. From then on, a sample is never tokenized again."""

import pickle
from functools import lru_cache
from pathlib import Path
from typing import Any

from bridge.errors import UserError
from bridge.hf.moonlight_tokenizer import with_standard_tokenizer
from rollout.args import Args
from rollout.sample import Sample
from rollout.settings import ModelSettings, is_template_text
from rollout.templating.chat_template import ChatTemplate
from rollout.templating.messages import standard_role


def load_tokenizer(folder: Path, model: ModelSettings) -> Any:
    from transformers import AutoTokenizer  # It takes seconds to import.

    try:
        with with_standard_tokenizer(folder) as standard:
            tokenizer = AutoTokenizer.from_pretrained(standard, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
    # Given no tokenizer files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{folder} has no tokenizer.")
    tokenizer.chat_template = read_template(model) or tokenizer.chat_template
    return tokenizer


def read_template(model: ModelSettings) -> str | None:
    """Return the text of `model.chat_template`, or None if it is not set."""
    if not model.chat_template or is_template_text(model.chat_template):
        return model.chat_template
    try:
        return Path(model.chat_template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read model.chat_template: {error}") from None


def as_messages(prompt: str | list[dict[str, Any]], system: str | None = None) -> list[dict[str, Any]]:
    """Return the prompt as chat messages, starting with `system` unless it has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not system or standard_role(str(messages[0]["role"])) == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


@lru_cache(maxsize=8)
def _chat_template(tokenizer: Any, source: str, pickled_variables: bytes) -> ChatTemplate:
    """Build one `ChatTemplate` for all rows. `source` and the pickling serve only as the cache's key."""
    return ChatTemplate(tokenizer, pickle.loads(pickled_variables))


def _is_plain_text(args: Args, sample: Sample, as_chat: bool | None) -> bool:
    return isinstance(sample.prompt, str) and not (args.apply_chat_template if as_chat is None else as_chat)


def render_prompt(args: Args, sample: Sample, as_chat: bool | None = None) -> str:
    """Return the text of a sample's prompt, or raise `PromptError` if the model would not see all of it.

    `as_chat` overrides `args.apply_chat_template`, which says whether a text prompt becomes a user message.
    """
    tokenizer = args.tokenizer
    if tokenizer is None:
        raise UserError("A sample without tokens needs Args(tokenizer=...).")
    if _is_plain_text(args, sample, as_chat):
        return str(sample.prompt)
    if not tokenizer.chat_template:
        raise UserError(
            "The model has no chat template. Set model.chat_template, "
            "or give text prompts and set data.apply_chat_template to false."
        )
    template = _chat_template(tokenizer, str(tokenizer.chat_template), pickle.dumps(args.chat_template_kwargs))
    tools = sample.metadata.get("tools") or args.chat_template_kwargs.get("tools")
    return template.render(template.read(as_messages(sample.prompt), tools))


def encode_prompt(args: Args, sample: Sample, as_chat: bool | None = None) -> list[int]:
    """Tokenize the text that `render_prompt` returns."""
    text = render_prompt(args, sample, as_chat)
    bos = args.tokenizer.bos_token
    # A chat template writes its own special tokens, as does a prompt that was rendered beforehand.
    needs_special = _is_plain_text(args, sample, as_chat) and not (bos and text.startswith(bos))
    return args.tokenizer.encode(text, add_special_tokens=needs_special, verbose=False)
