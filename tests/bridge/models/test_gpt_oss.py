import math

import pytest
import torch
import transformers

from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.names import model_parameters, tensor_shapes
from tests.support.gpt_oss import MXFP4

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
# The config of openai/gpt-oss-20b.
PUBLISHED = {
    "architectures": ["GptOssForCausalLM"],
    "attention_bias": True,
    "attention_dropout": 0.0,
    "experts_per_token": 4,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 2880,
    "initial_context_length": 4096,
    "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "max_position_embeddings": 131072,
    "model_type": "gpt_oss",
    "num_attention_heads": 64,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "quantization_config": MXFP4,
    "rms_norm_eps": 1e-05,
    "rope_scaling": YARN | BETAS,
    "rope_theta": 150000,
    "router_aux_loss_coef": 0.9,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
}


def test_the_published_config_gives_the_tensors_of_transformers():
    model = read_architecture(PUBLISHED)
    config = transformers.AutoConfig.for_model(**PUBLISHED | {"rope_scaling": YARN | BETAS})
    with torch.device("meta"):
        theirs = transformers.GptOssForCausalLM(config)
    shapes = tensor_shapes(model_parameters(model))
    assert shapes == {name: tuple(tensor.shape) for name, tensor in theirs.state_dict().items()}
    assert sum(map(math.prod, shapes.values())) == pytest.approx(20.91e9, rel=1e-3)
    assert [layer.window for layer in model.layers] == [layer.self_attn.sliding_window for layer in theirs.model.layers]
    assert {(layer.rope.truncate, layer.rope.rope_theta) for layer in model.layers} == {(False, 150000)}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"swiglu_limit": 10.0}, "swiglu_limit"),
        ({"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"rms_norm_eps": 1e-6}, "rms_norm_eps"),
        ({"attention_bias": False}, "attention_bias"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"layer_types": ["full_attention"] * 24}, "sliding_attention for layer 0 in layer_types"),
        ({"rope_scaling": {"rope_type": "default"}}, "only with yarn"),
        ({"rope_scaling": YARN | BETAS | {"attention_factor": 1.0}}, "attention_factor"),
        ({"rope_scaling": YARN}, "lacks the RoPE parameter beta_fast"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "Supported: mxfp4"),
    ],
)
def test_what_vllm_would_compute_otherwise_is_refused_by_name(fields, named):
    with pytest.raises(UserError, match=named):
        read_architecture(PUBLISHED | fields)
