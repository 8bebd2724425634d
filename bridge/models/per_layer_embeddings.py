"""Gemma 4's per-layer embeddings: each layer gets its own small embedding of the token, and adds it through a gate."""

from pydantic import PositiveInt

from bridge.models.layer_kind import Footprint, LayerKind, LayerParameter, Workload, linear, norm


class PerLayerEmbedding(LayerKind, frozen=True):
    """A third part of a layer, after the MLP: `norm(projection(gelu(gate(x)) * embedding))`."""

    size: PositiveInt
    """The width of one layer's embedding."""
    vocab_size: PositiveInt
    """The number of rows in the table, which holds the embeddings of all layers side by side."""

    def parameters(self, hidden_size: int) -> list[LayerParameter]:
        embed = {"embed": hidden_size}
        own = {"per_layer": self.size}
        return [
            *linear("per_layer_gate", "per_layer_input_gate", own, embed),
            *linear("per_layer_output", "per_layer_projection", embed, own),
            *norm("per_layer_output_norm", "post_per_layer_input_norm", embed),
        ]

    def shared_parameters(self, hidden_size: int, layers: int) -> list[LayerParameter]:
        """List the parameters that make the embeddings of all layers. They lie outside the layers."""
        table = {"vocab": self.vocab_size, "all_layers": layers * self.size}
        projected = {"projected": layers * self.size}
        return [
            LayerParameter("per_layer_embedding.weight", "embed_tokens_per_layer.weight", table),
            *linear("per_layer_projection", "per_layer_model_projection", projected, {"embed": hidden_size}),
            *norm("per_layer_norm", "per_layer_projection_norm", {"per_layer": self.size}),
        ]

    def divisible_sizes(self) -> dict[str, tuple[str, int]]:
        return {
            "all_layers": ("hidden_size_per_layer_input", self.size),
            "vocab": ("vocab_size_per_layer_input", self.vocab_size),
        }

    def footprint(self, work: Workload) -> Footprint:
        weights_and_gradients = 2 * self.size * work.hidden_size * (work.itemsize + 4)
        products = work.tokens * work.itemsize * (self.size + work.hidden_size)
        return Footprint(products=products, temporary=weights_and_gradients)
