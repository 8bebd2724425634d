"""The forward pass of the multi-token layer, which predicts token t + 2 from hidden state t and token t + 1.

Here that prediction takes the column of token t + 1, and fetches hidden state t from the column's parent. So it has the
policy's own target and weight, and the responses to a shared prompt each get their own token t + 1.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from bridge.models.experts import Experts
from bridge.models.layer_kind import Norm
from bridge.models.multi_token import MultiTokenLayer
from bridge.models.names import is_of_multi_token
from trainer_jax.model import head
from trainer_jax.model.layers import Layer
from trainer_jax.model.linear import Hidden, Linear, RMSNorm
from trainer_jax.model.weights import Runtime, Weights
from trainer_jax.packing import Microbatch
from trainer_jax.parallel.sharding import laid_out


class MultiTokenPredictor(nnx.Module):
    def __init__(self, weights: Weights, spec: MultiTokenLayer, norm: Norm) -> None:
        own = {each.parameter.name_in_layer: each for name, each in weights.items() if is_of_multi_token(name)}
        self.embedding_norm = RMSNorm(own, "mtp.embedding_norm", norm)
        self.hidden_norm = RMSNorm(own, "mtp.hidden_norm", norm)
        self.projection = Linear(own, "mtp.projection")
        self.layer = Layer(own, spec.spec, norm)
        self.final_norm = RMSNorm(own, "mtp.final_norm", norm)
        self.layout = spec.layout

    def __call__(self, hidden: Hidden, embeddings: Hidden, batch: Microbatch, runtime: Runtime) -> Hidden:
        """Return what the head takes to predict `batch.targets`. `hidden` and `embeddings` are the policy's."""
        previous = jnp.take_along_axis(hidden, jnp.maximum(batch.parents, 0)[..., None], axis=1)
        previous = laid_out(previous, runtime.mesh, "batch", "tokens")
        if self.layout.zeroes_first_embedding:
            embeddings = jnp.where((batch.positions == 1)[..., None], 0, embeddings)
        halves = [self.embedding_norm(embeddings), self.hidden_norm(previous)]
        x = self.projection(jnp.concatenate(halves[::-1] if self.layout.hidden_first else halves, axis=-1))
        x = laid_out(x, runtime.mesh, "batch", "tokens")
        shifted = self._shifted(batch)
        x, _ = self.layer(x, shifted, self.layer.mixer.prepare(shifted, runtime), runtime)
        return laid_out(self.final_norm(x), runtime.mesh, "batch", "tokens")

    def _shifted(self, batch: Microbatch) -> Microbatch:
        """Return the batch as this layer sees it: each sequence starts at its second token, and nothing is replayed."""
        columns = jnp.arange(batch.tokens.shape[1])
        mlp = self.layer.spec.mlp
        return batch._replace(
            positions=jnp.maximum(batch.positions - 1, 0),
            ends=jnp.where(batch.parents < 0, columns + 1, batch.ends),
            experts=jnp.full((*batch.tokens.shape, mlp.per_token), -1) if isinstance(mlp, Experts) else None,
        )


def loss_sums(scoring: head.Scoring, head_matrix: Array, x: Hidden, batch: Microbatch) -> dict[str, Array]:
    """Score the layer's output `x`, and sum over the trained tokens that have two tokens before them.

    `mtp_weighted_loss` is the term of the loss. The other sums become metrics.
    """
    is_predicted = (batch.columns["mask"] > 0) & (batch.parents >= 0)
    log_probs, _, is_likeliest = head.token_scores(scoring, head_matrix, x, batch.targets, is_predicted)
    return {
        "mtp_weighted_loss": -(log_probs * batch.columns.get("weight", 1)).sum(),
        "mtp_loss": -log_probs.sum(),
        "mtp_accuracy": is_likeliest.sum(),
        "mtp_tokens": is_predicted.sum(dtype=jnp.float32),
    }
