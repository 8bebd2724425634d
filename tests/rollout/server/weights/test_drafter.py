"""The drafter follows each version. No test here drafts, because vLLM cannot speculate on a CPU."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from bridge import WEIGHTS_SEQ_NO
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from rollout.server.engine.arguments import engine_arguments
from rollout.server.settings import EngineSettings
from tests.rollout.server.weights.test_follower import following, until
from tests.support.models import weights_of
from tests.support.multi_token import MIMO


def test_speculation_is_refused_on_a_cpu(with_multi_token):
    with pytest.raises(UserError, match="speculative_tokens needs a GPU"):
        engine_arguments(with_multi_token("mimo"), EngineSettings(speculative_tokens=2), on_cpu=True)


@pytest.mark.parametrize(("drafts", "has_layer"), [(True, True), (True, False), (False, True)])
def test_only_a_version_with_the_layer_reloads_the_drafter_and_within_the_pause(with_multi_token, drafts, has_layer):
    folder = with_multi_token("mimo")
    names = ModelFolder(folder, multi_token=has_layer).shapes

    async def scenario():
        async with following(folder, drafts) as server:
            for number in (1, 2):
                server.llm.reset_mock()
                weights = {name: each for name, each in weights_of(folder, seed=number).items() if name in names}
                server.store.push({WEIGHTS_SEQ_NO: number, "weights": weights})
                await until(lambda number=number: server.gate.version.number == number)
                calls = [name for name, *_ in server.llm.mock_calls if "weight" in name or "resume" in name]
                of_drafter = ["start_draft_weight_update", "update_weights", "finish_weight_update"] * (
                    drafts and has_layer
                )
                of_policy = ["start_weight_update", "update_weights", "finish_weight_update"]
                assert calls == [*of_policy, *of_drafter, "update_weight_version", "resume_generation"]

    asyncio.run(scenario())


def test_a_drafting_server_refuses_a_version_with_half_a_layer(with_multi_token):
    weights = weights_of(with_multi_token("mimo"), seed=1)
    del weights[MIMO.projection]

    async def scenario():
        async with following(with_multi_token("mimo"), drafts=True) as server:
            server.store.push({WEIGHTS_SEQ_NO: 1, "weights": weights})
            await until(lambda: server.follower.refusal)
            assert f"Missing: {MIMO.projection}" in server.follower.refusal

    asyncio.run(scenario())


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["mimo", "deepseek-v3", "qwen3.5-moe-nested"])
def test_vllms_own_drafter_loads_a_version_as_it_loads_a_folder(with_multi_token, tmp_path, name):
    """In the new folder, DeepSeek's copies of the embedding and the head differ from the policy's."""
    old = with_multi_token(name)
    new = shutil.copytree(old, tmp_path / "new")
    save_file(weights_of(old, seed=1), new / "model.safetensors", {"format": "pt"})
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_MLA_DISABLE": "1"}
    script = Path(__file__).with_name("reload_drafter.py")
    result = subprocess.run([sys.executable, script, old, new], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
