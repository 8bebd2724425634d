"""The bytes that training needs on each device, from shapes alone. Importing this needs no JAX."""

import math
from collections.abc import Iterable

from bridge.architecture import Architecture
from bridge.errors import UserError, suggestion
from bridge.names import HEAD, Parameter, adapter_table, parameter_table, value_head
from trainer_jax.algorithms import AlgorithmSettings
from trainer_jax.mesh import MeshShape
from trainer_jax.settings import LoraSettings, TrainerSettings

# Logits exist for this many of a device's tokens at a time.
HEAD_CHUNK = 256
GIB = 2**30
# In GiB, for what JAX sees as one device.
ACCELERATORS = {
    "l4": 22,
    "rtx4090": 24,
    "l40s": 44,
    "a100-40": 40,
    "a100": 80,
    "h100": 79,
    "h200": 140,
    "b200": 179,
    "v4": 32,
    "v5e": 16,
    "v5p": 95,
    "v6e": 32,
}
ADVICE = (
    'Lower trainer.tokens_per_microbatch or rollout.max_total_tokens, set trainer.remat = "full" or '
    "trainer.offload_optimizer, raise trainer.mesh.context or the number of devices, or set lora.rank."
)


def capacity_of(accelerator: str) -> int:
    name = accelerator.lower().removeprefix("tpu-").removesuffix("-80")
    if name not in ACCELERATORS:
        raise UserError(f"{accelerator} is not one of {', '.join(ACCELERATORS)}.{suggestion(name, ACCELERATORS)}")
    return ACCELERATORS[name] * GIB


def _values(table: Iterable[Parameter], mesh: MeshShape) -> int:
    return sum(math.prod(row.shape) // mesh.parts(*row.axes) for row in table)


def _activations(model: Architecture, mesh: MeshShape, width: int, remat: str, itemsize: int) -> dict[str, int]:
    """An estimate of what one micro-batch of `width` tokens takes at the peak of its backward pass."""
    tokens, heads = width // mesh.context, model.num_attention_heads // mesh.tensor
    queries, keys = heads * model.head_dim, model.num_key_value_heads * model.head_dim // mesh.tensor
    mlp, vocabulary = model.intermediate_size // mesh.tensor, model.vocab_size // mesh.tensor
    products = tokens * itemsize * (queries + 2 * keys + 2 * mlp + model.hidden_size)
    scores = tokens * width * heads * 4
    whole_layer = 3 * products + tokens * model.hidden_size * 4 * 6 + 2 * scores
    kept = {"full": 0, "matmuls": products, "none": whole_layer}[remat] + tokens * model.hidden_size * itemsize
    layer_weights = model.hidden_size * (2 * queries + 2 * keys + 3 * mlp) * (itemsize + 4)
    head = vocabulary * (model.hidden_size * (itemsize + 4) + min(HEAD_CHUNK, tokens) * 4 * 3)
    return {
        "activations kept for the backward pass": kept * model.num_hidden_layers,
        "the layer or the head at work": max(whole_layer + scores + layer_weights, head) + tokens * width,
    }


def device_bytes(
    model: Architecture,
    mesh: MeshShape,
    settings: TrainerSettings,
    algorithm: AlgorithmSettings,
    lora: LoraSettings,
    width: int,
    itemsize: int = 2,
) -> dict[str, int]:
    """By what they are for. `itemsize` is that of the compute dtype."""
    whole = parameter_table(model)
    policy = adapter_table(model, lora.rank, lora.targets) if lora.rank else whole
    has_critic = algorithm.filled().advantage == "gae"
    critic = [*(row for row in policy if row.pattern != HEAD), value_head(model)] if has_critic else []
    learning, largest = _values([*policy, *critic], mesh), max(_values([row], mesh) for row in policy)
    return {
        "frozen weights": 2 * _values(whole, mesh) if lora.rank or algorithm.kl_weight else 0,
        "master weights": 4 * learning,
        "optimizer state": 8 * (largest if settings.offload_optimizer else learning),
        # The sum so far, and one micro-batch's. Policy and critic take turns.
        "gradients": 2 * 4 * _values(policy, mesh),
        **_activations(model, mesh, width, settings.remat, itemsize),
    }
