"""Alibaba's Qwen families."""

from bridge.models.families.family import Config, Family, Nested, attention, dense, experts
from bridge.models.layers import LayerSpec


def _qwen2(config: Config, number: int) -> LayerSpec:
    return LayerSpec(mixer=attention(config, qkv_bias=True), mlp=dense(config), rope=config["rope"])


def _qwen3(config: Config, number: int) -> LayerSpec:
    bias = config.get("attention_bias", False)
    mixer = attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return LayerSpec(mixer=mixer, mlp=dense(config), rope=config["rope"])


def _qwen3_moe(config: Config, number: int) -> LayerSpec:
    layer = _qwen3(config, number)
    if (number + 1) % config["decoder_sparse_step"] or number in config["mlp_only_layers"]:
        return layer
    mlp = experts(config, "num_experts", "moe_intermediate_size", normalise=config["norm_topk_prob"])
    return layer.model_copy(update={"mlp": mlp})


# fmt: off
FAMILIES: dict[str, Family | Nested] = {
    "qwen2": Family(
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32},
        _qwen2,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
        _qwen3,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
         "moe_intermediate_size": 768, "norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
        _qwen3_moe,
    ),
}
# fmt: on
