"""The `[model]`, `[data]`, `[rollout]` and `[eval]` sections, and the `Args` that plugins receive."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from bridge.settings import Address, Anchored, Section, absolute, absolute_if_present
from rollout.plugins import anchor_plugin


def check_temperature(temperature: float) -> float:
    # vLLM silently raises a lower temperature to 0.01, and the logprobs would then not be the trainer's.
    if temperature != 0 and not 0.01 <= temperature <= 2:
        raise ValueError("The temperature must be from 0.01 to 2, or 0 for greedy decoding")
    return temperature


def is_template_text(value: str) -> bool:
    return "{{" in value or "{%" in value


def _anchor_template(value: str, base: Path) -> str:
    return value if is_template_text(value) else absolute(value, base)


class ModelSettings(Section):
    path: Annotated[str, Anchored(absolute_if_present)] = Field(min_length=1)
    """A HuggingFace folder, or a name on the hub."""

    chat_template: Annotated[str | None, Anchored(_anchor_template)] = None
    """A Jinja file, or the template itself, in place of the model's own. Exports carry it."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further variables for the template, such as enable_thinking."""


class DataSettings(Section):
    path: Annotated[str, Anchored(absolute)]
    """A JSONL file with one task a line."""

    prompt_key: str = "prompt"
    """The column with the prompt: text, or a list of chat messages."""

    label_key: str = "label"
    """The column with the truth. Empty for tasks that have none."""

    apply_chat_template: bool = True
    """Whether a text prompt becomes one user message under the chat template."""

    shuffle: bool = True
    """Whether each epoch has its own order, which follows from the seed."""


class RolloutSettings(Section):
    prompts_per_step: PositiveInt = 4
    """How many prompts each step trains on."""

    n_samples_per_prompt: PositiveInt = 8
    """The size of a group. Its samples are each other's baseline."""

    max_new_tokens: PositiveInt = 256
    """The longest response."""

    temperature: float = Field(1.0, ge=0.01, le=2)
    """Applied to the logits by both the sampler and the trainer."""

    custom_rm_path: Annotated[str | None, Anchored(anchor_plugin)] = None
    """The reward function, as file.py:name or package.module.name."""

    max_staleness: int = 0
    """How many versions old a trained token may be. Only 0, strictly on-policy, is supported."""

    max_concurrent_episodes: PositiveInt = 512
    """How many episodes may be in flight at once, over all servers."""

    servers: list[Address] = Field(default_factory=list)
    """HOST:PORT of servers to use besides those that register themselves."""

    publish_only: bool = False
    """Use only `servers`, perhaps one load balancer, and let no server register."""

    @field_validator("max_staleness")
    @classmethod
    def _on_policy(cls, staleness: int) -> int:
        if staleness != 0:
            raise ValueError("Only 0 is supported")
        return staleness


class EvalSettings(Section):
    path: Annotated[str | None, Anchored(absolute)] = None
    """Held-out tasks, with the columns of data.path. They are scored before and after training."""

    every: PositiveInt | None = None
    """Also evaluate after every so many steps."""

    temperature: Annotated[float, AfterValidator(check_temperature)] = 0.0
    """Zero is greedy."""

    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens whose probabilities reach this sum."""

    top_k: int = Field(0, ge=0, lt=2**31)
    """Sample among this many of the likeliest tokens. Zero is all."""

    max_new_tokens: PositiveInt | None = None
    """The longest response. By default, that of training."""


class Args(RolloutSettings):
    """What a plugin receives: the `[rollout]` settings, the tokenizer and the pool of servers."""

    tokenizer: Any = None
    servers: Any = None
