"""What a row of the table of families holds, and the parts from which most families build their layers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from bridge.errors import UserError
from bridge.models.attention import GroupedQueryAttention
from bridge.models.experts import Experts
from bridge.models.layers import LayerSpec
from bridge.models.mlp import DenseMLP

Config = Mapping[str, Any]

# The values of `layer_types` for attention without a window and with one.
FULL = "full_attention"
SLIDING = "sliding_attention"

# vLLM applies any `sliding_window` in most families' configs. Qwen's takes effect only with `use_sliding_window`.
NO_WINDOW = {"sliding_window": (0,)}


class Family(NamedTuple):
    """What the config of one `model_type` means."""

    model_class: str
    defaults: Config
    """What transformers assumes for a field that config.json leaves out."""
    layer: Callable[[Config, int], LayerSpec]
    """Makes the spec of the layer with this number. The config has its defaults filled in, and its RoPE as `rope`."""
    neutral: Mapping[str, tuple[Any, ...]] = MappingProxyType({})
    """Fields that are refused unless they have one of these values, in addition to `NEUTRAL_VALUES`."""
    rope: Config = MappingProxyType({})
    """Defaults for `Rope`. A config may set `partial_rotary_factor` only if it has a default here."""
    mxfp4: bool = False
    """A quantized model has its experts in MXFP4, instead of its matrices in FP8."""
    layer_types: tuple[str, ...] = (FULL,)
    """The values that the config's `layer_types` may have."""
    model: Callable[[Config], Config] = lambda config: {}
    """Gives the fields of `Architecture` that no config has under that name, such as `zero_centered_norms`."""
    any_value: tuple[str, ...] = ()
    """Fields of `NEUTRAL_VALUES` that may have any value, because the family reads them or vLLM does not."""
    more_rope_types: tuple[str, ...] = ()
    """The types of RoPE that it takes besides `USUAL_ROPE_TYPES`."""
    rope_by_layer_type: Callable[[Config], Mapping[str, Config]] | None = None
    """Gives RoPE's parameters for each layer type, if they differ. `rope` in the config then has a `Rope` for each."""


class Nested(NamedTuple):
    """A family whose config has the language model's as `text_config`, beside that of a vision tower."""

    model_class: str
    text_type: str
    """The `model_type` of the language model alone."""


def unsupported(field: str, value: Any, supported: str = "") -> UserError:
    hint = f" Supported: {supported}." if supported else ""
    return UserError(f"The model's config has {field} = {value!r}, which Tandem does not support.{hint}")


def window(config: Config, layer_type: str) -> int | None:
    """Return the window of a layer of this type. As in vLLM, a `sliding_window` of null or zero means none."""
    return (config.get("sliding_window") or None) if layer_type == SLIDING else None


def attention(config: Config, **options: Any) -> GroupedQueryAttention:
    sizes = {name: config.get(name) for name in ("num_attention_heads", "num_key_value_heads", "head_dim")}
    return GroupedQueryAttention.model_validate(sizes | options)


def dense(config: Config, **options: Any) -> DenseMLP:
    return DenseMLP(intermediate_size=config["intermediate_size"], **options)


def experts(config: Config, count_field: str, size_field: str, **options: Any) -> Experts | DenseMLP:
    """Make a mixture of experts, or a dense MLP if the config has zero experts."""
    # transformers reads these two names in place of a family's own, and writes either.
    count = config.get("num_local_experts", config.get("num_experts", config[count_field]))
    if not count:
        return dense(config)
    return Experts(count=count, per_token=config["num_experts_per_tok"], size=config[size_field], **options)
