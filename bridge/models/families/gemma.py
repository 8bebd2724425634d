"""Google's Gemma families, whose layers alternate between a window and full attention."""

from typing import Any

from bridge.models.families.family import FULL, SLIDING, Config, Family, Nested, attention, unsupported, window
from bridge.models.layers import LayerSpec, NormNames
from bridge.models.mlp import DenseMLP
from bridge.models.per_layer_embeddings import PerLayerEmbedding

NORM_NAMES = NormNames("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
# The fields in which Gemma 4's `per_layer_config` may make a layer differ from the others.
PER_LAYER_FIELDS = ("head_dim", "num_key_value_heads")


def _layer_types(config: Config, period: int) -> list[str]:
    """Return each layer's type. Unless the config lists them, the last layer of each `period` has full attention."""
    if "layer_types" in config:
        return list(config["layer_types"])
    return [SLIDING if (number + 1) % period else FULL for number in range(config["num_hidden_layers"])]


def _layer(config: Config, layer_type: str, mlp_size: int, **mixer_options: Any) -> LayerSpec:
    bias = config.get("attention_bias", False)
    return LayerSpec(
        mixer=attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True, **mixer_options),
        mlp=DenseMLP(intermediate_size=mlp_size, activation="gelu_tanh"),
        rope=config["rope"][layer_type],
        window=window(config, layer_type),
        output_norms=True,
        norm_names=NORM_NAMES,
    )


def _model(config: Config) -> Config:
    return {"embedding_scale": config["hidden_size"] ** 0.5, "logit_cap": config.get("final_logit_softcapping")}


def _gemma3(config: Config, number: int) -> LayerSpec:
    layer_type = _layer_types(config, config["sliding_window_pattern"])[number]
    return _layer(
        config, layer_type, config["intermediate_size"], softmax_scale=config["query_pre_attn_scalar"] ** -0.5
    )


def _gemma3_ropes(config: Config) -> dict[str, Config]:
    """Collect each layer type's RoPE. In the spelling of transformers 4, `rope_scaling` is for full attention alone."""
    given = config.get("rope_parameters", {})
    if given.keys() - {FULL, SLIDING}:
        raise unsupported("rope_parameters", given, f"one set of parameters each for {FULL} and {SLIDING}")
    return {
        FULL: {"rope_theta": config["rope_theta"], **(given.get(FULL) or {}), **config.get("rope_scaling", {})},
        SLIDING: {"rope_theta": config["rope_local_base_freq"], **(given.get(SLIDING) or {})},
    }


def _gemma4_ropes(config: Config) -> dict[str, Config]:
    given = config["rope_parameters"]
    if not all("rope_theta" in given.get(layer_type, ()) for layer_type in (FULL, SLIDING)):
        raise unsupported("rope_parameters", given, f"parameters with a rope_theta each for {FULL} and {SLIDING}")
    return {FULL: given[FULL], SLIDING: given[SLIDING]}


def _gemma4_heads(config: Config, number: int, layer_type: str) -> Config:
    """Return the sizes in which this layer's heads differ, from transformers' spelling or else from the hub's."""
    if "per_layer_config" in config:
        by_number = {int(key): fields for key, fields in dict(config["per_layer_config"]).items()}
        own: Config = by_number.get(number, {})
        if set(own) - set(PER_LAYER_FIELDS):
            raise unsupported(f"per_layer_config[{number}]", own, ", ".join(PER_LAYER_FIELDS))
        return own
    if layer_type == SLIDING:
        return {}
    if config.get("attention_k_eq_v") and "num_global_key_value_heads" in config:
        return {"head_dim": config["global_head_dim"], "num_key_value_heads": config["num_global_key_value_heads"]}
    return {"head_dim": config["global_head_dim"]}


def _kv_sharing(layer_types: list[str], shared: int, number: int) -> str | None:
    """Give this layer's part in sharing: each of the last `shared` layers reuses the last earlier one of its type."""
    first_shared = len(layer_types) - shared
    own_type = layer_types[number]
    sources = [each for each in range(first_shared) if layer_types[each] == own_type]
    if shared < 0 or not sources:
        raise unsupported("num_kv_shared_layers", shared, "as many as leave one unshared layer of each type")
    if number >= first_shared:
        return "reuse"
    return "store" if number == sources[-1] and own_type in layer_types[first_shared:] else None


def _per_layer_embedding(config: Config) -> PerLayerEmbedding | None:
    if not config.get("hidden_size_per_layer_input"):
        return None
    rows = config["vocab_size_per_layer_input"]
    if rows < config["vocab_size"]:
        raise unsupported("vocab_size_per_layer_input", rows, "vocab_size or more")
    return PerLayerEmbedding(size=config["hidden_size_per_layer_input"], vocab_size=rows)


def _gemma4(config: Config, number: int) -> LayerSpec:
    # transformers gives the last layer full attention, whatever the config says.
    layer_types = [*_layer_types(config, period=6)[:-1], FULL]
    layer_type = layer_types[number]
    sharing = _kv_sharing(layer_types, config.get("num_kv_shared_layers", 0), number)
    is_double_wide = sharing == "reuse" and config.get("use_double_wide_mlp")
    layer = _layer(
        {**config, **_gemma4_heads(config, number, layer_type)},
        layer_type,
        config["intermediate_size"] * (2 if is_double_wide else 1),
        softmax_scale=1,
        value_norm=True,
        key_as_value=layer_type == FULL and config.get("attention_k_eq_v", False),
        kv_sharing=sharing,
    )
    return layer.model_copy(update={"per_layer_embedding": _per_layer_embedding(config), "output_scale": True})


# fmt: off
DEFAULTS = {
    "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "tie_word_embeddings": True,
}
GELU = {"hidden_activation": ("gelu_pytorch_tanh",)}

FAMILIES: dict[str, Family | Nested] = {
    "gemma3": Nested("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                    "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        _gemma3,
        neutral=GELU | {"use_bidirectional_attention": (False,)},
        any_value=("hidden_act", "final_logit_softcapping"),
        more_rope_types=("linear",),
        rope_by_layer_type=_gemma3_ropes,
        layer_types=(FULL, SLIDING),
        model=lambda config: {**_model(config), "zero_centered_norms": True},
    ),
    "gemma4": Nested("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512,
                    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
                    "rope_parameters": {SLIDING: {"rope_theta": 1e4}, FULL: {
                        "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}},
        _gemma4,
        neutral=GELU | {"use_bidirectional_attention": ("vision",), "enable_moe_block": (False,), "num_experts": (),
                        "rope_scaling": ()},
        any_value=("hidden_act", "final_logit_softcapping", "per_layer_config"),
        more_rope_types=("linear", "proportional"),
        rope_by_layer_type=_gemma4_ropes,
        layer_types=(FULL, SLIDING),
        model=_model,
    ),
}
# fmt: on
