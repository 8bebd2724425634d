"""Takes what changed in the policy's weights off the devices, as pieces of HuggingFace's tensors.

Each device casts and compares its own shard, so no tensor is gathered. To compare, it needs the bits that were last
published. They are cast again just before the next update, when the step's activations are freed, rather than kept on
the device all the time.
"""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from bridge.hf.fp8 import BLOCK, FP8, SCALES, quantize
from bridge.models.names import Parameter, published_dtype, tensor_shapes
from bridge.transfer.delta import Changes
from bridge.transfer.pieces import Box, Piece
from trainer_jax.engine.shard_diff import ShardChanges, can_compare, find_changes
from trainer_jax.model.precision import rounded
from trainer_jax.model.weights import FlatWeights

Span = tuple[range, ...]  # The indices of a shard, along each axis.


def assign_owners(parameters: Sequence[Parameter], hosts: int) -> dict[str, int]:
    """Choose the host that serves each tensor, so that all hosts serve about as many values.

    No tensor is split, so a version has the same digest on any number of hosts.
    """
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(list(parameters)).items()}
    loads = [0] * hosts
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners


@partial(jax.jit, static_argnums=(1, 2, 3))
def _cast(parameter: Array, layout: NamedSharding, dtype: str, in_fp8: bool) -> tuple[Array, Array | None]:
    """Cast one parameter for publishing. Returns its bits as unsigned integers, and its scales if it is in FP8."""
    if in_fp8:
        height, width = layout.shard_shape(parameter.shape)[-2:]
        values, scales = quantize(rounded(parameter, dtype), jnp, (math.gcd(height, BLOCK), math.gcd(width, BLOCK)))
    else:
        values, scales = parameter.astype(dtype), None
    bits = jax.lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
    return jax.lax.with_sharding_constraint(bits, layout), scales


class _Shard(NamedTuple):
    """What one device has to report about a parameter, or about its scales."""

    parameter: Parameter
    suffix: str  # It is appended to each tensor's name, and is empty except for FP8's scales.
    dtype: np.dtype
    shape: tuple[int, ...]  # The shape of the whole array, and not of this shard.
    span: Span
    content: Array | ShardChanges

    def arrays(self) -> list[Array]:
        return self.content.arrays() if isinstance(self.content, ShardChanges) else [self.content]

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """Copy the content to the host, and cut it up by tensor. The names are without the suffix."""
        stacks = self.parameter.stacks
        names = [self.parameter.tensor(index) for index in product(*self.span[:stacks])]
        shape = self.shape[stacks:]
        own_shape = tuple(map(len, self.span[stacks:]))
        corner = tuple(axis.start for axis in self.span[stacks:])
        if not isinstance(self.content, ShardChanges):
            boxes = np.asarray(self.content).view(self.dtype).reshape(-1, *own_shape)
            yield from ((name, Box(shape, corner, values)) for name, values in zip(names, boxes, strict=True))
            return
        changes = self.content.on_host(np.dtype(f"u{self.dtype.itemsize}"))
        tensor, *index = np.unravel_index(changes.positions, (len(names), *own_shape))
        positions = np.ravel_multi_index([at + start for at, start in zip(index, corner, strict=True)], shape)
        bounds = np.searchsorted(tensor, np.arange(len(names) + 1))
        for name, start, stop in zip(names, bounds[:-1], bounds[1:], strict=True):
            if start < stop:
                yield name, Changes(positions[start:stop], changes.values[start:stop])


class Outgoing:
    """This host's part of one version. It is still on the devices, in arrays that later steps do not touch."""

    def __init__(self, shards: Sequence[_Shard], owners: dict[str, int]) -> None:
        self.size = sum(array.nbytes for shard in shards for array in shard.arrays())
        """How many bytes leave this host's devices."""
        self._shards = deque(shards)
        self._owners = owners

    def __iter__(self) -> Iterator[tuple[int, str, Piece]]:
        """Yield the serving host, the tensor's name and the piece, for each piece. This frees the devices' memory.

        It starts no computation, so any thread may do it. It can be done only once.
        """
        while self._shards:
            shard = self._shards.popleft()
            for name, piece in shard.pieces():
                yield self._owners[name], name + shard.suffix, piece


