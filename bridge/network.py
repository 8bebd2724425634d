"""What every gRPC service and client shares: addresses, the token, keepalive, health and reflection."""

import hmac
import ipaddress
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bridge.errors import UserError

TOKEN_VARIABLE = "TANDEM_TOKEN"
PING_MS = 10_000
# Each long poll and each transfer occupies a thread. They start on demand.
MAX_THREADS = 1024

# Each service's full name, and the function that adds it to a server.
Services = Mapping[str, Callable[[Any], None]]


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise UserError(f"{address!r} is not an address of the form HOST:PORT.")
    return match[1], int(match[2])


def check_address(address: str) -> str:
    split_address(address)
    return address


def _ip(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    host = split_address(address)[0].strip("[]")
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None


def is_wildcard(address: str) -> bool:
    ip = _ip(address)
    return ip is not None and ip.is_unspecified


def dialable(address: str) -> str:
    """How this machine reaches one of its own services."""
    return f"127.0.0.1:{split_address(address)[1]}" if is_wildcard(address) else address


def check_exposure(address: str, insecure: bool) -> None:
    ip = _ip(address)
    if not (insecure or _token() or (ip is not None and ip.is_loopback)):
        raise UserError(
            f"Listening on {address} would let other machines in. "
            f"Set {TOKEN_VARIABLE} to a secret on both sides, or allow it with the `insecure` setting."
        )


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE} may hold only printable ASCII characters.")
    return token


def token_metadata() -> tuple[tuple[str, str], ...]:
    """What a client sends with each call."""
    return (("authorization", f"Bearer {_token()}"),) if _token() else ()


def _keepalive() -> list[tuple[str, int]]:
    """A frozen peer is dropped after three ping intervals, while a call may stay silent for any time."""
    return [
        ("grpc.keepalive_time_ms", PING_MS),
        ("grpc.keepalive_timeout_ms", 2 * PING_MS),
        ("grpc.http2.ping_timeout_ms", 2 * PING_MS),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def channel_options() -> list[tuple[str, int]]:
    return [
        *_keepalive(),
        # The peer may start at any time. By default a channel would back off for up to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # A cluster's http_proxy is meant for downloads, and would capture even loopback calls.
        ("grpc.enable_http_proxy", 0),
    ]


def _server_options() -> list[tuple[str, int]]:
    # With port reuse, a second trainer would bind the same port and take half of the calls.
    return [*_keepalive(), ("grpc.http2.max_ping_strikes", 0), ("grpc.so_reuseport", 0)]


class _Guard:
    """Decides which calls need the token."""

    refusal = (grpc.StatusCode.UNAUTHENTICATED, f"This service needs its token in {TOKEN_VARIABLE}.")

    def __init__(self) -> None:
        self._expected = dict(token_metadata()).get("authorization")

    def admits(self, call: grpc.HandlerCallDetails) -> bool:
        if self._expected is None or call.method.startswith(f"/{health.SERVICE_NAME}/"):
            return True
        given = dict(call.invocation_metadata).get("authorization", "")
        return hmac.compare_digest(str(given).encode(), self._expected.encode())


class _ThreadGuard(_Guard, grpc.ServerInterceptor):
    def intercept_service(self, continuation: Callable[..., Any], call: grpc.HandlerCallDetails) -> Any:
        if self.admits(call):
            return continuation(call)
        return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(*self.refusal))


class _AsyncGuard(_Guard, grpc.aio.ServerInterceptor):
    async def intercept_service(
        self, continuation: Callable[..., Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        async def refuse(_: object, context: grpc.aio.ServicerContext) -> None:
            await context.abort(*self.refusal)

        return await continuation(call) if self.admits(call) else grpc.stream_stream_rpc_method_handler(refuse)


def _bind(server: Any, address: str, insecure: bool, services: Services, status: Any) -> str:
    check_exposure(address, insecure)
    for add in services.values():
        add(server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise UserError(f"Cannot listen on {address}: the port is taken, or the host is not this machine.") from None
    return f"{split_address(address)[0]}:{port}"


class Server:
    """Serves from background threads until it is closed. `address` has the real port, if 0 was asked for."""

    def __init__(self, address: str, services: Services, insecure: bool = False) -> None:
        threads = ThreadPoolExecutor(MAX_THREADS, "grpc")
        self._server = grpc.server(threads, interceptors=[_ThreadGuard()], options=_server_options())
        status = health.HealthServicer()
        self.address = _bind(self._server, address, insecure, services, status)
        for name in services:
            status.set(name, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def start_async_server(address: str, services: Services, insecure: bool) -> tuple[grpc.aio.Server, str]:
    """A started server on the running event loop, and its address with the real port."""
    server = grpc.aio.server(interceptors=[_AsyncGuard()], options=_server_options())
    status = health.aio.HealthServicer()
    address = _bind(server, address, insecure, services, status)
    for name in services:
        await status.set(name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    return server, address
