"""Parses addresses, opens gRPC channels, and starts gRPC servers with keepalive, health checks and reflection."""

import ipaddress
import re
import resource
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bridge.errors import UserError
from bridge.net import security

ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d+)")
PING_MS = 10_000
# Each long poll and each transfer occupies a thread. Threads start on demand. The limit is high because every server
# keeps a long poll open, and a call that found no free thread would wait behind those.
MAX_THREADS = 32768

# Each service's full name, and the function that adds it to a server.
Services = Mapping[str, Callable[[Any], None]]


def split_address(address: str) -> tuple[str, int]:
    match = ADDRESS.fullmatch(address)
    if not match or int(match[2]) > 65535:
        raise UserError(f"{address!r} is not an address of the form HOST:PORT.")
    return match[1], int(match[2])


def check_address(address: str) -> str:
    """Return `address`, or raise a `UserError` if it is not of the form HOST:PORT."""
    split_address(address)
    return address


def _ip(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    host = split_address(address)[0].strip("[]")
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None


def is_wildcard(address: str) -> bool:
    """Whether `address` means all of a machine's interfaces, as `0.0.0.0` and `[::]` do."""
    ip = _ip(address)
    return ip is not None and ip.is_unspecified


def is_loopback(address: str) -> bool:
    ip = _ip(address)
    return ip is not None and ip.is_loopback


def dialable(address: str) -> str:
    """Return the address at which this machine can connect to its own service that listens on `address`.

    A wildcard becomes 127.0.0.1. That works for `[::]` too, which also accepts IPv4.
    """
    return f"127.0.0.1:{split_address(address)[1]}" if is_wildcard(address) else address


def check_exposure(address: str, insecure: bool) -> None:
    """Raise a `UserError` if `address` is beyond loopback and there is no token, unless `insecure` allows that."""
    if not (insecure or security.token() or is_loopback(address)):
        raise UserError(
            f"Listening on {address} would let other machines in. "
            f"Set {security.TOKEN} to a secret on both sides, or allow it with the `insecure` setting."
        )


def _keepalive() -> list[tuple[str, int]]:
    """Return the options that ping the peer, and drop the connection if the peer is frozen for three intervals.

    A call that merely sends nothing is not dropped. Idle connections are pinged too, because otherwise a NAT would
    forget them and the next call would stall until it timed out.
    """
    return [
        ("grpc.keepalive_time_ms", PING_MS),
        ("grpc.keepalive_timeout_ms", 2 * PING_MS),
        ("grpc.http2.ping_timeout_ms", 2 * PING_MS),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_permit_without_calls", 1),
    ]


def _open(library: Any, address: str, further_options: Iterable[tuple[str, int]] = ()) -> Any:
    options = [
        *further_options,
        *_keepalive(),
        *security.channel_identity(),
        # The peer may start at any time. By default a channel would back off for up to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # A cluster's http_proxy is meant for downloads, and would capture even loopback calls.
        ("grpc.enable_http_proxy", 0),
        # When gRPC itself retries a call to a closing server, it sometimes loses the call, and the caller hangs.
        ("grpc.enable_retries", 0),
        # Otherwise all channels to one address share a connection.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if credentials := security.channel_credentials():
        return library.secure_channel(address, credentials, options)
    return library.insecure_channel(address, options)


def open_channel(address: str, options: Iterable[tuple[str, int]] = ()) -> grpc.Channel:
    return _open(grpc, address, options)


def open_async_channel(address: str) -> grpc.aio.Channel:
    return _open(grpc.aio, address)


def _server_options() -> list[tuple[str, int]]:
    return [
        *_keepalive(),
        # By default a server hangs up on a client that pings more often than every five minutes.
        ("grpc.http2.max_ping_strikes", 0),
        # With port reuse, a second trainer would bind the same port and take half of the calls.
        ("grpc.so_reuseport", 0),
        # A whole fleet calls at once when its trainer starts. By default, calls are cancelled once 1,000 are waiting.
        ("grpc.server.max_pending_requests", MAX_THREADS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_THREADS),
    ]


def _bind(server: Any, address: str, insecure: bool, services: Services, health_service: Any) -> str:
    """Add the services, health checks and reflection to `server`, and bind it. Returns the bound address."""
    check_exposure(address, insecure)
    for add in services.values():
        add(server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    credentials = security.server_credentials()
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise UserError(f"Cannot listen on {address}: the port is taken, or the host is not this machine.") from None
    return f"{split_address(address)[0]}:{port}"


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is usually 1,024. Each rollout server keeps several connections open."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class Server:
    """A gRPC server that runs in background threads until it is closed.

    `address` is the bound address, which has the chosen port if port 0 was asked for.
    """

    def __init__(self, address: str, services: Services, insecure: bool = False) -> None:
        _allow_many_connections()
        threads = ThreadPoolExecutor(MAX_THREADS, "grpc")
        self._server = grpc.server(threads, interceptors=[security.ThreadGuard()], options=_server_options())
        health_service = health.HealthServicer()
        self.address = _bind(self._server, address, insecure, services, health_service)
        for name in services:
            health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


async def start_async_server(
    address: str, services: Services, insecure: bool, health_service: Any = None
) -> tuple[grpc.aio.Server, str]:
    """Start a gRPC server on the running event loop. Returns the server and its bound address.

    A caller that will report changes of health passes its own `health.aio.HealthServicer` as `health_service`.
    """
    server = grpc.aio.server(interceptors=[security.AsyncGuard()], options=_server_options())
    health_service = health_service or health.aio.HealthServicer()
    address = _bind(server, address, insecure, services, health_service)
    for name in services:
        await health_service.set(name, health_pb2.HealthCheckResponse.SERVING)
    await server.start()
    return server, address
