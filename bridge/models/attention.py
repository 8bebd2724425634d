"""Grouped-query attention as a token mixer."""

from pydantic import PositiveInt

from bridge.models.layer_kind import AttentionSpec, Footprint, LayerParameter, Mixer, Workload, linear, norm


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

    def kernel_spec(self, window: int | None) -> AttentionSpec:
        return AttentionSpec(
            query_heads=self.num_attention_heads,
            key_heads=self.num_key_value_heads,
            key_width=self.head_dim,
            value_width=self.head_dim,
            scale=self.head_dim**-0.5,
            window=window,
            sinks=self.sinks,
        )

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        heads = {"heads": self.num_attention_heads * self.head_dim}
        queries = {"heads": (1 + self.output_gate) * heads["heads"]}
        kv_heads = {"kv_heads": self.num_key_value_heads * self.head_dim}
        head_dim = {"head_dim": self.head_dim}
        sinks = LayerParameter("sinks.weight", "self_attn.sinks", {"sinks": self.num_attention_heads})
        return [
            *linear("query", "self_attn.q_proj", queries, embed, self.qkv_bias),
            *(norm("query_norm", "self_attn.q_norm", head_dim) if self.qk_norm else []),
            *linear("key", "self_attn.k_proj", kv_heads, embed, self.qkv_bias),
            *(norm("key_norm", "self_attn.k_norm", head_dim) if self.qk_norm else []),
            *linear("value", "self_attn.v_proj", kv_heads, embed, self.qkv_bias),
            *linear("output", "self_attn.o_proj", embed, heads, self.output_bias),
            *([sinks] if self.sinks else []),
        ]

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {"kv_heads": ("num_key_value_heads", self.num_key_value_heads)}

    def footprint(self, work: Workload) -> Footprint:
        heads = self.num_attention_heads // work.tensor_devices
        queries = heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim // work.tensor_devices
        features = (2 + self.output_gate) * queries + 2 * keys  # Queries, gates and outputs; keys and values.
        scores = work.scores_per_head * heads * 4
        weights_and_gradients = work.hidden_size * features * (work.itemsize + 4)
        return Footprint(
            products=work.tokens * work.itemsize * (features + work.hidden_size),
            other_activations=2 * scores,
            temporary=scores + weights_and_gradients,
        )
