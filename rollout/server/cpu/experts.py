"""The kernels of a mixture of experts, and those for block-scaled FP8. Activations keep their dtype."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from bridge.models.experts import SWIGLU_ALPHA, SWIGLU_LIMIT


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


def _clamped_swiglu(gate_up: Tensor) -> Tensor:
    gate = gate_up[:, 0::2].clamp(max=SWIGLU_LIMIT)
    up = gate_up[:, 1::2].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


# By vLLM's names. Each takes the outputs of an expert's gate and up projections.
ACTIVATIONS = {"silu": _silu_and_mul, "swigluoai": _clamped_swiglu}


def _dequantize(weight: Tensor, scales: Tensor, block: list[int], like: Tensor) -> Tensor:
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return (weight.float() * spread[: weight.shape[0], : weight.shape[1]]).to(like.dtype)


def fp8_linear(x: Tensor, weight: Tensor, scales: Tensor, block: list[int], bias: Tensor | None, *_: Any) -> Tensor:
    return linear(x, _dequantize(weight, scales, block, x), bias)


def _mix(x: Tensor, gates: Tensor, chosen: Tensor, run_expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Run each token through its `chosen` experts, and return the sum of their outputs, weighted by `gates`."""
    order = chosen.flatten().argsort()
    experts, sizes = chosen.flatten()[order].unique_consecutive(return_counts=True)
    outputs = x.new_zeros(len(order), x.shape[1])
    for expert, pairs in zip(experts.tolist(), order.split(sizes.tolist()), strict=True):
        outputs[pairs] = run_expert(expert, x[pairs // chosen.shape[1]])
    return (outputs.view(*chosen.shape, -1) * gates[..., None]).sum(1)


def mix(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gates: Tensor,
    chosen: Tensor,
    gated_already: bool,
    activation: str,
    isa: str,
) -> None:
    if activation not in ACTIVATIONS or gated_already:
        raise NotImplementedError(
            f"Without an accelerator, experts must use {' or '.join(ACTIVATIONS)}, and be gated last."
        )

    def run_expert(expert: int, rows: Tensor) -> Tensor:
        both = linear(rows, gate_up[expert], None if gate_up_bias is None else gate_up_bias[expert])
        return linear(ACTIVATIONS[activation](both), down[expert], None if down_bias is None else down_bias[expert])

    out.copy_(_mix(x, gates, chosen, run_expert))


def pack(weight: Tensor, packed: Tensor, isa: str) -> None:
    """Copy the weights unchanged. vLLM expects them to be repacked here, but `mix` reads them as they were loaded."""
    packed.copy_(weight)


def fp8_mix(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gates: Tensor, chosen: Tensor, *rest: Any) -> None:
    _, gate_up_scales, down_scales, _, _, _, block, *_, activation = rest
    if activation.name != "SILU_AND_MUL":
        raise NotImplementedError("Without an accelerator, experts must use SiLU.")

    def run_expert(expert: int, rows: Tensor) -> Tensor:
        both = fp8_linear(rows, gate_up[expert], gate_up_scales[expert], block, None)
        return fp8_linear(_silu_and_mul(both), down[expert], down_scales[expert], block, None)

    out.copy_(_mix(x, gates, chosen, run_expert))


def allow_adapters() -> None:
    """Tell vLLM that the experts have no adapters, which on Tandem's servers they never do.

    With LoRA on any layer, vLLM would otherwise require Triton's kernels for the experts.
    """
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda _, __: None)


def enable_fp8() -> None:
    """Make vLLM use the FP8 kernels of this file. It normally offers FP8 only on processors that have AMX."""
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8

    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_, **__: (True, None))
    CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
    # These are not in `platform.KERNELS`. If vLLM found them during its import, it would take them for real operators.
    kernels = {"fp8_scaled_mm_cpu": fp8_linear, "fused_experts_cpu": fp8_mix, "convert_weight_packed": Tensor.detach}
    for name, kernel in kernels.items():
        setattr(torch.ops._C, name, kernel)
