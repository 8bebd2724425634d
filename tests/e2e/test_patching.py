"""Whether a running vLLM patches or reloads, its weights end up as those of a cold load."""

import random
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from bridge.hf.expert_layouts import fuse
from bridge.hf.fp8 import config_for
from bridge.hf.model_folder import ModelFolder
from bridge.hf.tensors import layout_of
from bridge.versions import Version, from_wire
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.chaos import until
from tests.e2e.conftest import METADATA, whole
from tests.e2e.test_experts import in_fp8
from tests.support import models
from tests.support.folder_run import Run
from tests.support.models import weights_of
from tests.support.states import nudged, state
from tests.support.tiers import repeat


def step(weights, seed, share=0.01):
    return nudged(state(seed, **weights), share)["weights"]


def publish_and_check(served, publish, weights, how, cold=None):
    before = len(served.swaps)
    served.generate([1], publish(weights))
    until(lambda: len(served.swaps) > before, "the log of the swap")
    assert served.swaps[-1] in how
    served.assert_equals_cold_load(cold or weights)


def refuse(served, publish, weights):
    with pytest.raises(grpc.RpcError, match="rms_norm_eps"):
        served.generate([1], publish(weights, config=ModelFolder(served.model).config | {"rms_norm_eps": 0.5}))


@contextmanager
def asleep(served, level):
    sleep = RolloutServiceStub(served.channel).Sleep(wire.SleepRequest(), metadata=METADATA)
    next(sleep)
    try:
        assert served.command.output.rpartition("Sleeping at level ")[2][0] == str(level)
        yield
    finally:
        sleep.cancel()


def check_a_seeded_sequence(served, weights, other, config, seed=0):
    """`other` differs from `weights` in every tensor."""
    draws, first = random.Random(seed), weights
    kinds = ["sparse", "sparse", "dense", "some tensors", "refused", "sleep"]
    with served.publishing() as publisher:

        def publish(weights, config=config):
            return publisher(weights, config=config)

        publish_and_check(served, publish, weights, ("patched", "reloaded", "loaded already"))
        weights = step(weights, 0)
        publish_and_check(served, publish, weights, ("patched", "reloaded"))  # The first load makes the plan.
        for number, kind in enumerate(draws.sample(kinds, len(kinds)), 1):
            if kind == "sleep":
                with asleep(served, level=2):
                    pass
                served.assert_equals_cold_load(weights)
            if kind == "refused":
                wrong = step(weights, 100 + number)
                refuse(served, publish, wrong)
                served.assert_equals_cold_load(weights)
                weights = wrong  # The next version changes only some of its tensors again.
            if kind in ("refused", "some tensors"):
                names = draws.sample(sorted(weights), 6)
                weights = weights | step({name: weights[name] for name in names[1:]}, number)
                weights[names[0]] = other[names[0]]
            else:
                weights = step(weights, number, 0.2 if kind == "dense" else 0.01)
            publish_and_check(served, publish, weights, ["patched"])
    with served.publishing() as publish:  # A rollback.
        publish_and_check(served, lambda weights: publish(weights, config=config), first, ["patched"])


@pytest.mark.parametrize("name", ["llama", repeat("qwen3"), repeat("folder"), "draining"])
def test_after_any_sequence_of_patches_the_weights_are_those_of_a_cold_load(servers, name):
    served = servers(name)
    weights = weights_of(served.model, 30)
    check_a_seeded_sequence(served, weights, weights_of(served.model, 31), ModelFolder(served.model).config, name)
    served.assert_samples_from(models.reference(served.model, weights))


def test_deltas_in_a_folder_give_the_weights_of_a_cold_load_also_after_a_sleep(servers):
    served = servers("folder")
    run = Run(served.source, weights=weights_of(served.model, 32), config=ModelFolder(served.model).config, files={})
    for number in range(6):
        run.publish(number)
        served.generate([1], Version(run.lineage, number))
        if number == 2:
            with asleep(served, level=2):
                pass
        served.assert_equals_cold_load(run.weights)
    assert (run.having("config.json"), run.having("delta.bin")) == ([4], [4, 5])
    assert served.swaps[-3:] == ["patched"] * 3


