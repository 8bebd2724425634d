import asyncio
import json
import math
import os
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from vllm import AsyncEngineArgs
from vllm.config import ParallelConfig
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.worker.extensible_kv_cache import WEIGHT_UPDATE_PEAK_LAYER_FACTOR

from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import model_parameters, tensor_shapes
from rollout.server.engine import Engine
from rollout.server.engine.arguments import engine_arguments
from rollout.server.settings import EngineSettings, ServeSettings

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
    "layer_types": ["full_attention"] * 36,
}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
}
EMBEDDING_BYTES = 151936 * 4096 * 2


def hollow(folder, config):
    """Write a model whose file of weights is one hole, which takes no room."""
    (folder / "config.json").write_text(json.dumps(config))
    header, size = {}, 0
    for name, shape in tensor_shapes(model_parameters(read_architecture(config))).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + 2 * math.prod(shape)]}
        size += 2 * math.prod(shape)
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
    return folder


@pytest.fixture(scope="module")
def large(tiny, tmp_path_factory):
    """A folder with the shapes of Qwen3-8B."""
    return hollow(tmp_path_factory.mktemp("large"), ModelFolder(tiny("qwen3")).config | QWEN3_8B)


@pytest.fixture
def gpu(monkeypatch):
    """Returns a function that makes vLLM's platform describe a GPU."""

    def describe(name, gibibytes):
        answers = {"get_device_name": name, "get_device_total_memory": gibibytes * 2**30, "is_cpu": False}
        for method, answer in answers.items():
            monkeypatch.setattr(type(current_platform), method, lambda *_, answer=answer: answer)

    return describe


def started_with(model, settings, monkeypatch):
    """Run `Engine.start` up to where vLLM would start. Returns the engine, and the batch limits that vLLM derives."""
    limits = []

    def from_engine_args(arguments, usage_context=UsageContext.ENGINE_CONTEXT):
        arguments.enable_chunked_prefill = True  # As vLLM decides just before, for these models.
        model_config = SimpleNamespace(max_model_len=40960, is_multimodal_model=False)
        arguments._set_default_max_num_seqs_and_batched_tokens_args(usage_context, model_config, ParallelConfig())
        limits.extend([arguments.max_num_seqs, arguments.max_num_batched_tokens])
        return AsyncMock()

    monkeypatch.setattr(AsyncLLM, "from_engine_args", from_engine_args)
    return asyncio.run(Engine.start(model, settings)), tuple(limits)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (1024, 16384)),
        ({"weights": "127.0.0.1:1"}, (1024, 16384)),
        ({"gpu_memory_utilization": 0.6}, (1024, 16384)),
        # 24 GiB less 15.3 of weights. A quarter of that holds six copies of the logits of 643 sequences.
        ({"gpu_memory_utilization": 0.3}, (512, 8192)),
        ({"gpu_memory_utilization": 0.21}, (128, 2048)),
        ({"gpu_memory_utilization": 0.3, "engine_args": {"max_num_seqs": 700}}, (700, 16384)),
    ],
)
def test_vllm_derives_an_h100s_batch_limits_unless_the_share_is_too_small(large, gpu, monkeypatch, settings, expected):
    gpu("NVIDIA H100 80GB HBM3", 80)
    assert started_with(large, ServeSettings(**settings), monkeypatch)[1] == expected


@pytest.mark.parametrize(
    ("gibibytes", "settings", "expected"),
    [
        # The weights take 15.3 GiB. Sampling 256 sequences takes 0.87 GiB, so it needs 3.5 GiB beside the weights.
        (22.5, {"weights": "sync"}, (128, 2048)),
        (22.5, {}, (256, 8192)),
        (20, {}, (128, 2048)),
        (20, {"weights": "sync", "max_lora_rank": 8}, (128, 2048)),
        (22.5, {"engine_args": {"kv_cache_memory_bytes": 4 * 2**30}}, (128, 2048)),
    ],
)
def test_a_server_with_a_small_gpu_to_itself_caps_its_batch(large, gpu, monkeypatch, gibibytes, settings, expected):
    gpu("NVIDIA L4", gibibytes)
    assert started_with(large, ServeSettings(**settings), monkeypatch)[1] == expected


@pytest.mark.parametrize(
    ("settings", "gibibytes_for_cache"),
    [
        # The weights take 50.1 GiB.
        ({}, 0.92 * 80 - 50.1),
        ({"gpu_memory_utilization": 0.75}, 0.75 * 80 - 50.1),
        ({"engine_args": {"max_num_batched_tokens": 4096}}, 0.92 * 80 - 50.1),
        ({"engine_args": {"kv_cache_memory_bytes": 8 * 2**30}}, 8),
    ],
)
def test_a_hybrids_batch_has_only_as_many_sequences_as_the_cache_has_states_for(
    gpu, monkeypatch, tmp_path, settings, gibibytes_for_cache
):
    gpu("NVIDIA H100 80GB HBM3", 80)
    shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(1, 16, 48, 128, 128, 4)
    last_inputs, state = map(math.prod, shapes)
    states_in_cache = gibibytes_for_cache * 2**30 / (48 * (2 * last_inputs + 4 * state))
    _, (sequences, _) = started_with(hollow(tmp_path, QWEN3_5_27B), ServeSettings(**settings), monkeypatch)
    assert sequences == pytest.approx(states_in_cache / 2, abs=1)


