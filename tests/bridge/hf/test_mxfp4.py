"""Reading gpt-oss's MXFP4 experts, against transformers' dequantization."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bridge.convert.folders import convert
from bridge.errors import UserError
from bridge.hf import mxfp4
from bridge.hf.model_folder import ModelFolder
from bridge.transfer.manifest import content_digest
from rollout.server.preparing import prepared
from tests.support import models
from tests.support.adapters import distance, write_adapter
from tests.support.gpt_oss import unpacked_by_transformers, write_mxfp4

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def packed(tiny, tmp_path):
    return write_mxfp4(tmp_path / "packed", tiny("gpt-oss"))


@pytest.mark.parametrize("index", [(), np.s_[:2,], np.s_[::2,], np.s_[1:, 40:72], np.s_[2:, 7:90:3, 5:140]])
def test_any_slice_has_the_bits_that_transformers_unpacks(index):
    random = np.random.default_rng(0)
    blocks = random.integers(256, size=(3, 150, 3, 16), dtype=np.uint8)
    scales = random.integers(2, 252, (3, 150, 3), dtype=np.uint8)
    theirs = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    ours = mxfp4.unpack(blocks.__getitem__, scales.__getitem__, tuple(theirs.shape), index)
    np.testing.assert_array_equal(ours.view(np.int16), theirs.view(torch.int16).numpy()[index])


@pytest.mark.slow
def test_an_export_is_the_same_model_in_bfloat16(packed, tmp_path):
    convert(str(packed), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "export")
    assert "quantization_config" not in ModelFolder(tmp_path / "export").config
    assert {array.dtype.name for array in models.weights_of(tmp_path / "export").values()} == {"bfloat16"}
    assert distance(models.reference(tmp_path / "export"), unpacked_by_transformers(packed)) == 0
    with pytest.raises(UserError, match="vLLM cannot load gpt-oss in block-scaled FP8"):
        convert(str(tmp_path / "checkpoint"), tmp_path / "fp8", quantization="fp8")


@pytest.mark.slow
def test_a_peft_adapter_of_the_experts_merges_into_the_packed_base(packed, tmp_path):
    convert(str(packed), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "export")
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapted = write_adapter(tmp_path / "adapter", tmp_path / "export", target_parameters=parameters)
    convert(str(tmp_path / "adapter"), tmp_path / "merged", dtype="float32", merge=str(packed))
    assert distance(models.reference(tmp_path / "merged"), adapted) < 2e-4


def test_a_servers_copy_has_the_digest_by_which_the_trainer_knows_its_base(packed):
    given = ModelFolder(packed)
    with prepared(given, None, keeps_mxfp4=False) as copy:
        assert "quantization_config" not in copy.config
        stored = models.weights_of(copy.path)
        assert content_digest(stored, stored.__getitem__) == content_digest(given.shapes, given.read)
    with prepared(given, None, keeps_mxfp4=True) as same:
        assert same is given


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: {f"{DOWN}_scales": scales[:, :, :1].copy()}, f"{DOWN} is not valid MXFP4"),
        (lambda scales: {f"{DOWN}_scales": scales.astype(np.float32)}, "not valid MXFP4.* in U8 and F32"),
        (lambda scales: {}, f"{DOWN}_blocks"),
    ],
)
def test_bad_scales_are_refused_by_the_tensors_name(packed, change, message):
    weights = models.weights_of(packed)
    scales = weights.pop(f"{DOWN}_scales")
    save_file(weights | change(scales), packed / "model.safetensors")
    with pytest.raises(UserError, match=message):
        ModelFolder(packed).checked_parameters()
