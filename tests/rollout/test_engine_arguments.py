from vllm import AsyncEngineArgs
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG

from rollout.server.engine import engine_arguments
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
