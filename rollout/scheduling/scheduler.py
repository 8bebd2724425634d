"""Generates each training step's batch, running ahead of the trainer as far as `max_staleness` allows.

A prompt belongs to its step from the moment it is drawn, and step N starts once version N - 1 - max_staleness is
published. So no token can be too old, and no episode is discarded for being slow: a step waits for its last episode,
while the later steps keep the servers busy.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from bridge.errors import UserError
from bridge.versions import Version
from rollout import event_loop, plugins
from rollout.args import Args
from rollout.context import RequestContext, request_context
from rollout.data.sets import TaskMix
from rollout.episodes.episode import fill_missing_versions
from rollout.episodes.failures import FailureWatch, count_failures
from rollout.episodes.groups import as_groups, flatten_samples, generate_group, score_group
from rollout.episodes.teacher import Teacher
from rollout.episodes.validation import Limits, StalenessBound, trained_versions, validated
from rollout.sample import Group, Sample, episode_rewards
from rollout.scheduling import hooks
from rollout.scheduling.dynamic_sampling import filter_group
from rollout.scheduling.prompt_queue import (
    DataSource,
    PackedGroup,
    PromptQueue,
    PromptQueueState,
    pack_group,
    unpack_group,
)

log = logging.getLogger(__name__)

# Once enough steps have started to fill max_concurrent_episodes, at most this many more may start.
SPARE_STEPS = 4


class Position(BaseModel):
    """All that a scheduler needs to continue after `step`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    step: int = 0

    prompt_queue: PromptQueueState = Field(PromptQueueState(), validation_alias="feed", serialization_alias="feed")

    waiting: list[PackedGroup] = []
    """Finished groups that the user's buffer filter has left for later steps."""


@dataclass
class Batch:
    """The scored groups of one step, the metrics of generating them, and the scheduler's position after them."""

    groups: list[Group]
    metrics: dict[str, Any]
    position: Position

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]


@dataclass
class _PendingStep:
    """A step whose batch has not been delivered yet."""

    step: int

    kept: dict[int, Group] = field(default_factory=dict)
    """The finished groups, by the order in which their prompts were drawn."""

    dropped: list[Group] = field(default_factory=list)
    """The groups that the dynamic sampling filter rejected."""

    drawn: int = 0
    """How many prompts the step has asked for."""


