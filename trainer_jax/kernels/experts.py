"""Runs each token through its chosen experts. No token is dropped, and the cost follows the number chosen.

The devices along the `expert` axis pool their tokens, and each takes the pairs of a token and one of its own experts.
It sorts them by expert, and loops over as many tiles of them as there are. So an uneven load takes no more memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from bridge.models.experts import SWIGLU_ALPHA, SWIGLU_LIMIT
from trainer_jax.kernels.dtypes import gathered_in
from trainer_jax.kernels.expert_tiles import Load, Tiles, Tiling
from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import sharding

Carry = TypeVar("Carry")
Gates = Float[Array, "rows 1"]


class Groups(NamedTuple):
    """The rows of a tile, which lie in one group for each of its experts."""

    sizes: Int[Array, "experts"]

    def product(self, x: Array, weight: Array, inputs_first: bool = False) -> Array:
        """Multiply each row with its expert's matrix. The rows past the last group get arbitrary values.

        `weight` is [experts, outputs, inputs], or with `inputs_first` it is [experts, inputs, outputs].
        """
        if len(weight) == 1:
            return jnp.einsum("ri,io->ro" if inputs_first else "ri,oi->ro", x, weight[0])
        return jax.lax.ragged_dot(x, weight if inputs_first else weight.mT, self.sizes)

    def bias(self, rows: int, bias: Float[Array, "experts outputs"]) -> Array:
        """Return each row's bias. The rows past the last group add nothing to its gradient."""
        if len(bias) == 1:
            return bias
        expert = (jnp.arange(rows)[:, None] >= self.sizes.cumsum()).sum(-1)
        return bias.at[expert].get(mode="fill", fill_value=0)


class GatedExperts(NamedTuple):
    """The weights of experts that compute `down(silu(gate(x)) * up(x))`."""

    gate: Array
    up: Array
    down: Array

    @staticmethod
    def axes() -> list[tuple[str, ...]]:
        widening = "experts", "expert_mlp", "expert_embed"
        return [widening, widening, ("experts", "expert_embed", "expert_mlp")]

    def mlp(self, groups: Groups, x: Array, gates: Gates) -> Array:
        """Return the outputs times `gates`. These apply before `down`, so the backward pass need not repeat it."""
        gate, up = (groups.product(x, weight).astype(jnp.float32) for weight in (self.gate, self.up))
        return groups.product((jax.nn.silu(gate) * up * gates).astype(x.dtype), self.down)


def _clamped_swiglu(gate_up: Array) -> Array:
    gate, up = jnp.unstack(gate_up.reshape(*gate_up.shape[:-1], -1, 2), axis=-1)
    gate = jnp.minimum(gate, SWIGLU_LIMIT).astype(jnp.float32)
    up = jnp.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT).astype(jnp.float32)
    return gate * jax.nn.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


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

    def mlp(self, groups: Groups, x: Array, gates: Gates) -> Array:
        gate_up = groups.product(x, self.gate_up, inputs_first=True) + groups.bias(len(x), self.gate_up_bias)
        activated = _clamped_swiglu(gate_up.astype(x.dtype)) * gates
        # The outputs are summed over the `tensor` axis, so each device adds its share of the bias.
        bias = groups.bias(len(x), self.down_bias) / jax.lax.axis_size("tensor")
        y = groups.product(activated.astype(x.dtype), self.down, inputs_first=True)
        return (y + gates * bias).astype(x.dtype)


ExpertWeights = GatedExperts | ClampedExperts


