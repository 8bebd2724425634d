"""The `[server]` and `[models]` sections, and the flags of `tandem serve`. Importing this needs no vLLM."""

import math
import re
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from bridge.settings import CACHE_GIGABYTES, Address, Anchored, Section, absolute_if_present

# Tandem sets these engine arguments itself. Training would silently go wrong with other values.
RESERVED_ENGINE_ARGS = (
    "model",
    "load_format",
    "logprobs_mode",
    "weight_transfer_config",
    "generation_config",
    "enable_lora",
    "return_sampling_mask",
)
# Each of these multiplies the number of a server's GPUs, as tensor_parallel_size does.
RANK_ENGINE_ARGS = ("pipeline_parallel_size", "prefill_context_parallel_size", "data_parallel_size")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ValueError("A name has only letters, digits, - and _")
    return name


Name = Annotated[str, AfterValidator(_check_name)]


class EngineSettings(Section):
    """The settings of one server's engine, which `[server]` and `tandem serve` share."""

    devices: list[NonNegativeInt] | None = Field(None, min_length=1)
    """The GPUs to serve on, as indices among the visible GPUs, counted from 0. If unset, `tandem run` gives the
    servers the last GPUs, and `tandem serve` uses the first."""

    tensor_parallel_size: PositiveInt = 1
    """How many GPUs share each layer of a server's model. Pipeline, prefill-context and data-parallel sizes in
    engine_args multiply a server's number of GPUs further."""

    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its response together. If unset, the model's own limit, or as many as fit in
    memory."""

    gpu_memory_utilization: float | None = Field(None, gt=0, le=1)
    """The share of each GPU's memory that vLLM takes, above 0 and at most 1. If unset, `tandem run` derives it from
    the models' sizes on a shared GPU, and a server with its own GPU takes most of the memory."""

    max_lora_rank: int = Field(0, ge=0, le=512)
    """Load LoRA adapters of up to this rank, instead of whole models. 0 means whole models. `tandem run` sets it
    from lora.rank."""

    quantization: Literal["fp8"] | None = None
    """With "fp8", the model and its versions are served in FP8. If unset, the model is not quantized. `tandem run`
    sets it from weights.quantization."""

    report_kept_tokens: bool = False
    """Report which tokens top-p and top-k kept, as a run with rollout.top_p or rollout.top_k needs. `tandem run` sets
    it from those."""

    speculative_tokens: NonNegativeInt = 0
    """How many tokens the model's multi-token layer drafts at a time, for speculative decoding. 0 means none. It needs
    a GPU."""

    drain: bool = False
    """Finish running requests before each swap of the weights, instead of continuing them on the new weights."""

    colocate: bool = False
    """Share the trainer's GPUs: vLLM sleeps during each training step, and the trainer offloads its state after it.
    Only `tandem run` makes a server sleep."""

    phase: Literal["prefill", "decode"] | None = None
    """A "prefill" server only computes prompts, and hands their KV cache to the "decode" servers, which generate. If
    unset, the server does both. It needs the `nixl` extra."""

    kv_host: str | None = None
    """The IPv4 address of this machine at which servers of the other phase reach this one. That link has no token and
    no TLS, so this needs `insecure`. If unset, the link stays on loopback."""

    engine_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for vLLM's engine, by their Python names. In a flag, give them as a JSON object."""

    @field_validator("engine_args")
    @classmethod
    def _not_reserved(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if name in RESERVED_ENGINE_ARGS:
                raise ValueError(f"Tandem sets {name} itself")
            if name in EngineSettings.model_fields and name != "quantization":  # vLLM has one too.
                raise ValueError(f"{name} is a setting of its own. Move it out of engine_args")
        return arguments

    @field_validator("engine_args")
    @classmethod
    def _ranks_are_counts(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in RANK_ENGINE_ARGS:
            if type(size := arguments.get(name, 1)) is not int or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        return arguments

    @model_validator(mode="after")
    def _speculates_in_one_way(self) -> Self:
        if self.speculative_tokens and "speculative_config" in self.engine_args:
            raise ValueError("Give either speculative_tokens or a speculative_config in engine_args")
        return self

    @field_validator("kv_host")
    @classmethod
    def _one_address(cls, host: str | None) -> str | None:
        if host is not None and IPv4Address(host).is_unspecified:
            raise ValueError("Give the address at which other servers reach this one")
        return host

    @model_validator(mode="after")
    def _fits_its_phase(self) -> Self:
        if self.phase and self.colocate:
            raise ValueError("A server with a phase cannot colocate. Remove one of the two settings")
        if self.phase and self.engine_args.get("data_parallel_size", 1) > 1:
            raise ValueError("A server with a phase cannot have a data_parallel_size. Start several servers instead")
        for name in ("kv_transfer_config", "kv_offloading_size"):
            if self.phase and name in self.engine_args:
                raise ValueError(f"A server with a phase has its own KV connector. Remove {name} from engine_args")
        return self

    @property
    def gpus_per_server(self) -> int:
        """How many GPUs one server takes: one for each tensor, pipeline, prefill-context and data rank."""
        ranks: list[int] = [self.engine_args.get(name, 1) for name in RANK_ENGINE_ARGS]
        return self.tensor_parallel_size * math.prod(ranks)


class ServerGroup(EngineSettings):
    """Servers of one kind, which a command starts on its own machine."""

    count: NonNegativeInt | None = None
    """How many servers to start. If unset, `tandem run` starts one, or as many as fill half of the GPUs. `explore`
    and `eval` by default fill every GPU, but start no server if rollout.servers is set."""

    python: Annotated[str | None, Anchored(absolute_if_present)] = None
    """The Python program that runs the servers, from an environment with the `server` extra. If unset, the one that
    runs this command."""


class ServerSettings(ServerGroup):
    """The `[server]` section: the policy's servers that `tandem run`, `explore` and `eval` start."""

    groups: dict[Name, ServerGroup] = Field(default_factory=dict)
    """Servers of several kinds, by name. Each group takes the keys of this section, and inherits those that it
    leaves out."""

    @field_serializer("groups")
    def _as_given(self, groups: dict[str, ServerGroup]) -> dict[str, Any]:
        """Save only the keys that a group sets. With defaults filled in, it would inherit nothing when read back."""
        return {name: group.model_dump(exclude_unset=True) for name, group in groups.items()}

    def all_groups(self) -> dict[str, ServerGroup]:
        """Return each group with its inherited settings. Without groups, this section is one, named "server"."""
        shared = self.model_dump(exclude={"groups"})
        groups = self.groups or {"server": ServerGroup()}
        return {name: ServerGroup(**shared | own.model_dump(exclude_unset=True)) for name, own in groups.items()}


class FrozenModel(ServerGroup):
    """A model that never gets updates. With neither `servers` nor `url`, `tandem run` starts it."""

    path: Annotated[str | None, Anchored(absolute_if_present)] = Field(None, min_length=1)
    """The model's HuggingFace folder or hub name. It supplies `args.tokenizers[NAME]`, and servers are started on it
    unless `servers` or `url` is set."""

    servers: list[Address] = Field(default_factory=list)
    """HOST:PORT of each `tandem serve` that has this model. Others may join with `--trainer ADDRESS --role NAME`."""

    url: str | None = None
    """The http:// or https:// URL of a plain vLLM or SGLang server that has this model. Each request to it must give
    max_new_tokens."""

    engine: Literal["vllm", "sglang"] = "vllm"
    """Which program serves `url`: "vllm" or "sglang"."""

    served_model_name: str | None = None
    """The model's name on the server at `url`. If unset, `path`."""

    api_key_variable: str | None = None
    """The environment variable that holds the API key of the server at `url`. If unset, no key is sent."""

    @property
    def is_started(self) -> bool:
        """Whether the run starts this model's servers itself."""
        return bool(self.count or (self.count is None and self.path and not (self.servers or self.url)))

    @property
    def must_join(self) -> bool:
        """Whether the model has no server until one registers."""
        return not (self.is_started or self.servers or self.url)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        parts = urlsplit(self.url or "")
        if self.url and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
            raise ValueError("url must be of the form http://HOST:PORT")
        if parts.username or parts.password:
            raise ValueError("url is saved with the run, so it may hold no password. Use api_key_variable")
        if self.url and (self.servers or self.count):
            raise ValueError("A model with a url has no servers or count")
        if (self.url or self.count) and not self.path:
            raise ValueError("It needs a path")
        if self.phase:
            raise ValueError("A frozen model is one group of servers, so it cannot have a phase")
        return self


class ServeSettings(EngineSettings):
    """The flags of `tandem serve`."""

    weights: str | None = Field(None, min_length=1)
    """Where to pull new weights from: HOST:PORT, a sync folder, or its URL. If unset, the model is frozen."""

    cache_dir: str | None = Field(None, min_length=1)
    """Where a server without MODEL keeps what it downloads. By default tandem/models in XDG_CACHE_HOME or ~/.cache."""

    cache_gigabytes: NonNegativeFloat = CACHE_GIGABYTES
    """How much that cache keeps. A larger model is still served, but is downloaded at each start."""

    listen: Address | None = None
    """The HOST:PORT on which to answer gRPC requests. Port 0 picks a free port. If this and --advertise are unset, the
    server listens only on loopback, and takes work over a connection that it opens to the trainer."""

    http: Address | None = None
    """The HOST:PORT on which to also serve vLLM's OpenAI-compatible routes. If unset, they are not served."""

    served_model_name: str | None = Field(None, min_length=1)
    """The model's name on the --http routes. If unset, MODEL as it was given."""

    tool_call_parser: str | None = None
    """The name of one of vLLM's tool-call parsers, such as hermes. The --http routes need one to accept tools."""

    trainer: Address | None = None
    """The HOST:PORT of the trainer to take work from. By default, the --weights address if it is a trainer's. A server
    with --http has that default only together with --advertise."""

    role: Name | None = None
    """Register as the frozen model of this name in the run's [models]. If unset, the server serves the policy."""

    name: str = ""
    """The server's name in `tandem status` and on the timeline. If empty, its address is shown."""

    advertise: Address | None = None
    """The HOST:PORT at which the trainer dials this server. If unset, --listen. A server that listens on 0.0.0.0
    registers only if this is set."""

    insecure: bool = False
    """Allow listening beyond loopback without a token in TANDEM_TOKEN."""

    @model_validator(mode="after")
    def _link_is_allowed(self) -> Self:
        if self.phase and self.kv_host and not self.insecure:
            raise ValueError("--kv-host opens a link that has no token and no TLS. Allow that with --insecure")
        if self.phase and self.http:
            raise ValueError("A server with a --phase cannot serve --http, whose clients could steer its KV connector")
        return self
