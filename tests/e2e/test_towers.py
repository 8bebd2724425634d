"""A model with a vision tower trains against real vLLM, which serves only its language model."""

import json
import re
import shutil
from contextlib import contextmanager

import grpc
import numpy as np
import peft
import pytest
from safetensors.numpy import save_file

from bridge.convert.folders import convert
from bridge.hf.model_folder import ModelFolder
from bridge.sync.mirror import mirror
from tests.bridge.convert.test_exports import bits
from tests.e2e.conftest import ENGINE_ARGS, ROOT, Served
from tests.e2e.test_patching import publish_and_check, step
from tests.support import adapters, models, towers
from tests.support.processes import Command, free_address, read_lines, write_project
from tests.support.towers import tensors

pytestmark = pytest.mark.matrix


def train(folder, model, *flags):
    """Train for three steps, check that the server agreed with the trainer, and return the run folder."""
    write_project(folder, model)
    with Command(folder / "log", "run", "config.toml", "--trainer.steps", "3", *flags) as command:
        command.finish()
    trained = read_lines(folder / "run" / "metrics.jsonl")[1:]
    assert [line["logprob_gap"] < 1e-3 for line in trained] == [True] * 3
    return folder / "run"


def outside_language_model(folder):
    return bits({name: each for name, each in tensors(folder).items() if not re.search("language_model|lm_head", name)})


@contextmanager
def serving(model, certificates, *flags):
    source = free_address()
    flags = ("--weights", source, "--engine-args", json.dumps(ENGINE_ARGS), *flags)
    credentials = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())
    with Command(model.parent / "serve.log", "serve", str(model), *flags, PYTHONPATH=str(ROOT)) as command:
        command.wait_for("Listening on")
        address = re.search(r"Listening on (\S+)\.", command.output)[1]
        with grpc.secure_channel(address, credentials) as channel:
            yield Served(model, source, command, address, channel)


def test_a_run_exports_and_syncs_the_whole_model(tiny, tmp_path):
    model = towers.with_tower(tiny("qwen3.5-moe"), tmp_path / "model")
    run = train(tmp_path, model, "--weights.folder", "sync")
    mirror(str(tmp_path / "sync"), tmp_path / "pulled", follow=False)
    for folder in (run / "model", tmp_path / "pulled"):
        assert outside_language_model(folder) == outside_language_model(model)
        assert (folder / "preprocessor_config.json").exists()
        assert adapters.distance(towers.reference(folder), towers.reference(model)) > 0.1


@pytest.mark.parametrize("variant", ["gemma3", "qwen3.5-moe"])
def test_an_adapter_is_served_as_it_is_trained_and_loads_in_peft(tiny, tmp_path, variant):
    model = towers.with_tower(tiny(variant), tmp_path / "model")
    run = train(tmp_path, model, "--lora.rank", "4")
    adapted = peft.PeftModel.from_pretrained(towers.reference(model), run / "model")
    assert peft.get_peft_model_state_dict(adapted).keys() == tensors(run / "model").keys()
    assert adapters.distance(adapted, towers.reference(model)) > 0.1


def test_gemma4_is_reloaded_and_patched_and_suppresses_no_token(tiny, certificates, tmp_path):
    model = towers.with_tower(tiny("gemma4-shared-kv"), tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(40, 63))}))
    folder, reference = ModelFolder(model), towers.reference(model)
    weights = {name: folder.read(name) for name in folder.shapes}
    with serving(model, certificates) as served, served.publishing() as publish:
        served.assert_samples_from(reference)
        for seed, how in enumerate(("reloaded", "patched")):
            weights = step(weights, seed)
            publish_and_check(served, publish, weights, [how])


def test_a_server_in_fp8_takes_an_export_in_fp8(tiny, certificates, tmp_path):
    model = towers.with_tower(tiny("qwen3.5-moe-blocks"), tmp_path / "model")
    convert(str(model), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "fp8", quantization="fp8")
    export = ModelFolder(tmp_path / "fp8")
    rounded = {name: export.weight(name).astype(np.float32) for name in export.source_dtypes()}
    shutil.copytree(model, tmp_path / "rounded")
    save_file(models.weights_of(model) | rounded, tmp_path / "rounded" / "model.safetensors", {"format": "pt"})
    reference = towers.reference(tmp_path / "rounded")
    # The version has the tower too, as another trainer's may.
    weights = models.weights_of(model) | {name: export.read(name) for name in export.shapes}
    weights["model.language_model.norm.weight"] = -weights["model.language_model.norm.weight"]
    with serving(model, certificates, "--quantization", "fp8") as served, served.publishing() as publish:
        served.assert_samples_from(reference)
        reference.model.language_model.norm.weight.data *= -1
        served.assert_samples_from(reference, publish(weights, config=export.config))
