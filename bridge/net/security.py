"""Reads the token and the TLS files from the environment, so that all services, clients and child processes agree."""

import hmac
import os
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health

from bridge.errors import UserError

TOKEN = "TANDEM_TOKEN"
CERT, KEY, CA, NAME = (f"TANDEM_TLS_{part}" for part in ("CERT", "KEY", "CA", "NAME"))


def token() -> str:
    """Return the shared secret in TANDEM_TOKEN, or an empty string if there is none."""
    secret = os.environ.get(TOKEN, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UserError(f"{TOKEN} may hold only printable ASCII characters.")
    return secret


def token_metadata() -> tuple[tuple[str, str], ...]:
    """Return the gRPC metadata that a client sends with each call."""
    return (("authorization", f"Bearer {token()}"),) if token() else ()


def uses_tls() -> bool:
    """Whether TLS is on. Any one of its variables turns it on, so a partial set-up is an error and not plain text."""
    return any(os.environ.get(variable) for variable in (CERT, KEY, CA, NAME))


def can_listen() -> bool:
    """Whether this process can accept connections. With TLS, one that has no key can only dial."""
    return not uses_tls() or bool(os.environ.get(KEY))


def server_files() -> tuple[str, str]:
    """Return the paths of the certificate and its key, after checking that they load."""
    cert, key = os.environ.get(CERT), os.environ.get(KEY)
    if not (cert and key):
        raise UserError(f"Listening with TLS needs both {CERT} and {KEY}.")
    try:  # gRPC would report a bad pair only as a port that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UserError(f"{CERT} and {KEY} must name a PEM certificate and its unencrypted key: {error}") from None
    return cert, key


def server_credentials() -> grpc.ServerCredentials | None:
    if not uses_tls():
        return None
    cert, key = server_files()
    return grpc.ssl_server_credentials([(Path(key).read_bytes(), Path(cert).read_bytes())])


def channel_credentials() -> grpc.ChannelCredentials | None:
    if not uses_tls():
        return None
    trusted = os.environ.get(CA) or os.environ.get(CERT)
    if not trusted:
        raise UserError(f"Connecting with TLS needs {CA}.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(trusted)
    except OSError as error:
        raise UserError(f"{CA}, or else {CERT}, must name a file of PEM certificates: {error}") from None
    return grpc.ssl_channel_credentials(Path(trusted).read_bytes())


def channel_identity() -> list[tuple[str, str]]:
    """Return the options that make a channel expect TANDEM_TLS_NAME in the peer's certificate, whatever its address."""
    return [("grpc.ssl_target_name_override", name)] if (name := os.environ.get(NAME)) else []


class _Guard:
    """Admits the gRPC calls that carry the token. Health checks need none."""

    refusal = (grpc.StatusCode.UNAUTHENTICATED, f"This service needs its token in {TOKEN}.")

    def __init__(self) -> None:
        self._expected = dict(token_metadata()).get("authorization")

    def admits(self, call: grpc.HandlerCallDetails) -> bool:
        if self._expected is None or call.method.startswith(f"/{health.SERVICE_NAME}/"):
            return True
        given = dict(call.invocation_metadata).get("authorization", "")
        return hmac.compare_digest(str(given).encode(), self._expected.encode())


class ThreadGuard(_Guard, grpc.ServerInterceptor):
    def intercept_service(self, continuation: Callable[..., Any], call: grpc.HandlerCallDetails) -> Any:
        if self.admits(call):
            return continuation(call)
        return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(*self.refusal))


class AsyncGuard(_Guard, grpc.aio.ServerInterceptor):
    async def intercept_service(
        self, continuation: Callable[..., Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        async def refuse(_: object, context: grpc.aio.ServicerContext) -> None:
            await context.abort(*self.refusal)

        return await continuation(call) if self.admits(call) else grpc.stream_stream_rpc_method_handler(refuse)
