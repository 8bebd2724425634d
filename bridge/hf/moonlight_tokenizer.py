"""Converts Moonlight's tokenizer to a tokenizer.json.

Its folder has only a tiktoken vocabulary and Python code that loads it, and Tandem never runs a model's own code.
"""

import base64
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from bridge.errors import UserError

VOCABULARY = "tiktoken.model"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
OWN_CLASS = b"tokenization_moonshot.TikTokenTokenizer"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How that class splits a text into the pieces that it encodes. The vocabulary does not say.
PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
# A byte-level vocabulary spells each of these bytes with a character from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + number for number, byte in enumerate(_UNPRINTABLE)}


def converted_files(folder: Path) -> dict[str, bytes]:
    """Return the tokenizer's files in the standard format, or nothing unless `folder` has Moonlight's tokenizer."""
    if (folder / TOKENIZER).exists() or not all((folder / name).exists() for name in (VOCABULARY, TOKENIZER_CONFIG)):
        return {}
    config = (folder / TOKENIZER_CONFIG).read_bytes()
    if OWN_CLASS not in config:
        return {}
    try:
        return dict(_convert((folder / VOCABULARY).read_bytes(), config))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {VOCABULARY} and {TOKENIZER_CONFIG} in {folder}: {error}") from None


@contextmanager
def with_standard_tokenizer(folder: Path) -> Iterator[Path]:
    """Yield `folder`, or if its tokenizer must be converted, a temporary one with that and links to the other files."""
    if not (converted := converted_files(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="tandem-model-") as scratch:
        for name, content in converted.items():
            Path(scratch, name).write_bytes(content)
        for file in folder.iterdir():
            if file.name not in converted:
                Path(scratch, file.name).symlink_to(file.absolute())
        yield Path(scratch)


@lru_cache(1)  # It takes a second or two, and a run reads its model's files several times.
def _convert(vocabulary: bytes, config_file: bytes) -> dict[str, bytes]:
    config = json.loads(config_file)
    ids = {}
    for line in filter(None, vocabulary.splitlines()):
        token, rank = line.split()
        ids[base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING)] = int(rank)
    bytes_to_text = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": "|".join(PIECES)}, "behavior": "Isolated", "invert": False}
    # A run is resumed only on the same bytes, so they must not depend on the version of a library.
    tokenizer = {
        "version": "1.0",
        "added_tokens": _added_tokens(config["added_tokens_decoder"], len(ids)),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes_to_text]},
        "decoder": bytes_to_text,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ids, "merges": _merges(ids)},
    }
    config.pop("auto_map", None)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {TOKENIZER: json.dumps(tokenizer).encode(), TOKENIZER_CONFIG: json.dumps(config, indent=2).encode()}


def _merges(ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """List each pair of tokens that forms a third. tiktoken first merges the pair whose result has the lowest id."""
    halves = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    pairs = [(left, right) for left, right in halves if left in ids and right in ids]
    return sorted(pairs, key=lambda pair: (ids[pair[0] + pair[1]], ids[pair[0]]))


def _added_tokens(named: Mapping[str, Any], first: int) -> list[dict[str, Any]]:
    """List the tokens from the id `first` on. The library numbers them in order, so ids without a name get one."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return [
        {"id": number, "content": f"<|reserved_token_{number}|>", **plain, **named.get(str(number), {})}
        for number in range(first, max(map(int, named)) + 1)
    ]
