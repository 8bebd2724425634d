"""vLLM with a cache of latents, as on a GPU. To decode, it then uses two matrices that it derives from kv_b_proj."""

import json
import re
import shutil
from contextlib import contextmanager

import grpc
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from bridge.hf.adapter import read_adapter
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules
from tests.chaos import until
from tests.e2e.conftest import ENGINE_ARGS, ROOT, Served
from tests.e2e.test_patching import asleep, step
from tests.support import adapters, models, moonlight
from tests.support.processes import Command, free_address
from tests.support.transformer import load_model
from tests.trainer_jax.model.test_transformer import packed_logits

pytestmark = pytest.mark.matrix
# vLLM's cache of latents takes only the published widths.
WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
PROMPT = list(range(3, 40))


@pytest.fixture
def model(monkeypatch, tmp_path):
    def model(variant):
        family, fields = models.VARIANTS[variant]
        monkeypatch.setitem(models.VARIANTS, "wide", (family, fields | WIDTHS))
        return models.write_model(tmp_path / "model", "wide")

    return model


@contextmanager
def serving(folder, certificates, *flags):
    source = free_address()
    engine_args = json.dumps(ENGINE_ARGS | {"enable_return_routed_experts": False})
    flags = ["--weights", source, "--engine-args", engine_args, "--colocate", *flags]
    environment = {"PYTHONPATH": str(ROOT), "VLLM_MLA_DISABLE": "0", "VLLM_LOGGING_LEVEL": "INFO"}
    with Command(folder.parent / "serve.log", "serve", folder, *flags, **environment) as command:
        command.wait_for("Listening on")
        assert "MLA is enabled" in command.output
        address = re.search(r"Listening on (\S+)\.", command.output)[1]
        credentials = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())
        with grpc.secure_channel(address, credentials) as channel:
            yield Served(folder, source, command, address, channel)


def assert_trainer_agrees(served, weights, version, folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(served.model / "config.json", folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    reply = served.generate(PROMPT, version, seed=0)
    [logits] = packed_logits(load_model(folder), [*PROMPT, *reply.tokens[:-1]])
    expected = jax.nn.log_softmax(logits[len(PROMPT) - 1 :])[np.arange(len(reply.tokens)), np.array(reply.tokens)]
    np.testing.assert_allclose(reply.log_probs, expected, atol=2e-4, rtol=0)


def test_a_reload_and_a_patch_both_reach_the_derived_matrices(model, certificates, tmp_path):
    folder = moonlight.with_own_code(model("deepseek-v3"))
    # With either of these, transformers computes something else than vLLM. The trainer must follow vLLM.
    models.edit_config(
        folder, rms_norm_eps=0.1, rope_parameters=models.YARN | models.ORIGINAL | {"mscale_all_dim": 2.0}
    )
    first, second = (models.weights_of(folder, seed) for seed in (1, 2))
    third = second | step({name: array for name, array in second.items() if "kv_b_proj" in name}, 0, share=0.02)
    with serving(folder, certificates) as served, served.publishing() as publish:
        for weights in (first, second, third):
            assert_trainer_agrees(served, weights, publish(weights), tmp_path / "trainer")
            served.assert_equals_cold_load(weights)
        until(lambda: len(served.swaps) == 3, "the log of the swaps")
        assert served.swaps == ["reloaded", "patched", "patched"]
        with asleep(served, level=2):
            pass
        assert_trainer_agrees(served, third, None, tmp_path / "trainer")


def test_every_adapter_reaches_both_the_prompt_and_the_decoded_tokens(model, certificates, tmp_path):
    folder = model("glm4-moe-lite")
    targets = adapted_modules(read_architecture(ModelFolder(folder).config))
    reference = adapters.write_adapter(tmp_path / "adapter", folder, target_modules=targets)
    weights, adapter = read_adapter(tmp_path / "adapter")
    with serving(folder, certificates, "--max-lora-rank", "4") as served, served.publishing() as publish:
        served.assert_samples_from(reference, publish(weights, adapter=adapter))
