"""What a server keeps of the small files that a source sends."""

import json

import pytest
import transformers
from jinja2.exceptions import SecurityError

from bridge.errors import UserError
from bridge.hf.fp8 import config_for
from bridge.hf.model_folder import ModelFolder, read_companions, write_companions
from rollout.model_identity import describe
from rollout.server.fetching.allowed import allowed_files
from tests.support import models, towers
from tests.support.tiers import repeat


def edited(files, name, **fields):
    return files | {name: json.dumps(json.loads(files.get(name, "{}")) | fields).encode()}


def assert_nothing_is_lost(folder):
    files = read_companions(folder)
    kept = allowed_files(files)
    assert kept.keys() == files.keys()

    def public(table):
        return {k: public(v) if isinstance(v, dict) else v for k, v in table.items() if not k.startswith("_")}

    config = json.loads(kept["config.json"])
    assert config == public(ModelFolder(folder).config)
    assert describe("m", config, kept) == describe("m", ModelFolder(folder).config, files)


@pytest.mark.parametrize("variant", ["llama", *(repeat(name) for name in models.VARIANTS if name != "llama")])
def test_the_config_and_the_identity_of_each_family_stay_whole(tiny, variant):
    assert_nothing_is_lost(tiny(variant))


@pytest.mark.matrix
@pytest.mark.parametrize("kind", towers.OUTER)
def test_those_of_a_model_with_a_tower_stay_whole(tiny, tmp_path, kind):
    variant = next(name for name, (family, _) in models.VARIANTS.items() if family == kind)
    assert_nothing_is_lost(towers.with_tower(tiny(variant), tmp_path))


def test_the_scheme_of_fp8_stays_whole(tiny):
    config = config_for(ModelFolder(tiny("glm4-moe-blocks")).config, "fp8")
    kept = allowed_files(read_companions(tiny()) | {"config.json": json.dumps(config).encode()})
    assert json.loads(kept["config.json"]) == config


def test_a_list_of_unquantized_modules_is_never_dropped(tiny):
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["lm_head", "re:.*gate$"]}
    with pytest.raises(UserError, match="ignored_layers"):
        allowed_files(edited(read_companions(tiny()), "config.json", quantization_config=scheme))


@pytest.mark.parametrize(
    ("name", "fields"),
    [("config.json", {"moe_router_dtype": "float32"}), ("tokenizer_config.json", {"fix_mistral_regex": True})],
)
def test_keys_that_only_the_libraries_act_on_are_kept(tiny, name, fields):
    kept = allowed_files(edited(read_companions(tiny()), name, **fields))
    assert fields.items() <= json.loads(kept[name]).items()


def test_no_file_of_an_unknown_name_is_kept(tiny):
    names = ["../config.json", "/x", "modeling_x.py", "tokenization_x.py", "tokenizer.5.json", "params.json"]
    names += ["adapter_config.json", "model.safetensors.index.json", "additional_chat_templates/x.jinja"]
    files = read_companions(tiny())
    assert allowed_files(files | dict.fromkeys(names, b"{}")).keys() == files.keys()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("config.json", {"auto_map": {"AutoConfig": "elsewhere--code.Config"}}),
        ("config.json", {"speculators_config": {"verifier": {"name_or_path": "elsewhere"}}}),
        ("config.json", {"configuration_files": ["elsewhere.json"], "_name_or_path": "elsewhere"}),
        ("config.json", {"attn_implementation": "elsewhere/kernel", "a_later_key": ["elsewhere"]}),
        ("config.json", {"text_config": {"auto_map": {"AutoConfig": "elsewhere"}, "model_type": "elsewhere/x"}}),
        ("config.json", {"tokenizer_class": "elsewhere", "nested": [{"path": "elsewhere"}]}),
        ("tokenizer_config.json", {"auto_map": ["elsewhere", None], "tokenizer_class": "elsewhere"}),
        ("tokenizer_config.json", dict.fromkeys(("vocab", "merges_file", "gguf_file", "init_inputs"), "elsewhere")),
        ("tokenizer_config.json", {"fast_tokenizer_files": ["elsewhere"], "processor_class": "elsewhere"}),
        ("special_tokens_map.json", {"tokenizer_file": "elsewhere"}),
        ("processor_config.json", {"audio_tokenizer": {"audio_tokenizer_name_or_path": "elsewhere"}}),
        ("preprocessor_config.json", {"image_processor_type": "elsewhere", "repo_path": "elsewhere"}),
        ("generation_config.json", {"custom_generate": "elsewhere"}),
    ],
)
def test_nothing_that_names_code_a_path_or_a_repository_is_kept(tiny, name, fields):
    files = read_companions(tiny())
    kept = allowed_files(edited(files, name, **fields))
    assert b"elsewhere" not in kept[name]
    assert describe("m", json.loads(kept["config.json"]), kept) == describe("m", ModelFolder(tiny()).config, files)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("config.json", {"model_type": "timm_wrapper"}, "does not support"),
        ("config.json", {"architectures": ["module:Class"]}, "does not support"),
        ("config.json", {"num_hidden_layers": 10**9}, "the limit is 1024"),
        ("config.json", {"model_type": ["llama"]}, "config.json is damaged"),
        ("tokenizer.json", {"model": {"type": "BPE", "vocab": "path", "merges": "path"}}, "tokenizer.json is damaged"),
    ],
)
def test_files_that_describe_no_supported_model_are_refused(tiny, name, fields, message):
    with pytest.raises(UserError, match=message):
        allowed_files(edited(read_companions(tiny()), name, **fields))


@pytest.mark.parametrize("content", [b"[]", b"{", b"\xff", b"[" * 100_000], ids=["list", "cut", "binary", "deep"])
def test_a_file_that_is_no_json_object_is_named(tiny, content):
    with pytest.raises(UserError, match=r"tokenizer_config\.json is damaged"):
        allowed_files(read_companions(tiny()) | {"tokenizer_config.json": content})


def test_the_kept_tokenizer_works_as_before_and_its_template_runs_in_a_sandbox(tiny, tmp_path):
    write_companions(tmp_path, allowed_files(read_companions(tiny())))
    kept, original = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, tiny()))
    chat = [{"role": "user", "content": "a b 1"}]
    assert kept.apply_chat_template(chat) == original.apply_chat_template(chat)
    kept.chat_template = "{{ messages.__class__.__name__ }}"
    with pytest.raises(SecurityError):
        kept.apply_chat_template(chat)
