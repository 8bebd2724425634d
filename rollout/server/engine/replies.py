"""Translates between the gRPC messages and vLLM: a request's sampling parameters, and the replies to it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from bridge.v1 import weights_pb2
from bridge.versions import Version
from rollout.kept_tokens import MAX_KEPT, MAX_TOP_K, KeptTokens
from rollout.settings import check_temperature
from rollout.v1 import rollout_pb2 as wire

FINISH_REASONS = {"stop": wire.FINISH_REASON_STOP, "length": wire.FINISH_REASON_LENGTH}
# Unless the request says otherwise, each reply after the first carries this many tokens. A crash loses no more.
TOKENS_PER_REPLY = 8
# Routing is sent in pieces of about this size, since a long prompt's would exceed gRPC's limit on a message.
ROUTING_BYTES = 2**20
# The kept tokens of this many positions go into one reply. They take at most 2 MiB.
SETS_PER_REPLY = 512


def sampling_params(request: wire.GenerateRequest, room: int) -> SamplingParams:
    """Return vLLM's parameters for a request. `room` is how many tokens the context has left after the prompt."""
    sampling = request.sampling
    if request.report_kept_tokens and not (0 < sampling.top_k <= MAX_TOP_K):
        raise ValueError(f"report_kept_tokens needs a top_k from 1 to {MAX_TOP_K}.")
    routing_start = request.routing_start if request.HasField("routing_start") else len(request.tokens) - 1
    return SamplingParams(
        max_tokens=min(sampling.max_new_tokens, room) if sampling.HasField("max_new_tokens") else room,
        temperature=check_temperature(sampling.temperature) if sampling.HasField("temperature") else 1.0,
        top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
        top_k=min(sampling.top_k, 2**31 - 1),
        seed=sampling.seed if sampling.HasField("seed") else None,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=sampling.ignore_eos,
        logprobs=0,
        stop=list(sampling.stop),
        detokenize=bool(sampling.stop),
        skip_special_tokens=False,
        output_kind=RequestOutputKind.DELTA,
        stream_interval=request.tokens_per_reply or TOKENS_PER_REPLY,
        routed_experts_prompt_start=routing_start,
    )


def tag_of(version: Version) -> str:
    """Return the string by which vLLM knows a version."""
    return f"{version.lineage}:{version.number}"


def _parse_tag(tag: str) -> weights_pb2.Version:
    lineage, _, number = tag.rpartition(":")
    return weights_pb2.Version(lineage=lineage, number=int(number))


# For each version that sampled part of a response: its tag, and the index of its first token.
VersionStarts = list[tuple[str, int]]


def _reply(completion: Any, first: int, starts: VersionStarts) -> wire.GenerateResponse:
    last = first + len(completion.token_ids)
    bounds = [min(max(start, first), last) for _, start in starts]
    return wire.GenerateResponse(
        tokens=completion.token_ids,
        log_probs=[
            step[token].logprob for step, token in zip(completion.logprobs or (), completion.token_ids, strict=True)
        ],
        finish_reason=completion.finish_reason
        and FINISH_REASONS.get(completion.finish_reason, wire.FINISH_REASON_ABORT),
        weight_versions=[
            wire.VersionSpan(version=_parse_tag(tag), start=start, end=end)
            for (tag, _), (start, end) in zip(starts, pairwise([*bounds, last]), strict=True)
            if start < end
        ],
    )


def _kept_tokens(sets: Sequence[Sequence[int]]) -> Iterator[wire.KeptTokens]:
    if not all(sets):  # vLLM's workers have dropped one.
        raise ValueError(f"The sampler kept more than {MAX_KEPT} tokens. The request is greedy, or many logits tie.")
    for start in range(0, len(sets), SETS_PER_REPLY):
        kept = KeptTokens.of(sets[start : start + SETS_PER_REPLY])
        yield wire.KeptTokens(counts=kept.counts.tobytes(), ids=kept.ids.tobytes())


def replies(
    completion: Any, first: int, starts: VersionStarts, routed: Sequence[np.ndarray], with_kept_tokens: bool = False
) -> Iterator[wire.GenerateResponse]:
    """Yield the replies for one of vLLM's outputs, whose tokens start at index `first` of the response.

    The last reply has the tokens. Any before it carry only pieces of the routing or of the kept tokens.
    """
    reply = _reply(completion, first, starts)
    if with_kept_tokens and completion.sampling_mask:
        *earlier, last = _kept_tokens(completion.sampling_mask.token_ids)
        for kept in earlier:
            yield wire.GenerateResponse(kept_tokens=[kept])
        reply.kept_tokens.append(last)
    if routed:
        rows = np.concatenate(routed)
        shape = {"layers": rows.shape[1], "per_token": rows.shape[2], "id_bytes": rows.itemsize}
        pieces = np.array_split(rows, 1 + rows.nbytes // ROUTING_BYTES)
        messages = [wire.Routing(experts=piece.tobytes(), **shape) for piece in pieces]
        for message in messages[:-1]:
            yield wire.GenerateResponse(routing=[message])
        reply.routing.append(messages[-1])
    yield reply
