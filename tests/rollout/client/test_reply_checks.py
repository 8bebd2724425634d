"""A server whose replies or state are wrong loses its work to another, and spoils no sample."""

import json
import math
from contextlib import ExitStack
from functools import partial

import pytest

from bridge.net.rpc import Server
from rollout import event_loop
from rollout.client.pool import ServerPool
from rollout.model_identity import Expected
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceServicer, add_RolloutServiceServicer_to_server

ARCHITECTURE = {"vocab_size": 64, "num_hidden_layers": 3, "experts": {"per_token": 2, "count": 4, "layers": [1, 2]}}
EXPECTED = Expected(wire.ModelIdentity(name="model", architecture_json=json.dumps(ARCHITECTURE)))
GOOD = {"tokens": [5, 63], "log_probs": [-1, 0]}


class Fixed(RolloutServiceServicer):
    def __init__(self, **fields):
        self.fields = GOOD | fields

    def Generate(self, request, context):
        span = wire.VersionSpan(start=0, end=len(self.fields["tokens"]))
        yield wire.GenerateResponse(**self.fields, weight_versions=[span], finish_reason=wire.FINISH_REASON_STOP)

    def Score(self, request, context):
        return wire.ScoreResponse(log_probs=self.fields["log_probs"])


@pytest.fixture
def pool_of():
    def pool_of(*servers):
        services = [{"rollout.v1.RolloutService": partial(add_RolloutServiceServicer_to_server, s)} for s in servers]
        pool = ServerPool([stack.enter_context(Server("127.0.0.1:0", each)).address for each in services], timeout=600)
        pool.router.expect(EXPECTED)
        return pool

    with ExitStack() as stack:
        yield pool_of


def generate(pool):
    return event_loop.submit(pool.generate([1], {"max_new_tokens": 2})).result(60)


def routing(rows, layers=3, expert=3):
    """The first layer is dense, so its entries may be anything."""
    row = bytes([255, 255] + [0, expert] * (layers - 1))
    return {"routing": [wire.Routing(layers=layers, per_token=2, id_bytes=1, experts=row * rows)]}


def kept(*ids):
    return {
        "kept_tokens": [wire.KeptTokens(counts=b"\1\0" * len(ids), ids=b"".join(n.to_bytes(4, "little") for n in ids))]
    }


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        ({"tokens": [5, 6, 7], "log_probs": [-1] * 3}, "more tokens"),
        ({"log_probs": [-1] * 3}, "more logprobs"),
        ({"tokens": [5, 64]}, "vocabulary of 64"),
        ({"log_probs": [-1, math.nan]}, "not finite"),
        ({"log_probs": [-math.inf, -1]}, "not finite"),
        ({"log_probs": [-1, 0.5]}, "positive"),
        (kept(5, 63, 1), "more sets"),
        (kept(5, 64), "vocabulary of 64"),
        (kept(5, 62), "do not fit the tokens"),
        (routing(2, expert=0), "an expert twice"),
        (routing(7), "more rows"),
        (routing(2, layers=4), "the model's layers"),
        (routing(2, expert=4), "beyond the model's 4"),
    ],
)
def test_a_wrong_reply_is_dropped_and_another_server_answers(pool_of, wrong, reason):
    pool = pool_of(Fixed(**wrong), Fixed(**routing(2), **kept(5, 63)))
    generation = generate(pool)
    assert (generation.tokens, list(generation.log_probs)) == ([5, 63], [-1, 0])
    bad, good = pool.router.connections
    assert reason in bad.failure
    assert not good.failure


def test_tokens_after_the_end_do_not_become_part_of_the_response(pool_of):
    class GoingOn(Fixed):
        def Generate(self, request, context):
            yield from super().Generate(request, context)
            yield wire.GenerateResponse(tokens=[7], log_probs=[-1], weight_versions=[wire.VersionSpan(start=1, end=2)])

    pool = pool_of(GoingOn(tokens=[5], log_probs=[-1]))
    assert generate(pool).tokens == [5]
    assert "after the end" in pool.router.connections[0].failure


def test_endless_empty_replies_do_not_hold_a_request(pool_of):
    class Stalling(Fixed):
        def Generate(self, request, context):
            while context.is_active():
                yield wire.GenerateResponse()

    pool = pool_of(Stalling(), Fixed())
    assert generate(pool).tokens == [5, 63]
    assert "more replies" in pool.router.connections[0].failure


@pytest.mark.parametrize("log_probs", [[-1], [-1, -1, -1], [-1, math.nan]])
def test_wrong_scores_are_dropped_and_another_server_answers(pool_of, log_probs):
    pool = pool_of(Fixed(log_probs=log_probs), Fixed())
    assert list(event_loop.wait(pool.score(wire.ScoreRequest(tokens=[1, 2, 3], start=1))).log_probs) == [-1, 0]


def test_logprobs_that_no_server_gets_right_reach_the_sample_so_that_the_run_can_report_them(pool_of):
    pool = pool_of(*(Fixed(log_probs=[-1, math.nan]) for _ in range(3)))
    assert math.isnan(generate(pool).log_probs[1])


@pytest.mark.parametrize("architecture", ["{", "[1]", "[" * 100_000], ids=len)
def test_a_model_that_is_described_wrongly_is_refused(architecture):
    pool = ServerPool()
    state = wire.ServerState(model=wire.ModelIdentity(architecture_json=architecture))
    pool.router.join_outbound("a" * 32, "host", state)
    pool.router.expect(EXPECTED)
    assert pool.router.connections[0].refusal == "Its description of its model cannot be read."


def test_a_servers_texts_cannot_fill_the_status():
    pool = ServerPool()
    model = wire.ModelIdentity(name="m" * 10**6)
    pool.router.join_outbound("a" * 32, "host", wire.ServerState(name="n" * 10**6, problem="p" * 10**6, model=model))
    pool.router.expect(EXPECTED)
    [connection] = pool.router.connections
    assert len(connection.state.name + connection.state.problem + connection.problem) <= 3000
