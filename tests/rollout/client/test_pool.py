"""The pool against scripted servers. `tests/e2e` has it against real ones."""

import asyncio
from contextlib import ExitStack
from functools import partial

import grpc
import pytest

from bridge.errors import UserError
from bridge.net.rpc import Server, start_async_server
from bridge.versions import Version, to_wire
from rollout import event_loop
from rollout.client.pool import ServerPool
from rollout.client.request import PromptTooLong
from rollout.context import request_context
from rollout.server.errors import ContextExceeded
from rollout.server.service import RolloutService
from rollout.server.settings import ServeSettings
from rollout.server.weights.gate import Gate
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceServicer, RolloutServiceStub, add_RolloutServiceServicer_to_server
from tests.support.light_server import Engine
from tests.support.link import Link
from tests.support.simulated_fleet import simulated_servers

CURRENT = Version("this", 5)


class Scripted(RolloutServiceServicer):
    """Answers with `token`, from each of `versions` in turn and then from the last. A status code is a failure."""

    def __init__(self, token, *versions):
        self.token, self.versions = token, list(versions)

    def Generate(self, request, context):
        version = self.versions.pop(0) if len(self.versions) > 1 else self.versions[0]
        if isinstance(version, grpc.StatusCode):
            context.abort(version, "scripted failure")
        yield wire.GenerateResponse(tokens=[self.token], log_probs=[-1])
        spans = [wire.VersionSpan(version=to_wire(version), start=0, end=1)]
        yield wire.GenerateResponse(finish_reason=wire.FINISH_REASON_STOP, weight_versions=spans)


def generate(*servicers, requests=1, exact=False, balanced=False, run=asyncio.run):
    async def ask(addresses):
        pool = ServerPool(addresses, balanced)
        with request_context(version=CURRENT, exact=exact):
            return await asyncio.wait_for(asyncio.gather(*(pool.generate([1], {}) for _ in range(requests))), 60)

    with ExitStack() as stack:
        services = ({"rollout.v1.RolloutService": partial(add_RolloutServiceServicer_to_server, s)} for s in servicers)
        addresses = [stack.enter_context(Server("127.0.0.1:0", each)).address for each in services]
        return run(ask([stack.enter_context(Link(*addresses)).address] if balanced else addresses))


@pytest.mark.parametrize(("requests", "size"), [(1, 8), (64, 16)])
def test_replies_grow_with_the_requests_in_flight(requests, size):
    class Echo(Scripted):
        def Generate(self, request, context):
            return Scripted(request.tokens_per_reply, CURRENT).Generate(request, context)

    def on_the_pools_loop(work):  # From another thread, a request could finish before the last one is made.
        return event_loop.submit(work).result()

    assert max(each.tokens for each in generate(Echo(0), requests=requests, run=on_the_pools_loop)) == [size]


def test_a_frozen_server_refuses_a_request_for_a_version():
    async def ask():
        server, address = await start_async_server(
            "127.0.0.1:0", RolloutService(None, Gate(False), None, ServeSettings()).as_services(), False
        )
        async with grpc.aio.insecure_channel(address) as channel:
            with pytest.raises(grpc.RpcError, match="frozen"):
                await RolloutServiceStub(channel).Generate(wire.GenerateRequest(min_version=to_wire(CURRENT))).read()
        await server.stop(None)

    asyncio.run(ask())


def test_requests_are_spread_over_the_servers():
    generations = generate(Scripted(1, CURRENT), Scripted(2, CURRENT), requests=6)
    assert sorted(generation.tokens for generation in generations) == [[1]] * 3 + [[2]] * 3


def test_a_failed_request_goes_to_another_server():
    generations = generate(Scripted(1, grpc.StatusCode.UNAVAILABLE), Scripted(2, CURRENT), requests=4)
    assert [generation.tokens for generation in generations] == [[2]] * 4


def test_a_reply_from_an_old_or_abandoned_version_is_asked_for_again():
    [generation] = generate(Scripted(1, Version("this", 4), Version("abandoned", 9), CURRENT))
    assert [(span.lineage, span.version) for span in generation.weight_versions] == [CURRENT]


