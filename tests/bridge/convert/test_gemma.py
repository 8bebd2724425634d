"""Gemma 4, whose tensors differ in shape between layers, through a mapping and into FP8."""

import tomllib

import numpy as np
import orbax.checkpoint as ocp
import pytest
import tomli_w

from bridge.convert.folders import convert
from bridge.convert.placement import axes_text, targets_of
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from tests.bridge.convert.test_mapping import QUERY, TOKENS, draft_of
from tests.support import models

pytestmark = pytest.mark.matrix


def test_a_draft_has_one_rule_for_a_tensor_with_two_shapes(tiny, tmp_path):
    model = tiny("gemma4-shared-kv")
    weights = models.weights_of(model)
    ocp.PyTreeCheckpointer().save(tmp_path / "saved", {name.replace(".", "_"): each for name, each in weights.items()})
    draft = tomllib.loads(draft_of(tmp_path / "saved", model, tmp_path / "out"))
    assert draft["tensors"][QUERY]["from"] == QUERY.replace(".", "_")

    for target in targets_of(read_architecture(ModelFolder(model).config)):
        draft["tensors"][target.pattern] = {"from": target.pattern.replace(".", "_"), "axes": axes_text(target.axes)}
    (tmp_path / "mapping.toml").write_text(tomli_w.dumps(draft | {"rope": "halves", "norm_scale": "w"}))
    convert(str(tmp_path / "saved"), tmp_path / "out", model=str(model), mapping=tmp_path / "mapping.toml")
    np.testing.assert_equal(models.weights_of(tmp_path / "out"), weights)


def test_an_export_in_fp8_names_every_linear_module_that_it_leaves_unquantized(tiny, tmp_path):
    convert(str(tiny("gemma4-blocks")), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "fp8", quantization="fp8")
    export = ModelFolder(tmp_path / "fp8")
    matrices = [name for name, shape in export.shapes.items() if len(shape) == 2 and name.endswith(".weight")]
    plain = {name.removesuffix(".weight") for name in matrices if f"{name}_scale_inv" not in export.shapes}
    embeddings = {"model.embed_tokens", "model.embed_tokens_per_layer"}
    assert set(export.config["quantization_config"]["modules_to_not_convert"]) == plain - embeddings | {"lm_head"}
    assert all("per_layer" in name for name in plain - embeddings)
    found, exact = (models.logits(models.reference(each), TOKENS) for each in (export.path, tiny("gemma4-blocks")))
    assert 0 < np.linalg.norm(found - exact) < 0.3 * np.linalg.norm(exact)
