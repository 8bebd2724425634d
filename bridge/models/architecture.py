"""Reads a HuggingFace config into an `Architecture`, and refuses a config that Tandem would compute wrongly."""

from collections import defaultdict
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from bridge.errors import UserError
from bridge.models.experts import Experts
from bridge.models.families import FAMILIES
from bridge.models.families.family import Config, Family, Nested, unsupported
from bridge.models.layer_kind import AttentionSpec, Norm
from bridge.models.layers import LayerSpec
from bridge.models.multi_token import TRAINED, MultiTokenLayer, read_multi_token
from bridge.models.per_layer_embeddings import PerLayerEmbedding
from bridge.models.rope import Rope

# Fields that would make transformers or vLLM compute something else, each with the values that change nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "logit_scale": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}

# Where transformers keeps the language model of a model that also has a vision or audio tower.
NESTED_PREFIX = "model.language_model."

PARTIAL = "partial_rotary_factor"
# These say which features rotate with an image's rows and columns. For text they change nothing.
FOR_IMAGES = ("mrope_section", "mrope_interleaved")
# For each type of RoPE: its required parameters, and its optional ones.
ROPE_PARAMETERS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "proportional": ((), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor",), ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")),
}
# Every family takes these. For another type, vLLM computes something else in some families.
USUAL_ROPE_TYPES = ("default", "llama3", "yarn")


class _SharedFields(BaseModel, frozen=True):
    """The fields that every family's config has for the model as a whole, under HuggingFace's names."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt | None = None
    num_hidden_layers: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False


class Architecture(_SharedFields, frozen=True):
    """A decoder-only model: an embedding, one spec for each layer, and a head."""

    layers: tuple[LayerSpec, ...]
    zero_centered_norms: bool = False
    """Norms multiply by 1 + weight."""
    embedding_scale: PositiveFloat = 1
    """The factor by which the embeddings enter the first layer. A tied head does not have it."""
    logit_cap: PositiveFloat | None = None
    """If set, each logit becomes `logit_cap * tanh(logit / logit_cap)`."""
    prefix: str = "model."
    """How the names of its tensors begin, apart from the head's. It is `NESTED_PREFIX` in a model with a tower."""
    multi_token: MultiTokenLayer | None = None
    """The layer for multi-token prediction, if that is trained. The policy's output does not depend on it."""

    @property
    def policy(self) -> "Architecture":
        """The same model without its multi-token layer."""
        return self.model_copy(update={"multi_token": None})

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        """The policy's layers, and then the multi-token layer if that is trained."""
        return (*self.layers, self.multi_token.spec) if self.multi_token else self.layers

    @property
    def norm(self) -> Norm:
        return Norm(self.rms_norm_eps, self.zero_centered_norms)

    @property
    def experts(self) -> Experts | None:
        """The mixture of experts that all sparse layers have, or None for a dense model."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)), None)

    @property
    def per_layer_embedding(self) -> PerLayerEmbedding | None:
        """The embedding that every layer has of its own, in a model that has those."""
        return self.layers[0].per_layer_embedding

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        """The numbers of the layers that have a mixture of experts."""
        return tuple(number for number, layer in enumerate(self.layers) if isinstance(layer.mlp, Experts))

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """The distinct specs that an attention kernel must compute for this model."""
        specs = (layer.mixer.kernel_spec(layer.window) for layer in self.all_layers)
        return list(dict.fromkeys(spec for spec in specs if spec))

    def summary(self) -> dict[str, Any]:
        """Flatten the architecture into named fields, for saying how two models differ.

        A field on which the layers disagree lists their values. Servers send these fields to trainers, which may be
        of another release, so an existing field must keep its name and its form.
        """
        by_field = defaultdict(list)
        for layer in self.layers:
            for field, value in layer.summary().items():
                by_field[field].append(value)
        fields = self.model_dump(exclude={"layers", "prefix", "multi_token"}) | {
            "mlp_bias": False,
            "fused_mlp": False,
            "experts": None,
        }
        for field, values in by_field.items():
            fields[field] = values[0] if all(value == values[0] for value in values) else values
        if self.experts:
            fields["experts"] = self.experts.model_dump() | {"layers": self.sparse_layers}
        return fields


def text_config(config: Config) -> Config:
    """Return the config of the language model alone. That is `config` itself, unless it also has a vision tower."""
    family = FAMILIES.get(config.get("model_type", ""))
    if not isinstance(family, Nested):
        return config
    if not isinstance(text := config.get("text_config"), dict):
        raise UserError(f"The model's config has model_type = {config['model_type']!r}, but no text_config.")
    # These describe the whole model, so the outer config decides.
    outer = {key: config[key] for key in ("tie_word_embeddings", "quantization_config", TRAINED) if key in config}
    return text | outer | {"model_type": family.text_type, "architectures": None}


def rope_parameters(config: Config) -> dict[str, Any]:
    """Collect RoPE's parameters: `rope_theta` and `rope_scaling` in transformers 4, or `rope_parameters` in 5."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    family = FAMILIES.get(config.get("model_type", ""))
    defaults = family.defaults if isinstance(family, Family) else {}
    rope.setdefault("rope_theta", config.get("rope_theta") or defaults.get("rope_theta", 10000.0))
    if config.get(PARTIAL) is not None:
        rope.setdefault(PARTIAL, config[PARTIAL])
    return rope


