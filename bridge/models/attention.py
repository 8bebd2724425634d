"""Grouped-query attention as a token mixer."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from bridge.models.layer_kind import (
    AttentionSpec,
    Footprint,
    LayerParameter,
    Mixer,
    RotaryFeatures,
    Workload,
    linear,
    norm,
)


class GroupedQueryAttention(Mixer, frozen=True):
    """Attention in which several query heads share each head of keys and values."""

    lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj")
    fp8_groups = (("query", "key", "value", "output"),)

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """Each head's query and key pass through an RMS norm."""
    sinks: bool = False
    """Each query head has a learned logit that joins the softmax and has no value."""
    output_gate: bool = False
    """The query matrix gives each head's query and then its gate, whose sigmoid multiplies the head's output."""
    softmax_scale: PositiveFloat | None = None
    """The factor of the scores. None means 1 / sqrt(head_dim)."""
    value_norm: bool = False
    """Each head's value passes through an RMS norm that has no weight."""
    key_as_value: bool = False
    """The key matrix gives the values too, which take neither the key's norm nor its rotation."""
    kv_sharing: Literal["store", "reuse"] | None = None
    """A layer that reuses has no keys and values of its own. It takes those that a layer with its window stores."""

    @property
    def _kv_matrices(self) -> int:
        """How many of the key and value matrices it has."""
        if self.kv_sharing == "reuse":
            return 0
        return 1 if self.key_as_value else 2

    def kernel_spec(self, window: int | None) -> AttentionSpec:
        return AttentionSpec(
            query_heads=self.num_attention_heads,
            key_heads=self.num_key_value_heads,
            key_width=self.head_dim,
            value_width=self.head_dim,
            scale=self.softmax_scale or self.head_dim**-0.5,
            window=window,
            sinks=self.sinks,
        )

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        heads = {"heads": self.num_attention_heads * self.head_dim}
        queries = {"heads": (1 + self.output_gate) * heads["heads"]}
        kv_heads = {"kv_heads": self.num_key_value_heads * self.head_dim}
        head_dim = {"head_dim": self.head_dim}
        has_key = self._kv_matrices >= 1
        has_value = self._kv_matrices == 2
        sinks = LayerParameter("sinks.weight", "self_attn.sinks", {"sinks": self.num_attention_heads})
        return [
            *linear("query", "self_attn.q_proj", queries, embed, self.qkv_bias),
            *(norm("query_norm", "self_attn.q_norm", head_dim) if self.qk_norm else []),
            *(linear("key", "self_attn.k_proj", kv_heads, embed, self.qkv_bias) if has_key else []),
            *(norm("key_norm", "self_attn.k_norm", head_dim) if has_key and self.qk_norm else []),
            *(linear("value", "self_attn.v_proj", kv_heads, embed, self.qkv_bias) if has_value else []),
            *linear("output", "self_attn.o_proj", embed, heads, self.output_bias),
            *([sinks] if self.sinks else []),
        ]

    def cache_bytes(self, tokens: int, tensor_devices: int, itemsize: int) -> int:
        return 0 if self.kv_sharing == "reuse" else super().cache_bytes(tokens, tensor_devices, itemsize)

    def rotary_features(self) -> dict[str, RotaryFeatures]:
        head = RotaryFeatures(period=self.head_dim, start=0, width=self.head_dim)
        beside_its_gate = head._replace(period=(1 + self.output_gate) * self.head_dim)
        return {"query": beside_its_gate, "query_norm": head, "key": head, "key_norm": head}

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {"kv_heads": ("num_key_value_heads", self.num_key_value_heads)}

    def footprint(self, work: Workload) -> Footprint:
        heads = self.num_attention_heads // work.tensor_devices
        queries = heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim // work.tensor_devices
        features = (2 + self.output_gate) * queries + self._kv_matrices * keys  # The 2 are queries and outputs.
        scores = work.scores_per_head * heads * 4
        weights_and_gradients = work.hidden_size * features * (work.itemsize + 4)
        return Footprint(
            products=work.tokens * work.itemsize * (features + work.hidden_size),
            other_activations=2 * scores,
            temporary=scores + weights_and_gradients,
        )