def test_a_hybrid_keeps_the_users_limit_on_sequences(gpu, monkeypatch, tmp_path):
    gpu("NVIDIA H100 80GB HBM3", 80)
    settings = ServeSettings(engine_args={"max_num_seqs": 200})
    assert started_with(hollow(tmp_path, QWEN3_5_27B), settings, monkeypatch)[1] == (200, 16384)


def test_a_frozen_model_without_safetensors_keeps_vllms_limits(large, gpu, monkeypatch, tmp_path):
    gpu("NVIDIA L4", 22.5)
    (tmp_path / "config.json").write_bytes((large / "config.json").read_bytes())
    assert started_with(tmp_path, ServeSettings(), monkeypatch)[1] == (256, 8192)


def test_a_server_that_follows_whole_models_leaves_room_for_an_update(large, gpu):
    def share(**settings):
        return engine_arguments(large, ServeSettings(**settings), on_cpu=False).get("gpu_memory_utilization")

    gpu("NVIDIA L40S", 48)
    free = (1 - share(weights="sync")) * 48 * 2**30
    assert free - WEIGHT_UPDATE_PEAK_LAYER_FACTOR * EMBEDDING_BYTES == pytest.approx(1.5 * 2**30)
    assert share(weights="sync") < share(weights="sync", tensor_parallel_size=2) < 1
    assert share(weights="sync", gpu_memory_utilization=0.99) == 0.99
    assert (share(), share(weights="sync", max_lora_rank=8)) == (None, None)


def test_float32_is_rounded_only_by_an_engine_whose_dtype_the_user_left_alone(tiny, gpu, monkeypatch):
    gpu("NVIDIA H100 80GB HBM3", 80)
    for given, rounds in [({}, True), ({"dtype": "bfloat16"}, False), ({"dtype": "float32"}, False)]:
        engine, _ = started_with(tiny("qwen3"), EngineSettings(engine_args=given), monkeypatch)
        assert engine.rounds_float32 == rounds


@pytest.mark.slow
def test_a_gpu_computes_in_float32_when_asked_except_with_adapters(tiny):
    wide = {"engine_args": {"dtype": "float32"}}
    model = AsyncEngineArgs(**engine_arguments(tiny("qwen3"), EngineSettings(**wide), False)).create_model_config()
    assert (str(model.dtype), str(model.head_dtype)) == ("torch.float32", "torch.float32")
    with pytest.raises(UserError, match="LoRA adapters in float32"):
        engine_arguments(tiny("qwen3"), EngineSettings(**wide, max_lora_rank=4), False)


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
    assert sparse.enable_return_routed_experts
    assert {"qkv_proj", "o_proj"} <= set(sparse.lora_target_modules)
    assert {"experts", "gate", "gate_up_proj", "down_proj"}.isdisjoint(sparse.lora_target_modules)
    assert (bool(dense.enable_return_routed_experts), dense.lora_target_modules) == (False, None)


@pytest.mark.parametrize(
    ("extra_width", "environment", "is_refused"), [(8, {}, True), (0, {}, False), (8, {"VLLM_MLA_DISABLE": "0"}, False)]
)
def test_values_wider_than_keys_are_refused_without_a_latent_cache(
    tiny, monkeypatch, tmp_path, extra_width, environment, is_refused
):
    others = {name: value for name, value in os.environ.items() if name != "VLLM_MLA_DISABLE"}
    monkeypatch.setattr(os, "environ", others | environment)
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: True)
    config = ModelFolder(tiny("glm4-moe-lite")).config
    width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"] + extra_width
    model = hollow(tmp_path, config | {"v_head_dim": width})
    if is_refused:
        with pytest.raises(UserError, match=rf"v_head_dim \({width}\) exceeds .* Set VLLM_MLA_DISABLE=0"):
            started_with(model, EngineSettings(), monkeypatch)
    else:
        _, limits = started_with(model, EngineSettings(), monkeypatch)
        assert limits


def test_a_cache_that_other_servers_read_never_moves(large, gpu):
    gpu("NVIDIA H100 80GB HBM3", 80)
    arguments = engine_arguments(large, EngineSettings(phase="prefill"), on_cpu=False)
    assert AsyncEngineArgs(**arguments).enable_extensible_kv_cache is False
