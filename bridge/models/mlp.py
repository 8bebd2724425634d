"""The dense gated MLP: `down(activation(gate(x)) * up(x))`."""

from typing import Literal

from pydantic import PositiveInt

from bridge.models.layer_kind import Footprint, LayerKind, LayerParameter, Workload, linear


class DenseMLP(LayerKind, frozen=True):
    lora_targets = ("gate_proj", "up_proj", "down_proj")
    fp8_groups = (("gate_up", "gate", "up", "down"),)

    intermediate_size: PositiveInt
    mlp_bias: bool = False
    fused_mlp: bool = False
    """One matrix holds the gate's rows and then those of the up projection."""
    activation: Literal["silu", "gelu_tanh"] = "silu"

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        mlp = {"mlp": self.intermediate_size}
        down = linear("down", "mlp.down_proj", embed, mlp, self.mlp_bias)
        if self.fused_mlp:
            both = {"fused_mlp": 2 * self.intermediate_size}
            return [*linear("gate_up", "mlp.gate_up_proj", both, embed, self.mlp_bias), *down]
        gate = linear("gate", "mlp.gate_proj", mlp, embed, self.mlp_bias)
        up = linear("up", "mlp.up_proj", mlp, embed, self.mlp_bias)
        return [*gate, *up, *down]

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {"mlp": ("intermediate_size", self.intermediate_size)}

    def footprint(self, work: Workload) -> Footprint:
        return gated_mlp_footprint(self.intermediate_size, work)


def gated_mlp_footprint(size: int, work: Workload) -> Footprint:
    """Estimate the memory of a gated MLP with `size` intermediate features, through which every token passes."""
    features = size // work.tensor_devices
    weights_and_gradients = 3 * features * work.hidden_size * (work.itemsize + 4)
    return Footprint(products=work.tokens * work.itemsize * 2 * features, temporary=weights_and_gradients)
