"""Estimates the least memory that a server or the trainer needs on each of its GPUs. This imports no JAX or vLLM."""

import math
from contextlib import suppress
from typing import NamedTuple

from bridge.errors import UserError
from bridge.hf import mxfp4
from bridge.hf.fp8 import quantized_parameters
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import Architecture, fp8_block, is_mxfp4, read_architecture
from bridge.models.latent_attention import LatentAttention
from bridge.models.layers import LayerSpec
from bridge.models.multi_token import with_multi_token
from bridge.models.names import Parameter, adapter_parameters, is_of_multi_token, model_parameters, tensor_shapes
from rollout.server.gpu.dtypes import is_float32
from rollout.server.gpu.memory import MIN_SEQUENCES, TOKENS_PER_SEQUENCE, sampling_bytes, update_bytes
from rollout.server.settings import FrozenModel, ServerGroup
from tandem.config import RunConfig
from tandem.inputs.lengths import longest_sample
from tandem.inputs.origin import open_origin
from trainer_jax.engine.memory import GIB
from trainer_jax.engine.mesh_choice import Hardware, Job, choose_mesh

# The length that is assumed for a prompt, where no setting bounds the length of a sample.
PROMPT_TOKENS = 1024
# For vLLM's CUDA graphs and the workspaces of its kernels.
WORKSPACE = GIB
# The limit on a batch's tokens, in a server that is short of memory.
BATCH_TOKENS = MIN_SEQUENCES * TOKENS_PER_SEQUENCE


class ServerNeeds(NamedTuple):
    """The bytes that a server needs on each of its GPUs."""

    weights: int
    cache: int
    """The KV cache of one sequence of the greatest length."""
    work: int
    """Activations, logits and workspaces."""
    update: int
    """What a weight update needs. This lies outside vLLM's share, which the cache fills."""


def _assumed_length(config: RunConfig, model: Architecture) -> int:
    """Return the length in tokens of the longest sample to leave room for.

    The prompts are not known yet. Reading them imports the user's plugins, and JAX's share must be set before that.
    """
    longest = longest_sample(config) or PROMPT_TOKENS + config.rollout.max_new_tokens
    return min(longest, model.max_position_embeddings)


def training_job(config: RunConfig, model: Architecture, longest: int) -> Job:
    """Collect what the trainer's mesh and memory depend on, for samples of up to `longest` tokens."""
    extra = config.algorithm.filled().extra_state
    return Job(model, config.trainer, config.lora, extra, config.weights.dtype, longest, config.truncation.top_k)


def trainer_needs(config: RunConfig, gpus: int, memory: int = 0) -> dict[str, int]:
    """Return the trainer's bytes by purpose: its state, and the activations of a packed row with the longest sample.

    They are for the mesh that it chooses if it gets `memory` bytes of each of this host's `gpus`.
    """
    folder = open_origin(config, with_weights=False).folder
    model = read_architecture(with_multi_token(folder.config, bool(config.algorithm.mtp_weight)))
    job = training_job(config, model, _assumed_length(config, model))
    hosts = config.trainer.hosts.count
    mesh = choose_mesh(job, Hardware("gpu", gpus * hosts, memory, hosts, use_all=hosts > 1)).shape
    needs = job.least_memory(mesh, "gpu")
    return {"weights and optimizer": needs.state, f"a row of {job.least_width} tokens": needs.activations}


def model_of(config: RunConfig, group: ServerGroup) -> ModelFolder:
    """Return the model that the group's servers load, without its weights."""
    if isinstance(group, FrozenModel):
        return ModelFolder(str(group.path), with_weights=False)
    return open_origin(config, with_weights=False).folder


