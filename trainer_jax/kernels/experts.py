"""Runs each token through its chosen experts. No token is dropped, and the cost follows the number chosen.

The pairs of a token and an expert are sorted by expert, so that each product is a grouped one. The devices along the
`expert` axis pool their tokens, and each takes the pairs of its own experts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from bridge.models.experts import SWIGLU_ALPHA, SWIGLU_LIMIT, round_size
from trainer_jax.kernels.dtypes import gathered_in
from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import sharding

Pairs = Float[Array, "pairs embed"]
GroupSizes = Int[Array, "experts"]


class Product(Protocol):
    """Multiplies each row of `x` with its expert's matrix, and adds its expert's bias.

    `weight` is [experts, outputs, inputs], or with `inputs_first` it is [experts, inputs, outputs].
    """

    def __call__(self, x: Array, weight: Array, bias: Array | None = None, inputs_first: bool = False) -> Array: ...


class GatedExperts(NamedTuple):
    """The weights of experts that compute `down(silu(gate(x)) * up(x))`."""

    gate: Array
    up: Array
    down: Array

    @staticmethod
    def axes() -> list[tuple[str, ...]]:
        widening = "experts", "expert_mlp", "expert_embed"
        return [widening, widening, ("experts", "expert_embed", "expert_mlp")]

    def mlp(self, product: Product, x: Array) -> Array:
        return product(jax.nn.silu(product(x, self.gate)) * product(x, self.up), self.down)


@partial(jax.checkpoint, prevent_cse=False)  # Otherwise the backward pass would keep its steps, in float32.
def _clamped_swiglu(gate_up: Array) -> Array:
    gate, up = jnp.unstack(gate_up.reshape(*gate_up.shape[:-1], -1, 2), axis=-1)
    gate = jnp.minimum(gate, SWIGLU_LIMIT).astype(jnp.float32)
    up = jnp.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT).astype(jnp.float32)
    return (gate * jax.nn.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)).astype(gate_up.dtype)


class ClampedExperts(NamedTuple):
    """The weights of gpt-oss's experts. In `gate_up`, the outputs of the gate and of the up projection alternate."""

    gate_up: Array
    gate_up_bias: Array
    down: Array
    down_bias: Array

    @staticmethod
    def axes() -> list[tuple[str, ...]]:
        gate_up = [("experts", "expert_embed", "expert_mlp"), ("experts", "expert_mlp")]
        return [*gate_up, ("experts", "expert_mlp", "expert_embed"), ("experts", "expert_embed")]

    def mlp(self, product: Product, x: Array) -> Array:
        activated = _clamped_swiglu(product(x, self.gate_up, self.gate_up_bias, inputs_first=True))
        # The outputs are summed over the `tensor` axis, so each device adds its share of the bias.
        bias = self.down_bias / jax.lax.axis_size("tensor")
        return product(activated, self.down, bias, inputs_first=True)


ExpertWeights = GatedExperts | ClampedExperts
# Runs rows that are sorted by expert through their experts' MLPs.
GroupedMLP = Callable[[Pairs, GroupSizes, ExpertWeights], Pairs]


def ragged(x: Pairs, sizes: GroupSizes, weights: ExpertWeights) -> Pairs:
    """Compute the grouped MLP with XLA's ragged product."""

    def product(x: Array, weight: Array, bias: Array | None = None, inputs_first: bool = False) -> Array:
        y = jax.lax.ragged_dot(x, weight if inputs_first else weight.swapaxes(1, 2), sizes)
        return y if bias is None else (y + bias[_group_of(jnp.arange(len(x)), sizes)]).astype(y.dtype)

    return weights.mlp(product, x)


def _group_of(places: Array, lengths: Array) -> Array:
    """Return the group that each place is in, when groups of these lengths lie end to end."""
    return (places[:, None] >= lengths.cumsum()[:-1]).sum(-1)


