"""What a real engine publishes comes through a folder's deltas just as it comes over gRPC."""

import json
from contextlib import closing

import pytest

from bridge.hf.model_folder import read_json
from bridge.net.rpc import Server
from bridge.sync.mirror import mirror
from bridge.sync.weight_source import WeightSource
from tandem.config import RunConfig
from tandem.inputs.model import read_model
from tandem.training.recipe import make_recipe
from tests.support.folder_run import MODEL, bits
from tests.support.tiers import repeat
from tests.support.towers import with_tower
from trainer_jax.engine.publisher import Publisher
from trainer_jax.rl.trainer import Trainer

pytestmark = pytest.mark.slow


def content_of(file):
    if file.suffix == ".json":
        return read_json(file)
    content = file.read_bytes()
    if file.suffix != ".safetensors":
        return content
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]  # safetensors writes its metadata's keys in a random order.


def files_in(folder):
    return {file.name: content_of(file) for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("variant", "extra", "settings"),
    [
        ("gemma3", "tower", {}),
        repeat("llama", None, {"lora": {"rank": 4}}),
        repeat("glm4-moe-blocks", None, {"weights": {"quantization": "fp8"}}),
        repeat("gpt-oss", None, {"weights": {"dtype": "float32"}}),
        repeat("qwen3.5-moe-nested", "multi-token", {}),
        repeat("glm4-moe", "multi-token", {"algorithm": {"mtp_weight": 0.2}}),
    ],
)
def test_a_follower_and_a_late_pull_get_what_the_service_sends(
    tiny, with_multi_token, tmp_path, variant, extra, settings
):
    path = with_multi_token(variant) if extra == "multi-token" else tiny(variant)
    if extra == "tower":
        with_tower(path, path := tmp_path / "model")
    sync = tmp_path / "sync"
    weights = settings.get("weights", {}) | {"folder": str(sync), "whole_every": 10}
    sections = settings | {"weights": weights, "trainer": {"mesh": {"fsdp": 2}}}
    config = RunConfig(run_dir="run", model={"path": str(path)}, **sections)
    model = read_model(config)
    policy = Trainer(model.folder, make_recipe(config, 1)).policy
    publisher = Publisher(config.weights, model.published_config, model.files, model.adapter, model.untrained)
    with (
        closing(publisher),
        Server("127.0.0.1:0", publisher.as_services(several_hosts=False)) as server,
        closing(WeightSource(server.address)) as direct,
    ):
        follower, digests = WeightSource(str(sync), in_place=True), set()
        for step in range(3):
            for name in [name for name in policy.params if "down" in name]:
                policy.params[name] *= 1 + (1e-7 if config.weights.dtype == "float32" else 1e-3)
            policy.publish(publisher, step)
            publisher.wait()
            assert bits(follower.pull().weights) == bits(direct.pull().weights)
            digests.add(direct.client.digest)
        mirror(server.address, tmp_path / "by wire", follow=False)
    mirror(str(sync), tmp_path / "by folder", follow=False)
    assert files_in(tmp_path / "by folder") == files_in(tmp_path / "by wire")
    assert files_in(sync / "global_step_2" / MODEL).keys() == {"tandem.json", "delta.bin"}
    assert len(digests) == 3
