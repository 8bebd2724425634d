"""Xiaomi's MiMo, which has Qwen2's layers."""

from bridge.models.families.family import Config, Family, Nested, attention, dense
from bridge.models.layers import LayerSpec


def _mimo(config: Config, number: int) -> LayerSpec:
    return LayerSpec(mixer=attention(config, qkv_bias=True), mlp=dense(config), rope=config["rope"])


FAMILIES: dict[str, Family | Nested] = {
    "mimo": Family(
        "MiMoForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32},
        _mimo,
        neutral={"qk_norm": (False,)},  # vLLM reads it, and the model's own code does not.
    ),
}
