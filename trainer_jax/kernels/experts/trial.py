"""Says how a device checks and times the kernels for a mixture's experts."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from bridge.models.experts import Experts
from trainer_jax.kernels.choice import choosing
from trainer_jax.kernels.choice.trial import Trial, relative_error
from trainer_jax.kernels.dtypes import with_exact_products
from trainer_jax.kernels.experts.grouped import ExpertKernel, expert_kernels_for, plain_kernel, ragged_dot
from trainer_jax.kernels.experts.mixing import run_experts
from trainer_jax.kernels.experts.mlps import ClampedExperts, ExpertWeights, GatedExperts, Groups
from trainer_jax.parallel import hosts
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange

log = logging.getLogger(__name__)

# The most pairs of token and expert that are checked. With few to an expert, a misplaced one shows in its gradient.
CHECKED_PAIRS = 1024
# The standard deviation of the logarithm of an expert's load. In the check, many experts get a few pairs or none.
CHECKED_SPREAD = 2.0
TIMED_SPREAD = 0.5
# One pair in this many is padding, and has no expert.
PADDING_PERIOD = 16

# Takes the tokens, their experts, their gates and the weights.
Mix = Callable[[Array, Array, Array, ExpertWeights], Array]


def _one_device() -> Mesh:
    return arrange(MeshShape(1, 1, 1, 1), jax.local_devices()[:1])


def _with_kernel(kernel: ExpertKernel, x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
    return run_experts(x[None], chosen[None], gates[None], weights, _one_device(), kernel)[0]


def _formula(x: Array, chosen: Array, gates: Array, weights: ExpertWeights) -> Array:
    """Run every expert on every token, with a gate of zero where the token did not choose it."""

    @jax.checkpoint
    def add_expert(y: Array, expert: tuple[Array, ExpertWeights]) -> tuple[Array, None]:
        number, own_weights = expert
        own_gates = jnp.where(chosen == number, gates, 0).sum(-1, keepdims=True)
        return y + own_weights.mlp(Groups(jnp.array([len(x)]), ragged_dot), x, own_gates), None

    one_by_one = jax.tree.map(lambda weight: weight[:, None], weights)
    return jax.lax.scan(add_expert, jnp.zeros_like(x), (jnp.arange(len(weights.down)), one_by_one))[0]


def _both_passes(mix: Mix, chosen: Array, d_y: Array, x: Array, gates: Array, weights: ExpertWeights) -> list[Array]:
    y, backward = jax.vjp(lambda x, *others: mix(x, chosen, *others), x, gates, weights)
    return [y, *jax.tree.leaves(backward(d_y))]


@dataclass(frozen=True)
class ExpertsTrial(Trial[ExpertKernel]):
    """Runs one device's part of a sparse layer."""

    job = "experts"

    capability: str | None
    """A GPU's compute capability."""
    clamped: bool
    experts: int
    hidden_size: int
    size: int
    pairs: int
    """How many pairs of token and expert the device has in a micro-batch, under an even load."""
    per_token: int
    """About how many of a token's experts are on this device, if it has any."""
    given: tuple[ExpertKernel, ...] = ()
    """Candidates in place of the device's."""

    @classmethod
    def of(cls, spec: Experts, hidden_size: int, mesh: MeshShape, dtype: str, width: int) -> Self:
        """Make the trial for a run whose rows usually have `width` tokens."""
        device = jax.local_devices()[0]
        return cls(
            platform=device.platform,
            dtype=dtype,
            capability=getattr(device, "compute_capability", None),
            clamped=spec.clamped,
            experts=spec.count // mesh.expert,
            hidden_size=hidden_size,
            size=spec.size // mesh.tensor,
            pairs=width // mesh.context * spec.per_token,
            per_token=max(1, spec.per_token // mesh.expert),
        )

    def candidates(self) -> Sequence[ExpertKernel]:
        return self.given or expert_kernels_for(self.platform, self.dtype, self.capability)

    def deviation(self, candidate: ExpertKernel) -> float:
        formula = jax.shard_map(
            _formula, mesh=_one_device(), in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
        )

        @jax.jit
        def worst_error(chosen: Array, *arrays: Any) -> Array:
            in_float32 = jax.tree.map(lambda each: each.astype(jnp.float32), arrays)
            exact = with_exact_products(_both_passes, "float32", self.platform)(formula, chosen, *in_float32)
            found = self._passes(candidate)(chosen, *arrays)
            return jnp.stack([relative_error(*pair) for pair in zip(found, exact, strict=True)]).max()

        return float(worst_error(*self._inputs(min(self.pairs, CHECKED_PAIRS), CHECKED_SPREAD)))

    def workload(self, candidate: ExpertKernel) -> Callable[[], Any]:
        return partial(jax.jit(self._passes(candidate)), *self._inputs(self.pairs, TIMED_SPREAD))

    def _passes(self, kernel: ExpertKernel) -> Callable[..., list[Array]]:
        return with_exact_products(partial(_both_passes, partial(_with_kernel, kernel)), self.dtype, self.platform)

    def _inputs(self, pairs: int, spread: float) -> tuple[Any, ...]:
        """Make the arguments of `_both_passes` that follow `mix`. The experts' loads are log-normal."""
        random = np.random.default_rng(0)
        tokens = math.ceil(pairs / self.per_token)
        odds = random.lognormal(0, spread, self.experts)
        chosen = random.choice(self.experts, (tokens, self.per_token), p=odds / odds.sum())
        chosen.flat[::PADDING_PERIOD] = -1
        gates = random.uniform(0.5, 1, chosen.shape)
        d_y, x, weights = jax.jit(partial(self._random_arrays, tokens))()
        return jnp.asarray(chosen, jnp.int32), d_y, x, jnp.asarray(gates, jnp.float32), weights

    def _random_arrays(self, tokens: int) -> tuple[Array, Array, ExpertWeights]:
        """Make the outputs' gradient, the tokens, and float32 weights whose products have about unit variance."""
        hidden, size = self.hidden_size, self.size
        if self.clamped:
            kind: type[ExpertWeights] = ClampedExperts
            shapes: list[tuple[int, ...]] = [(hidden, 2 * size), (2 * size,), (size, hidden), (hidden,)]
        else:
            kind = GatedExperts
            shapes = [(size, hidden), (size, hidden), (hidden, size)]
        keys = iter(jax.random.split(jax.random.key(0), 1 + len(shapes)))
        d_y, x = jax.random.normal(next(keys), (2, tokens, hidden)).astype(self.dtype)
        weights = (jax.random.normal(next(keys), (self.experts, *shape)) / math.sqrt(hidden) for shape in shapes)
        return d_y, x, kind._make(weights)


def choose_expert_kernel(trial: ExpertsTrial, stored: str | None = None) -> ExpertKernel:
    """Choose the fastest kernel that works, or else the plain one. Every host calls this once, as for `choose`."""
    plain = plain_kernel(trial.platform)
    if all(hosts.gather([each.name for each in trial.candidates()] == [plain.name])):  # It is ordinary JAX.
        if stored not in (None, plain.name):
            log.warning("This run used %s for %s, but these devices have only %s.", stored, trial.job, plain.name)
        return plain
    choice = choosing.choose(trial, stored, caches=not trial.given, rehearses=False if trial.given else None)
    if choice.kernel is None:
        log.warning("Using %s for %s unchecked, since %s.", plain.name, trial.job, "; ".join(choice.problems))
    return choice.kernel or plain
