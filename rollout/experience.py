"""Fills a training step, or an evaluation, with scored samples."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bridge.errors import UserError
from bridge.versions import Version
from rollout.episode import generate, score
from rollout.pool import ServerPool
from rollout.prompts import PromptEncoder
from rollout.sample import Sample
from rollout.settings import Args, EvalSettings, RolloutSettings
from rollout.tasks import Task, task_at


def sampling_seed(seed: int, index: int, evaluation: bool) -> int:
    """Each sample has its own, or the samples of a group would be identical."""
    return int(np.random.default_rng([seed, index, evaluation]).integers(2**63))


class Experience:
    """Its methods block. While they do, they call `on_wait` with what they are waiting for, and it may raise."""

    def __init__(
        self,
        tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
        rollout: RolloutSettings,
        held_out: EvalSettings,
        encoder: PromptEncoder,
        shuffle: bool,
        seed: int,
    ) -> None:
        self.tasks, self.eval_tasks = tasks, eval_tasks
        self.tasks_taken = 0
        self.pool = ServerPool(rollout.servers, balanced=rollout.publish_only)
        self.on_wait: Callable[[str], None] = lambda _: None
        self._args = Args(**rollout.model_dump(exclude={"servers"}), tokenizer=encoder.tokenizer, servers=self.pool)
        self._held_out, self._encoder, self._shuffle, self._seed = held_out, encoder, shuffle, seed
        self._runner = asyncio.Runner()

    def next_step(self, version: Version) -> list[Sample]:
        """The next prompts' groups, all sampled from `version`."""
        args, size = self._args, self._args.n_samples_per_prompt
        groups = range(self.tasks_taken, self.tasks_taken + args.prompts_per_step)
        episodes = (
            episode
            for group in groups
            for episode in self._group(task_at(self.tasks, group, self._shuffle, self._seed), group, size)
        )
        sampling = {"temperature": args.temperature, "max_new_tokens": args.max_new_tokens}
        samples = self._runner.run(self._collect(episodes, sampling, version, evaluation=False))
        self.tasks_taken = groups.stop
        return samples

    def evaluate(self, version: Version) -> list[Sample]:
        """One sample of each held-out task."""
        episodes = (episode for task in self.eval_tasks for episode in self._group(task, task.row, 1))
        sampling = self._held_out.model_dump(include={"temperature", "top_p", "top_k"})
        sampling["max_new_tokens"] = self._held_out.max_new_tokens or self._args.max_new_tokens
        return self._runner.run(self._collect(episodes, sampling, version, evaluation=True))

    def _group(self, task: Task, group: int, size: int) -> list[tuple[Task, Sample]]:
        tokens = self._encoder.encode(task)
        first = Sample(group_index=group, prompt=task.prompt, label=task.label, metadata=task.metadata, tokens=tokens)
        samples = [copy.deepcopy(first) for _ in range(size)]  # A plugin may write to its sample.
        for index, sample in enumerate(samples, group * size):
            sample.index = index
        return [(task, sample) for sample in samples]

    async def _collect(
        self, episodes: Iterable[tuple[Task, Sample]], sampling: Mapping[str, Any], version: Version, evaluation: bool
    ) -> list[Sample]:
        self.pool.version, self.pool.exact = version, evaluation
        slots = asyncio.Semaphore(self._args.max_concurrent_episodes)

        async def play(task: Task, sample: Sample) -> Sample:
            seed = sampling_seed(self._seed, sample.index or 0, evaluation)
            async with slots:
                try:
                    return await score(self._args, await generate(self._args, sample, {**sampling, "seed": seed}))
                except UserError as error:
                    raise UserError(f"{task.origin}: {error}") from error

        running = [asyncio.create_task(play(*episode)) for episode in episodes]
        pending = set(running)
        try:
            while pending:
                kind = "evaluation" if evaluation else "episodes"
                counts = f"{len(running) - len(pending)}/{len(running)}"
                self.on_wait(self.pool.obstacle() or f"{kind} on version {version.number} ({counts})")
                done, pending = await asyncio.wait(pending, timeout=0.25, return_when=asyncio.FIRST_EXCEPTION)
                for episode in done:
                    episode.result()
        finally:
            for episode in pending:
                episode.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        return [episode.result() for episode in running]

    def close(self) -> None:
        self._runner.run(self.pool.close())
        self._runner.close()
