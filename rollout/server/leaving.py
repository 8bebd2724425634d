"""Ends a server's calls when it is told to stop, so that their requests can continue on other servers."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

# How long the last replies may take to be written, and then to reach the client. Only a slow client needs that long.
HAND_BACK_SECONDS = 4
CLOSE_SECONDS = 2
# The process exits this long after the signal, whatever it is doing.
EXIT_SECONDS = 15
# Once all is cleaned up, it waits only this long for its threads. One may be in the middle of a download.
THREAD_SECONDS = 2
# A scheduler signals vLLM's engine process too, which may abort its requests before our own signal has arrived.
SIGNAL_LAG_SECONDS = 0.5
POLL_SECONDS = 0.05


class Leaving(Exception):
    """A call has ended because the server is leaving."""


class Departure:
    """Tracks a server's running calls, and ends them in `hand_back`."""

    def __init__(self) -> None:
        self._has_begun = asyncio.Event()
        self._calls = 0
        self._without_tokens: set[asyncio.Timeout] = set()

    @property
    def has_begun(self) -> bool:
        return self._has_begun.is_set()

    async def is_imminent(self) -> bool:
        """Return whether the server is leaving, or begins to within a moment."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_begun.wait(), SIGNAL_LAG_SECONDS)
        return self.has_begun

    @asynccontextmanager
    async def call(self) -> AsyncIterator[Callable[[], None]]:
        """Wrap one call. Raises `Leaving` if the departure refuses it, interrupts it or makes it fail.

        The block must call the function that it gets as soon as it has tokens. From then on it is not interrupted.
        """
        if self.has_begun:
            raise Leaving
        scope = asyncio.timeout(None)  # `hand_back` interrupts the call by making this expire.
        self._calls += 1
        try:
            async with scope:
                self._without_tokens.add(scope)
                yield lambda: self._without_tokens.discard(scope)
        except Exception:
            if self.has_begun:
                raise Leaving from None
            raise
        finally:
            self._without_tokens.discard(scope)
            self._calls -= 1

    def begin(self) -> None:
        """Refuse all further calls."""
        self._has_begun.set()

    async def hand_back(self, abort_requests: Callable[[], None]) -> None:
        """End the running calls. `abort_requests` makes the engine give each of its requests a last reply."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_BACK_SECONDS):
                while self._calls:  # A call that was waiting may reach the engine after the first round.
                    abort_requests()
                    await asyncio.sleep(POLL_SECONDS)
                    while self._without_tokens:
                        self._without_tokens.pop().reschedule(0)


def stop_on_signals() -> asyncio.Event:
    """Return an event that SIGTERM, SIGINT and SIGHUP set. The process then has `EXIT_SECONDS` left."""
    stop = asyncio.Event()

    def on_signal() -> None:
        stop.set()
        exit_within(EXIT_SECONDS)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop


def exit_within(seconds: float) -> None:
    """End the process with status 0 if it is still running after `seconds`. Its guardian then ends its children."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
