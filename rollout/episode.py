"""One episode: generate a response, then score it."""

import math
from collections.abc import Mapping
from typing import Any

from bridge.errors import UserError
from rollout import plugins
from rollout.sample import Sample
from rollout.settings import Args


async def generate(args: Args, sample: Sample, sampling_params: Mapping[str, Any]) -> Sample:
    """Answer the prompt in `sample.tokens` in one turn."""
    generation = await args.servers.generate(sample.tokens, sampling_params)
    sample.append(generation.tokens, generation.log_probs)
    sample.weight_versions = generation.weight_versions
    sample.response = args.tokenizer.decode(generation.tokens, skip_special_tokens=True)
    sample.status = Sample.Status.COMPLETED if generation.finish_reason == "stop" else Sample.Status.TRUNCATED
    return sample


async def score(args: Args, sample: Sample) -> Sample:
    path = sample.custom_rm_path or args.custom_rm_path
    if path is None:
        raise UserError("There is no reward. Set rollout.custom_rm_path.")
    try:
        reward = await plugins.call(plugins.load_function(path), args, sample)
    except Exception as error:
        failure = plugins.describe_failure(error)
        raise UserError(f"The reward {path} failed on the response {sample.response[:200]!r}: {failure}") from error
    if isinstance(reward, Mapping):
        sample.reward = {str(name): _number(part, path) for name, part in reward.items()}
    else:
        sample.reward = None if reward is None else _number(reward, path)
    return sample


def _number(reward: Any, path: str) -> float:
    try:
        if math.isfinite(reward):
            return float(reward)
    except (TypeError, ValueError):
        pass
    raise UserError(f"The reward {path} gave {reward!r}. It must give a finite number, named numbers, or None.")
