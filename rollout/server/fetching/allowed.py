"""Reduces the small files that a source sends to what is known to be plain data.

transformers and vLLM act on many keys of these files: they import the code that `auto_map` names, and load the
repositories and paths that others name. So only known files are kept, and in them only known keys may hold text.
A chat template is kept as it is. It is rendered only for the --http routes, and there in Jinja's sandbox.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer

from bridge.errors import UserError
from bridge.hf.model_folder import CHAT_TEMPLATE, CONFIG, PROCESSOR_FILES
from rollout.model_identity import computation

Json = dict[str, Any]

TOKENIZER = "tokenizer.json"
# Files in which nothing is a name to be looked up.
PLAIN_FILES = (
    TOKENIZER,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    CHAT_TEMPLATE,
    "additional_chat_templates/tool_use.jinja",
)
MAX_DEPTH = 8

# These list the modules that a quantized model leaves as they are.
UNQUANTIZED_KEYS = ("modules_to_not_convert", "ignored_layers")

_WORD = r"\w{1,64}"
_PROCESSOR = r"(Gemma|Qwen|Siglip)\w{0,32}(Processor|ProcessorFast|FeatureExtractor)"
# The keys of a model's or a processor's config that may hold text, each with the pattern of that text.
TEXT_KEYS = {
    **dict.fromkeys(("model_type", "architectures", "dtype", "torch_dtype", "mamba_ssm_dtype"), _WORD),
    **dict.fromkeys(("hidden_act", "hidden_activation", "layer_types", "mlp_layer_types", "output_gate_type"), _WORD),
    **dict.fromkeys(("rope_type", "type", "scoring_func", "topk_method", "use_bidirectional_attention"), _WORD),
    "moe_router_dtype": _WORD,
    **dict.fromkeys(("quant_method", "fmt", "scale_fmt", "activation_scheme", "padding_side", "data_format"), _WORD),
    **dict.fromkeys(UNQUANTIZED_KEYS, r"[\w.*]{1,256}"),
    **dict.fromkeys(("processor_class", "image_processor_type", "video_processor_type"), _PROCESSOR),
    "feature_extractor_type": _PROCESSOR,
    "transformers_version": r"[\w.+]{1,32}",
}
# The keys that may hold a table. Those of `per_layer_config` are the layers' numbers.
TABLE_KEY = re.compile(
    r"(text|vision|audio|quantization|per_layer)_config|rope_(parameters|scaling)|(full|sliding)_attention|\d+"
    r"|(image|video)_processor|feature_extractor|(crop_)?size"
)
# The libraries act on these whatever their value is.
NEVER_KEY = re.compile(r"_.*|auto_map|speculators_config|configuration_files|trust_remote_code|audio_tokenizer.*")
# These are read before any tensor can contradict them, and take memory in proportion.
LIMITS = {
    "num_hidden_layers": 1024,
    "max_position_embeddings": 2**24,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4096),
}

TOKENIZER_KEY = re.compile(
    r"\w+_token|added_tokens_decoder|(additional|extra|model_specific)_special_tokens|add_prefix_space|chat_template"
    r"|clean_up_tokenization_spaces|errors|legacy|model_max_length|(padding|truncation)_side|split_special_tokens"
    r"|spaces_between_special_tokens|use_default_system_prompt|fix_mistral_regex"
)
TOKENIZER_CLASS = re.compile(r"(PreTrained|Llama|Qwen2|Qwen3_5|Gemma|GPT2)Tokenizer(Fast)?|TokenizersBackend")


def _holds_only(value: Any, pattern: str | None) -> bool:
    """Return whether `value` is a number, a truth value, null, a text that fits `pattern`, or a list of those."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, list | dict):
            return False
        if isinstance(item, str) and not (pattern and re.fullmatch(pattern, item, re.ASCII)):
            return False
    return True


def _plain_config(config: Json, depth: int = 0) -> Json:
    kept = {}
    for key, value in config.items():
        if key in LIMITS and isinstance(value, int | float) and value > LIMITS[key]:
            raise UserError(f"The source's config has {key} = {value}, and the limit is {LIMITS[key]}.")
        if NEVER_KEY.fullmatch(key):
            continue
        if isinstance(value, dict) and TABLE_KEY.fullmatch(key) and depth < MAX_DEPTH:
            kept[key] = _plain_config(value, depth + 1)
        elif _holds_only(value, TEXT_KEYS.get(key)):
            kept[key] = value
        elif key in UNQUANTIZED_KEYS:  # Without the list, vLLM would take those modules for quantized ones.
            raise UserError(f"The source's config has something other than modules' names in {key}. Give MODEL.")
    return kept


def _model_config(config: Json) -> Json:
    kept = _plain_config(config)
    if computation(kept) != computation(config):  # This also refuses a family that Tandem does not know.
        raise UserError("The source's config depends on keys that a server does not take from a source. Give MODEL.")
    return kept


def _tokenizer_config(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if TOKENIZER_KEY.fullmatch(key)}
    if name := config.get("tokenizer_class"):
        kept["tokenizer_class"] = name if TOKENIZER_CLASS.fullmatch(str(name)) else "PreTrainedTokenizerFast"
    if re.fullmatch(_PROCESSOR, str(config.get("processor_class")), re.ASCII):
        kept["processor_class"] = config["processor_class"]
    return kept


def _generation_config(config: Json) -> Json:
    """Keep the stop tokens, which are all that a server reads here."""
    return {key: value for key, value in config.items() if key.endswith("_token_id") and _holds_only(value, None)}


FILTERS: dict[str, Callable[[Json], Json]] = {
    CONFIG: _model_config,
    "generation_config.json": _generation_config,
    **dict.fromkeys(("tokenizer_config.json", "special_tokens_map.json", "chat_template.json"), _tokenizer_config),
    **dict.fromkeys(PROCESSOR_FILES, _plain_config),
}
FILE_NAMES = (*PLAIN_FILES, *FILTERS)


def allowed_files(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files that a server may write and load. Raises `UserError` if they do not describe a model."""
    if CONFIG not in files or not files.keys() & {TOKENIZER, "tokenizer.model", "vocab.json"}:
        raise UserError("The source sends no config or no tokenizer with its weights. Give the server MODEL.")
    if TOKENIZER in files:
        try:  # transformers would take a vocabulary that is a text for a path. This parser refuses one.
            Tokenizer.from_buffer(files[TOKENIZER])
        except Exception as error:
            raise UserError(f"The source's {TOKENIZER} is damaged: {str(error)[:200]}") from None
    kept = {name: files[name] for name in PLAIN_FILES if name in files}
    for name in FILTERS.keys() & files.keys():
        kept[name] = json.dumps(_filtered(name, files[name]), indent=2).encode()
    return kept


def computation_in(config_file: bytes) -> Json:
    """Return what the model of a source's config.json computes."""
    return computation(_filtered(CONFIG, config_file))


def _filtered(name: str, content: bytes) -> Json:
    try:
        return FILTERS[name](json.loads(content))
    except UserError:
        raise
    except (ValueError, RecursionError, AttributeError, TypeError) as error:
        raise UserError(f"The source's {name} is damaged: {str(error)[:200]}") from None
