"""JAX's splash attention, which a TPU uses if `tpu_flash` fails its check. It stores the whole mask."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention

from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import RESIDUAL, Kernel, Row, visible


def splash(block: int = 512, interpret: bool = False) -> Kernel:
    sizes = splash_attention.BlockSizes(block, block, block, block, block, block, block, block)

    def plan(spec: AttentionSpec, row: Row) -> Any:
        mask = visible(row, spec.window)[None]  # A mask of one head serves them all.
        kernel = splash_attention.make_splash_mha_single_device(
            mask, block_sizes=sizes, residual_checkpoint_name=RESIDUAL, interpret=interpret
        )
        # Its only scalars are flags that name a profiler's scope, and they would not survive tracing.
        return jax.tree.map(lambda leaf: leaf if leaf.ndim else None, kernel)

    def attend(
        spec: AttentionSpec, plan: Any, query: Array, key: Array, value: Array, sinks: Array | None = None
    ) -> Array:
        scaled = (query.astype(jnp.float32) * spec.scale).astype(query.dtype)
        heads_first = [each.swapaxes(0, 1) for each in (scaled, key, value)]
        return plan(*heads_first, sinks=sinks).swapaxes(0, 1)

    return Kernel("splash attention", block, plan, attend, dense_mask=True)
