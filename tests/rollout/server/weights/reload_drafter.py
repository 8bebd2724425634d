"""Loads vLLM's own drafter beside a model on the CPU, updates both, and compares them with a cold start.

Its arguments are the folders of the old and the new weights. The CPU cannot speculate, so the drafter never runs.
"""

import copy
import sys
from pathlib import Path

import torch
from vllm import LLM
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from bridge.hf.model_folder import ModelFolder
from bridge.hf.tensors import layout_of
from rollout.server.engine.arguments import engine_arguments, speculative_config
from rollout.server.settings import EngineSettings
from rollout.server.weights.host_copy import HostCopy, WorkerUpdate
from rollout.server.weights.worker import UpdateMessage


def load_drafter(worker, folder):
    config = copy.copy(worker.vllm_config)
    config.compilation_config = copy.copy(config.compilation_config)
    config.compilation_config.static_forward_context = {}
    targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
    config.speculative_config = SpeculativeConfig(**speculative_config(2), **targets, model=str(folder))
    with set_current_vllm_config(config):
        return load_eagle_model(worker.get_model(), config), config


def update_and_compare(worker, old, new):
    drafter, config = load_drafter(worker, old)
    expected, _ = load_drafter(worker, new)
    trained = ModelFolder(new, multi_token=True)
    version = {name: trained.read(name) for name in trained.shapes}
    host_copy = HostCopy(layout_of(version), version.__getitem__, ModelFolder(old), drafts=True)
    update = WorkerUpdate(host_copy, None)
    transfer = worker.weight_transfer_engine
    with set_current_vllm_config(config):
        transfer.receive_weights(UpdateMessage(**update.message(False)))
        policy = {name: each.clone() for name, each in worker.get_model().state_dict().items()}
        assert not all(map(torch.equal, drafter.parameters(), expected.parameters()))
        transfer.set_weight_update_target(drafter, config.speculative_config.draft_model_config)
        transfer.receive_weights(UpdateMessage(**update.message(False), for_drafter=True))
    torch.testing.assert_close(drafter.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(worker.get_model().state_dict()), policy, rtol=0, atol=0)


if __name__ == "__main__":
    old, new = map(Path, sys.argv[1:])
    arguments = engine_arguments(old, EngineSettings(engine_args={"kv_cache_memory_bytes": 2**26}), on_cpu=True)
    LLM(**arguments).collective_rpc(update_and_compare, args=(old, new))
