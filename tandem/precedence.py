"""Refuses a flag that could have no effect, because another setting in the file takes precedence over it."""

from collections.abc import Iterator, Mapping
from typing import Any

from bridge.errors import UserError
from rollout.data.settings import LOCATION, EvalSet
from rollout.server.settings import ServerGroup

# The dotted names of the settings that can decide one thing. The first of them that is set wins.
Ranking = list[str]


def by_dotted_name(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings: `{"a": {"b": 1}}` becomes `{"a": {"b": 1}, "a.b": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat[prefix + name] = value
        if isinstance(value, Mapping):
            flat |= by_dotted_name(value, f"{prefix}{name}.")
    return flat


def _task_sets(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yield, for each task set, the sections in which it looks for a setting, in order."""
    for section, parents in (("data", ["data"]), ("eval", ["eval", "data"])):
        if settings.get(f"{section}.path"):
            yield parents
        for name in settings.get(f"{section}.sets", ()):
            yield [f"{section}.sets.{name}", *parents]


def _rankings(settings: Mapping[str, Any]) -> Iterator[Ranking]:
    """Yield a ranking for each thing that several of the run's settings can decide."""
    yield ["trainer.steps", "trainer.epochs"]
    for name in settings.get("server.groups", ()):
        for key in ServerGroup.model_fields:
            yield [f"server.groups.{name}.{key}", f"server.{key}"]
    sets = list(_task_sets(settings))
    if not sets or settings.get("rollout.data_source_path") or settings.get("rollout.rollout_function_path"):
        sets.append([])  # A plugin's samples belong to no set.
    for sections in sets:
        named = {key: [f"{section}.{key}" for section in sections] for key in EvalSet.model_fields.keys() - LOCATION}
        yield [*named.pop("custom_rm_path"), "rollout.custom_rm_path", *named.pop("rm_type"), "rollout.rm_type"]
        yield [*named.pop("generate_function_path"), "rollout.custom_generate_function_path"]
        yield from named.values()


def check_flags_apply(written: Mapping[str, Any], flags: Mapping[str, Any], merged: Mapping[str, Any]) -> None:
    """Raise `UserError` if, everywhere that a flag would be used, a setting that is `written` in the file wins.

    `merged` has the flags laid over the file's settings.
    """
    in_file = by_dotted_name(written)
    given = by_dotted_name(flags)
    rankings = list(_rankings(by_dotted_name(merged)))
    set_by_file = {name for name, value in in_file.items() if value != "" and name not in given}
    for flag, value in given.items():
        if value in (None, "", {}) or value == in_file.get(flag):
            continue
        ranked_higher = [ranking[: ranking.index(flag)] for ranking in rankings if flag in ranking]
        winners = [next((name for name in names if name in set_by_file), None) for names in ranked_higher]
        if winners and all(winners):
            raise UserError(
                f"{flag} would have no effect, because {winners[0]} in the config has precedence. "
                f"Remove {winners[0]} from the config, or override that setting instead."
            )