def test_a_request_that_no_server_could_answer_is_an_error():
    with pytest.raises(ValueError, match="scripted failure"):
        generate(Scripted(1, grpc.StatusCode.INVALID_ARGUMENT))


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (ContextExceeded("Any wording."), PromptTooLong),
        (UserError("The prompt has 0 tokens, and max_model_len allows 1 to 63."), ValueError),
        (UserError("Another mistake, which mentions max_model_len."), ValueError),
    ],
    ids=["marked", "empty", "other"],
)
def test_a_prompt_that_is_too_long_is_told_from_other_invalid_requests(raised, expected):
    class Refusing(Engine):
        async def generate(self, request):
            raise raised
            yield

    async def ask():
        service = RolloutService(Refusing(), Gate(False), None, ServeSettings())
        server, address = await start_async_server("127.0.0.1:0", service.as_services(), False)
        try:
            await ServerPool([address]).generate([1], {})
        finally:
            await server.stop(None)

    with pytest.raises(ValueError, match=str(raised)) as caught:
        asyncio.run(ask())
    assert caught.type is expected


def test_behind_a_load_balancer_a_request_gets_past_a_server_that_stays_behind():
    generations = generate(Scripted(1, Version("this", 4)), Scripted(2, CURRENT), requests=8, balanced=True)
    assert [generation.tokens for generation in generations] == [[2]] * 8


@pytest.mark.parametrize(("exact", "accepted"), [(False, 6), (True, 5)])
def test_a_newer_version_is_accepted_unless_an_exact_one_is_required(exact, accepted):
    [generation] = generate(Scripted(1, Version("this", 6), CURRENT), exact=exact)
    assert generation.weight_versions[0].version == accepted


def test_behind_a_load_balancer_every_server_gets_work():
    generations = generate(*(Scripted(token, CURRENT) for token in range(4)), requests=64, balanced=True)
    assert sorted(generation.tokens[0] for generation in generations) == sorted([0, 1, 2, 3] * 16)


@pytest.mark.parametrize(("partial", "asked"), [(True, [(1, 6), (3, 4), (4, 3)]), (False, [(1, 6)] * 3)])
def test_a_response_that_is_cut_goes_on_from_its_tokens_or_starts_again(partial, asked):
    with simulated_servers(length=lambda _: 99) as [server]:
        server.cut_after = [2, 1]
        pool = ServerPool([server.address], partial=partial)
        generation = asyncio.run(pool.generate([1], {"max_new_tokens": 6, "seed": 5}))
    assert [(len(request.tokens), request.sampling.max_new_tokens) for request in server.requests] == asked
    assert all(request.tokens == [1, *generation.tokens][: len(request.tokens)] for request in server.requests)
    assert len({request.sampling.seed for request in server.requests}) == (3 if partial else 1)
    assert (len(generation.tokens), len(generation.log_probs), generation.finish_reason) == (6, 6, "length")
    assert [(span.start, span.end) for span in generation.weight_versions] == [(0, 6)]


@pytest.mark.parametrize(("prompt", "tokens"), [(7, 3), (10, 0), (50, 0)])
def test_prompt_and_response_stay_within_the_limit(prompt, tokens):
    with simulated_servers(length=lambda _: 99) as [server]:
        generation = asyncio.run(ServerPool([server.address], limit=10).generate([1] * prompt, {"max_new_tokens": 6}))
    assert (len(generation.tokens), generation.finish_reason) == (tokens, "length")


@pytest.mark.parametrize(
    ("params", "message"),
    [({"top_p": 0.8}, "bias"), ({"top_k": 5}, "bias"), ({"temperature": 1}, "bias"), ({"max_tokens": 1}, "max_new_")],
)
def test_sampling_that_the_trainer_would_not_follow_is_refused(params, message):
    with request_context(temperature=0.7), pytest.raises(ValueError, match=message):
        asyncio.run(ServerPool(["127.0.0.1:1"]).generate([1], params))


def test_a_pool_that_no_server_can_join_does_not_wait_for_one():
    with pytest.raises(UserError, match="no server"):
        asyncio.run(ServerPool().generate([1], {}))
