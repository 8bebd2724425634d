"""Plans the memory that training needs on each device, from shapes alone. Importing this needs no JAX."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from bridge.errors import UserError, suggestion
from bridge.models.architecture import Architecture
from bridge.models.layer_kind import Workload
from bridge.models.layers import LayerSpec
from bridge.models.names import (
    HEAD,
    Parameter,
    adapter_parameters,
    model_parameters,
    multi_token_parameters,
    value_head,
)
from trainer_jax.engine.update_rules import update_rule
from trainer_jax.kernels.block_sizes import head_chunk, query_block
from trainer_jax.packing import padded_set_size, row_widths
from trainer_jax.parallel.mesh import LEAST_WIDTH, MeshShape
from trainer_jax.parallel.stages import Stage, divide_layers
from trainer_jax.settings import LoraSettings, TrainerSettings

GIB = 2**30
# The memory in GiB of what JAX sees as one device.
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
# JAX takes this share of a GPU, unless XLA_CLIENT_MEM_FRACTION gives another.
GPU_SHARE = 0.75
# A trainer that is alone on a GPU takes up to this share. It leaves at least these bytes to CUDA and NCCL.
LONE_SHARE = 0.92
OUTSIDE_JAX = 4 * GIB
# Activations must fit this many times over, since they are only estimated and memory gets fragmented.
MARGIN = 1.3
# Unrolling the layers takes about four times as long to compile, so it is not done for fewer tokens on a device.
UNROLLED_TOKENS = 8192
ITEMSIZE = {"bfloat16": 2, "float32": 4}
ADVICE = (
    'Lower trainer.tokens_per_microbatch or rollout.max_total_tokens, set trainer.remat = "full" or '
    "trainer.offload_optimizer, raise trainer.mesh.context or the number of devices, or set lora.rank."
)


def capacity_of(accelerator: str) -> int:
    """Return the bytes of memory that one such accelerator has."""
    name = accelerator.lower().removeprefix("tpu-").removesuffix("-80")
    if name not in ACCELERATORS:
        raise UserError(f"{accelerator} is not one of {', '.join(ACCELERATORS)}.{suggestion(name, ACCELERATORS)}")
    return ACCELERATORS[name] * GIB


def platform_of(accelerator: str) -> str:
    return "tpu" if accelerator.lower().startswith(("tpu-", "v")) else "gpu"


def lone_share(memory: int) -> float:
    """Return the share that a trainer takes of a GPU with these bytes, if no other process uses it."""
    return max(GPU_SHARE, min(LONE_SHARE, math.floor(100 * (1 - OUTSIDE_JAX / memory)) / 100))


def usual_capacity(accelerator: str) -> int:
    """Return the bytes of one such accelerator that a trainer takes by default, if it is alone on it."""
    capacity = capacity_of(accelerator)
    return int(capacity * lone_share(capacity)) if platform_of(accelerator) == "gpu" else capacity


def _values(parameters: Iterable[Parameter], mesh: MeshShape) -> int:
    """Count the values of these parameters that each device holds."""
    return sum(math.prod(parameter.shape) // mesh.parts(*parameter.axes) for parameter in parameters)


class ExtraState(NamedTuple):
    """What an algorithm keeps on the devices besides the policy and its optimizer."""

    critic: bool = False
    reference: bool = False
    """A frozen copy of the initial model, for a KL penalty."""
    several_updates: bool = False
    """A step makes more than one update, so the published weights stay in memory beside its activations."""


def state_memory(
    model: Architecture,
    mesh: MeshShape,
    settings: TrainerSettings,
    lora: LoraSettings,
    extra: ExtraState,
    dtype: str = "bfloat16",
    frozen_dtype: str | None = None,
) -> dict[str, int]:
    """Count the bytes on each device that do not depend on the micro-batch, keyed by what they are for.

    `dtype` is that of the published weights. Frozen weights have it too, unless `frozen_dtype` is given. With a
    pipeline, these are the bytes of the stage that has the most.
    """
    base = model_parameters(model.policy)
    policy = adapter_parameters(model, lora.rank, lora.targets) if lora.rank else base
    critic = []
    if extra.critic:
        critic = [*(parameter for parameter in policy if parameter.pattern != HEAD), value_head(model)]
    policy = [*policy, *multi_token_parameters(model)]
    tied = model.tie_word_embeddings

    def of_stage(stage: Stage) -> dict[str, int]:
        # The last stage's copy of a tied embedding has a gradient, but is neither updated nor published from there.
        own_policy, with_copy = stage.parameters(policy), stage.parameters(policy, tied)
        own_critic = stage.parameters(critic)
        updated = [*own_policy, *own_critic]
        moments = [len(update_rule(settings, each).method.moments) * _values([each], mesh) for each in updated]
        frozen = _values(stage.parameters(base, tied), mesh) if lora.rank or extra.reference else 0
        # Publishing keeps a copy from a step's first update on. With one update, the activations are gone by then.
        published = _values(own_policy, mesh) if extra.several_updates else 0
        return {
            "frozen weights": ITEMSIZE[frozen_dtype or dtype] * frozen,
            "published weights": ITEMSIZE[dtype] * published,
            "master weights": 4 * _values([*with_copy, *own_critic], mesh),
            # Offloading leaves one parameter's moments on the device at a time.
            "optimizer state": 4 * (max(moments, default=0) if settings.offload_optimizer else sum(moments)),
            # The sum so far, and one micro-batch's. The policy's and the critic's never exist at the same time.
            "gradients": 2 * 4 * _values(with_copy, mesh),
        }

    return _fullest(map(of_stage, divide_layers(model, mesh.pipeline)))


def _fullest(by_stage: Iterable[dict[str, int]]) -> dict[str, int]:
    return max(by_stage, key=lambda needs: sum(needs.values()))


class Budget(NamedTuple):
    """Chooses the width of rows and the rematerialisation that fit in memory, where the settings leave them open."""

    model: Architecture
    mesh: MeshShape
    settings: TrainerSettings
    room: int
    """The bytes that the state leaves free on each device."""
    platform: str
    fused: bool
    """Whether attention has a kernel."""
    compute: str = "bfloat16"
    """The dtype of activations. On a CPU they take four bytes whatever this says."""
    top_k: int = 0
    """The most tokens that the sampler keeps at top-p or top-k, or 0 if it keeps all."""
    dense_mask: bool = False
    """Whether the attention kernel stores its whole mask, as the one that a TPU falls back on does."""
    scratch_arrays: int = 0
    """How many arrays of the queries' size the attention kernel needs while it runs."""

    def activations(self, width: int, remat: str) -> dict[str, int]:
        """Estimate the bytes that a micro-batch with rows of `width` tokens takes at the peak of its backward pass.

        With a pipeline, these are the bytes of the stage that has the most, with all its micro-batches in flight.
        """
        return self._activations(width, remat, self._unrolls(width, remat))

    def _activations(self, width: int, remat: str, unrolled: bool) -> dict[str, int]:
        stages = divide_layers(self.model, self.mesh.pipeline)
        return _fullest(self._stage_activations(stage, width, remat, unrolled) for stage in stages)

    def _stage_activations(self, stage: Stage, width: int, remat: str, unrolled: bool) -> dict[str, int]:
        work = self._workload(width)
        hidden_states = work.tokens * work.hidden_size * work.itemsize
        # A multi-token layer comes after the others, on the last stage.
        layers = self.model.all_layers[stage.layers.start : None if stage.is_last else stage.layers.stop]
        kept = 2 * hidden_states if self.mesh.pipeline > 1 else 0  # The stage's input and output.
        peak = 0
        for layer, count in Counter(layers).items():
            kept_by_layer, at_work = _layer_bytes(layer, work, remat, self.scratch_arrays)
            kept += count * kept_by_layer
            peak = max(peak, at_work)
        kept *= stage.later + 1
        if unrolled:  # The layers' weights are cast only once.
            kept += work.itemsize * _values((each for each in model_parameters(self.model) if each.layers), self.mesh)
        if stage.is_last:
            if self.model.multi_token:  # Its two inputs, their norms, the joined pair and its output.
                kept += 7 * hidden_states
            vocabulary = self.model.vocab_size // self.mesh.tensor
            head_and_gradient = vocabulary * work.hidden_size * (work.itemsize + 4)
            logits_and_gradient = vocabulary * head_chunk(work.tokens) * 4 * 2
            kept_sets, sets_in_head = self._top_k_bytes(work.tokens, vocabulary)
            kept += kept_sets
            peak = max(peak, head_and_gradient + logits_and_gradient + sets_in_head)
        return {
            "activations kept for the backward pass": kept,
            "the layer or the head at work": peak + self._mask_bytes(width, work),
        }

    def _top_k_bytes(self, tokens: int, vocabulary: int) -> tuple[int, int]:
        """Return the bytes of this micro-batch's and the next one's sets of kept tokens, and what the head adds."""
        if not self.top_k:
            return 0, 0
        one_set = 4 * padded_set_size(self.top_k)
        # The head copies the sets and makes a mask of one chunk's. That takes an index for each of the mask's 4 axes.
        in_head = tokens * one_set + head_chunk(tokens) * (vocabulary + 4 * one_set)
        return 2 * tokens * one_set, in_head

    def _workload(self, width: int) -> Workload:
        tokens = width // self.mesh.context
        return Workload(
            tokens=tokens,
            hidden_size=self.model.hidden_size,
            itemsize=4 if self.platform == "cpu" else ITEMSIZE[self.compute],
            tensor_devices=self.mesh.tensor,
            expert_devices=self.mesh.expert,
            scores_per_head=0 if self.fused else query_block(tokens, width) * width,
            ragged_products=self.platform == "tpu" or (self.platform == "gpu" and self.settings.grouped_experts),
            context_devices=self.mesh.context,
        )

    def _mask_bytes(self, width: int, work: Workload) -> int:
        if not self.fused:
            return work.scores_per_head
        if self.dense_mask:  # Splash attention stores it as 32-bit numbers, in three orders.
            return work.tokens * width * 4 * 3
        # A TPU's kernel reads up to two numbers for each query and three for each key, each repeated in 128 lanes.
        return (2 * work.tokens + 3 * width) * 128 * 4 if self.platform == "tpu" else 0

    def _fits(self, width: int, remat: str) -> bool:
        return sum(self.activations(width, remat).values()) * MARGIN <= self.room

    def unrolls(self, width: int) -> bool:
        """Say whether the loop over layers is unrolled. A loop must copy each product that it keeps into a stack."""
        return self._unrolls(width, self.remat(width))

    def _unrolls(self, width: int, remat: str) -> bool:
        if self.platform != "gpu" or remat != "matmuls" or width // self.mesh.context < UNROLLED_TOKENS:
            return False
        if self.mesh.parts("embed") > 1:  # Only a loop keeps XLA from holding every layer's gathered weights.
            return False
        if self.mesh.pipeline > 1:
            return False
        # Experts, recurrences and plain attention have loops of their own, which would be compiled for each layer.
        is_attention = all(layer.mixer.kernel_spec(layer.window) for layer in self.model.layers)
        if self.model.experts or not (is_attention and self.fused):
            return False
        return sum(self._activations(width, remat, unrolled=True).values()) * MARGIN <= self.room

    def remat(self, width: int) -> str:
        """Choose what the backward pass computes again, for rows of `width` tokens."""
        if self.settings.remat == "auto":
            # It never chooses "none": what that keeps besides the products is cheaper to compute again than to store.
            # Plain attention computes its scores again even if its output is kept.
            levels = ("matmuls", "attention") if self.fused else ("matmuls",)
            return next((level for level in levels if self._fits(width, level)), "full")
        if self.settings.remat == "none" and self.model.experts:
            return "matmuls"  # "none" would keep every layer's gathered experts.
        return self.settings.remat

    def width(self) -> int:
        """Choose the usual width of a row, in tokens."""
        if self.settings.tokens_per_microbatch:
            return self.settings.tokens_per_microbatch
        if not self.fused:  # Plain attention's work grows with the square of the width.
            return LEAST_WIDTH
        if self.platform == "cpu":
            # A wider row mostly adds padding there, but a micro-batch passes over all experts whatever its width.
            sparsity = experts.count // experts.per_token if (experts := self.model.experts) else 1
            widths = [multiple * LEAST_WIDTH for multiple in (4, 2) if multiple <= sparsity]
            modest = LEAST_WIDTH
        else:  # With a context axis, each device gets as many tokens as it would of whole rows.
            widths = [multiple * LEAST_WIDTH * self.mesh.context for multiple in (16, 8, 4, 2, 1)]
            modest = 4 * LEAST_WIDTH * self.mesh.context
        # Keeping the products saves more time than widening the rows, so that is decided first, at a modest width.
        remat = self.remat(modest)
        return next((width for width in widths if self._fits(width, remat)), LEAST_WIDTH)

    def widest(self) -> int:
        """Return how wide a row may grow so that a group can share a long prompt. A width that the user set is kept."""
        width = self.width()
        while not self.settings.tokens_per_microbatch and self._fits(2 * width, self.remat(2 * width)):
            width *= 2
        return width

    def holds(self, width: int) -> bool:
        """Say whether a row of `width` tokens fits by the estimate alone, without the margin."""
        return sum(self.activations(width, self.remat(width)).values()) <= self.room

    def widths(self, longest: int, prompt: int | None = None) -> list[int]:
        """List the widths that rows can have and that fit, given the tokens of the longest sample and prompt."""
        possible = row_widths(self.width(), self.mesh.context, self.widest(), longest, prompt)
        return [width for width in possible if self.holds(width)]


