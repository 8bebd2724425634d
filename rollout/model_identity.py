"""Describes a model by what determines its samples, and says how a server's model differs from the run's.

A server gets only weights from the trainer. Its architecture, tokenizer and stop tokens come from the folder that it
was started on. Without this check, a base model's server would accept the instruct model's weights, and then generate
past the end of each turn. The description leaves out what cannot change a sample: the chat template, the file
formats, and the context length.
"""

import json
import math
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder, write_companions
from bridge.models.architecture import read_architecture
from bridge.models.rope import Rope
from bridge.versions import Version
from rollout.v1.rollout_pb2 import ModelIdentity

# The digest of a larger model's weights reads evenly spaced rows of each matrix, with about this many values in all.
DIGESTED_VALUES = 2**26

# A model's small files by name, as `read_companions` returns them.
Files = Mapping[str, bytes]


def computation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a config that change what the model computes."""
    fields = read_architecture(config).summary()
    del fields["max_position_embeddings"]
    rope = fields.pop("rope")
    if isinstance(rope, list):  # The layers differ, and some may have no RoPE.
        by_layer = [_used_by(each) if each else {} for each in rope]
        return fields | {name: [each.get(name) for each in by_layer] for name in Rope.model_fields}
    return fields | _used_by(rope or {})


def _used_by(rope: dict[str, Any]) -> dict[str, Any]:
    """Blank the original context length in a RoPE that does not depend on it."""
    if rope.get("rope_type") in ("llama3", "yarn"):
        return rope
    return rope | {"original_max_position_embeddings": None}


def _json_in(files: Files, name: str) -> dict[str, Any]:
    try:
        content = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise UserError(f"The model's {name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"The model's {name} must hold a JSON object.")
    return content


def _vocabulary(files: Files) -> dict[str, int]:
    """Return each token's id, or nothing without a readable tokenizer. Any of three files may list added tokens."""
    if "tokenizer.json" not in files:
        return _converted_vocabulary(files) if {"tokenizer.model", "vocab.json"} & files.keys() else {}
    tokenizer = _json_in(files, "tokenizer.json")
    listed = tokenizer.get("model", {}).get("vocab", {})
    # A Unigram model lists each token with its score, in the order of the ids.
    vocabulary = listed if isinstance(listed, dict) else {token: id_ for id_, (token, _) in enumerate(listed)}
    configured = _json_in(files, "tokenizer_config.json").get("added_tokens_decoder") or {}
    added = _json_in(files, "added_tokens.json") | {token["content"]: int(id_) for id_, token in configured.items()}
    return added | vocabulary | {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}


def _converted_vocabulary(files: Files) -> dict[str, int]:
    """Return the vocabulary of a tokenizer that has no tokenizer.json, by letting transformers convert it."""
    from transformers import AutoTokenizer  # It takes seconds to import, and most models do not need it.

    with tempfile.TemporaryDirectory(prefix="tandem-tokenizer-") as folder:
        write_companions(Path(folder), files)
        try:
            return dict(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab())
        except Exception:  # A frozen model's tokenizer may need its own code, which vLLM can be allowed to run.
            return {}


def _stop_tokens(config: Mapping[str, Any], files: Files, vocabulary: Mapping[str, int]) -> list[int]:
    """Return the stop tokens as vLLM chooses them.

    They are the tokenizer's end token, plus `eos_token_id` from the generation config, or from the config without one.
    """
    generation = _json_in(files, "generation_config.json") if "generation_config.json" in files else config
    listed = generation.get("eos_token_id")
    if listed is None and generation is config:
        listed = (config.get("text_config") or {}).get("eos_token_id")
    tokens = {listed} if isinstance(listed, int) else set(listed or ())
    end = (_json_in(files, "special_tokens_map.json") | _json_in(files, "tokenizer_config.json")).get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    if isinstance(end, str) and end in vocabulary:
        tokens.add(vocabulary[end])
    return sorted(token for token in tokens if token >= 0)


def describe(name: str, config: Mapping[str, Any], files: Files) -> ModelIdentity:
    """Return a model's identity, without its weights' digest. The model need not be one that Tandem can train."""
    vocabulary = _vocabulary(files)
    identity = ModelIdentity(name=name, tokens=len(vocabulary), stop_tokens=_stop_tokens(config, files, vocabulary))
    if vocabulary:
        identity.tokenizer = xxh3_64_hexdigest(json.dumps(vocabulary, sort_keys=True).encode())
    with suppress(UserError):
        identity.architecture_json = json.dumps(computation(config))
    return identity


def digest_weights(model: ModelFolder) -> str:
    """Return a digest of the weights. It does not depend on how the files are split, or on widening their dtype."""
    shapes = model.shapes
    stride = max(1, math.ceil(sum(map(math.prod, shapes.values())) / DIGESTED_VALUES))
    digest = xxh3_64()
    for name, shape in sorted(shapes.items()):
        rows = (slice(None, None, stride),) if len(shape) > 1 else ()
        digest.update(model.read(name, rows).astype(np.float32).tobytes())
    return digest.hexdigest()


def difference(found: ModelIdentity, wanted: ModelIdentity) -> str:
    """Return a sentence on the first difference between two models, apart from their weights. Empty if none."""
    if not found.architecture_json:
        return f"{found.name} has an architecture that Tandem does not train, unlike {wanted.name}."
    theirs, ours = json.loads(found.architecture_json), json.loads(wanted.architecture_json)
    for field in ours:
        if theirs.get(field, ours[field]) != ours[field]:
            return (
                f"{found.name} has another architecture than {wanted.name}: "
                f"its {field} is {theirs[field]}, not {ours[field]}."
            )
    if found.tokenizer and wanted.tokenizer and found.tokenizer != wanted.tokenizer:
        same_size = found.tokens == wanted.tokens
        how = "some ids stand for other tokens" if same_size else f"it has {found.tokens} tokens, not {wanted.tokens}"
        return f"{found.name} has another tokenizer than {wanted.name}: {how}."
    if found.stop_tokens != wanted.stop_tokens:
        return (
            f"{found.name} has other stop tokens than {wanted.name}: "
            f"{list(found.stop_tokens)}, not {list(wanted.stop_tokens)}."
        )
    return ""


@dataclass(frozen=True)
class Expected:
    """The model that a command needs its policy servers to have."""

    model: ModelIdentity
    weights: str = ""
    """The digest of the weights that a server must have started with. Empty if the command replaces them all."""
    untrained: bool = False
    """Whether a server must still hold those initial weights, and not a version from a trainer."""
    awaits_trainer: bool = False
    """Whether the run's trainer may still send weights. A server with other weights then waits, and is not refused."""

    def mismatch(self, model: ModelIdentity | None, held: Version | None) -> tuple[str, bool]:
        """Return why a server must get no work (empty if it may), and whether it is refused permanently.

        `model` and `held` are the server's model and version, or None if it has not reported them.
        """
        advice = f"Start the server on {self.model.name}."
        if model is not None and (differs := difference(model, self.model)):
            return f"{differs} {advice}", True
        if self.untrained and held and held.number >= 0:
            problem = f"It holds a trainer's weights, not those of {self.model.name}."
            return (problem, False) if self.awaits_trainer else (f"{problem} Start it without --weights.", True)
        if model is not None and self.weights and model.weights != self.weights:
            return f"{model.name} has other weights than {self.model.name}. {advice}", not self.awaits_trainer
        return "", False
