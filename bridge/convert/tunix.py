"""Reads the checkpoints of Tunix's trainers, through a built-in mapping. It also reads their LoRA adapters."""

import logging
import math
import re
from collections.abc import Mapping

from bridge.convert.foreign import shapes_under
from bridge.convert.mapping import parse_axes
from bridge.convert.placement import Placement, expected_shapes, placed_tensors, targets_of
from bridge.convert.saved_arrays import SavedArrays
from bridge.errors import UserError, some_of
from bridge.hf.adapter import Adapter, peft_config
from bridge.hf.tensors import LazyTensors
from bridge.models.architecture import Architecture
from bridge.models.names import EMBEDDING, check_tensors

log = logging.getLogger(__name__)

# For each of the trainer's parameters, the name and the axes of Tunix's array. They are the same in every family.
TUNIX_ARRAYS = {
    "embedding.weight": ("embedder.input_embedding", "vocab embed"),
    "layers.attention_norm.weight": ("layers.{layer}.input_layernorm.w", "embed"),
    "layers.query.weight": ("layers.{layer}.attn.q_proj.w", "embed heads head_dim"),
    "layers.query.bias": ("layers.{layer}.attn.q_bias", "(heads head_dim)"),
    "layers.query_norm.weight": ("layers.{layer}.attn.q_norm.w", "head_dim"),
    "layers.key.weight": ("layers.{layer}.attn.k_proj.w", "embed kv_heads head_dim"),
    "layers.key.bias": ("layers.{layer}.attn.k_bias", "(kv_heads head_dim)"),
    "layers.key_norm.weight": ("layers.{layer}.attn.k_norm.w", "head_dim"),
    "layers.value.weight": ("layers.{layer}.attn.v_proj.w", "embed kv_heads head_dim"),
    "layers.value.bias": ("layers.{layer}.attn.v_bias", "(kv_heads head_dim)"),
    "layers.output.weight": ("layers.{layer}.attn.o_proj.w", "heads head_dim embed"),
    "layers.mlp_norm.weight": ("layers.{layer}.post_attention_layernorm.w", "embed"),
    "layers.gate.weight": ("layers.{layer}.mlp.gate_proj.kernel", "embed mlp"),
    "layers.up.weight": ("layers.{layer}.mlp.up_proj.kernel", "embed mlp"),
    "layers.down.weight": ("layers.{layer}.mlp.down_proj.kernel", "mlp embed"),
    "layers.router.weight": ("layers.{layer}.mlp.router.kernel", "embed experts"),
    "layers.experts.gate.weight": ("layers.{layer}.mlp.gate_proj", "experts embed mlp"),
    "layers.experts.up.weight": ("layers.{layer}.mlp.up_proj", "experts embed mlp"),
    "layers.experts.down.weight": ("layers.{layer}.mlp.down_proj", "experts mlp embed"),
    "final_norm.weight": ("final_norm.w", "embed"),
    "head.weight": ("lm_head.w", "embed vocab"),
}
LORA_A, LORA_B = "_lora_a", "_lora_b"  # What qwix appends to a matrix's name.
# For these families, Tunix 0.1.7 uses this value and ignores the one in the config.
FIXED_ROPE_THETA = {"llama": 1e6, "qwen3": 1e6, "qwen3_moe": 1e6}
# The names that only Tunix gives: its embedding's, and those of its adapters.
_TELLING_NAME = re.compile(
    r"(.+\.)?(embedder\.input_embedding|(layers\.\d+\.(attn\.\w+\.w|mlp\.\w+\.kernel)|lm_head\.w)_lora_[ab])"
)


def find_wrapper(saved: SavedArrays) -> str | None:
    """Return the keys that precede Tunix's names in `saved`, or None if it does not use Tunix's names."""
    matches = [match for name in saved.shapes if (match := _TELLING_NAME.fullmatch(name))]
    has_adapter = any(match[3] for match in matches)
    has_attention = any(name.endswith("layers.0.attn.q_proj.w") for name in saved.shapes)
    if not (matches and (has_adapter or has_attention)):
        return None
    wrappers = list(dict.fromkeys(match[1] or "" for match in matches))
    saved.check_one_copy(wrappers)
    return wrappers[0]


def warn_of_ignored_config(model_type: str, model: Architecture) -> None:
    """Warn of config fields that Tunix 0.1.7 ignores. It is no error, since a checkpoint does not name its version."""
    if model.experts and not model.experts.normalise:
        log.warning(
            "Tunix 0.1.7 always normalises the gates of the experts, but this model's config has norm_topk_prob false. "
            "The export keeps the config's, so its logits will differ from that Tunix's. To match them, set it to true."
        )
    rope = next(layer.rope for layer in model.layers if layer.rope)
    theta = FIXED_ROPE_THETA.get(model_type, rope.rope_theta)
    if (rope.rope_type, rope.rope_theta) != ("default", theta):
        log.warning(
            f"Tunix 0.1.7 runs this model with rope_theta {theta:.0f} and no RoPE scaling, but its config has "
            f"{rope.rope_theta:.0f} and {rope.rope_type} RoPE. The export keeps the config's, so its logits will "
            "differ from that Tunix's. To match them, edit the config."
        )


