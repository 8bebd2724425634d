"""Turns prompts into token ids: the only time that text is tokenized."""

from pathlib import Path
from typing import Any

from bridge.errors import UserError
from rollout.args import Args
from rollout.sample import Sample
from rollout.settings import ModelSettings, is_template_text


def load_tokenizer(folder: Path, model: ModelSettings) -> Any:
    from transformers import AutoTokenizer  # It takes seconds to import.

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
    # Given no tokenizer files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{folder} has no tokenizer.")
    tokenizer.chat_template = read_template(model) or tokenizer.chat_template
    return tokenizer


def read_template(model: ModelSettings) -> str | None:
    if not model.chat_template or is_template_text(model.chat_template):
        return model.chat_template
    try:
        return Path(model.chat_template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read model.chat_template: {error}") from None


def as_messages(prompt: str | list[dict[str, Any]], system: str | None = None) -> list[dict[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return (
        [{"role": "system", "content": system}, *messages] if system and messages[0]["role"] != "system" else messages
    )


def encode_prompt(args: Args, sample: Sample, as_chat: bool | None = None) -> list[int]:
    """`as_chat` says whether text is a user's message, if that differs from the run's choice."""
    tokenizer, prompt = args.tokenizer, sample.prompt
    if tokenizer is None:
        raise UserError("A sample without tokens needs Args(tokenizer=...).")
    if isinstance(prompt, str) and not (args.apply_chat_template if as_chat is None else as_chat):
        bos = tokenizer.bos_token  # A prompt that was rendered beforehand has its own.
        return tokenizer.encode(prompt, add_special_tokens=not (bos and prompt.startswith(bos)), verbose=False)
    if not tokenizer.chat_template:
        raise UserError(
            "The model has no chat template. Set model.chat_template, "
            "or give text prompts and set data.apply_chat_template to false."
        )
    variables = {"tools": sample.metadata.get("tools"), **args.chat_template_kwargs}
    text = tokenizer.apply_chat_template(as_messages(prompt), add_generation_prompt=True, tokenize=False, **variables)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
