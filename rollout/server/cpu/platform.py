"""vLLM's CPU platform, with plain torch in place of the kernels that only the CPU build compiles."""

import os
from functools import cache
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from bridge.process_memory import keep_freed_memory
from rollout.server.cpu import attention, batch, experts, latent_attention, sampling
from rollout.server.cpu.linear import linear

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Blocks are small because the prefix cache shares only whole blocks. Each sample of a group recomputes the rest.
BLOCK_SIZE = 4
KERNELS = {
    "init_cpu_memory_env": lambda numa_nodes: None,
    "get_scheduler_metadata": attention.group_requests,
    "cpu_attn_reshape_and_cache": attention.write_cache,
    "cpu_attention_with_kv_cache": attention.attend,
    "mla_decode_kvcache": latent_attention.decode,
    "gather_block_table_cpu": batch.gather_block_table,
    "compute_slot_mapping_cpu": batch.fill_slots,
    "prepare_prefill_inputs_cpu": batch.fill_prefill_tokens,
    "prepare_pos_seq_lens_cpu": batch.fill_positions,
    "prepare_mrope_positions_cpu": batch.fill_multimodal_positions,
    "combine_sampled_and_draft_tokens_cpu": batch.fill_decode_tokens,
    "get_prompt_logprobs_token_ids_cpu": batch.next_prompt_tokens,
    "post_update_cpu": batch.record_step,
    "gumbel_sample_cpu": sampling.sample,
    "apply_logit_bias_cpu": sampling.constrain,
    "prepack_moe_weight": experts.pack,
    "cpu_fused_moe": experts.mix,
}


@cache
def _enable_features() -> None:
    """Let vLLM accept two things that it refuses on a CPU and we implement: routed experts, and FP8 with float32."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    refusals = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        each for each in refusals(config) if not each.startswith("routed-expert")
    ]
    dtypes = [*Fp8Config.get_supported_act_dtypes(), torch.float32]
    Fp8Config.get_supported_act_dtypes = classmethod(lambda _: dtypes)


class TorchCpuPlatform(CpuPlatform):
    # The default, inductor, calls a C++ compiler during the first request.
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        # On x86 vLLM demands triton-cpu, and on Arm more compiled kernels. An unknown CPU gets the portable paths.
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        # The other runner prepares its batches with Triton.
        return True

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        # NIXL's connector would bind the engine's thread to the last core of each of these groups.
        return []

    @classmethod
    def import_kernels(cls) -> None:
        # Attributes, not registered operators: eager mode needs no schemas, and a kernel may return any object.
        for name, kernel in KERNELS.items():
            setattr(torch.ops._C, name, kernel)

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        from vllm.model_executor.models import registry

        _enable_features()
        # vLLM inspects a new model class in a subprocess, only so that CUDA does not start. A CPU does not need that.
        registry._run_in_subprocess = lambda inspect: inspect()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        # Each worker calls this before it builds the model.
        from vllm.model_executor.layers import utils
        from vllm.v1.attention.backend import MultipleOf
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

        # vLLM loads this platform while it imports its own config, which this module needs.
        from rollout.server.cpu import gated_delta

        keep_freed_memory()
        _enable_features()
        experts.enable_fp8()
        experts.allow_adapters()
        gated_delta.enable()
        utils.cpu_unquantized_gemm = linear
        CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [MultipleOf(1)])

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.model_config is not None and vllm_config.model_config.use_mla:
            return  # vLLM's cache of latents has blocks of one fixed size.
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = BLOCK_SIZE
        if vllm_config.model_config is not None and vllm_config.model_config.is_hybrid:
            # A block of the cache must be large enough for a recurrent layer's state.
            cls._align_hybrid_block_size(vllm_config, cls._find_non_ssm_backends(vllm_config)[0])

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if vllm_config.model_config is not None and not vllm_config.model_config.enforce_eager:
            raise ValueError("Without an accelerator, vLLM needs enforce_eager=True (--enforce-eager).")
        _enable_features()  # The engine's process checks the config again.
        # Binding reserves cores, which a small machine cannot spare.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # vLLM swaps "uni" for "mp" only to bind threads; the extra process would import everything again.
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.parallel_config.worker_cls = "rollout.server.cpu.runner.Worker"
        # Norms, activations and rotary embeddings then use their torch definitions.
        vllm_config.compilation_config.custom_ops = ["none"]
