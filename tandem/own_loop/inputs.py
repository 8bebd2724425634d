"""Checks what a user gives to the methods of `Trainer`, before any of it reaches the engine or the disk."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from bridge.errors import UserError, suggestion
from bridge.hf.export import is_occupied
from rollout.episodes.validation import Limits, check_sample
from rollout.kept_tokens import Truncation
from rollout.sample import Sample
from rollout.settings import check_temperature
from rollout.v1.rollout_pb2 import SamplingParams

Prompt = str | list[dict[str, Any]] | Sample


def _as_list(values: Any, name: str, what: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"{name} must be a list of {what}, but it is a {type(values).__name__}.")
    if not (listed := list(values)):
        raise UserError(f"{name} is empty.")
    return listed


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def checked_samples(samples: Iterable[Sample], limits: Limits) -> list[Sample]:
    """Return copies of the samples whose fields have their declared types, or raise if one cannot be trained on.

    A sample without `rollout_log_probs` may come from anywhere, so it never needs kept tokens.
    """
    copies = []
    for position, sample in enumerate(_as_list(samples, "samples", "rollout.Sample")):
        if not isinstance(sample, Sample):
            raise UserError(f"samples[{position}] must be a rollout.Sample, but it is a {type(sample).__name__}.")
        try:
            copy = sample.checked_copy()
            own_limits = limits._replace(needs_kept_tokens=False) if copy.rollout_log_probs is None else limits
            check_sample(replace(copy, reward=0.0), own_limits)  # It passes over a sample that has no reward.
        except ValueError as error:
            raise UserError(f"samples[{position}] is not valid. {error}") from None
        copies.append(copy)
    if not any(sample.response_length for sample in copies):
        raise UserError(
            "No sample has a response. Set each sample's tokens to its prompt followed by its response, and its "
            "response_length to the number of tokens in the response."
        )
    return copies


def checked_weights(weights: Iterable[float] | None, samples: int) -> list[float]:
    """Return each sample's factor in the loss, which is 1 by default."""
    if weights is None:
        return [1.0] * samples
    listed = _as_list(weights, "weights", "numbers")
    if len(listed) != samples:
        raise UserError(f"weights has {len(listed)} values for {samples} samples.")
    for position, weight in enumerate(listed):
        if not _is_finite(weight):
            raise UserError(f"weights[{position}] must be a finite number, but it is {weight!r:.100}.")
    return [float(weight) for weight in listed]


def checked_learning_rate(rate: Any) -> float:
    """Return the rate as a float. An Optax schedule gives it as an array without axes."""
    number = rate.item() if getattr(rate, "shape", None) == () else rate
    if not _is_finite(number) or number < 0:
        raise UserError(f"learning_rate must be a finite number that is not negative, but it is {rate!r:.100}.")
    return float(number)


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise UserError(f"{name} must be a positive integer, but it is {count!r:.100}.")


def check_sampling_params(
    params: Mapping[str, Any], training_temperature: float | None, truncation: Truncation
) -> None:
    """Refuse unknown parameters. With `training_temperature`, also refuse any other distribution than the trainer's."""
    # A top_k of -1 is how vLLM and slime turn it off.
    params = {name: value for name, value in params.items() if value is not None and (name, value) != ("top_k", -1)}
    known = [name for name in SamplingParams.DESCRIPTOR.fields_by_name if name != "seed"]
    if "seed" in params:
        raise UserError("With one seed, a prompt's samples would all be the same. Give the seed to the Trainer.")
    for name, value in params.items():
        if name not in known:
            raise UserError(
                f"{name} is not one of the sampling parameters {', '.join(known)}.{suggestion(name, known)}"
            )
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        try:
            SamplingParams(**field)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} = {value!r:.100} is not valid: {error}") from None
    check_count("max_new_tokens", params.get("max_new_tokens", 1))
    try:
        check_temperature(params.get("temperature", 1))
    except ValueError as error:
        raise UserError(f"{error}.") from None
    asked = {"temperature": training_temperature, **truncation._asdict()} | params
    is_same = (
        asked["temperature"] == training_temperature and Truncation.of(asked["top_p"], asked["top_k"]) == truncation
    )
    if training_temperature is not None and not is_same:
        raise UserError(
            f"The trainer computes logprobs at temperature {training_temperature}, with {truncation}, so samples "
            "from another distribution would bias an RL loss. To train on another, give the Trainer "
            "rollout_temperature, rollout_top_p or rollout_top_k. For samples that no RL loss will see, give "
            "evaluation=True."
        )


def prompt_samples(prompts: Iterable[Prompt]) -> Sequence[Sample]:
    """Return a new sample for each prompt. A given sample supplies its prompt, tokens, label and metadata."""
    samples = []
    for position, prompt in enumerate(_as_list(prompts, "prompts", "texts, chats or samples")):
        if not isinstance(prompt, str | list | Sample):
            raise UserError(
                f"prompts[{position}] must be a text, a list of chat messages or a rollout.Sample, but it is a "
                f"{type(prompt).__name__}. To sample from one chat, put it in a list."
            )
        try:
            given = (prompt if isinstance(prompt, Sample) else Sample(prompt=prompt)).checked_copy()
        except ValueError as error:
            raise UserError(f"prompts[{position}] is not valid. {error}") from None
        if given.response_length:
            raise UserError(f"prompts[{position}] has a response already. To continue it, give Sample(tokens=...).")
        if not (given.prompt or given.tokens):
            raise UserError(f"prompts[{position}] is empty.")
        samples.append(Sample(prompt=given.prompt, tokens=given.tokens, label=given.label, metadata=given.metadata))
    return samples


def new_folder(path: str | PathLike[str]) -> Path:
    """Return the absolute path of a folder to write, which must not hold anything yet."""
    if not isinstance(path, str | PathLike) or "://" in str(path):
        raise UserError(f"The path must be that of a local folder, but it is {path!r:.200}.")
    folder = Path(path).expanduser().absolute()
    if is_occupied(folder):
        raise UserError(f"{folder} exists already. Name a new folder, or remove that one.")
    return folder
