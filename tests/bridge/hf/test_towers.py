"""A model with a vision tower trains as its language model, and comes out whole."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from bridge.convert.folders import convert
from bridge.errors import UserError
from bridge.hf.adapter import Adapter, peft_config, write_adapter
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules, adapter_parameters, tensor_shapes
from tandem.commands.check import check
from tandem.config import load_config
from tests.bridge.convert.test_exports import bits, config_of
from tests.support import adapters, models, towers
from tests.support.processes import write_project
from tests.support.tiers import repeat
from tests.support.towers import tensors

LAYERS = "model.language_model.layers"
VARIANTS = ["qwen3.5-moe", "gemma3", repeat("qwen3.5-text"), repeat("gemma4"), repeat("gemma4-shared-kv")]


@pytest.fixture(scope="module")
def nested(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("towers")
    return lambda name: root / name if (root / name).exists() else towers.with_tower(tiny(name), root / name)


def round_trip(model, folder, **options):
    convert(str(model), folder / "checkpoint")
    convert(str(folder / "checkpoint"), folder / "export", **options)
    return folder / "export"


def rewritten(model, folder, weights):
    shutil.copytree(model, folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def sees(model):
    """Gemma 3's logits after an image."""
    pixels = torch.linspace(-1, 1, 3 * 8 * 8).reshape(1, 3, 8, 8)
    with torch.no_grad():
        return model(input_ids=torch.tensor([[0, 60, 60, 60, 60, 7]]), pixel_values=pixels).logits


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_language_model_is_read_as_the_text_model_that_it_wraps(tiny, nested, variant):
    whole, text = ModelFolder(nested(variant)), ModelFolder(tiny(variant))
    pairs = zip(whole.checked_parameters(), text.checked_parameters(), strict=True)
    assert read_architecture(whole.config).summary() == read_architecture(text.config).summary()
    for ours, theirs in pairs:
        for name, text_name in zip(ours.tensors, theirs.tensors, strict=True):
            np.testing.assert_array_equal(whole.read(name), text.read(text_name).astype(whole.dtype(name)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_round_trip_keeps_every_tensor_and_file(nested, tmp_path, variant):
    model, export = nested(variant), round_trip(nested(variant), tmp_path)
    assert bits(tensors(export)) == bits(tensors(model))
    assert {name: (export / name).read_text() for name in towers.PROCESSOR} == towers.PROCESSOR
    before, after = config_of(model), config_of(export)
    assert after["vision_config"] == before["vision_config"]
    assert after["text_config"].items() >= before["text_config"].items()
    assert adapters.distance(towers.reference(export), towers.reference(model)) == 0


@pytest.mark.matrix
def test_gemma3_under_the_names_that_it_has_in_memory_keeps_those_and_still_sees(nested, tmp_path):
    original = transformers.AutoModelForImageTextToText.from_pretrained(nested("gemma3"))
    original.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    in_memory = {name: each.clone() for name, each in original.state_dict().items()}
    assert {"lm_head.weight", f"{LAYERS}.0.mlp.up_proj.weight"} <= in_memory.keys() - tensors(nested("gemma3")).keys()
    model = rewritten(nested("gemma3"), tmp_path / "model", in_memory)
    export = round_trip(model, tmp_path)
    assert bits(tensors(export)) == bits(in_memory)
    assert torch.equal(sees(towers.reference(export)), sees(towers.reference(model)))


def test_a_wider_export_says_so_in_both_configs(nested, tmp_path):
    config = config_of(round_trip(nested("gemma3"), tmp_path, dtype="float32"))
    assert config["dtype"] == config["text_config"]["dtype"] == "float32"


def test_fused_and_separate_experts_may_share_a_checkpoint(nested, tmp_path):
    model = nested("qwen3.5-moe")
    in_memory = transformers.AutoModelForImageTextToText.from_pretrained(model).state_dict()
    fused = {name: each for name, each in in_memory.items() if name.startswith(f"{LAYERS}.1.mlp.experts.")}
    assert [each.ndim for each in fused.values()] == [3, 3]
    others = {name: each for name, each in tensors(model).items() if not name.startswith(f"{LAYERS}.1.mlp.experts.")}
    mixed = rewritten(model, tmp_path / "mixed", others | fused)
    assert bits(tensors(round_trip(mixed, tmp_path))) == bits(tensors(model))

    convert(str(tmp_path / "checkpoint"), tmp_path / "fused", fuse_experts=True)
    assert bits(tensors(tmp_path / "fused")).items() >= bits(fused).items()
    assert adapters.distance(towers.reference(tmp_path / "fused"), towers.reference(model)) == 0
    with pytest.raises(UserError, match=rf"has {LAYERS}.1.mlp.experts.* twice"):
        ModelFolder(rewritten(model, tmp_path / "twice", tensors(model) | fused)).checked_parameters()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model.language_model.norm.weight", "model.visual.norm.weight", "Missing: model.language_model.norm.weight"),
        (None, f"{LAYERS}.0.mlp.extra.weight", f"Unexpected: {LAYERS}.0.mlp.extra.weight"),
        (None, f"{LAYERS}.9.input_layernorm.weight", f"Unexpected: {LAYERS}.9."),
        (None, "model.layers.0.input_layernorm.weight", "Unexpected: model.layers.0."),
        (None, "lm_head.bias", "Unexpected: lm_head.bias"),
    ],
)
def test_a_wrong_tensor_of_the_language_model_is_an_error(nested, tmp_path, old, new, message):
    weights = tensors(nested("qwen3.5-moe"))
    weights[new] = weights.pop(old, torch.ones(128))
    with pytest.raises(UserError, match=message):
        ModelFolder(rewritten(nested("qwen3.5-moe"), tmp_path / "model", weights)).checked_parameters()


