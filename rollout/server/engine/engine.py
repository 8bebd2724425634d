"""One vLLM engine: it generates and scores token ids, and takes new weights while it runs."""

import asyncio
import os
import tempfile
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from bridge.errors import UserError
from bridge.hf.adapter import Adapter
from bridge.hf.model_folder import CONFIG, read_json
from bridge.hf.tensor_names import architecture_of
from bridge.process_memory import keep_freed_memory
from bridge.versions import NO_VERSION, Version
from rollout.server.engine.adapters import write_for_vllm, zero_adapter
from rollout.server.engine.arguments import FP8_ATTENTION_SCALES, engine_arguments
from rollout.server.engine.liveness import Liveness
from rollout.server.engine.replies import VersionStarts, replies, sampling_params, tag_of
from rollout.server.errors import ContextExceeded
from rollout.server.gpu.dtypes import is_float32
from rollout.server.gpu.limits import GPU_USAGE
from rollout.server.latent_cache import check_runs_without_latent_cache
from rollout.server.phases.handover import Handover
from rollout.server.phases.link import link_environment
from rollout.server.sampling_masks import REPORTS_MASKS, accept_any_request
from rollout.server.settings import EngineSettings
from rollout.v1 import rollout_pb2 as wire

# Returns the message that tells vLLM's workers which weights to load. A true argument forces a full reload.
DescribeUpdate = Callable[[bool], dict[str, Any]]


