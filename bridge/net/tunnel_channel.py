"""The caller's end of a tunnel: a stand-in for a `grpc.aio` channel, which a generated stub can use."""

import asyncio
from collections.abc import Callable, Generator
from itertools import count
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError

from bridge.net.tunnel import MAX_MESSAGE_BYTES, MAX_TEXT_LENGTH, ProtocolError, Tunnel, take_message
from bridge.v1.tunnel_pb2 import CallStatus, Frame

CODES = {code.value[0]: code for code in grpc.StatusCode}
# A call fails if this much has arrived for it and has not been read. It never holds up the stream.
MAX_UNREAD_BYTES = 8 * MAX_MESSAGE_BYTES


def status_of(code: grpc.StatusCode, details: str = "") -> CallStatus:
    return CallStatus(code=code.value[0], details=details[:MAX_TEXT_LENGTH])


class TunnelCall:
    """One call. Iterate over it for a stream of replies, or await it for a single reply. It fails as gRPC's do."""

    def __init__(self, parse: Callable[[bytes], Any], on_cancel: Callable[[], None]) -> None:
        self._parse = parse
        self._on_cancel = on_cancel
        self._unread = bytearray()
        self._status: CallStatus | None = None
        self._arrived = asyncio.Event()

    def feed(self, data: bytes) -> None:
        self._unread += data
        self._arrived.set()
        if len(self._unread) > MAX_UNREAD_BYTES:
            self._fail(grpc.StatusCode.RESOURCE_EXHAUSTED, "It sent replies faster than they were read.")

    def end(self, status: CallStatus) -> None:
        """End the call with `status`. The replies that have arrived can still be read."""
        if self._status is None:
            self._status = status
            self._arrived.set()

    def cancel(self) -> None:
        if self._status is None:
            self._fail(grpc.StatusCode.CANCELLED, "The call was cancelled.")

    def _fail(self, code: grpc.StatusCode, details: str) -> None:
        self._on_cancel()
        self._unread.clear()
        self._status = status_of(code, details)
        self._arrived.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while (reply := self._take_reply()) is None:
            if self._status is not None:
                self._raise_if_failed(self._status)
                raise StopAsyncIteration
            self._arrived.clear()
            try:
                await self._arrived.wait()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return reply

    def _take_reply(self) -> Any:
        try:
            message = take_message(self._unread)
            return None if message is None else self._parse(message)
        except ProtocolError as error:
            self._fail(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except DecodeError:
            self._fail(grpc.StatusCode.INTERNAL, "It sent a reply that cannot be parsed.")
        return None

    def _raise_if_failed(self, status: CallStatus) -> None:
        if not status.code and self._unread:
            status = status_of(grpc.StatusCode.INTERNAL, "It ended a call in the middle of a reply.")
        if status.code:
            raise _error(status)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._only_reply().__await__()

    async def _only_reply(self) -> Any:
        reply = await anext(self, None)
        if reply is None or await anext(self, None) is not None:
            self.cancel()
            raise _error(status_of(grpc.StatusCode.INTERNAL, "It did not send exactly one reply."))
        return reply


def _error(status: CallStatus) -> grpc.aio.AioRpcError:
    code = CODES.get(status.code, grpc.StatusCode.UNKNOWN)
    trailing_metadata = grpc.aio.Metadata(*status.metadata.items())
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailing_metadata, status.details[:MAX_TEXT_LENGTH])


class TunnelChannel:
    """Makes calls to one callee, through the stream that it opened last. Without a stream they fail as UNAVAILABLE.

    It lives on one event loop. A call has one request, and no deadline.
    """

    def __init__(self) -> None:
        self.tunnel: Tunnel | None = None
        self._why_closed = "It has not connected."
        self._refusal = ""
        self._calls: dict[int, TunnelCall] = {}
        self._numbers = count(1)

    @property
    def is_connected(self) -> bool:
        return self.tunnel is not None

    def connect(self) -> Tunnel:
        """Return the tunnel for a new stream. It replaces an earlier one, which may not have noticed that it is cut."""
        self.disconnect("It has connected again.")
        self.tunnel = Tunnel(self._receive)
        self.tunnel.send_refusal(self._refusal)
        return self.tunnel

    def disconnect(self, reason: str) -> None:
        """End the current stream, and fail its calls with `reason`."""
        if self.tunnel:
            self.tunnel.close()
        self.tunnel = None
        self._why_closed = reason
        while self._calls:
            _, call = self._calls.popitem()
            call.end(status_of(grpc.StatusCode.UNAVAILABLE, reason))

    def refuse(self, refusal: str) -> None:
        """Tell the callee why it gets no work. An empty `refusal` takes that back."""
        if self.tunnel and refusal != self._refusal:
            self.tunnel.send_refusal(refusal)
        self._refusal = refusal

    def unary_stream(
        self,
        method: str,
        request_serializer: Callable[[Any], bytes],
        response_deserializer: Callable[[bytes], Any],
        _registered_method: bool = False,
    ) -> Callable[..., TunnelCall]:
        def start(request: Any, metadata: object = None) -> TunnelCall:
            """Start a call. `metadata` is not sent, since the stream as a whole has presented the token."""
            number = next(self._numbers)
            call = TunnelCall(response_deserializer, lambda: self._cancel(number))
            if self.tunnel:
                self._calls[number] = call
                self.tunnel.send(number, request_serializer(request), method)
            else:
                call.end(status_of(grpc.StatusCode.UNAVAILABLE, self._why_closed))
            return call

        return start

    unary_unary = unary_stream

    def _cancel(self, number: int) -> None:
        if self._calls.pop(number, None) and self.tunnel:
            self.tunnel.discard(number)
            self.tunnel.end(number, status_of(grpc.StatusCode.CANCELLED))

    def _receive(self, frame: Frame) -> None:
        if call := self._calls.get(frame.call):
            call.feed(frame.data)
            if frame.HasField("status"):
                self._calls.pop(frame.call, None)
                call.end(frame.status)
