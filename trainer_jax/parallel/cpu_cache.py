"""Keeps programs for several CPU devices out of JAX's compilation cache, because they can deadlock once loaded.

XLA's CPU runtime runs independent operations in any order, except that it keeps the collectives in one order on all
devices. A program that it loads from the cache has lost the order between a loop's collectives and those outside the
loop. One device can then wait in the loop while another waits outside it, until XLA aborts the process.
"""

from typing import Any

import numpy as np
from jax._src import compiler

_usual_key = compiler._get_cache_key


def _cache_key(options: Any, backend: Any, computation: Any, devices: np.ndarray, **others: Any) -> str | None:
    """JAX neither looks up nor stores a program that has no key."""
    if backend.platform == "cpu" and devices.size > 1:
        return None
    return _usual_key(options, backend, computation, devices, **others)


def bypass_cache_on_cpu_meshes() -> None:
    """From now on, always compile a program for several CPU devices. JAX's own setting would affect all programs."""
    compiler._get_cache_key = _cache_key  # type: ignore[assignment]
