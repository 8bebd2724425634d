"""The client of all of a run's servers. It tries a request on one server after another until it is answered."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import grpc

from bridge.errors import UserError, suggestion
from bridge.net.rpc import Services, check_address
from bridge.net.tunnel_channel import TunnelChannel
from bridge.versions import NO_VERSION
from rollout import event_loop
from rollout.client.connection import ServerConnection
from rollout.client.http_engine import HttpEngine
from rollout.client.outbound import TunnelService
from rollout.client.prefill import Prefiller
from rollout.client.reply_checks import AttemptChecker, check_scored
from rollout.client.request import Generation, PromptTooLong, Request, UnusableReply
from rollout.client.router import Router
from rollout.context import RequestContext, current_context
from rollout.server.errors import PROMPT_TOO_LONG
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RegistryServiceServicer, add_RegistryServiceServicer_to_server

# Servers stream tokens in chunks. Handling a chunk costs as much as hundreds of tokens, so chunks grow with the peak
# number of concurrent requests: by one token for every `REQUESTS_PER_TOKEN` requests, within these limits.
REQUESTS_PER_TOKEN = 4
MIN_TOKENS_PER_REPLY = 8
MAX_TOKENS_PER_REPLY = 1024


class ServerPool(RegistryServiceServicer):
    """Generates and scores tokens on the servers of the policy and of the frozen models. It is `args.servers`.

    It is also the registry service, through which further servers join.

    Args:
        addresses: The servers that are listed in the settings.
        balanced: Whether each address is a load balancer.
        limit: The most tokens in a prompt and its response together.
        partial: Whether an interrupted response continues from its tokens so far. Otherwise it starts again.
        timeout: The seconds of silence after which a server counts as lost.
    """

    def __init__(
        self,
        addresses: Iterable[str] = (),
        balanced: bool = False,
        limit: int | None = None,
        partial: bool = True,
        timeout: float = 5,
    ) -> None:
        self.router = Router(addresses, balanced, timeout)
        self.prefiller = Prefiller(self.router)
        self.frozen: dict[str, ServerPool | HttpEngine] = {}
        """The client of each frozen model, by name."""
        self.tokenizers: dict[str | None, Any] = {}
        """Each frozen model's tokenizer by name, and the policy's under None. `StopTexts` needs them."""
        self._limit = limit
        self._partial = partial
        self._accepts_registrations = False
        self._in_flight = 0
        self._peak_in_flight = 0

    @property
    def routers(self) -> dict[str, Router]:
        """The router of each frozen model by name, and the policy's under the empty name."""
        pools = {"": self, **self.frozen}
        return {role: pool.router for role, pool in pools.items() if isinstance(pool, ServerPool)}

    def as_services(self) -> Services:
        """Return the services that servers join by. From now on, a request that has no server waits for one to join."""
        for pool in (self, *self.frozen.values()):
            if isinstance(pool, ServerPool):
                pool._accepts_registrations = True
        registry = {"rollout.v1.RegistryService": partial(add_RegistryServiceServicer_to_server, self)}
        return {**registry, **TunnelService(self._join_outbound).as_services()}

    def _router_for(self, role: str) -> Router:
        if (router := self.routers.get(role)) is None:
            raise UserError(f"This run has no [models.{role}] that servers can join.")
        return router

    def _join_outbound(self, request: wire.RegisterRequest) -> TunnelChannel:
        state = request.state if request.HasField("state") else None
        return self._router_for(request.role).join_outbound(request.id, request.host, state)

    def Register(self, request: wire.RegisterRequest, context: grpc.ServicerContext) -> wire.RegisterResponse:
        try:
            router = self._router_for(request.role)
            refusal = router.join(check_address(request.address), request.state if request.HasField("state") else None)
        except UserError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        if refusal:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        return wire.RegisterResponse()

    def obstacle(self) -> str | None:
        """Return what generation is waiting for, to follow "Waiting for". None if nothing holds it up."""
        for name, model in self.frozen.items():
            if obstacle := model.obstacle_to_requests():
                return f"the model {name}: {obstacle}"
        return self.router.obstacle()

    def obstacle_to_requests(self) -> str | None:
        """Return what this model's requests are waiting for. None if it has no requests."""
        return self.router.obstacle() if self._in_flight else None

    async def generate(
        self, tokens: Sequence[int], sampling_params: Mapping[str, Any], model: str | None = None
    ) -> Generation:
        """Generate a continuation of `tokens` with the policy, or with the frozen model named `model`.

        The keys of `sampling_params` are the fields of `SamplingParams` in rollout.proto.
        """
        # A plugin's own thread does not inherit the episode's context. Its requests ask for the newest version.
        context = current_context(self.router.newest)
        tokenizer = self.tokenizers.get(model)
        if model is None:
            expected = self.router.expected
            if context.version is None and expected and expected.untrained:
                # A server may load a trainer's version at any moment, so ask for its initial weights explicitly.
                context.version = NO_VERSION
                context.exact = True
            work = self.complete(Request(tokens, sampling_params, context, self._limit, tokenizer))
        elif model in self.frozen:
            # The policy's version, sampling settings and routing do not apply to a frozen model.
            frozen_context = RequestContext(group=context.group, seed=context.seed)
            frozen_context.queued = context.queued
            frozen_context.requests = context.requests
            context.requests += 1
            request = Request(tokens, sampling_params, frozen_context, None, tokenizer)
            request.listener = None
            work = self.frozen[model].complete(request)
        else:
            raise UserError(f"There is no model named {model!r} in [models].{suggestion(model, self.frozen)}")
        # A gRPC channel belongs to one event loop, and the caller may be on any.
        generation = await asyncio.wrap_future(event_loop.submit(work))
        if model is not None:
            generation.log_probs.weight_versions = ()
        return generation

    async def complete(self, request: Request) -> Generation:
        """Send attempts until the request is finished. This must run on the background event loop."""
        if not (self.router.connections or self._accepts_registrations):
            raise UserError('There is no server to generate with. Give Args(servers=["HOST:PORT"]).')
        context = request.context
        self._in_flight += 1
        self._peak_in_flight = max(self._peak_in_flight, self._in_flight)
        try:
            await asyncio.sleep(0)  # Let a whole burst of requests be counted, so that all get the same chunk size.
            while not request.result.finish_reason and (attempt := request.next_attempt()):
                context.queued.add(request)
                async with self.router.server_for(context.group, context.version) as server:
                    if not await self.prefiller.prepare(server, context.group, attempt.tokens):
                        continue
                    await self._attempt(server, request, attempt)
                keeps_tokens = (self._partial and request.can_continue) or request.listener
                if not request.result.finish_reason and not keeps_tokens:
                    request.restart()
        finally:
            context.queued.discard(request)
            self._in_flight -= 1
        return request.result

    async def _attempt(self, server: ServerConnection, request: Request, attempt: wire.GenerateRequest) -> None:
        """Stream one attempt into `request`. If the server fails, this returns with the request unfinished."""
        chunk = self._peak_in_flight // REQUESTS_PER_TOKEN
        attempt.tokens_per_reply = min(max(chunk, MIN_TOKENS_PER_REPLY), MAX_TOKENS_PER_REPLY)
        attempt.describe_model = server.must_describe_model
        earlier_tokens = len(request.result.tokens)
        checker = AttemptChecker(attempt, self.router, server)
        call: Any = server.stub.Generate(attempt, metadata=server.metadata)
        try:
            async with server.calling():
                async for reply in call:
                    if attempt.describe_model and reply.HasField("model"):
                        server.check_model(reply.model)
                        if not reply.tokens:
                            continue
                    checker.check(reply)
                    request.receive(reply)
                    request.context.queued.discard(request)
                    server.tokens += len(reply.tokens)
                    self.prefiller.count(server, reply)
                    if reply.weight_versions:
                        server.record_success()
                    if reply.leaving:
                        server.record_leaving()
                    if request.is_stopped or reply.leaving:
                        break
                if not request.result.finish_reason:
                    raise UnusableReply("It aborted the request.")
                if not earlier_tokens:
                    server.has_answered = True
                prompt = len(attempt.tokens)
                sampled = len(request.result.tokens) - earlier_tokens
                if request.result.finish_reason == "length" and sampled < attempt.sampling.max_new_tokens:
                    server.warn_of_context(prompt + sampled, prompt + attempt.sampling.max_new_tokens)
        except grpc.aio.AioRpcError as error:
            is_too_long = PROMPT_TOO_LONG in tuple(error.trailing_metadata() or ())
            kind = PromptTooLong if is_too_long else ValueError
            raise kind(f"Server {server.address} refused a request: {error.details()}") from None
        finally:
            call.cancel()

    async def score(self, request: wire.ScoreRequest) -> wire.ScoreResponse:
        """Return the model's logprobs of given tokens. This must run on the background event loop.

        Raises `ValueError` if the server cannot score these tokens.
        """
        self._in_flight += 1
        try:
            while True:
                async with self.router.server_for(None, None) as server, server.calling():
                    return await self._score_on(server, request)
        finally:
            self._in_flight -= 1

    async def _score_on(self, server: ServerConnection, request: wire.ScoreRequest) -> wire.ScoreResponse:
        try:
            reply: wire.ScoreResponse = await server.stub.Score(request, metadata=server.metadata)  # type: ignore[misc]
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
                raise UserError(f"{server.address} cannot be this run's teacher: {error.details()}") from None
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise ValueError(f"The teacher at {server.address} refused the sample: {error.details()}") from None
            raise
        check_scored(request, reply, self.router, server)
        server.record_success()
        server.has_answered = True
        return reply
