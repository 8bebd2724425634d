"""Alibaba's Qwen families."""

from collections.abc import Callable
from typing import Any

from bridge.models.experts import Experts
from bridge.models.families.family import Config, Family, Nested, attention, dense, experts
from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.layers import LayerSpec
from bridge.models.mlp import DenseMLP


def _qwen2(config: Config, number: int) -> LayerSpec:
    return LayerSpec(mixer=attention(config, qkv_bias=True), mlp=dense(config), rope=config["rope"])


def _qwen3(config: Config, number: int) -> LayerSpec:
    bias = config.get("attention_bias", False)
    mixer = attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return LayerSpec(mixer=mixer, mlp=dense(config), rope=config["rope"])


def _is_sparse(config: Config, number: int) -> bool:
    return (number + 1) % config["decoder_sparse_step"] == 0 and number not in config["mlp_only_layers"]


def _qwen3_moe(config: Config, number: int) -> LayerSpec:
    layer = _qwen3(config, number)
    if not _is_sparse(config, number):
        return layer
    mlp = experts(config, "num_experts", "moe_intermediate_size", normalise=config["norm_topk_prob"])
    return layer.model_copy(update={"mlp": mlp})


def _hybrid(config: Config, number: int, mlp: DenseMLP | Experts, grouped_projections: bool = False) -> LayerSpec:
    """Make a layer of a model that has Gated DeltaNet in most layers, and gated attention in the others."""
    if "layer_types" in config:
        attends = config["layer_types"][number] == "full_attention"
    else:
        attends = (number + 1) % config["full_attention_interval"] == 0
    if attends:
        return LayerSpec(mixer=attention(config, qk_norm=True, output_gate=True), mlp=mlp, rope=config["rope"])
    return LayerSpec(mixer=GatedDeltaNet(**config, grouped_projections=grouped_projections), mlp=mlp)


def _with_shared_expert(config: Config) -> DenseMLP | Experts:
    options = {"normalise": config["norm_topk_prob"], "gated_shared_size": config["shared_expert_intermediate_size"]}
    return experts(config, "num_experts", "moe_intermediate_size", **options)


def _qwen3_5(config: Config, number: int) -> LayerSpec:
    return _hybrid(config, number, dense(config))


def _qwen3_5_moe(config: Config, number: int) -> LayerSpec:
    return _hybrid(config, number, _with_shared_expert(config))


def _qwen3_next(config: Config, number: int) -> LayerSpec:
    mlp = _with_shared_expert(config) if _is_sparse(config, number) else dense(config)
    return _hybrid(config, number, mlp, grouped_projections=True)


def _hybrid_family(model_class: str, layer: Callable[[Config, int], LayerSpec], **own_defaults: Any) -> Family:
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    }
    # Each of these is read by only one of vLLM and transformers.
    neutral = dict.fromkeys(("attention_bias", "qkv_bias", "layer_scale", "linear_allow_neg_eigval"), (False,))
    return Family(
        model_class,
        defaults | own_defaults,
        layer,
        neutral=neutral | {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")},
        rope={"partial_rotary_factor": 0.25},
        layer_types=("linear_attention", "full_attention"),
        model=lambda config: {"zero_centered_norms": True},
    )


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
    "qwen3_next": _hybrid_family(
        "Qwen3NextForCausalLM", _qwen3_next,
        num_experts=512, num_experts_per_tok=10, decoder_sparse_step=1, mlp_only_layers=[],
    ),
    "qwen3_5": Nested("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_text": _hybrid_family("Qwen3_5ForCausalLM", _qwen3_5, num_key_value_heads=4),
    "qwen3_5_moe": Nested("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "qwen3_5_moe_text": _hybrid_family("Qwen3_5MoeForCausalLM", _qwen3_5_moe, num_experts=256, num_experts_per_tok=8),
}
# fmt: on
