"""Adapters on the projections of a recurrent layer, which vLLM fuses differently in each family."""

import shutil

import pytest

from bridge.hf.adapter import read_adapter
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import adapted_modules
from tests.e2e.test_towers import serving
from tests.support import adapters

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("variant", ["qwen3-next", "qwen3.5-text"])
def test_the_server_computes_what_peft_does(tiny, certificates, tmp_path, variant):
    model = shutil.copytree(tiny(variant), tmp_path / "model")
    every_module = adapted_modules(read_architecture(ModelFolder(model).config))
    # The second adapter lacks a part of each of Qwen3.5's fused modules, so nothing of the first may stay there.
    some_modules = [name for name in every_module if name not in ("in_proj_qkv", "in_proj_a", "out_proj")]
    with serving(model, certificates, "--max-lora-rank", "4") as served, served.publishing() as publish:
        for number, targets in enumerate((every_module, some_modules)):
            reference = adapters.write_adapter(tmp_path / str(number), model, target_modules=targets)
            weights, adapter = read_adapter(tmp_path / str(number))
            served.assert_samples_from(reference, publish(weights, adapter=adapter))
