"""Gives a model the files that Moonlight's folder has in place of a standard tokenizer."""

import base64
import json

from tests.support import models

AUTO_MAP = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"
MERGED = ["he", "ll", "llo", "hello", " w", "or", " wor", "ld", "oW", "12", "123", "34", "'s", "\n\n", "  ", "a中"]
TOKENS = [bytes([byte]) for byte in range(256)] + ["中".encode()[:2], "中".encode(), *map(str.encode, MERGED)]
# As in Moonlight, the ids of these tokens have gaps.
SPECIAL = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_user|>": 5, "[PAD]": 9, "[UNK]": 10}
SPECIAL = {name: len(TOKENS) + offset for name, offset in SPECIAL.items()}


def with_own_code(folder):
    for file in (*folder.glob("tokenizer*"), *folder.glob("chat_template*")):
        file.unlink()
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS))
    (folder / "tiktoken.model").write_text("".join(lines))
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": True}
    config = {
        "added_tokens_decoder": {number: {"content": name, **flags} for name, number in SPECIAL.items()},
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        **{f"{kind}_token": f"[{kind.upper()}]" for kind in ("bos", "eos", "pad", "unk")},
        "chat_template": TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for module in ("tokenization_moonshot", "configuration_deepseek", "modeling_deepseek"):
        (folder / f"{module}.py").write_text('raise SystemExit("The model\'s own code was run.")\n')
    models.edit_config(folder, auto_map=AUTO_MAP)
    return folder
