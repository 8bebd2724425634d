"""Merging the adapters that PEFT writes, against the logits of PEFT's unmerged model."""

import shutil

import numpy as np
import peft
import pytest
from safetensors.numpy import load_file, save_file

from bridge.convert.folders import convert
from bridge.errors import UserError
from tests.support import models
from tests.support.adapters import PATTERNS, TOKENS, distance, edit_adapter, write_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT remarks on tied and saved embeddings.

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "all-linear": ("qwen2", {"target_modules": "all-linear"}),
    "rslora and patterns": ("llama", PATTERNS),
    "some layers": ("qwen3", {"layers_to_transform": [1]}),
    "a fused projection": ("glm4", {"target_modules": "all-linear"}),
    "a tied embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "a tied head": ("llama", {"target_modules": ["lm_head"]}),
    "kept tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "new tokens": ("llama", {"vocabulary": 72, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "biases": ("llama-biased", {"bias": "all"}),
    "experts": ("mixtral", EXPERTS | {"rank_pattern": {"gate_up_proj": 2}, "alpha_pattern": {"down_proj": 9}}),
    "all-linear with experts": ("qwen3-moe", {"target_modules": "all-linear"}),
}


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    write_adapter(folder, tiny())
    return folder


@pytest.fixture
def adapter(written, tmp_path):
    return shutil.copytree(written, tmp_path / "adapter")


@pytest.mark.parametrize("case", CASES)
def test_a_merged_model_gives_the_logits_of_peft(tiny, tmp_path, case):
    variant, options = CASES[case]
    adapted = write_adapter(tmp_path / "adapter", tiny(variant), **options)
    convert(str(tmp_path / "adapter"), tmp_path / "merged", dtype="float32", merge="")
    assert distance(models.reference(tmp_path / "merged"), adapted) < 2e-4
    before = models.logits(models.reference(tiny(variant)), TOKENS)
    assert abs(models.logits(adapted, TOKENS)[:, : models.VOCABULARY] - before).max() > 0.05


def test_a_base_that_has_moved_is_named_with_merge_and_the_adapters_template_is_kept(adapter, tiny, tmp_path):
    edit_adapter(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(UserError, match=r"gone, which does not exist\. Set --merge"):
        convert(str(adapter), tmp_path / "merged")
    convert(str(adapter), tmp_path / "merged", merge=str(tiny()))
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "{{ messages }}"
    assert (tmp_path / "merged/tokenizer.json").read_bytes() == (tiny() / "tokenizer.json").read_bytes()


def test_other_kinds_that_peft_writes_are_refused_by_name(tiny, tmp_path):
    kinds = {
        "IA3": peft.IA3Config(),
        "PROMPT_TUNING": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        "DoRA": peft.LoraConfig(use_dora=True),
        "pissa": peft.LoraConfig(init_lora_weights="pissa"),
    }
    for name, config in kinds.items():
        peft.get_peft_model(models.reference(tiny()), config).save_pretrained(tmp_path / "adapter")
        with pytest.raises(UserError, match=name):
            convert(str(tmp_path / "adapter"), tmp_path / "merged", merge="")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 8}, "the rank 8, but its matrices have 4"),
        ({"lora_alpha": float("inf")}, "a positive lora_alpha"),
        ({"lora_alpha": None}, "a positive lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"base_model_name_or_path": None}, "does not name its base"),
    ],
)
def test_a_wrong_config_is_refused(adapter, tmp_path, fields, message):
    edit_adapter(adapter, **fields)
    with pytest.raises(UserError, match=message):
        convert(str(adapter), tmp_path / "merged", merge="")


def test_tensors_that_cannot_be_merged_are_refused(adapter, tiny, tmp_path):
    file = adapter / "adapter_model.safetensors"
    tensors = load_file(file)
    with pytest.raises(UserError, match="does not fit its base"):
        convert(str(adapter), tmp_path / "merged", merge=str(tiny("qwen3")))
    first_a, first_b, *_ = sorted(tensors)
    for message, damaged in {
        r"does not have: score\.weight": tensors | {"base_model.model.score.weight": np.ones((1, 128), np.float32)},
        "but not .*lora_B": {name: array for name, array in tensors.items() if name != first_b},
        "not finite": tensors | {first_a: tensors[first_a] * np.nan},
    }.items():
        save_file(damaged, file)
        with pytest.raises(UserError, match=message):
            convert(str(adapter), tmp_path / "merged", merge="")
    file.unlink()
    with pytest.raises(UserError, match="reads only safetensors"):
        convert(str(adapter), tmp_path / "merged", merge="")
    assert not (tmp_path / "merged").exists()
