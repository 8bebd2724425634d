"""Turns the rows of a task set into samples for supervised training. Such a row is called a demonstration."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

from bridge.errors import UserError
from rollout.args import Args
from rollout.data.lengths import surely_exceeds
from rollout.data.prompts import as_messages, encode_prompt
from rollout.data.sets import PromptSet, tokenizing
from rollout.data.settings import S
from rollout.data.task_set import TaskSet
from rollout.data.tasks import Task, parse_prompt
from rollout.sample import Group, Sample
from rollout.templating.chat_template import ChatTemplate
from rollout.templating.messages import Json, standard_role
from rollout.templating.replies import ReplyFinder, Transcript

# Without a `label_key`, the first of these columns that a row has holds its completion.
COMPLETION_COLUMNS = ("completion", "label")
# A column of this name holds whole chats, which need no completion.
CHAT_COLUMN = "messages"

# The tokens of a sequence, and for each a 1 if it is trained.
Masked = tuple[list[int], list[int]]


def _masked(tokenizer: Any, transcript: Transcript) -> Masked:
    """Tokenize a transcript whole, and mark the tokens that overlap its replies."""
    text = transcript.text
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = zip(*encoded["offset_mapping"], strict=True)
    mask = [0] * len(starts)
    for start, end in transcript.replies:
        first = bisect_right(ends, start)
        # A token of the prompt, such as Phi's <|assistant|>, may swallow the spaces that the reply starts with.
        if text[starts[first] : start].strip() and not text[start : ends[first]].strip():
            first += 1
        last = bisect_left(starts, end)
        mask[first:last] = [1] * (last - first)
    return encoded["input_ids"], mask


def _is_reply(message: Json) -> bool:
    return standard_role(str(message["role"])) == "assistant"


class DemonstrationSet(PromptSet[S]):
    """A task set whose rows are whole chats, or prompts with their completions.

    Building it renders every row, so that one whose trained tokens cannot be found is refused before the model loads.
    """

    def __init__(self, name: str, settings: S, args: Args, default_split: str) -> None:
        looks_for_completion = settings.label_key is None and settings.prompt_key != CHAT_COLUMN
        self._completion_columns = COMPLETION_COLUMNS if looks_for_completion else ()
        without_default_label = settings.model_copy(update={"label_key": settings.label_key or ""})
        super().__init__(name, without_default_label, args, default_split, depends_on=self._completion_columns)

    def _check_task(self, task: Task) -> int | str:
        return self.measure(task)

    def _finish_checking(self) -> None:
        """Do nothing, since no grader reads these labels."""

    def legacy_tasks(self) -> TaskSet:
        """Return the tasks as they are, since no earlier release read demonstrations."""
        return self.tasks

    def measure(self, task: Task) -> int | str:
        """Return the number of tokens in the row's longest sample, or a text that says why the row does not fit."""
        limit = self._args.max_total_tokens
        sequences = self._sequences(task)
        if not sequences:
            return f"it makes more than the {limit} tokens that fit"
        longest = max(len(tokens) for tokens, _ in sequences)
        if limit and longest > limit:
            return f"it makes {longest} tokens, but only {limit} fit"
        prompt_length = sequences[0][1].index(1)
        if prompt_length > (self.settings.max_prompt_tokens or prompt_length):
            return f"its prompt has {prompt_length} tokens, but max_prompt_tokens is {self.settings.max_prompt_tokens}"
        return longest

    def group(self, task: Task, number: int, size: int = 1) -> Group:
        """Return the samples that train each of the row's replies once. Together they are one episode."""
        samples = []
        for tokens, mask in self._sequences(task):
            sample = self._without_tokens(task)
            prompt_length = mask.index(1)
            sample.index = sample.group_index = sample.rollout_id = number
            sample.tokens = tokens
            sample.response_length = len(tokens) - prompt_length
            sample.response = self._args.tokenizer.decode(tokens[prompt_length:])
            sample.loss_mask = mask[prompt_length:]
            sample.status = Sample.Status.COMPLETED
            samples.append(sample)
        return samples

    def _completion(self, task: Task) -> str | list[Json] | None:
        found = (task.metadata[column] for column in self._completion_columns if column in task.metadata)
        label = next(found, task.label)
        if label is None:
            return None
        if isinstance(label, int | float):
            return str(label)
        return parse_prompt(label, self.settings.label_key or " or ".join(COMPLETION_COLUMNS), task.origin)

    def _sequences(self, task: Task) -> list[Masked]:
        """Return the row's sequences, or none if it is so far over the limit that it is not worth tokenizing."""
        sample = self._without_tokens(task)
        completion = self._completion(task)
        tokenizer, limit = self._args.tokenizer, self._args.max_total_tokens
        with tokenizing(task):
            if isinstance(sample.prompt, str) and not self._as_chat:
                return [self._plain_sequence(sample, completion)]
            transcripts = self._transcripts(sample, completion)
            if limit and any(surely_exceeds(tokenizer, each.text, limit) for each in transcripts):
                return []
            return [_masked(tokenizer, each) for each in transcripts]

    def _transcripts(self, sample: Sample, completion: str | list[Json] | None) -> list[Transcript]:
        messages = as_messages(sample.prompt)
        first_trained = 0
        if completion is not None:
            if _is_reply(messages[-1]):
                raise UserError(
                    "the prompt ends with the assistant's message, and the row has a completion too. To train on the "
                    'chat alone, set label_key = "".'
                )
            first_trained = len(messages)
            replies = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            messages = [*messages, *replies]
        elif self._completion_columns and not _is_reply(messages[-1]):
            raise UserError(
                "the prompt has no completion. Set label_key to the column of completions, or set prompt_key = "
                '"messages" or label_key = "" to train on whole chats.'
            )
        tools = sample.metadata.get("tools") or self._args.chat_template_kwargs.get("tools")
        transcripts = self._replies.transcripts(messages, tools, first_trained)
        if not transcripts:
            raise UserError(
                "there is no assistant's message to train on. Set prompt_key to a column of whole chats, or label_key "
                "to the column of completions."
            )
        return transcripts

    def _plain_sequence(self, sample: Sample, completion: str | list[Json] | None) -> Masked:
        """Return the prompt's tokens as a server would get them, followed by the completion's and by EOS."""
        tokenizer = self._args.tokenizer
        if not isinstance(completion, str):
            raise UserError("without apply_chat_template, a row needs a completion that is text. Check label_key.")
        if tokenizer.eos_token is None:
            raise UserError("the tokenizer has no EOS token to end the completion with.")
        ended = completion.removesuffix(tokenizer.eos_token) + tokenizer.eos_token
        prompt = encode_prompt(self._args, sample, as_chat=False)
        tokens = encode_prompt(self._args, Sample(prompt=f"{sample.prompt}{ended}"), as_chat=False)
        if tokens[: len(prompt)] != prompt:  # A token spans the boundary, and a server's prompt could not end in it.
            tokens = prompt + tokenizer.encode(ended, add_special_tokens=False, verbose=False)
        return tokens, [0] * len(prompt) + [1] * (len(tokens) - len(prompt))

    @cached_property
    def _replies(self) -> ReplyFinder:
        tokenizer = self._args.tokenizer
        if not tokenizer.chat_template:
            raise UserError(
                "the model has no chat template. Set model.chat_template, or give text prompts with their completions "
                "and set data.apply_chat_template to false."
            )
        template = ChatTemplate(tokenizer, self._args.chat_template_kwargs)
        return ReplyFinder(template, tokenizer.eos_token, tokenizer.get_added_vocab())
