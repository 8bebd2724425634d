"""Accepts the streams that outbound servers open, and connects each to its server's `TunnelChannel`."""

import asyncio
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from bridge.errors import UserError
from bridge.net.rpc import Services
from bridge.net.tunnel import MAX_TEXT_LENGTH, SERVICE, ProtocolError, Tunnel, parse_packet
from bridge.net.tunnel_channel import TunnelChannel
from rollout import event_loop
from rollout.client.loop_bridge import LoopBridge
from rollout.v1.rollout_pb2 import RegisterRequest

# After this many bytes, a stream is not read until the event loop has caught up. A small packet counts as more.
BYTES_AHEAD = 2**19
LEAST_PACKET_BYTES = 2**12

# Sends a packet, and returns once gRPC has taken it. None ends the stream.
Send = Callable[[bytes | None], None]


def _read_greeting(serialised: bytes) -> RegisterRequest:
    try:
        request = RegisterRequest.FromString(parse_packet(serialised).greeting)
    except DecodeError:
        raise ProtocolError("The greeting is not a RegisterRequest.") from None
    if not (re.fullmatch(r"[0-9a-f]{32}", request.id) and re.fullmatch(r"[\w.-]{1,64}", request.host, re.ASCII)):
        raise ProtocolError("The greeting needs an `id` and a `host`, as rollout.proto describes them.")
    return request


class _Stream:
    """Passes one stream's packets between gRPC's threads and the event loop, on which it is created."""

    def __init__(self, channel: TunnelChannel, bridge: LoopBridge) -> None:
        self._error: ProtocolError | None = None
        self._channel = channel
        self._tunnel: Tunnel = channel.connect()
        self._bridge = bridge

    def read(self, packets: Iterator[bytes]) -> None:
        """Deliver `packets` until they end. This blocks its thread."""
        ahead = 0
        with suppress(grpc.RpcError):
            for packet in packets:
                self._bridge.call_soon(partial(self._deliver, packet))
                ahead += max(len(packet), LEAST_PACKET_BYTES)
                if ahead >= BYTES_AHEAD:
                    self._bridge.wait_for(partial(asyncio.sleep, 0))
                    ahead = 0
        self._bridge.call_soon(partial(self._disconnect, "Its connection has ended."))

    def write(self, send: Send) -> None:
        """Send packets until the stream ends. This blocks its thread, and raises if a bad packet ended the stream."""
        while (packet := self._bridge.wait_for(self._tunnel.next_packet)) is not None:
            send(packet)
        if self._error:
            raise self._error

    def _deliver(self, packet: bytes) -> None:
        if self._channel.tunnel is self._tunnel:
            try:
                self._tunnel.receive(packet)
            except ProtocolError as error:
                self._error = error
                self._disconnect(str(error))

    def _disconnect(self, reason: str) -> None:
        if self._channel.tunnel is self._tunnel:
            self._channel.disconnect(reason)


class TunnelService:
    """The trainer's side of tunnel.proto.

    Each stream has two daemon threads of its own. It takes none of the gRPC server's, which weight pulls need, and
    which would keep the process from exiting.

    `join` runs on the event loop. It returns the channel of the server that a request describes, or raises `UserError`.
    """

    def __init__(self, join: Callable[[RegisterRequest], TunnelChannel]) -> None:
        self._join = join
        self._bridge = LoopBridge(event_loop.get_loop())

    def as_services(self) -> Services:
        def start(packets: Iterator[bytes], context: grpc.ServicerContext, send: Send) -> None:
            threading.Thread(target=self._serve, args=[packets, context, send], name="tunnel", daemon=True).start()

        # With this flag, which gRPC's health service uses too, the call stays open after its handler has returned.
        start.experimental_non_blocking = True  # type: ignore[attr-defined]
        # The packets stay serialised here, so that one that cannot be parsed is reported as the server's problem.
        handler: Any = grpc.stream_stream_rpc_method_handler(start)
        generic = grpc.method_handlers_generic_handler(SERVICE, {"Open": handler})
        return {SERVICE: lambda server: server.add_generic_rpc_handlers([generic])}

    def _serve(self, packets: Iterator[bytes], context: grpc.ServicerContext, send: Send) -> None:
        try:
            request = _read_greeting(next(packets, b""))
            stream = self._bridge.wait_for(partial(self._accept, request))
            threading.Thread(target=stream.read, args=[packets], name="tunnel", daemon=True).start()
            stream.write(send)
        except (ProtocolError, UserError) as error:
            context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
            context.set_details(str(error)[:MAX_TEXT_LENGTH])
        except grpc.RpcError:  # The stream ended before its greeting.
            pass
        finally:
            send(None)

    async def _accept(self, request: RegisterRequest) -> _Stream:
        return _Stream(self._join(request), self._bridge)
