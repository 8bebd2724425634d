"""Reads a HuggingFace config into the numbers that define a decoder, and refuses what Tandem would compute wrongly."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from bridge.errors import UserError

Config = Mapping[str, Any]


class Family(NamedTuple):
    model_class: str
    defaults: Config  # What transformers assumes for a field that config.json leaves out.
    features: Callable[[Config], dict[str, bool]]


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        {"max_position_embeddings": 2048},
        lambda config: {
            "qkv_bias": config.get("attention_bias", False),
            "output_bias": config.get("attention_bias", False),
            "mlp_bias": config.get("mlp_bias", False),
        },
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32},
        lambda config: {"qkv_bias": True},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
        lambda config: {
            "qkv_bias": config.get("attention_bias", False),
            "output_bias": config.get("attention_bias", False),
            "qk_norm": True,
        },
    ),
}

# Fields through which transformers or vLLM would compute something else, each with the values that change nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "logit_scale": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "quantization_config": (),
}

# For each type of RoPE, the parameters it needs and those it may have.
ROPE_PARAMETERS = {
    "default": ((), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor",), ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")),
}


class Rope(BaseModel, frozen=True):
    rope_type: str
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 1
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class Architecture(BaseModel, frozen=True):
    """Fields that HuggingFace has keep its names."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rope: Rope
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def rope_parameters(config: Config) -> dict[str, Any]:
    """transformers 4 spells RoPE as `rope_theta` and `rope_scaling`; 5 as `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta") or 10000.0)
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    return rope


def _refuse(field: str, value: Any, supported: str = "") -> UserError:
    hint = f" Supported: {supported}." if supported else ""
    return UserError(f"The model's config has {field} = {value!r}, which Tandem does not support.{hint}")


def _read_rope(config: Config) -> dict[str, Any]:
    rope = rope_parameters(config)
    if rope["rope_type"] not in ROPE_PARAMETERS:
        raise _refuse("rope_type", rope["rope_type"], ", ".join(ROPE_PARAMETERS))
    required, optional = ROPE_PARAMETERS[rope["rope_type"]]
    original = "original_max_position_embeddings"
    for key in rope.keys() - {"rope_type", "rope_theta", original, *required, *optional}:
        raise _refuse(f"the RoPE parameter {key}", rope[key])
    for key in set(required) - rope.keys():
        raise UserError(f"The model's config lacks {key}, which {rope['rope_type']} RoPE needs.")
    return rope | {original: config.get(original) or rope.get(original) or config["max_position_embeddings"]}


def _check_supported(config: Config, family: Family) -> None:
    if (config.get("architectures") or [family.model_class]) != [family.model_class]:
        raise _refuse("architectures", config["architectures"], family.model_class)
    for field, neutral in NEUTRAL_VALUES.items():
        if config.get(field) not in (None, *neutral):
            raise _refuse(field, config[field])
    for kind in set(config.get("layer_types") or ()) - {"full_attention"}:
        raise _refuse("layer_types", kind)
    # Qwen configs name a window that only `use_sliding_window` turns on. vLLM applies a Llama's as it stands.
    if config["model_type"] == "llama" and config.get("sliding_window"):
        raise _refuse("sliding_window", config["sliding_window"])


def read_architecture(config: Config) -> Architecture:
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        names = ", ".join(config.get("architectures") or ())
        raise _refuse(f"model_type{f' ({names})' if names else ''}", config.get("model_type"), ", ".join(FAMILIES))
    _check_supported(config, family)
    fields = {key: value for key, value in {**family.defaults, **config}.items() if value is not None}
    fields["rope"] = _read_rope(fields)
    hidden, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        fields = {"head_dim": hidden // heads, "num_key_value_heads": heads} | fields
    features = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm"), False) | family.features(fields)
    try:
        return Architecture.model_validate(fields | features)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"The model's config has a bad {problem['loc'][-1]}: {problem['msg']}.") from None
