"""Defines the `[model]`, `[rollout]`, `[gateway]` and `[buffer]` sections of the configuration."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bridge.net.rpc import dialable
from bridge.settings import Address, Anchored, Section, absolute, absolute_if_present, anchor_plugin
from rollout.kept_tokens import MAX_TOP_K

Plugin = Annotated[str | None, Anchored(anchor_plugin)]
DEFAULT_REWARD_KEY = "score"
# The value of buffer.url that keeps batches in memory.
MEMORY = "memory"
SQLITE_PREFIX = "sqlite:///"


def check_temperature(temperature: float) -> float:
    # vLLM silently raises a lower temperature to 0.01, and its logprobs would then differ from the trainer's.
    if temperature != 0 and not 0.01 <= temperature <= 2:
        raise ValueError("The temperature must be from 0.01 to 2, or 0 for greedy decoding")
    return temperature


def _check_top_k(top_k: int) -> int:
    if top_k == 1:
        raise ValueError("With one token kept, its probability is always 1, and nothing is learnt")
    if not -1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"It must be from 2 to {MAX_TOP_K}, which bounds what the servers report for each token")
    return top_k


def is_template_text(value: str) -> bool:
    """Return whether `value` is a Jinja template itself, and not the path of one."""
    return "{{" in value or "{%" in value


def _anchor_template(value: str, base: Path) -> str:
    return value if is_template_text(value) else absolute(value, base)


def _as_command(value: Any) -> Any:
    """Accept a command as one line or as a list of words, and return it as one line."""
    command = shlex.join(map(str, value)) if isinstance(value, list) else value
    if isinstance(command, str) and not shlex.split(command):
        raise ValueError("It names no program")
    return command


def _anchor_command(value: str | list[str], base: Path) -> str | list[str]:
    """Make absolute each word of the command that names a file in `base`."""
    try:
        words = shlex.split(_as_command(value))
    except ValueError:  # Validation reports it.
        return value
    paths = [absolute(word, base) for word in words]
    return [path if os.path.isfile(path) else word for word, path in zip(words, paths, strict=True)]  # noqa: PTH113


def _anchor_parser(value: str, base: Path) -> str:
    return absolute(value, base) if value.endswith(".json") else value


def _anchor_buffer(url: str, base: Path) -> str:
    if url.startswith(SQLITE_PREFIX):
        return SQLITE_PREFIX + absolute(url.removeprefix(SQLITE_PREFIX), base)
    return url if url == MEMORY or "://" in url else absolute(url, base)


class ModelSettings(Section):
    path: Annotated[str, Anchored(absolute_if_present)] = Field(min_length=1)
    """The model to train: a HuggingFace model or a PEFT LoRA adapter, as a folder or a name on the hub, or a checkpoint
    or run folder to start from."""

    chat_template: Annotated[str | None, Anchored(_anchor_template)] = None
    """A Jinja file, or the template's text, to use as the chat template. Exported models include it. By default, the
    model's own template."""

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Extra variables for the chat template, such as `enable_thinking`."""


class RewardSettings(Section):
    """One extra reward, `[rollout.rewards.NAME]`.

    An entry with neither a grader nor a function only sets the weight of the part called NAME in another reward's
    dictionary.
    """

    rm_type: str | None = None
    """The built-in grader that computes this reward. The choices are those of `rollout.rm_type`."""

    custom_rm_path: Plugin = None
    """The function that computes this reward, as `file.py:name` or `package.module.name`. It takes precedence over
    `rm_type`."""

    weight: float = 1.0
    """The factor on this reward in the sample's total. If the entry has neither a grader nor a function, it is the
    factor on the key NAME in the dictionary that another reward returns."""


class RolloutSettings(Section):
    prompts_per_step: PositiveInt = 4
    """How many prompts each step trains on. Each prompt gives one group of samples."""

    n_samples_per_prompt: PositiveInt = 8
    """How many samples are generated for each prompt. They form a group, and are each other's baseline."""

    max_new_tokens: PositiveInt = 256
    """The most tokens in a response. For an agent, the most tokens in each reply."""

    max_total_tokens: PositiveInt | None = None
    """The most tokens in a prompt and its response together. By default, the servers' context length."""

    temperature: float = Field(1.0, ge=0.01, le=2)
    """The sampling temperature, from 0.01 to 2. The trainer applies it to its logits too."""

    top_p: float | None = Field(None, gt=0, le=1)
    """In training, sample only among the likeliest tokens whose probabilities add up to this. The trainer renormalises
    over the same tokens. By default 1, which keeps all."""

    top_k: Annotated[int, AfterValidator(_check_top_k)] | None = None
    """In training, sample only among this many of the likeliest tokens, from 2 to 512. The trainer renormalises over
    the same tokens. By default all are kept, or 512 if `top_p` is below 1. 0 and -1 mean the default."""

    rm_type: str | None = None
    """The built-in grader that scores samples: `math`, `deepscaler`, `dapo`, `gpqa`, `f1`, `gsm8k`, `code` or
    `remote`."""

    custom_rm_path: Plugin = None
    """The reward function, as `file.py:name` or `package.module.name`. It takes `(args, sample)`, or the parameters
    that it has in verl or TRL. It takes precedence over `rm_type`."""

    reward_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments for each reward function that has verl's parameters."""

    rewards: dict[str, RewardSettings] = Field(default_factory=dict)
    """Extra rewards by name, which are added to the main one. Each has an `rm_type` or a `custom_rm_path`, and a
    `weight`."""

    group_rm: bool = False
    """Call reward functions with a whole group of samples. They then return a list of rewards."""

    rm_url: str | None = Field(None, pattern=r"^https?://[^/]")
    """The URL of the service that the `remote` grader calls."""

    rm_timeout: PositiveFloat = 30.0
    """The time limit, in seconds, for one comparison of formulas or one call of the `remote` grader."""

    code_sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """What isolates the programs that the `code` grader runs. With `none`, the model's code runs as your user, and can
    reach your files, the network and the tests."""

    code_timeout: PositiveInt = 6
    """The seconds of CPU time that the `code` grader gives each run of a program. A program that waits instead of
    computing is stopped after five times as long."""

    code_memory_mb: int = Field(1024, ge=64)
    """The memory, in MiB of address space, that the `code` grader gives a program."""

    code_output_mb: PositiveInt = 16
    """How many MiB a program may print under the `code` grader."""

    reward_workers: NonNegativeInt | None = None
    """The most worker processes that run synchronous rewards. By default there is one for each core, and more start
    for rewards that wait instead of computing. With 0, reward functions run in threads of the main process."""

    reward_key: str = Field(DEFAULT_REWARD_KEY, min_length=1)
    """If a reward function returns a dictionary with this key, its value is the reward and the rest is only logged."""

    overlong_tokens: NonNegativeInt = 0
    """The length penalty starts this many tokens before `max_new_tokens`, and grows linearly from zero to
    `overlong_penalty`. With 0 there is no penalty."""

    overlong_penalty: NonNegativeFloat = 1.0
    """How much reward a response of `max_new_tokens` loses, if `overlong_tokens` is set."""

    max_staleness: NonNegativeInt = 0
    """How many weight versions old a trained token may be. With 0, training is strictly on-policy."""

    partial_rollout: bool = True
    """Let a sample keep its tokens and continue after its server fails or a plugin aborts it. If false, it starts
    again. A weight update does not interrupt a sample."""

    mask_offpolicy_in_partial_rollout: bool = False
    """Mask a sample's older tokens, and train only on those after its last interruption or change of weights."""

    routing_replay: bool = True
    """For a mixture of experts, train each token on the experts that the server chose for it."""

    max_concurrent_episodes: PositiveInt = 512
    """How many episodes may be in flight at once, over all servers."""

    episode_timeout: PositiveFloat = 3600.0
    """Seconds after which an episode fails, or an agent's episode is cut short. Time spent waiting for a server's
    first token or for a free reward worker does not count."""

    max_failed_share: float = Field(0.9, gt=0, le=1)
    """The run stops when this share of recent episodes has failed."""

    max_oversampling: float = Field(4.0, ge=1)
    """With a dynamic sampling filter, a step draws at most `max_oversampling` x `prompts_per_step` prompts."""

    servers: list[Address] = Field(default_factory=list)
    """`HOST:PORT` of each server to use, besides those that register themselves."""

    server_timeout: PositiveFloat = 5.0
    """Seconds that a server may be silent before its requests move to another server."""

    publish_only: bool = False
    """Use only the addresses in `rollout.servers`, which may be one load balancer, and let no server register."""

    custom_generate_function_path: Plugin = None
    """A function `(args, sample, sampling_params)` that generates one episode, and returns a sample or a list of
    them. By default, the model answers the prompt once."""

    agent_function_path: Plugin = None
    """An agent, as a function `(task, base_url, api_key)` that runs one episode through the gateway and returns its
    reward."""

    agent_command: Annotated[str | None, BeforeValidator(_as_command), Anchored(_anchor_command, (str, list))] = None
    """An agent, as a program with its arguments that runs one episode through the gateway. It is started without a
    shell."""

    agent_env: list[str] = Field(default_factory=list)
    """The names of the environment variables that `agent_command` gets, besides a short list of harmless ones."""

    max_turns: PositiveInt = 64
    """The most replies that an agent gets in one episode."""

    max_episode_tokens: PositiveInt | None = None
    """The most tokens sampled for an agent in one episode, over all its replies. By default there is no limit."""

    truncated_reward: float = 0.0
    """The reward of an agent's episode that reached a limit, if neither the agent nor a reward function scores it."""

    rollout_function_path: Plugin = None
    """A function `(args, step, data_source, evaluation)` that returns a step's scored groups, in place of the
    built-in episodes."""

    eval_function_path: Plugin = None
    """A function `(args, step, data_source, evaluation)` that returns the samples or rewards of each held-out set, in
    place of the built-in evaluation."""

    data_source_path: Plugin = None
    """A class that supplies the prompts. It is built from `args`, and has the methods `get_samples`, `add_samples`,
    `save` and `load`."""

    dynamic_sampling_filter_path: Plugin = None
    """A function `(args, group)` that returns whether to keep a scored group. The built-in `rollout.rewards_differ`
    drops groups whose rewards are all equal."""

    buffer_filter_path: Plugin = None
    """A function `(args, step, buffer, n)` that chooses which finished groups a step trains on. `buffer` is the list of
    those groups, and is unrelated to the `[buffer]` section."""

    rollout_sample_filter_path: Plugin = None
    """A function `(args, groups)` that sets `remove_sample` on the samples to leave out of the loss."""

    custom_reward_post_process_path: Plugin = None
    """A function `(args, samples)` that returns a list of raw rewards and a list of advantages."""

    custom_rollout_log_function_path: Plugin = None
    """A function `(step, args, samples, metrics, seconds)` that logs a step. If it returns True, the default logging
    is skipped."""

    plugin_options: dict[str, Any] = Field(default_factory=dict)
    """Any values, for plugins to read as `args.plugin_options["NAME"]` or as `args.NAME`."""

    @property
    def has_reward(self) -> bool:
        """Whether a task that names no reward of its own can still get one. A generate function may set it."""
        has_extra = any(each.rm_type or each.custom_rm_path for each in self.rewards.values())
        return bool(
            self.rm_type or self.custom_rm_path or has_extra or self.has_custom_generation or self.eval_function_path
        )

    @property
    def has_custom_generation(self) -> bool:
        """Whether an agent or a plugin generates the episodes."""
        return bool(self.generate_path or self.rollout_function_path)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent_function_path or self.agent_command)

    @property
    def generate_path(self) -> str | None:
        """The generate function of tasks that name none of their own. None stands for the built-in one."""
        return "rollout.gateway.agents.run_episode" if self.has_agent else self.custom_generate_function_path

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.overlong_tokens > self.max_new_tokens:
            raise ValueError("overlong_tokens cannot exceed max_new_tokens")
        generators = ("agent_function_path", "agent_command", "custom_generate_function_path")
        chosen = [name for name in generators if getattr(self, name)]
        if len(chosen) > 1:
            raise ValueError(f"{' and '.join(chosen)} each generate the episodes. Set only one")
        if self.group_rm and self.has_agent:
            raise ValueError(
                "group_rm does not apply to an agent. To score whole groups, use custom_reward_post_process_path"
            )
        return self


