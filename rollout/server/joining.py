"""Joins a server to a trainer: by a stream that the server opens, or by an address that the trainer dials."""

import asyncio
import logging
import re
import socket
import uuid

import grpc

from bridge.errors import UserError
from bridge.net import rpc, security
from bridge.net.tunnel import ProtocolError
from bridge.net.tunnel_server import TunnelServer
from bridge.sync.weight_source import is_address
from rollout.server.service import RolloutService
from rollout.server.settings import ServeSettings
from rollout.v1.rollout_pb2 import RegisterRequest
from rollout.v1.rollout_pb2_grpc import RegistryServiceStub

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1:0"
REGISTER_SECONDS = 1.0
# A server that a client watches is most likely known to the trainer, so it waits this many intervals between
# registrations. Hundreds of registrations a second would slow the trainer.
WATCHED_INTERVALS = 8
# The pause before a stream that had been accepted is opened again.
RECONNECT_SECONDS = 0.1
# How long a server that is stopping waits for its last replies to reach the trainer.
LEAVE_SECONDS = 2


def is_outbound(settings: ServeSettings) -> bool:
    """Whether the server would take work over a stream of its own, and not be dialled."""
    return not (settings.listen or settings.advertise)


def choose_trainer(settings: ServeSettings) -> str | None:
    """Return the address of the trainer to take work from, or None if the server should join none."""
    trainer = settings.trainer or (settings.weights if settings.weights and is_address(settings.weights) else None)
    if trainer and settings.http and not (settings.trainer or settings.advertise):
        log.info("A server with --http takes no work from a trainer, unless it is given --trainer.")
        return None
    advertised = settings.advertise or settings.listen
    if trainer and advertised and rpc.is_wildcard(advertised):
        advice = "Give --advertise HOST:PORT, or leave out --listen and the server will dial the trainer."
        if settings.trainer or settings.advertise:
            raise UserError(f"The trainer cannot dial {advertised}. {advice}")
        log.warning("Not registering, since no trainer can dial %s. %s", advertised, advice)
        return None
    return trainer


def choose_listener(settings: ServeSettings) -> str | None:
    """Return the address on which to answer gRPC calls and health checks.

    It is None for a server that only dials out and has no TLS key, which listening would need.
    """
    if is_outbound(settings) and (settings.trainer or settings.weights) and not security.can_listen():
        return None
    return settings.listen or LOOPBACK


class Membership:
    """Keeps a server joined to the trainer at `trainer`, which may start later, or restart.

    `address` is where the server listens, if it does.
    """

    def __init__(self, trainer: str, address: str | None, service: RolloutService, settings: ServeSettings) -> None:
        self._trainer = trainer
        self._address = settings.advertise or address
        self._service = service
        self._settings = settings
        self._id = uuid.uuid4().hex
        self._tunnel: TunnelServer | None = None
        self._is_accepted = False  # Whether the trainer has answered on the current stream.
        self._is_leaving = False
        self._last_warning = ""

    async def run(self) -> None:
        """Run until cancelled, or until the server leaves."""
        async with rpc.open_async_channel(self._trainer) as channel:
            while not self._is_leaving:
                if not (is_outbound(self._settings) and await self._take_work(channel)):
                    await self._register(channel)
                await self._pause()

    async def leave(self) -> None:
        """Deliver the replies that have been written, and take no more work."""
        self._is_leaving = True
        if self._tunnel and self._is_accepted:
            await self._tunnel.finish(LEAVE_SECONDS)

    def _request(self) -> RegisterRequest:
        return RegisterRequest(role=self._settings.role or "", state=self._service.state)

    async def _take_work(self, channel: grpc.aio.Channel) -> bool:
        """Answer the trainer's calls over a new stream until it ends. Returns False if the peer has no such streams."""
        request = self._request()
        request.id = self._id
        request.host = re.sub(r"[^\w.-]", "-", socket.gethostname(), flags=re.ASCII)[:64] or "server"
        self._is_accepted = False
        self._tunnel = TunnelServer(self._service.as_services())
        try:
            await self._tunnel.run(channel, request.SerializeToString(), self._on_refusal)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return False
            self._report(error)
        except ProtocolError as error:
            self._warn(f"Cannot take work from {self._trainer}: {error}")
        if self._is_accepted:
            self._service.record_cut()
        self._service.is_refused = False
        return True

    def _on_refusal(self, refusal: str) -> None:
        self._is_accepted = True
        self._service.record_joined()
        self._service.is_refused = bool(refusal)
        if refusal:
            self._warn(f"Cannot register with {self._trainer}: {refusal}")
        else:
            self._last_warning = ""
            log.info("Taking work from %s.", self._trainer)

    async def _register(self, channel: grpc.aio.Channel) -> None:
        """Offer the server's address. An outbound server does so too if its trainer is too old to take its stream."""
        request = self._request()
        request.address = self._address or ""
        failure = None
        try:
            await RegistryServiceStub(channel).Register(request, metadata=security.token_metadata(), timeout=10)
        except grpc.aio.AioRpcError as error:
            failure = error
        code = failure.code() if failure else grpc.StatusCode.OK
        self._service.is_refused = code == grpc.StatusCode.FAILED_PRECONDITION
        has_registry = code in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)
        can_be_dialled = not is_outbound(self._settings) or (self._address and rpc.is_loopback(self._trainer))
        if has_registry and not can_be_dialled:
            self._warn(
                f"The trainer at {self._trainer} is of an earlier release, and must dial its servers. Upgrade it, or "
                "give this server --listen and --advertise."
            )
        elif failure:
            self._report(failure)
        else:
            self._last_warning = ""

    def _report(self, error: grpc.aio.AioRpcError) -> None:
        # A plain weight service has no registry, and the follower already reports a source that is down.
        if self._settings.trainer or error.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNAVAILABLE):
            self._warn(f"Cannot register with {self._trainer}: {error.details()}")

    def _warn(self, warning: str) -> None:
        if warning != self._last_warning:
            log.warning("%s", warning)
        self._last_warning = warning

    async def _pause(self) -> None:
        if self._is_accepted:
            await asyncio.sleep(RECONNECT_SECONDS)
            return
        for _ in range(WATCHED_INTERVALS):
            await asyncio.sleep(REGISTER_SECONDS)
            if not self._service.is_watched:
                break