@pytest.mark.matrix
def test_gemma4_keeps_the_projections_that_its_last_layers_do_not_use(nested, tmp_path):
    model = nested("gemma4-shared-kv")
    unused = {f"{LAYERS}.6.self_attn.{module}.weight": torch.rand(4) for module in ("k_proj", "v_proj", "k_norm")}
    assert not unused.keys() & tensors(model).keys()
    model = rewritten(model, tmp_path / "model", tensors(model) | unused)
    assert bits(tensors(round_trip(model, tmp_path))) == bits(tensors(model))


def test_the_head_is_tied_where_the_config_leaves_that_to_the_familys_default(nested, tmp_path):
    model = shutil.copytree(nested("gemma3"), tmp_path / "model")
    text = {key: value for key, value in config_of(model)["text_config"].items() if key != "tie_word_embeddings"}
    models.edit_config(model, drop=["tie_word_embeddings"], text_config=text)
    assert ModelFolder(model).tied


@pytest.mark.parametrize("variant", VARIANTS)
def test_peft_loads_our_adapter_onto_the_language_model_alone_and_a_merge_agrees(nested, tmp_path, variant):
    model, random = nested(variant), np.random.default_rng(0)
    architecture = read_architecture(config_of(model))
    shapes = tensor_shapes(adapter_parameters(architecture, 2))
    factors = {name: 0.1 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    config = peft_config(str(model), 2, 4, adapted_modules(architecture), has_tower=True)
    write_adapter(tmp_path / "adapter", factors, Adapter(config, ""), {})
    adapted = peft.PeftModel.from_pretrained(towers.reference(model), tmp_path / "adapter")
    assert peft.get_peft_model_state_dict(adapted).keys() == factors.keys()
    convert(str(tmp_path / "adapter"), tmp_path / "merged", dtype="float32")
    assert adapters.distance(adapted, towers.reference(model)) > 0.1
    assert adapters.distance(adapted, towers.reference(tmp_path / "merged")) < 1e-3


@pytest.mark.matrix
def test_an_adapter_of_the_text_only_class_merges_into_the_whole_model(nested, tmp_path):
    options = {"target_modules": ["q_proj", "up_proj", "embed_tokens"]}
    adapted = adapters.write_adapter(tmp_path / "adapter", nested("qwen3.5-text"), **options)
    assert not any("language_model" in name for name in tensors(tmp_path / "adapter"))
    convert(str(tmp_path / "adapter"), tmp_path / "merged", dtype="float32")
    assert adapters.distance(adapted, towers.reference(tmp_path / "merged")) < 1e-3


def test_an_adapter_may_have_matrices_on_the_tower_only_if_they_change_nothing(nested, tmp_path):
    adapted = peft.get_peft_model(towers.reference(nested("gemma3")), peft.LoraConfig(target_modules=["q_proj"]))
    for part in ("language_model", "vision_tower"):
        for name, parameter in adapted.named_parameters():
            if part in name and "lora_B" in name:
                parameter.data.normal_(std=0.1)
        adapted.save_pretrained(tmp_path / part)
    convert(str(tmp_path / "language_model"), tmp_path / "merged", dtype="float32")
    assert adapters.distance(adapted, towers.reference(tmp_path / "merged")) < 1e-3
    with pytest.raises(UserError, match=r"changes model\.vision_tower.*outside the language model"):
        convert(str(tmp_path / "vision_tower"), tmp_path / "refused")


def test_in_fp8_every_matrix_that_is_not_quantized_is_listed(nested, tmp_path):
    export = round_trip(nested("qwen3.5-moe-blocks"), tmp_path, quantization="fp8")
    weights = tensors(export)
    listed = json.loads((export / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    matrices = {name.removesuffix(".weight"): each for name, each in weights.items() if name.endswith(".weight")}
    quantized = {name for name, each in matrices.items() if each.dtype == torch.float8_e4m3fn}
    plain = {name for name, each in matrices.items() if each.ndim == 2} - quantized
    assert quantized
    assert all(name.startswith(LAYERS) for name in quantized - set(listed))
    assert not quantized & set(listed)
    assert plain - set(listed) == {"model.language_model.embed_tokens"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "images": ["cat.png"]},
        {"prompt": [{"role": "user", "content": [{"type": "video", "video": "cat.mp4"}]}]},
    ],
)
def test_check_takes_the_model_with_text_tasks_and_refuses_one_with_media(nested, tmp_path, capsys, row):
    config = write_project(tmp_path, nested("qwen3.5-moe"))
    check(load_config(config, {}), None, "H100", 1)
    assert "qwen3_5_moe, a context of 512 tokens" in capsys.readouterr().out
    with (tmp_path / "tasks.jsonl").open("a") as tasks:
        tasks.write(json.dumps(row | {"label": 1}) + "\n")
    with pytest.raises(UserError, match=r"line 11.*(text only|only text)"):
        check(load_config(config, {}), None, "H100", 1)


@pytest.mark.matrix
@pytest.mark.parametrize("variant", ["qwen3.5-moe-blocks", "gemma4-blocks"])
def test_transformers_loads_the_whole_model_in_fp8(nested, tmp_path, variant):
    export = round_trip(nested(variant), tmp_path, quantization="fp8")
    widened = round_trip(export, tmp_path / "back")
    assert "quantization_config" not in config_of(widened)
    assert adapters.distance(towers.reference(export), towers.reference(widened)) < 1e-3
    assert adapters.distance(towers.reference(export), towers.reference(nested(variant))) > 1e-2
