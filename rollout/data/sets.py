"""Turns a run's task sets into groups of samples. `PromptSet` does so for one set, and `TaskMix` mixes several."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic

from xxhash import xxh3_128_hexdigest

from bridge.errors import UserError
from rollout.args import Args
from rollout.data.lengths import SHORT_TEXT_CHARACTERS, legacy_length, surely_exceeds
from rollout.data.prompts import as_messages, encode_prompt, render_prompt
from rollout.data.settings import DataSettings, S, TrainingSet, stored_weights
from rollout.data.stream import counts_before, interleave, task_at
from rollout.data.task_set import TaskCheck, TaskSet
from rollout.data.tasks import Task, in_normal_form
from rollout.rewards.graders.labels import LabelCheck
from rollout.rewards.scoring import check_reward
from rollout.sample import Group, Sample
from rollout.templating.media import refuse_media

log = logging.getLogger(__name__)

# These settings of a set are copied into the metadata of each row that lacks a value of its own.
ROW_DEFAULTS = ("rm_type", "label_kind")


def _tokenizer_digest(tokenizer: object) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return xxh3_128_hexdigest((backend.to_str() if backend else repr(tokenizer)).encode())


@contextmanager
def tokenizing(task: Task) -> Iterator[None]:
    """Add the task's file and line to any error that the block raises."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{task.origin}: {error}") from error
    except Exception as error:  # A template is a program, and may raise anything.
        raise UserError(f"{task.origin}: cannot turn the prompt into tokens: {error}") from error


@contextmanager
def _checking_labels(where: str) -> Iterator[None]:
    """Report a label check's `ValueError` as the user's mistake at `where`."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{where}: {error}") from None


class PromptSet(Generic[S]):
    """One task set of a run, with the settings and the tokenizer that turn its tasks into samples.

    Building it checks every task's length, reward and label, so that mistakes show before the model loads.
    `default_split` is read unless the settings name another split. `depends_on` is whatever else a subclass's checks
    depend on.
    """

    def __init__(self, name: str, settings: S, args: Args, default_split: str, depends_on: Any = None) -> None:
        self.name = name
        self.settings = settings
        self._args = args
        self._default_split = default_split
        self._as_chat = settings.apply_chat_template is not False
        if settings.system_prompt and not self._as_chat:
            raise UserError(f"The task set {name} has a system_prompt, which needs apply_chat_template.")
        # A prompt must leave room for at least one token of response.
        limits = [settings.max_prompt_tokens, args.max_total_tokens and args.max_total_tokens - 1]
        self._max_tokens = min((limit for limit in limits if limit is not None), default=2**63)
        self._uses_graders = not (settings.custom_rm_path or args.custom_rm_path)
        self._has_default_reward = bool(settings.rm_type or settings.generate_function_path or args.has_reward)
        self._labels = LabelCheck(args)

        # The checked tasks are cached, and these two lists are part of the cache's key.
        self._length_inputs = [
            (type(self).__name__, depends_on),
            _tokenizer_digest(args.tokenizer),
            args.tokenizer.chat_template,
            args.chat_template_kwargs,
            args.model_has_tower,
            (self._as_chat, settings.system_prompt, self._max_tokens, args.max_total_tokens),
        ]
        grader_inputs = [
            (settings.rm_type, settings.label_kind, bool(settings.generate_function_path)),
            (args.rm_type, bool(args.rm_url), args.has_custom_generation),
            [(each.rm_type, bool(each.custom_rm_path)) for each in args.rewards.values()],
            (self._uses_graders, self._has_default_reward),
        ]
        check = TaskCheck(self._check_task, [self._length_inputs, grader_inputs], self._finish_checking)
        self.tasks = TaskSet(settings, default_split, check)
        args.add_columns(name, self.tasks.columns, settings.label_key)
        if skipped := self.tasks.skipped:
            total = skipped + len(self.tasks)
            first = self.tasks.first_skipped
            log.warning("Skipping %d of %d prompts as too long. The first is at %s.", skipped, total, first)

    def _check_task(self, task: Task) -> int | str:
        """Check the task's reward and label, and return what `measure` does."""
        if self._uses_graders:
            if grader := task.metadata.get("rm_type"):
                check_reward(self._args, grader, None, f"{task.origin}: the column 'rm_type'")
            elif not self._has_default_reward:
                raise UserError(f"{task.origin} has no reward. Set rollout.rm_type or rollout.custom_rm_path.")
        length = self.measure(task)
        if isinstance(length, int):
            with _checking_labels(task.origin):
                self._labels.add(self._without_tokens(task))
        return length

    def _finish_checking(self) -> None:
        with _checking_labels(self.settings.location):
            self._labels.finish()

    def measure(self, task: Task) -> int | str:
        """Return the number of tokens in the task's prompt, or a text that says why the prompt does not fit."""
        sample = self._without_tokens(task)
        limit = self._max_tokens
        column = self.settings.prompt_key or "prompt"
        with tokenizing(task):
            if len(str(sample.prompt)) + len(str(sample.metadata.get("tools"))) > SHORT_TEXT_CHARACTERS:
                text = render_prompt(self._args, sample, self._as_chat)
                if surely_exceeds(self._args.tokenizer, text, limit):
                    return f"the column {column!r} makes more than the {limit} tokens that fit"
            length = len(encode_prompt(self._args, sample, self._as_chat))
        if not 0 < length <= limit:
            return f"the column {column!r} makes {length} tokens, but a prompt must have 1 to {limit}"
        return length

    def legacy_tasks(self) -> TaskSet:
        """Return the tasks that earlier releases found short enough. They tokenized some prompts differently."""

        def measure(task: Task) -> int | str:
            sample = self._without_tokens(in_normal_form(task))
            return legacy_length(self._args, sample, self._as_chat, self._max_tokens) or "it does not fit"

        return TaskSet(self.settings, self._default_split, TaskCheck(measure, ["legacy", self._length_inputs]))

    def _without_tokens(self, task: Task) -> Sample:
        refuse_media(task.prompt, task.metadata, task.origin, self._args.model_has_tower)
        settings = self.settings
        defaults = {name: getattr(settings, name) for name in ROW_DEFAULTS if not task.metadata.get(name)}
        return Sample(
            prompt=as_messages(task.prompt, settings.system_prompt) if settings.system_prompt else task.prompt,
            label=task.label,
            metadata=task.metadata | {name: value for name, value in defaults.items() if value},
            task_set=self.name,
            row=task.row,
            generate_function_path=settings.generate_function_path,
            custom_rm_path=settings.custom_rm_path,
        )

    def sample(self, task: Task) -> Sample:
        """Return a sample that holds the task and its prompt's tokens."""
        sample = self._without_tokens(task)
        with tokenizing(task):
            sample.tokens = encode_prompt(self._args, sample, self._as_chat)
        return sample

    def group(self, task: Task, number: int, size: int) -> Group:
        """Return `size` samples of the task, as the group with the index `number`."""
        original = self.sample(task)
        tokens = original.tokens
        original.tokens = []  # `list` copies them much faster than `deepcopy` does.
        group = [copy.deepcopy(original) for _ in range(size)]  # A plugin may write to its sample.
        for index, sample in enumerate(group, number * size):
            sample.index = index
            sample.group_index = number
            sample.tokens = list(tokens)
        return group


