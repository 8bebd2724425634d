"""A loopback proxy that delays traffic, limits its rate and counts its bytes. It runs in its own process."""

import asyncio
import math
import multiprocessing
import time
from contextlib import contextmanager, suppress


class _Wire:
    """One direction of the link. All connections share its rate."""

    def __init__(self, delay, bytes_per_second):
        self._delay, self._rate, self._free_at = delay, bytes_per_second, 0.0

    def arrival(self, size):
        """Return when `size` bytes that are sent now reach the other end."""
        self._free_at = max(self._free_at, time.monotonic()) + size / self._rate
        return self._free_at + self._delay


async def _forward(reader, writer, wire, counter):
    queue = asyncio.Queue()

    async def deliver():
        with suppress(OSError):
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
                await writer.drain()
        writer.close()

    delivering = asyncio.create_task(deliver())
    with suppress(OSError):
        while data := await reader.read(2**20):
            counter.value += len(data)
            queue.put_nowait((wire.arrival(len(data)), data))
    queue.put_nowait((0, b""))
    await delivering


def _serve(port, there, back, counter, ready):
    async def connect(near_reader, near_writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        except OSError:
            near_writer.close()
            return
        await asyncio.gather(
            _forward(near_reader, far_writer, there, counter), _forward(far_reader, near_writer, back, counter)
        )

    async def main():
        server = await asyncio.start_server(connect, "127.0.0.1", 0)
        ready.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())


@contextmanager
def slow_link(address, delay=0.0, bytes_per_second=math.inf):
    """Yield the address of a proxy to `address`, and its byte counter. The limits apply to each direction."""
    context = multiprocessing.get_context("spawn")
    counter, ready = context.Value("q", 0), context.Queue()
    wires = (_Wire(delay, bytes_per_second) for _ in range(2))
    process = context.Process(target=_serve, args=(int(address.rpartition(":")[2]), *wires, counter, ready))
    process.start()
    try:
        yield f"127.0.0.1:{ready.get()}", counter
    finally:
        process.terminate()
