"""A run's task sets, screened before the model loads, as sources of groups."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Generic

from xxhash import xxh3_128_hexdigest

from bridge.errors import UserError
from rollout.args import Args
from rollout.data.prompts import as_messages, encode_prompt
from rollout.data.settings import DataSettings, S, TrainingSet
from rollout.data.stream import interleave, task_at
from rollout.data.task_set import Screen, TaskSet
from rollout.data.tasks import Task
from rollout.rewards.scoring import check_reward
from rollout.sample import Group, Sample

log = logging.getLogger(__name__)


def _identity(tokenizer: object) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return xxh3_128_hexdigest((backend.to_str() if backend else repr(tokenizer)).encode())


class PromptSet(Generic[S]):
    def __init__(self, name: str, settings: S, args: Args, usual_split: str) -> None:
        self.name, self.settings, self._args = name, settings, args
        self._as_chat = settings.apply_chat_template is not False
        if settings.system_prompt and not self._as_chat:
            raise UserError(f"The task set {name} has a system_prompt, which needs apply_chat_template.")
        bounds = [settings.max_prompt_tokens, args.max_total_tokens and args.max_total_tokens - 1]
        self._most_tokens = min((bound for bound in bounds if bound is not None), default=2**63)
        self._graded_by_row = not (settings.custom_rm_path or args.custom_rm_path)
        self._rewarded = settings.rm_type or settings.generate_function_path or args.has_reward
        causes = [
            _identity(args.tokenizer),
            args.tokenizer.chat_template,
            args.chat_template_kwargs,
            (self._as_chat, settings.system_prompt, self._most_tokens),
            (self._graded_by_row, bool(self._rewarded), bool(args.rm_url)),
        ]
        self.tasks = TaskSet(settings, usual_split, Screen(self._measure, causes))
        if skipped := self.tasks.skipped:
            total, first = skipped + len(self.tasks), self.tasks.first_skipped
            log.warning("Skipping %d of %d prompts as too long. The first is at %s.", skipped, total, first)

    def _measure(self, task: Task) -> int | str:
        if self._graded_by_row and (grader := task.metadata.get("rm_type")):
            check_reward(self._args, grader, None, f"{task.origin}: the column 'rm_type'")
        elif self._graded_by_row and not self._rewarded:
            raise UserError(f"{task.origin} has no reward. Set rollout.rm_type or rollout.custom_rm_path.")
        if 0 < (length := len(self.sample(task).tokens)) <= self._most_tokens:
            return length
        column = self.settings.prompt_key or "prompt"
        return f"the column {column!r} makes {length} tokens, and 1 to {self._most_tokens} fit"

    def sample(self, task: Task) -> Sample:
        settings = self.settings
        sample = Sample(
            prompt=as_messages(task.prompt, settings.system_prompt) if settings.system_prompt else task.prompt,
            label=task.label,
            metadata=task.metadata,
            task_set=self.name,
            row=task.row,
            generate_function_path=settings.generate_function_path,
            custom_rm_path=settings.custom_rm_path,
        )
        if settings.rm_type and not task.metadata.get("rm_type"):
            sample.metadata = task.metadata | {"rm_type": settings.rm_type}
        try:
            sample.tokens = encode_prompt(self._args, sample, self._as_chat)
        except UserError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"{task.origin}: cannot turn the prompt into tokens: {error}") from error
        return sample

    def group(self, task: Task, number: int, size: int) -> Group:
        first = self.sample(task)
        tokens, first.tokens = first.tokens, []
        group = [copy.deepcopy(first) for _ in range(size)]  # A plugin may write to its sample.
        for index, sample in enumerate(group, number * size):
            sample.index, sample.group_index, sample.tokens = index, number, list(tokens)
        return group


class Mixture:
    """The training sets as one stream."""

    def __init__(self, sets: Sequence[PromptSet[TrainingSet]], size: int, data: DataSettings, seed: int) -> None:
        self.sets, self._size, self._data, self._seed = sets, size, data, seed

    @property
    def contents(self) -> dict[str, str]:
        order = f"shuffled by the seed {self._seed}" if self._data.shuffle else "in their own order"
        return {each.name: f"{len(each.tasks)} tasks (digest {each.tasks.digest}, {order})" for each in self.sets}

    def check_unchanged(self, earlier: Mapping[str, str]) -> None:
        """A position in the stream means other prompts once the tasks have changed."""
        now = self.contents
        for name in sorted(earlier.keys() | now.keys()) if earlier and not self._data.may_change else ():
            if earlier.get(name) != now.get(name):
                raise UserError(
                    f"The run so far had {earlier.get(name, 'no tasks')} in the set {name}, which now has "
                    f"{now.get(name, 'none')}. Use a new run_dir, or go on all the same with --data.may-change."
                )

    @property
    def rows(self) -> int:
        return sum(len(each.tasks) for each in self.sets)

    def group_at(self, position: int) -> Group:
        chosen, within = interleave([each.settings.weight for each in self.sets], position)
        prompts = self.sets[chosen]
        return prompts.group(task_at(prompts.tasks, within, self._data.shuffle, self._seed), position, self._size)
