"""Lets one vLLM engine report the kept tokens of training requests, and still serve requests that keep all tokens.

With `return_sampling_mask`, vLLM reports every request's sets. So it refuses a request that is greedy or has no top-k,
whose sets are the whole vocabulary. Evaluation needs such requests. Here the workers drop each set that is too large,
and the refusal is lifted.
"""

import copy
from typing import Any

from rollout.kept_tokens import MAX_KEPT

# vLLM's processes inherit this variable from a server that reports kept tokens.
REPORTS_MASKS = "TANDEM_REPORTS_SAMPLING_MASKS"


def drop_large_masks() -> None:
    """Make this process's sampler report an empty set in place of one with more than `MAX_KEPT` tokens."""
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

    _drop_before_listing(SamplingMaskTensors)
    if current_platform.is_cpu():
        from vllm.v1.worker.cpu.sampler import CPUSamplingMaskTensors

        _drop_before_listing(CPUSamplingMaskTensors)


def _drop_before_listing(mask_class: Any) -> None:
    tolists = mask_class.tolists

    def bounded_lists(masks: Any, *arguments: Any, **options: Any) -> Any:
        counts = masks.counts.masked_fill(masks.counts > MAX_KEPT, 0)
        return tolists(masks._replace(counts=counts), *arguments, **options)

    mask_class.tolists = bounded_lists


def accept_any_request(llm: Any) -> None:
    """Hide `return_sampling_mask` from the part of an `AsyncLLM` that checks requests."""
    config = copy.copy(llm.input_processor.model_config)
    config.return_sampling_mask = False
    llm.input_processor.model_config = config