def fp8_block(config: Config) -> tuple[int, int] | None:
    """Return how many rows and columns share a scale, or None if the weights are not in block-scaled FP8."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    return None


def is_mxfp4(config: Config) -> bool:
    """Say whether the experts are stored in MXFP4, as gpt-oss's are on the hub."""
    scheme = config.get("quantization_config")
    return isinstance(scheme, dict) and scheme.get("quant_method") == "mxfp4"


def _read_rope(config: Config, family: Family) -> Rope:
    rope = rope_parameters(config)
    may_be_partial = PARTIAL in family.rope or rope["rope_type"] == "proportional"
    if not may_be_partial and rope.get(PARTIAL, 1) != 1:
        raise unsupported(PARTIAL, rope[PARTIAL])
    types = (*USUAL_ROPE_TYPES, *family.more_rope_types)
    if rope["rope_type"] not in types:
        raise unsupported("rope_type", rope["rope_type"], ", ".join(types))
    required, optional = ROPE_PARAMETERS[rope["rope_type"]]
    original = "original_max_position_embeddings"
    for key, value in rope.items():
        if key not in ("rope_type", "rope_theta", PARTIAL, original, *FOR_IMAGES, *required, *optional):
            raise unsupported(f"the RoPE parameter {key}", value)
    for key in required:
        if key not in rope:
            raise UserError(f"The model's config lacks {key}, which {rope['rope_type']} RoPE needs.")
    original_context = config.get(original) or rope.get(original) or config["max_position_embeddings"]
    return Rope.model_validate({**family.rope, **rope, original: original_context})


def _read_ropes(config: Config, family: Family) -> Rope | dict[str, Rope]:
    """Read the model's one RoPE, or that of each layer type."""
    if family.rope_by_layer_type is None:
        return _read_rope(config, family)
    by_type = family.rope_by_layer_type(config)
    return {name: _read_rope({**config, "rope_scaling": given}, family) for name, given in by_type.items()}


def _check_supported(config: Config, family: Family) -> None:
    for field, neutral in {**NEUTRAL_VALUES, **family.neutral}.items():
        if field not in family.any_value and config.get(field) not in (None, *neutral):
            raise unsupported(field, config[field])
    is_readable, readable = (is_mxfp4, "mxfp4") if family.mxfp4 else (fp8_block, "fp8 with a weight_block_size")
    if config.get("quantization_config") and not is_readable(config):
        raise unsupported("quantization_config", config["quantization_config"], readable)
    layer_types = config.get("layer_types") or ()
    for layer_type in layer_types:
        if layer_type not in family.layer_types:
            raise unsupported("layer_types", layer_type, ", ".join(family.layer_types))
    layers = config.get("num_hidden_layers")
    if len(family.layer_types) > 1 and isinstance(layers, int) and 0 < len(layer_types) < layers:
        raise UserError(f"The model's config has {layers} layers, but only {len(layer_types)} layer_types.")


def _with_defaults(config: Config, family: Family) -> dict[str, Any]:
    fields = {key: value for key, value in {**family.defaults, **config}.items() if value is not None}
    hidden_size = fields.get("hidden_size")
    heads = fields.get("num_attention_heads")
    if isinstance(hidden_size, int) and isinstance(heads, int) and heads > 0:
        fields.setdefault("head_dim", hidden_size // heads)
        fields.setdefault("num_key_value_heads", heads)
    return fields


def read_architecture(config: Config) -> Architecture:
    """Translate the content of a config.json. Raises a `UserError` that names the field if it is not supported."""
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        classes = ", ".join(config.get("architectures") or ())
        field = f"model_type ({classes})" if classes else "model_type"
        raise unsupported(field, config.get("model_type"), ", ".join(FAMILIES))
    if (config.get("architectures") or [family.model_class]) != [family.model_class]:
        raise unsupported("architectures", config["architectures"], family.model_class)
    if isinstance(family, Nested):
        return read_architecture(text_config(config)).model_copy(update={"prefix": NESTED_PREFIX})
    _check_supported(config, family)
    fields = _with_defaults(config, family)
    try:
        shared = _SharedFields.model_validate(fields)
        fields["rope"] = _read_ropes(fields, family)
        layers = tuple(family.layer(fields, number) for number in range(shared.num_hidden_layers))
        multi_token = read_multi_token(fields, family)
        return Architecture(**dict(shared), **family.model(fields), layers=layers, multi_token=multi_token)
    except UserError:  # It is a ValueError, which the last clause would blame on the layers.
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        # The experts' fields have our own names, which mean little without this prefix.
        prefix = ["experts"] if error.title == Experts.__name__ else []
        field = ".".join(map(str, [*prefix, *problem["loc"]]))
        raise UserError(f"The model's config has a bad {field}: {problem['msg']}.") from None
    except (LookupError, AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"The model's config lacks a field of its layers or experts, or has a bad one: {error}."
        ) from None