def tiled(x: Pairs, sizes: GroupSizes, weights: ExpertWeights) -> Pairs:
    """Compute the grouped MLP by padding each expert's rows to whole tiles, and multiplying the tiles as one batch."""
    # A tile is half of an expert's rows under an even load, so padding adds at most half to the work.
    tile_rows = -(-len(x) // (2 * len(sizes)))
    max_tiles = len(x) // tile_rows + len(sizes)
    tiles_per_expert = -(-sizes // tile_rows)

    rows = jnp.arange(len(x))
    padding = tiles_per_expert * tile_rows - sizes
    padded_rows = rows + (padding.cumsum() - padding)[_group_of(rows, sizes)]
    padded = jnp.zeros((max_tiles * tile_rows, x.shape[1]), x.dtype).at[padded_rows].set(x, unique_indices=True)

    expert_of_tile = _group_of(jnp.arange(max_tiles), tiles_per_expert)

    def product(x: Array, weight: Array, bias: Array | None = None, inputs_first: bool = False) -> Array:
        y = jnp.einsum("nti,nio->nto" if inputs_first else "nti,noi->nto", x, weight[expert_of_tile])
        return y if bias is None else (y + bias[expert_of_tile, None]).astype(y.dtype)

    y = weights.mlp(product, padded.reshape(max_tiles, tile_rows, -1))
    return y.reshape(max_tiles * tile_rows, -1).at[padded_rows].get(unique_indices=True)


def grouped_mlp_for(platform: str) -> GroupedMLP:
    """Choose the grouped MLP. Outside a TPU, XLA's ragged product would multiply every row with every expert."""
    return ragged if platform == "tpu" else tiled


def _gather_embed(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> Array:
    """Make the weight's `expert_embed` axis whole. A matrix becomes `compute`, and a bias keeps its dtype."""
    if "expert_embed" not in axes:
        return weight
    axis = axes.index("expert_embed")
    dtype = compute if weight.ndim == 3 else weight.dtype

    def gather(weight: Array) -> Array:
        # Gather along a new first axis. Asked for an inner one, XLA keeps a transposed copy of every layer's weights.
        parts = jnp.moveaxis(jax.lax.all_gather(weight, MESH_AXES["expert_embed"]), 0, axis)
        return jax.lax.collapse(parts, axis, axis + 2)

    return gathered_in(dtype, gather, weight).astype(dtype)


def _pooled(x: Array) -> Array:
    """Gather the tokens of all devices along the `expert` axis, as [tokens, features]."""
    return jax.lax.all_gather(x.reshape(-1, x.shape[-1]), "expert", tiled=True)


def _on_device(grouped_mlp: GroupedMLP, x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
    shape = x.shape
    per_token = chosen.shape[-1]
    local_experts = len(weights.down)
    weights = type(weights)(*map(partial(_gather_embed, compute=x.dtype), weights, weights.axes()))
    x, chosen, gates = _pooled(x), _pooled(chosen), _pooled(gates)

    # Number this device's experts from zero. The pairs of all other experts sort last.
    expert = chosen.ravel() - jax.lax.axis_index("expert") * local_experts
    expert = jnp.where((expert >= 0) & (expert < local_experts), expert, local_experts)
    group_ends = (expert[:, None] <= jnp.arange(local_experts)).sum(0)
    size = round_size(len(expert), jax.lax.axis_size("expert"))
    rounds = jnp.pad(jnp.argsort(expert), (0, -len(expert) % size)).reshape(-1, size)

    def add_round(total: Array, start: Array, pairs: Array) -> Array:
        tokens = pairs // per_token
        # What a grouped product leaves in the rows past its last group is arbitrary, forwards and backwards.
        is_local = (start + jnp.arange(size) < group_ends[-1])[:, None]
        inputs = jnp.where(is_local, x[tokens], 0)
        group_sizes = jnp.diff(jnp.clip(group_ends - start, 0, size), prepend=0)
        y = grouped_mlp(inputs, group_sizes, weights)
        return total.at[tokens].add(jnp.where(is_local, y, 0) * gates.ravel()[pairs, None])

    @jax.checkpoint  # Otherwise the backward pass would keep the activations of every round.
    def add_unless_empty(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        start, pairs = inputs
        if len(rounds) == 1:
            return add_round(total, start, pairs), None
        return jax.lax.cond(start < group_ends[-1], add_round, lambda total, *_: total, total, start, pairs), None

    starts = size * jnp.arange(len(rounds))
    total, _ = jax.lax.scan(add_unless_empty, jnp.zeros(x.shape, jnp.float32), (starts, rounds))
    own_tokens = jax.lax.psum_scatter(total.astype(x.dtype), "expert", tiled=True)
    return jax.lax.psum(own_tokens, "tensor").reshape(shape)


def run_experts(
    x: Float[Array, "rows tokens embed"],
    chosen: Int[Array, "rows tokens per_token"],
    gates: Float[Array, "rows tokens per_token"],
    weights: ExpertWeights,
    mesh: Mesh,
    grouped_mlp: GroupedMLP,
) -> Float[Array, "rows tokens embed"]:
    """Sum the outputs of each token's chosen experts, weighted by their gates. A negative expert number is skipped."""
    of_tokens = sharding(mesh, "batch", "tokens").spec
    specs = [sharding(mesh, *axes).spec for axes in weights.axes()]
    of_weights = jax.tree.unflatten(jax.tree.structure(weights), specs)
    on_devices = jax.shard_map(
        partial(_on_device, grouped_mlp),
        mesh=mesh,
        in_specs=(of_tokens, of_tokens, of_tokens, of_weights),
        out_specs=of_tokens,
        check_vma=False,
    )
    return on_devices(x, chosen, gates, weights)
