"""The families of Meta and Mistral, and others that are built like Llama."""

from bridge.models.families.family import NO_WINDOW, Config, Family, Nested, attention, dense, experts
from bridge.models.layers import LayerSpec


def _llama(config: Config, number: int) -> LayerSpec:
    bias = config.get("attention_bias", False)
    mixer = attention(config, qkv_bias=bias, output_bias=bias)
    return LayerSpec(mixer=mixer, mlp=dense(config, mlp_bias=config.get("mlp_bias", False)), rope=config["rope"])


def _mixtral(config: Config, number: int) -> LayerSpec:
    mlp = experts(config, "num_experts", "intermediate_size", block="block_sparse_moe", projections=("w1", "w3", "w2"))
    return LayerSpec(mixer=attention(config), mlp=mlp, rope=config["rope"])


# fmt: off
FAMILIES: dict[str, Family | Nested] = {
    "llama": Family(
        "LlamaForCausalLM",
        {"max_position_embeddings": 2048},
        _llama,
        neutral=NO_WINDOW,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
         "num_experts": 8, "num_experts_per_tok": 2},
        _mixtral,
        neutral=NO_WINDOW,
    ),
}
# fmt: on
