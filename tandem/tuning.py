"""What the trainer's process sets before JAX starts. Variables that the user has set are kept."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from bridge.heap import keep_freed_memory
from rollout.server.gpus import visible_gpus


def tune(several_hosts: bool = False) -> None:
    # Only process 0 writes a cache. The others would compile without it, and on GPUs wait for its share of the tuning.
    if not several_hosts and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tandem", "jax")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.expanduser(folder)  # noqa: PTH111 - Path's needs a home.
        # Not for the user's own folder, which may be a bucket that JAX cannot lock.
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))
    # NumPy and JAX let go of Python's lock at each call, and busy episodes would then keep it for 5 ms.
    sys.setswitchinterval(0.0005)
    if not visible_gpus() and not find_spec("libtpu"):
        keep_freed_memory()
