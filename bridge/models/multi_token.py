"""Describes the layer for multi-token prediction, which predicts token t + 2 from hidden state t and token t + 1.

An `Architecture` has this layer only if its config has `TRAINED`. Otherwise its tensors are passed on unchanged.
"""

from typing import Any, NamedTuple

from pydantic import BaseModel

from bridge.errors import UserError
from bridge.models.families.family import FULL, Config, Family
from bridge.models.layers import LayerSpec

# Tandem adds this key to the config of a model whose multi-token layer it trains and publishes.
TRAINED = "tandem_trains_multi_token"
# The config keys that count the layers for multi-token prediction.
COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Layout(NamedTuple):
    """How a family names the layer's modules, and what vLLM's drafter feeds into them."""

    layer: str
    """The name of the decoder layer, with {} for its number."""
    parent: str
    """The name of the module that holds the next four."""
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    follows_last_layer: bool = False
    """The layer is numbered on from the model's last. Otherwise its number is 0."""
    hidden_first: bool = False
    """The projection takes the hidden state and then the embedding, instead of the reverse."""
    after_final_norm: bool = True
    """The hidden state has passed the model's final norm."""
    zeroes_first_embedding: bool = True
    """The embedding that is joined to a sequence's first hidden state is zero."""
    default_count: int = 0
    """How many such layers the model has if its config does not say."""


# fmt: off
MIMO = Layout("model.mtp_layers.{}", "model.mtp_layers.{}", "token_layernorm", "hidden_layernorm", "input_proj",
              "final_layernorm", hidden_first=True, after_final_norm=False)
DEEPSEEK = Layout("model.layers.{}", "model.layers.{}", "enorm", "hnorm", "eh_proj", "shared_head.norm",
                  follows_last_layer=True)
QWEN = Layout("mtp.layers.{}", "mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm",
              zeroes_first_embedding=False, default_count=1)
# fmt: on
# By the `model_type` of the language model.
LAYOUTS = {
    "mimo": MIMO,
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), DEEPSEEK),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), QWEN),
}


class MultiTokenLayer(BaseModel, frozen=True):
    """Two norms and a projection that join a hidden state to an embedding, then a decoder layer and a norm."""

    layout: Layout
    number: int
    """The number in the names of its tensors."""
    spec: LayerSpec

    def module(self, name: str) -> str:
        """Return the full name of one of the modules around the decoder layer."""
        return f"{self.layout.parent.format(self.number)}.{name}"


def with_multi_token(config: Config, is_trained: bool = True) -> dict[str, Any]:
    """Return a config that says whether the multi-token layer is a part of the trained model."""
    others = {key: value for key, value in config.items() if key != TRAINED}
    return others | {TRAINED: True} if is_trained else others


def read_multi_token(config: Config, family: Family) -> MultiTokenLayer | None:
    """Return the layer if the config has `TRAINED`. The config is the one that `family.layer` takes."""
    if not config.get(TRAINED):
        return None
    layout = LAYOUTS.get(config["model_type"])
    if layout is None:
        raise UserError(f"A {config['model_type']} model has no multi-token layer. These do: {', '.join(LAYOUTS)}.")
    count = max((config[key] for key in COUNT_KEYS if key in config), default=layout.default_count)
    if count != 1:
        raise UserError(f"The model's config has {count} multi-token layers, and Tandem needs exactly one.")
    number = config["num_hidden_layers"] if layout.follows_last_layer else 0
    # Even in a hybrid model, this layer has full attention.
    spec = family.layer({**config, "layer_types": [FULL] * (number + 1)}, number)
    return MultiTokenLayer(layout=layout, number=number, spec=spec)