def server_needs(config: RunConfig, group: ServerGroup, updates: bool) -> ServerNeeds:
    """Estimate the needs of one server of `group`. `updates` says whether the policy's servers will get new weights."""
    frozen = isinstance(group, FrozenModel)
    folder = model_of(config, group)
    try:
        model = read_architecture(with_multi_token(folder.config, bool(group.speculative_tokens)))
    except UserError:
        if not isinstance(group, FrozenModel):
            raise
        return _needs_by_file_size(ModelFolder(str(group.path)), group)
    arguments = group.engine_args
    itemsize = 4 if is_float32(arguments) else 2
    in_fp8 = group.quantization or arguments.get("quantization") or fp8_block(folder.config)
    fp8_parameters: list[Parameter] = []
    with suppress(UserError):  # No matrix divides into FP8 blocks. The server reports that, if it matters.
        fp8_parameters = quantized_parameters(model) if in_fp8 else []
    sizes = {
        parameter: _values_per_gpu(parameter, model, group) * (1 if parameter in fp8_parameters else itemsize)
        for parameter in model_parameters(model)
    }
    if is_mxfp4(folder.config) and (frozen or not updates):  # A server that is sent weights unpacks the experts.
        packed = [parameter for parameter in sizes if {"expert_embed", "expert_mlp"} <= set(parameter.axes)]
        sizes |= {each: int(_values_per_gpu(each, model, group) * mxfp4.BYTES_PER_VALUE) for each in packed}
    adapter = adapter_parameters(model.policy, group.max_lora_rank) if group.max_lora_rank else []

    # The first and the last stage of a pipeline have one matrix of the vocabulary's size each.
    stages = arguments.get("pipeline_parallel_size", 1)
    layers = math.ceil(model.num_hidden_layers / stages)
    in_layers = sum(size for parameter, size in sizes.items() if parameter.layers)
    in_layers += itemsize * sum(math.prod(parameter.shape) for parameter in adapter)
    outside = [size for parameter, size in sizes.items() if not parameter.layers]
    weights = in_layers * layers // model.num_hidden_layers + (sum(outside) if stages == 1 else max(outside))
    weights = max(weights - int(arguments.get("cpu_offload_gb", 0) * GIB), 0)

    tokens = group.max_model_len or _assumed_length(config, model)
    cache_itemsize = 1 if str(arguments.get("kv_cache_dtype")).startswith("fp8") else itemsize
    caches = sum(_cache_bytes(layer, tokens, group, cache_itemsize) for layer in model.all_layers)
    cache = arguments.get("kv_cache_memory_bytes") or caches * layers // model.num_hidden_layers

    per_token = 4 * model.hidden_size + 3 * (model.intermediate_size or 0) // group.tensor_parallel_size
    activations = (BATCH_TOKENS * per_token + _expanded_latents(model, tokens, group)) * itemsize
    work = WORKSPACE + activations + sampling_bytes(MIN_SEQUENCES, model.vocab_size)
    reloads = updates and not frozen and not adapter
    return ServerNeeds(weights, cache, work, update_bytes(_bytes_by_tensor(sizes)) if reloads else 0)


def _cache_bytes(layer: LayerSpec, tokens: int, group: ServerGroup, itemsize: int) -> int:
    """Return what each GPU caches in one layer for a sequence of `tokens`."""
    if layer.window:
        # vLLM frees what has left the window only when a batch has finished, and two batches run at a time.
        batch = group.engine_args.get("max_num_batched_tokens") or BATCH_TOKENS
        tokens = min(tokens, layer.window + 2 * batch)
    return layer.mixer.cache_bytes(tokens, group.tensor_parallel_size, itemsize)


def _expanded_latents(model: Architecture, tokens: int, group: ServerGroup) -> int:
    """Count the keys' and values' features into which vLLM expands cached latents at a time, to continue a prompt."""
    mixer = next((layer.mixer for layer in model.layers if isinstance(layer.mixer, LatentAttention)), None)
    if mixer is None:
        return 0
    heads = mixer.num_attention_heads // group.tensor_parallel_size
    return min(8 * tokens, 2**16) * heads * (mixer.qk_nope_head_dim + mixer.v_head_dim)


def _values_per_gpu(parameter: Parameter, model: Architecture, group: ServerGroup) -> int:
    """Return how many of a parameter's values each GPU of a pipeline stage holds."""
    tensor = group.tensor_parallel_size
    parts = dict.fromkeys(("vocab", "heads", "mlp", "fused_mlp", "shared_mlp"), tensor)
    if "kv_heads" in parameter.axes:  # With fewer heads than GPUs, several GPUs hold the same head.
        layer = model.all_layers[-1 if is_of_multi_token(parameter.name) else parameter.layers[0]]
        _, heads = layer.mixer.divisible_sizes()["kv_heads"]
        parts["kv_heads"] = min(tensor, heads)
    # vLLM spreads experts over the data ranks too.
    parts["experts"] = group.gpus_per_server // group.engine_args.get("pipeline_parallel_size", 1)
    return math.prod(parameter.shape) // math.prod(parts.get(axis, 1) for axis in parameter.axes)


def _bytes_by_tensor(sizes: dict[Parameter, int]) -> dict[str, int]:
    """Divide each parameter's bytes among its HuggingFace tensors."""
    tensors: dict[str, int] = {}
    for parameter, size in sizes.items():
        names = tensor_shapes([parameter])
        tensors |= dict.fromkeys(names, size // len(names))
    return tensors


def _needs_by_file_size(folder: ModelFolder, group: ServerGroup) -> ServerNeeds:
    """Estimate from its files a frozen model that only vLLM knows. Its cache is guessed as a tenth of its weights."""
    stored = sum(file.stat().st_size for file in folder.path.glob("*.safetensors"))
    weights = stored // (group.tensor_parallel_size * group.engine_args.get("pipeline_parallel_size", 1))
    return ServerNeeds(weights, weights // 10, 2 * WORKSPACE, 0)
