"""Estimates the bytes that a mesh's devices send each other in a training step. This needs no JAX.

Every collective counts as a ring. A ring through several hosts leaves each by the links of all its devices there.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bridge.models.architecture import Architecture
from bridge.models.experts import Experts, exchanged_tokens
from bridge.models.layers import LayerSpec
from bridge.models.names import Parameter
from trainer_jax.parallel.mesh import MESH_AXES, MeshShape
from trainer_jax.parallel.stages import EMBEDDING

# A byte between hosts costs as much as this many within one: an H100 has about 350 GB/s of NVLink and 50 of network.
SLOW_LINK_COST = 7
# Weights travel once for each micro-batch. Their bytes are spread over this many tokens on a device.
TOKENS = 8192
# The logical axes that are made whole each time a weight is used.
GATHERED = ("embed", "expert_embed")


class Traffic(NamedTuple):
    """The bytes that all devices together send for each token that is trained on."""

    within_hosts: float
    between_hosts: float

    @property
    def cost(self) -> float:
        return self.within_hosts + SLOW_LINK_COST * self.between_hosts


class _Collective(NamedTuple):
    mesh_axes: Sequence[str]
    size: float
    """The bytes of the whole array that is gathered or scattered. A sum that every device gets counts twice."""


def _of_weight(parameter: Parameter, mesh: MeshShape, itemsize: int, is_trained: bool) -> Iterator[_Collective]:
    """A weight is gathered for both passes, and its gradient is summed in float32."""
    shard = math.prod(parameter.shape) / mesh.parts(*parameter.axes)
    gathered = [axis for axis in parameter.axes if axis in GATHERED]
    shards = [mesh_axis for axis in gathered for mesh_axis in MESH_AXES[axis]]
    whole = shard * mesh.parts(*gathered)
    yield _Collective(shards, 2 * itemsize * whole)
    if not is_trained:
        return
    if mesh.data > 1 and "embed" in gathered:  # XLA then gives every device the whole sum, and each cuts out its shard.
        yield _Collective(["data", *shards], 2 * 4 * whole)
    else:
        yield _Collective(shards, 4 * whole)
        yield _Collective(["data"], 2 * 4 * shard)


def _of_layer(layer: LayerSpec, mesh: MeshShape, hidden_size: int) -> Iterator[_Collective]:
    """List the collectives of a layer's activations, with sizes in values for each of a device's tokens."""
    # The outputs of the mixer and of the MLP are summed, and so are the gradients of their inputs.
    yield _Collective(["tensor"], 2 * 4 * hidden_size)
    if spec := layer.mixer.kernel_spec(layer.window):
        width = (spec.key_width + spec.value_width) / mesh.tensor
        # Keys and values are gathered for both passes, and their gradients scattered. Queries and outputs are traded.
        yield _Collective(["context"], width * (3 * mesh.context * spec.key_heads + 2 * spec.query_heads))
    else:  # A recurrence trades tokens for heads and back, in both passes. Its four arrays are about a token's width.
        yield _Collective(["context"], 3 * 4 * hidden_size / mesh.tensor)
    if isinstance(layer.mlp, Experts):
        # Tokens are sent for both passes and their outputs returned. The gradients of both travel too.
        share = exchanged_tokens(TOKENS, layer.mlp.per_token, mesh.expert) / TOKENS
        yield _Collective(["expert"], 5 * share * mesh.expert * hidden_size)


def _within_a_host(mesh: MeshShape, devices_per_host: int) -> dict[str, int]:
    """Count, along each mesh axis, the devices that share a host. A stage's last axes fill a host first."""
    counts = {}
    left = devices_per_host
    for axis, size in reversed(mesh._replace(pipeline=1)._asdict().items()):
        counts[axis] = math.gcd(size, left)
        left = left // size if counts[axis] == size else 1
    return counts


class TrafficModel:
    """Estimates one model's traffic on any mesh."""

    def __init__(
        self, model: Architecture, trained: Sequence[Parameter], frozen: Sequence[Parameter], itemsize: int
    ) -> None:
        """`itemsize` is the bytes of an activation, and of a weight that is being gathered."""
        # An embedding that is not also the head sends only the rows that are looked up.
        unsent = () if model.tie_word_embeddings else (EMBEDDING,)
        self._weights = [(each, each in trained) for each in (*trained, *frozen) if each.name not in unsent]
        self._layers = Counter(model.all_layers).items()
        self._hidden_size = model.hidden_size
        self._itemsize = itemsize

    def _collectives(self, mesh: MeshShape) -> Iterator[_Collective]:
        """List one device's collectives, with sizes in bytes for each of its tokens."""
        for parameter, is_trained in self._weights:
            for axes, size in _of_weight(parameter, mesh, self._itemsize, is_trained):
                yield _Collective(axes, size / TOKENS)
        for layer, count in self._layers:
            for axes, values in _of_layer(layer, mesh, self._hidden_size):
                yield _Collective(axes, count * values * self._itemsize)

    def on(self, mesh: MeshShape, devices_per_host: int) -> Traffic:
        """Estimate the traffic. That between a pipeline's stages is small, and is left out."""
        sizes, local_sizes = mesh._asdict(), _within_a_host(mesh, devices_per_host)
        total = between_hosts = 0.0
        for axes, size in self._collectives(mesh):
            ring = math.prod(sizes[axis] for axis in axes)
            local = math.prod(local_sizes[axis] for axis in axes)
            sent = mesh.tensor * size * (ring - 1) / ring  # The devices along `tensor` all have the same tokens.
            total += sent
            between_hosts += sent / local if local < ring else 0
        return Traffic(total - between_hosts, between_hosts)
