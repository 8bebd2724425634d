"""The configs of Qwen3.5 and Qwen3-Next, as the hub has them."""

import math

import pytest
import torch
import transformers

from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from bridge.hf.fp8 import quantized_parameters
from bridge.models.architecture import read_architecture
from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.names import model_parameters, published_dtype

ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
TEXT = {name: value for name, value in PUBLISHED["Qwen3.5-35B-A3B"].items() if value is not None} | {
    "attn_output_gate": True,
    "attention_bias": False,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "full_attention_interval": 4,
    "rope_parameters": ROPE | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
def test_a_published_size_has_the_layers_and_parameters_of_transformers(family):
    config = TEXT | {
        "model_type": family,
        "rope_parameters": ROPE if family == "qwen3_next" else TEXT["rope_parameters"],
    }
    ours = read_architecture(config)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    recurrent = [hasattr(layer, "linear_attn") for layer in theirs.model.layers]
    assert [isinstance(layer.mixer, GatedDeltaNet) for layer in ours.layers] == recurrent
    assert sum(math.prod(parameter.shape) for parameter in model_parameters(ours)) == theirs.num_parameters() > 34e9


def test_fp8_and_bfloat16_spare_what_vllm_keeps_wider():
    model = read_architecture(TEXT)
    quantized = {each.pattern.split(".")[-2] for each in quantized_parameters(model) if "linear_attn" in each.pattern}
    assert quantized == {"in_proj_qkv", "in_proj_z", "out_proj"}
    [wide] = (each for each in model_parameters(model) if published_dtype(each.name, "bfloat16") == "float32")
    assert wide.tensor((0,)) == "model.layers.0.linear_attn.A_log"
    assert published_dtype(wide.tensor((0,)), "bfloat16") == "float32"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval"),
        ({"attention_bias": True}, "attention_bias"),
        ({"linear_num_value_heads": 24}, "linear_num_key_heads must divide linear_num_value_heads"),
        ({"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ({"layer_types": ["sliding_attention"] * 40}, "sliding_attention"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused_by_name(fields, named):
    with pytest.raises(UserError, match=named):
        read_architecture(TEXT | fields)


def test_fp8_is_refused_only_where_vllm_would_cut_a_block_between_queries_and_keys():
    narrow = TEXT | {"linear_num_key_heads": 2, "linear_key_head_dim": 32}
    with pytest.raises(UserError, match="linear_key_head_dim is 64, which is not a multiple of 128"):
        quantized_parameters(read_architecture(narrow))

    def quantized_modules(fields):
        return {each.pattern.split(".")[-2] for each in quantized_parameters(read_architecture(narrow | fields))}

    assert "in_proj_qkvz" in quantized_modules({"model_type": "qwen3_next", "rope_parameters": ROPE})
    assert "in_proj_qkv" not in quantized_modules({"linear_key_head_dim": 16})
