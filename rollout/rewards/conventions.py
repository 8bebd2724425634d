"""Recognises a reward written for verl or TRL by its parameters' names, and builds the arguments that it expects."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from bridge.errors import UserError, some_of, suggestion
from rollout import plugins
from rollout.args import Args
from rollout.sample import Sample

VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_NAMES = tuple(f"{name}s" for name in VERL_NAMES)
TRL_NAMES = ("prompts", "completions", "completion_ids")


class Convention(Enum):
    """How a reward function is called."""

    SAMPLE = auto()
    """`(args, sample)`, as in slime."""
    VERL = auto()
    VERL_BATCH = auto()
    TRL = auto()


VERL_CONVENTIONS = (Convention.VERL, Convention.VERL_BATCH)
# A function that has one of these parameters follows the convention. A TRL reward may also take a column that has one
# of verl's names, so TRL comes first.
MARKERS = {Convention.TRL: TRL_NAMES, Convention.VERL_BATCH: VERL_BATCH_NAMES, Convention.VERL: VERL_NAMES}


class Invocation(NamedTuple):
    """The arguments of one call of a reward."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    read: Callable[[Any], Any] = lambda returned: returned
    """Turns what the function returned into the result of the sample, or into a list of them for a group."""


class _Parameters(NamedTuple):
    """The parameters of a function that can be passed by name."""

    names: list[str]
    required: list[str]
    takes_any: bool
    """Whether the function has `**kwargs`."""

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.takes_any or name in self.names}

    def first_missing(self, given: Collection[str]) -> str | None:
        return next((name for name in self.required if name not in given), None)


def _parameters_of(function: Callable[..., Any]) -> _Parameters:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    required = [each.name for each in named if each.default is each.empty]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    return _Parameters([each.name for each in named], required, takes_any)


def _takes_args_and_sample(parameters: _Parameters) -> bool:
    """Return whether the function takes `(args, sample)`, even if another framework also uses one of its names."""
    if parameters.names[:1] == ["args"] or parameters.names[1:2] in (["sample"], ["samples"]):
        return True
    if len(parameters.required) != 2:
        return False
    first, second = parameters.required
    markers = (*TRL_NAMES, *VERL_BATCH_NAMES, *VERL_NAMES)
    # TRL passes more keywords than two, so `(config, completions)` is a group reward with names of its own.
    is_group = second == "completions" and not parameters.takes_any
    return first not in markers and (second not in markers or is_group)


def convention_of(function: Callable[..., Any]) -> Convention:
    """Return how the function expects to be called."""
    parameters = _parameters_of(function)
    if _takes_args_and_sample(parameters):
        return Convention.SAMPLE
    for convention, markers in MARKERS.items():
        if any(name in markers for name in parameters.names):
            return convention
    return Convention.SAMPLE


def check_parameters(args: Args, path: str, function: Callable[..., Any]) -> None:
    """Raise `UserError` if the reward cannot be called. A TRL reward's columns are checked at each call."""
    convention = convention_of(function)
    if convention in VERL_CONVENTIONS:
        _check_verl(args, path, _parameters_of(function), MARKERS[convention])
    elif convention == Convention.SAMPLE:
        try:
            plugins.check_signature(path, function, "args", "samples" if args.group_rm else "sample")
        except UserError as error:
            raise UserError(
                f"{error} A reward may also take verl's ({', '.join(VERL_NAMES)}) or TRL's (completions, **kwargs)."
            ) from None


def check_reward_kwargs_are_used(args: Args, paths: Collection[str]) -> None:
    """Raise `UserError` if `rollout.reward_kwargs` would reach none of the run's reward functions, `paths`."""
    conventions = (convention_of(plugins.load_function(path)) for path in paths)
    if args.reward_kwargs and not any(each in VERL_CONVENTIONS for each in conventions):
        raise UserError(
            "rollout.reward_kwargs is only for rewards with verl's parameters, and this run has none. "
            "Use rollout.plugin_options or functools.partial."
        )


def _check_verl(args: Args, path: str, parameters: _Parameters, passed: Collection[str]) -> None:
    if missing := parameters.first_missing([*passed, *args.reward_kwargs]):
        raise UserError(
            f"{path} needs the argument {missing}, but a reward with verl's parameters gets {', '.join(passed)}. "
            "Rename the parameter, or give its value in rollout.reward_kwargs."
        )
    for name in args.reward_kwargs:
        if name in passed:
            raise UserError(f"rollout.reward_kwargs has {name}, which comes from each sample. Remove it.")
        if not (parameters.takes_any or name in parameters.names):
            hint = suggestion(name, parameters.names)
            raise UserError(f"rollout.reward_kwargs has {name}, but {path} has no such parameter.{hint}")


