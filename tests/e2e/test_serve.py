import time
from contextlib import contextmanager

import grpc
import ml_dtypes
import numpy as np
import pytest

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.huggingface import ModelFolder
from bridge.network import Server
from bridge.service import WeightService
from bridge.store import Version
from tests import models, rpcs
from tests.e2e.conftest import TOKEN

EMBEDDING, KEYS = "model.embed_tokens.weight", "model.layers.1.self_attn.k_proj.weight"


def weights_of(model, seed=None):
    """The model's own, or with a seed, ones in which every tensor is far from those."""
    folder, random = ModelFolder(model), np.random.default_rng(seed)
    weights = {name: folder.read(name) for name in folder.shapes}
    if seed is None:
        return weights
    return {name: (a + 0.05 * random.normal(size=a.shape)).astype(ml_dtypes.bfloat16) for name, a in weights.items()}


@contextmanager
def publishing(served):
    store = WeightStore()
    service = WeightService(store)

    def publish(weights, **options):
        store.push({WEIGHTS_SEQ_NO: store.get_version() + 1, "weights": weights}, **options)
        return Version(store.lineage, store.get_version())

    publish.service = service
    with Server(served.source, service.as_services()):
        yield publish


@pytest.fixture
def publish(served):
    with publishing(served) as publish:
        yield publish


@pytest.fixture
def llama(servers):
    """Back on the weights that it started with."""
    served = servers("llama")
    with publishing(served) as publish:
        served.generate([1], publish(weights_of(served.model)))
    return served


@pytest.mark.parametrize("variant", ["llama", "qwen3", "qwen2-yarn"])
def test_an_export_gives_the_logprobs_of_transformers_until_there_is_a_version(servers, variant):
    served = servers(variant)
    reply = served.assert_samples_from(models.reference(served.model), prompt=[n % 64 for n in range(256)])
    assert [(span.version.number, span.start, span.end) for span in reply.weight_versions] == [(-1, 0, 8)]


def test_the_bits_a_server_holds_are_not_downloaded(served):
    with publishing(served) as publish:
        served.generate([1], publish(weights_of(served.model)))
    with publishing(served) as publish:
        version = publish(weights_of(served.model))
        [span] = served.generate([1], version).weight_versions
        assert (span.version.lineage, span.version.number, publish.service.bytes_sent) == (version.lineage, 0, 0)


def test_each_version_scores_a_long_cached_prompt_as_a_cold_load_would(served, publish):
    for seed in (1, 2):
        weights = weights_of(served.model, seed)
        served.assert_samples_from(models.reference(served.model, weights), publish(weights), [5, 6, 7, 8] * 50)


def test_a_tied_head_follows_the_embedding(served, publish):
    served.generate([1], publish(weights_of(served.model)))
    weights = weights_of(served.model) | {EMBEDDING: weights_of(served.model, 3)[EMBEDDING]}
    served.assert_samples_from(models.reference(served.model, weights), publish(weights))


@pytest.mark.parametrize(
    ("changes", "config", "named"),
    [
        ({KEYS: None}, {}, f"Missing: {KEYS}"),
        ({"model.extra": np.zeros(1, np.float32)}, {}, "Unexpected: model.extra"),
        ({KEYS: np.zeros((2, 2), np.float32)}, {}, f"Misshapen: {KEYS}"),
        ({}, {"rms_norm_eps": 0.5}, "rms_norm_eps"),
    ],
)
def test_a_wrong_version_is_refused_by_name_and_the_old_one_stays(served, publish, changes, config, named):
    good, later = weights_of(served.model, 4), weights_of(served.model, 5)
    served.generate([1], publish(good))
    wrong = {name: array for name, array in (later | changes).items() if array is not None}
    with pytest.raises(grpc.RpcError, match=named):
        served.generate([1], publish(wrong, config=ModelFolder(served.model).config | config))
    served.assert_samples_from(models.reference(served.model, good))
    served.assert_samples_from(models.reference(served.model, later), publish(later))


def test_a_request_waits_for_its_minimum_version(served, publish):
    version = publish(weights_of(served.model))
    call = served.start([1], Version(version.lineage, 1))
    time.sleep(1)
    publish(weights_of(served.model, 6))
    assert [span.version.number for span in next(call).weight_versions] == [1]


def test_a_frozen_server_refuses_a_minimum_version(servers):
    with pytest.raises(grpc.RpcError, match="frozen"):
        servers("qwen2-yarn").generate([1], Version("any", 0))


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
    for reply in map(next, calls):
        stopped = reply.tokens[-1] in (models.EOS, models.END)
        assert not {models.EOS, models.END} & set(reply.tokens[:-1])
        assert len(reply.log_probs) == len(reply.tokens)
        assert (reply.finish_reason, stopped or len(reply.tokens) == 40) == (1 if stopped else 2, True)
        endings.add(reply.tokens[-1] if stopped else "length")
    assert endings == {models.EOS, models.END, "length"}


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
    rpcs.assert_all_but_health_need(TOKEN, llama.channel, ["/rollout.v1.RolloutService/Generate"])
