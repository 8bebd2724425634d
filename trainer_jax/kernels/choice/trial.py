"""What a kind of kernel must supply, so that a device can choose among its candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

# The greatest error allowed in a token, relative to a typical token's size. Rounding to bfloat16 gives about a fifth.
TOLERANCE = 0.1
# The same for float32. It also rejects a kernel whose products are only TF32.
FLOAT32_TOLERANCE = 1e-4


class Named(Protocol):
    @property
    def name(self) -> str:
        """Identifies a candidate in the log, the cache and checkpoints."""


Candidate = TypeVar("Candidate", bound=Named)


@dataclass(frozen=True)
class Trial(ABC, Generic[Candidate]):
    """Checks and times candidates on one device of this host, with the shapes that one device of the mesh has.

    A subclass's fields hold all that the outcome depends on, as plain values. Its `repr` is part of the cache's key,
    and it is pickled for another process. It uses no collective, since hosts may try different candidates.
    """

    job: ClassVar[str]
    """What the candidates compute, such as "attention". A checkpoint stores the choice under this name."""

    platform: str
    dtype: str

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == "float32" else TOLERANCE

    @abstractmethod
    def candidates(self) -> Sequence[Candidate]:
        """List the candidates. Of those that are about as fast, the earliest wins."""

    def is_last_resort(self, candidate: Candidate) -> bool:
        """Say whether the candidate is tried only if all others fail, however fast it is."""
        return False

    @abstractmethod
    def deviation(self, candidate: Candidate) -> float:
        """Return the worst `relative_error` of its values and gradients. Any exception rejects the candidate."""

    @abstractmethod
    def workload(self, candidate: Candidate) -> Callable[[], Any]:
        """Return a function that runs the forward and backward passes on realistic inputs, and returns arrays."""


def relative_error(found: Array, exact: Array) -> Array:
    """Return the worst token's error, relative to its size plus the mean size. Tokens lie along the first axis.

    An array with a single axis counts as one token.
    """
    within_token = tuple(range(1, exact.ndim)) or None
    error = jnp.sqrt(jnp.square(found.astype(jnp.float32) - exact).sum(within_token))
    size = jnp.sqrt(jnp.square(exact).sum(within_token))
    return jnp.nan_to_num(error / (size + size.mean()), nan=jnp.inf).max()
