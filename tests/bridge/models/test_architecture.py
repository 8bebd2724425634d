import pytest
import torch
import transformers

from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.families import FAMILIES
from bridge.models.families.family import Family
from bridge.models.names import model_parameters

MINIMAL = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 512,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
# The fields whose defaults in transformers make no model that runs.
NEEDED = {
    "deepseek_v3": {"num_key_value_heads": 32, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "glm4_moe_lite": {"num_key_value_heads": 32, "first_k_dense_replace": 1},
}


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if isinstance(row, Family)])
def test_a_field_left_out_has_the_default_of_transformers(family):
    config = MINIMAL | NEEDED.get(family, {}) | {"model_type": family, "num_hidden_layers": 4}
    in_transformers = config | {"model_type": "qwen2"} if family == "mimo" else config  # MiMo's config extends Qwen2's.
    ours, theirs = read_architecture(config), transformers.AutoConfig.for_model(**in_transformers)
    for field in ("max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"):
        assert getattr(ours, field) == getattr(theirs, field)
    first = ours.attention_specs[0]
    sizes = theirs.per_layer_config[0]
    assert first.key_heads == sizes.num_key_value_heads
    assert first.key_width == (getattr(sizes, "qk_head_dim", None) or getattr(sizes, "head_dim", None) or 16)
    ropes = [
        theirs.rope_parameters.get(name, theirs.rope_parameters)
        for name in getattr(theirs, "layer_types", None) or [""]
    ]
    assert {layer.rope.rope_theta for layer in ours.layers if layer.rope} == {rope["rope_theta"] for rope in ropes}
    assert ours == read_architecture(theirs.to_dict())


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*gpt2.*llama, .*qwen2, qwen3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "^The model's config has rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope'"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "^The model's config lacks factor"),
        ({"model_type": "mixtral", "sliding_window": 4096}, "sliding_window"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "cannot choose 9 of 8 experts"),
        ({"model_type": "glm4_moe", "n_group": 3}, "1 of 3 groups"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 0}, "experts"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8 with a weight_block_size"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(fields, named):
    with pytest.raises(UserError, match=named):
        read_architecture(MINIMAL | fields)


def test_each_layer_has_the_mlp_that_transformers_gives_it():
    config = MINIMAL | {"model_type": "qwen3_moe", "num_hidden_layers": 9, "decoder_sparse_step": 2}
    config |= {"mlp_only_layers": [3], "num_experts": 8, "moe_intermediate_size": 8}
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    sparse = tuple(number for number, layer in enumerate(theirs.layers) if hasattr(layer.mlp, "experts"))
    assert read_architecture(config).sparse_layers == sparse == (1, 5, 7)


def test_the_summary_has_the_fields_that_servers_of_other_releases_compare():
    summary = read_architecture(MINIMAL | {"model_type": "mixtral"}).summary()
    sizes = {"num_hidden_layers": 2, "intermediate_size": 64, "num_attention_heads": 32, "num_key_value_heads": 8}
    features = dict.fromkeys(["qkv_bias", "output_bias", "mlp_bias", "qk_norm", "output_norms", "fused_mlp"], False)
    assert summary.items() >= (sizes | features | {"head_dim": 16}).items()
    assert summary["experts"].items() >= {"count": 8, "per_token": 2, "size": 64, "layers": (0, 1)}.items()
    assert summary["rope"]["rope_theta"] == 1e6


def test_the_summary_lists_a_field_by_layer_if_the_layers_disagree():
    model = read_architecture(MINIMAL)
    windowed = model.layers[0].model_copy(update={"window": 7})
    assert model.model_copy(update={"layers": (windowed, model.layers[1])}).summary()["window"] == [7, None]


def test_a_parameter_that_has_two_shapes_is_stacked_twice():
    model = read_architecture(MINIMAL)
    wider = read_architecture(MINIMAL | {"intermediate_size": 128}).layers[0]
    parameters = model_parameters(model.model_copy(update={"layers": (model.layers[0], wider, model.layers[0])}))
    assert {each.name: (each.layers, each.shape) for each in parameters if "gate" in each.name} == {
        "layers.gate.weight": ((0, 2), (2, 64, 512)),
        "layers_2.gate.weight": ((1,), (1, 128, 512)),
    }


def test_the_unused_window_of_qwen_configs_is_accepted():
    config = MINIMAL | {"model_type": "qwen2"}
    assert read_architecture(config | {"sliding_window": 4096, "use_sliding_window": False}) == read_architecture(
        config
    )
