"""The spec of one layer: a token mixer and an MLP, each behind a norm and added to the residual stream."""

from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt, SerializeAsAny

from bridge.models.attention import GroupedQueryAttention
from bridge.models.experts import Experts
from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.latent_attention import LatentAttention
from bridge.models.layer_kind import LayerKind, LayerParameter, Mixer, norm
from bridge.models.mlp import DenseMLP
from bridge.models.per_layer_embeddings import PerLayerEmbedding
from bridge.models.rope import Rope

MIXER_KINDS: tuple[type[Mixer], ...] = (GroupedQueryAttention, LatentAttention, GatedDeltaNet)
KINDS: tuple[type[LayerKind], ...] = (*MIXER_KINDS, DenseMLP, Experts)


class NormNames(NamedTuple):
    """HuggingFace's names for a layer's norms after the first. Gemma gives one of the usual names to another norm."""

    mixer_output: str = "post_self_attn_layernorm"
    mlp: str = "post_attention_layernorm"
    mlp_output: str = "post_mlp_layernorm"


class LayerSpec(BaseModel, frozen=True):
    """All that decides what one layer computes, besides its weights."""

    mixer: SerializeAsAny[Mixer]
    mlp: DenseMLP | Experts
    rope: Rope | None = None
    window: PositiveInt | None = None
    """A token sees only this many positions of its sequence, its own included. None means all of them."""
    output_norms: bool = False
    """The outputs of the mixer and of the MLP are normalised too, before they are added to the residual stream."""
    norm_names: NormNames = NormNames()
    per_layer_embedding: PerLayerEmbedding | None = None
    output_scale: bool = False
    """Last, the residual stream is multiplied by a stored number, which does not train."""

    @property
    def parts(self) -> list[LayerKind]:
        """What the layer adds to the residual stream, in order."""
        return [part for part in (self.mixer, self.mlp, self.per_layer_embedding) if part]

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        names = self.norm_names
        return [
            *norm("attention_norm", "input_layernorm", embed),
            *self.mixer.parameters(hidden_size),
            *(norm("attention_output_norm", names.mixer_output, embed) if self.output_norms else []),
            *norm("mlp_norm", names.mlp, embed),
            *(norm("mlp_output_norm", names.mlp_output, embed) if self.output_norms else []),
            *self.mlp.parameters(hidden_size),
            *(self.per_layer_embedding.parameters(hidden_size) if self.per_layer_embedding else []),
            *([LayerParameter("output_scale.weight", "layer_scalar", {"scalar": 1})] if self.output_scale else []),
        ]

    def summary(self) -> dict[str, Any]:
        """Return its entries in `Architecture.summary`."""
        return self.mixer.summary() | self.model_dump(exclude={"mixer", "mlp", "norm_names"}) | self.mlp.summary()
