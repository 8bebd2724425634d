"""Lets thousands of threads work with one event loop, without starving it of the GIL.

With `run_coroutine_threadsafe`, each call makes a system call, and the loop may wake all the threads at once. A thread
that waits for the GIL polls for it, so a thousand such threads leave the processor no time for anything else.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

AWAKE_AT_ONCE = 4


class LoopBridge:
    """Runs threads' work on `loop`, in the order in which it was given. It takes no lock, so the loop never waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: deque[Callable[[], object]] = deque()
        self._is_scheduled = False
        self._tasks: set[asyncio.Future[Any]] = set()
        # A finished task's thread is woken only when there is a free turn. It gives the turn back as soon as it runs.
        self._finished: deque[tuple[SimpleQueue[Any], asyncio.Future[Any]]] = deque()
        self._turns: SimpleQueue[None] = SimpleQueue()
        for _ in range(AWAKE_AT_ONCE):
            self._turns.put(None)

    def call_soon(self, function: Callable[[], object]) -> None:
        """Have the loop call `function`, and do not wait for that."""
        self._calls.append(function)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon_threadsafe(self._schedule_calls)

    def wait_for(self, function: Callable[[], Awaitable[T]]) -> T:
        """Have the loop await `function()`, and block until the result is there."""
        inbox: SimpleQueue[asyncio.Future[T]] = SimpleQueue()
        self.call_soon(partial(self._start, function, inbox))
        task = inbox.get()
        self._turns.put(None)
        self._wake_threads()
        return task.result()

    def _schedule_calls(self) -> None:
        self._is_scheduled = False
        for _ in range(len(self._calls)):
            self._loop.call_soon(self._calls.popleft())

    def _start(self, function: Callable[[], Awaitable[Any]], inbox: SimpleQueue[Any]) -> None:
        task = asyncio.ensure_future(function())
        self._tasks.add(task)  # The loop itself keeps only a weak reference.
        task.add_done_callback(partial(self._on_done, inbox))

    def _on_done(self, inbox: SimpleQueue[Any], task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        self._finished.append((inbox, task))
        self._wake_threads()

    def _wake_threads(self) -> None:
        while self._finished:
            try:
                self._turns.get_nowait()
            except Empty:
                return
            try:
                inbox, task = self._finished.popleft()
            except IndexError:  # Another thread has just taken it.
                self._turns.put(None)
            else:
                inbox.put(task)
