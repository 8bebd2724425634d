"""Scores held-out sets on one exact version."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import comb
from statistics import fmean
from typing import Any

from bridge.versions import Version
from rollout import background, hooks, plugins
from rollout.args import Args
from rollout.data.sets import PromptSet
from rollout.data.settings import EvalSet
from rollout.experience import OnWait
from rollout.failures import FailureWatch, count_failures
from rollout.groups import flattened, play_group
from rollout.sample import Group, Sample, episode_rewards
from rollout.terms import on_terms


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def summarise(samples: Sequence[Sample], pass_reward: float) -> dict[str, Any]:
    """pass@k is given for powers of two and for the size of a group, over the tasks with k scored episodes."""
    tasks = defaultdict(list)
    for position, sample in enumerate(samples):
        tasks[("alone", position) if sample.group_index is None else sample.group_index].append(sample)
    outcomes = [[reward >= pass_reward for reward in episode_rewards(group)] for group in tasks.values()]
    rewards, size = episode_rewards(samples), max(map(len, outcomes), default=0)
    passes = {
        f"pass@{k}": fmean(pass_at(k, len(each), sum(each)) for each in outcomes if len(each) >= k)
        for k in sorted({2**power for power in range(size.bit_length())} | {size} - {0})
    }
    return {"reward": fmean(rewards) if rewards else None, **passes, **count_failures(samples)}


@dataclass
class Evaluation:
    samples: list[Sample]
    sets: dict[str, dict[str, Any]]

    @property
    def metrics(self) -> dict[str, Any]:
        means = [figures["reward"] for figures in self.sets.values() if figures["reward"] is not None]
        named = {f"eval/{name}/{key}": value for name, figures in self.sets.items() for key, value in figures.items()}
        return {"eval_reward": fmean(means) if means else None, **named}


class HeldOut:
    """The data source of an evaluation: each set's groups, once."""

    def __init__(self, sets: Sequence[PromptSet[EvalSet]]) -> None:
        tasks = ((each, task) for each in sets for task in each.tasks)
        most = max((each.settings.n_samples_per_prompt or 1 for each in sets), default=1)
        self._groups: Iterator[Group] = (
            each.group(task, number, most)[: each.settings.n_samples_per_prompt or 1]
            for number, (each, task) in enumerate(tasks)
        )

    def get_samples(self, n: int | None = None) -> list[Group]:
        """The next `n` groups, or all that are left. A sample's `task_set` names its set."""
        return list(islice(self._groups, n))


def _given_samples(name: str, result: Any) -> list[Sample]:
    """An evaluation function gives samples, groups or rewards, or slime's dictionary of them."""
    if isinstance(result, Mapping):
        result = result.get("samples") or result["rewards"]
    given = flattened([each if isinstance(each, Sample | list) else Sample(reward=each) for each in result])
    return [Sample.from_dict(sample.to_dict() | {"task_set": name}) for sample in given]


class Evaluator:
    def __init__(self, args: Args, sets: Sequence[PromptSet[EvalSet]]) -> None:
        self._args, self.sets, self._played = args, {each.name: each for each in sets}, 0

    def __bool__(self) -> bool:
        return bool(self.sets or self._args.eval_function_path)

    def run(self, version: Version, step: int, on_wait: OnWait) -> Evaluation:
        def report() -> None:
            total = sum(len(each.tasks) for each in self.sets.values())
            on_wait(self._args.servers.obstacle() or f"the evaluation of step {step} ({self._played}/{total})")

        self._played, self._args.servers.roster.newest = 0, version
        with on_terms(version=version, exact=True):
            results = background.wait(self._play(step), report)
        figures = {}
        for name, samples in results.items():
            FailureWatch(self._args.max_failed_share).check(samples)
            least = self.sets[name].settings.pass_reward if name in self.sets else None
            figures[name] = summarise(samples, 1.0 if least is None else least)
        return Evaluation([sample for samples in results.values() for sample in samples], figures)

    async def _play(self, step: int) -> dict[str, list[Sample]]:
        source = HeldOut(list(self.sets.values()))
        if path := self._args.eval_function_path:
            with plugins.blamed(path):
                given = await hooks.call_rollout_function(path, self._args, step, source, True)
                return {str(name): _given_samples(str(name), r) for name, r in getattr(given, "data", given).items()}
        results: dict[str, list[Sample]] = {name: [] for name in self.sets}
        groups = await plugins.call(source.get_samples)
        for group, played in zip(groups, await background.together(map(self._play_group, groups)), strict=True):
            results[str(group[0].task_set)] += played
        return results

    async def _play_group(self, group: Group) -> Group:
        own = self.sets[str(group[0].task_set)].settings
        usual = {"temperature": 0.0, "max_new_tokens": self._args.max_new_tokens}
        params = usual | own.model_dump(include={*usual, "top_p", "top_k"}, exclude_none=True)
        played = await play_group(self._args, group, params, evaluation=True)
        self._played += 1
        return played
