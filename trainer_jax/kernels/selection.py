"""Lists each platform's attention kernels, and says how a device checks and times them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array

from bridge.models.architecture import Architecture
from bridge.models.layer_kind import AttentionSpec
from trainer_jax.kernels.attention import Kernel, Row, blockwise
from trainer_jax.kernels.choice.choosing import Choice, choose
from trainer_jax.kernels.choice.rows import checked_rows, timed_rows
from trainer_jax.kernels.choice.trial import Trial, relative_error
from trainer_jax.kernels.dtypes import with_exact_products
from trainer_jax.kernels.tiled import TILED
from trainer_jax.packing import row_width
from trainer_jax.parallel.mesh import MeshShape

log = logging.getLogger(__name__)

# The widths of the rows that are checked and timed. A CPU has a choice only among interpreted kernels, which are slow.
CHECKED_WIDTH = 2048
TIMED_WIDTH = 16384
WIDTH_ON_A_CPU = 128
TINY_WINDOW = 3


def _triton_kernels(dtype: str) -> list[Kernel]:
    from trainer_jax.kernels.gpu.flash import Tiling, flash

    # Each needs less shared memory than the one before. Float32 needs twice as much as bfloat16.
    large = [Tiling(stages=3), Tiling(stages=2)]
    small = Tiling(held=32, looped=32, warps=4, stages=2)
    return [flash(tiling) for tiling in ([small] if dtype == "float32" else [*large, small])]


def _cudnn_kernels(dtype: str) -> list[Kernel]:
    from trainer_jax.kernels.gpu.cudnn import cudnn

    return [] if dtype == "float32" else [cudnn()]


def _tpu_kernels(dtype: str) -> list[Kernel]:
    from trainer_jax.kernels.tpu.flash import tpu_flash
    from trainer_jax.kernels.tpu.splash import splash

    return [tpu_flash(), splash()]


LOADERS = {
    "gpu": {"flash attention": _triton_kernels, "cuDNN attention": _cudnn_kernels},
    "tpu": {"the TPU attention kernel": _tpu_kernels},
}


def _loaded(name: str, load: Callable[[str], list[Kernel]], dtype: str) -> list[Kernel]:
    try:
        return load(dtype)
    except Exception as error:  # These parts of JAX are not stable: a module may be gone, or a name in it.
        cause = error

    def fail(*_: Any) -> NoReturn:
        raise ImportError(f"JAX {jax.__version__} cannot load it: {cause}") from cause

    return [Kernel(name, 128, fail, fail)]


def kernels_for(platform: str, dtype: str = "bfloat16") -> list[Kernel]:
    """List the candidates. In place of those that cannot be imported, list one that fails with that error."""
    return [kernel for name, load in LOADERS.get(platform, {}).items() for kernel in _loaded(name, load, dtype)]


def both_passes(kernel: Kernel, spec: AttentionSpec, plan: Any, d_output: Array, *inputs: Array) -> list[Array]:
    """Return the kernel's output for one row, and the gradients of its inputs."""
    output, backward = jax.vjp(partial(kernel.attend, spec, plan), *inputs)
    return [output, *backward(d_output)]