class TaskMix:
    """Mixes the training sets into one stream of groups, each of `size` samples.

    The weights only decide which set supplies the next group. The caller counts the tasks drawn from each set, and a
    set continues from its own count. So the weights may change on resume without any task being repeated or skipped.
    """

    def __init__(self, sets: Sequence[PromptSet[TrainingSet]], size: int, data: DataSettings, seed: int) -> None:
        self.sets = sets
        self._group_size = size
        self._data = data
        self._seed = seed
        self._tasks = {each.name: each.tasks for each in sets}  # `check_unchanged` may replace them.
        self._weights = {each.name: each.settings.weight for each in sets}
        self._first_weights: dict[str, float] = {}

    def _described(self, tasks: TaskSet) -> str:
        """Runs store this text and compare it on resume, so its wording must not change."""
        order = f"shuffled by the seed {self._seed}" if self._data.shuffle else "in their own order"
        return f"{len(tasks)} tasks (digest {tasks.digest}, {order})"

    @property
    def contents(self) -> dict[str, str]:
        """A description of each set's tasks and their order, by the set's name."""
        return {name: self._described(tasks) for name, tasks in self._tasks.items()}

    def check_unchanged(self, earlier: Mapping[str, str]) -> None:
        """Refuse to resume if `contents` differs from `earlier`, because the stored position would mean other prompts.

        A run that an earlier release began may have skipped other prompts as too long. It keeps its original tasks.
        """
        for each in self.sets:
            if each.name in earlier and earlier[each.name] != self.contents[each.name]:
                with suppress(UserError):  # Raised if the earlier release skipped every task.
                    tasks = each.legacy_tasks()
                    if self._described(tasks) == earlier[each.name]:
                        self._tasks[each.name] = tasks
                        log.info("The set %s keeps the %d tasks that it began this run with.", each.name, len(tasks))
        if not earlier or self._data.may_change:
            return
        now = self.contents
        for name in sorted(earlier.keys() | now.keys()):
            if earlier.get(name) != now.get(name):
                raise UserError(
                    f"The run so far had {earlier.get(name, 'no tasks')} in the set {name}, which now has "
                    f"{now.get(name, 'none')}. Use a new run_dir, or set data.may_change to continue anyway."
                )

    def recall_weights(self, data: Mapping[str, Any]) -> None:
        """Read the sets' first weights from the `[data]` section of the run's oldest config. `counts_at` uses them."""
        self._first_weights = stored_weights(data)

    def counts_at(self, position: int, names: Sequence[str]) -> dict[str, int]:
        """Work out how many groups were drawn from each named set. Earlier releases stored only the sum."""
        weights = self._first_weights
        if weights.keys() != set(names):
            weights = {name: self._weights.get(name, 1.0) for name in names}
            if len(weights) > 1:
                log.warning(
                    "The stored position does not say how far each task set has come, and no earlier config gives "
                    "their weights. Assuming that they were %s.",
                    weights,
                )
        return dict(zip(weights, counts_before(list(weights.values()), position), strict=True))

    @property
    def rows(self) -> int:
        """The number of tasks in all sets."""
        return sum(len(each.tasks) for each in self.sets)

    def group_at(self, position: int, drawn: dict[str, int]) -> Group:
        """Return the stream's group at `position`, and update `drawn`, which counts the tasks drawn from each set."""
        prompts = self.sets[interleave(list(self._weights.values()), position)]
        tasks = self._tasks[prompts.name]
        # A legacy task may be too long by now, and is then skipped. This many tries cover a whole epoch.
        for _ in range(2 * len(tasks)):
            count = drawn.get(prompts.name, 0)
            drawn[prompts.name] = count + 1
            task = task_at(tasks, count, self._data.shuffle, self._seed)
            if tasks is prompts.tasks or isinstance(prompts.measure(task), int):
                return prompts.group(task, position, self._group_size)
        raise UserError(f"Every original prompt of the set {prompts.name} is now too long. Use a new run_dir.")
