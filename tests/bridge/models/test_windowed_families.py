"""The configs of Mistral, SmolLM3 and Gemma as the hub spells them, against the models that transformers builds."""

import copy

import numpy as np
import pytest
import torch
import transformers

from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.names import model_parameters, tensor_shapes
from rollout.model_identity import describe, difference
from tests.support.models import FULL, SLIDING
from trainer_jax.model.kinds.rope import rotation
from trainer_jax.model.layers import plan_scans

# fmt: off
MISTRAL = {
    "model_type": "mistral", "architectures": ["MistralForCausalLM"], "hidden_act": "silu", "hidden_size": 4096,
    "intermediate_size": 14336, "max_position_embeddings": 32768, "num_attention_heads": 32, "num_hidden_layers": 32,
    "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "vocab_size": 32000,
}
SMOLLM3 = {
    "model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "hidden_size": 2048, "intermediate_size": 11008,
    "layer_types": [FULL] * 36, "max_position_embeddings": 65536, "max_window_layers": 28, "no_rope_layer_interval": 4,
    "no_rope_layers": [1, 1, 1, 0] * 9, "num_attention_heads": 16, "num_hidden_layers": 36, "num_key_value_heads": 4,
    "rope_scaling": None, "rope_theta": 5e6, "sliding_window": None, "use_sliding_window": False, "vocab_size": 128256,
}
GEMMA3_1B = {
    "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "attn_logit_softcapping": None,
    "final_logit_softcapping": None, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 1152,
    "intermediate_size": 6912, "max_position_embeddings": 32768, "num_attention_heads": 4, "num_hidden_layers": 26,
    "num_key_value_heads": 1, "query_pre_attn_scalar": 256, "rope_local_base_freq": 10000, "rope_scaling": None,
    "rope_theta": 1000000, "sliding_window": 512, "sliding_window_pattern": 6, "vocab_size": 262144,
}
GEMMA3_4B = {  # It leaves out even the vocabulary and the heads.
    "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024,
}
GEMMA3_27B = GEMMA3_4B | {
    "head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32,
    "num_hidden_layers": 62, "num_key_value_heads": 16, "query_pre_attn_scalar": 168,
}
GEMMA4 = {
    "model_type": "gemma4_text", "enable_moe_block": False, "expert_intermediate_size": None, "num_experts": None,
    "final_logit_softcapping": 30.0, "global_head_dim": 512, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
    "vocab_size": 262144, "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
}
GEMMA4_E2B = GEMMA4 | {
    "attention_k_eq_v": False, "hidden_size": 1536, "hidden_size_per_layer_input": 256, "intermediate_size": 6144,
    "layer_types": ([SLIDING] * 4 + [FULL]) * 7, "num_attention_heads": 8, "num_global_key_value_heads": None,
    "num_hidden_layers": 35, "num_key_value_heads": 1, "num_kv_shared_layers": 20, "sliding_window": 512,
    "use_bidirectional_attention": None, "use_double_wide_mlp": True,
}
GEMMA4_31B = GEMMA4 | {
    "attention_k_eq_v": True, "hidden_size": 5376, "hidden_size_per_layer_input": 0, "intermediate_size": 21504,
    "layer_types": ([SLIDING] * 5 + [FULL]) * 10, "num_attention_heads": 32, "num_global_key_value_heads": 4,
    "num_hidden_layers": 60, "num_key_value_heads": 16, "num_kv_shared_layers": 0, "sliding_window": 1024,
    "use_bidirectional_attention": "vision", "use_double_wide_mlp": False,
}
# fmt: on
CONFIGS = {
    "mistral without the field": MISTRAL,
    "mistral without a window": MISTRAL | {"sliding_window": None, "head_dim": 64},
    "smollm3": SMOLLM3,
    "gemma3 1b": GEMMA3_1B,
    "gemma3 4b": GEMMA3_4B,
    "gemma3 27b": GEMMA3_27B,
    "gemma4 e2b": GEMMA4_E2B,
    "gemma4 31b": GEMMA4_31B,
    "llama with linear rope": MISTRAL
    | {"model_type": "llama", "architectures": None, "rope_scaling": {"type": "linear", "factor": 4.0}},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_tensors_windows_scales_and_rotations_are_those_of_transformers(name):
    ours = read_architecture(CONFIGS[name])
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name]))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    assert tensor_shapes(model_parameters(ours)) == shapes
    assert read_architecture(config.to_dict()) == ours

    rotary = type(theirs.model.rotary_emb)(config)
    for spec in dict.fromkeys(ours.layers):
        attention = theirs.model.layers[ours.layers.index(spec)].self_attn
        assert spec.window == getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        assert spec.mixer.kernel_spec(None).scale == attention.scaling
        assert bool(spec.rope) == getattr(attention, "use_rope", True)
        if spec.rope:
            layer_type = [attention.layer_type] if "gemma" in name else []
            _, sines = rotary(torch.zeros(1), torch.tensor([[700]]), *layer_type)
            found = rotation(spec.rope, spec.mixer.head_dim, np.array([[700]])).sin.ravel()
            np.testing.assert_allclose(np.tile(found, 2), sines.ravel(), atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "model_class", "text"),
    [("gemma3", "Gemma3ForConditionalGeneration", GEMMA3_4B), ("gemma4", "Gemma4ForConditionalGeneration", GEMMA4_E2B)],
)
def test_a_config_with_a_tower_has_the_layers_of_its_language_model(model_type, model_class, text):
    nested = read_architecture({"model_type": model_type, "architectures": [model_class], "text_config": text})
    assert nested.summary() == read_architecture(text).summary()