def _layer_bytes(layer: LayerSpec, work: Workload, remat: str, scratch_arrays: int) -> tuple[int, int]:
    """Estimate what a layer keeps until the backward pass, and what it needs while its backward pass runs."""
    parts = [part.footprint(work) for part in layer.parts]
    products = sum(part.products for part in parts)
    if layer.output_norms:  # These need the last products of the mixer and of the MLP, which otherwise are not kept.
        products += 2 * work.tokens * work.hidden_size * work.itemsize
    # The norms work in float32, and elementwise operations make about two more arrays for each product.
    norms = 6 * work.tokens * work.hidden_size * 4
    all_activations = 3 * products + norms + sum(part.other_activations for part in parts)
    layer_input = work.tokens * work.hidden_size * work.itemsize
    if layer.per_layer_embedding:  # The embedding, its two sources and its gradient.
        layer_input += 4 * work.tokens * layer.per_layer_embedding.size * work.itemsize
    attended = in_attention = 0
    if spec := layer.mixer.kernel_spec(layer.window):  # Each head's output, and the logarithm of its softmax's sum.
        attended = work.tokens * spec.query_heads // work.tensor_devices * (spec.value_width * work.itemsize + 4)
        queries = spec.query_heads // work.tensor_devices * max(spec.key_width, spec.value_width)
        in_attention = scratch_arrays * work.tokens * queries * work.itemsize
        if work.context_devices > 1:  # The whole row's keys and values, and their gradients.
            features = spec.key_heads // work.tensor_devices * (spec.key_width + spec.value_width)
            in_attention += 2 * work.context_devices * work.tokens * features * work.itemsize
    kept = layer_input + {"full": 0, "attention": attended, "matmuls": products, "none": all_activations}[remat]
    return kept, all_activations + in_attention + sum(part.temporary for part in parts)
