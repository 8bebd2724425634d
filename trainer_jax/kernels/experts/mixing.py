"""Runs each token through its chosen experts. No token is dropped, and the cost follows the number chosen.

The devices along the `expert` axis exchange their tokens, and each takes the pairs of a token and one of its own
experts. It sorts them by expert, and loops over as many tiles of them as there are. So an uneven load takes no more
memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Float, Int

from trainer_jax.kernels.dtypes import gathered_in
from trainer_jax.kernels.experts.dispatch import Carry, Round, add_rows, over_rounds, take_rows
from trainer_jax.kernels.experts.grouped import ExpertKernel
from trainer_jax.kernels.experts.mlps import ExpertWeights, Groups
from trainer_jax.kernels.experts.tiles import Load, Tiles
from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import sharding

# The gradients of the tokens, of their gates, and of the gathered weights unless they are frozen.
Gradients = tuple[Array, Array, ExpertWeights | None]


def _dtype_in_use(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> jnp.dtype:
    """Return `compute` for a matrix. A bias keeps its own dtype."""
    return compute if len(axes) == 3 else weight.dtype


def _cast(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> Array:
    return weight.astype(_dtype_in_use(weight, axes, compute))


def _gathered(weight: Array, axes: tuple[str, ...], compute: jnp.dtype) -> Array:
    """Gather the shards of a weight's `expert_embed` axis, as [shards, experts, ...]."""
    if "expert_embed" not in axes:
        return weight[None]

    def gather(shard: Array) -> Array:
        mesh_axes = MESH_AXES["expert_embed"]
        return jax.lax.all_gather(shard, mesh_axes) if jax.lax.axis_size(mesh_axes) > 1 else shard[None]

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
        return take_rows(x, self.tokens), take_rows(gates.ravel(), self.pairs), jax.tree.map(self.part_of, shards)

    def add_part(self, total: Array, part: Array) -> Array:
        """Add to this tile's experts in the gradient of a gathered weight."""
        total = jax.lax.dynamic_update_slice_in_dim(total, self.part_of(total) + part, self.first_expert, 1)
        # Left free, XLA keeps the sum in the order of the joined weight, and then copies it twice to scatter it.
        return with_layout_constraint(total, Layout(tuple(range(total.ndim))))


def _over_tiles(
    kernel: ExpertKernel, chosen: Array, experts: int, even: int, add: Callable[[Tile, Carry], Carry], sums: Carry
) -> Carry:
    """Update `sums` with each tile of the pairs that belong to this device's `experts`. About `even` pairs do."""
    # Number this device's experts from zero. The pairs of all other experts sort last.
    expert = chosen.ravel() - jax.lax.axis_index("expert") * experts
    expert = jnp.where((expert >= 0) & (expert < experts), expert, experts)
    ends = (expert <= jnp.arange(experts)[:, None]).sum(1)
    all_tiles = kernel.tiling(Load(ends, even, len(expert)))
    order = jnp.pad(jnp.argsort(expert), (0, max(tiles.rows for tiles in all_tiles)))

    def add_tile(tiles: Tiles, number: Array, sums: Carry) -> Carry:
        start, first_expert = tiles.starts[number], tiles.first_experts[number]
        group_ends = jnp.clip(jax.lax.dynamic_slice_in_dim(ends, first_expert, tiles.experts) - start, 0, tiles.rows)
        is_pair = jnp.arange(tiles.rows) < group_ends[-1]
        pairs = jnp.where(is_pair, jax.lax.dynamic_slice_in_dim(order, start, tiles.rows), len(expert))
        groups = Groups(jnp.diff(group_ends, prepend=0), kernel.product)
        return add(Tile(pairs, pairs // chosen.shape[1], first_expert, groups), sums)

    for tiles in all_tiles:
        with jax.named_scope(f"tiles_of_{tiles.rows}_rows_and_{tiles.experts}_experts"):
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


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))  # JAX cannot reverse a loop whose length depends on the data.
def _mix(kernel: ExpertKernel, frozen: bool, x: Array, chosen: Array, gates: Array, shards: ExpertWeights) -> Array:
    """Sum the outputs of the chosen experts for each of this device's tokens."""
    cast = _map_weights(_cast, shards, compute=x.dtype)
    experts = shards.down.shape[1]

    def add_round(exchange: Round, y: Array) -> Array:
        all_x, all_chosen, all_gates = exchange.send(x), exchange.send(chosen, fill=-1), exchange.send(gates)

        def add_tile(tile: Tile, total: Array) -> Array:
            return add_rows(total, tile.tokens, tile.mlp(*tile.inputs(all_x, all_gates, cast)))

        total = _over_tiles(kernel, all_chosen, experts, chosen.size, add_tile, _zeros_by_token(all_x, all_chosen))
        return exchange.add_returned(y, total.astype(x.dtype))

    return over_rounds(chosen, experts, add_round, jnp.zeros_like(x))


