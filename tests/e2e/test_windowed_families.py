"""What Gemma 4, SmolLM3 and Mistral need of real vLLM besides learning, which `test_families.py` covers."""

import json
import shutil

import numpy as np
import peft
import pytest
from safetensors.numpy import save_file

from bridge.convert.folders import convert
from tests.e2e.test_families import train
from tests.support import adapters, models
from tests.support.processes import read_lines

pytestmark = pytest.mark.matrix


def gaps_of(run):
    return [line["logprob_gap"] for line in read_lines(run / "metrics.jsonl")[1:]]


@pytest.mark.parametrize("variant", ["gemma4-blocks", "smollm3"])
def test_an_adapter_is_served_as_it_is_trained(tiny, tmp_path, variant):
    """This Gemma 4 has layers whose values are their keys, and layers without either."""
    run = train(tmp_path, tiny(variant), "--trainer.steps", "3", "--lora.rank", "4")
    assert [gap < 1e-3 for gap in gaps_of(run)] == [True] * 3
    adapted = peft.PeftModel.from_pretrained(models.reference(tiny(variant)), run / "model")
    assert adapters.distance(adapted, models.reference(tiny(variant))) > 0.1


def test_gemma4_is_served_in_fp8_and_patched_where_its_keys_are_its_values(tiny, tmp_path):
    run = train(tmp_path, tiny("gemma4-blocks"), "--trainer.steps", "3", "--weights.quantization", "fp8")
    convert(str(tiny("gemma4-blocks")), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "fp8", quantization="fp8")
    reference = models.reference(tmp_path / "fp8")
    for sample in read_lines(run / "rollouts" / "1.jsonl")[::8]:
        expected = models.response_log_probs(reference, sample["tokens"], sample["response_length"], temperature=0.8)
        np.testing.assert_allclose(sample["rollout_log_probs"], expected.detach(), atol=2e-4, rtol=0)
    assert "The weights were patched" in (run / "logs" / "server-0.log").read_text()


def test_a_server_reads_the_same_one_of_mistrals_two_forms_as_the_trainer(tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "two-forms")
    index = {"metadata": {}, "weight_map": dict.fromkeys(models.weights_of(folder), "model-1.safetensors")}
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"norm.weight": np.zeros(3, np.float32)}, folder / "consolidated.safetensors")
    (folder / "params.json").write_text('{"dim": 3}')
    run = train(tmp_path, folder, "--trainer.steps", "3", "--lora.rank", "4")
    assert [gap < 1e-3 for gap in gaps_of(run)] == [True] * 3
