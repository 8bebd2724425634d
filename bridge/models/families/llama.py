"""The families of Meta and Mistral, and others that are built like Llama."""

from bridge.models.families.family import (
    FULL,
    NO_WINDOW,
    SLIDING,
    Config,
    Family,
    Nested,
    attention,
    dense,
    experts,
    window,
)
from bridge.models.layers import LayerSpec


def _llama(config: Config, number: int) -> LayerSpec:
    bias = config.get("attention_bias", False)
    mixer = attention(config, qkv_bias=bias, output_bias=bias)
    return LayerSpec(mixer=mixer, mlp=dense(config, mlp_bias=config.get("mlp_bias", False)), rope=config["rope"])


def _mistral(config: Config, number: int) -> LayerSpec:
    layer_type = config["layer_types"][number] if "layer_types" in config else SLIDING
    return LayerSpec(mixer=attention(config), mlp=dense(config), rope=config["rope"], window=window(config, layer_type))


def _smollm3(config: Config, number: int) -> LayerSpec:
    if "no_rope_layers" in config:  # Despite its name, it has a 1 for each layer that has RoPE.
        has_rope = config["no_rope_layers"][number]
    else:
        has_rope = (number + 1) % config["no_rope_layer_interval"] != 0
    if "layer_types" in config:
        layer_type = config["layer_types"][number]
    else:
        layer_type = SLIDING if config.get("use_sliding_window") and not has_rope else FULL
    like_llama = _llama(config, number)
    rope = config["rope"] if has_rope else None
    return LayerSpec(mixer=like_llama.mixer, mlp=like_llama.mlp, rope=rope, window=window(config, layer_type))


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
        more_rope_types=("linear",),
    ),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        _mistral,
        # vLLM reads these, and transformers does not.
        neutral=dict.fromkeys(
            ("attention_bias", "bias", "qkv_bias", "mlp_bias", "llama_4_scaling", "ada_rms_norm_t_cond"), (False,)
        ),
        more_rope_types=("linear",),
        layer_types=(FULL, SLIDING),
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True,
         "no_rope_layer_interval": 4},
        _smollm3,
        any_value=("use_sliding_window",),
        layer_types=(FULL, SLIDING),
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
