"""Gated DeltaNet's convolution and recurrence in plain torch. vLLM's CPU build compiles them, for bfloat16 only."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first


def enable() -> None:
    """Make vLLM's layer call `_run`."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = _run  # type: ignore[attr-defined]


def _run(qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, layer_name: Any) -> None:
    """Fill `output` for the batch's tokens, and advance each request's cached state."""
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:  # vLLM is only warming up.
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    last_inputs, states = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        last_inputs = last_inputs.transpose(1, 2)

    requests = batch.num_decodes + batch.num_prefills
    starts = batch.non_spec_query_start_loc[: requests + 1].long()
    slots = batch.non_spec_state_indices_tensor[:requests].long()
    if batch.num_prefills:
        fresh = slots[~batch.has_initial_state[:requests]]
        last_inputs[fresh] = 0
        states[fresh] = 0

    lengths = starts.diff()
    for length in lengths.unique().tolist():  # Requests with equally many new tokens run as one batch.
        own_slots = slots[lengths == length]
        tokens = starts[:-1][lengths == length, None] + torch.arange(length)
        inputs = torch.cat([last_inputs[own_slots], qkv[tokens].transpose(1, 2)], dim=2)
        last_inputs[own_slots] = inputs[:, :, length:]
        windows = inputs.unfold(2, layer.conv_kernel_size, 1)
        convolved = functional.silu((windows * layer.conv1d.weight).sum(-1)).transpose(1, 2)
        state = states[own_slots].float()
        output[tokens] = _delta_rule(layer, convolved.float(), b[tokens], a[tokens], state).to(output.dtype)
        states[own_slots] = state.to(states.dtype)


def _delta_rule(layer: Any, qkv: Tensor, b: Tensor, a: Tensor, state: Tensor) -> Tensor:
    """Return the outputs for inputs of [requests, tokens, ...], and update `state` [requests, heads, value, key]."""
    key_features = layer.key_dim // layer.tp_size
    query, key, value = qkv.tensor_split([key_features, 2 * key_features], dim=-1)

    def by_value_head(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (-1, layer.head_k_dim))
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=2)[..., None]

    query = by_value_head(query) * layer.head_k_dim**-0.5
    key = by_value_head(key)
    value = value.unflatten(-1, (-1, layer.head_v_dim, 1))
    decay = torch.exp(-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias))[..., None, None]
    strength = b.float().sigmoid()[..., None, None]

    outputs = []
    for token in range(qkv.shape[1]):
        state *= decay[:, token]
        write = strength[:, token] * (value[:, token] - state @ key[:, token])
        state.addcmul_(write, key[:, token].mT)
        outputs.append((state @ query[:, token]).squeeze(-1))
    return torch.stack(outputs, dim=1)
