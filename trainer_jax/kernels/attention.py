"""Attention over packed rows on a mesh: the plain formula, or a kernel that each device runs on its own part."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Bool, Int

from bridge.models.layer_kind import AttentionSpec
from trainer_jax.balancing import deal_blocks
from trainer_jax.kernels.block_sizes import query_block
from trainer_jax.parallel.exchange import exchange, routes
from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import laid_out, sharding

# Takes queries, keys and values, each [rows, tokens, heads, width], and then the sinks [heads] if the spec has them.
Attend = Callable[..., Array]
# The name under which rematerialisation can keep what a kernel's backward pass needs from its forward pass.
RESIDUAL = "attention"

QUERY_AXES = ("batch", "tokens", "heads")
# Under context parallelism a device has a share of the queries, and gathers the keys and values of the whole row.
KEY_AXES = ("batch", None, "kv_heads")


class Row(NamedTuple):
    """What decides which keys of a packed row each query sees. `ends` and `positions` are the `Microbatch`'s."""

    ends: Int[Array, "keys"]
    positions: Int[Array, "keys"]
    columns: Int[Array, "queries"]
    """The queries' places in the row. They are consecutive within each of a kernel's blocks, but not across them."""


class Kernel(NamedTuple):
    """An implementation of attention for one row, whose queries and keys are whole blocks."""

    name: str
    block: int
    plan: Callable[[AttentionSpec, Row], Any]
    """Works out which blocks to visit. It raises `NotImplementedError` for a spec that the kernel cannot compute."""
    attend: Callable[..., Array]
    """Takes the spec, the plan, and the arguments of `Attend` without their axis of rows."""
    least_width: int = 0
    """Narrower rows take the plain formula."""
    dense_mask: bool = False
    """Whether the plan stores the mask of every query and key."""
    skips_blocks: bool = True
    """Whether it skips hidden keys. Only then do some queries cost more than others."""
    scratch_arrays: int = 0
    """How many arrays of the queries' size it needs for a while, besides its inputs and results."""


def visible(row: Row, window: int | None, keys: Int[Array, "keys"] | None = None) -> Bool[Array, "queries keys"]:
    """Say which `keys`, by default of all, each query sees. Key `k` is seen from column `k` to `ends[k] - 1`."""
    ends, positions = (row.ends, row.positions) if keys is None else (row.ends[keys], row.positions[keys])
    keys = jnp.arange(len(ends)) if keys is None else keys
    columns = row.columns[:, None]
    seen = (keys <= columns) & (columns < ends)
    if window is None:
        return seen
    # Responses to a shared prompt lie end to end, so the distance in columns can exceed that in the sequence.
    return seen & (row.positions.at[columns].get(mode="clip") - positions < window)


def pad_axis(x: Array, axis: int, size: int) -> Array:
    """Append zeros along `axis` until it has this size."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)


def _whole_blocks(x: Array, block: int) -> Array:
    return pad_axis(x, 0, len(x) + -len(x) % block)


def _formula(
    spec: AttentionSpec, mask: Array, query: Array, key: Array, value: Array, sinks: Array | None = None
) -> Array:
    """Compute attention with all its scores in memory. `mask` is [..., 1, queries, keys]."""
    # JAX wants keys and values of one width. Zeros change neither the scores nor the other features.
    width = max(spec.key_width, spec.value_width)
    query, key, value = (pad_axis(each, -1, width) for each in (query, key, value))
    bias = None
    if sinks is not None:  # A sink is one more key and value of zeros, which all queries see. Its score is its bias.
        keys = key.shape[-3]
        key, value = (pad_axis(each, -3, keys + 1) for each in (key, value))
        mask = pad_axis(mask, -1, keys + 1).at[..., keys].set(True)
        bias = jnp.pad(sinks[:, None, None], [(0, 0), (0, 0), (keys, 0)])
    output = jax.nn.dot_product_attention(query, key, value, bias, mask, scale=spec.scale)
    return output[..., : spec.value_width]


def blockwise(block: int) -> Kernel:
    """Make a kernel of the plain formula that takes `block` queries at a time, and holds only their scores."""

    def attend(spec: AttentionSpec, row: Row, query: Array, key: Array, value: Array, *sinks: Array) -> Array:
        # The gradients of keys and values are summed over the blocks, and that sum must be float32.
        in_float32 = key.astype(jnp.float32), value.astype(jnp.float32)

        @jax.checkpoint
        def attend_block(inputs: tuple[Array, Array]) -> Array:
            queries, columns = inputs
            key, value = (each.astype(queries.dtype) for each in in_float32)
            mask = visible(row._replace(columns=columns), spec.window)
            return _formula(spec, mask[None], queries, key, value, *sinks)

        blocks = query.reshape(-1, block, *query.shape[1:]), row.columns.reshape(-1, block)
        return checkpoint_name(jax.lax.collapse(jax.lax.map(attend_block, blocks), 0, 2), RESIDUAL)

    return Kernel("plain attention in blocks", block, lambda spec, row: row, attend, skips_blocks=False)


def _plain_attention(spec: AttentionSpec, ends: Array, positions: Array, mesh: Mesh) -> Attend:
    columns = jnp.arange(ends.shape[1])
    mask = jax.vmap(lambda ends, positions: visible(Row(ends, positions, columns), spec.window))(ends, positions)
    mask = laid_out(mask, mesh, "batch", "tokens")[:, None]

    def attend(query: Array, key: Array, value: Array, *sinks: Array) -> Array:
        key = laid_out(key, mesh, *KEY_AXES)
        value = laid_out(value, mesh, *KEY_AXES)
        query = laid_out(query, mesh, *QUERY_AXES)
        return checkpoint_name(_formula(spec, mask, query, key, value, *sinks), RESIDUAL)

    return attend


def _deals_queries(spec: AttentionSpec, kernel: Kernel, queries_per_device: int, devices: int) -> bool:
    """Say whether context shards should trade blocks of queries, since a sequence's later ones see more keys."""
    has_short_window = spec.window is not None and spec.window <= queries_per_device  # That evens the work by itself.
    return devices > 1 and kernel.skips_blocks and queries_per_device > kernel.block and not has_short_window


