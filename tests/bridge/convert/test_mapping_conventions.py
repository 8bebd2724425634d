"""A mapping's `rope` and `norm_scale`, for models whose layers are not Llama's."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import tomli_w

from bridge.convert.folders import convert
from bridge.convert.placement import axes_text, targets_of
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from tests.support import models

TOKENS = [3, 11, 0, 7, 13, 5, 5, 9, 1, 12]


@pytest.fixture
def converted(tmp_path):
    """Gives a function that saves weights under other names, and converts them back with these conventions."""

    def converted(model, weights, rope="halves", norm_scale="w"):
        ocp.PyTreeCheckpointer().save(tmp_path / "checkpoint", {n.replace(".", "_"): a for n, a in weights.items()})
        rules = {
            target.pattern: {"from": target.pattern.replace(".", "_"), "axes": axes_text(target.axes)}
            for target in targets_of(read_architecture(ModelFolder(model).config))
        }
        (tmp_path / "map.toml").write_text(tomli_w.dumps({"rope": rope, "norm_scale": norm_scale, "tensors": rules}))
        convert(str(tmp_path / "checkpoint"), tmp_path / "out", model=str(model), mapping=tmp_path / "map.toml")
        return tmp_path / "out"

    return converted


def assert_same_logits(folder, other):
    found, expected = (models.logits(models.reference(each), TOKENS) for each in (folder, other))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_latent_attention_whose_rope_pairs_halves_is_reordered(tiny, converted, tmp_path):
    source = shutil.copytree(tiny("glm4-moe-lite"), tmp_path / "halves")
    models.edit_config(source, rope_interleave=False)
    assert_same_logits(converted(tiny("glm4-moe-lite"), models.weights_of(source)), source)


@pytest.mark.parametrize(("norm_scale", "offset"), [("1 + w", 0), ("w", 1)])
def test_norms_are_shifted_only_if_the_model_has_the_other_convention(tiny, converted, norm_scale, offset):
    weights = models.weights_of(folder := tiny("gemma3"))
    weights |= {name: a.astype(np.float32) + offset for name, a in weights.items() if name.endswith("norm.weight")}
    assert_same_logits(converted(folder, weights, norm_scale=norm_scale), folder)


def test_keys_that_are_also_values_are_not_reordered(tiny, converted):
    with pytest.raises(UserError, match="values from its keys"):
        converted(tiny("gemma4"), models.weights_of(tiny("gemma4")), rope="pairs")
