"""The sizes of published models, as in their config.json. Random weights suffice to measure time and memory."""

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
COMMON = {"num_key_value_heads": 8, "head_dim": 128, "hidden_act": "silu"}
QWEN3 = COMMON | {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6}
LLAMA3 = COMMON | {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 5e5}
QWEN3_MOE = QWEN3 | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "norm_topk_prob": True}
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MOONLIGHT = {"model_type": "deepseek_v3", "vocab_size": 163840, "max_position_embeddings": 8192, "rope_theta": 5e4}
MOONLIGHT |= {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
MOONLIGHT |= {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
MOONLIGHT |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1}
MOONLIGHT |= {"v_head_dim": 128, "first_k_dense_replace": 1, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5}
GLM_FLASH = MOONLIGHT | {"model_type": "glm4_moe_lite", "vocab_size": 154880, "max_position_embeddings": 202752}
GLM_FLASH |= {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rope_theta": 1e6}
GLM_FLASH |= {"n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
GLM_FLASH |= {"routed_scaling_factor": 1.8}
QWEN3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248320, "max_position_embeddings": 262144, "rope_theta": 1e7}
QWEN3_5 |= {"num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
QWEN3_5_MOE = QWEN3_5 | {"model_type": "qwen3_5_moe_text", "linear_num_value_heads": 32}
QWEN3_5_MOE |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}

PUBLISHED = {
    name: family | dict(zip(KEYS, sizes, strict=True))
    for name, family, sizes in [
        ("Qwen3-0.6B", QWEN3, (1024, 3072, 28, 16, True)),
        ("Qwen3-1.7B", QWEN3, (2048, 6144, 28, 16, True)),
        ("Qwen3.5-0.8B", QWEN3_5, (1024, 3584, 24, 8, True)),
        ("Qwen3.5-35B-A3B", QWEN3_5_MOE, (2048, None, 40, 16, False)),
        ("Qwen3-8B", QWEN3, (4096, 12288, 36, 32, False)),
        ("Qwen3-30B-A3B", QWEN3_MOE, (2048, 6144, 48, 32, False)),
        ("Moonlight-16B-A3B", MOONLIGHT, (2048, 11264, 27, 16, False)),
        ("GLM-4.7-Flash", GLM_FLASH, (2048, 10240, 47, 20, False)),
        ("Llama-3-70B", LLAMA3, (8192, 28672, 80, 64, False)),
    ]
}

# Qwen3-MoE's layers at the widths of IBM's Granite 3.0 1B-A400M, with a sixth of its depth and vocabulary.
SMALL_MIXTURE = QWEN3_MOE | dict(zip(KEYS, (1024, 512, 4, 16, True), strict=True))
SMALL_MIXTURE |= {"vocab_size": 8192, "num_key_value_heads": 8, "head_dim": 64}
SMALL_MIXTURE |= {"num_experts": 32, "moe_intermediate_size": 512}
TIMED = PUBLISHED | {"small-mixture": SMALL_MIXTURE}

# Small enough to train on a CPU in a test.
TINY = QWEN3 | dict(zip(KEYS, (64, 96, 2, 2, True), strict=True))
TINY |= {"vocab_size": 256, "num_key_value_heads": 1, "head_dim": 32}
