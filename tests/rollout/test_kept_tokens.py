"""Kept tokens on their way from a server into a sample, and into storage. `tests/e2e` has real vLLM send them."""

import asyncio
import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from rollout import Args, Sample
from rollout.context import request_context
from rollout.episodes.validation import Limits, validated
from rollout.kept_tokens import KeptTokens, Truncation
from rollout.scheduling.prompt_queue import pack_group, unpack_group
from rollout.server.engine.replies import replies
from rollout.v1 import rollout_pb2 as wire
from tests.support.simulated_fleet import SimulatedServer

TOP_P = Truncation.of(0.8, None)
LIMITS = Limits(64, 512, needs_kept_tokens=True)


class Truncating(SimulatedServer):
    """It samples the token N at position N, among N and the numbers from 30 to 30 + N - 1, in replies of two tokens."""

    async def Generate(self, request, context):
        self.requests.append(request)
        is_cut = self.cut_after and self.cut_after.pop(0)
        first, length = len(request.tokens), request.sampling.max_new_tokens
        for start in range(0, length, 2):
            tokens = list(range(first + start, first + min(start + 2, length)))
            if start and is_cut:  # The next set arrives, and its token never does.
                stray = wire.KeptTokens(counts=b"\1\0", ids=b"\77\0\0\0")
                return await context.write(wire.GenerateResponse(kept_tokens=[stray]))
            await self.send(context, request, tokens, list(map(set_of, tokens)), start, start + 2 >= length)

    async def send(self, context, request, tokens, sets, start, is_last):
        part = SimpleNamespace(
            token_ids=tokens,
            logprobs=[{token: SimpleNamespace(logprob=-1)} for token in tokens],
            finish_reason="length" if is_last else None,
            sampling_mask=SimpleNamespace(token_ids=sets),
        )
        for reply in replies(part, start, [("a:0", 0)], [], request.report_kept_tokens):
            await context.write(reply)


def set_of(token):
    return [token, *range(30, 30 + token)]


def as_lists(kept):
    return [each.tolist() for each in kept]


def generate(args, prompt=(1, 1, 1), truncation=TOP_P, **params):
    async def turn():
        with request_context(temperature=1.0, truncation=truncation):
            return await args.servers.generate(prompt, {"max_new_tokens": 4} | params)

    return asyncio.run(turn())


@pytest.fixture(scope="module")
def turn():
    with Truncating() as server:
        return generate(Args(servers=[server.address]))


def sampled(turn):
    sample = Sample(tokens=[1, 1, 1], reward=1)
    sample.append(turn.tokens, turn.log_probs)
    return sample


@pytest.mark.parametrize(("partial", "prompts"), [(True, [4, 6, 10]), (False, [4, 4, 10])])
def test_each_token_keeps_its_set_over_turns_and_interruptions(partial, prompts):
    sample = Sample(tokens=[1, 1, 1], reward=1)
    sample.append([2])
    with Truncating() as server:
        args, server.cut_after = Args(servers=[server.address], partial_rollout=partial), [True]
        for _ in range(2):
            turn = generate(args, sample.tokens)
            sample.append(turn.tokens, turn.log_probs)
            sample.append([2, 2])
    assert [len(request.tokens) for request in server.requests] == prompts
    assert {(request.sampling.top_p, request.sampling.top_k) for request in server.requests} == {(0.8, 512)}
    assert as_lists(sample.rollout_kept_tokens) == [[] if token == 2 else set_of(token) for token in sample.tokens[3:]]
    assert validated([sample], LIMITS) == [sample]


@pytest.mark.parametrize("part", [np.s_[:-1], np.s_[1:], np.s_[::-2], np.s_[:0]])
def test_a_slice_of_a_turn_keeps_its_sets(turn, part):
    sample = Sample(tokens=[1, 1, 1])
    sample.append(turn.tokens[part], pickle.loads(pickle.dumps(turn.log_probs))[part])
    assert as_lists(sample.rollout_kept_tokens) == [set_of(token) for token in [3, 4, 5, 6][part]]


def test_logprobs_that_were_shortened_in_place_are_refused(turn):
    log_probs = turn.log_probs[:]
    del log_probs[0]
    with pytest.raises(ValueError, match="changed in place"):
        Sample(tokens=[1]).append(turn.tokens[1:], log_probs)


def test_a_sample_that_is_generated_again_drops_its_old_sets(turn):
    sample = replace(sampled(turn), tokens=[4], response_length=0, loss_mask=None, rollout_log_probs=None)
    sample.append([5])
    assert sample.rollout_kept_tokens is None


def test_a_turn_whose_logprobs_were_copied_fails_its_sample(turn):
    sample = sampled(turn)
    sample.append(turn.tokens, list(turn.log_probs))
    assert "has none for token 4 of the response" in validated([sample], LIMITS)[0].error


