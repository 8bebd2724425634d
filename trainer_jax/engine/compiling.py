"""Avoids compiling in the middle of a run: every row width is compiled at once, and several hosts share a cache."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer_jax.packing import Microbatch
from trainer_jax.parallel import hosts

log = logging.getLogger(__name__)

THREADS = 4
LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"


def _with_width(batch: Microbatch, width: int) -> Microbatch:
    def resized(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(x), width, *x.shape[2:]), x.dtype, sharding=x.sharding)

    return jax.tree.map(resized, batch)


class Precompiler:
    """Compiles a program, at its first use, for every width that rows can have. JAX keeps it for later calls."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self._done: set[Any] = set()

    def compile(self, program: Any, batch: Microbatch, arguments_for: Callable[[Microbatch], Sequence[Any]]) -> None:
        """Compile the jitted `program` for micro-batches like `batch`, unless that has been done.

        This waits for the compiler. On a GPU it times candidate kernels, and a step beside it would spoil the timings.
        """
        signature = (program, jax.tree.structure(batch), getattr(batch.kept, "shape", ())[2:])
        if not self._widths or signature in self._done:
            return
        self._done.add(signature)
        log.info("Compiling for rows of %s tokens.", ", ".join(map(str, self._widths)))
        jobs = {}
        # GPU hosts divide that timing between them, so they must all compile the same program at the same time.
        with ThreadPoolExecutor(1 if hosts.several() else THREADS) as pool:
            for width in self._widths:
                with _warning_if_uncompilable(width):
                    jobs[width] = pool.submit(program.lower(*arguments_for(_with_width(batch, width))).compile)
        for width, job in jobs.items():
            with _warning_if_uncompilable(width):
                job.result()


@contextmanager
def _warning_if_uncompilable(width: int) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:  # The run may never have such a row.
        log.warning("A row of %d tokens would stop the run, since it does not compile: %.300s", width, error)


def abstract_results(program: Any, *arguments: Any) -> Any:
    """Describe the results of a jitted program, with the shardings that the compiler chooses for them."""
    compiled = program.lower(*arguments).compile()
    return jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=like.sharding), compiled.out_info
    )


def _compile_probe(number: int) -> bool:
    """Compile a trivial program for all hosts' devices, without running it. Return whether the cache had it."""
    events: list[str] = []

    def note(event: str, **_: Any) -> None:
        events.append(event)

    everywhere = NamedSharding(Mesh(jax.devices(), ("devices",)), PartitionSpec())
    usual = jax.config.values[LEAST_SECONDS]
    jax.config.update(LEAST_SECONDS, 0)
    jax.monitoring.register_event_listener(note)
    try:
        jax.jit(lambda x: x + number).lower(jax.ShapeDtypeStruct((), "int32", sharding=everywhere)).compile()
    finally:
        jax.monitoring.unregister_event_listener(note)
        jax.config.update(LEAST_SECONDS, usual)
    return "/jax/compilation_cache/cache_hits" in events


def share_cache(folder: str) -> None:
    """Keep compiled programs in `folder`, or in the cache that the user has named. All hosts must call this.

    JAX lets only process 0 write. GPU hosts divide a program's autotuning between them, so a host that missed a program
    would wait for ever for those that found it. The cache is therefore turned off unless the others can find a program
    that process 0 has written. They cannot if they see another folder, or if JAX gives each host its own keys.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        # Eviction needs a lock, and a host that timed out on it would miss a program.
        jax.config.update("jax_compilation_cache_max_size", -1)
        # XLA's own caches cannot be in a bucket, and their path would be part of each program's key.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        compilation_cache.set_cache_dir(folder)
        compilation_cache.reset_cache()  # Earlier programs found no cache, and JAX remembers that.
    number = hosts.share(secrets.randbits(31))  # It makes the program differ from any earlier run's.
    if hosts.index() == 0:
        _compile_probe(number)
    hosts.gather(None)  # The others wait here until process 0 has written it.
    found = hosts.gather(hosts.index() == 0 or _compile_probe(number))
    if not all(found):
        log.info("Compiled programs are not kept, since process %d cannot find those of process 0.", found.index(False))
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