@dataclass(frozen=True)
class AttentionTrial(Trial[Kernel]):
    job = "attention"

    specs: tuple[tuple[AttentionSpec, int], ...]
    """Each distinct spec with the heads that one device has, and its number of layers."""
    context: int
    """How many devices share a row's queries."""
    longest: int
    prompt: int
    """The tokens of the longest sample and of its prompt in the timed rows."""
    given: tuple[Kernel, ...] = ()
    """Candidates in place of the platform's."""

    @classmethod
    def of(
        cls,
        model: Architecture,
        mesh: MeshShape,
        dtype: str,
        longest: int = TIMED_WIDTH,
        prompt: int | None = None,
        given: Sequence[Kernel] | None = None,
    ) -> Self:
        """Make the trial for a run. Lengths are rounded up to powers of two, so that similar runs share a choice."""
        layers = Counter(spec for layer in model.all_layers if (spec := layer.mixer.kernel_spec(layer.window)))
        specs = tuple(
            (spec._replace(query_heads=spec.query_heads // mesh.tensor, key_heads=spec.key_heads // mesh.tensor), count)
            for spec, count in layers.items()
        )
        longest = min(row_width(longest, 16), TIMED_WIDTH)
        prompt = min(row_width(prompt or longest // 8, 1), longest // 2)
        return cls(jax.default_backend(), dtype, specs, mesh.context, longest, prompt, tuple(given or ()))

    def candidates(self) -> Sequence[Kernel]:
        return self.given or kernels_for(self.platform, self.dtype)

    def is_last_resort(self, candidate: Kernel) -> bool:
        """A stored mask grows with the square of the width, and the mesh was chosen without room for it."""
        return candidate.dense_mask

    def deviation(self, candidate: Kernel) -> float:
        width, shards = self._width(CHECKED_WIDTH, candidate), min(self.context, 2)
        rows = [_shard(each, candidate, shards) for each in checked_rows(width)]
        formula = blockwise(math.gcd(width // shards, 256))
        errors = []
        for spec, _ in self.specs:
            arrays = self._random_arrays(spec, rows[0])
            # A real window may be longer than these rows. Only in a tiny one does a wrong key outweigh the rounding.
            for window in (min(spec.window, width // 8), TINY_WINDOW) if spec.window else (None,):
                worst = jax.jit(partial(self._worst_error, candidate, formula, spec._replace(window=window)))
                errors += [float(worst(row, *arrays)) for row in rows]
        return max(errors, default=0.0)

    def workload(self, candidate: Kernel) -> Callable[[], Any]:
        width = self._width(TIMED_WIDTH, candidate)
        longest = min(self.longest, width)
        packed = timed_rows(width, longest, self.prompt * longest // self.longest)
        rows = [_shard(each, candidate, self.context) for each in packed]
        fewest = min((layers for _, layers in self.specs), default=1)
        calls = []
        for spec, layers in self.specs:
            # A plan is not timed, since all layers share it.
            plans = map(jax.jit(partial(candidate.plan, spec)), rows)
            program = jax.jit(with_exact_products(partial(both_passes, candidate, spec), self.dtype, self.platform))
            arrays = self._random_arrays(spec, rows[0])
            calls += [(spec, partial(program, plan, *arrays)) for plan in plans] * round(layers / fewest)

        def run() -> Any:
            # A device runs the calls in order, so only each spec's last results are kept to wait for.
            return list({spec: call() for spec, call in calls}.values())

        return run

    def _width(self, usual: int, kernel: Kernel) -> int:
        """Return a width of at least four blocks, in which all context shards have whole blocks."""
        width = max(WIDTH_ON_A_CPU if self.platform == "cpu" else usual, 4 * kernel.block)
        return width + -width % (kernel.block * math.lcm(self.context, 2))

    def _random_arrays(self, spec: AttentionSpec, row: Row) -> list[Array]:
        """Make the output's gradient, the queries, the keys, the values, and the sinks if the spec has them."""
        queries, keys = (len(row.columns), spec.query_heads), (len(row.ends), spec.key_heads)
        shapes = [(*queries, spec.value_width), (*queries, spec.key_width)]
        shapes += [(*keys, spec.key_width), (*keys, spec.value_width)]
        d_output, query, key, value = _normal(tuple(shapes), self.dtype)
        # Scores of about 1 keep the softmax from saturating, where gradients would be mostly rounding.
        arrays = [d_output, query / (spec.scale * math.sqrt(spec.key_width)), key, value]
        return [*arrays, jnp.linspace(-1, 3, spec.query_heads)] if spec.sinks else arrays

    def _worst_error(self, kernel: Kernel, formula: Kernel, spec: AttentionSpec, row: Row, *arrays: Array) -> Array:
        def results(kernel: Kernel, dtype: str, arrays: Sequence[Array]) -> Any:
            passes = with_exact_products(both_passes, dtype, self.platform)
            return passes(kernel, spec, kernel.plan(spec, row), *arrays)

        found = results(kernel, self.dtype, arrays)
        exact = results(formula, "float32", [each.astype(jnp.float32) for each in arrays])
        return jnp.stack([relative_error(*pair) for pair in zip(found, exact, strict=True)]).max()


@partial(jax.jit, static_argnums=(0, 1))
def _normal(shapes: tuple[tuple[int, ...], ...], dtype: str) -> list[Array]:
    sizes = [math.prod(shape) for shape in shapes]
    values = jax.random.normal(jax.random.key(0), (sum(sizes),)).astype(dtype)
    return [part.reshape(shape) for part, shape in zip(jax.lax.split(values, sizes), shapes, strict=True)]


def _shard(row: Row, kernel: Kernel, shards: int) -> Row:
    """Keep the last of every `shards` blocks of queries, which is about what a context shard is dealt."""
    return row._replace(columns=row.columns.reshape(-1, shards, kernel.block)[:, -1].ravel())


def choose_attention(trial: AttentionTrial, stored: str | None = None) -> Choice[Kernel]:
    """Choose the kernel, or None for plain attention. Every host calls this once, as for `choose`."""
    if trial.platform == "cpu" and not trial.given:
        if stored not in (None, TILED.name):
            log.warning("This run used %s, but a CPU uses %s.", stored, TILED.name)
        return Choice(TILED, [])  # It is ordinary JAX, so it needs no trial.
    choice = choose(trial, stored, caches=not trial.given, rehearses=False if trial.given else None)
    if choice.kernel is None:
        reasons = "; ".join(choice.problems)
        log.warning("Using plain attention, which is slower and needs more memory, since %s.", reasons)
    return choice
