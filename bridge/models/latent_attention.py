"""DeepSeek's multi-head latent attention as a token mixer."""

from pydantic import Field, PositiveFloat, PositiveInt

from bridge.models.attention import GroupedQueryAttention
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


class LatentAttention(Mixer, frozen=True):
    """Attention whose heads compute their keys and values from one short vector for each token, the latent.

    A head's query and key have `qk_nope_head_dim` features that RoPE leaves alone, and then `qk_rope_head_dim` that it
    rotates. The key's rotated features do not come from the latent, and all heads share them.
    """

    # With a latent cache, vLLM applies an adapter on kv_b_proj to the tokens that it decodes, but not to a prompt.
    lora_targets = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
    # Only `query` and `output`. vLLM fuses the two that make latents, whose rows are no whole blocks, and it would
    # dequantize `key_value` for decoding.
    fp8_groups = GroupedQueryAttention.fp8_groups

    num_attention_heads: PositiveInt
    q_lora_rank: PositiveInt | None = None
    """If it is set, the queries come from a latent of their own, with this many features."""
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt = Field(multiple_of=2)
    v_head_dim: PositiveInt
    score_factor: PositiveFloat = 1
    """The scores are multiplied by this, besides the usual `key_width ** -0.5`."""

    @property
    def key_width(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def cached_width(self) -> int:
        """The features that a server caches for a token: its latent, and its key's rotated features."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    def kernel_spec(self, window: int | None) -> AttentionSpec:
        return AttentionSpec(
            query_heads=self.num_attention_heads,
            key_heads=self.num_attention_heads,
            key_width=self.key_width,
            value_width=self.v_head_dim,
            scale=self.score_factor * self.key_width**-0.5,
            window=window,
        )

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        latent = {"latent": self.kv_lora_rank}
        heads = self.num_attention_heads
        queries = {"heads": heads * self.key_width}
        if self.q_lora_rank:
            query_latent = {"latent": self.q_lora_rank}
            for_queries = [
                *linear("query_down", "self_attn.q_a_proj", query_latent, embed),
                *norm("query_latent_norm", "self_attn.q_a_layernorm", query_latent),
                *linear("query", "self_attn.q_b_proj", queries, query_latent),
            ]
        else:
            for_queries = linear("query", "self_attn.q_proj", queries, embed)
        keys_and_values = {"heads": heads * (self.qk_nope_head_dim + self.v_head_dim)}
        return [
            *for_queries,
            *linear("key_value_down", "self_attn.kv_a_proj_with_mqa", {"latent": self.cached_width}, embed),
            *norm("key_value_latent_norm", "self_attn.kv_a_layernorm", latent),
            *linear("key_value", "self_attn.kv_b_proj", keys_and_values, latent),
            *linear("output", "self_attn.o_proj", embed, {"heads": heads * self.v_head_dim}),
        ]

    def rotary_features(self) -> dict[str, RotaryFeatures]:
        return {
            "query": RotaryFeatures(self.key_width, self.qk_nope_head_dim, self.qk_rope_head_dim),
            "key_value_down": RotaryFeatures(self.cached_width, self.kv_lora_rank, self.qk_rope_head_dim),
        }

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {"heads": ("num_attention_heads", self.num_attention_heads)}

    def footprint(self, work: Workload) -> Footprint:
        heads = self.num_attention_heads // work.tensor_devices
        latents = (self.q_lora_rank or 0) + self.cached_width
        queries = heads * self.key_width
        keys_and_values = heads * (self.qk_nope_head_dim + self.v_head_dim)
        outputs = heads * self.v_head_dim
        weights = work.hidden_size * (latents + outputs)
        weights += (self.q_lora_rank or work.hidden_size) * queries + self.kv_lora_rank * keys_and_values
        scores = work.scores_per_head * heads * 4
        return Footprint(
            products=work.tokens * work.itemsize * (latents + queries + keys_and_values + outputs + work.hidden_size),
            other_activations=2 * scores,
            temporary=scores + weights * (work.itemsize + 4),
        )

    def cache_bytes(self, tokens: int, tensor_devices: int, itemsize: int) -> int:
        """All heads read the same latents, so each GPU holds them whole."""
        return tokens * self.cached_width * itemsize
