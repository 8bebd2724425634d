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
from trainer_jax.kernels.block_sizes import query_block
from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import laid_out, sharding

# Takes queries, keys and values, each [rows, tokens, heads, width], and then the sinks [heads] if the spec has them.
Attend = Callable[..., Array]
# The name under which rematerialisation can keep what a kernel's backward pass needs from its forward pass.
RESIDUAL = "attention"

QUERY_AXES = ("batch", "tokens", "heads")
# Under context parallelism a device keeps its own queries, and gathers the keys and values of the whole row.
KEY_AXES = ("batch", None, "kv_heads")


class Row(NamedTuple):
    """What decides which keys of a packed row each query sees. `ends` and `positions` are the `Microbatch`'s."""

    ends: Int[Array, "keys"]
    positions: Int[Array, "keys"]
    columns: Int[Array, "queries"]
    """The queries' places in the row."""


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

    return Kernel("plain attention in blocks", block, lambda spec, row: row, attend)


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


def _kernel_attention(spec: AttentionSpec, ends: Array, positions: Array, mesh: Mesh, kernel: Kernel) -> Attend:
    queries_per_device = ends.shape[1] // mesh.shape["context"]
    on_each_device = partial(jax.shard_map, mesh=mesh, check_vma=False)
    of_plans = PartitionSpec((*MESH_AXES["batch"], "context"))
    of_queries = sharding(mesh, *QUERY_AXES).spec
    of_keys = sharding(mesh, *KEY_AXES).spec
    of_sinks = [sharding(mesh, "heads").spec] if spec.sinks else []

    # Each device has one row, so these two functions take away the axis of rows and put it back.
    @on_each_device(in_specs=sharding(mesh, "batch").spec, out_specs=of_plans)
    def plan(ends: Array, positions: Array) -> Any:
        first = jax.lax.axis_index("context") * queries_per_device
        columns = first + jnp.arange(queries_per_device + -queries_per_device % kernel.block)
        row = Row(_whole_blocks(ends.squeeze(0), kernel.block), _whole_blocks(positions[0], kernel.block), columns)
        return jax.tree.map(lambda x: x[None], kernel.plan(spec, row))

    @on_each_device(in_specs=(of_plans, of_queries, of_keys, of_keys, *of_sinks), out_specs=of_queries)
    def attend(plan: Any, query: Array, key: Array, value: Array, *sinks: Array) -> Array:
        arrays = [_whole_blocks(each[0], kernel.block) for each in (query, key, value)]
        output = kernel.attend(spec, jax.tree.map(lambda x: x[0], plan), *arrays, *sinks)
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
