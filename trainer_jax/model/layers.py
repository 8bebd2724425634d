"""One layer of the model, and the division of a model's layers into repeating periods that a scan can run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from bridge.models.attention import GroupedQueryAttention
from bridge.models.experts import Experts
from bridge.models.gated_delta import GatedDeltaNet
from bridge.models.latent_attention import LatentAttention
from bridge.models.layer_kind import LayerKind, Norm
from bridge.models.layers import LayerSpec
from bridge.models.mlp import DenseMLP
from trainer_jax.model.kinds.attention import Attention, Prepared
from trainer_jax.model.kinds.experts import MixtureOfExperts
from trainer_jax.model.kinds.gated_delta import GatedDelta
from trainer_jax.model.kinds.latent_attention import MultiHeadLatentAttention
from trainer_jax.model.kinds.mlp import Dense
from trainer_jax.model.linear import Hidden, RMSNorm, optional_norm
from trainer_jax.model.per_layer_embeddings import PerLayerGate
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch

# Rematerialisation can keep the hidden states between the mixer and the MLP, in place of the mixer's last product.
MIXED = "mixed"
# The module that computes each kind of token mixer, and each kind of MLP.
MIXERS: dict[type[LayerKind], Callable[..., Any]] = {
    GroupedQueryAttention: Attention,
    LatentAttention: MultiHeadLatentAttention,
    GatedDeltaNet: GatedDelta,
}
MLPS: dict[type[LayerKind], Callable[..., Any]] = {DenseMLP: Dense, Experts: MixtureOfExperts}


class Layer(nnx.Module):
    """Stands for all the layers with one spec. It is called with one layer's slice of its stacked weights."""

    def __init__(self, weights: Weights, spec: LayerSpec, norm: Norm) -> None:
        self.mixer_norm = RMSNorm(weights, "layers.attention_norm", norm)
        self.mixer = MIXERS[type(spec.mixer)](weights, spec.mixer, spec, norm)
        self.mixer_output_norm = optional_norm(weights, "layers.attention_output_norm", norm)
        self.mlp_norm = RMSNorm(weights, "layers.mlp_norm", norm)
        self.mlp = MLPS[type(spec.mlp)](weights, spec.mlp)
        self.mlp_output_norm = optional_norm(weights, "layers.mlp_output_norm", norm)
        self.per_layer_gate = PerLayerGate(weights, norm) if spec.per_layer_embedding else None
        self.output_scale = weights.get("layers.output_scale.weight")
        self.spec = spec

    @property
    def mixer_settings(self) -> Hashable:
        """Layers that agree on this can share the result of `mixer.prepare`."""
        return self.spec.mixer, self.spec.window, self.spec.rope

    @property
    def kv_sharing(self) -> str | None:
        """The layer's part in sharing keys and values, if it has one."""
        return self.spec.mixer.kv_sharing if isinstance(self.spec.mixer, GroupedQueryAttention) else None

    def stored_kv(self, x: Hidden, prepared: Prepared) -> tuple[Array, ...]:
        """Compute the keys and values that this layer and later ones share, from this layer's input."""
        return tuple(each.astype("float32") for each in self.mixer.keys_and_values(self.mixer_norm(x), prepared))

    def __call__(
        self, x: Hidden, batch: Microbatch, prepared: Any, runtime: Runtime, own_embedding: Array | None = None
    ) -> tuple[Hidden, dict[str, Array]]:
        """Return the next hidden states and the MLP's statistics. `prepared` comes from `mixer.prepare`."""
        x = checkpoint_name(x + self.mixer_output_norm(self.mixer(self.mixer_norm(x), prepared)), MIXED)
        y, statistics = self.mlp(self.mlp_norm(x), batch, runtime)
        x = x + self.mlp_output_norm(y)
        if self.per_layer_gate is not None and own_embedding is not None:
            x = x + self.per_layer_gate(x, own_embedding)
        if self.output_scale is not None:
            x = x * jax.lax.stop_gradient(self.output_scale[...]).astype(x.dtype)
        return x, statistics


class Scan(NamedTuple):
    """Consecutive layers whose specs repeat: from layer `first`, a `period` of layers comes `repeats` times."""

    first: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.first + self.period * self.repeats


def plan_scans(specs: Sequence[Hashable], layers: range) -> list[Scan]:
    """Divide `layers` into scans so that the fewest layers are compiled. A scan compiles one period."""
    first_alike: dict[Hashable, int] = {}
    kinds = [first_alike.setdefault(spec, number) for number, spec in enumerate(specs)]

    def cost(scans: list[Scan]) -> tuple[int, int]:
        return sum(scan.period for scan in scans), len(scans)

    # The best plan for the layers from each number on.
    best: dict[int, list[Scan]] = {layers.stop: []}
    for first in reversed(layers):
        candidates = [Scan(first, 1, 1)]
        for period in range(1, (layers.stop - first) // 2 + 1):
            for repeats in range(2, (layers.stop - first) // period + 1):
                scan = Scan(first, period, repeats)
                if kinds[scan.stop - period : scan.stop] != kinds[first : first + period]:
                    break
                candidates.append(scan)
        best[first] = min(([scan, *best[scan.stop]] for scan in candidates), key=cost)
    return best[layers.start]
