"""Turns prompts into token ids: the only time that text is tokenized."""

from collections.abc import Iterable
from pathlib import Path

from bridge.errors import UserError
from rollout.settings import ModelSettings, is_template_text
from rollout.tasks import Task


class PromptEncoder:
    def __init__(self, folder: Path, model: ModelSettings, apply_chat_template: bool) -> None:
        from transformers import AutoTokenizer  # It takes seconds to import.

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
        # Given no tokenizer files, transformers builds one that knows only its special tokens.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise UserError(f"{folder} has no tokenizer.")
        self.custom_template = model.chat_template and _read_template(model.chat_template)
        if self.custom_template:
            self.tokenizer.chat_template = self.custom_template
        self._variables = model.chat_template_kwargs
        self._text_is_chat = apply_chat_template

    def encode(self, task: Task) -> list[int]:
        is_text = isinstance(task.prompt, str)
        if not self.tokenizer.chat_template and (self._text_is_chat or not is_text):
            raise UserError(
                "The model has no chat template. Set model.chat_template, "
                "or give text prompts and set data.apply_chat_template to false."
            )
        try:
            if is_text and not self._text_is_chat:
                bos = self.tokenizer.bos_token  # A prompt that was rendered beforehand has its own.
                return self.tokenizer.encode(
                    task.prompt, add_special_tokens=not (bos and str(task.prompt).startswith(bos))
                )
            messages = [{"role": "user", "content": task.prompt}] if is_text else task.prompt
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, **self._variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"{task.origin}: cannot turn the prompt into tokens: {error}") from error

    def check(self, tasks: Iterable[Task], column: str, context_length: int) -> None:
        """Find a prompt that cannot be answered now, rather than when its turn comes."""
        for task in tasks:
            if not 0 < (length := len(self.encode(task))) < context_length:
                raise UserError(
                    f"{task.origin}: the column {column!r} makes a prompt of {length} tokens. The context "
                    f"(server.max_model_len, or the model's own) allows 1 to {context_length - 1}."
                )


def _read_template(value: str) -> str:
    try:
        return value if is_template_text(value) else Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read model.chat_template: {error}") from None