def invocation(function: Callable[..., Any], args: Args, given: Sample | list[Sample]) -> Invocation:
    """Prepare a call of the reward for one sample, or for a group."""
    convention = convention_of(function)
    if convention == Convention.SAMPLE:
        return Invocation((args, given), {})
    parameters = _parameters_of(function)
    samples = given if isinstance(given, list) else [given]
    if convention == Convention.VERL:
        keywords = dict(zip(VERL_NAMES, _verl_values(args, samples[0]), strict=True))
        return Invocation((), parameters.accepted(keywords) | args.reward_kwargs)

    if convention == Convention.TRL:
        call = _trl_invocation(function, parameters, args, samples)
    else:
        lists = map(list, zip(*(_verl_values(args, sample) for sample in samples), strict=True))
        keywords = parameters.accepted(dict(zip(VERL_BATCH_NAMES, lists, strict=True))) | args.reward_kwargs
        call = Invocation((), keywords, lambda returned: _one_for_each(function, returned, samples))
    if isinstance(given, list):
        return call
    return call._replace(read=lambda returned: call.read(returned)[0])


def _ground_truth(args: Args, sample: Sample) -> Any:
    """Return what verl would pass, unless `label_key` names a column. verl's rows may have a `label` too."""
    reward_model = sample.metadata.get("reward_model")
    names_column = set(args.label_columns.get(sample.task_set or "", ())) - {"label"}
    if names_column or not isinstance(reward_model, Mapping):
        return sample.label
    return reward_model.get("ground_truth", sample.label)


def _verl_values(args: Args, sample: Sample) -> tuple[Any, ...]:
    """Return the values of `VERL_NAMES`."""
    extra_info = sample.metadata.get("extra_info")
    ground_truth = _ground_truth(args, sample)
    return sample.metadata.get("data_source"), sample.response, ground_truth, {} if extra_info is None else extra_info


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _one_for_each(function: Callable[..., Any], returned: Any, samples: list[Sample]) -> list[Any]:
    """Return the rewards as a list, and check that there is one for each sample."""
    if isinstance(returned, Iterable) and not isinstance(returned, str | Mapping):
        rewards = list(returned)
        if len(rewards) == len(samples):
            return rewards
    raise plugins.BadResult(
        f"The reward {_name_of(function)} must return a list of {len(samples)}, with one value for each completion, "
        f"not {returned!r:.200}."
    )


def _trl_invocation(
    function: Callable[..., Any], parameters: _Parameters, args: Args, samples: list[Sample]
) -> Invocation:
    """Prepare a call as TRL's `GRPOTrainer` makes it. Each result has the keys `reward`, `metrics` and `details`."""
    metrics: dict[str, list[float]] = defaultdict(list)
    details: dict[str, list[Any]] = {}
    columns = _columns(args, samples)
    versions = [span.version for sample in samples for span in sample.weight_versions]
    keywords = columns | {
        "prompts": [sample.prompt for sample in samples],
        "completions": [_completion(sample) for sample in samples],
        "completion_ids": [sample.tokens[len(sample.tokens) - sample.response_length :] for sample in samples],
        "trainer_state": SimpleNamespace(global_step=max([0, *versions])),
        "log_metric": lambda name, value: metrics[name].append(float(value)),
        "log_extra": lambda column, values: details.setdefault(column, []).extend(values),
    }
    if missing := parameters.first_missing(keywords):
        of_set = f" of the set {samples[0].task_set}" if samples[0].task_set else ""
        raise UserError(
            f"The reward {_name_of(function)} needs the column {missing!r}, but the tasks{of_set} have only "
            f"{some_of(map(repr, columns), 10)}.{suggestion(missing, columns)} If only some sets have the column, "
            "give the parameter a default, or give each set its own custom_rm_path."
        )

    def read(returned: Any) -> list[dict[str, Any]]:
        means = {name: fmean(values) for name, values in metrics.items()}
        return [
            {
                "reward": _none_for_nan(reward),
                "metrics": means,
                "details": {name: values[position] for name, values in details.items() if position < len(values)},
            }
            for position, reward in enumerate(_one_for_each(function, returned, samples))
        ]

    return Invocation((), parameters.accepted(keywords), read)


def _columns(args: Args, samples: list[Sample]) -> dict[str, list[Any]]:
    """Return each column of the samples' task set as a list. A row that has no value in a column gets None."""
    rows = []
    for sample in samples:
        empty = dict.fromkeys(args.columns.get(sample.task_set or "", ()))
        labels = dict.fromkeys(args.label_columns.get(sample.task_set or "", ["label"]), sample.label)
        # A column called `metadata` was merged with the others when the tasks were read.
        rows.append(empty | labels | {"metadata": sample.metadata} | sample.metadata)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _completion(sample: Sample) -> str | list[dict[str, str]]:
    """Return the response as text after a text prompt, and as one message after a chat."""
    return sample.response if isinstance(sample.prompt, str) else [{"role": "assistant", "content": sample.response}]


def _none_for_nan(reward: Any) -> Any:
    """TRL makes no difference between NaN and None."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isnan(reward):
            return None
    return reward
