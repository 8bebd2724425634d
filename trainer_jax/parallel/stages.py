"""Divides a model's layers and parameters between the stages of a pipeline. This needs no JAX."""

import math
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from bridge.errors import UserError
from bridge.models.architecture import Architecture
from bridge.models.experts import Experts
from bridge.models.layers import LayerSpec
from bridge.models.names import Parameter, is_of_multi_token

EMBEDDING = "embedding.weight"
# The parameters outside the layers that the first stage holds begin with these. The last stage holds the others.
OF_FIRST_STAGE = (EMBEDDING, "per_layer_")


class Stage(NamedTuple):
    """Consecutive layers that have devices of their own. Without a pipeline, the whole model is one stage."""

    number: int
    layers: range
    later: int
    """How many stages follow it. It keeps the activations of one more micro-batch than that."""

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def is_last(self) -> bool:
        return self.later == 0

    def parameters(self, whole: Iterable[Parameter], tied: bool = False) -> list[Parameter]:
        """Return its part of these parameters. A stacked one keeps its name, and has only this stage's layers.

        If the head is `tied` to the embedding, the last stage has a copy of that.
        """
        parts = []
        for parameter in whole:
            if parameter.layers and not is_of_multi_token(parameter.name):
                if layers := tuple(number for number in parameter.layers if number in self.layers):
                    parts.append(parameter._replace(layers=layers, shape=(len(layers), *parameter.shape[1:])))
            elif self._holds(parameter.name, tied):
                parts.append(parameter)
        return parts

    def _holds(self, name: str, tied: bool) -> bool:
        if name == EMBEDDING and tied:
            return self.is_first or self.is_last
        return self.is_first if name.startswith(OF_FIRST_STAGE) else self.is_last


def _layer_cost(layer: LayerSpec, hidden_size: int) -> int:
    """Count the weights by which a token is multiplied in a layer. Of the experts, it meets only its own."""
    cost = 0
    for parameter in layer.parameters(hidden_size):
        size = math.prod(parameter.axes.values())
        if "experts" in parameter.axes and isinstance(layer.mlp, Experts):
            size = size // layer.mlp.count * layer.mlp.per_token
        cost += size
    return cost


def layer_costs(model: Architecture) -> list[int]:
    """Estimate the work of each layer for one token. The last one's includes the head's and a multi-token layer's."""
    costs = [_layer_cost(layer, model.hidden_size) for layer in model.layers]
    head = model.vocab_size * model.hidden_size
    costs[-1] += head
    if model.multi_token:
        costs[-1] += _layer_cost(model.multi_token.spec, model.hidden_size) + head
    return costs


@cache
def divide_layers(model: Architecture, stages: int) -> tuple[Stage, ...]:
    """Give each stage at least one layer, so that the slowest has the least work, then the second slowest, and so on.

    Among equal choices the early stages get fewer layers, since they keep more micro-batches.
    """
    layers = len(model.layers)
    if stages > layers:
        raise UserError(f"trainer.mesh.pipeline = {stages} is more than the model's {layers} layers. Lower it.")
    before = [0, *accumulate(layer_costs(model))]

    def slowest_first(borders: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
        return sorted((before[stop] - before[start] for start, stop in pairwise(borders)), reverse=True), borders

    # For each number of layers, the best borders with which the stages so far cover them.
    best: dict[int, tuple[int, ...]] = {0: (0,)}
    for done in range(1, stages + 1):
        best = {
            stop: min(((*best[start], stop) for start in best if start < stop), key=slowest_first)
            for stop in range(done, layers + 1)
        }
    ranges = [range(start, stop) for start, stop in pairwise(best[layers])]
    return tuple(Stage(number, own, stages - 1 - number) for number, own in enumerate(ranges))
