import grpc
import numpy as np
import pytest

from tests.e2e.conftest import FIRST_PROMPT, TOKEN, whole
from tests.support import models, rpcs
from tests.support.models import weights_of
from tests.support.tiers import repeat


@pytest.fixture
def llama(servers):
    """Back on the weights that it started with."""
    served = servers("llama")
    with served.publishing() as publish:
        served.generate([1], publish(weights_of(served.model)))
    return served


# `test_experts.py` has the server in FP8, and `test_patching.py` the one in bfloat16.
@pytest.mark.parametrize("name", ["llama", "qwen3", "folder", "adapting", "draining", repeat("gpt-oss")])
def test_an_export_gives_the_logprobs_of_transformers_until_there_is_a_version(servers, name):
    served = servers(name)
    reply = served.first_reply
    expected = models.response_log_probs(models.reference(served.model), [*FIRST_PROMPT, *reply.tokens], 8).detach()
    np.testing.assert_allclose(reply.log_probs, expected, atol=2e-4, rtol=0)
    assert [(span.version.number, span.start, span.end) for span in reply.weight_versions] == [(-1, 0, 8)]


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_have_the_temperature_and_nothing_of_the_generation_config(llama, temperature):
    llama.assert_samples_from(models.reference(llama.model), temperature=temperature)


def test_temperature_zero_is_the_greedy_reply_of_transformers(llama):
    tokens, reference = [3, 4, 5], models.reference(llama.model)
    for _ in range(8):
        tokens.append(models.logits(reference, tokens)[-1].argmax())
    assert llama.generate(tokens[:3], temperature=0).tokens == tokens[3:]


def test_a_seed_repeats_a_draw_and_nothing_else_does(llama):
    first, again, *others = (tuple(llama.generate([3], seed=seed).tokens) for seed in (1, 1, 2, None, None))
    assert first == again
    assert len({first, *others}) == 4


def test_each_stop_token_of_the_model_ends_a_reply_and_is_part_of_it(llama):
    calls = [
        llama.start([3 + seed], seed=seed, temperature=2, ignore_eos=False, max_new_tokens=40) for seed in range(32)
    ]
    endings = set()
    for reply in map(whole, calls):
        stopped = reply.tokens[-1] in (models.EOS, models.END)
        assert not {models.EOS, models.END} & set(reply.tokens[:-1])
        assert len(reply.log_probs) == len(reply.tokens)
        assert (reply.finish_reason, stopped or len(reply.tokens) == 40) == (1 if stopped else 2, True)
        endings.add(reply.tokens[-1] if stopped else "length")
    assert endings == {models.EOS, models.END, "length"}


def test_a_reply_streams(llama):
    first, *later = llama.start([3], max_new_tokens=200)
    assert (len(first.tokens) < 200, first.finish_reason, later[-1].finish_reason) == (True, 0, 2)


def test_a_stop_text_ends_the_reply_with_the_token_that_completes_it(llama):
    free = list(llama.generate([3], seed=1, max_new_tokens=60).tokens)
    letter = next(token for token in free[10:] if 32 <= token < 42 and token not in free[:10])
    reply = llama.generate([3], seed=1, max_new_tokens=60, stop=[models.WORDS[letter]])
    assert (reply.tokens, reply.finish_reason) == (free[: free.index(letter) + 1], 1)


def test_a_reply_ends_with_the_context(llama):
    assert len(llama.generate([3] * 509).tokens) == 3


@pytest.mark.parametrize(
    ("prompt", "sampling", "named"),
    [
        ([], {}, "0 tokens"),
        ([3] * 512, {}, "512 tokens"),
        ([9999], {}, "9999"),
        ([3], {"temperature": -1}, "temperature"),
        ([3], {"stop_token_ids": [9999]}, "9999"),
        ([3], {"top_p": 0}, "top_p"),
        ([3], {"max_new_tokens": 0}, "at least 1"),
    ],
)
def test_a_bad_request_fails_alone(llama, prompt, sampling, named):
    with pytest.raises(grpc.RpcError, match=named) as refusal:
        llama.generate(prompt, **sampling)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert len(llama.generate([3]).tokens) == 8


def test_every_call_to_a_server_but_health_needs_the_token(llama):
    assert rpcs.is_serving(llama.channel, "rollout.v1.RolloutService")
    rpcs.assert_all_but_health_need(
        TOKEN, llama.channel, [f"/rollout.v1.RolloutService/{m}" for m in ("Generate", "Score")]
    )
