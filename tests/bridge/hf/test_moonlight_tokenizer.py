"""Moonlight's own tokenizer is a wrapper around tiktoken, so tiktoken gives the ids to expect."""

import shutil

import pytest
import tiktoken
import transformers

from bridge.convert.folders import convert
from bridge.errors import UserError
from bridge.hf.model_folder import read_companions
from bridge.hf.moonlight_tokenizer import PIECES
from rollout.data.prompts import load_tokenizer
from rollout.model_identity import describe
from rollout.settings import ModelSettings
from tests.support import moonlight

TEXTS = [
    "hello world",
    "helloWorld's HELLO 12345 hell",
    "a中中文a 中\n\n  x  \t\r\n",
    "<|im_user|>é Ǆ\u0301 🙂\x00\x7f\xad<|im_end|>[EOS]",
]
ORIGINAL = tiktoken.Encoding(
    "moonlight",
    pat_str="|".join(PIECES),
    mergeable_ranks={token: rank for rank, token in enumerate(moonlight.TOKENS)},
    special_tokens=moonlight.SPECIAL,
)


@pytest.fixture
def folder(tiny, tmp_path):
    return moonlight.with_own_code(shutil.copytree(tiny("deepseek-v3"), tmp_path / "moonlight"))


def assert_is_the_original(tokenizer):
    for text in TEXTS:
        assert tokenizer.encode(text) == ORIGINAL.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (moonlight.SPECIAL["[EOS]"], moonlight.SPECIAL["[PAD]"])
    assert tokenizer.chat_template == moonlight.TEMPLATE


def test_it_loads_without_the_models_code(folder):
    assert_is_the_original(load_tokenizer(folder, ModelSettings(path=str(folder))))


def test_an_export_has_a_standard_tokenizer_and_is_the_same_model_to_a_server(folder, tmp_path):
    convert(str(folder), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), export := tmp_path / "export")
    assert_is_the_original(transformers.AutoTokenizer.from_pretrained(export, trust_remote_code=False))
    config = transformers.AutoConfig.from_pretrained(export, trust_remote_code=False).to_dict()
    original, exported = (describe("", config, read_companions(each)) for each in (folder, export))
    assert original == exported
    assert moonlight.SPECIAL["[EOS]"] in original.stop_tokens


def test_a_damaged_vocabulary_is_reported(folder):
    (folder / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match=r"Cannot read tiktoken\.model"):
        read_companions(folder)