def _model_placements(model: Architecture) -> dict[str, Placement]:
    targets = targets_of(model)
    unknown = [next(iter(target.parameter.tensors)) for target in targets if target.parameter.name not in TUNIX_ARRAYS]
    if unknown:
        raise UserError(f"The config of --model has tensors that no model of Tunix has: {some_of(unknown)}.")
    placements = {}
    for target in targets:
        pattern, axes = TUNIX_ARRAYS[target.parameter.name]
        for tensor, index in target.parameter.tensors.items():
            placements[tensor] = target.place(pattern, parse_axes(axes), index)
    return placements


def _module_of(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def _factor_placements(matrices: Mapping[str, Placement], rank: int) -> dict[str, Placement]:
    """Place the two LoRA factors of each of `matrices`, under PEFT's names."""
    factors = {}
    rank_axis = ("rank",)
    for tensor, matrix in matrices.items():
        module = f"base_model.model.{_module_of(tensor)}"
        outputs, inputs = matrix.tensor_axes
        stored_inputs, stored_outputs = matrix.array_axes[: len(inputs)], matrix.array_axes[len(inputs) :]
        sizes = {**matrix.sizes, "rank": rank}
        factors[f"{module}.lora_A.weight"] = Placement(
            matrix.array + LORA_A, (*stored_inputs, rank_axis), (rank_axis, inputs), sizes, {}
        )
        factors[f"{module}.lora_B.weight"] = Placement(
            matrix.array + LORA_B, (rank_axis, *stored_outputs), (outputs, rank_axis), sizes, {}
        )
    return factors


class TunixParameters:
    """The arrays under `wrapper` in a Tunix checkpoint, checked against the architecture `model`.

    They may be a model's `weights`, a LoRA adapter's `factors`, or both.
    """

    def __init__(self, saved: SavedArrays, wrapper: str, model: Architecture) -> None:
        self.path = saved.path
        self._saved = saved
        self._wrapper = wrapper
        shapes = shapes_under(saved, wrapper)
        weights = _model_placements(model)
        self._matrices = {
            tensor: placement
            for tensor, placement in weights.items()
            if len(placement.tensor_axes) == 2 and not placement.picks and tensor != EMBEDDING
        }
        self._adapted = {
            tensor: matrix
            for tensor, matrix in self._matrices.items()
            if matrix.array + LORA_A in shapes or matrix.array + LORA_B in shapes
        }
        ranks = {rank for matrix in self._adapted.values() for rank in shapes.get(matrix.array + LORA_A, ())[-1:]}
        if len(ranks) > 1:
            raise UserError(
                f"{self.path} has adapters of the ranks {sorted(ranks)}. Tandem converts those of one rank."
            )
        self.rank = max(ranks, default=0)
        self.factors = _factor_placements(self._adapted, self.rank)
        has_weights = any(placement.array in shapes for placement in weights.values())
        self.weights = weights if has_weights or not self.factors else {}
        check_tensors(str(self.path), shapes, expected_shapes(self.weights | self.factors, shapes))

    def adapter(self, base: str, alpha: float | None) -> Adapter:
        """Describe the checkpoint's adapter as PEFT does, for the model `base`."""
        if alpha is None:
            raise UserError(
                f"{self.path} holds a LoRA adapter of rank {self.rank}, and Tunix does not save its alpha. "
                "Give --lora-alpha the `alpha` that it was trained with."
            )
        if not (math.isfinite(alpha) and alpha > 0):
            raise UserError(f"--lora-alpha must be a positive number, not {alpha}.")
        # To PEFT, a short name such as `q_proj` means that module in every layer. If some lack it, full names are used.
        not_adapted = [_module_of(tensor) for tensor in self._matrices if tensor not in self._adapted]
        not_in_every_layer = {module.rpartition(".")[2] for module in not_adapted}
        targets = []
        for module in map(_module_of, self._adapted):
            short_name = module.rpartition(".")[2]
            targets.append(module if short_name in not_in_every_layer else short_name)
        return Adapter(peft_config(base, self.rank, alpha, list(dict.fromkeys(targets))), base_digest="")

    @property
    def adapts_router(self) -> bool:
        return any(".router." in matrix.array for matrix in self._adapted.values())

    def tensors(self, placements: Mapping[str, Placement], dtype: str | None) -> LazyTensors:
        """Return the tensors of `placements`, which is `weights` or `factors`."""
        return placed_tensors(self._saved, self._wrapper, placements, dtype)