class Scheduler:
    """Generates the batches of the steps after `start`.

    `bound` says which versions the trainer accepts. Without one there is no trainer to wait for, and any weights will
    do. With `distills`, the teacher scores each group.

    `run` belongs on the background event loop. `advance`, `activity` and `queue` may be called from any thread.
    """

    def __init__(
        self,
        args: Args,
        tasks: TaskMix,
        limits: Limits,
        start: Position,
        bound: StalenessBound | None,
        distills: bool = False,
    ) -> None:
        self._args = args
        self._tasks = tasks
        self._limits = limits
        self._start = start
        self._bound = bound
        self._teacher = Teacher(args) if distills else None
        self._version: Version | None = None
        self._last_started = start.step
        self._pending: dict[int, _PendingStep] = {}
        self._finished_groups = [unpack_group(group) for group in start.waiting]
        self._failures = FailureWatch(args.max_failed_share)
        self._draw_lock = asyncio.Lock()  # It is fair, so steps draw their prompts in the order in which they ask.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake = asyncio.Event()  # Set when a version is published, and when a step's episodes have all ended.
        self._warned_of_short_batch = False

    def advance(self, published: Version | None) -> None:
        """Tell the scheduler the newest published version, which may let it start another step."""
        self._args.servers.router.newest = published
        self._version = published
        if loop := self._loop:
            loop.call_soon_threadsafe(self._wake.set)

    def activity(self) -> str:
        """Describe what the next batch is waiting for."""
        if in_progress := list(self._pending.values()):
            oldest = in_progress[0]
            progress = f"{len(oldest.kept)}/{self._args.prompts_per_step}"
            return self._args.servers.obstacle() or f"the groups of step {oldest.step} ({progress})"
        return f"the trainer to publish version {self._version.number + 1 if self._version else 1}"

    def queue(self, finished: int) -> list[tuple[int, int, int]]:
        """Return (step, groups finished, groups wanted) for each step after `finished` that has started."""
        wanted = self._args.prompts_per_step
        pending = dict(self._pending)
        steps = range(finished + 1, self._last_started + 1)
        return [(step, len(pending[step].kept) if step in pending else wanted, wanted) for step in steps]

    async def run(self, last: int, deliver: Callable[[Batch], Awaitable[None]]) -> None:
        """Generate every step up to `last`, and pass the batches to `deliver` in order."""
        self._prompts = await plugins.call(PromptQueue, self._args, self._tasks)
        await plugins.call(self._prompts.load, self._start.step, self._start.prompt_queue)
        self._data_source = DataSource(self._prompts)
        self._loop = asyncio.get_running_loop()
        running: deque[asyncio.Task[None]] = deque()  # One for each pending step, oldest first.
        try:
            for step in range(self._start.step + 1, last + 1):
                while not (running and running[0].done()):
                    if self._may_start_next_step(last):
                        running.append(self._start_next_step())
                    else:
                        await self._wake.wait()
                        self._wake.clear()
                running.popleft().result()
                await deliver(await self._make_batch(self._pending[step]))
                del self._pending[step]
        finally:
            self._loop = None
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _oldest_allowed_version(self, step: int) -> int:
        return max(0, step - 1 - self._bound.max_staleness) if self._bound else 0

    def _may_start_next_step(self, last: int) -> bool:
        args = self._args
        step = self._last_started + 1
        max_pending = args.max_concurrent_episodes // (args.prompts_per_step * args.n_samples_per_prompt) + SPARE_STEPS
        published = self._version.number if self._version else 0
        return step <= last and len(self._pending) < max_pending and self._oldest_allowed_version(step) <= published

    def _start_next_step(self) -> asyncio.Task[None]:
        self._last_started += 1
        pending = _PendingStep(self._last_started)
        self._pending[pending.step] = pending
        task = asyncio.create_task(self._generate_step(pending))
        task.add_done_callback(lambda _: self._wake.set())
        return task

    async def _generate_step(self, pending: _PendingStep) -> None:
        """Generate, score and filter all the groups of a step."""
        args = self._args
        oldest = Version(self._version.lineage, self._oldest_allowed_version(pending.step)) if self._version else None
        with request_context(
            version=oldest,
            temperature=args.temperature,
            truncation=args.top_p_and_k,
            routing=args.routing_replay,
            attempts=Counter(),
        ) as context:
            if path := args.rollout_function_path:
                groups = await self._call_rollout_function(path, pending.step, context)
                await event_loop.together(self._keep_or_drop(pending, n, group) for n, group in enumerate(groups))
            elif drawn := await self._draw(pending, args.prompts_per_step):
                await event_loop.together(self._generate_until_kept(pending, n, group) for n, group in drawn)
            else:
                raise UserError(f"{args.data_source_path} gave no samples for step {pending.step}.")

    async def _call_rollout_function(self, path: str, step: int, context: RequestContext) -> list[Group]:
        async with self._draw_lock:
            with plugins.blamed(path):
                self._data_source.step = step
                returned = await hooks.call_rollout_function(path, self._args, step, self._data_source, False)
                groups = as_groups(getattr(returned, "samples", returned))
                for sample in flatten_samples(groups):
                    fill_missing_versions(sample, context)
        if self._args.group_rm:
            return await event_loop.together(score_group(self._args, group, False) for group in groups)
        return groups

    async def _draw(self, pending: _PendingStep, count: int) -> list[tuple[int, Group]]:
        """Take up to `count` prompts for a step. Return each one's number within the step, and its group."""
        first = pending.drawn
        pending.drawn += count
        async with self._draw_lock:
            groups = await plugins.call(self._prompts.take, pending.step, count)
        return list(enumerate(groups, first))

    async def _generate_until_kept(self, pending: _PendingStep, number: int, group: Group) -> None:
        """Generate a group. If the filter drops it, try new prompts until one is kept or `max_oversampling` is hit.

        Replacements start only when needed. Starting spares in advance would favour groups that finish quickly.
        """
        args = self._args
        params = {"temperature": args.temperature, "max_new_tokens": args.max_new_tokens, **args.top_p_and_k.params}
        while True:
            group = await generate_group(args, group, params, evaluation=False)
            if await self._keep_or_drop(pending, number, group):
                return
            if pending.drawn + 1 > args.max_oversampling * args.prompts_per_step:
                return
            if not (replacements := await self._draw(pending, 1)):
                return
            number, group = replacements[0]

    async def _keep_or_drop(self, pending: _PendingStep, number: int, group: Group) -> bool:
        """Validate and filter a scored group, add it to the step, and return whether it was kept."""
        group, keep = await filter_group(self._args, validated(group, self._limits))
        if keep:
            pending.kept[number] = await self._teacher.score(group) if self._teacher else group
        else:
            pending.dropped.append(group)
        return keep

    async def _make_batch(self, pending: _PendingStep) -> Batch:
        """Choose the step's groups from the finished ones, and run the hooks that see a whole batch."""
        step = pending.step
        finished = [*self._finished_groups, *(pending.kept[number] for number in sorted(pending.kept))]
        self._finished_groups[:] = self._within_bound(finished, step)
        stale = len(finished) - len(self._finished_groups)

        chosen = _with_distinct_indices(await hooks.take_waiting(self._args, step, self._finished_groups))
        chosen = await self._run_batch_hooks(chosen)
        groups = self._within_bound(chosen, step)
        stale += len(chosen) - len(groups)

        generated = flatten_samples([*chosen, *pending.dropped])
        self._failures.check(generated)
        metrics: dict[str, Any] = count_failures(generated) | {"stale_groups": stale}
        if self._args.dynamic_sampling_filter_path:
            rewards = episode_rewards(generated)
            metrics["dropped_groups"] = len(pending.dropped)
            metrics["unfiltered_reward"] = fmean(rewards) if rewards else None
        if len(groups) < self._args.prompts_per_step and not self._warned_of_short_batch:
            self._warned_of_short_batch = True
            log.warning(
                f"Step {step} has {len(groups)} of {self._args.prompts_per_step} groups: the filter dropped "
                f"{len(pending.dropped)}, and {stale} were too old."
            )

        queue_state = await plugins.call(self._prompts.save, step)
        left_over = [pack_group(group) for group in self._finished_groups]
        return Batch(groups, metrics, Position(step=step, prompt_queue=queue_state, waiting=left_over))

    async def _run_batch_hooks(self, groups: list[Group]) -> list[Group]:
        """Run the sample filter and the reward post-processing, and validate again whatever may have been changed."""
        args = self._args
        await hooks.filter_samples(args, groups)
        await hooks.post_process(args, groups)
        may_have_changed = (
            self._teacher
            or args.dynamic_sampling_filter_path
            or args.buffer_filter_path
            or args.rollout_sample_filter_path
            or args.custom_reward_post_process_path
        )
        return [validated(group, self._limits) for group in groups] if may_have_changed else groups

    def _within_bound(self, groups: list[Group], step: int) -> list[Group]:
        """Return the groups that `step` may train on. Until a trainer has started, that is all of them.

        Only a hook can supply a group that is too old, or that came from other weights.
        """
        if not (self._version and self._bound):
            return list(groups)
        return [group for group in groups if self._bound.admits(trained_versions(group), step)]


def _with_distinct_indices(groups: list[Group]) -> list[Group]:
    """Drop empty groups, and give each of the others a `group_index` of its own.

    The trainer tells groups apart by that index alone, and a hook may have left it out or repeated it.
    """
    groups = [group for group in groups if group]
    indices = [group[0].group_index for group in groups]
    if len(set(indices) - {None}) < len(groups):
        indices = list(range(len(groups)))
    for index, group in zip(indices, groups, strict=True):
        for sample in group:
            sample.group_index = index
    return groups
