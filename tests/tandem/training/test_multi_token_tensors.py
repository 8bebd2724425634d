"""A trained multi-token layer goes wherever the policy goes: into checkpoints, versions, sync folders and exports."""

from contextlib import closing

import numpy as np
import pytest
import torch

from bridge.checkpoint.format import Checkpoint
from bridge.checkpoint.saver import Saver
from bridge.convert.folders import export_model
from bridge.errors import UserError
from bridge.hf.fp8 import FP8
from bridge.hf.model_folder import ModelFolder
from bridge.sync.mirror import mirror
from bridge.sync.weight_source import WeightSource
from rollout.server.preparing import prepared
from rollout.server.weights.compatibility import check_version
from tandem.config import RunConfig
from tandem.inputs.model import read_model
from tandem.records.resuming import check_same_model
from tandem.training.recipe import checkpoint_info, make_recipe
from tests.support.multi_token import MODELS
from tests.support.published import own_weights
from tests.support.tiers import repeat
from tests.support.towers import tensors
from trainer_jax.engine.publisher import Publisher
from trainer_jax.rl.trainer import Trainer

pytestmark = pytest.mark.slow


def start(path, mtp_weight=0.2, **weights):
    sections = {"algorithm": {"mtp_weight": mtp_weight}, "weights": weights, "trainer": {"mesh": {"fsdp": 2}}}
    config = RunConfig(run_dir="run", model={"path": str(path)}, **sections)
    return config, read_model(config)


@pytest.mark.parametrize("name", ["glm4-moe", repeat("qwen3.5-moe-nested")])
def test_the_trained_layer_is_saved_resumed_published_and_exported(with_multi_token, tmp_path, name):
    config, model = start(with_multi_token(name), folder=str(tmp_path / "sync"))
    policy = Trainer(model.folder, make_recipe(config, 1)).policy
    policy.params["mtp.projection.weight"] *= 2
    policy.params["mtp_layers.experts.down.weight"] *= 2
    names = MODELS[name][1]
    doubled = {names.projection, *(f"{names.layer}.mlp.experts.{each}.down_proj.weight" for each in range(16))}
    expected = {key: each * 2 if key in doubled else each for key, each in tensors(model.folder.path).items()}

    saver = Saver(tmp_path / "checkpoints", 1, model.untrained)
    policy.save(saver, checkpoint_info(config, model, 1), model.files)
    saver.wait()
    checkpoint = Checkpoint(tmp_path / "checkpoints/1")
    export_model(checkpoint, tmp_path / "export")
    with closing(Publisher(config.weights, model.published_config, model.files, None, model.untrained)) as publisher:
        policy.publish(publisher, 1)
        publisher.wait()
    mirror(config.weights.folder, tmp_path / "pulled", follow=False)
    for folder in ("export", "pulled"):
        torch.testing.assert_close(tensors(tmp_path / folder), expected, rtol=0, atol=0)
    with closing(WeightSource(config.weights.folder)) as source:
        assert names.projection in source.pull().weights

    check_same_model(checkpoint, model)
    resumed = Trainer(model.folder, make_recipe(config, 2), checkpoint).policy
    np.testing.assert_array_equal(resumed.params["mtp.projection.weight"], policy.params["mtp.projection.weight"])
    with pytest.raises(UserError, match="mtp_weight above 0, which cannot be turned on or off"):
        check_same_model(checkpoint, start(with_multi_token(name), mtp_weight=0)[1])

    # A later run without the setting passes the layer on unchanged.
    _, later = start(tmp_path / "export", mtp_weight=0)
    assert later.architecture.multi_token is None
    assert names.projection in later.untrained[0]


@pytest.mark.matrix
@pytest.mark.parametrize("drafts", [False, True])
def test_a_version_in_fp8_is_what_a_server_quantizes_for_itself(with_multi_token, drafts):
    config, model = start(with_multi_token("glm4-moe-blocks"), quantization="fp8")
    policy = Trainer(model.folder, make_recipe(config, 1, quantized=model.quantized)).policy
    version = own_weights(policy, "bfloat16", model.quantized)
    assert version["model.layers.3.mlp.experts.0.up_proj.weight"].dtype == FP8
    assert "model.layers.3.eh_proj" in model.published_config["quantization_config"]["modules_to_not_convert"]
    with prepared(model.folder, "fp8", keeps_mxfp4=False, drafts=drafts) as copy:
        served = ModelFolder(copy.path, multi_token=drafts)
        check_version(version, model.published_config, None, served, "", 0)
        assert all(served.read(name).tobytes() == version[name].tobytes() for name in served.shapes)
        assert (served.shapes.keys() == version.keys()) == drafts
