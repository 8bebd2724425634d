"""vLLM's CPU model runner, with the calls through which its GPU runner reports the routed experts."""

from typing import Any

import numpy as np
import torch
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker


class RoutingRunner(StandaloneCPUModelRunner):
    _routing: Any = None

    def initialize_kv_cache(self, kv_cache_config: Any, *arguments: Any, **options: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *arguments, **options)
        if self.vllm_config.aux_output_config.enabled:
            self._routing = get_aux_output_connector(self.model, self.vllm_config)
            self._routing.initialize_output_storage(kv_cache_config)

    def execute_model(self, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        if self._routing:
            self._routing.begin_step(scheduler_output.aux_output_connector_metadata)
        return super().execute_model(scheduler_output, *arguments, **options)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.execute_model_state
        pending = self._routing and state and self._routing.prepare_output(state.input_batch)
        output = super().sample_tokens(grammar_output)
        if pending:
            sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
            pending.enqueue_cpu_copy(sampled, num_rejected=np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output


class Worker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        self.model_runner.__class__ = RoutingRunner  # vLLM has no setting for the runner.
