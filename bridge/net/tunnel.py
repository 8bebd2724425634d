"""Multiplexes many gRPC calls over one stream of packets. Both ends of a tunnel use this. See tunnel.proto."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from google.protobuf.message import DecodeError

from bridge.v1.tunnel_pb2 import CallStatus, Frame, Packet

SERVICE = "bridge.v1.TunnelService"
OPEN = f"/{SERVICE}/Open"
# The same limit as gRPC's own.
MAX_MESSAGE_BYTES = 4 * 2**20
LENGTH_BYTES = 4
MAX_TEXT_LENGTH = 1000
# The calls that have something to send get equal shares of each packet, so a large message delays no other call.
PACKET_BYTES = 2**17
MIN_SHARE_BYTES = 1024
MAX_FRAMES = 512
# An end that is `WINDOW` packets ahead of its peer waits, so a busy peer gets fewer and fuller packets.
WINDOW = 16
ACKNOWLEDGE_EVERY = 8
# At first it waits only this long, since a download can delay acknowledgements, and a silent server counts as lost.
# The wait doubles with each packet beyond the window, or packets would pile up at a peer that reads them more slowly.
WINDOW_SECONDS = 1.0
MAX_DOUBLINGS = 6


class ProtocolError(ValueError):
    """The peer sent something that is malformed or over a limit."""


def take_message(buffer: bytearray) -> bytes | None:
    """Remove the first message from the bytes that a call has received. Returns None until all of it is there."""
    if len(buffer) < LENGTH_BYTES:
        return None
    length = int.from_bytes(buffer[:LENGTH_BYTES])
    if length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"It sent a message of {length} bytes, and the limit is {MAX_MESSAGE_BYTES}.")
    end = LENGTH_BYTES + length
    if len(buffer) < end:
        return None
    message = bytes(buffer[LENGTH_BYTES:end])
    del buffer[:end]
    return message


@dataclass
class _Unsent:
    """What one call has yet to send."""

    method: str = ""
    data: bytearray = field(default_factory=bytearray)
    status: CallStatus | None = None


class Tunnel:
    """One end of one stream. It does no I/O: its owner sends each `next_packet`, and passes what arrives to `receive`.

    It lives on one event loop. `on_frame` is called with each frame that arrives.
    """

    def __init__(self, on_frame: Callable[[Frame], None]) -> None:
        self._on_frame = on_frame
        self._unsent: dict[int, _Unsent] = {}
        self._refusal: str | None = None  # None once it has been sent.
        self._is_finishing = False
        self._changed = asyncio.Event()
        self._packet_taken = asyncio.Event()
        # These count the packets that have frames.
        self._sent = 0
        self._peer_received = 0
        self._received = 0
        self._acknowledged = 0

    def send(self, call: int, message: bytes, method: str = "") -> None:
        """Queue a message. A `method` starts a new call."""
        unsent = self._unsent.setdefault(call, _Unsent(method))
        unsent.data += len(message).to_bytes(LENGTH_BYTES)
        unsent.data += message
        self._changed.set()

    async def drain(self, call: int) -> None:
        """Wait until the call has no more than a packet's worth of bytes queued."""
        while call in self._unsent and len(self._unsent[call].data) > PACKET_BYTES:
            await self._packet_taken.wait()

    def end(self, call: int, status: CallStatus) -> None:
        """Queue the call's status, which follows its messages."""
        self._unsent.setdefault(call, _Unsent()).status = status
        self._changed.set()

    def discard(self, call: int) -> None:
        """Drop what the call has queued."""
        self._unsent.pop(call, None)

    def send_refusal(self, refusal: str) -> None:
        self._refusal = refusal
        self._changed.set()

    def finish(self) -> None:
        """Make `next_packet` return None once all that is queued has been sent."""
        self._is_finishing = True
        self._changed.set()

    def close(self) -> None:
        """Make `next_packet` return None at once."""
        self._unsent.clear()
        self.finish()

    async def next_packet(self) -> bytes | None:
        """Wait until there is something to send, and return it as a serialised packet."""
        while not (self._unsent or self._owes_packet):
            if self._is_finishing:
                return None
            await self._change()
        if (excess := self._sent - self._peer_received - WINDOW) >= 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(WINDOW_SECONDS * 2 ** min(excess, MAX_DOUBLINGS)):
                    while self._sent >= self._peer_received + WINDOW and not (self._owes_packet or self._is_finishing):
                        await self._change()
        packet = Packet(received=self._received, refusal=self._refusal)
        self._acknowledged = self._received
        self._refusal = None
        if self._unsent:
            self._add_frames(packet)
        return packet.SerializeToString()

    @property
    def _owes_packet(self) -> bool:
        """Whether the peer is due an acknowledgement or a refusal, which never wait for the window."""
        return self._received >= self._acknowledged + ACKNOWLEDGE_EVERY or self._refusal is not None

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _add_frames(self, packet: Packet) -> None:
        share = max(PACKET_BYTES // len(self._unsent), MIN_SHARE_BYTES)
        for call in list(islice(self._unsent, MAX_FRAMES)):
            unsent = self._unsent.pop(call)
            frame = packet.frames.add(call=call, method=unsent.method, data=bytes(unsent.data[:share]))
            del unsent.data[:share]
            if unsent.data:
                unsent.method = ""
                self._unsent[call] = unsent  # Its next turn comes after those of the other calls.
            elif unsent.status is not None:
                frame.status.CopyFrom(unsent.status)
        self._sent += 1
        self._packet_taken.set()
        self._packet_taken.clear()

    def receive(self, serialised: bytes) -> Packet:
        """Hand out the frames of a packet that has arrived, and return the packet."""
        packet = parse_packet(serialised)
        for frame in packet.frames:
            self._on_frame(frame)
        self._received += bool(packet.frames)
        self._peer_received = packet.received
        if self._unsent or self._owes_packet:
            self._changed.set()
        return packet


def parse_packet(serialised: bytes) -> Packet:
    try:
        return Packet.FromString(serialised)
    except DecodeError:
        raise ProtocolError("It sent a packet that cannot be parsed.") from None
