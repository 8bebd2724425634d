"""What a kind of token mixer or MLP must say about itself, in terms that need no JAX.

Its forward pass is the module of the same file name in `trainer_jax.model`.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel


class LayerParameter(NamedTuple):
    """A parameter of one layer."""

    name: str
    """The trainer's name, after `layers.`."""
    pattern: str
    """HuggingFace's name, after `model.layers.N.`, with {} for an expert's number."""
    axes: Mapping[str, int]
    """The size of each logical axis, in order. `trainer_jax.parallel.mesh` says how each is sharded."""


class AttentionSpec(NamedTuple):
    """What a kernel computes for each head: `softmax(scale * query @ key.T) @ value`, over the visible keys."""

    query_heads: int
    key_heads: int
    """Values have as many. Each serves an equal group of query heads."""
    key_width: int
    """Queries have the same."""
    value_width: int
    scale: float
    window: int | None = None
    """A query sees only the last `window` positions of its sequence, its own included."""
    sinks: bool = False
    """Each query head has a learned logit that joins the softmax and has no value."""


class RotaryFeatures(NamedTuple):
    """Which outputs of a projection or a norm go to RoPE: of every `period` features, `width` from `start` on."""

    period: int
    start: int
    width: int


class Norm(NamedTuple):
    """How a model's RMS norms are computed."""

    epsilon: float
    zero_centered: bool = False
    """The normalised features are multiplied by 1 + weight, instead of by the weight."""


class Workload(NamedTuple):
    """One device's share of a micro-batch, for which a layer's memory is estimated."""

    tokens: int
    hidden_size: int
    itemsize: int
    """The bytes of one activation."""
    tensor_devices: int
    expert_devices: int
    scores_per_head: int
    """How many attention scores exist at a time. A fused kernel stores none."""
    ragged_products: bool
    """Whether the device multiplies tokens with their experts without padding them to tiles."""
    context_devices: int = 1
    """How many devices share a row. Each has `tokens` of it."""


class Footprint(NamedTuple):
    """An estimate of the bytes that a mixer or an MLP takes on one device."""

    products: int
    """The results of its matrix products, which `remat = "matmuls"` keeps for the backward pass."""
    other_activations: int = 0
    """What `remat = "none"` keeps besides the products and the elementwise results around them."""
    temporary: int = 0
    """What exists only while this layer's backward pass runs, such as gathered weights and their gradients."""


class LayerKind(BaseModel, frozen=True):
    """A kind of token mixer or MLP. Its fields are the sizes and options that a config gives it."""

    lora_targets: ClassVar[tuple[str, ...]] = ()
    """HuggingFace's names for those of its linear modules that can take a LoRA adapter."""
    fp8_groups: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The matrices that FP8 quantizes, by the first part of the trainer's names.

    vLLM fuses the matrices of a group, so a group is quantized as a whole or not at all.
    """

    @abstractmethod
    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        """List the parameters that it has in one layer."""

    @abstractmethod
    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        """Map each logical axis that a mesh may split to the name and the value of the size that must divide evenly."""

    @abstractmethod
    def footprint(self, work: Workload) -> Footprint:
        """Estimate the memory that training it takes."""

    def summary(self) -> dict[str, Any]:
        """Return its entries in `Architecture.summary`."""
        return self.model_dump()


class Mixer(LayerKind, frozen=True):
    """A kind of token mixer: the part of a layer through which a token sees the tokens before it."""

    def kernel_spec(self, window: int | None) -> AttentionSpec | None:
        """Return what an attention kernel must compute for it, or None if it needs no such kernel."""
        return None

    def cache_bytes(self, tokens: int, tensor_devices: int, itemsize: int) -> int:
        """Return what a server caches on each GPU for a sequence of `tokens`, if a value takes `itemsize` bytes.

        By default that is each token's keys and values, as the attention kernel takes them.
        """
        if (spec := self.kernel_spec(None)) is None:
            raise NotImplementedError(f"{type(self).__name__} must say what a server caches for it.")
        heads = math.ceil(spec.key_heads / tensor_devices)
        return tokens * heads * (spec.key_width + spec.value_width) * itemsize

    def rotary_features(self) -> dict[str, RotaryFeatures]:
        """Map each projection or norm whose outputs RoPE rotates, by a name such as `query`, to those outputs."""
        return {}


def linear(
    name: str, module: str, outputs: Mapping[str, int], inputs: Mapping[str, int], bias: bool = False
) -> list[LayerParameter]:
    """List the matrix of HuggingFace's linear `module`, and its bias if it has one."""
    parameters = [LayerParameter(f"{name}.weight", f"{module}.weight", {**outputs, **inputs})]
    if bias:
        parameters.append(LayerParameter(f"{name}.bias", f"{module}.bias", outputs))
    return parameters


def norm(name: str, module: str, features: Mapping[str, int]) -> list[LayerParameter]:
    """List the weight of HuggingFace's RMS norm `module`."""
    return [LayerParameter(f"{name}.weight", f"{module}.weight", features)]
