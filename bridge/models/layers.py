"""The spec of one layer: a token mixer and an MLP, each behind a norm and added to the residual stream."""

from typing import Any

from pydantic import BaseModel, PositiveInt, SerializeAsAny

from bridge.models.attention import GroupedQueryAttention
from bridge.models.experts import Experts
from bridge.models.latent_attention import LatentAttention
from bridge.models.layer_kind import LayerKind, LayerParameter, Mixer, norm
from bridge.models.mlp import DenseMLP
from bridge.models.rope import Rope

MIXER_KINDS: tuple[type[Mixer], ...] = (GroupedQueryAttention, LatentAttention)
KINDS: tuple[type[LayerKind], ...] = (*MIXER_KINDS, DenseMLP, Experts)


class LayerSpec(BaseModel, frozen=True):
    """All that decides what one layer computes, besides its weights."""

    mixer: SerializeAsAny[Mixer]
    mlp: DenseMLP | Experts
    rope: Rope | None = None
    window: PositiveInt | None = None
    """A token sees only this many positions of its sequence, its own included. None means all of them."""
    output_norms: bool = False
    """The outputs of the mixer and of the MLP are normalised too, before they are added to the residual stream."""

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        return [
            *norm("attention_norm", "input_layernorm", embed),
            *self.mixer.parameters(hidden_size),
            *(norm("attention_output_norm", "post_self_attn_layernorm", embed) if self.output_norms else []),
            *norm("mlp_norm", "post_attention_layernorm", embed),
            *(norm("mlp_output_norm", "post_mlp_layernorm", embed) if self.output_norms else []),
            *self.mlp.parameters(hidden_size),
        ]

    def summary(self) -> dict[str, Any]:
        """Return its entries in `Architecture.summary`."""
        return self.mixer.summary() | self.model_dump(exclude={"mixer", "mlp"}) | self.mlp.summary()
