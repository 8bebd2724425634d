"""The families that are built like DeepSeek-V3, with latent attention: its own, Moonlight's and GLM-4.7-Flash's."""

import math

from bridge.errors import UserError
from bridge.models.experts import Experts
from bridge.models.families.family import NO_WINDOW, Config, Family, Nested, dense, experts
from bridge.models.latent_attention import LatentAttention
from bridge.models.layers import LayerSpec
from bridge.models.mlp import DenseMLP
from bridge.models.rope import Rope

# The one router that transformers has for DeepSeek-V3. vLLM computes another unless the config names this one.
ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
# Either transformers or vLLM ignores each of these, or Tandem lacks what it turns on.
NEUTRAL = NO_WINDOW | {
    "attention_bias": (False,),
    "rope_interleave": (True,),
    "moe_layer_freq": (1,),
    "index_topk": (),
    "llama_4_scaling": (),
    **{field: (value,) for field, value in ROUTER.items()},
}


def _yarn_magnitude(rope: Rope, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(rope.factor, 1))


def _rope_and_score_factor(rope: Rope) -> tuple[Rope, float]:
    """Apply YaRN as vLLM does in these families: `mscale_all_dim` scales all features, and `mscale` the rotated."""
    if rope.rope_type == "default":
        return rope, 1
    for field, supported in {"rope_type": "yarn", "attention_factor": None, "truncate": True}.items():
        if (value := getattr(rope, field)) != supported:
            raise UserError(f"The model's RoPE has {field} = {value!r}, which vLLM does not apply to latent attention.")
    of_all = _yarn_magnitude(rope, rope.mscale_all_dim or 0)
    of_rotated = _yarn_magnitude(rope, 1 if rope.mscale is None else rope.mscale)
    return rope.model_copy(update={"attention_factor": of_rotated / of_all}), of_all**2


def deepseek_mlp(config: Config, number: int) -> Experts | DenseMLP:
    """Make the first layers' MLPs dense. The others have a biased sigmoid router, and shared experts."""
    if number < config["first_k_dense_replace"]:
        return dense(config)
    return experts(
        config,
        "n_routed_experts",
        "moe_intermediate_size",
        scoring="sigmoid",
        biased=True,
        groups=config["n_group"],
        groups_kept=config["topk_group"],
        normalise=config["norm_topk_prob"],
        scale=config["routed_scaling_factor"],
        shared=config["n_shared_experts"],
    )


def _latent_layer(config: Config, number: int) -> LayerSpec:
    rope, score_factor = _rope_and_score_factor(config["rope"])
    mixer = LatentAttention.model_validate({**config, "score_factor": score_factor})
    return LayerSpec(mixer=mixer, mlp=deepseek_mlp(config, number), rope=rope)


def _require(config: Config, fields: Config) -> None:
    """Refuse a config that lacks any of `fields`. The published ones have them, but transformers does not add them."""
    for field, value in fields.items():
        if field not in config:
            raise UserError(f"The model's config lacks {field}, which vLLM needs. Set it to {value!r} in config.json.")


def _deepseek_v3(config: Config, number: int) -> LayerSpec:
    _require(config, ROUTER)
    return _latent_layer(config, number)


def _glm4_moe_lite(config: Config, number: int) -> LayerSpec:
    # transformers finds the dense layers in mlp_layer_types, and vLLM in first_k_dense_replace.
    layers = range(config["num_hidden_layers"])
    kinds = config.get("mlp_layer_types") or ["sparse" if each else "dense" for each in layers]
    _require(config, {"first_k_dense_replace": kinds.count("dense")})
    first_sparse = config["first_k_dense_replace"]
    if kinds != ["dense" if each < first_sparse else "sparse" for each in layers]:
        raise UserError(
            f"The model's config has first_k_dense_replace = {first_sparse}, so its mlp_layer_types must list that "
            'many "dense" layers and then only "sparse" ones.'
        )
    return _latent_layer(config, number)


# fmt: off
FAMILIES: dict[str, Family | Nested] = {
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        {"max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
         "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8,
         "moe_intermediate_size": 2048, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4,
         "norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_shared_experts": 1},
        _deepseek_v3,
        neutral=NEUTRAL,
        rope={"interleaved": True},
    ),
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM",
        {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "kv_lora_rank": 512,
         "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 64,
         "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_group": 1, "topk_group": 1,
         "norm_topk_prob": True, "routed_scaling_factor": 1.8, "n_shared_experts": 1},
        _glm4_moe_lite,
        neutral=NEUTRAL,
        rope={"interleaved": True},
    ),
}
# fmt: on
