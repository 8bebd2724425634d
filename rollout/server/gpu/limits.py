"""Chooses vLLM's share of a GPU and its batch limits, where the user has not."""

import math
from typing import Any

from vllm import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from bridge.errors import UserError
from bridge.hf import mxfp4
from bridge.hf.model_folder import ModelFolder
from bridge.hf.tensor_names import architecture_of
from bridge.models.architecture import Architecture
from rollout.server.gpu.dtypes import is_float32
from rollout.server.gpu.memory import CONTEXT_BYTES, MIN_SEQUENCES, TOKENS_PER_SEQUENCE, sampling_bytes, update_bytes

# vLLM looks up a GPU's batch limits by the usage context. AsyncLLM's default context would allow only 128 sequences.
GPU_USAGE = UsageContext.LLM_CLASS
# Sampling may take this share of the memory that the weights leave free.
SAMPLING_SHARE = 1 / 4
# The recurrent states of a full batch may take this share of it. A batch may still have this many sequences.
STATE_SHARE = 1 / 2
MIN_RECURRENT_SEQUENCES = 16
# The bounds of a derived gpu_memory_utilization. The upper one is vLLM's default where it cannot measure its needs.
MIN_SHARE = 0.5
MAX_SHARE = 0.92
_BATCH_ARGUMENTS = {"max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill"}


def memory_limits(model: ModelFolder, arguments: dict[str, Any], reloads: bool) -> dict[str, Any]:
    """Return the engine arguments to add on a GPU. `reloads` says that the server will load whole new versions."""
    share = arguments.get("gpu_memory_utilization")
    cache = arguments.get("kv_cache_memory_bytes") or 0
    derives_share = reloads and not (share or cache)  # A cache of a given size does not grow to fill the share.
    try:
        total = current_platform.get_device_total_memory()
    except Exception:  # Each platform fails in its own way, and vLLM also continues without knowing the total.
        return {"gpu_memory_utilization": MAX_SHARE} if derives_share else {}
    try:
        tensors = _tensor_bytes(model, arguments)
    except UserError:
        if reloads:
            raise
        return {}  # A frozen model may be in a format that only vLLM reads.
    limits: dict[str, Any] = {}
    if derives_share:
        room = update_bytes(tensors) + CONTEXT_BYTES
        share = limits["gpu_memory_utilization"] = min(max(1 - room / total, MIN_SHARE), MAX_SHARE)
    weights = sum(tensors.values()) / arguments.get("pipeline_parallel_size", 1)
    free = (share or MAX_SHARE) * total - weights - cache
    architecture = architecture_of(model.config)
    if not arguments.keys() & _BATCH_ARGUMENTS:
        limits |= _batch_limits(free, architecture.vocab_size if architecture else model.config.get("vocab_size"))
    if architecture and "max_num_seqs" not in arguments:
        limits |= _state_limit(cache or free, architecture, arguments | limits)
    return limits


def _vllm_limits() -> tuple[int, int]:
    """Return how many tokens and sequences vLLM allows in a batch on this GPU by default."""
    tokens, sequences = AsyncEngineArgs.get_batch_defaults(1)
    return tokens[GPU_USAGE], sequences[GPU_USAGE]


def _batch_limits(free: float, vocabulary: int | None) -> dict[str, int]:
    """Lower vLLM's limits if such a batch would leave too little of the `free` bytes for the cache."""
    if not vocabulary:
        return {}
    affordable = max(free * SAMPLING_SHARE / sampling_bytes(1, vocabulary), MIN_SEQUENCES)
    sequences = 2 ** int(math.log2(affordable))
    default_tokens, default_sequences = _vllm_limits()
    if sequences >= default_sequences:
        return {}
    return {"max_num_seqs": sequences, "max_num_batched_tokens": min(TOKENS_PER_SEQUENCE * sequences, default_tokens)}


def _state_limit(room: float, model: Architecture, arguments: dict[str, Any]) -> dict[str, int]:
    """Limit a batch to the sequences whose recurrent states fit into `room` bytes.

    vLLM refuses to start a hybrid model whose cache has fewer blocks than a batch has sequences.
    """
    itemsize = 4 if is_float32(arguments) else 2
    # Only a recurrent layer caches anything for a sequence of no tokens.
    state = sum(layer.mixer.cache_bytes(0, arguments["tensor_parallel_size"], itemsize) for layer in model.layers)
    if not state:
        return {}
    on_each_gpu = state / arguments.get("pipeline_parallel_size", 1)
    sequences = max(int(room * STATE_SHARE / on_each_gpu), MIN_RECURRENT_SEQUENCES)
    _, default_sequences = _vllm_limits()
    return {"max_num_seqs": sequences} if sequences < arguments.get("max_num_seqs", default_sequences) else {}


def _tensor_bytes(model: ModelFolder, arguments: dict[str, Any]) -> dict[str, int]:
    """Return the bytes of each tensor on one GPU."""
    float_bytes = 4 if is_float32(arguments) else 2
    sizes = {}
    for name, shape in model.shapes.items():
        ranks = arguments["tensor_parallel_size"]
        if ".experts." in name:  # vLLM spreads experts over the data-parallel ranks too.
            ranks *= arguments.get("data_parallel_size", 1)
        stored = model.stored[name]
        value_bytes = 1 if stored.dtype == "F8_E4M3" else float_bytes
        sizes[name] = int(math.prod(shape) * (mxfp4.BYTES_PER_VALUE if stored.packed else value_bytes)) // ranks
    return sizes
