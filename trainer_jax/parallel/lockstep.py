"""Makes every host run the calls that process 0 makes.

A computation on a mesh that spans hosts runs only if all of them start it. Process 0 runs the program, and the others
wait in `follow`. When process 0 calls a function that is marked `on_every_host`, it first sends them the arguments.
With one host, nothing here has any effect.

An argument may hold JSON values, NumPy arrays, `LeaderOnly` values, and objects that every host has passed to
`register`. Arrays travel as their raw bytes. Tuples and iterators arrive as lists.
"""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import orbax.checkpoint as ocp

from trainer_jax.parallel import hosts

log = logging.getLogger(__name__)

# How long a process whose call has failed waits for the others to fail too.
PATIENCE_SECONDS = 60

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


@dataclass(frozen=True)
class LeaderOnly(Generic[T]):
    """An argument that stays on process 0. On the other processes its `value` is None."""

    value: T | None = None


@dataclass
class _State:
    """This process's lockstep state. It is global, because a process has one connection to the other hosts."""

    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    objects: list[Any] = field(default_factory=list)
    calls: int = 0
    is_in_call: bool = False
    is_intact: bool = True
    is_recoverable: bool = False


_state = _State()


def register(*objects: Any) -> None:
    """Allow these objects as arguments. Every host must register its own counterparts, in the same order."""
    if hosts.several():
        _state.objects.extend(objects)


def is_intact() -> bool:
    """Return whether the hosts can make another call. After an error, some may be left waiting in a collective."""
    return _state.is_intact


def on_every_host(*, recoverable: bool) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a function or method that all hosts run whenever process 0 calls it.

    If a `recoverable` call fails in the same way on all hosts, they go on following, so that process 0 can still save a
    checkpoint. Any other failure ends the host that has it.
    """

    def mark(function: Callable[P, R]) -> Callable[P, R]:
        name = f"{function.__module__}.{function.__qualname__}"

        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            with _in_call(recoverable):
                return function(*args, **kwargs)

        @wraps(function)
        def announce_and_run(*args: Any, **kwargs: Any) -> R:
            if _state.is_in_call or not hosts.several():  # Within a call, all hosts get here by themselves.
                return function(*args, **kwargs)
            args = tuple(map(_listed, args))
            kwargs = {key: _listed(value) for key, value in kwargs.items()}
            _send([name, args, kwargs])
            return run(*args, **kwargs)

        _state.functions[name] = run
        return announce_and_run

    return mark


@contextmanager
def unrecoverable() -> Iterator[None]:
    """Within a call, mark a block in which the hosts run different programs.

    There they may all fail in the same way and still leave a collective unmatched, behind which any other would hang.
    """
    before, _state.is_recoverable = _state.is_recoverable, False
    yield
    _state.is_recoverable = before


def follow() -> None:
    """Run process 0's calls until it calls `release`. Every process but process 0 spends its life here."""
    while call := _receive():
        name, args, kwargs = call
        try:
            _state.functions[name](*args, **kwargs)
        except Exception as error:
            if not _state.is_intact:
                raise
            log.warning("%s", error)  # Process 0 has failed in the same way. It saves, and then ends the run.


def share_result(value: Any, sender: int) -> Any:
    """Within a call, return the `value` of process `sender` on every process. It may hold what an argument may."""
    if hosts.index() != sender:
        return _receive(sender)
    _send(value)
    return value


def release() -> None:
    """Let the other processes return from `follow`, and disconnect from them."""
    if hosts.several():
        _send(None)
        hosts.leave()


@contextmanager
def _in_call(recoverable: bool) -> Iterator[None]:
    _state.calls += 1
    _state.is_in_call = True
    _state.is_intact = False
    _state.is_recoverable = recoverable
    try:
        yield
    except Exception as error:
        _state.is_intact = _state.is_recoverable and _failed_everywhere(f"{_state.calls}-{type(error).__name__}")
        raise
    else:
        _state.is_intact = True
    finally:
        _state.is_in_call = False


def _failed_everywhere(failure: str) -> bool:
    """Return whether every process reports this same failure in time, so that none is waiting inside a collective.

    This goes through JAX's coordination service, which unlike a collective has a time limit.
    """
    try:
        ocp.multihost.get_barrier_sync_fn()(key=f"tandem-failure-{failure}", timeout_ms=1000 * PATIENCE_SECONDS)
    except RuntimeError:
        return False
    return True


def _listed(argument: Any) -> Any:
    """Turn an iterator into a list, since it is both sent and used."""
    return list(argument) if isinstance(argument, Iterator) else argument


def _send(call: Any) -> None:
    """Send the call as JSON, and then the bytes of its arrays if it has any."""
    array_bytes = bytearray()
    text = json.dumps(call, default=partial(_encode, array_bytes))
    _state.is_intact = False
    hosts.share([text, bool(array_bytes)], hosts.index())
    if array_bytes:
        hosts.share_bytes(array_bytes, hosts.index())


def _receive(sender: int = 0) -> Any:
    text, has_arrays = hosts.share(None, sender)
    array_bytes = hosts.share_bytes(b"", sender) if has_arrays else b""
    return json.loads(text, object_hook=partial(_decode, array_bytes))


def _encode(array_bytes: bytearray, value: Any) -> Any:
    """Return what stands for `value` in the JSON. An array's content is appended to `array_bytes`."""
    if isinstance(value, np.ndarray):
        offset = len(array_bytes)
        array_bytes += value.tobytes()
        return {"__array__": [value.dtype.str, value.shape, offset]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, LeaderOnly):
        return {"__leader_only__": None}
    if value not in _state.objects:
        raise TypeError(f"{value!r} cannot be sent to the other hosts. Pass it to lockstep.register on every host.")
    return {"__object__": _state.objects.index(value)}


def _decode(array_bytes: bytes | bytearray, value: dict[str, Any]) -> Any:
    match value:
        case {"__array__": [dtype, shape, offset]}:
            return np.frombuffer(array_bytes, dtype, math.prod(shape), offset).reshape(shape)
        case {"__leader_only__": None}:
            return LeaderOnly()
        case {"__object__": number}:
            return _state.objects[number]
    return value
