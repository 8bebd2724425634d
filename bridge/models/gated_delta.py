"""Gated DeltaNet, a token mixer that passes a state of fixed size from token to token instead of attending."""

from typing import Self

from pydantic import PositiveInt, model_validator

from bridge.models.layer_kind import Footprint, LayerParameter, Mixer, Workload, linear, norm

# The trainer computes the recurrence for this many tokens at a time.
CHUNK = 64
# The backward pass adds gradients and copies in other layouts, about this many times the recurrence's own arrays.
BACKWARD_COPIES = 3


class GatedDeltaNet(Mixer, frozen=True):
    """The linear attention of Qwen3.5 and Qwen3-Next. The sizes have the names of their configs."""

    lora_targets = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba", "out_proj")
    fp8_groups = (("delta_qkv", "delta_z", "delta_qkvz", "delta_output"),)

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt
    grouped_projections: bool = False
    """Qwen3-Next's layout: one matrix for q, k, v and z, and one for b and a, whose rows are grouped by key head."""

    @model_validator(mode="after")
    def _has_equal_groups(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return self

    @property
    def key_features(self) -> int:
        """The width of all heads' keys together. The queries have the same."""
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_features(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def convolved_features(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.key_features + self.value_features

    @property
    def state_size(self) -> int:
        """The number of values in all heads' states."""
        return self.linear_key_head_dim * self.value_features

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        value_heads = self.linear_num_value_heads
        if self.grouped_projections:
            inputs = {"qkvz": self.convolved_features + self.value_features, "ba": 2 * value_heads}
        else:
            inputs = {"qkv": self.convolved_features, "z": self.value_features, "b": value_heads, "a": value_heads}
        parameters = []
        for name, outputs in inputs.items():
            parameters += linear(f"delta_{name}", f"linear_attn.in_proj_{name}", {"heads": outputs}, embed)
        taps = {"heads": self.convolved_features, "depth": 1, "taps": self.linear_conv_kernel_dim}
        return [
            *parameters,
            LayerParameter("delta_convolution.weight", "linear_attn.conv1d.weight", taps),
            LayerParameter("delta_decay.log_rate", "linear_attn.A_log", {"heads": value_heads}),
            LayerParameter("delta_decay.bias", "linear_attn.dt_bias", {"heads": value_heads}),
            *norm("delta_norm", "linear_attn.norm", {"head_dim": self.linear_value_head_dim}),
            *linear("delta_output", "linear_attn.out_proj", embed, {"heads": self.value_features}),
        ]

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {"heads": ("linear_num_key_heads", self.linear_num_key_heads)}

    def cache_bytes(self, tokens: int, tensor_devices: int, itemsize: int) -> int:
        last_inputs = (self.linear_conv_kernel_dim - 1) * self.convolved_features
        return (4 * self.state_size + itemsize * last_inputs) // tensor_devices

    def footprint(self, work: Workload) -> Footprint:
        convolved = self.convolved_features // work.tensor_devices
        values = self.value_features // work.tensor_devices
        heads = self.linear_num_value_heads // work.tensor_devices
        states = 2 * self.state_size // work.tensor_devices // CHUNK
        # A device takes the whole row for a part of the heads. If those do not divide, it takes the row for them all.
        divides = self.linear_num_key_heads % (work.tensor_devices * work.context_devices) == 0
        tokens = work.tokens if divides else work.context_devices * work.tokens
        # For each token, in float32: the rule's inputs and outputs, its chunk's matrices, and a share of two states.
        recurrence = 4 * tokens * (2 * convolved + 3 * values + 4 * heads * CHUNK + states)
        weights_and_gradients = work.hidden_size * (convolved + 2 * values) * (work.itemsize + 4)
        return Footprint(
            products=work.tokens * work.itemsize * (convolved + values + work.hidden_size),
            other_activations=recurrence,
            temporary=BACKWARD_COPIES * recurrence + weights_and_gradients,
        )
