"""The stage that times attention kernels alone.

On one causal sequence it times several tilings, and a bare call of cuDNN. On packed rows it checks and times the
trainer's candidates, as a first start does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.stages import Report, Setup, describe
from benchmarks.timing import timed
from bridge.models.architecture import read_architecture
from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import Kernel, Row, attention_for
from trainer_jax.kernels.choice import trial
from trainer_jax.kernels.choice.choosing import seconds_for
from trainer_jax.kernels.selection import AttentionTrial, kernels_for
from trainer_jax.kernels.tiled import TILED
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange

TOKENS = 16384
# The held block, the looped block, warps and stages. The trainer's own come first, and the third is for float32 too.
TILINGS = [
    (128, 64, 8, 3),
    (128, 64, 8, 2),
    (32, 32, 4, 2),
    (64, 64, 4, 3),
    (128, 32, 8, 3),
    (64, 32, 4, 3),
    (128, 128, 8, 2),
    (64, 128, 4, 2),
    (128, 64, 4, 3),
]
# The norm of the error over the norm of the float32 result, for the output and for each gradient.
TOLERANCE = 0.03
# The longest sample and its prompt, in tokens.
PACKED = {"long responses": (16384, 256), "short responses": (2048, 256), "long prompts": (8192, 4096)}


def _peer(implementation: Any) -> Kernel:
    def attend(spec: AttentionSpec, plan: None, query: Array, key: Array, value: Array) -> Array:
        return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=implementation)

    return Kernel(implementation, 1, lambda spec, row: None, attend)


def _kernels(platform: str) -> dict[str, Kernel]:
    """Return Tandem's kernels at each tiling, by name. A CPU runs the GPU kernel in interpret mode."""
    if platform == "tpu":
        from trainer_jax.kernels.tpu.flash import tpu_flash
        from trainer_jax.kernels.tpu.splash import splash

        makers = {"flash": tpu_flash, "splash": splash}
        return {f"{name} {block}": make(block) for name, make in makers.items() for block in (512, 1024, 256)}
    from trainer_jax.kernels.gpu.flash import Tiling, flash

    tilings = [Tiling(*each) for each in TILINGS] if platform == "gpu" else [Tiling(32, 16, interpret=True)]
    kernels = {f"flash {t.held}x{t.looped}, {t.warps} warps, {t.stages} stages": flash(t) for t in tilings}
    return kernels | {each.name: each for each in kernels_for(platform) if "cuDNN" in each.name}


def _spec_of(arrays: Sequence[Array]) -> AttentionSpec:
    """Describe plain causal attention on these arrays: the output's gradient, the queries, the keys and the values."""
    _, query_heads, width = arrays[1].shape
    return AttentionSpec(query_heads, arrays[2].shape[1], width, width, scale=width**-0.5)


def _both_passes(attend: Any, given: Array, *inputs: Array) -> list[Array]:
    out, backward = jax.vjp(attend, *inputs)
    return [out, *backward(given)]


@jax.jit
def _in_float32(*arrays: Array) -> list[Array]:
    """Compute the output and the gradients in float32, with the plain formula."""
    tokens, mesh = len(arrays[0]), arrange(MeshShape(1, 1, 1, 1), jax.devices())
    with jax.default_matmul_precision("highest"):
        attend = attention_for(_spec_of(arrays), jnp.full((1, tokens), tokens), jnp.arange(tokens)[None], mesh, None)
        return [each[0] for each in _both_passes(attend, *(each[None].astype(jnp.float32) for each in arrays))]


@jax.jit
def _worst_error(found: list[Array], exact: list[Array]) -> Array:
    errors = [jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel()) for a, b in zip(found, exact, strict=True)]
    return jnp.nan_to_num(jnp.stack(errors), nan=jnp.inf).max()


def _measure_kernel(kernel: Kernel, arrays: list[Array], exact: list[Array]) -> dict[str, float]:
    """Time the kernel and measure its error. Its plan is made once and not timed, since all layers share it."""
    tokens, heads, dim = arrays[0].shape
    spec = _spec_of(arrays)
    row = Row(ends=jnp.full(tokens, tokens, jnp.int32), positions=jnp.arange(tokens), columns=jnp.arange(tokens))
    plan = jax.jit(partial(kernel.plan, spec))(row)
    forward = partial(jax.jit(partial(kernel.attend, spec)), plan, *arrays[1:])
    both = partial(
        jax.jit(lambda plan, *arrays: _both_passes(partial(kernel.attend, spec, plan), *arrays)), plan, *arrays
    )
    forward_seconds, _ = timed(lambda: jax.block_until_ready(forward()), rounds=20)
    seconds, _ = timed(lambda: jax.block_until_ready(both()), rounds=20)
    # Two products forwards and four backwards, over the visible half of the pairs. Recomputation is not counted.
    operations = 6 * 2 * heads * dim * tokens**2 / 2
    return {
        "forward_ms": 1e3 * forward_seconds,
        "both_ms": 1e3 * seconds,
        "tflops": operations / seconds / 1e12,
        "error": float(_worst_error(both(), exact)),
    }


def _measure_packed(setup: Setup, kernel: Kernel) -> dict[str, float]:
    """Give a candidate's error in the trainer's check, and the time of both passes over each kind of packed rows."""
    model, mesh = read_architecture(setup.config), MeshShape(1, 1, 1, 1)
    results = {"error": AttentionTrial.of(model, mesh, "bfloat16").deviation(kernel)}
    for name, lengths in PACKED.items():
        results[f"{name}, ms"] = 1e3 * seconds_for(AttentionTrial.of(model, mesh, "bfloat16", *lengths), kernel)
    return results


def measure(report: Report, setup: Setup) -> None:
    """A wrong result fails the stage. A tiling that does not compile is only reported, unless none does."""
    config, platform, tokens = setup.config, jax.default_backend(), int(TOKENS * setup.scale)
    heads = 2 * [config["num_attention_heads"]] + 2 * [config["num_key_value_heads"]]
    # The output's gradient, the queries, the keys and the values.
    arrays = [
        jax.random.normal(jax.random.key(seed), (tokens, count, config["head_dim"])).astype(jnp.bfloat16)
        for seed, count in enumerate(heads)
    ]
    exact = jax.block_until_ready(_in_float32(*arrays))
    report({"tokens": tokens})

    def time_kernel(name: str, kernel: Kernel) -> None:
        results = _measure_kernel(kernel, arrays, exact)
        report({name: results})
        if not results["error"] < TOLERANCE:
            report.failures.append(f"{name}, which is off by {results['error']:.2g}")

    if peer := {"gpu": "cudnn", "cpu": "xla"}.get(platform):
        with report.attempt(peer):
            time_kernel(peer, _peer(peer))
    ran = False
    for name, kernel in _kernels(platform).items():
        try:
            time_kernel(name, kernel)
            ran = True
        except Exception as error:  # Such as too little shared memory.
            print(f"{name}: {error}")
            report({name: describe(error)})
    if not ran:
        report.failures.append("every tiling")
    for kernel in kernels_for(platform) or [TILED]:
        name = f"packed rows, {kernel.name}"
        try:
            results = _measure_packed(setup, kernel)
        except Exception as error:
            report({name: describe(error)})
            continue
        report({name: results})
        if not results["error"] < trial.TOLERANCE:
            report.failures.append(f"{name}, which is off by {results['error']:.2g}")
