"""What `algorithm.mtp_weight` and `server.speculative_tokens` refuse, and what they add to the memory plans."""

import shutil

import pytest
from pydantic import ValidationError

from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.multi_token import with_multi_token as marked
from bridge.models.names import model_parameters, tensor_shapes
from tandem.config import RunConfig
from tandem.inputs.model import read_model
from tandem.launch.memory_needs import server_needs, trainer_needs
from tests.support import models
from tests.support.towers import tensors

TRAINS = {"algorithm": {"mtp_weight": 0.2}}
DRAFTS = {"server": {"speculative_tokens": 2}}
# The config of XiaomiMiMo/MiMo-7B-RL.
MIMO_7B = {
    **{"architectures": ["MiMoForCausalLM"], "model_type": "mimo", "attention_bias": True, "hidden_act": "silu"},
    **{"head_dim": 128, "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 151680, "rms_norm_eps": 1e-5},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 36, "num_nextn_predict_layers": 1},
    **{"max_position_embeddings": 32768, "rope_theta": 640000, "tie_word_embeddings": False, "use_mrope": False},
    **{"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 36},
}


def configure(model, **sections):
    return RunConfig(run_dir="run", model={"path": str(model)}, **sections)


def test_the_published_mimo_has_sixteen_tensors_in_its_layer():
    without, trained = (tensor_shapes(model_parameters(read_architecture(c))) for c in (MIMO_7B, marked(MIMO_7B)))
    assert len(trained) - len(without) == 16
    assert trained["model.mtp_layers.0.input_proj.weight"] == (4096, 8192)
    assert trained["model.mtp_layers.0.self_attn.k_proj.bias"] == (1024,)


@pytest.mark.parametrize(("sections", "setting"), [(TRAINS, "mtp_weight"), (DRAFTS, "speculative_tokens")])
def test_a_family_without_the_layer_is_refused(tiny, sections, setting):
    with pytest.raises(UserError, match=f"{setting} cannot be used with .* A llama model has no multi-token layer"):
        read_model(configure(tiny(), **sections))


@pytest.mark.parametrize("count", [0, 2])
def test_a_config_with_another_number_of_layers_is_refused(with_multi_token, tmp_path, count):
    folder = shutil.copytree(with_multi_token("mimo"), tmp_path / "model")
    models.edit_config(folder, num_nextn_predict_layers=count)
    with pytest.raises(UserError, match=f"has {count} multi-token layers"):
        read_model(configure(folder, **TRAINS))


def test_a_folder_without_the_layers_tensors_is_refused(tiny):
    with pytest.raises(UserError, match="has no tensors of a multi-token layer"):
        read_model(configure(tiny("qwen3.5-text"), **TRAINS)).trained_folder.checked_parameters()


def test_lora_can_draft_but_cannot_train_the_layer(with_multi_token):
    read_model(configure(with_multi_token("mimo"), lora={"rank": 2}, **DRAFTS))
    with pytest.raises(UserError, match="cannot be used with LoRA"):
        read_model(configure(with_multi_token("mimo"), lora={"rank": 2}, **TRAINS))


def test_two_ways_of_speculating_are_refused():
    with pytest.raises(ValidationError, match="either speculative_tokens or a speculative_config"):
        configure("model", server={"speculative_tokens": 1, "engine_args": {"speculative_config": {}}})


def test_the_memory_plans_count_the_layer(with_multi_token):
    folder = with_multi_token("mimo")
    values = sum(each.numel() for name, each in tensors(folder).items() if "mtp_layers" in name)
    plain, trains, drafts = (configure(folder, **sections) for sections in ({}, TRAINS, DRAFTS))
    (state, row), (more_state, larger_row) = (trainer_needs(config, 1).values() for config in (plain, trains))
    assert more_state - state == values * 4 * 5  # The weights, Adam's two moments and two gradients.
    assert larger_row > row
    server, drafting = (server_needs(config, config.server, updates=True) for config in (plain, drafts))
    assert drafting.weights - server.weights == values * 2
    assert drafting.cache == server.cache * 3 // 2
