"""Mixtures of experts on real vLLM: a run that replays routing, and a server in FP8."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from bridge import fp8
from bridge.huggingface import ModelFolder
from bridge.layouts import fuse
from bridge.manifest import layout_of
from rollout import Args, Sample, background
from rollout.terms import on_terms
from tests import models
from tests.processes import Command, assert_learnt, read_lines, write_project
from trainer_jax.algorithms import AlgorithmSettings
from trainer_jax.precision import Precision
from trainer_jax.settings import TrainerSettings
from trainer_jax.trainer import Recipe, Trainer


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    write_project(folder, tiny("qwen3-moe"))
    with Command(folder / "log", "run", "config.toml") as command:
        command.finish()
    return folder / "run"


def test_a_mixture_learns_on_the_samplers_experts(run):
    assert_learnt(run)
    for line in read_lines(run / "metrics.jsonl")[1:]:
        assert line["routing_replayed"] == 1
        assert line["routing_mismatch"] < 0.02


def test_a_perturbed_router_still_uses_exactly_the_samplers_experts(tiny, run, tmp_path):
    samples = [Sample.from_dict(line) for line in read_lines(run / "rollouts" / "1.jsonl")]
    sampler, folder = models.reference(tiny("qwen3-moe")), shutil.copytree(tiny("qwen3-moe"), tmp_path / "perturbed")
    for sample in samples:
        expected = models.routing_of(sampler, sample.tokens[:-1])
        np.testing.assert_array_equal(np.sort(sample.rollout_routed_experts)[:, [0, 2]], np.sort(expected)[:, [0, 2]])
    routers = {name: np.roll(a, 1, 0) for name, a in models.weights_of(folder).items() if "mlp.gate.weight" in name}
    save_file(models.weights_of(folder) | routers, folder / "model.safetensors", {"format": "pt"})

    settings, algorithm = TrainerSettings(mesh={"fsdp": 1}), AlgorithmSettings(entropy_weight=0.01)
    trainer = Trainer(ModelFolder(folder), Recipe(settings, algorithm, Precision("bfloat16", "float32"), None, 0.8))
    with models.routed_as(perturbed := models.reference(folder), samples):
        for sample in samples:
            forced = models.response_log_probs(perturbed, sample.tokens, sample.response_length, 0.8)
            sample.rollout_log_probs = forced.tolist()
    sums = trainer.gradient(samples).sums
    chosen = np.concatenate([sample.rollout_routed_experts[-sample.response_length :] for sample in samples])
    np.testing.assert_array_equal(sums["load"], [np.bincount(chosen[:, n].ravel(), minlength=8) for n in (0, 2)])
    assert sums["overruled"].sum() > 0.9 * sums["replayed"].sum()
    assert sums["logprob_gap"] / len(chosen) < 1e-4


def in_fp8(served, weights):
    layout, read = fp8.in_fp8(layout_of(weights), weights.__getitem__, ModelFolder(served.model).config)
    return {name: read(name) for name in layout}


def reference(served, narrow, folder):
    """transformers applies the scales by itself."""
    shutil.copytree(served.model, folder, dirs_exist_ok=True)
    save_file(narrow, folder / "model.safetensors", {"format": "pt"})
    models.edit_config(folder, **fp8.config_for(ModelFolder(served.model).config, "fp8"))
    return models.reference(folder)


def test_a_server_in_fp8_follows_deltas_in_either_layout(servers, tmp_path):
    served = servers("fp8")
    config, weights = ModelFolder(served.model).config, models.weights_of(served.model)
    first, later = in_fp8(served, weights), in_fp8(served, models.weights_of(served.model, seed=1))
    with served.publishing() as publish:
        served.assert_samples_from(reference(served, first, tmp_path), publish(first))
        assert publish.service.bytes_sent == 0
        served.assert_samples_from(reference(served, later, tmp_path), publish(later))
        for narrow in (first, first | {"model.norm.weight": later["model.norm.weight"]}):
            (layout, read), sent = fuse(layout_of(narrow), narrow.__getitem__, config), publish.service.bytes_sent
            served.assert_samples_from(reference(served, narrow, tmp_path), publish({n: read(n) for n in layout}))
        assert 0 < publish.service.bytes_sent - sent < 1000
        publish(weights)
        served.command.wait_for("It is not in FP8")


def test_routing_follows_a_sample_over_turns_and_a_change_of_weights(servers, tmp_path):
    served = servers("fp8")
    versions = [in_fp8(served, models.weights_of(served.model, seed)) for seed in (2, 3)]
    args, sample, expected = Args(servers=[served.address]), Sample(tokens=list(range(3, 40))), np.zeros((0, 3, 3), int)

    async def play(publish):
        nonlocal expected
        with on_terms(routing=True, in_episode=True) as terms:
            for narrow in versions:
                terms.version = publish(narrow)
                generation = await args.servers.generate(sample.tokens, {"max_new_tokens": 20, "ignore_eos": True})
                sample.append(generation.tokens, generation.log_probs)
                own = models.routing_of(reference(served, narrow, tmp_path), sample.tokens[:-1])
                expected = np.concatenate([expected, own[len(expected) :]])
                sample.append([7, 8, 9])

    with served.publishing() as publish:
        background.wait(play(publish))
    assert len(expected) == 37 + 20 + 3 + 19
    np.testing.assert_array_equal(np.sort(sample.rollout_routed_experts)[:, 1:], np.sort(expected)[:, 1:])
