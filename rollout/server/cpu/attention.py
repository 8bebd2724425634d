"""Causal attention over a paged cache of shape [blocks, kv_heads, block_size, head_size]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


class Group(NamedTuple):
    """Requests with equally many new tokens, which share one attention call without padding their queries."""

    requests: Tensor  # [requests] rows of the block table
    tokens: Tensor  # [requests, queries] rows of the flat batch
    positions: Tensor  # [requests, queries]
    longest: int


def group_requests(
    num_requests: int,
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    seq_lens: Tensor,
    dtype: torch.dtype,
    query_starts: Tensor,
    *_: object,
) -> list[Group]:
    """Group a step's requests by their number of new tokens. vLLM passes the result to `attend` in every layer."""
    query_lens = query_starts[: num_requests + 1].diff()
    groups = []
    for length in query_lens.unique().tolist():
        requests = (query_lens == length).nonzero()[:, 0]
        offsets = torch.arange(length)
        ends = seq_lens[requests, None]
        groups.append(Group(requests, query_starts[requests, None] + offsets, ends - length + offsets, int(ends.max())))
    return groups


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    isa: str,
    key_scale: float,
    value_scale: float,
    cache_dtype: str,
) -> None:
    """Store each new token's key and value in its slot of the cache."""
    if key_cache.dtype != key.dtype:
        raise NotImplementedError(f"kv_cache_dtype={cache_dtype} is not supported without an accelerator.")
    tokens = (slots >= 0).nonzero()[:, 0]  # A negative slot marks padding.
    block_size = key_cache.shape[2]
    blocks, offsets = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def read_cache(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Gather blocks [requests, blocks] into [requests, kv_heads, length, head_size]."""
    pages = cache.index_select(0, blocks.flatten()).unflatten(0, blocks.shape)
    return pages.transpose(1, 2).flatten(2, 3)[:, :, :length]


def _attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, sinks: Tensor
) -> Tensor:
    """Attend with one more key for each head, whose logit is the head's sink and whose value is zero."""
    scores_added = query.new_full((*query.shape[:3], key.shape[2] + 1), -torch.inf)
    scores_added[..., :-1].masked_fill_(visible, 0)
    scores_added[..., -1] = sinks[:, None]
    key, value = (pad(each, (0, 0, 0, 1)) for each in (key, value))
    return scaled_dot_product_attention(query, key, value, attn_mask=scores_added, scale=scale, enable_gqa=True)


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    block_table: Tensor,
    softcap: float,
    groups: list[Group],
    sinks: Tensor | None,
    *_: object,
) -> None:
    """Write each new token's attention over its request's cache to `output`."""
    if not causal or softcap or alibi_slopes is not None:
        raise NotImplementedError("Only causal attention without soft caps or ALiBi runs without an accelerator.")
    block_size = key_cache.shape[2]
    for requests, tokens, positions, longest in groups:
        blocks = block_table[requests, : -(-longest // block_size)]
        # The causal mask also hides the padding of the shorter requests.
        distance = positions[:, None, :, None] - torch.arange(longest)
        visible = (distance >= 0) & (distance < window) if window > 0 else distance >= 0
        queries = query[tokens].transpose(1, 2)
        keys, values = read_cache(key_cache, blocks, longest), read_cache(value_cache, blocks, longest)
        if sinks is None:
            attended = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        else:
            attended = _attend_with_sinks(queries, keys, values, visible, scale, sinks)
        output[tokens] = attended.transpose(1, 2)