def _mix_backward(kernel: ExpertKernel, frozen: bool, inputs: tuple[Any, ...], d_y: Array) -> tuple[Any, ...]:
    """Compute each tile's activations again, and add up its gradients. A weight's gradient has the weight's dtype."""
    x, chosen, gates, shards = inputs
    cast = _map_weights(_cast, shards, compute=x.dtype)
    experts = shards.down.shape[1]

    def add_round(exchange: Round, sums: Gradients) -> Gradients:
        all_x, all_chosen, all_gates = exchange.send(x), exchange.send(chosen, fill=-1), exchange.send(gates)
        all_d_y = exchange.send(d_y)

        def add_tile(tile: Tile, sums: Gradients) -> Gradients:
            d_x, d_gates, d_shards = sums
            _, backward = jax.vjp(tile.mlp, *tile.inputs(all_x, all_gates, cast))
            of_x, of_gates, of_shards = backward(take_rows(all_d_y, tile.tokens))
            # Without the barrier, XLA sums each gate's gradient inside the scatter, and reads the activations again.
            of_gates = jax.lax.optimization_barrier(of_gates)
            d_shards = None if frozen else jax.tree.map(tile.add_part, d_shards, of_shards)
            return add_rows(d_x, tile.tokens, of_x), add_rows(d_gates, tile.pairs, of_gates), d_shards

        d_x, d_gates, d_shards = sums
        before = _zeros_by_token(all_x, all_chosen), jnp.zeros_like(all_gates.ravel()), d_shards
        all_d_x, all_d_gates, d_shards = _over_tiles(kernel, all_chosen, experts, chosen.size, add_tile, before)
        d_x = exchange.add_returned(d_x, all_d_x.astype(x.dtype))
        return d_x, exchange.add_returned(d_gates, all_d_gates.reshape(all_gates.shape)), d_shards

    zeros = jax.tree.map(jnp.zeros_like, (x, gates, None if frozen else shards))
    d_x, d_gates, d_shards = over_rounds(chosen, experts, add_round, zeros)
    return d_x, None, d_gates, d_shards


_mix.defvjp(lambda kernel, frozen, *inputs: (_mix(kernel, frozen, *inputs), inputs), _mix_backward)


def _on_device(
    kernel: ExpertKernel, frozen: bool, x: Array, chosen: Array, gates: Array, weights: ExpertWeights
) -> Array:
    shards = _map_weights(_gathered, weights, compute=x.dtype)
    by_token = (jax.lax.collapse(each, 0, 2) for each in (x, chosen, gates))
    y = _mix(kernel, frozen, *by_token, shards).reshape(x.shape)
    return jax.lax.psum(y, "tensor") if jax.lax.axis_size("tensor") > 1 else y


def _spec(mesh: Mesh, *axes: str) -> PartitionSpec:
    # A gradient is summed over the mesh axes that its spec leaves out. A lone CPU would copy it for that.
    return PartitionSpec(mesh.axis_names) if mesh.size == 1 else sharding(mesh, *axes).spec


def run_experts(
    x: Float[Array, "rows tokens embed"],
    chosen: Int[Array, "rows tokens per_token"],
    gates: Float[Array, "rows tokens per_token"],
    weights: ExpertWeights,
    mesh: Mesh,
    kernel: ExpertKernel,
    frozen: bool = False,
) -> Float[Array, "rows tokens embed"]:
    """Sum the outputs of each token's chosen experts, weighted by their gates. A negative expert number is skipped.

    `frozen` weights get no gradient. XLA cannot be trusted to remove an unused one from nested loops.
    """
    of_tokens = _spec(mesh, "batch", "tokens")
    specs = [_spec(mesh, *axes) for axes in weights.axes()]
    of_weights = jax.tree.unflatten(jax.tree.structure(weights), specs)
    on_devices = jax.shard_map(
        partial(_on_device, kernel, frozen),
        mesh=mesh,
        in_specs=(of_tokens, of_tokens, of_tokens, of_weights),
        out_specs=of_tokens,
        check_vma=False,
    )
    return on_devices(x, chosen, gates, weights)
