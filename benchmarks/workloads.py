"""Generates seeded groups of token ids, with lengths typical of RL. A group is a prompt and its responses."""

from collections.abc import Callable, Iterator

import numpy as np

from rollout.sample import Sample

Group = tuple[list[int], list[list[int]]]
# Low enough for any model's vocabulary. Which ids they are changes no timing.
IDS = 256
CLIP = 0.2


def _groups(prompts: np.ndarray, responses: np.ndarray) -> list[Group]:
    random = np.random.default_rng(0)

    def tokens(length: int) -> list[int]:
        return random.integers(IDS, size=length).tolist()

    return [(tokens(prompt), [*map(tokens, lengths)]) for prompt, lengths in zip(prompts, responses, strict=True)]


def uneven_responses(count: int, scale: float = 1) -> list[Group]:
    """Prompts of 64 to 256 tokens. 8 responses are log-normal around 1,024 with a sigma of 0.7, and cut at 4,096."""
    random = np.random.default_rng(0)
    responses = np.minimum(random.lognormal(np.log(1024), 0.7, (count, 8)), 4096)
    return _groups(*(np.ceil(each * scale).astype(int) for each in (random.integers(64, 257, count), responses)))


def long_prompts(count: int, scale: float = 1) -> list[Group]:
    """Prompts of 4,096 tokens, with 8 responses of 512."""
    return _groups(np.full(count, int(4096 * scale)), np.full((count, 8), int(512 * scale)))


def long_sequences(count: int, scale: float = 1) -> list[Group]:
    """16,384 tokens each, all trained, with nothing to share."""
    return _groups(np.full(count, 1), np.full((count, 1), int(16384 * scale) - 1))


# The workloads of a step, by name. Each takes a factor for every length.
ROWS: dict[str, Callable[[float], list[Group]]] = {
    "uneven": lambda scale: uneven_responses(8, scale),
    "prompts": lambda scale: long_prompts(4, scale),
    "group": lambda scale: long_prompts(1, scale / 4),
    "long": lambda scale: long_sequences(4, scale),
    "tenfold": lambda scale: 10 * uneven_responses(8, scale),
}


def episodes(groups: list[Group], vocabulary: int) -> Iterator[tuple[list[int], list[int], dict[str, float]]]:
    """Yield each prompt and response with the inputs of GRPO's loss. No advantage is zero, so no work is skipped."""
    pairs = [(prompt, response) for prompt, responses in groups for response in responses]
    for number, (prompt, response) in enumerate(pairs):
        weight = 1 / (len(pairs) * len(response))
        yield prompt, response, {"advantage": (-1) ** number, "sampler": -np.log(vocabulary), "weight": weight}


def samples(groups: list[Group], vocabulary: int) -> list[Sample]:
    """The same episodes, as the trainer takes them. GRPO's normalisation gives each token its `weight`."""
    return [
        Sample(
            tokens=prompt + response,
            response_length=len(response),
            reward=float(columns["advantage"]),
            advantage=float(columns["advantage"]),
            rollout_log_probs=[float(columns["sampler"])] * len(response),
        )
        for prompt, response, columns in episodes(groups, vocabulary)
    ]
