"""Looks tokens up in a sharded table of embeddings."""

import jax
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float, Int

from trainer_jax.parallel.mesh import MESH_AXES
from trainer_jax.parallel.sharding import sharding


def _on_device(table: Array, tokens: Array) -> Array:
    """Look up the tokens of all devices that share the table's width, and send each device its tokens' features."""
    of_width = MESH_AXES["embed"]
    places = jax.lax.all_gather(tokens, of_width) - jax.lax.axis_index("tensor") * len(table)
    features = table.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    own = jax.lax.all_to_all(features, of_width, split_axis=0, concat_axis=3, tiled=True)
    total: Array = jax.lax.psum(own[0], "tensor")  # Only one device along `tensor` has each token.
    return total


def look_up(
    table: Float[Array, "vocab embed"], tokens: Int[Array, "rows tokens"], mesh: Mesh
) -> Float[Array, "rows tokens embed"]:
    """Return `table[tokens]`, such that no device ever holds the whole micro-batch's embeddings."""
    # XLA finds the exchange itself only where the rows and the table's width are split along the same mesh axes.
    if mesh.shape["data"] == mesh.shape["context"] == 1:
        return table[tokens]
    of_table, of_tokens = sharding(mesh, "vocab", "embed").spec, sharding(mesh, "batch", "tokens").spec
    on_devices = jax.shard_map(
        _on_device, mesh=mesh, in_specs=(of_table, of_tokens), out_specs=of_tokens, check_vma=False
    )
    rows: Array = on_devices(table, tokens)
    return rows