def _kernel_attention(spec: AttentionSpec, ends: Array, positions: Array, mesh: Mesh, kernel: Kernel) -> Attend:
    devices = mesh.shape["context"]
    queries_per_device = ends.shape[1] // devices
    on_each_device = partial(jax.shard_map, mesh=mesh, check_vma=False)
    of_plans = PartitionSpec((*MESH_AXES["batch"], "context"))
    of_queries = sharding(mesh, *QUERY_AXES).spec
    of_keys = sharding(mesh, *KEY_AXES).spec
    of_sinks = [sharding(mesh, "heads").spec] if spec.sinks else []

    # Each device has one row, so these two functions take away the axis of rows and put it back.
    @on_each_device(in_specs=sharding(mesh, "batch").spec, out_specs=of_plans)
    def plan(ends: Array, positions: Array) -> Any:
        ends, positions = _whole_blocks(ends.squeeze(0), kernel.block), _whole_blocks(positions[0], kernel.block)
        here = jax.lax.axis_index("context")
        starts = queries_per_device * jnp.arange(devices)[:, None] + jnp.arange(0, queries_per_device, kernel.block)
        both_ways = None
        if _deals_queries(spec, kernel, queries_per_device, devices):
            dealt = deal_blocks(ends, starts.ravel(), kernel.block, spec.window, devices)
            starts, both_ways = starts.ravel()[dealt], routes(dealt)
        columns = (starts[here, :, None] + jnp.arange(kernel.block)).ravel()
        return jax.tree.map(lambda x: x[None], (kernel.plan(spec, Row(ends, positions, columns)), both_ways))

    @on_each_device(in_specs=(of_plans, of_queries, of_keys, of_keys, *of_sinks), out_specs=of_queries)
    def attend(plan: Any, query: Array, key: Array, value: Array, *sinks: Array) -> Array:
        plan, both_ways = jax.tree.map(lambda x: x[0], plan)
        query, key, value = (_whole_blocks(each[0], kernel.block) for each in (query, key, value))
        if both_ways is None:
            output = kernel.attend(spec, plan, query, key, value, *sinks)
        else:
            out, back = both_ways
            output = exchange(kernel.attend(spec, plan, exchange(query, out, back), key, value, *sinks), back, out)
        return output[None, :queries_per_device]

    return partial(attend, plan(ends, positions))


def attention_for(
    spec: AttentionSpec,
    ends: Int[Array, "rows tokens"],
    positions: Int[Array, "rows tokens"],
    mesh: Mesh,
    kernel: Kernel | None,
) -> Attend:
    """Make the attention function for one micro-batch. The mask is worked out here, once for all layers with this spec.

    Without a `kernel` it uses the plain formula, in blocks if the row is long.
    """
    queries_per_device = ends.shape[1] // mesh.shape["context"]
    block = query_block(queries_per_device, ends.shape[1])
    if kernel and ends.shape[1] < kernel.least_width:
        kernel = None
    if kernel is None and block == queries_per_device:
        attend = _plain_attention(spec, ends, positions, mesh)
    else:
        attend = _kernel_attention(spec, ends, positions, mesh, kernel or blockwise(block))

    def checked(query: Array, key: Array, value: Array, *sinks: Array) -> Array:
        if len(sinks) != spec.sinks:
            raise ValueError(f"The attention spec has sinks = {spec.sinks}, but got {len(sinks)} arrays of sinks.")
        return attend(query, key, value, *sinks)

    return checked