class ChangeTracker:
    """Knows which weights were last published, and finds how they have changed since."""

    def __init__(self, weights: FlatWeights, dtype: str, quantized: Collection[Parameter] = ()) -> None:
        self._weights = weights
        self._dtype = dtype
        self._parameters: dict[str, Parameter] = {name: each.parameter for name, each in weights.variables.items()}
        in_fp8 = {parameter.name for parameter in quantized}
        self._quantized = {name for name, parameter in self._parameters.items() if parameter.name in in_fp8}
        self._shardings = {name: like.sharding for name, like in weights.layout.items()}
        # JAX's arrays are immutable, so a parameter is as it was published for as long as it is the same object.
        self._published: dict[str, weakref.ref[Array]] = {}
        self._published_bits: dict[str, Array] = {}

    def keep_published_bits(self) -> None:
        """Cast the weights that are still as published, to compare with later. Call this just before an update."""
        for name in self._weights:
            shard_shape = self._shardings[name].shard_shape(self._weights[name].shape)
            if self._is_published(name) and can_compare(shard_shape, self._dtype_of(name).itemsize):
                self._published_bits[name], _ = self._cast(name)

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Wrap a block that moves the weights to other memory, which makes new arrays with the same values."""
        unchanged = [name for name in self._published if self._is_published(name)]
        yield
        self._mark_published(unchanged)

    def take_changes(self) -> Outgoing:
        """Find what changed since the last call, which at the first call is everything. Every host calls this."""
        shards: list[_Shard] = []
        for name, weight in self._weights.variables.items():
            if not self._is_published(name):
                shards += self._shards_of(name, self._weights.whole.index(weight.whole))
        self._published_bits.clear()
        self._mark_published(self._weights)
        return Outgoing(shards, self._owners)

    @cached_property
    def _owners(self) -> dict[str, int]:
        return assign_owners(self._weights.whole, jax.process_count())

    def _is_published(self, name: str) -> bool:
        return name in self._published and self._published[name]() is self._weights[name]

    def _mark_published(self, names: Collection[str]) -> None:
        self._published = {name: weakref.ref(self._weights[name]) for name in names}

    def _dtype_of(self, name: str) -> np.dtype:
        return FP8 if name in self._quantized else np.dtype(published_dtype(self._parameters[name].name, self._dtype))

    def _cast(self, name: str) -> tuple[Array, Array | None]:
        dtype = published_dtype(self._parameters[name].name, self._dtype)
        return _cast(self._weights[name], self._shardings[name], dtype, name in self._quantized)

    def _shards_of(self, name: str, number: int) -> Iterator[_Shard]:
        """Yield this host's shards of a parameter: their changes if those can be listed, and else all their values."""
        parameter = self._parameters[name]
        bits, scales = self._cast(name)
        old_bits = self._published_bits.pop(name, None)
        changes = None if old_bits is None else find_changes(old_bits, bits, self._shardings[name])
        for device, span, values in _shards_to_send(bits, number):
            if changes is None:
                yield _Shard(parameter, "", self._dtype_of(name), parameter.shape, span, values)
            elif device in changes:
                for array in changes[device].arrays():
                    array.copy_to_host_async()
                yield _Shard(parameter, "", self._dtype_of(name), parameter.shape, span, changes[device])
        if scales is not None:  # There is only one scale for each 16,384 values, so they always go whole.
            for _, span, values in _shards_to_send(scales, number):
                yield _Shard(parameter, SCALES, scales.dtype, scales.shape, span, values)


def _shards_to_send(array: Array, number: int) -> Iterator[tuple[jax.Device, Span, Array]]:
    """Yield the shards that this host sends.

    Of the devices that hold the same shard, only one sends it. The parameter's `number` picks it, to spread the work.
    """
    holders: dict[Span, list[jax.Device]] = defaultdict(list)
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        holders[tuple(range(size)[part] for size, part in zip(array.shape, index, strict=True))].append(device)
    local = {shard.device: shard.data for shard in array.addressable_shards}
    for span, devices in holders.items():
        device = sorted(devices, key=lambda each: each.id)[number % len(devices)]
        if device in local:
            yield device, span, local[device]
