"""Hands a prompt's KV cache from a prefill server to the prefix cache of a decode server.

Both halves are requests for one token, which is thrown away. The requests that generate come afterwards, and find the
prompt in the prefix cache. So if anything here fails, they simply compute the prompt.
"""

import asyncio
import hashlib
import json
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from ipaddress import IPv4Address
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from vllm import SamplingParams
from vllm.exceptions import GenerationError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from bridge.errors import UserError
from bridge.versions import NO_VERSION, Version, from_wire, to_wire
from rollout.server.errors import Unsupported
from rollout.server.phases.link import LOOPBACK, link_of
from rollout.server.settings import EngineSettings
from rollout.v1 import rollout_pb2 as wire

MAX_RANKS = 1024


class Location(BaseModel, strict=True, allow_inf_nan=False):
    """Where a prefill server keeps a cache: those of vLLM's `kv_transfer_params` that a decode server needs."""

    remote_host: IPv4Address
    remote_port: int = Field(gt=0, lt=2**16)
    remote_engine_id: str = Field(max_length=256)
    remote_request_id: str = Field(max_length=256)
    remote_block_ids: list[list[NonNegativeInt]] = Field(min_length=1)
    remote_num_tokens: PositiveInt
    remote_blocks_expiry_time: float
    remote_lease_extension: PositiveInt
    remote_registration_generation: NonNegativeInt
    tp_size: int = Field(gt=0, le=MAX_RANKS)
    dcp_size: int = Field(gt=0, le=MAX_RANKS)
    pp_size: int = Field(gt=0, le=MAX_RANKS)


def _digest(tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(np.array(tokens, "<u4").tobytes()).digest()


class Handover:
    """One server's half of the handover. `run` is the engine's, which ties each request to the loaded weights."""

    def __init__(self, llm: AsyncLLM, run: Callable[..., AsyncGenerator[Any, None]], settings: EngineSettings) -> None:
        self._llm = llm
        self._run = run
        self._settings = settings
        self._link = link_of(settings)
        self._loads: dict[str, asyncio.Task[Any]] = {}

    def check_engine(self) -> None:
        if not self._llm.vllm_config.cache_config.enable_prefix_caching:
            raise UserError("phase needs vLLM's prefix caching, which is off for this model or in engine_args.")

    def check_request(self, request: wire.GenerateRequest) -> None:
        """Raise `Unsupported` for a request that a server with a phase cannot answer."""
        if request.HasField("routing_start") and self._llm.model_config.is_moe:
            raise Unsupported(
                "Routing replay does not work on servers with a phase. Set rollout.routing_replay = false, or start "
                "the servers without a phase."
            )

    async def prefill(self, request: wire.GenerateRequest, version: Version) -> wire.GenerateResponse:
        """Compute the prompt's cache, and keep it for a decode server. `version` is the one that is loaded."""
        if self._settings.phase != "prefill" or not request.HasField("exact_version"):
            raise UserError("Only a prefill server computes a cache, and only for an exact_version.")
        # A prefix cache shares only whole blocks, and never a prompt's last token. Stopping one token after the last
        # block that can be shared leaves a recurrent state, or a sliding window, just where later requests resume.
        block = self._llm.vllm_config.cache_config.block_size
        shared = (len(request.tokens) - 1) // block * block
        # Without a lineage, two servers' versions of one number may differ.
        if not shared or not (version.lineage or version == NO_VERSION):
            return wire.GenerateResponse()
        tokens = request.tokens[: shared + 1]
        output = await self._sample_one(tokens, {"do_remote_decode": True}, uuid.uuid4().hex)
        reply = wire.GenerateResponse(computed_prompt_tokens=len(output.prompt_token_ids) - output.num_cached_tokens)
        if output.kv_transfer_params:
            location = {name: output.kv_transfer_params[name] for name in Location.model_fields}
            cache = wire.PromptCache(
                version=to_wire(version),
                link=self._link,
                length=len(tokens),
                prompt_digest=_digest(tokens),
                location_json=json.dumps(location),
            )
            reply.cache.CopyFrom(cache)
        return reply

    async def load(self, request: wire.GenerateRequest, version: Callable[[], Version]) -> wire.GenerateResponse:
        """Pull a cache into the prefix cache, if it was made by the `version()` that is loaded."""
        cache = request.load_cache
        tokens = request.tokens[: cache.length]
        params = self._transfer_params(cache, tokens)
        request_id = uuid.uuid4().hex

        async def pull() -> Any:
            # Nothing is awaited between this check and `run`, which files the cache under the loaded weights.
            if from_wire(cache.version) == version():
                return await self._sample_one(tokens, params, request_id)
            await self._llm.notify_kv_transfer_request_rejected(request_id, params)  # The prefill server frees it.
            return None

        # A load is never aborted. NIXL cannot stop a transfer, so vLLM would not swap weights until a frozen prefill
        # server had woken or died. Left alone, the load holds up nothing, and frees its blocks at that time.
        task = self._loads[request_id] = asyncio.create_task(pull())
        task.add_done_callback(lambda _: self._loads.pop(request_id))
        try:
            output = await asyncio.shield(task)
        except GenerationError:
            return wire.GenerateResponse(cache_result=wire.CACHE_RESULT_FAILED)
        if output is None or from_wire(cache.version) != version():
            return wire.GenerateResponse(cache_result=wire.CACHE_RESULT_OTHER_VERSION)
        if output.outputs[0].finish_reason not in ("length", "stop"):
            return wire.GenerateResponse(cache_result=wire.CACHE_RESULT_FAILED)
        # vLLM computes the last token again, even if it was loaded.
        computed = max(len(tokens) - output.num_cached_tokens, 1)
        return wire.GenerateResponse(cache_result=wire.CACHE_RESULT_LOADED, computed_prompt_tokens=computed)

    def _transfer_params(self, cache: wire.PromptCache, tokens: Sequence[int]) -> dict[str, Any]:
        """Check a cache that came from another server, and return the `kv_transfer_params` that pull it."""
        if self._settings.phase != "decode":
            raise UserError("Only a decode server loads a cache.")
        if cache.link != self._link:
            raise UserError("The cache is on another link. The servers differ in their machine, kv_host or FP8.")
        if not tokens or cache.prompt_digest != _digest(tokens):
            raise UserError("The cache is of another prompt.")
        try:
            location = Location.model_validate_json(cache.location_json)
        except ValidationError as error:
            raise UserError(f"The cache's location is malformed at {error.errors()[0]['loc']}.") from None
        if not self._settings.kv_host and str(location.remote_host) != LOOPBACK:
            raise UserError(f"The cache is at {location.remote_host}, and without kv_host the link stays on loopback.")
        return location.model_dump(mode="json") | {"do_remote_prefill": True}

    async def _sample_one(self, tokens: Sequence[int], transfer_params: dict[str, Any], request_id: str) -> Any:
        params = SamplingParams(
            max_tokens=1,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            extra_args={"kv_transfer_params": transfer_params},
        )
        async with aclosing(self._run(tokens_input(list(tokens)), params, request_id)) as outputs:
            [output] = [output async for output in outputs]
        return output

    @property
    def is_loading(self) -> bool:
        """Whether a load is under way. vLLM cannot clear its cache then."""
        return bool(self._loads)

    async def abort_other_requests(self) -> None:
        """End every request but the loads. Their clients continue them as new requests."""
        await self._llm.abort([each for each in self._llm.output_processor.external_req_ids if each not in self._loads])