@pytest.mark.parametrize(
    ("sets", "error"),
    [
        ([[2, 9], [], [7, 4]], None),
        (None, "has none for token 0"),
        ([[2], []], "2 sets for a response_length of 3"),
        ([[2], [], [3]], "Token 2 of the response is not in its set"),
        ([[2, 64], [], [4]], "outside the model's vocabulary"),
        ([[2] * 1025, [], [4]], "more than 1024"),
        ([[-2], [], [4]], "a list of token ids"),
        ([2, 3, 4], "a list of token ids"),
        ({"counts": "AQA=", "ids": ""}, "add up to 1, for 0 ids"),
    ],
)
def test_sets_that_do_not_fit_fail_their_sample(sets, error):
    sample = Sample(tokens=[1, 2, 3, 4], response_length=3, loss_mask=[1, 0, 1], reward=1, rollout_kept_tokens=sets)
    [sample] = validated([sample], LIMITS)
    assert error in sample.error if error else as_lists(sample.rollout_kept_tokens) == sets


def test_sets_are_stored_compactly_and_only_with_the_samples_that_have_them(turn):
    group = [sampled(turn), Sample(), sampled(turn)]
    assert [Sample.from_dict(json.loads(sample.to_json())) for sample in group] == group
    assert unpack_group(json.loads(json.dumps(pack_group(group)))) == group
    assert "kept" not in Sample().to_json() + json.dumps(pack_group([Sample(index=1), Sample()]))
    line = Sample(rollout_kept_tokens=[range(150_000, 150_020)] * 100).to_json()
    assert len(line) - len(Sample().to_json()) < 100 * (2 + 20 * 4) * 4 / 3 + 100


def test_a_run_without_top_p_or_top_k_asks_for_nothing():
    with Truncating() as server:
        assert sampled(generate(Args(servers=[server.address]), truncation=Truncation())).rollout_kept_tokens is None
    assert (server.requests[0].report_kept_tokens, server.requests[0].sampling.top_k) == (False, 0)


def test_a_server_that_reports_no_sets_is_passed_over(caplog):
    with SimulatedServer() as older, Truncating() as newer:
        args = Args(servers=[older.address, newer.address])
        while not older.requests:
            assert as_lists(generate(args, max_new_tokens=1).log_probs.kept_tokens) == [set_of(3)]
    assert "Start it with --report-kept-tokens" in caplog.text


def test_if_no_server_reports_sets_the_first_reply_gives_a_warning_and_the_reason_for_waiting(caplog):
    async def obstacle_at_the_first_retry(args, server):
        with request_context(temperature=1.0, truncation=TOP_P):
            request = asyncio.create_task(args.servers.generate([1], {"max_new_tokens": 1}))
        while len(server.requests) < 2 and not request.done():
            await asyncio.sleep(0.01)
        request.cancel()
        return args.servers.obstacle()

    with SimulatedServer() as server:
        obstacle = asyncio.run(obstacle_at_the_first_retry(Args(servers=[server.address]), server))
    assert "Start it with --report-kept-tokens" in obstacle
    assert caplog.text.count("Start it with --report-kept-tokens") == 1


def test_the_sets_of_a_large_reply_pass_the_limit_of_one_message():
    class Wide(Truncating):
        async def Generate(self, request, context):
            sets = [range(first, first + 1024) for first in range(1100)]
            await self.send(context, request, list(range(1100)), sets, 0, True)

    with Wide() as server:
        kept = generate(Args(servers=[server.address]), max_new_tokens=1100).log_probs.kept_tokens
    assert kept == KeptTokens(np.full(1100, 1024), (np.arange(1100)[:, None] + np.arange(1024)).ravel())


@pytest.mark.parametrize("params", [{"top_p": 0.9}, {"top_p": 1}, {"top_k": 20}])
def test_a_plugin_may_not_sample_otherwise_than_the_run(params):
    with pytest.raises(ValueError, match=r"with top_p = 0\.8 and top_k = 512"):
        generate(Args(), **params)


def test_a_plugin_may_repeat_the_runs_settings_under_slimes_names():
    with Truncating() as server:
        args = Args(servers=[server.address], top_p=0.8, top_k=-1)
        for top_k in (args.rollout_top_k, -1):
            generate(args, truncation=args.top_p_and_k, top_p=args.rollout_top_p, top_k=top_k)
    assert [request.sampling.top_k for request in server.requests] == [512, 512]


def test_a_plugins_own_top_k_is_neither_hidden_nor_sampled_with():
    args = Args(plugin_options={"top_k": 3})
    args.top_p = 0.5
    assert (args.top_k, args.rollout_top_k, args.top_p_and_k.is_on) == (3, -1, False)
