"""A mixture of experts, which takes the place of a layer's dense MLP."""

import math
from operator import not_
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bridge.models.layer_kind import Footprint, LayerKind, LayerParameter, Workload, linear
from bridge.models.mlp import gated_mlp_footprint

# The rows of a grouped product's first tile and of each further one, over a device's pairs under an even load.
GROUPED_TILES = (1.1, 0.2)
# A round of an all-to-all has room for this many times the tokens that a device sends to another under an even load.
ROUND_CAPACITY = 1.5
# For each platform: how many of the smallest tiles an expert fills under an even load, and how many sizes there are.
# Large products are faster, so most experts get a single tile.
TILES = {"gpu": (6, 8), "cpu": (8, 10)}
# With fewer pairs than this, a CPU would take longer to compile all those sizes than they save, so it has one.
FEW_PAIRS, TILES_FOR_FEW = 8192, (4, 1)
# The activation of gpt-oss's experts is `g * sigmoid(SWIGLU_ALPHA * g) * (u + 1)`. The gate `g` is at most
# `SWIGLU_LIMIT`, and the up projection `u` lies within that limit on both sides. vLLM's kernels take no other values.
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


def exchanged_tokens(tokens: int, per_token: int, devices: int) -> int:
    """Return how many of its `tokens` a device sends at a time to each of the `devices` along the `expert` axis.

    If that is all of them, the devices use an all-gather. Otherwise an all-to-all moves fewer bytes, and they use that.
    """
    return min(tokens, math.ceil(ROUND_CAPACITY * tokens * per_token / devices))


def grouped_tile_sizes(even: int, most: int) -> list[int]:
    """Return the rows of a grouped product's first tile and of each further one.

    The device has `even` pairs of token and expert under an even load, and can have `most`.
    """
    return [min(most, math.ceil(share * even)) for share in GROUPED_TILES]


def tile_sizes(pairs: int, experts: int, platform: str) -> range:
    """List the sizes of a tile that holds one expert's pairs, when `experts` have `pairs` in all.

    Padding takes half of the smallest size for each expert, on average. Each size is compiled separately.
    """
    parts, sizes = TILES_FOR_FEW if platform == "cpu" and pairs < FEW_PAIRS else TILES[platform]
    step = math.ceil(pairs / experts / parts / 32) * 32
    return range(step, (sizes + 1) * step, step)


