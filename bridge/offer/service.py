"""Serves an offer over gRPC, and reads one from there."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import grpc

from bridge.errors import UserError
from bridge.net.rpc import Services, check_address, open_channel
from bridge.net.security import token_metadata
from bridge.offer.source import OfferSource, checked
from bridge.redaction import redact_text
from bridge.v1 import offer_pb2 as wire
from bridge.v1.offer_pb2_grpc import OfferServiceServicer, OfferServiceStub, add_OfferServiceServicer_to_server

SERVICE = "bridge.v1.OfferService"
CONNECTIONS = 4
# Asking again would get the same answer.
FINAL_CODES = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED)


class OfferService(OfferServiceServicer):
    """Answers the calls of offer.proto from `source`. Pass `as_services()` to a gRPC server."""

    def __init__(self, source: OfferSource) -> None:
        self._source = source

    def as_services(self) -> Services:
        return {SERVICE: partial(add_OfferServiceServicer_to_server, self)}

    def GetOffer(self, request: wire.GetOfferRequest, context: grpc.ServicerContext) -> wire.Offer:
        with _reporting_errors(context, grpc.StatusCode.UNAVAILABLE):
            offer = self._source.get()
        if offer is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "The source has no offer.")
        return offer

    def ReadFile(self, request: wire.ReadFileRequest, context: grpc.ServicerContext) -> Iterator[wire.ReadFileResponse]:
        with _reporting_errors(context, grpc.StatusCode.ABORTED):
            for chunk in self._source.read(request.sha256, request.offset):
                yield wire.ReadFileResponse(data=chunk)


@contextmanager
def _reporting_errors(context: grpc.ServicerContext, temporary: grpc.StatusCode) -> Iterator[None]:
    """End the call with a source's error, whose message may quote the URL of a sync folder."""
    try:
        yield
    except ConnectionError as error:
        context.abort(temporary, redact_text(str(error)))
    except (UserError, OSError) as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, redact_text(str(error)))


class OfferClient:
    """An `OfferSource` that asks the trainer or the relay at `address`. Several threads may read files at once."""

    def __init__(self, address: str) -> None:
        self._address = check_address(address)
        self._channels = [open_channel(address) for _ in range(CONNECTIONS)]  # Each connects when first used.
        self._stubs = cycle([OfferServiceStub(channel) for channel in self._channels])

    def get(self) -> wire.Offer | None:
        try:
            offer = OfferServiceStub(self._channels[0]).GetOffer(wire.GetOfferRequest(), metadata=token_metadata())
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                return None
            raise self._translate(error) from None
        return checked(offer, self._address)

    def read(self, sha256: str, offset: int) -> Iterator[bytes]:
        request = wire.ReadFileRequest(sha256=sha256, offset=offset)
        call = next(self._stubs).ReadFile(request, metadata=token_metadata())
        try:
            for response in call:
                yield response.data
        except grpc.RpcError as error:
            raise self._translate(error) from None
        finally:
            call.cancel()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _translate(self, error: grpc.RpcError) -> Exception:
        kind = UserError if error.code() in FINAL_CODES else ConnectionError
        return kind(f"Cannot get the model from {self._address}: {error.details()}")
