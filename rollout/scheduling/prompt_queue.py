"""Hands out prompts to the steps, and tracks which of them a resumed run would have to generate again."""

import copy
import json
import logging
import threading
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from bridge.errors import UserError
from rollout import plugins
from rollout.args import Args
from rollout.data.prompts import encode_prompt
from rollout.data.sets import TaskMix
from rollout.episodes.groups import flatten_samples
from rollout.sample import KEPT_TOKENS, Group, Sample, to_json

log = logging.getLogger(__name__)

# A group as JSON. Each sample has only the fields in which it differs from the one before, so a prompt is stored once.
PackedGroup = list[dict[str, Any]]


def _fields_as_json(sample: Sample) -> dict[str, str]:
    fields = {KEPT_TOKENS: None} | sample.to_dict()  # Otherwise a sample without any would inherit the previous one's.
    return {name: to_json(value) for name, value in fields.items()}


def pack_group(group: Group) -> PackedGroup:
    packed = []
    previous = _fields_as_json(Sample())
    for sample in group:
        fields = _fields_as_json(sample)
        packed.append({name: json.loads(text) for name, text in fields.items() if text != previous[name]})
        previous = fields
    return packed


def unpack_group(packed: PackedGroup) -> Group:
    group = []
    fields: dict[str, Any] = {}
    for changes in packed:
        fields |= changes
        group.append(Sample.from_dict(copy.deepcopy(fields)))
    return group


class PromptQueueState(BaseModel):
    """What a `PromptQueue` needs to continue after a step."""

    taken: int = 0
    """How many groups have been taken from the task sets, or from the user's data source."""
    drawn: dict[str, int] = {}
    """How many tasks each set has supplied. Checkpoints of older runs may lack this."""
    unfinished: list[PackedGroup] = []
    """The groups that were taken but have not been trained on. They are handed out first."""
    tasks: dict[str, str] = {}
    """A description of each set's tasks, by which a resumed run notices a change."""


class PromptQueue:
    """Supplies groups of samples that have only a prompt, from the task sets or from the user's data source.

    Its methods block, and only one thread at a time calls the user's data source.
    """

    def __init__(self, args: Args, tasks: TaskMix) -> None:
        self._args = args
        self._tasks = tasks
        self._lock = threading.RLock()
        self._taken = 0
        self._drawn: dict[str, int] = {}
        self._requeued: list[Group] = []
        self._in_progress: dict[int, list[PackedGroup]] = {}  # By step, as they were before generation.
        self._warned_of_json = False
        self.user_source: Any = None
        if path := args.data_source_path:
            with plugins.blamed(path):
                self.user_source = plugins.load_function(path)(args)

    def take(self, step: int, count: int) -> list[Group]:
        """Return `count` groups for `step`, requeued ones first. The user's data source may supply fewer."""
        with self._lock:
            groups = self._requeued[:count]
            del self._requeued[:count]
            if len(groups) < count:
                groups += self._new_groups(count - len(groups))
            self._in_progress.setdefault(step, []).extend(map(pack_group, groups))
            return groups

    def _new_groups(self, count: int) -> list[Group]:
        first = self._taken
        if self.user_source is None:
            if not self._tasks.sets:
                raise UserError("There are no tasks to take. Set data.path.")
            drawn = dict(self._drawn)  # A copy, so that the counts stay as they were if a task raises.
            groups = [self._tasks.group_at(number, drawn) for number in range(first, first + count)]
            self._drawn = drawn
        else:
            with plugins.blamed(str(self._args.data_source_path)):
                supplied = enumerate(self.user_source.get_samples(count), first)
                groups = [self._prepare_user_group(group, number) for number, group in supplied]
        self._taken += len(groups)
        return groups

    def _prepare_user_group(self, supplied: Any, number: int) -> Group:
        """Copy a group from the user's data source, and fill in any indices and prompt tokens that it lacks."""
        # A source may repeat one object within a group, or hand it out again in the next epoch.
        group = [copy.deepcopy(sample) for sample in flatten_samples(supplied)]
        has_distinct_indices = len({sample.index for sample in group} - {None}) == len(group)
        first_index = number * max(len(group), self._args.n_samples_per_prompt)
        for index, sample in enumerate(group, first_index):
            if not has_distinct_indices:
                sample.index = index
            if sample.group_index is None:
                sample.group_index = number
            if not sample.tokens:
                sample.tokens = encode_prompt(self._args, sample) if sample.prompt else []
        if group and not self._warned_of_json:
            self._warn_if_json_changes(group[0])
        return group

    def _warn_if_json_changes(self, sample: Sample) -> None:
        values = [sample.label, sample.metadata]
        if repr(json.loads(to_json(values))) != repr(values):
            log.warning("Unfinished samples are saved as JSON, so a resume will change these values: %.200r.", values)
            self._warned_of_json = True

    def requeue(self, step: int, groups: Sequence[Group]) -> None:
        """Take back groups that `step` has not used, to hand them out again."""
        with self._lock:
            indices = {sample.group_index for sample in flatten_samples(groups)}
            taken = self._in_progress.get(step, [])
            self._in_progress[step] = [group for group in taken if group and group[0].get("group_index") not in indices]
            if self.user_source is None:
                self._requeued += map(flatten_samples, groups)
            else:
                self.user_source.add_samples(groups)

    def save(self, step: int) -> PromptQueueState:
        """Mark `step` as finished, and return the state after it. That includes the prompts that later steps hold."""
        with self._lock:
            self._in_progress.pop(step, None)
            if self.user_source is not None:
                with plugins.blamed(str(self._args.data_source_path)):
                    self.user_source.save(step)
            unfinished = [group for later in sorted(self._in_progress) for group in self._in_progress[later]]
            unfinished += map(pack_group, self._requeued)
            return PromptQueueState(
                taken=self._taken, drawn=self._drawn, unfinished=unfinished, tasks=self._tasks.contents
            )

    def load(self, step: int, state: PromptQueueState) -> None:
        """Continue from the state that `save(step)` returned."""
        self._tasks.check_unchanged(state.tasks)
        self._taken = state.taken
        self._drawn = state.drawn
        self._requeued = [unpack_group(group) for group in state.unfinished]
        if self.user_source is None and state.taken and not state.drawn:
            self._drawn = self._tasks.counts_at(state.taken, list(state.tasks))
        if self.user_source is not None and step:
            with plugins.blamed(str(self._args.data_source_path)):
                self.user_source.load(step)


class DataSource:
    """The `data_source` that a rollout function gets. The groups that it takes belong to `step`.

    Any other attribute is that of the user's own data source.
    """

    def __init__(self, prompts: PromptQueue) -> None:
        self._prompts = prompts
        self.step = 0

    def get_samples(self, n: int) -> list[Group]:
        """Return the next `n` groups."""
        return self._prompts.take(self.step, n)

    def add_samples(self, groups: Sequence[Group]) -> None:
        """Put unused groups back. They are handed out again before any new ones."""
        self._prompts.requeue(self.step, groups)

    def __getattr__(self, name: str) -> Any:
        if self._prompts.user_source is None:
            raise AttributeError(f"The data source has get_samples and add_samples, but no {name}.")
        return getattr(self._prompts.user_source, name)
