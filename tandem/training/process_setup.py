"""Configures the trainer's process before JAX starts. Variables that the user has set are kept."""

import math
import os
import sys
from importlib.util import find_spec

from bridge.process_memory import keep_freed_memory
from bridge.settings import cache_folder
from rollout.server.gpu.devices import visible_gpus
from tandem.training.libtpu_flags import set_libtpu_flags


def _allow_pinned_memory() -> None:
    """Let XLA pin as much memory as the host has. Offloading, colocation and saving can need more than its 64 GiB.

    The limit is only a cap, unless the user has asked XLA to allocate all of it at the start.
    """
    if os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower() not in ("1", "true"):
        gibibytes = math.ceil(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30)
        os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(gibibytes))


def _use_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless the user has chosen another."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder("jax"))
    # A size limit needs a lock. So a folder that the user has chosen gets none, since it may be in a bucket.
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))


def configure_process(several_hosts: bool = False) -> None:
    """Set up pinned memory, libtpu, the compilation cache, thread switching and the allocator."""
    _allow_pinned_memory()
    if find_spec("libtpu"):
        set_libtpu_flags()
    # Several hosts need a cache that they all see, which `trainer_jax.engine.compiling.share_cache` sets up later.
    if not several_hosts:
        _use_compilation_cache()
    # NumPy and JAX release the GIL at each call. By default, busy episode threads would then hold it for 5 ms.
    sys.setswitchinterval(0.0005)
    if not visible_gpus() and not find_spec("libtpu"):
        keep_freed_memory()
