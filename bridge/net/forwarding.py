"""Forwards gRPC calls to another address, message for message, without parsing them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from bridge.net.rpc import Services, open_channel
from bridge.net.security import token_metadata

# A call gains one value of this metadata key at each relay, so that relays in a circle do not forward it for ever.
HOP = "tandem-relay"
MAX_HOPS = 16
# These say that the relay's own call failed. A client would take them for a fault between itself and the relay.
_FAULTS_OF_THE_HOP = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.CANCELLED)

# Sends a reply, and returns once gRPC has taken it. None ends the call.
Send = Callable[[bytes | None], None]


class Forwarder:
    """Forwards calls to `upstream`, all over one connection of their own, and with this process's token.

    A message is read only when the one before has been passed on, so a slow end holds up only its own call. If either
    end cancels a call or is lost, the call ends at the other end too. If `upstream` is lost, its status is ABORTED.

    Each call has two daemon threads of its own. It takes none of the gRPC server's, which weight pulls need.
    """

    def __init__(self, upstream: str) -> None:
        self._upstream = upstream
        self._channel = open_channel(upstream)
        self._metadata = token_metadata()

    def as_services(self, services: Iterable[ServiceDescriptor]) -> Services:
        """Return `services`, with every method forwarded. No other call is."""
        return {service.full_name: partial(self._add, service) for service in services}

    def _add(self, service: ServiceDescriptor, server: grpc.Server) -> None:
        handlers = {name: self._handler(f"/{service.full_name}/{name}") for name in service.methods_by_name}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])

    def _handler(self, method: str) -> Any:
        def start(requests: Iterator[bytes], context: grpc.ServicerContext, send: Send) -> None:
            arguments = method, requests, context, send
            threading.Thread(target=self._forward, args=arguments, name="forwarding", daemon=True).start()

        start.experimental_non_blocking = True  # type: ignore[attr-defined]  # The call outlives its handler.
        # On the wire, a call with one request or one reply is a stream like any other.
        return grpc.stream_stream_rpc_method_handler(start)

    def _forward(self, method: str, requests: Iterator[bytes], context: grpc.ServicerContext, send: Send) -> None:
        hops = 1 + sum(key == HOP for key, _ in context.invocation_metadata())
        try:
            if hops > MAX_HOPS:
                context.set_code(grpc.StatusCode.FAILED_PRECONDITION)
                context.set_details(f"The call went through over {MAX_HOPS} relays. Is a relay its own source?")
                return
            metadata = self._metadata + ((HOP, "1"),) * hops
            start_call: Any = self._channel.stream_stream(method)
            call = start_call(_until_cancelled(requests), metadata=metadata)
            if not context.add_callback(call.cancel):  # The client has gone already.
                call.cancel()
            for reply in call:
                send(reply)
        except grpc.RpcError as error:
            is_lost = error.code() in _FAULTS_OF_THE_HOP
            cause = f"The relay cannot reach {self._upstream}: " if is_lost else ""
            context.set_code(grpc.StatusCode.ABORTED if is_lost else error.code())
            context.set_details(f"{cause}{error.details()}")
        finally:
            send(None)

    def close(self) -> None:
        self._channel.close()


def _until_cancelled(requests: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the requests. gRPC would log a traceback if the error of a cancelled call reached it."""
    with suppress(grpc.RpcError):
        yield from requests
