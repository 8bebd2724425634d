"""The kernels with which vLLM's model runner builds each batch. They omit speculative decoding, which it refuses.

A step's tokens lie in one flat batch: request `i` owns `query_starts[i]:query_starts[i + 1]`.
`states[i]` is its row in the tables that outlive the step (`all_tokens`, `num_computed` and so on).
"""

import torch
from torch import Tensor


def locate_tokens(states: Tensor, query_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each token of the batch, its request's state row and its offset among that request's new tokens."""
    request = torch.repeat_interleave(query_starts[: len(states) + 1].diff().long())
    return states[request], torch.arange(len(request)) - query_starts[request]


def gather_block_table(table: Tensor, output: Tensor, states: Tensor, num_blocks: Tensor, num_rows: int) -> None:
    """Copy each request's row of the block table to `output`, in the order of the batch."""
    # A row's tail still names the blocks of its previous request.
    in_use = torch.arange(table.shape[1]) < num_blocks[states, None]
    output[: len(states)] = table[states] * in_use
    output[len(states) : num_rows] = 0


def fill_slots(
    table: Tensor,
    slots: Tensor,
    states: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """Write each token's slot in the KV cache to `slots`."""
    slots.fill_(padding)
    if enabled:
        state, _ = locate_tokens(states, query_starts)
        position = positions[: len(state)]
        slots[: len(state)] = table[state, position // block_size].long() * block_size + position % block_size


def fill_prefill_tokens(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # Only a draft model reads these.
    states: Tensor,
    query_starts: Tensor,
    all_tokens: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """Write the batch's tokens to `input_ids`."""
    # Decoding requests need no special case: `record_step` keeps their tokens in the same table.
    state, offset = locate_tokens(states, query_starts)
    input_ids[: len(state)] = all_tokens[state, num_computed[state] + offset]


def fill_positions(
    states: Tensor, query_starts: Tensor, num_computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    """Write each token's position to `positions`, and each request's length after this step to `seq_lens`."""
    state, offset = locate_tokens(states, query_starts)
    positions[: len(state)] = num_computed[state] + offset
    seq_lens[: len(states)] = num_computed[states] + query_starts[: len(states) + 1].diff()
    seq_lens[len(states) :] = 0


def fill_multimodal_positions(
    positions: Tensor,
    prompt_positions: Tensor,
    prompt_shifts: Tensor,
    states: Tensor,
    query_starts: Tensor,
    prefill_lens: Tensor,
    num_computed: Tensor,
) -> None:
    """Write each token's position along each axis of a multimodal RoPE, such as Qwen3.5's, to `positions`.

    `prompt_positions` has one row for each request and axis. After the prompt, a token has its index plus a shift.
    """
    state, offset = locate_tokens(states, query_starts)
    index = (num_computed[state] + offset).long()
    in_prompt = prompt_positions.unflatten(0, (-1, len(positions)))[state, :, index].T
    positions[:, : len(state)] = torch.where(index < prefill_lens[state], in_prompt, index + prompt_shifts[state])


def fill_decode_tokens(
    input_ids: Tensor,
    states: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *_: object,
) -> Tensor:
    """Write each decoding request's last sampled token to `input_ids`. Returns the indices whose logits are needed."""
    last = query_starts[1 : len(states) + 1].long() - 1
    decoding = seq_lens[: len(states)] > prefill_lens[states]
    input_ids[last[decoding]] = last_sampled[states[decoding], 0].to(input_ids.dtype)
    return last


def next_prompt_tokens(
    num_tokens: int, query_starts: Tensor, states: Tensor, num_computed: Tensor, all_tokens: Tensor
) -> Tensor:
    """Return the token that follows each token of the batch, which prompt logprobs need."""
    state, offset = locate_tokens(states, query_starts)
    # The last token has no successor, and vLLM drops its entry.
    successor = (num_computed[state] + offset + 1).clamp(max=all_tokens.shape[1] - 1)
    return all_tokens[state, successor].long()


def record_step(
    states: Tensor,
    num_computed: Tensor,
    last_sampled: Tensor,
    token_counts: None,  # The CPU sampler counts from `all_tokens` instead.
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_starts: Tensor | None,
    all_tokens: Tensor,
    total_lens: Tensor,
) -> None:
    """Update each request's state with the step's computed and sampled tokens."""
    live = states >= 0
    if query_starts is not None:
        num_computed[states[live]] += query_starts[: len(states) + 1].diff()[live]
    emitted = live & (num_sampled > 0)  # A request in the middle of its prompt emits nothing.
    state, token = states[emitted], sampled[emitted, 0]
    last_sampled[state, 0] = token.to(last_sampled.dtype)
    all_tokens[state, total_lens[state]] = token.to(all_tokens.dtype)
    total_lens[state] += 1