class GatewaySettings(Section):
    listen: Address = "127.0.0.1:0"
    """`HOST:PORT` at which the gateway answers agents' requests. Port 0 picks a free port."""

    advertise: str | None = Field(None, pattern=r"^([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?$")
    """`HOST` or `HOST:PORT` at which agents reach the gateway, for example from inside a container. By default, the
    address that it listens on."""

    tool_parser: Annotated[str, Anchored(_anchor_parser)] = "auto"
    """The format in which the model writes tool calls: `hermes`, `llama3_json`, `qwen3_coder`, `glm4`, `glm45`,
    `mistral`, `mistral_v11`, `deepseek_v3`, `gemma4`, `gpt_oss`, or a `FILE.json` that describes one. `auto` detects it
    from the tokenizer and its chat template."""

    @property
    def host(self) -> str:
        """The host in the URLs that agents are given. An IPv6 address comes without its brackets."""
        return str(urlsplit(f"//{self.advertise or dialable(self.listen)}").hostname)


class BufferSettings(Section):
    url: Annotated[str, Anchored(_anchor_buffer)] = Field(MEMORY, min_length=1)
    """The buffer in which batches wait between generation and training: `memory`, a `.jsonl` file, a `.db` file or an
    SQLAlchemy URL."""

    listen: Address = "127.0.0.1:0"
    """`HOST:PORT` at which servers register with `tandem explore`. Port 0 picks a free port."""
