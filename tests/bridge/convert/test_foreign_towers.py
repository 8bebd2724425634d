"""Another program's checkpoint of a model with a tower, which may hold only a part of that model."""

import numpy as np
import pytest

from bridge.convert.folders import convert
from tests.bridge.convert.test_foreign import save
from tests.support import models, towers

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("left_out", [(), ("model.visual.",), ("model.visual.", "mtp.")])
def test_what_the_checkpoint_lacks_comes_from_the_original(tiny, tmp_path, left_out):
    model = towers.with_tower(tiny("qwen3.5-text"), tmp_path / "model")
    original = models.weights_of(model)
    saved = {name: -each for name, each in original.items() if not name.startswith(left_out)}
    save(tmp_path / "saved", saved)
    convert(str(tmp_path / "saved"), tmp_path / "out", model=str(model))
    np.testing.assert_equal(models.weights_of(tmp_path / "out"), original | saved)
