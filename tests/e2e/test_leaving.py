"""Real vLLM servers that get SIGTERM. The shared servers would not do, since these end."""

import json
import os
import re
import signal
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from bridge.net.rpc import Server
from rollout import event_loop
from rollout.client import pool as pool_module
from rollout.client.pool import ServerPool
from rollout.context import request_context
from rollout.kept_tokens import Truncation
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.e2e.conftest import METADATA
from tests.rollout.client.test_router import until
from tests.rollout.server.test_leaving import warnings_in
from tests.support.processes import Command

pytestmark = pytest.mark.matrix

PROMPT = list(range(3, 12))
LENGTH = 400
SAMPLED = {"temperature": 1.0, "truncation": Truncation.of(0.9, None), "seed": 3}
GREEDY = {"temperature": 0.0}


def ask(pool, context):
    async def generate():
        with request_context(routing=True, **context):
            return await pool.generate(PROMPT, {"max_new_tokens": LENGTH, "ignore_eos": True})

    return event_loop.submit(generate())


def wait_for_steps(stub, count):
    """Return once the engine has sampled `count` more tokens for each running request."""
    sampling = wire.SamplingParams(max_new_tokens=count, ignore_eos=True)
    list(stub.Generate(wire.GenerateRequest(tokens=[1], sampling=sampling), metadata=METADATA))


def assert_same_start(response, unbroken, count):
    assert response.tokens[:count] == unbroken.tokens[:count]
    np.testing.assert_allclose(response.log_probs[:count], unbroken.log_probs[:count], atol=1e-4)
    routing, expected = (np.sort(np.concatenate(each.log_probs.routing)) for each in (response, unbroken))
    assert len(routing) == len(PROMPT) + LENGTH - 1
    np.testing.assert_array_equal(routing[: len(PROMPT) + count - 1], expected[: len(PROMPT) + count - 1])


def test_a_handed_back_response_equals_an_unbroken_one(tiny, certificates, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pool_module, "MIN_TOKENS_PER_REPLY", 1024)  # So vLLM holds back all tokens after the first.
    credentials = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())
    pool = ServerPool(timeout=600)
    with ExitStack() as stack:
        registry = stack.enter_context(Server("127.0.0.1:0", pool.as_services()))
        flags = ["--trainer", registry.address, "--report-kept-tokens", "--colocate"]
        flags += ["--engine-args", json.dumps({"kv_cache_memory_bytes": 2**26})]

        def start(name, *more):
            return stack.enter_context(
                Command(tmp_path / f"{name}.log", "serve", tiny("qwen3-moe"), "--name", name, *flags, *more)
            )

        def connect(command, name):
            command.wait_for("Listening on")
            address = re.search(r"Listening on (\S+)\.", command.output)[1]
            until(lambda: any(each.name == name for each in pool.router.connections))
            [link] = [each for each in pool.router.connections if each.name == name]
            return link, RolloutServiceStub(stack.enter_context(grpc.secure_channel(address, credentials)))

        outbound, dialled = start("outbound"), start("dialled", "--listen", "127.0.0.1:0")
        (first, first_stub), (second, second_stub) = connect(outbound, "outbound"), connect(dialled, "dialled")

        def put_second_to_sleep():
            sleep = second_stub.Sleep(wire.SleepRequest(), metadata=METADATA)
            next(sleep)
            until(lambda: second.state.asleep)
            return sleep

        # The outbound server has all the work, and the signal goes to its whole process group.
        sleep = put_second_to_sleep()
        unbroken = [each.result(300) for each in [ask(pool, SAMPLED), ask(pool, GREEDY)]]
        first.tokens = 0
        asked = [ask(pool, SAMPLED), ask(pool, GREEDY)]
        until(lambda: first.tokens >= 2)
        wait_for_steps(first_stub, 20)
        assert first.tokens == 2
        os.killpg(outbound.process.pid, signal.SIGTERM)
        outbound.finish(0)
        outbound.wait_for_no_survivors()
        attempts = []
        attempt = pool._attempt
        monkeypatch.setattr(pool, "_attempt", lambda *given: attempts.append(given[2]) or attempt(*given))
        sleep.cancel()
        sampled, greedy = (each.result(300) for each in asked)

        [count] = [len(each.tokens) - len(PROMPT) for each in attempts if each.report_kept_tokens]
        assert 20 < count < LENGTH
        assert_same_start(sampled, unbroken[0], count)
        assert_same_start(greedy, unbroken[1], LENGTH)
        kept, expected = (each.log_probs.kept_tokens for each in (sampled, unbroken[0]))
        assert len(kept) == LENGTH
        assert [set(kept[at]) for at in range(count)] == [set(expected[at]) for at in range(count)]
        assert sampled.weight_versions == unbroken[0].weight_versions

        # The dialled server is asleep with a request, and the signal goes to it alone.
        second.tokens = 0
        stack.callback(ask(pool, GREEDY).cancel)
        until(lambda: second.tokens)
        wait_for_steps(second_stub, 20)
        sleep = put_second_to_sleep()
        assert second.tokens == 1
        dialled.process.terminate()
        dialled.finish(0)
        dialled.wait_for_no_survivors()
        until(lambda: second.tokens > 20)
    assert (first.failures, second.failures, warnings_in(caplog)) == (0, 0, [])
    assert "Traceback" not in outbound.output + dialled.output
