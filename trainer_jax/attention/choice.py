"""Picks the kernel for a mesh's devices, and trusts none until it has matched the plain formula on them."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from trainer_jax.attention.kernel import Kernel, attention_for
from trainer_jax.sharding import batch_rows, place, sharding

if TYPE_CHECKING:
    from bridge.architecture import Architecture

log = logging.getLogger(__name__)

# Of a token's error over the typical token's size. Rounding to bfloat16 gives about a fifth of it.
TOLERANCE = 0.1


def kernels_for(platform: str) -> list[Kernel]:
    """The fastest first. Three stages need more shared memory than some GPUs have."""
    if platform == "tpu":
        from trainer_jax.attention.splash import splash

        return [splash()]
    if platform == "gpu":
        from trainer_jax.attention.flash import Tiling, flash

        return [flash(Tiling(stages=3)), flash(Tiling(stages=2))]
    return []


def deviation(kernel: Kernel, mesh: Mesh, model: Architecture, dtype: str) -> float:
    """The worst of any token's output or gradients, on a row with blocks of every kind. All hosts get the same."""
    # A prompt with two responses, a lone sequence, and padding. No border lies on a block's.
    borders = (np.array([1.3, 2.1, 3.4, 3.9]) * kernel.block).astype(int)
    ends = np.arange(4 * kernel.block, dtype=np.int32) + 1
    ends[: borders[-1]] = np.repeat(borders[[2, 1, 2, 3]], np.diff(borders, prepend=0))
    ends = np.pad(ends, (0, -len(ends) % mesh.shape["context"]), constant_values=len(ends) + mesh.shape["context"])
    shape, random = (batch_rows(mesh), len(ends)), np.random.default_rng(0)

    def spread(row: np.ndarray) -> Array:
        return place(np.broadcast_to(row, shape + row.shape[1:]), sharding(mesh, "batch", "tokens"))

    def results(kernel: Kernel | None, ends: Array, given: Array, *inputs: Array) -> list[Array]:
        out, backward = jax.vjp(attention_for(ends, mesh, kernel), *inputs)
        return [each.astype(jnp.float32) for each in (out, *backward(given))]

    def worst(ends: Array, *arrays: Array) -> Array:
        exact = results(None, ends, *(each.astype(jnp.float32) for each in arrays))
        errors = []
        for ours, theirs in zip(results(kernel, ends, *arrays), exact, strict=True):
            error, size = (jnp.sqrt(jnp.square(each).sum((2, 3))) for each in (ours - theirs, theirs))
            errors.append(jnp.nan_to_num(error / (size + size.mean()), nan=jnp.inf).max())
        return jnp.stack(errors).max()

    heads = 2 * [model.num_attention_heads] + 2 * [model.num_key_value_heads]
    arrays = [spread(random.normal(size=(len(ends), n, model.head_dim)).astype(dtype)) for n in heads]
    return float(jax.jit(worst, out_shardings=sharding(mesh))(spread(ends), *arrays))


def first_correct(kernels: Iterable[Kernel], mesh: Mesh, model: Architecture, dtype: str) -> Kernel | None:
    problems = []
    for kernel in kernels:
        try:
            if (found := deviation(kernel, mesh, model, dtype)) < TOLERANCE:
                return kernel
            problems.append(f"{kernel.name} is off by {found:.2g}")
        except Exception as error:  # Each layer of a compiler has errors of its own.
            problems.append(f"{kernel.name} failed: {str(error)[:300]}")
    if problems:
        log.warning("Using plain attention, which is slower and needs more memory, since %s.", "; ".join(problems))
    return None
