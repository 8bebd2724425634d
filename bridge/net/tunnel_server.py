"""The callee's end of a tunnel: it opens the stream, and answers the calls in it with ordinary `grpc.aio` services."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, NoReturn

import grpc

from bridge.net.rpc import Services
from bridge.net.security import token_metadata
from bridge.net.tunnel import OPEN, ProtocolError, Tunnel, take_message
from bridge.net.tunnel_channel import status_of
from bridge.v1.tunnel_pb2 import CallStatus, Frame, Packet

log = logging.getLogger(__name__)

PROBE_SECONDS = 10


class _Aborted(Exception):
    def __init__(self, status: CallStatus) -> None:
        self.status = status


class _Context:
    """What a handler gets in place of a `grpc.aio.ServicerContext`."""

    def __init__(self, tunnel: Tunnel, call: int, serialise: Callable[[Any], bytes]) -> None:
        self._tunnel = tunnel
        self._call = call
        self._serialise = serialise

    async def write(self, reply: Any) -> None:
        self._tunnel.send(self._call, self._serialise(reply))
        await self._tunnel.drain(self._call)

    async def abort(
        self, code: grpc.StatusCode, details: str = "", trailing_metadata: Iterable[tuple[str, str]] = ()
    ) -> NoReturn:
        status = status_of(code, details)
        status.metadata.update(dict(trailing_metadata))
        raise _Aborted(status)


class _Handlers:
    """Collects the methods of services, by posing as the gRPC server that they are added to."""

    def __init__(self, services: Services) -> None:
        self.by_path: dict[str, Any] = {}
        for add in services.values():
            add(self)

    def add_registered_method_handlers(self, service: str, handlers: Mapping[str, Any]) -> None:
        self.by_path |= {f"/{service}/{method}": handler for method, handler in handlers.items()}

    def add_generic_rpc_handlers(self, handlers: object) -> None:
        """Generated code adds each method in both ways."""


async def _raise_why_closed(channel: grpc.aio.Channel) -> None:
    """Raise the error with which a stream fails to open, by sending a single empty packet.

    If a write to a stream fails before the stream's status has arrived, gRPC replaces that status with INTERNAL.
    """
    probe: Any = channel.unary_unary(OPEN)
    try:
        await probe(b"", metadata=token_metadata(), timeout=PROBE_SECONDS)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.INVALID_ARGUMENT:  # That only says that the packet has no greeting.
            raise


class TunnelServer:
    """Answers the calls that arrive through one stream."""

    def __init__(self, services: Services) -> None:
        self._handlers = _Handlers(services).by_path
        self._tunnel = Tunnel(self._receive)
        self._arriving: dict[int, tuple[str, bytearray]] = {}  # Each incomplete request, and its method.
        self._running: dict[int, asyncio.Task[None]] = {}
        self._ended = asyncio.Event()

    async def run(self, channel: grpc.aio.Channel, greeting: bytes, on_refusal: Callable[[str], None]) -> None:
        """Open the stream, and answer calls until it ends. If it fails, this raises `AioRpcError` or `ProtocolError`.

        `on_refusal` is called once the caller has accepted the stream, and whenever its refusal changes.
        """
        stream: Any = channel.stream_stream(OPEN)(metadata=token_metadata())
        sending = asyncio.create_task(self._send(stream, greeting))
        has_opened = False
        try:
            async for serialised in stream:
                packet = self._tunnel.receive(serialised)
                if packet.HasField("refusal"):
                    has_opened = True
                    on_refusal(packet.refusal)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INTERNAL and not has_opened:
                await _raise_why_closed(channel)
            raise
        finally:
            stream.cancel()
            for task in (sending, *self._running.values()):
                task.cancel()
            self._ended.set()

    async def finish(self, seconds: float) -> None:
        """End the stream, after waiting up to `seconds` for the caller to receive the replies written so far."""
        self._tunnel.finish()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)

    async def _send(self, stream: Any, greeting: bytes) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # `run` reports why the stream ended.
            await stream.write(Packet(greeting=greeting).SerializeToString())
            while (packet := await self._tunnel.next_packet()) is not None:
                await stream.write(packet)
            await stream.done_writing()

    def _receive(self, frame: Frame) -> None:
        call = frame.call
        if frame.HasField("status"):
            self._arriving.pop(call, None)
            self._tunnel.discard(call)
            if task := self._running.pop(call, None):
                task.cancel()
            return
        if frame.method and call not in self._running:
            self._arriving[call] = frame.method, bytearray()
        if call in self._arriving:
            self._add_to_request(call, frame.data)

    def _add_to_request(self, call: int, data: bytes) -> None:
        method, buffer = self._arriving[call]
        buffer += data
        try:
            if (request := take_message(buffer)) is None:
                return
            self._running[call] = asyncio.create_task(self._answer(call, method, request))
        except ProtocolError:
            self._tunnel.end(call, status_of(grpc.StatusCode.RESOURCE_EXHAUSTED, "The request is too large."))
        del self._arriving[call]

    async def _answer(self, call: int, method: str, request: bytes) -> None:
        status = CallStatus()
        try:
            await self._run_handler(call, method, request)
        except _Aborted as aborted:
            status = aborted.status
        except asyncio.CancelledError:
            status = status_of(grpc.StatusCode.UNAVAILABLE, "It cancelled the call.")
            raise
        except Exception as error:  # As in gRPC's own server, a failed handler fails only its call.
            log.exception("%s failed.", method)
            status = status_of(grpc.StatusCode.UNKNOWN, f"Unexpected {type(error).__name__}: {error}")
        finally:
            if self._running.pop(call, None):  # Otherwise the caller has cancelled it.
                self._tunnel.end(call, status)

    async def _run_handler(self, call: int, method: str, request: bytes) -> None:
        handler: Any = self._handlers.get(method)
        behaviour = handler and (handler.unary_stream or handler.unary_unary)
        # A method that a service leaves out is inherited from the generated class, and is not async.
        if not (inspect.iscoroutinefunction(behaviour) or inspect.isasyncgenfunction(behaviour)):
            raise _Aborted(status_of(grpc.StatusCode.UNIMPLEMENTED, f"It has no method {method}."))
        context = _Context(self._tunnel, call, handler.response_serializer)
        result: Any = behaviour(handler.request_deserializer(request), context)
        if inspect.isasyncgen(result):
            async with aclosing(result):
                async for reply in result:
                    await context.write(reply)
        elif (reply := await result) is not None:
            await context.write(reply)