def test_experts_in_fp8_are_patched_to_those_of_a_cold_load(servers):
    served = servers("fp8")
    # Smaller values leave room for a step. One up from FP8's largest is NaN, as is one down from zero.
    weights, other = (in_fp8(served, weights_of(served.model, seed)) for seed in (30, 31))
    for array in (*weights.values(), *other.values()):
        if array.itemsize == 1:
            array.view(np.uint8)[...] = array.view(np.uint8) & 0x80 | np.clip(array.view(np.uint8) & 0x7F, 16, 100)
    check_a_seeded_sequence(served, weights, other, config_for(ModelFolder(served.model).config, "fp8"))
    with served.publishing() as publish:  # Other tests expect it on the weights that it started with.
        served.generate([1], publish(in_fp8(served, weights_of(served.model))))


@pytest.mark.matrix
def test_fused_experts_are_patched_in_an_engine_that_computes_in_bfloat16(servers):
    served = servers("bfloat16")
    config, weights = ModelFolder(served.model).config, weights_of(served.model, 30)
    check_a_seeded_sequence(served, weights, weights_of(served.model, 31), config)
    with served.publishing() as publish:
        for how in ("reloaded", "patched"):
            weights = step(weights, 7)
            layout, read = fuse(layout_of(weights), weights.__getitem__, config)
            publish_and_check(served, publish, {name: read(name) for name in layout}, [how], cold=weights)


@pytest.fixture
def llama(servers):
    """The server, its publisher, and weights that it has loaded."""
    served = servers("llama")
    with served.publishing() as publish:
        for seed in (32, 33):
            served.generate([1], publish(weights := weights_of(served.model, seed)))
        yield served, publish, weights


def test_a_server_of_adapters_has_no_host_copy_and_keeps_its_weights_in_a_sleep(servers):
    served = servers("adapting")
    before = served.generate([3, 4], seed=0)
    with asleep(served, level=1):
        pass
    after = served.generate([3, 4], seed=0)
    assert after.tokens == before.tokens
    np.testing.assert_allclose(after.log_probs, before.log_probs, atol=2e-4, rtol=0)


def test_a_version_that_arrives_during_a_sleep_is_the_one_that_wakes(llama):
    served, publish, weights = llama
    with asleep(served, level=2):
        call = served.start([3, 4])
        sent, version = publish.service.bytes_sent, publish(weights := step(weights, 1))
        until(lambda: publish.service.bytes_sent > sent, "the pull")
        with pytest.raises(grpc.FutureTimeoutError):  # This also gives the pull time to end.
            served.start([1], version).exception(timeout=1)
    assert [from_wire(span.version) for span in whole(call).weight_versions] == [version]
    served.assert_equals_cold_load(weights)


def test_a_sleep_keeps_weights_that_the_host_copy_could_not_bring_back(llama):
    served, publish, weights = llama
    running = served.start([3, 4], exact=publish(weights), max_new_tokens=400)
    next(running)
    with asleep(served, level=1):  # The next version may overwrite the host copy before that request has ended.
        later = publish(changed := step(weights, 1))
    assert {span.version.number for reply in running for span in reply.weight_versions} == {later.number - 1}
    refuse(served, publish, step(changed, 2))
    with asleep(served, level=1):
        pass
    served.assert_equals_cold_load(changed)


def test_a_refused_version_that_arrives_during_a_sleep_is_never_served(llama):
    served, publish, weights = llama
    with asleep(served, level=2):
        refuse(served, publish, step(weights, 1))
    call = served.start([3, 4])
    with pytest.raises(grpc.FutureTimeoutError):
        call.exception(timeout=1)
    version = publish(weights := step(weights, 2), config=ModelFolder(served.model).config)
    assert [from_wire(span.version) for span in whole(call).weight_versions] == [version]
    served.assert_equals_cold_load(weights)
