"""Picks the attention kernel for a mesh's devices: the first that matches the plain formula on them."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from bridge.models.architecture import Architecture
from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import Kernel, attention_for
from trainer_jax.kernels.dtypes import with_exact_products
from trainer_jax.parallel.sharding import batch_rows, place, sharding

log = logging.getLogger(__name__)

# The greatest error allowed in a token, relative to a typical token's size. Rounding to bfloat16 gives about a fifth.
TOLERANCE = 0.1
# The same for float32. It also rejects a kernel whose products are only TF32.
FLOAT32_TOLERANCE = 1e-4


class Choice(NamedTuple):
    kernel: Kernel | None
    """The first kernel that works. None stands for plain attention."""
    problems: list[str]
    """Why each kernel before it was rejected."""


def _import_kernels(platform: str, dtype: str) -> list[Kernel]:
    if platform == "tpu":
        from trainer_jax.kernels.splash import splash
        from trainer_jax.kernels.tpu_flash import tpu_flash

        return [tpu_flash(), splash()]
    if platform == "gpu":
        from trainer_jax.kernels.flash import Tiling, flash

        # Each needs less shared memory than the one before. Float32 needs twice as much as bfloat16.
        large = [Tiling(stages=3), Tiling(stages=2)]
        small = Tiling(held=32, looped=32, warps=4, stages=2)
        return [flash(tiling) for tiling in ([small] if dtype == "float32" else [*large, small])]
    return []


def kernels_for(platform: str, dtype: str = "bfloat16") -> list[Kernel]:
    """List the kernels to try, the fastest first. If they cannot be imported, list one that fails with that error."""
    try:
        return _import_kernels(platform, dtype)
    except Exception as error:  # Pallas is experimental: a module may be gone, or a name or an argument in it.
        cause = error

    def fail(*_: Any) -> NoReturn:
        raise ImportError(f"JAX {jax.__version__} cannot load it: {cause}") from cause

    return [Kernel(f"the {platform.upper()} attention kernel", 128, fail, fail)]


def _trial_row(block: int, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `ends` and `positions` of a row that holds a prompt with two responses, a lone sequence and padding.

    None of them ends where a block does, so the row has blocks that are wholly, partly and not at all visible.
    """
    prompt, first, second, lone = (np.array([1.3, 2.1, 3.4, 3.9]) * block).astype(int)
    width = 4 * block + -(4 * block) % multiple
    ends = np.arange(width, dtype=np.int32) + 1
    ends[:prompt] = second
    ends[prompt:first] = first
    ends[first:second] = second
    ends[second:lone] = lone
    positions = np.zeros(width, np.int32)
    positions[:first] = np.arange(first)
    positions[first:second] = prompt + np.arange(second - first)
    positions[second:lone] = np.arange(lone - second)
    return ends, positions


def _relative_error(found: Array, exact: Array) -> Array:
    """Return the worst token's error, relative to its size plus the mean size. The sinks count as one token."""
    within_token = (2, 3) if exact.ndim == 4 else None
    error = jnp.sqrt(jnp.square(found - exact).sum(within_token))
    size = jnp.sqrt(jnp.square(exact).sum(within_token))
    return jnp.nan_to_num(error / (size + size.mean()), nan=jnp.inf).max()


def _deviation_for(spec: AttentionSpec, kernel: Kernel, mesh: Mesh, dtype: str) -> float:
    ends, positions = _trial_row(kernel.block, mesh.shape["context"])
    if spec.window is not None:  # A real window is longer than this row, and would never take effect.
        spec = spec._replace(window=min(spec.window, kernel.block))
    platform = mesh.devices.flat[0].platform
    random = np.random.default_rng(0)

    def in_every_row(row: np.ndarray) -> Array:
        return place(np.broadcast_to(row, (batch_rows(mesh), *row.shape)), sharding(mesh, "batch", "tokens"))

    def random_heads(heads: int, width: int) -> Array:
        return in_every_row(random.normal(size=(len(ends), heads, width)).astype(dtype))

    def both_passes(kernel: Kernel | None, mask: tuple[Array, Array], d_output: Array, *inputs: Array) -> list[Array]:
        output, backward = jax.vjp(attention_for(spec, *mask, mesh, kernel), *inputs)
        return [each.astype(jnp.float32) for each in (output, *backward(d_output))]

    def worst(mask: tuple[Array, Array], *arrays: Array) -> Array:
        in_float32 = [each.astype(jnp.float32) for each in arrays]
        exact = with_exact_products(both_passes, "float32", platform)(None, mask, *in_float32)
        found = with_exact_products(both_passes, dtype, platform)(kernel, mask, *arrays)
        return jnp.stack([_relative_error(*pair) for pair in zip(found, exact, strict=True)]).max()

    arrays = [
        random_heads(spec.query_heads, spec.value_width),  # The output's gradient.
        random_heads(spec.query_heads, spec.key_width),
        random_heads(spec.key_heads, spec.key_width),
        random_heads(spec.key_heads, spec.value_width),
    ]
    if spec.sinks:
        arrays.append(place(random.normal(size=spec.query_heads).astype("float32"), sharding(mesh, "heads")))
    mask = in_every_row(ends), in_every_row(positions)
    return float(jax.jit(worst, out_shardings=sharding(mesh))(mask, *arrays))


def deviation(kernel: Kernel, mesh: Mesh, model: Architecture, dtype: str) -> float:
    """Measure the kernel's worst relative error in any token's output or gradients, over the model's attention specs.

    All hosts get the same result.
    """
    return max(_deviation_for(spec, kernel, mesh, dtype) for spec in model.attention_specs)


def choose(kernels: Iterable[Kernel], mesh: Mesh, model: Architecture, dtype: str) -> Choice:
    """Find the first kernel that matches the plain formula, and log why any before it were rejected."""
    problems: list[str] = []
    for kernel in kernels:
        try:
            found = deviation(kernel, mesh, model, dtype)
        except Exception as error:  # Each layer of a compiler has errors of its own.
            problems.append(f"{kernel.name} failed: {str(error)[:300]}")
            continue
        if found < (FLOAT32_TOLERANCE if dtype == "float32" else TOLERANCE):
            if problems:
                log.info("Using %s, since %s.", kernel.name, "; ".join(problems))
            return Choice(kernel, problems)
        problems.append(f"{kernel.name} is off by {found:.2g}")
    if problems:
        log.warning("Using plain attention, which is slower and needs more memory, since %s.", "; ".join(problems))
    return Choice(None, problems)


def first_correct(kernels: Iterable[Kernel], mesh: Mesh, model: Architecture, dtype: str) -> Kernel | None:
    """Return the kernel that `choose` finds, or None for plain attention."""
    return choose(kernels, mesh, model, dtype).kernel
