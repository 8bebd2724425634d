"""OpenAI's gpt-oss. vLLM fixes much of this architecture whatever the config says, so other values are refused."""

from bridge.errors import UserError
from bridge.models.experts import SWIGLU_ALPHA, SWIGLU_LIMIT, Experts
from bridge.models.families.family import FULL, SLIDING, Config, Family, Nested, attention, window
from bridge.models.layers import LayerSpec
from bridge.models.rope import Rope

LAYER_TYPES = (SLIDING, FULL)
YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}


def _check_rope(rope: Rope) -> None:
    if rope.rope_type != "yarn":
        raise UserError(f"The model's config has rope_type = {rope.rope_type!r}, but vLLM runs gpt-oss only with yarn.")
    for name in ("attention_factor", "mscale", "mscale_all_dim"):
        if name in rope.model_fields_set:
            raise UserError(f"The model's config has the RoPE parameter {name}, which vLLM ignores in gpt-oss.")
    for name in ("beta_fast", "beta_slow"):
        if name not in rope.model_fields_set:
            raise UserError(f"The model's config lacks the RoPE parameter {name}, which vLLM needs for gpt-oss.")


def _gpt_oss(config: Config, number: int) -> LayerSpec:
    _check_rope(config["rope"])
    layer_type = LAYER_TYPES[number % 2]
    if "layer_types" in config and config["layer_types"][number : number + 1] != [layer_type]:
        raise UserError(
            f"The model's config must have {layer_type} for layer {number} in layer_types, "
            "because vLLM gives gpt-oss a window on every other layer, from the first."
        )
    mlp = Experts(
        count=config.get("num_experts", config["num_local_experts"]),
        per_token=config["num_experts_per_tok"],
        size=config["intermediate_size"],
        router="router",
        logit_bias=True,
        clamped=True,
    )
    mixer = attention(config, qkv_bias=True, output_bias=True, sinks=True)
    return LayerSpec(mixer=mixer, mlp=mlp, rope=config["rope"], window=window(config, layer_type))


# fmt: off
FAMILIES: dict[str, Family | Nested] = {
    "gpt_oss": Family(
        "GptOssForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
         "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150000.0,
         "rope_parameters": YARN | {"original_max_position_embeddings": 4096}},
        _gpt_oss,
        neutral={"rms_norm_eps": (1e-5,), "attention_bias": (True,), "tie_word_embeddings": (False,),
                 "swiglu_alpha": (SWIGLU_ALPHA,), "swiglu_limit": (SWIGLU_LIMIT,)},
        layer_types=LAYER_TYPES,
        mxfp4=True,
    ),
}
# fmt: on
