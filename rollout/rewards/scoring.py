"""Chooses a sample's rewards, calls them, and combines what they give."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from bridge.errors import UserError, suggestion
from rollout import plugins
from rollout.args import Args
from rollout.rewards.graders import GRADERS
from rollout.sample import Sample

_warn_once = lru_cache(logging.getLogger(__name__).warning)


class Scorer(NamedTuple):
    name: str
    function: Callable[..., Any]
    takes_group: bool


def _scorer(args: Args, name: str | None, rm_type: Any, path: str | None, where: str = "rm_type") -> Scorer:
    if path:
        return Scorer(name or path.replace(":", ".").rpartition(".")[2], plugins.load_function(path), args.group_rm)
    if (rm_type := str(rm_type).strip()) not in GRADERS:
        known = ", ".join(GRADERS)
        raise UserError(f"{where} names no grader: {rm_type!r} is not one of {known}.{suggestion(rm_type, GRADERS)}")
    if rm_type == "remote" and not args.rm_url:
        raise UserError("The remote grader needs rollout.rm_url.")
    return Scorer(name or rm_type, GRADERS[rm_type].grade, False)


def check_reward(args: Args, rm_type: Any, path: str | None, where: str) -> None:
    if rm_type:
        _scorer(args, None, rm_type, None, where)
    if path:
        plugins.check_signature(path, plugins.load_function(path), "args", "samples" if args.group_rm else "sample")


def _named(args: Args, sample: Sample) -> list[tuple[str | None, Any, str | None]]:
    path, rm_type = sample.custom_rm_path or args.custom_rm_path, sample.metadata.get("rm_type") or args.rm_type
    named = [(None, rm_type, path), *((name, r.rm_type, r.custom_rm_path) for name, r in args.rewards.items())]
    return [each for each in named if any(each[1:])]


def has_scorer(args: Args, sample: Sample) -> bool:
    return bool(_named(args, sample))


def scorers_of(args: Args, sample: Sample) -> list[Scorer]:
    if not (named := _named(args, sample)):
        raise UserError("A sample has no reward. Set rollout.rm_type or rollout.custom_rm_path.")
    return [_scorer(args, *each) for each in named]


async def ask_about_group(args: Args, samples: Sequence[Sample]) -> list[dict[Scorer, Any]]:
    """For each sample, the verdicts of its rewards that take a group. Each of those is called once."""
    verdicts: list[dict[Scorer, Any]] = [{} for _ in samples]
    members: dict[Scorer, list[int]] = {}
    for position, sample in enumerate(samples):
        for scorer in (scorer for scorer in scorers_of(args, sample) if scorer.takes_group):
            members.setdefault(scorer, []).append(position)
    for scorer, positions in members.items():
        given = await plugins.call(scorer.function, args, [samples[position] for position in positions])
        if isinstance(given, Mapping) or not hasattr(given, "__len__") or len(given) != len(positions):
            raise ValueError(f"With group_rm, {scorer.name} must give a list of {len(positions)}, not {given!r}.")
        for position, verdict in zip(positions, given, strict=True):
            verdicts[position][scorer] = verdict
    return verdicts


def _number(reward: Any, name: str) -> float:
    try:
        if math.isfinite(reward):
            return float(reward)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"The reward {name} gave {reward!r}. It must give a finite number, named numbers, or None.")


async def score(
    args: Args, sample: Sample, evaluation: bool, known: Mapping[Scorer, Any] | None = None, own: Any = None
) -> Sample:
    """If any of its rewards gives None, the sample stays unscored. An agent's `own` replaces the main one."""
    if own is None:
        scorers = scorers_of(args, sample)
    else:
        known = {(agent := Scorer("agent", score, False)): own}
        scorers = [agent, *(_scorer(args, *each) for each in _named(args, sample) if each[0])]
    scores: dict[str, float] = {}
    plain = not args.rewards
    for scorer in scorers:
        given = known[scorer] if known and scorer in known else await plugins.call(scorer.function, args, sample)
        if given is None:
            return sample
        if isinstance(given, Mapping) and given:
            prefix = f"{scorer.name}/" if scorer.name in args.rewards else ""
            parts, plain = {f"{prefix}{name}": part for name, part in given.items()}, False
        else:
            parts = {scorer.name: given}
        for name in parts.keys() & scores.keys():
            raise UserError(f"Two rewards are named {name}. Rename the one in rollout.rewards.")
        scores |= {name: _number(part, scorer.name) for name, part in parts.items()}
    weights = {name: each.weight for name, each in args.rewards.items()}
    for name in weights.keys() - {part.partition("/")[0] for part in scores} - scores.keys():
        _warn_once(f"rollout.rewards.{name} weights a part that a sample lacks. Its parts are {', '.join(scores)}.")
    reward = {name: part * weights.get(name, weights.get(name.partition("/")[0], 1)) for name, part in scores.items()}
    if args.overlong_tokens and not evaluation:
        excess = sample.response_length - (args.max_new_tokens - args.overlong_tokens)
        scores["overlong"] = min(max(excess / args.overlong_tokens, 0.0), 1.0)
        reward["overlong"], plain = 0 - args.overlong_penalty * scores["overlong"], False
    sample.reward, sample.scores = (sum(reward.values()), {}) if plain else (reward, scores)
    return sample
