"""The `[trainer]` and `[lora]` sections. Importing this needs no JAX."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from bridge.models.names import ALL_LINEAR, PROJECTIONS
from bridge.settings import Address, Anchored, Section, absolute_if_present, absolute_unless_url

MAX_RANK = 512  # The highest rank that vLLM serves.


class MeshSettings(Section):
    """How the devices are divided between the kinds of parallelism.

    If no axis is set, the mesh is chosen from the model, the longest sample and the devices.
    """

    data: PositiveInt | None = None
    """How many replicas of the model train side by side. They exchange only gradients, so use this across TPU slices,
    or across hosts with LoRA. If no axis is set, all are chosen for you. Otherwise its default is 1."""

    fsdp: PositiveInt | None = None
    """How many devices the parameters, the optimizer state and the batch are sharded over. If another axis is set, its
    default is all the devices that the others leave."""

    tensor: PositiveInt | None = None
    """How many devices each matrix product is split over (tensor parallelism). If another axis is set, its default is
    1."""

    context: PositiveInt | None = None
    """How many devices the tokens of each packed row are split over (context parallelism). The parameters are sharded
    over them too. If another axis is set, its default is 1."""

    expert: PositiveInt | None = None
    """How many devices a mixture's experts are divided between (expert parallelism). The batch and the other parameters
    are sharded over them, as with fsdp. If another axis is set, its default is 1."""

    pipeline: PositiveInt | None = None
    """How many stages the layers are divided into (pipeline parallelism). Each stage has devices of its own, which the
    other axes divide. If another axis is set, its default is 1."""

    @property
    def is_given(self) -> bool:
        return any(size for _, size in self)


class HostSettings(Section):
    """How the processes of a trainer on several hosts find each other."""

    count: PositiveInt = 1
    """How many processes train together, usually one on each host."""

    index: NonNegativeInt = 0
    """This process's number, from 0. Process 0 collects the samples and writes the run folder."""

    coordinator: Address | None = None
    """HOST:PORT on the machine of process 0, at which the processes find each other. Required if count is more than
    1."""

    detect: bool = False
    """Let JAX take count, index and coordinator from the cluster: Slurm, Open MPI, Kubernetes or Cloud TPU."""

    advertise: str | None = None
    """The host name at which servers and the trainer's other hosts reach this one. By default it is the host in
    weights.listen, or this machine's name if that is a wildcard."""

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.index >= self.count:
            raise ValueError("index must be less than count")
        if self.count > 1 and not self.coordinator:
            raise ValueError("A coordinator is required if count is more than 1")
        return self

    @property
    def several(self) -> bool:
        return self.detect or self.count > 1


class LoraSettings(Section):
    rank: int = Field(0, ge=0, le=MAX_RANK)
    """Train LoRA adapters of this rank, up to 512, and leave the model frozen. 0 trains the whole model. If
    `model.path` is an adapter, `rank`, `alpha` and `targets` default to its own, and 0 merges it into its base."""

    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by alpha / rank."""

    targets: list[str] = Field(list(PROJECTIONS), min_length=1)
    """The projections that get an adapter in every layer that has them, by HuggingFace's names, such as q_proj or
    down_proj. The default, or `"all-linear"`, is all of them. Gated DeltaNet's are in_proj_* and out_proj. A mixture of
    experts adapts only its attention and recurrent layers. GLM-4 adapts gate_proj and up_proj as one."""

    base: Annotated[str | None, Anchored(absolute_if_present)] = Field(None, min_length=1)
    """The folder or hub name of the base model, if `model.path` is an adapter. By default the one that it names."""

    merge: bool = False
    """Export the model with the adapters merged in, instead of a PEFT adapter."""

    @field_validator("targets", mode="before")
    @classmethod
    def _expand_all_linear(cls, targets: object) -> object:
        if targets in (ALL_LINEAR, [ALL_LINEAR]):
            return list(PROJECTIONS)
        if isinstance(targets, str):
            raise ValueError(f'Give a list of projections, or "{ALL_LINEAR}"')
        return targets

    @field_validator("targets")
    @classmethod
    def _check_targets(cls, targets: list[str]) -> list[str]:
        if not set(targets) <= set(PROJECTIONS):
            raise ValueError(f"Each target must be one of {', '.join(PROJECTIONS)}")
        return [name for name in PROJECTIONS if name in targets]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class TrainerSettings(Section):
    steps: PositiveInt | None = None
    """The step at which the run ends. By default it follows from epochs. Raise it to continue a finished run."""

    epochs: PositiveInt = 1
    """How many times the run goes through the tasks, if steps is not set. The run then has epochs x tasks /
    rollout.prompts_per_step steps, rounded down."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """"adamw" or "muon". With Muon, the embedding, head, norms, biases and routers still take AdamW, and one learning
    rate serves both. A resumed run must keep its optimizer."""

    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate of the policy."""

    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly to its peak over this many steps."""

    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls between the warmup and the last step: "constant", "linear" or "cosine"."""

    final_rate_share: float = Field(0.0, ge=0, le=1)
    """The fraction of the peak learning rate that a linear or cosine schedule falls towards."""

    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay rate of AdamW's running mean of the gradient."""

    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay rate of AdamW's running mean of the squared gradient."""

    adam_epsilon: PositiveFloat = 1e-8
    """AdamW adds this to the root of the mean squared gradient before it divides by that."""

    muon_momentum: float = Field(0.95, ge=0, lt=1)
    """The decay rate of Muon's running mean of the gradient."""

    weight_decay: NonNegativeFloat = 0.0
    """The decoupled weight decay. It applies to matrices, and not to norms or biases."""

    max_grad_norm: PositiveFloat = 1.0
    """A gradient with a greater global norm is scaled down to this norm."""

    tokens_per_microbatch: PositiveInt | None = None
    """The usual width of a packed row, in tokens. A micro-batch has data x fsdp x expert rows, and a longer sample gets
    a wider row. It changes the gradient only by rounding. By default it is chosen to fit the memory."""

    remat: Literal["auto", "full", "attention", "matmuls", "none"] = "auto"
    """What the backward pass recomputes to save memory: each whole layer ("full"), all but attention's output
    ("attention"), all but that and the matrix products ("matmuls"), or nothing ("none"). "auto" takes the first of
    "matmuls", "attention" and "full" that fits."""

    fused_attention: bool = True
    """Use an attention kernel that skips masked blocks. On GPUs and TPUs it is the fastest candidate that matches
    the plain formula."""

    grouped_experts: bool = True
    """Multiply a mixture's experts in a grouped kernel, if the device has one that passes its check and is faster than
    plain products."""

    freeze_router: bool = False
    """Do not train the routers of a mixture of experts."""

    offload_optimizer: bool = False
    """Keep the optimizer's moments in host memory, and bring them to the device one parameter at a time."""

    save_every: PositiveInt = 50
    """How many steps lie between checkpoints. The last step is always saved."""

    keep_checkpoints: PositiveInt = 3
    """How many checkpoints are kept. An older one is removed only once a newer one is complete."""

    checkpoint_dir: Annotated[str | None, Anchored(absolute_unless_url)] = None
    """A folder or a gs:// URL for the checkpoints. By default they go in the run folder."""

    mesh: MeshSettings = Field(default_factory=MeshSettings)
    hosts: HostSettings = Field(default_factory=HostSettings)