def _dtype_in_use(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> jnp.dtype:
    """Return `compute` for a matrix. A bias keeps its own dtype."""
    return compute if len(axes) == 3 else weight.dtype


def _cast(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> Array:
    return weight.astype(_dtype_in_use(weight, axes, compute))


def _gathered(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> Array:
    """Gather the shards of a weight's `expert_embed` axis, as [shards, experts, ...]."""
    if "expert_embed" not in axes:
        return weight[None]
    gather = partial(jax.lax.all_gather, axis_name=MESH_AXES["expert_embed"])
    return gathered_in(_dtype_in_use(weight, axes, compute), gather, weight)


def _joined(shards: Array, axes: tuple[str, ...]) -> Array:
    """Join the shards that `_gathered` returns. Done for each tile, this saves a copy of the layer's weights."""
    axis = axes.index("expert_embed") if "expert_embed" in axes else 0
    return jax.lax.collapse(jnp.moveaxis(shards, 0, axis), axis, axis + 2)


def _map_weights(function: Callable[..., Array], weights: ExpertWeights, **options: Any) -> ExpertWeights:
    """Apply `function` to each weight and its logical axes."""
    return type(weights)(*map(partial(function, **options), weights, weights.axes()))


class Tile(NamedTuple):
    """Some consecutive pairs of token and expert. A row of padding has a pair and a token that are out of bounds."""

    pairs: Int[Array, "rows"]
    tokens: Int[Array, "rows"]
    first_expert: Array
    groups: Groups

    def mlp(self, x: Array, gates: Array, shards: ExpertWeights) -> Array:
        return _map_weights(_joined, shards).mlp(self.groups, x, gates[:, None])

    def part_of(self, weight: Array) -> Array:
        """Take this tile's experts out of a gathered weight."""
        return jax.lax.dynamic_slice_in_dim(weight, self.first_expert, len(self.groups.sizes), 1)

    def inputs(self, x: Array, gates: Array, shards: ExpertWeights) -> tuple[Array, Array, ExpertWeights]:
        """Take the arguments of `mlp` out of those of all tiles."""
        return _rows(x, self.tokens), _rows(gates.ravel(), self.pairs), jax.tree.map(self.part_of, shards)

    def add_part(self, total: Array, part: Array) -> Array:
        """Add to this tile's experts in the gradient of a gathered weight."""
        return jax.lax.dynamic_update_slice_in_dim(total, self.part_of(total) + part, self.first_expert, 1)


def _rows(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="fill", fill_value=0)


def _add_rows(total: Array, places: Array, rows: Array) -> Array:
    return total.at[places].add(rows.astype(total.dtype), mode="drop")


def _over_tiles(tiling: Tiling, chosen: Array, experts: int, add: Callable[[Tile, Carry], Carry], sums: Carry) -> Carry:
    """Update `sums` with each tile of the pairs that belong to this device's `experts`."""
    # Number this device's experts from zero. The pairs of all other experts sort last.
    expert = chosen.ravel() - jax.lax.axis_index("expert") * experts
    expert = jnp.where((expert >= 0) & (expert < experts), expert, experts)
    ends = (expert <= jnp.arange(experts)[:, None]).sum(1)
    all_tiles = tiling(Load(ends, len(expert), jax.lax.axis_size("expert")))
    order = jnp.pad(jnp.argsort(expert), (0, max(tiles.rows for tiles in all_tiles)))

    def add_tile(tiles: Tiles, number: Array, sums: Carry) -> Carry:
        start, first_expert = tiles.starts[number], tiles.first_experts[number]
        group_ends = jnp.clip(jax.lax.dynamic_slice_in_dim(ends, first_expert, tiles.experts) - start, 0, tiles.rows)
        is_pair = jnp.arange(tiles.rows) < group_ends[-1]
        pairs = jnp.where(is_pair, jax.lax.dynamic_slice_in_dim(order, start, tiles.rows), len(expert))
        return add(Tile(pairs, pairs // chosen.shape[1], first_expert, Groups(jnp.diff(group_ends, prepend=0))), sums)

    for tiles in all_tiles:
        with jax.named_scope(f"expert_tiles_of_{tiles.rows}"):
            sums = jax.lax.fori_loop(0, tiles.used, partial(add_tile, tiles), sums)
    return sums


def _zeros_by_token(x: Array, chosen: Array) -> Array:
    """Start each token's sum over this device's experts.

    The sum over the devices is in the dtype of `x`. So float32 gains little where a device has about one of the terms.
    """
    dtype = jnp.float32 if chosen.shape[1] > jax.lax.axis_size("expert") else x.dtype
    # Without the barrier, the zeros would be made before the loop over layers, and copied in each layer.
    zero, _ = jax.lax.optimization_barrier((jnp.zeros((), dtype), chosen))
    return jnp.broadcast_to(zero, x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))  # JAX cannot reverse a loop whose length depends on the data.
def _mix(tiling: Tiling, x: Array, chosen: Array, gates: Array, shards: ExpertWeights) -> Array:
    """Sum the outputs of this device's experts for each token."""
    cast = _map_weights(_cast, shards, compute=x.dtype)

    def add(tile: Tile, total: Array) -> Array:
        return _add_rows(total, tile.tokens, tile.mlp(*tile.inputs(x, gates, cast)))

    return _over_tiles(tiling, chosen, shards.down.shape[1], add, _zeros_by_token(x, chosen)).astype(x.dtype)


def _mix_backward(tiling: Tiling, inputs: tuple[Any, ...], d_y: Array) -> tuple[Array, None, Array, ExpertWeights]:
    """Compute each tile's activations again, and add up its gradients. A weight's gradient has the weight's dtype."""
    x, chosen, gates, shards = inputs
    cast = _map_weights(_cast, shards, compute=x.dtype)

    def add(tile: Tile, sums: tuple[Array, Array, ExpertWeights]) -> tuple[Array, Array, ExpertWeights]:
        d_x, d_gates, d_shards = sums
        _, backward = jax.vjp(tile.mlp, *tile.inputs(x, gates, cast))
        of_x, of_gates, of_shards = backward(_rows(d_y, tile.tokens))
        d_shards = jax.tree.map(tile.add_part, d_shards, of_shards)
        return _add_rows(d_x, tile.tokens, of_x), _add_rows(d_gates, tile.pairs, of_gates), d_shards

    zeros = _zeros_by_token(x, chosen), jnp.zeros_like(gates.ravel()), jax.tree.map(jnp.zeros_like, shards)
    d_x, d_gates, d_shards = _over_tiles(tiling, chosen, shards.down.shape[1], add, zeros)
    return d_x.astype(x.dtype), None, d_gates.reshape(gates.shape), d_shards


_mix.defvjp(lambda tiling, *inputs: (_mix(tiling, *inputs), inputs), _mix_backward)


def _pooled(x: Array) -> Array:
    """Gather the tokens of all devices along the `expert` axis, as [tokens, features]."""
    return jax.lax.all_gather(x.reshape(-1, x.shape[-1]), "expert", tiled=True)


def _on_device(tiling: Tiling, x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
    shards = _map_weights(_gathered, weights, compute=x.dtype)
    total = _mix(tiling, _pooled(x), _pooled(chosen), _pooled(gates), shards)
    own_tokens = jax.lax.psum_scatter(total, "expert", tiled=True)
    return jax.lax.psum(own_tokens, "tensor").reshape(x.shape)


def run_experts(
    x: Float[Array, "rows tokens embed"],
    chosen: Int[Array, "rows tokens per_token"],
    gates: Float[Array, "rows tokens per_token"],
    weights: ExpertWeights,
    mesh: Mesh,
    tiling: Tiling,
) -> Float[Array, "rows tokens embed"]:
    """Sum the outputs of each token's chosen experts, weighted by their gates. A negative expert number is skipped."""
    of_tokens = sharding(mesh, "batch", "tokens").spec
    specs = [sharding(mesh, *axes).spec for axes in weights.axes()]
    of_weights = jax.tree.unflatten(jax.tree.structure(weights), specs)
    on_devices = jax.shard_map(
        partial(_on_device, tiling),
        mesh=mesh,
        in_specs=(of_tokens, of_tokens, of_tokens, of_weights),
        out_specs=of_tokens,
        check_vma=False,
    )
    return on_devices(x, chosen, gates, weights)
