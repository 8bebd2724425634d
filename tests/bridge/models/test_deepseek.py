"""The configs are those on the hub, without the fields that only generation or pretraining reads."""

import pytest
import torch
import transformers

from bridge.errors import UserError
from bridge.hf.fp8 import quantized_parameters
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules, model_parameters, tensor_shapes

# fmt: off
MOONLIGHT = {
    "architectures": ["DeepseekV3ForCausalLM"], "attention_bias": False, "ep_size": 1,
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "first_k_dense_replace": 1, "hidden_act": "silu", "hidden_size": 2048, "intermediate_size": 11264,
    "kv_lora_rank": 512, "max_position_embeddings": 8192, "model_type": "deepseek_v3", "moe_intermediate_size": 1408,
    "moe_layer_freq": 1, "n_group": 1, "n_routed_experts": 64, "n_shared_experts": 2, "norm_topk_prob": True,
    "num_attention_heads": 16, "num_experts_per_tok": 6, "num_hidden_layers": 27, "num_key_value_heads": 16,
    "num_nextn_predict_layers": 0, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "rms_norm_eps": 1e-05, "rope_theta": 50000.0, "routed_scaling_factor": 2.446, "scoring_func": "sigmoid",
    "tie_word_embeddings": False, "topk_group": 1, "topk_method": "noaux_tc", "v_head_dim": 128, "vocab_size": 163840,
}
YARN = {
    "beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096, "type": "yarn",
}
DEEPSEEK_V3 = MOONLIGHT | {
    "first_k_dense_replace": 3, "hidden_size": 7168, "intermediate_size": 18432, "max_position_embeddings": 163840,
    "moe_intermediate_size": 2048, "n_group": 8, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_attention_heads": 128, "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_key_value_heads": 128,
    "num_nextn_predict_layers": 1, "q_lora_rank": 1536, "rms_norm_eps": 1e-06, "rope_scaling": YARN,
    "rope_theta": 10000, "routed_scaling_factor": 2.5, "topk_group": 4, "vocab_size": 129280,
    "quantization_config": {
        "activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128],
    },
}
GLM_FLASH = {
    "architectures": ["Glm4MoeLiteForCausalLM"], "attention_bias": False, "hidden_act": "silu", "hidden_size": 2048,
    "intermediate_size": 10240, "max_position_embeddings": 202752, "model_type": "glm4_moe_lite",
    "moe_intermediate_size": 1536, "topk_method": "noaux_tc", "norm_topk_prob": True, "num_attention_heads": 20,
    "n_group": 1, "topk_group": 1, "n_routed_experts": 64, "n_shared_experts": 1, "routed_scaling_factor": 1.8,
    "num_experts_per_tok": 4, "first_k_dense_replace": 1, "num_hidden_layers": 47, "num_key_value_heads": 20,
    "num_nextn_predict_layers": 1, "partial_rotary_factor": 1.0, "rms_norm_eps": 1e-05, "rope_scaling": None,
    "rope_theta": 1000000, "tie_word_embeddings": False, "q_lora_rank": 768, "kv_lora_rank": 512,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "vocab_size": 154880,
}
# fmt: on


def without(config, field):
    return {key: value for key, value in config.items() if key != field}


@pytest.mark.parametrize("config", [MOONLIGHT, DEEPSEEK_V3, GLM_FLASH], ids=["moonlight", "deepseek", "glm"])
def test_a_published_config_has_the_tensors_and_the_scale_that_transformers_gives_it(config):
    config = config | {"num_hidden_layers": 4, "num_nextn_predict_layers": 0}
    ours = read_architecture(config)
    with torch.device("meta"):
        plain = without(without(config, "auto_map"), "quantization_config")
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**plain))

    def outside_experts(shapes):
        return {name: tuple(shape) for name, shape in shapes.items() if ".experts." not in name}

    expected = {name: tensor.shape for name, tensor in theirs.state_dict().items()}
    assert outside_experts(tensor_shapes(model_parameters(ours))) == outside_experts(expected)
    assert (ours.experts.count, config["hidden_size"], ours.experts.size) == expected[
        "model.layers.3.mlp.experts.down_proj"
    ]
    [spec] = ours.attention_specs
    assert spec.scale == pytest.approx(theirs.model.layers[0].self_attn.scaling)
    assert ours == read_architecture(theirs.config.to_dict())


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (without(MOONLIGHT, "scoring_func"), "lacks scoring_func, which vLLM needs. Set it to 'sigmoid'"),
        (without(MOONLIGHT, "topk_method"), "lacks topk_method"),
        (MOONLIGHT | {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
        (MOONLIGHT | {"topk_method": "greedy"}, "topk_method = 'greedy'"),
        (MOONLIGHT | {"rope_interleave": False}, "rope_interleave = False"),
        (MOONLIGHT | {"attention_bias": True}, "attention_bias"),
        (MOONLIGHT | {"moe_layer_freq": 2}, "moe_layer_freq"),
        (MOONLIGHT | {"index_topk": 2048}, "index_topk"),
        (MOONLIGHT | {"qk_rope_head_dim": 63}, "qk_rope_head_dim"),
        (MOONLIGHT | {"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor = 1.0"),
        (MOONLIGHT | {"rope_scaling": YARN | {"truncate": False}}, "truncate = False"),
        (without(GLM_FLASH, "first_k_dense_replace"), "lacks first_k_dense_replace, which vLLM needs. Set it to 1"),
        (GLM_FLASH | {"first_k_dense_replace": 2}, "mlp_layer_types"),
        (GLM_FLASH | {"mlp_layer_types": ["sparse"] * 47}, "mlp_layer_types"),
        (GLM_FLASH | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_config_that_vllm_would_compute_otherwise_is_refused_by_name(config, named):
    with pytest.raises(UserError, match=named):
        read_architecture(config)


def test_adapters_and_fp8_leave_out_the_matrix_that_vllm_folds_into_its_decoding():
    moonlight, glm = read_architecture(MOONLIGHT), read_architecture(GLM_FLASH)
    assert set(adapted_modules(moonlight)) == {"q_proj", "kv_a_proj_with_mqa", "o_proj"}
    assert set(adapted_modules(glm)) == {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"}
    quantized = {each.pattern.split(".")[-2] for each in quantized_parameters(glm) if ".self_attn." in each.pattern}
    assert quantized == {"q_b_proj", "o_proj"}
