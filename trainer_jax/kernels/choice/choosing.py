"""Takes the fastest candidate that matches the formula on every host, and caches that choice."""

import hashlib
import logging
import math
import time
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp

from bridge.settings import cache_folder
from trainer_jax.kernels.choice.rehearsal import crash_in_rehearsal
from trainer_jax.kernels.choice.trial import Candidate, Trial
from trainer_jax.parallel import hosts

log = logging.getLogger(__name__)

TIMED_ROUNDS = 5
# An earlier candidate wins if it takes at most this many times as long as the fastest, so that noise decides less.
TIE = 1.03
# The versions of the packages whose names start like this are part of the cache's key.
LIBRARIES = ("jax", "libtpu", "nvidia", "tandem", "tokamax")


class Choice(NamedTuple, Generic[Candidate]):
    kernel: Candidate | None
    """It is None if no candidate works."""
    problems: list[str]
    """Why each rejected candidate was rejected."""


def _cache_file(trial: Trial[Any]) -> Path:
    device = jax.local_devices()[0]
    packages = {f"{each.name} {each.version}".lower() for each in distributions()}
    libraries = sorted(package for package in packages if package.startswith(LIBRARIES))
    names = [candidate.name for candidate in trial.candidates()]
    key = repr((device.device_kind, device.client.platform_version, libraries, names, trial))
    return cache_folder("kernels") / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read(file: Path) -> str | None:
    """Return the cached name. A damaged file needs no other care, since it names no candidate."""
    with suppress(OSError, UnicodeError):
        return file.read_text(encoding="utf-8")
    return None


def _write(file: Path, name: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name, encoding="utf-8")
    except OSError as error:
        log.info("The choice of kernel cannot be cached, so the next start will time them again: %s", error)


def _problem_here(trial: Trial[Candidate], candidate: Candidate, rehearses: bool) -> str | None:
    if rehearses and (crash := crash_in_rehearsal(trial, candidate.name)):
        return f"{candidate.name} {crash}"
    try:
        found = trial.deviation(candidate)
    except Exception as error:  # Each layer of a compiler has errors of its own.
        return f"{candidate.name} failed: {str(error)[:300]}"
    return None if found < trial.tolerance else f"{candidate.name} is off by {found:.2g}"


def _problem(trial: Trial[Candidate], candidate: Candidate, rehearses: bool) -> str | None:
    """Say why the candidate is rejected on some host, or return None if it passes on all."""
    return next(filter(None, hosts.gather(_problem_here(trial, candidate, rehearses))), None)


def seconds_for(trial: Trial[Candidate], candidate: Candidate) -> float:
    """Time the candidate's workload on this host, and return its fastest round. The first round compiles it.

    The workload is larger than the check's inputs, so a kernel may go wrong only here.
    """
    run = trial.workload(candidate)
    if not all(jnp.isfinite(each).all() for each in jax.tree.leaves(run())):
        raise FloatingPointError("its results are not finite")
    rounds = []
    for _ in range(TIMED_ROUNDS):
        began = time.perf_counter()
        jax.block_until_ready(run())
        rounds.append(time.perf_counter() - began)
    return min(rounds)


def _seconds(trial: Trial[Candidate], candidate: Candidate) -> float | None:
    """Return the slowest host's time, or None if the results are not finite. One that cannot be timed ranks last."""
    seconds: float | None
    try:
        seconds = seconds_for(trial, candidate)
    except FloatingPointError:
        seconds = None
    except Exception as error:  # The workload may need more memory than this run's rows will.
        log.info("%s could not be timed: %.300s", candidate.name, error)
        seconds = math.inf
    on_each_host = hosts.gather(seconds)
    return None if None in on_each_host else float(max(on_each_host))


def _fastest(job: str, times: dict[str, float]) -> str:
    log.info("Times for %s: %s.", job, ", ".join(f"{name} {1e3 * seconds:.3g} ms" for name, seconds in times.items()))
    return next(name for name, seconds in times.items() if seconds <= TIE * min(times.values()))


def choose(
    trial: Trial[Candidate], stored: str | None = None, *, caches: bool = True, rehearses: bool | None = None
) -> Choice[Candidate]:
    """Choose a candidate. Every host calls this once, and all get the same choice.

    `stored` names the choice of the run that is being resumed. That one, or else the cached one, is kept if it still
    passes the check. `rehearses` says whether an untried candidate first runs in another process, as it does on a GPU.
    """
    rehearses = trial.platform == "gpu" if rehearses is None else rehearses
    own = {candidate.name: candidate for candidate in trial.candidates()}
    on_each_host = hosts.gather(list(own))
    candidates = {name: own[name] for name in on_each_host[0] if all(name in names for names in on_each_host)}
    file = _cache_file(trial) if caches and candidates else None
    cached_here = _read(file) if file else None
    stored, cached = hosts.share([stored, cached_here if cached_here in candidates else None])

    problems: dict[str, str | None] = {}

    def passes(name: str) -> bool:
        if name not in problems:
            problems[name] = _problem(trial, candidates[name], rehearses and name != cached_here)
        return problems[name] is None

    if stored in candidates and passes(stored):
        return Choice(candidates[stored], [])
    if stored:
        reason = problems.get(stored) or "it is no candidate on these devices"
        log.warning("This run used %s for %s, but must choose afresh, since %s.", stored, trial.job, reason)
    if cached and passes(cached):
        if file and cached != cached_here:  # Otherwise this host would rehearse it at every start.
            _write(file, cached)
        return Choice(candidates[cached], [])

    if candidates:
        log.info("Checking and timing the kernels for %s.", trial.job)
    times: dict[str, float] = {}
    preferred = [name for name, candidate in candidates.items() if not trial.is_last_resort(candidate)]
    for names in (preferred, [name for name in candidates if name not in preferred]):
        for name in filter(passes, names):
            if (seconds := _seconds(trial, candidates[name])) is None:
                problems[name] = f"{name} gives values that are not finite"
            else:
                times[name] = seconds
        if times:
            break
    rejections = [problem for problem in problems.values() if problem]
    if not times:
        return Choice(None, rejections)
    best = candidates[_fastest(trial.job, times)]
    log.info("Using %s for %s.%s", best.name, trial.job, "".join(f" Rejected: {each}." for each in rejections))
    if file:
        _write(file, best.name)
    return Choice(best, rejections)
