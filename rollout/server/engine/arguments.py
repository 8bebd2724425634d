"""Turns a server's settings into the arguments of vLLM's engine."""

import dataclasses
from pathlib import Path
from typing import Any, get_args

from vllm import AsyncEngineArgs
from vllm.config import KVTransferConfig, WeightTransferConfig
from vllm.config.lora import MaxLoRARanks

from bridge.errors import UserError, suggestion
from bridge.hf.expert_layouts import experts_of
from bridge.hf.model_folder import CONFIG, ModelFolder, read_json
from bridge.hf.tensor_names import has_tower
from bridge.models.architecture import fp8_block, is_mxfp4, read_architecture
from bridge.models.names import adapted_modules
from rollout.server.gpu.dtypes import check_gpu_dtype
from rollout.server.gpu.limits import memory_limits
from rollout.server.phases.link import link_arguments
from rollout.server.plugin import TRANSFER_BACKEND
from rollout.server.settings import EngineSettings, ServeSettings

CPU_ARGUMENTS = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2 * 2**30}
ACCELERATOR_ARGUMENTS = {"dtype": "bfloat16"}
# vLLM's own names for the modules in which it fuses several of a token mixer's projections.
FUSED_MIXER_MODULES = ("qkv_proj", "in_proj_qkvz", "in_proj_ba")
# vLLM adds these parameters to each attention layer of an FP8 model. No version has them, so a sleep must keep them.
FP8_ATTENTION_SCALES = ["*.[qkv]_scale", "*.prob_scale"]


def engine_arguments(model: Path, settings: EngineSettings, on_cpu: bool) -> dict[str, Any]:
    """Return the keywords of `AsyncEngineArgs`: Tandem's defaults, the user's settings, and what training needs."""
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in settings.engine_args:
        if name not in known:
            raise UserError(f"vLLM has no engine argument {name}.{suggestion(name, known)}")
    config = read_json(model / CONFIG)
    own_settings = {"tensor_parallel_size", "max_model_len", "gpu_memory_utilization"}
    arguments = {
        **_defaults(config, settings, on_cpu),
        **settings.model_dump(include=own_settings, exclude_none=True),
        **settings.engine_args,
        "model": str(model),
        "hf_overrides": _config_overrides(config, settings.engine_args.get("hf_overrides", {})),
        # Otherwise logprobs ignore the temperature, and the model's generation config supplies sampling defaults.
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "weight_transfer_config": WeightTransferConfig(backend=TRANSFER_BACKEND),
    }
    if has_tower(config):  # No version holds the tower, so vLLM must not build it.
        arguments["language_model_only"] = True
    # Given both, vLLM would prefer Mistral's own files to those that the trainer reads.
    if any(model.glob("consolidated*.safetensors")) and any(model.glob("model*.safetensors")):
        arguments = dict.fromkeys(("config_format", "load_format", "tokenizer_mode"), "hf") | arguments
    if settings.phase:
        arguments["kv_transfer_config"] = KVTransferConfig(**link_arguments(settings))
        arguments["enable_return_routed_experts"] = False  # A prompt's routing would stay on the prefill server.
        # A load of weights may move an extensible cache, and vLLM would not tell the servers that read it.
        arguments["enable_extensible_kv_cache"] = False
    if settings.speculative_tokens:
        if on_cpu:
            raise UserError("speculative_tokens needs a GPU: vLLM cannot speculate on a CPU. Remove the setting.")
        arguments["speculative_config"] = speculative_config(settings.speculative_tokens)
    if on_cpu:
        return arguments
    check_gpu_dtype(settings, config)
    reloads = isinstance(settings, ServeSettings) and bool(settings.weights) and not settings.max_lora_rank
    return arguments | memory_limits(ModelFolder(model), arguments, reloads)


def speculative_config(tokens: int) -> dict[str, Any]:
    """Draft with the multi-token layer. Only standard rejection sampling keeps the policy's distribution."""
    return {"method": "mtp", "num_speculative_tokens": tokens, "rejection_sample_method": "standard"}


def _config_overrides(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the user's `hf_overrides`, with the head in float32 as the trainer's is."""
    overrides = {"head_dtype": "float32", **given}
    if has_tower(config):  # vLLM's language model reads these from the inner config.
        tied = read_architecture(config).tie_word_embeddings
        inner = {"head_dtype": overrides["head_dtype"], "tie_word_embeddings": tied}
        overrides["text_config"] = inner | given.get("text_config", {})
    return overrides


def _defaults(config: dict[str, Any], settings: EngineSettings, on_cpu: bool) -> dict[str, Any]:
    """Return the arguments that the user's settings may override."""
    has_experts = bool(experts_of(config))
    arguments: dict[str, Any] = {
        **(CPU_ARGUMENTS if on_cpu else ACCELERATOR_ARGUMENTS),
        "disable_log_stats": True,
        "mamba_ssm_cache_dtype": "float32",  # The trainer keeps a recurrent layer's state in float32 too.
        "max_model_len": -1,  # The model's own context length, or as much of it as the cache holds.
    }
    if has_experts and not is_mxfp4(config):  # Some of vLLM's MXFP4 kernels cannot report the routing.
        arguments["enable_return_routed_experts"] = True
    if settings.max_lora_rank:
        arguments["enable_lora"] = True
        # vLLM accepts only certain ranks.
        arguments["max_lora_rank"] = min(rank for rank in get_args(MaxLoRARanks) if rank >= settings.max_lora_rank)
        if has_experts:
            arguments["lora_target_modules"] = [*FUSED_MIXER_MODULES, *adapted_modules(read_architecture(config))]
    if settings.colocate and not on_cpu:
        arguments["enable_sleep_mode"] = True
    if settings.colocate and fp8_block(config):
        arguments["sleep_preserve_parameter_names"] = FP8_ATTENTION_SCALES
    return arguments
