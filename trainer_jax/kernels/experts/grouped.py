"""JAX's grouped matrix products, which multiply each group of consecutive rows with its own matrix in one launch."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax import Array

from trainer_jax.kernels.experts.tiles import Tiling, across_experts, by_expert

# The compute capability of the H100, H200, H800 and H20.
HOPPER = "9.0"

# Takes rows, the groups' matrices, the groups' sizes, and whether a matrix is [inputs, outputs] or its transpose.
# The rows past the last group may get any values, and so may their gradient.
Product = Callable[[Array, Array, Array, bool], Array]
# Takes two arrays of rows and the groups' sizes, and returns `left.T @ right` for each group.
OuterProduct = Callable[[Array, Array, Array], Array]


class ExpertKernel(NamedTuple):
    """A way to compute a device's experts: how its rows are cut into tiles, and what multiplies a tile of several."""

    name: str
    tiling: Tiling
    product: Product


def ragged_dot(x: Array, weight: Array, sizes: Array, inputs_first: bool) -> Array:
    return jax.lax.ragged_dot(x, weight if inputs_first else weight.mT, sizes)


def _with_gradient(product: Product, outer_product: OuterProduct) -> Product:
    """Make a kernel's product differentiable. The profile and the HLO show its calls under `grouped_product`."""
    # Under `jit`, products of the same shapes are lowered only once.
    product = jax.jit(jax.named_call(product, name="grouped_product"), static_argnums=3)
    outer_product = jax.jit(jax.named_call(outer_product, name="grouped_product"))

    def forward(x: Array, weight: Array, sizes: Array, inputs_first: bool) -> tuple[Array, tuple[Array, ...]]:
        return product(x, weight, sizes, inputs_first), (x, weight, sizes)

    def backward(inputs_first: bool, saved: tuple[Array, ...], d_y: Array) -> tuple[Array, Array, None]:
        x, weight, sizes = saved
        d_weight = outer_product(x, d_y, sizes) if inputs_first else outer_product(d_y, x, sizes)
        return product(d_y, weight, sizes, not inputs_first), d_weight, None

    differentiable = jax.custom_vjp(product, nondiff_argnums=(3,))
    differentiable.defvjp(forward, backward)
    return differentiable


def _block(size: int, step: int, most: int) -> int:
    """Return the largest multiple of `step` up to `most` that divides `size`. If none does, return `step`."""
    return max((block for block in range(step, most + 1, step) if size % block == 0), default=step)


def _filled(sizes: Array, rows: int) -> Array:
    """Give the rows past the last group to that group."""
    return sizes.at[-1].add(rows - sizes.sum())


def _mosaic_gpu_function(name: str) -> Any:
    """Import one of JAX's Mosaic GPU kernels.

    Their modules import JAX's test utilities, which would install a signal handler. That aborts the process soon after
    SIGTERM, while the program's own handler is still saving.
    """
    with mock.patch("jax._src.util.install_failure_signal_handler", create=True):
        return getattr(import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu"), name)


def hopper(columns: int) -> ExpertKernel:
    """Make the Mosaic GPU kernel for Hopper cards, with blocks of 128 rows and up to this many columns.

    Its outer product masks other groups' rows by multiplying them with zero, so no row may be left unwritten. The rows
    of padding therefore join the last group. They are zero, and so is their gradient.
    """

    def blocks(outputs: int, most: int) -> dict[str, int]:
        block = _block(outputs, 64, most)
        side_by_side = _block(-(-outputs // block), 1, 8)
        return {"block_n": block, "block_k": 64, "grid_block_n": side_by_side, "max_concurrent_steps": 4}

    def product(x: Array, weight: Array, sizes: Array, inputs_first: bool) -> Array:
        kernel: Callable[..., Array] = _mosaic_gpu_function("ragged_dot")
        options = blocks(weight.shape[2 if inputs_first else 1], columns)
        sizes = _filled(sizes, len(x))
        return kernel(x, weight, group_sizes=sizes, transpose_rhs=not inputs_first, block_m=128, **options)

    def outer_product(left: Array, right: Array, sizes: Array) -> Array:
        kernel: Callable[..., Array] = _mosaic_gpu_function("transposed_ragged_dot")
        options = blocks(right.shape[1], 128) | {"block_m": _block(left.shape[1], 64, 128)}
        return kernel(left, right, group_sizes=_filled(sizes, len(left)), **options)

    name = f"Mosaic GPU's ragged dot ({columns} columns)"
    return ExpertKernel(name, partial(across_experts, 128), _with_gradient(product, outer_product))


def megablox(rows: int, interpret: bool = False) -> ExpertKernel:
    """Make the Pallas kernel for TPUs, with blocks of this many rows."""

    def blocks(_: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        of_inputs, of_outputs = (_block(size + -size % 256, 256, 1024) for size in (inputs, outputs))
        return rows, of_inputs, of_outputs

    def product(x: Array, weight: Array, sizes: Array, inputs_first: bool) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

        return gmm(x, weight, sizes, x.dtype, blocks, transpose_rhs=not inputs_first, interpret=interpret)

    def outer_product(left: Array, right: Array, sizes: Array) -> Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        return tgmm(left.T, right, sizes, left.dtype, blocks, interpret=interpret)

    name = f"Megablox ({rows} rows)"
    return ExpertKernel(name, partial(across_experts, rows), _with_gradient(product, outer_product))


def plain_kernel(platform: str) -> ExpertKernel:
    """Return the kernel that needs only XLA. Outside a TPU, its ragged dot would multiply each row with each expert."""
    if platform == "tpu":
        return ExpertKernel("XLA's ragged dot", partial(across_experts, 8), ragged_dot)
    return ExpertKernel("a loop of plain products", partial(by_expert, platform), ragged_dot)


def expert_kernels_for(platform: str, dtype: str, capability: str | None) -> list[ExpertKernel]:
    """List the kernels to try, with the plain one last. `capability` is a GPU's compute capability."""
    kernels = []
    if platform == "tpu":
        kernels = [megablox(512), megablox(256)]
    elif capability == HOPPER and dtype == "bfloat16":
        kernels = [hopper(128), hopper(192)]
    return [*kernels, plain_kernel(platform)]
