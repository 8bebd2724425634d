"""The two ends of a tunnel, with the test carrying their packets."""

import asyncio

import grpc
import pytest

from bridge.net import tunnel, tunnel_channel
from bridge.net.tunnel import Tunnel
from bridge.net.tunnel_channel import TunnelChannel
from bridge.v1.tunnel_pb2 import CallStatus, Packet

MEGABYTE = bytes(range(256)) * 4096


class Ends:
    """A channel, and a bare callee that writes whatever the test tells it to. Calls are numbered from 1."""

    def __init__(self):
        self.channel, self.frames = TunnelChannel(), []
        self.caller, self.callee = self.channel.connect(), Tunnel(self.frames.append)

    def call(self):
        return self.channel.unary_stream("/a/b", bytes, bytes)(b"")

    async def carry_replies(self):
        packet = await self.callee.next_packet()
        self.caller.receive(packet)
        self.callee.receive(Packet(received=self.callee._sent).SerializeToString())
        return packet


async def is_waiting(work):
    task = asyncio.ensure_future(work)
    for _ in range(5):
        await asyncio.sleep(0)
    return task.cancel()


def test_a_small_reply_leaves_in_the_next_packet_however_many_large_ones_are_queued():
    async def test():
        ends = Ends()
        *large, small = (ends.call() for _ in range(21))
        for call in range(1, 21):
            ends.callee.send(call, MEGABYTE)
            ends.callee.end(call, CallStatus())
        await ends.carry_replies()
        ends.callee.send(21, b"alive")
        assert len(await ends.carry_replies()) < 140_000
        assert await anext(small) == b"alive"
        ends.callee.finish()
        while (packet := await ends.callee.next_packet()) is not None:
            ends.caller.receive(packet)
        assert [await call for call in large] == [MEGABYTE] * 20

    asyncio.run(test())


def test_a_call_that_is_not_read_fails_alone_and_is_cancelled(monkeypatch):
    async def test():
        ends = Ends()
        unread, other = ends.call(), ends.call()
        ends.callee.receive(await ends.caller.next_packet())
        ends.callee.send(1, bytes(2000))
        ends.callee.send(2, b"reply")
        await ends.carry_replies()
        assert await anext(other) == b"reply"
        with pytest.raises(grpc.aio.AioRpcError, match="faster than they were read"):
            await anext(unread)
        ends.callee.receive(await ends.caller.next_packet())
        assert (ends.frames[-1].call, ends.frames[-1].HasField("status")) == (1, True)

    monkeypatch.setattr(tunnel_channel, "MAX_UNREAD_BYTES", 1000)
    asyncio.run(test())


def test_a_writer_waits_while_its_own_bytes_are_queued():
    async def test():
        ends = Ends()
        ends.callee.send(1, MEGABYTE)
        ends.callee.send(2, b"small")
        assert [await is_waiting(ends.callee.drain(call)) for call in (1, 2)] == [True, False]
        draining = asyncio.create_task(ends.callee.drain(1))
        for _ in range(8):
            await ends.carry_replies()
            await asyncio.sleep(0)
        await asyncio.wait_for(draining, 60)

    asyncio.run(test())


def test_replies_gather_while_the_peer_is_behind_but_are_not_held_for_ever(monkeypatch):
    async def test():
        ends = Ends()
        await ends.caller.next_packet()
        for _ in range(16):
            ends.callee.send(1, b"token")
            ends.caller.receive(await ends.callee.next_packet())
        ends.callee.send(1, b"token")
        monkeypatch.setattr(tunnel, "WINDOW_SECONDS", 600)
        assert await is_waiting(ends.callee.next_packet())
        monkeypatch.setattr(tunnel, "WINDOW_SECONDS", 0.01)
        assert Packet.FromString(await ends.callee.next_packet()).frames
        monkeypatch.setattr(tunnel, "WINDOW_SECONDS", 600)
        ends.callee.send(1, b"token")
        ends.callee.receive(await ends.caller.next_packet())
        assert not await is_waiting(ends.callee.next_packet())

    asyncio.run(test())


def test_the_wait_for_a_peer_that_stays_behind_doubles(monkeypatch):
    async def test():
        callee = Tunnel(print)
        for _ in range(20):
            callee.send(1, b"state")
            await callee.next_packet()

    waits, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: waits.append(seconds) or timeout(0))
    asyncio.run(test())
    assert waits == [1, 2, 4, 8]


def test_replies_that_arrived_before_a_cut_are_still_read():
    async def test():
        ends = Ends()
        call = ends.call()
        ends.callee.send(1, b"last")
        await ends.carry_replies()
        ends.channel.disconnect("It is cut.")
        assert await anext(call) == b"last"
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)UNAVAILABLE.*It is cut"):
            await anext(call)

    asyncio.run(test())