class Engine:
    """Wraps vLLM's `AsyncLLM`. Create one with `start`."""

    def __init__(self, llm: AsyncLLM, rounds_float32: bool = False) -> None:
        self.llm = llm
        self.rounds_float32 = rounds_float32
        """Whether it would round float32 weights to a narrower dtype that the user did not choose."""
        self.asleep = False
        # "unconfirmed" weights were read from the host copy while a pull may have been writing to it.
        self._weights: Literal["loaded", "discarded", "unconfirmed"] = "loaded"
        self._load_count = 0
        self._version = NO_VERSION
        self._handover: Handover | None = None  # Only a server with a phase has one.
        # Loads and sleeps exclude each other: waking would end a load's pause, and a load needs the GPU's memory.
        self._paused = asyncio.Lock()
        self._liveness = Liveness(llm)
        self._adapter: LoRARequest | None = None
        self._adapter_folder = tempfile.TemporaryDirectory(prefix="tandem-adapter-")

    @classmethod
    async def start(cls, model: Path, settings: EngineSettings) -> "Engine":
        """Start vLLM on a model folder. Raises `UserError` if it cannot start."""
        on_cpu = current_platform.is_cpu()
        arguments = engine_arguments(model, settings, on_cpu)
        if on_cpu:
            # The kernels run many small operations. Beside a busy trainer, a second thread only slows them down.
            os.environ.setdefault("OMP_NUM_THREADS", "1")
            # A CPU's latent cache has no prefix caching, which routing replay needs. Whole keys and values have it.
            os.environ.setdefault("VLLM_MLA_DISABLE", "1")
            keep_freed_memory()
            if type(current_platform).__module__.startswith("vllm."):
                # vLLM's own CPU build has blocks of 128 tokens, and the prefix cache shares only whole blocks.
                arguments.setdefault("block_size", 32)
        if envs.VLLM_MLA_DISABLE:
            check_runs_without_latent_cache(architecture_of(read_json(model / CONFIG)))
        if settings.report_kept_tokens:
            arguments["return_sampling_mask"] = True
            os.environ[REPORTS_MASKS] = "1"
        if settings.phase:
            os.environ.update(link_environment(settings))
        usage = UsageContext.ENGINE_CONTEXT if on_cpu else GPU_USAGE
        rounds_float32 = "dtype" not in settings.engine_args and not is_float32(arguments)
        try:
            engine = cls(AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments), usage_context=usage), rounds_float32)
        except (ValueError, RuntimeError, VLLMClientError) as error:
            raise UserError(f"vLLM could not start: {error}") from error
        # A call to an engine that has died is never answered, so watch the engine while setting it up.
        tasks = [asyncio.create_task(work) for work in (engine._set_up(model, settings), engine.watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except (EngineDeadError, UserError) as error:
            engine.close()
            raise UserError(f"vLLM could not start: {error}") from error
        finally:
            for task in tasks:
                task.cancel()
        return engine

    async def _set_up(self, model: Path, settings: EngineSettings) -> None:
        if settings.report_kept_tokens:
            accept_any_request(self.llm)
        if settings.phase:
            self._handover = Handover(self.llm, self.run, settings)
            self._handover.check_engine()
        if settings.max_lora_rank:
            # With an adapter from the start, every request names the adapter, and so follows each swap of it.
            self.stage_adapter(*zero_adapter(model))
            await self.load_adapter(NO_VERSION, keep_cache=True)
        await self.set_version(NO_VERSION)

    def close(self) -> None:
        self.llm.shutdown()
        self._adapter_folder.cleanup()

    # Requests

    def run(self, prompt: Any, params: SamplingParams, request_id: str, **options: Any) -> AsyncGenerator[Any, None]:
        """Send a request to vLLM, with the current adapter. Every request must go through here.

        The salt keeps the request from reusing prefix-cache blocks that earlier weights computed.
        """
        salted = {**prompt, "cache_salt": f"{self._load_count}:{prompt.get('cache_salt') or ''}"}
        return self.llm.generate(salted, params, request_id, **options | {"lora_request": self._adapter})

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its response together."""
        return self.llm.model_config.max_model_len

    async def generate(self, request: wire.GenerateRequest) -> AsyncGenerator[wire.GenerateResponse, None]:
        """Stream the replies to a request. Raises `UserError` if the request is invalid."""
        tokens = list(request.tokens)
        context = self.context
        if not 0 < len(tokens) < context:
            kind = ContextExceeded if tokens else UserError
            raise kind(f"The prompt has {len(tokens)} tokens, and max_model_len allows 1 to {context - 1}.")
        if self._handover:
            self._handover.check_request(request)
        request_id = uuid.uuid4().hex
        state = None
        sent_tokens = sent_chunks = 0
        try:
            if request.WhichOneof("handover"):
                yield await self._hand_over(request)
                return
            params = sampling_params(request, context - len(tokens))
            async with aclosing(self.run(tokens_input(tokens), params, request_id)) as outputs:
                async for output in outputs:
                    [completion] = output.outputs
                    if state is None and not output.finished:
                        state = self._request_state(request_id)
                    starts: VersionStarts = [(span.version, span.start) for span in completion.weight_versions or ()]
                    chunks = [] if completion.routed_experts is None else [completion.routed_experts]
                    if state:
                        starts = starts or state.weight_version_starts
                        chunks = state.routed_experts_chunks[sent_chunks:]
                    routing = chunks if request.HasField("routing_start") else []
                    for reply in replies(completion, sent_tokens, starts, routing, request.report_kept_tokens):
                        if self._handover and reply.tokens and not sent_tokens:
                            reply.computed_prompt_tokens = len(tokens) - output.num_cached_tokens
                        yield reply
                    sent_tokens += len(completion.token_ids)
                    sent_chunks += len(chunks)
        except (ValueError, VLLMClientError) as error:
            raise UserError(str(error)) from error

    async def _hand_over(self, request: wire.GenerateRequest) -> wire.GenerateResponse:
        if self._handover is None:
            raise UserError("It was started without --phase.")
        if request.HasField("load_cache"):
            return await self._handover.load(request, lambda: self._version)
        return await self._handover.prefill(request, self._version)

    def _request_state(self, request_id: str) -> Any:
        """Return vLLM's record of a running request, which has its versions and routing so far.

        vLLM itself reports those only with a request's last output, and each of our replies needs them.
        """
        processor = self.llm.output_processor
        [internal_id] = processor.external_req_ids[request_id]
        return processor.request_states[internal_id]

    def abort_requests(self) -> None:
        """End every running request with one last output, which has the tokens that were gathered for its next reply.

        The engine's process is not asked, since it may be asleep, loading or gone. So call this only before `close`.
        """
        processor = self.llm.output_processor
        processor.abort_requests(list(processor.request_states), internal=True)

    async def score(self, tokens: list[int], start: int) -> wire.ScoreResponse:
        """Return the logprobs of `tokens[start:]` at temperature 1. Raises `UserError` if the request is invalid."""
        context = self.context
        if not 0 < start < len(tokens) < context:
            raise UserError(f"Cannot score from {start} of {len(tokens)} tokens. max_model_len allows {context - 1}.")
        params = SamplingParams(
            max_tokens=1, prompt_logprobs=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
        )
        try:
            [output] = [output async for output in self.run(tokens_input(tokens), params, uuid.uuid4().hex)]
        except (ValueError, VLLMClientError) as error:
            raise UserError(str(error)) from error
        return wire.ScoreResponse(
            log_probs=[output.prompt_logprobs[index][tokens[index]].logprob for index in range(start, len(tokens))],
            text=self.llm.get_tokenizer().decode(tokens[start:], skip_special_tokens=True),
        )

    # Loading weights

    async def set_version(self, version: Version) -> None:
        """Label the loaded weights as `version`. vLLM reports that label with the tokens that they sample."""
        await self.llm.update_weight_version(tag_of(version))
        self._version = version

    async def load(self, update: DescribeUpdate, version: Version, keep_cache: bool) -> None:
        """Patch or reload the weights. vLLM cannot roll back, so a failure leaves it paused permanently.

        Running requests keep their tokens. Without `keep_cache`, they recompute their KV cache with the new weights.
        An engine that `needs_weights` wakes up afterwards.
        """
        async with self._paused_for_load(keep_cache):
            await self._transfer(update)
            await self.set_version(version)

    def stage_adapter(self, weights: Mapping[str, np.ndarray], adapter: Adapter) -> None:
        """Write the adapter that the next `load_adapter` will load. Generation continues meanwhile."""
        write_for_vllm(Path(self._adapter_folder.name), weights, adapter)

    async def load_adapter(self, version: Version, keep_cache: bool) -> None:
        """Replace the adapter with the staged one. It is not merged, since bfloat16 would round small updates away."""
        async with self._paused_for_load(keep_cache):
            await self.llm.add_lora(LoRARequest("policy", 1, self._adapter_folder.name, load_inplace=True))
            await self.set_version(version)
            self._adapter = LoRARequest("policy", 1, self._adapter_folder.name)

    @asynccontextmanager
    async def _paused_for_load(self, keep_cache: bool) -> AsyncIterator[None]:
        async with self._paused:
            with self._liveness.moving_weights():
                if not self.asleep:
                    await self._pause(keep_cache)
                yield
                self._load_count += 1
                if self.asleep:
                    await self._wake()
                else:
                    await self.llm.resume_generation()

    async def _pause(self, keep_cache: bool) -> None:
        # AsyncLLM.pause_generation would add a sleep of 20 ms, only to deliver earlier outputs first.
        pause = self.llm.engine_core.pause_generation_async
        if not keep_cache and self._handover and self._handover.is_loading:
            # The cache has to stay, so the requests that have its salt must go.
            await pause(mode="keep", clear_cache=False)
            await self._handover.abort_other_requests()
        else:
            await pause(mode="keep", clear_cache=not keep_cache)

    async def _transfer(self, update: DescribeUpdate) -> None:
        must_reload = self._weights == "discarded"
        if must_reload:
            await self.llm.wake_up(["weights"])  # Generation stays paused until the KV cache has its memory too.
            self._weights = "unconfirmed"
        message = update(must_reload)
        await self.llm.start_weight_update()
        await self.llm.update_weights(WeightTransferUpdateRequest(message))
        await self.llm.finish_weight_update()
        if message.get("drafter"):
            await self.llm.start_draft_weight_update()
            await self.llm.update_weights(WeightTransferUpdateRequest(message | {"for_drafter": True}))
            await self.llm.finish_weight_update()

    # Sleeping, so that a colocated trainer can use the GPU

    @asynccontextmanager
    async def sleeping(self, may_discard: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
        """Free the GPU's memory during the block. Running requests recompute their KV cache afterwards.

        The weights move to host memory (vLLM's sleep level 1). If `may_discard()` is true as the sleep begins, they are
        discarded instead (level 2). The engine then stays asleep after the block, until `load` or `restore` is called.
        """
        async with self._paused:
            if self.needs_weights or (self._is_restorable() and may_discard()):
                self._weights = "discarded"
            with self._liveness.moving_weights():
                await self.llm.sleep(level=2 if self.needs_weights else 1, mode="keep")
            self.asleep = True
            yield
            if not self.needs_weights:
                with self._liveness.moving_weights():
                    await self._wake()

    def _is_restorable(self) -> bool:
        """Return whether a version holds all that sleep level 2 discards.

        A version may lack the draft model of speculative decoding, and lacks the state of a quantizer other than FP8.
        """
        config = self.llm.vllm_config
        keeps_fp8_scales = config.model_config.sleep_preserve_parameter_names == FP8_ATTENTION_SCALES
        return not config.speculative_config and (not config.model_config.quantization or keeps_fp8_scales)

    @property
    def needs_weights(self) -> bool:
        """Whether a sleep has discarded the weights, and they have not been loaded again."""
        return self._weights != "loaded"

    async def restore(self, update: DescribeUpdate, is_intact: Callable[[], bool]) -> None:
        """Reload the weights that a sleep discarded, and wake up if `is_intact()` held both before and after that."""
        async with self._paused:
            if self.needs_weights and is_intact():
                with self._liveness.moving_weights():
                    await self._transfer(update)
                    if is_intact():
                        await self._wake()

    async def _wake(self) -> None:
        await self.llm.wake_up()
        self.asleep = False
        self._weights = "loaded"

    # Health

    @property
    def responds(self) -> bool:
        """Whether clients should keep their requests on this engine."""
        return self._liveness.responds(is_paused=self._paused.locked())

    @property
    def is_live(self) -> bool:
        """False once the engine has frozen, so that a restart would help."""
        return self._liveness.is_live

    async def watch(self) -> None:
        """Keep `responds` and `is_live` up to date. Raises once the engine's process has died or hung."""
        await self._liveness.watch()
