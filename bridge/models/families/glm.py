"""Z.ai's GLM families."""

from bridge.models.families.deepseek import deepseek_mlp
from bridge.models.families.family import NO_WINDOW, Config, Family, Nested, attention, dense
from bridge.models.layers import LayerSpec


def _glm4(config: Config, number: int) -> LayerSpec:
    mixer = attention(config, qkv_bias=config["attention_bias"])
    return LayerSpec(mixer=mixer, mlp=dense(config, fused_mlp=True), rope=config["rope"], output_norms=True)


def _glm4_moe(config: Config, number: int) -> LayerSpec:
    mixer = attention(config, qkv_bias=config.get("attention_bias", False), qk_norm=config.get("use_qk_norm", False))
    return LayerSpec(mixer=mixer, mlp=deepseek_mlp(config, number), rope=config["rope"])


# fmt: off
FAMILIES: dict[str, Family | Nested] = {
    "glm4": Family(
        "Glm4ForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7,
         "attention_bias": True},
        _glm4,
        neutral=NO_WINDOW,
        rope={"partial_rotary_factor": 0.5, "interleaved": True},
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "n_routed_experts": 128,
         "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "first_k_dense_replace": 1, "n_group": 1,
         "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0, "n_shared_experts": 1},
        _glm4_moe,
        neutral=NO_WINDOW,
        rope={"partial_rotary_factor": 0.5},
    ),
}
# fmt: on
