from pathlib import Path

import numpy as np
from vllm import AsyncEngineArgs
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG

from bridge.adapter import Adapter, peft_config, read_adapter
from rollout.server.engine import Engine, engine_arguments
from rollout.server.settings import EngineSettings


def test_vllm_reads_a_gpus_arguments_as_cuda_graphs_prefix_caching_and_a_float32_head(tiny):
    arguments = AsyncEngineArgs(**engine_arguments(tiny("qwen3"), EngineSettings(), on_cpu=False))
    model = arguments.create_model_config()
    assert (str(model.dtype), str(model.head_dtype)) == ("torch.bfloat16", "torch.float32")
    assert arguments.enable_prefix_caching is None
    assert model.is_prefix_caching_supported  # Which then decides.
    assert (model.enforce_eager, arguments.compilation_config.cudagraph_mode) == (False, None)
    graphs = OPTIMIZATION_LEVEL_TO_CONFIG[arguments.optimization_level]["compilation_config"]["cudagraph_mode"]
    assert graphs.name == "FULL_AND_PIECEWISE"


def test_a_mixture_reports_its_routing_and_leaves_its_experts_without_adapters(tiny):
    settings = EngineSettings(max_lora_rank=4)
    sparse, dense = (AsyncEngineArgs(**engine_arguments(tiny(v), settings, False)) for v in ("mixtral", "qwen3"))
    assert (sparse.enable_return_routed_experts, sparse.lora_target_modules) == (True, ["qkv_proj", "o_proj"])
    assert (bool(dense.enable_return_routed_experts), dense.lora_target_modules) == (False, None)


def test_an_adapter_of_a_fused_mlp_is_staged_as_two_with_the_same_product():
    name, random, engine = (
        "base_model.model.model.layers.0.mlp.%s_proj.lora_%s.weight",
        np.random.default_rng(0),
        Engine(None),
    )
    a, b = random.random((2, 3)), random.random((8, 2))
    adapter = Adapter(peft_config("", 2, 4, ["gate_up_proj"]), "")
    engine.stage_adapter({name % ("gate_up", "A"): a, name % ("gate_up", "B"): b}, adapter)
    staged, adapter = read_adapter(Path(engine._scratch.name))
    products = [staged[name % (half, "B")] @ staged[name % (half, "A")] for half in ("gate", "up")]
    np.testing.assert_allclose(np.concatenate(products), b @ a)
    assert (len(staged), adapter.config["target_modules"]) == (4, ["gate_proj", "up_proj"])