def test_mistral_has_its_window_only_in_the_layers_that_its_layer_types_name():
    model = read_architecture(MISTRAL | {"layer_types": [FULL, SLIDING] * 16, "sliding_window": 9})
    assert [layer.window for layer in model.layers] == [None, 9] * 16


def test_the_layers_of_the_largest_gemma_compile_as_one_period():
    assert [(scan.period, scan.repeats) for scan in plan_scans(read_architecture(GEMMA4_31B).layers, range(60))] == [
        (6, 10)
    ]


def test_a_server_caches_nothing_for_the_layers_that_reuse_keys_and_values():
    cached = [layer.mixer.cache_bytes(1, 1, 2) for layer in read_architecture(GEMMA4_E2B).layers]
    assert cached == [1024, 1024, 1024, 1024, 2048] * 3 + [0] * 20


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (MISTRAL | {"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        (MISTRAL | {"attention_bias": True}, "attention_bias"),
        (MISTRAL | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (MISTRAL | {"sliding_window": -1}, "window"),
        (SMOLLM3 | {"no_rope_layers": [1, 0]}, "lacks a field of its layers"),
        (SMOLLM3 | {"rope_scaling": {"rope_type": "proportional"}}, "rope_type = 'proportional'"),
        (GEMMA3_1B | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA3_1B | {"hidden_activation": "gelu"}, "hidden_activation"),
        (GEMMA3_1B | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3_1B | {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        (GEMMA3_1B | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (GEMMA4_31B | {"enable_moe_block": True}, "enable_moe_block"),
        (GEMMA4_31B | {"num_experts": 128}, "num_experts"),
        (GEMMA4_31B | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4_31B | {"per_layer_config": {"05": {"sliding_window": 9}}}, r"per_layer_config\[5\]"),
        (GEMMA4_31B | {"rope_parameters": {FULL: {"rope_theta": 1e4}}}, "rope_parameters"),
        (GEMMA4_E2B | {"num_kv_shared_layers": 31}, "num_kv_shared_layers = 31"),
        (GEMMA4_E2B | {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(config, named):
    with pytest.raises(UserError, match=named):
        read_architecture(config)


@pytest.mark.parametrize(
    ("config", "change", "named"),
    [
        (GEMMA3_1B, {"rope_local_base_freq": 5e3}, "rope_theta"),
        (GEMMA3_1B, {"sliding_window": 511}, "window"),
        (GEMMA3_1B, {"query_pre_attn_scalar": 128}, "softmax_scale"),
        (GEMMA4_31B, {"final_logit_softcapping": None}, "logit_cap"),
        (SMOLLM3, {"no_rope_layers": [1] * 36}, "rope_type"),
    ],
)
def test_a_server_differs_by_what_changes_its_samples_and_not_by_its_context_length(config, change, named):
    ours, changed = describe("ours", config, {}), describe("theirs", config | change, {})
    assert f"its {named} is" in difference(changed, ours)
    assert f"its {named} is" in difference(ours, changed)
    assert not difference(describe("shorter", config | {"max_position_embeddings": 4096}, {}), ours)
