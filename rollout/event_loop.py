"""Runs episodes and their connections on a background event loop, so that they continue while the caller trains."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
# How long a cancelled coroutine gets to clean up.
CLEANUP_SECONDS = 5

_lock = threading.Lock()
_loops: dict[str, asyncio.AbstractEventLoop] = {}


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # If a plugin's task raises these, asyncio stops the loop.
            loop.run_forever()


def get_loop(name: str = "rollout") -> asyncio.AbstractEventLoop:
    """Return the background loop of this name, which is created on first use."""
    with _lock:
        if name not in _loops:
            _loops[name] = asyncio.new_event_loop()
            threading.Thread(target=_run_forever, args=[_loops[name]], name=name, daemon=True).start()
    return _loops[name]


def submit(work: Coroutine[Any, Any, T], loop: str = "rollout") -> Future[T]:
    """Start `work` on the background loop of this name.

    `work` sees the caller's context variables. Cancelling the returned future cancels it.
    """
    return asyncio.run_coroutine_threadsafe(work, get_loop(loop))


@contextmanager
def running(work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run `work` in the background during a block. Leaving the block cancels it, and waits briefly for it to end."""
    ended = threading.Event()

    async def run_and_signal() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = submit(run_and_signal())
    try:
        yield future
    finally:
        future.cancel()
        ended.wait(CLEANUP_SECONDS)


def wait(work: Coroutine[Any, Any, T], meanwhile: Callable[[], None] = lambda: None) -> T:
    """Block until `work` is done. `meanwhile` is called a few times a second, and can cancel `work` by raising."""
    with running(work) as future:
        while not wait_for([future], 0.25).done:
            meanwhile()
        return future.result()


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `work` concurrently, like `asyncio.gather`, except that one failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
