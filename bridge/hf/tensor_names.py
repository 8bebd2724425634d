"""Says what a tensor in a HuggingFace folder is: a part of the language model, or something that is not trained.

Tandem names a language model's tensors as transformers does in memory, and as `model_parameters` lists them. Files
may have another prefix in front of those names.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from bridge.errors import UserError
from bridge.models.architecture import NESTED_PREFIX, Architecture, read_architecture, text_config
from bridge.models.multi_token import COUNT_KEYS
from bridge.models.names import HEAD, model_parameters

# Qwen and MiMo keep their multi-token layers here. DeepSeek and GLM number them on from the last ordinary layer.
MULTI_TOKEN_PREFIXES = ("mtp.", "model.mtp_layers.")
# Gemma 3's names on the hub, each with the name that it has in memory.
GEMMA3_PREFIXES = {"language_model.model.": NESTED_PREFIX, "language_model.lm_head.": "lm_head."}
# By `model_type`: the other prefixes that both transformers and vLLM load, each with the one that it stands for.
OTHER_PREFIXES = {
    "gemma3": GEMMA3_PREFIXES,
    "qwen3_5_text": {NESTED_PREFIX: "model."},
    "qwen3_5_moe_text": {NESTED_PREFIX: "model."},
}
_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.(.+)")
_KEYS_AND_VALUES = re.compile(r"self_attn\.[kv]_(proj|norm)\.")


def architecture_of(config: Mapping[str, Any]) -> Architecture | None:
    """Return the model's architecture, or None if Tandem does not know it. vLLM may still serve such a model."""
    with suppress(UserError):
        return read_architecture(config)
    return None


def has_tower(config: Mapping[str, Any]) -> bool:
    """Return whether this is a supported model with a vision or audio tower beside its language model."""
    model = architecture_of(config)
    return model is not None and model.prefix == NESTED_PREFIX


def _with_prefixes(name: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def name_in_memory(name: str, config: Mapping[str, Any]) -> str:
    """Return a stored tensor's name with the prefix that Tandem uses."""
    return _with_prefixes(name, OTHER_PREFIXES.get(config.get("model_type", ""), {}))


def names_in_file(trained: Collection[str], untrained: Collection[str]) -> dict[str, str]:
    """Return the name under which to store each of the `trained` tensors, beside the model's `untrained` ones.

    The tower keeps the names that it had, and so tells which prefix the language model had.
    """
    is_gemma3_on_the_hub = any(name.startswith("vision_tower.") for name in untrained)
    replacements = {new: old for old, new in GEMMA3_PREFIXES.items()} if is_gemma3_on_the_hub else {}
    return {name: _with_prefixes(name, replacements) for name in trained}


def multi_token_layers(config: Mapping[str, Any]) -> int:
    """Return how many layers for multi-token prediction the config declares."""
    return max(text_config(config).get(key) or 0 for key in COUNT_KEYS)


def is_multi_token(name: str, config: Mapping[str, Any]) -> bool:
    """Return whether this tensor belongs to a layer for multi-token prediction."""
    ordinary_layers = text_config(config).get("num_hidden_layers")
    if (layer := _LAYER.match(name)) and ordinary_layers:
        return 0 <= int(layer[1]) - ordinary_layers < multi_token_layers(config)
    return name.startswith(MULTI_TOKEN_PREFIXES)


def _may_be_untrained(name: str, model: Architecture, config: Mapping[str, Any]) -> bool:
    """Return whether the language model does without this tensor, unless it is one of its parameters."""
    layer = _LAYER.match(name)
    if layer and int(layer[1]) < model.num_hidden_layers:
        # Gemma 4's last layers reuse an earlier layer's keys and values, but the hub has projections for them too.
        first_sharing = model.num_hidden_layers - (text_config(config).get("num_kv_shared_layers") or 0)
        return int(layer[1]) >= first_sharing and bool(_KEYS_AND_VALUES.match(layer[2]))
    in_language_model = layer or name.startswith((NESTED_PREFIX, HEAD.removesuffix("weight")))
    return is_multi_token(name, config) or (model.prefix == NESTED_PREFIX and not in_language_model)


@lru_cache(maxsize=4)
def _trained_names(model: Architecture) -> frozenset[str]:
    return frozenset(name for parameter in model_parameters(model) for name in parameter.tensors)


def is_untrained(name: str, model: Architecture, config: Mapping[str, Any]) -> bool:
    """Return whether Tandem only passes this tensor on. `name` is the one in memory, or that of a tensor's scales.

    A tensor inside the language model that is none of its parameters does not count, so that it gets reported.
    """
    return _may_be_untrained(name, model, config) and name.removesuffix("_scale_inv") not in _trained_names(model)
