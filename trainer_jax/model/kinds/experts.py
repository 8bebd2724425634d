"""The forward pass of a mixture of experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from bridge.models.experts import Experts
from bridge.models.names import ROUTER, ROUTER_BIAS, ROUTER_LOGIT_BIAS
from trainer_jax.kernels.experts.grouped import plain_kernel
from trainer_jax.kernels.experts.mixing import run_experts
from trainer_jax.kernels.experts.mlps import ClampedExperts, GatedExperts
from trainer_jax.model.kinds.mlp import GatedMLP
from trainer_jax.model.kinds.router import route, usage
from trainer_jax.model.linear import Hidden, Linear
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch

# For each kind of expert, the names of its parameters in the order of its fields.
EXPERT_PARAMETERS = {
    GatedExperts: ("gate.weight", "up.weight", "down.weight"),
    ClampedExperts: ("gate_up.weight", "gate_up.bias", "down.weight", "down.bias"),
}


class MixtureOfExperts(nnx.Module):
    """A layer's MLP that sends each token to a few experts. It reports the router's `usage`."""

    def __init__(self, weights: Weights, spec: Experts) -> None:
        self.router = weights[ROUTER]
        self.router_bias = weights.get(ROUTER_BIAS)
        self.logit_bias = weights.get(ROUTER_LOGIT_BIAS)
        self.kind = ClampedExperts if spec.clamped else GatedExperts
        self.experts = nnx.List([weights[f"layers.experts.{name}"] for name in EXPERT_PARAMETERS[self.kind]])
        self.shared = GatedMLP(weights, "layers.shared") if spec.shared_size else None
        self.shared_gate = Linear(weights, "layers.shared_gate") if spec.gated_shared_size else None
        self.spec = spec

    def __call__(self, x: Hidden, batch: Microbatch, runtime: Runtime) -> tuple[Hidden, dict[str, Array]]:
        """`batch.experts` holds this layer's routing alone, as [rows, tokens, per_token]."""
        logits = jnp.einsum("rte,ne->rtn", x, self.router[...], preferred_element_type=jnp.float32)
        if self.logit_bias is not None:
            logits += self.logit_bias[...]
        bias = None if self.router_bias is None else self.router_bias[...]
        routes = route(logits, bias, batch.experts, self.spec)

        # Padding tokens are all alike and would crowd a few experts. No other token sees them, so they get none.
        mask = batch.columns["mask"]
        seen_by_no_other = batch.ends == jnp.arange(x.shape[1]) + 1
        chosen = jnp.where((seen_by_no_other & (mask == 0))[..., None], -1, routes.chosen)

        weights = self.kind._make(weight[...] for weight in self.experts)
        kernel = runtime.expert_kernel or plain_kernel(runtime.platform)
        frozen = not any(weight.trained for weight in self.experts)
        y = run_experts(x, chosen, routes.gates, weights, runtime.mesh, kernel, frozen)
        if self.shared is not None:
            shared = self.shared(x)
            y += shared if self.shared_gate is None else shared * jax.nn.sigmoid(self.shared_gate(x))
        return y, usage(routes, mask, batch.columns.get("weight", mask))