class Experts(LayerKind, frozen=True):
    """A router that sends each token to `per_token` of `count` gated MLPs, each with `size` intermediate features."""

    fp8_groups = (("shared",), ("experts",))

    count: PositiveInt = Field(lt=2**15)
    per_token: PositiveInt
    size: PositiveInt
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    biased: bool = False
    """A stored bias is added to the scores for choosing the experts, but not for computing their gates."""
    groups: PositiveInt = 1
    groups_kept: PositiveInt = 1
    """A token chooses its experts within this many of the groups: those whose two best experts score highest."""
    normalise: bool = True
    """If true, a token's gates sum to `scale`. Otherwise each gate is its expert's score times `scale`."""
    scale: PositiveFloat = 1
    shared: NonNegativeInt = 0
    """The number of further experts through which every token passes."""
    block: str = "mlp"
    """HuggingFace's name for the module that holds the router and the experts."""
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """HuggingFace's names for an expert's gate, up and down projections."""
    # A summary lists the fields below only where they are set, so that it equals that of a release without them.
    gated_shared_size: NonNegativeInt = Field(0, exclude_if=not_)
    """The size of Qwen's shared expert, whose output is multiplied by the sigmoid of a gate of its own."""
    router: str = Field("gate", exclude_if=lambda name: name == "gate")
    """HuggingFace's name for the router."""
    logit_bias: bool = Field(False, exclude_if=not_)
    """The router adds a trained bias to its logits."""
    clamped: bool = Field(False, exclude_if=not_)
    """The experts are gpt-oss's, with biases and a clamped activation.

    Each of their tensors holds all of a layer's experts, as [experts, inputs, outputs]. The outputs of the gate and of
    the up projection alternate in one tensor.
    """

    @model_validator(mode="after")
    def _can_choose(self) -> Self:
        if self.count % self.groups or self.groups_kept > self.groups or self.groups == self.count > 1:
            raise ValueError(f"a router cannot keep {self.groups_kept} of {self.groups} groups of {self.count} experts")
        choices = self.count // self.groups * self.groups_kept
        if self.per_token > choices:
            raise ValueError(f"a token cannot choose {self.per_token} of {choices} experts")
        return self

    @property
    def shared_size(self) -> int:
        """The intermediate features of the one MLP that holds the shared experts. Without any, it is zero."""
        return self.gated_shared_size or self.shared * self.size

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        routed = self._clamped_parameters(hidden_size) if self.clamped else self._gated_parameters(hidden_size)
        shared = self._shared_parameters(hidden_size) if self.shared_size else []
        return [*self._router_parameters(hidden_size), *routed, *shared]

    def _router_parameters(self, hidden_size: int) -> list[LayerParameter]:
        module = f"{self.block}.{self.router}"
        routes = {"routes": self.count}
        parameters = linear("router", module, routes, {"embed": hidden_size})
        if self.biased:
            parameters.append(LayerParameter("router.bias", f"{module}.e_score_correction_bias", routes))
        if self.logit_bias:
            parameters.append(LayerParameter("router.logit_bias", f"{module}.bias", routes))
        return parameters

    def _gated_parameters(self, hidden_size: int) -> list[LayerParameter]:
        gate, up, down = self.projections
        module = f"{self.block}.experts.{{}}"
        experts = {"experts": self.count}
        mlp = {"expert_mlp": self.size}
        embed = {"expert_embed": hidden_size}
        return [
            *linear("experts.gate", f"{module}.{gate}", experts | mlp, embed),
            *linear("experts.up", f"{module}.{up}", experts | mlp, embed),
            *linear("experts.down", f"{module}.{down}", experts | embed, mlp),
        ]

    def _clamped_parameters(self, hidden_size: int) -> list[LayerParameter]:
        module = f"{self.block}.experts"
        experts = {"experts": self.count}
        mlp = {"expert_mlp": self.size}
        gate_and_up = {"expert_mlp": 2 * self.size}  # They alternate, so each shard has both of its features.
        embed = {"expert_embed": hidden_size}
        return [
            LayerParameter("experts.gate_up.weight", f"{module}.gate_up_proj", experts | embed | gate_and_up),
            LayerParameter("experts.gate_up.bias", f"{module}.gate_up_proj_bias", experts | gate_and_up),
            LayerParameter("experts.down.weight", f"{module}.down_proj", experts | mlp | embed),
            LayerParameter("experts.down.bias", f"{module}.down_proj_bias", experts | embed),
        ]

    def _shared_parameters(self, hidden_size: int) -> list[LayerParameter]:
        gate, up, down = self.projections
        module = f"{self.block}.shared_expert" if self.gated_shared_size else f"{self.block}.shared_experts"
        mlp = {"shared_mlp": self.shared_size}
        embed = {"embed": hidden_size}
        parameters = [
            *linear("shared.gate", f"{module}.{gate}", mlp, embed),
            *linear("shared.up", f"{module}.{up}", mlp, embed),
            *linear("shared.down", f"{module}.{down}", embed, mlp),
        ]
        if self.gated_shared_size:
            parameters += linear("shared_gate", f"{self.block}.shared_expert_gate", {"gate": 1}, embed)
        return parameters

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {
            "experts": ("the number of experts", self.count),
            "expert_mlp": ("the experts' size", self.size),
            "shared_mlp": ("the shared experts' size", self.shared_size),
        }

    def footprint(self, work: Workload) -> Footprint:
        """Estimate its memory. The routed experts keep nothing for the backward pass, so all of theirs is temporary."""
        size = self.size // work.tensor_devices
        received = work.expert_devices * exchanged_tokens(work.tokens, self.per_token, work.expert_devices)
        pairs = work.tokens * self.per_token
        experts = self.count // work.expert_devices
        if work.ragged_products:
            rows, experts_in_tile = grouped_tile_sizes(pairs, received * self.per_token)[0], experts
        else:
            rows, experts_in_tile = tile_sizes(pairs, experts, "gpu")[-1], 1  # A CPU's are about as large.
        # Each activation has a gradient too. The outputs themselves are not computed again.
        activations = rows * (3 * work.hidden_size + 6 * size)
        weights = 3 * experts * size * work.hidden_size
        # A tile has a copy of its experts' weights, and their gradient.
        of_tile = 2 * 3 * experts_in_tile * size * work.hidden_size
        # The weights' gradient is summed in float32, while the previous layer's is still being sent.
        float32_sums = 2 * weights + 3 * received * work.hidden_size
        routed = work.itemsize * (activations + weights + of_tile) + 4 * float32_sums
        shared = gated_mlp_footprint(self.shared_size, work)
        return shared._replace(temporary=shared.temporary + routed)

    def summary(self) -> dict[str, Any]:
        return {"experts": self.model_dump()}
