"""Works out what a PEFT LoRA adapter does to each tensor of its base model, and refuses other kinds of adapter."""

import math
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.errors import UserError, some_of
from bridge.hf.adapter import read_adapter
from bridge.hf.expert_layouts import parts_of
from bridge.hf.tensor_names import GEMMA3_PREFIXES
from bridge.models.architecture import Architecture, read_architecture
from bridge.models.names import ALL_LINEAR, PROJECTIONS, Parameter, Shape, adapter_parameters, prefixed, tensor_shapes

PREFIX = "base_model.model."
# The config fields that make an adapter something other than `weight + scale * B @ A`, each with the method's name.
VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "a bias on B",
}
# With these values of `init_lora_weights`, PEFT changes the base's weights too, and does not save them.
CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_FACTOR = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
_IN_TEXT_MODEL = re.compile(r"model\.(layers|embed_tokens|norm)\.")
_INNER_COPY = re.compile(r"\.(modules_to_save|original_module)\.")


class LowRank(NamedTuple):
    """A change of `scale * b @ a` to one matrix, or to each matrix of a stack."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def shape(self) -> Shape:
        return *self.b.shape[:-1], self.a.shape[-1]

    def product(self) -> np.ndarray:
        return np.asarray(self.scale * self.b @ self.a, np.float32)


class Changes(NamedTuple):
    """What an adapter does to its base. The keys are the names of the base's tensors."""

    low_rank: dict[str, LowRank]
    replaced: dict[str, np.ndarray]
    """The tensors that the adapter holds whole, such as those of `modules_to_save`."""
    base_digest: str


def check_is_lora(name: str, config: Mapping[str, Any]) -> None:
    """Raise `UserError` unless the adapter `name`, with this PEFT config, is a LoRA adapter that Tandem can read."""
    if (kind := config.get("peft_type")) != "LORA":
        raise UserError(f"{name} is an adapter of the kind {kind}, and Tandem reads only LORA adapters.")
    for field, method in VARIANTS.items():
        if config.get(field):
            raise UserError(f"{name} is an adapter with {method} ({field}), which Tandem does not support.")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise UserError(f"{name} is an adapter for the task {task}, and not for CAUSAL_LM.")
    if (method := str(config.get("init_lora_weights")).lower()).startswith(CHANGING_THE_BASE):
        raise UserError(
            f"{name} was initialised with {method}, which also changed its base. Merge it with PEFT, or save it "
            "with PEFT's path_initial_model_for_weight_conversion."
        )
    patterns = [config.get(field) or {} for field in ("rank_pattern", "alpha_pattern")]
    if not all(isinstance(pattern, dict) for pattern in patterns):
        raise UserError(f"The rank_pattern and alpha_pattern of {name} must be JSON objects.")
    ranks = [config.get("r"), *patterns[0].values()]
    alphas = [config.get("lora_alpha"), *patterns[1].values()]
    has_ranks = all(isinstance(rank, int) and rank > 0 for rank in ranks)
    if not (has_ranks and all(isinstance(alpha, int | float) and 0 < alpha < math.inf for alpha in alphas)):
        raise UserError(f"The config of {name} must give a positive whole r and a positive lora_alpha.")


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise UserError(f"The adapter's config has {pattern!r}, which is not a regular expression: {error}.") from None


def _value_for(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """Return the value of the first pattern that matches the last parts of the module's name."""
    matching = (value for pattern, value in (patterns or {}).items() if _matches(rf"(.*\.)?({pattern})", module))
    return next(matching, default)


def rank_and_scale(config: Mapping[str, Any], module: str = "") -> tuple[int, float]:
    """Return a module's rank, and the factor on its `B @ A`. Without `module`, these are the adapter's defaults."""
    rank = _value_for(module, config.get("rank_pattern") if module else None, config["r"])
    alpha = _value_for(module, config.get("alpha_pattern") if module else None, config["lora_alpha"])
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _is_listed(name: str, endings: Collection[str]) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings)


def targeted_projections(config: Mapping[str, Any], model: Architecture) -> list[str]:
    """Return those of `PROJECTIONS` that the adapter's `target_modules` selects in any layer of `model`."""
    targets = config.get("target_modules") or ALL_LINEAR

    def is_target(factor: str) -> bool:
        module = factor.removeprefix(PREFIX).rpartition(".lora_")[0]
        # The adapter may have been trained on the language model without its tower, or under the hub's names.
        names = [prefix + module.removeprefix(model.prefix) for prefix in (model.prefix, "model.", *GEMMA3_PREFIXES)]
        if isinstance(targets, str):
            return targets == ALL_LINEAR or any(_matches(targets, name) for name in names)
        return any(_is_listed(name, targets) for name in names)

    return [name for name in PROJECTIONS if any(map(is_target, tensor_shapes(adapter_parameters(model, 1, [name]))))]


def _name_in_base(name: str, model: Architecture) -> str:
    """Add the prefix that an adapter lacks if it was trained on the language model without its tower."""
    return prefixed(name, model) if _IN_TEXT_MODEL.match(name) else name


def _outside_language_model(names: list[str]) -> UserError:
    return UserError(f"The adapter changes {some_of(names, 3)}, outside the language model. Merge it with PEFT.")


def read_changes(folder: Path, base_config: Mapping[str, Any]) -> Changes:
    """Read the adapter in `folder`, for a base with this config.json. The caller checks that the shapes fit."""
    weights, adapter = read_adapter(folder)
    check_is_lora(str(folder), adapter.config)
    remaining = {name.removeprefix(PREFIX): array.astype(np.float32) for name, array in weights.items()}
    if not_finite := [name for name, array in remaining.items() if not np.isfinite(array).all()]:
        raise UserError(f"{folder} has values that are not finite, in {some_of(not_finite)}.")

    model = read_architecture(base_config)
    low_rank: dict[str, LowRank] = {}
    for factor in filter(None, map(_FACTOR.fullmatch, list(remaining))):
        name_of_b = f"{factor[1]}.{factor[2].replace('A', 'B')}"
        if name_of_b not in remaining:
            raise UserError(f"{folder} has {factor[0]}, but not {name_of_b}.")
        a, b = remaining.pop(factor[0]), remaining.pop(name_of_b)
        if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
            raise UserError(f"{factor[0]} and {name_of_b} in {folder} are not two matrices that can be multiplied.")
        if "embedding" in factor[2]:  # An embedding's matrix has a row for each input, unlike a projection's.
            a, b = b.T, a.T
        low_rank |= _module_changes(factor[1].replace(".base_layer", ""), a, b, adapter.config, base_config)
    if not low_rank:
        raise UserError(f"{folder} holds no LoRA matrices.")

    whole = {name.replace(".base_layer.", "."): array for name, array in remaining.items()}
    # After a change of vocabulary, PEFT saves a module's inner copies beside the trained tensor.
    copies = {name for name in whole if _INNER_COPY.search(name) and _INNER_COPY.sub(".", name) in whole}
    whole = {_name_in_base(name, model): array for name, array in whole.items() if name not in copies}
    parts = parts_of({name: array.shape for name, array in whole.items()}, base_config)
    if others := whole.keys() - {part.source for part in parts.values()}:
        raise _outside_language_model(sorted(others))
    return Changes(
        low_rank, {name: whole[part.source][part.index] for name, part in parts.items()}, adapter.base_digest
    )


def _module_changes(
    module: str, a: np.ndarray, b: np.ndarray, config: Mapping[str, Any], base_config: Mapping[str, Any]
) -> dict[str, LowRank]:
    """Return the changes that one pair of factors makes: to one matrix, or to those of all of a layer's experts."""
    model = read_architecture(base_config)
    tensor, count = f"{module}.weight", 1
    if model.experts and module.endswith(".experts"):
        # PEFT does not name the fused tensor that a pair belongs to, but the shapes of the two differ.
        is_down = (len(b), a.shape[1]) != (2 * model.experts.size, model.hidden_size)
        tensor, count = f"{module}.{'down_proj' if is_down else 'gate_up_proj'}", model.experts.count
    is_parameter = _is_listed(tensor, config.get("target_parameters") or ())
    rank, scale = rank_and_scale(config, tensor if is_parameter else module)
    if len(a) != rank * count:
        raise UserError(
            f"The adapter's config gives {module} the rank {rank}, but its matrices have {len(a) // count}."
        )

    if model.experts and model.experts.clamped and count > 1:  # One tensor, as [experts, inputs, outputs].
        by_expert_a = a.reshape(count, rank, -1).transpose(0, 2, 1)
        by_expert_b = b.reshape(-1, rank, count).transpose(2, 1, 0)
        return {tensor: LowRank(a=by_expert_b, b=by_expert_a, scale=scale)}
    shape = (len(b), a.shape[1]) if count == 1 else (count, len(b), a.shape[1])
    parts = parts_of({_name_in_base(tensor, model): shape}, base_config)
    # Training on text leaves a tower's B at zero, so such an adapter does not change the tower.
    if not parts and b.any():
        raise _outside_language_model([tensor])
    changes = {}
    for name, part in parts.items():
        if part.expert is None:
            changes[name] = LowRank(a, b, scale)
        else:  # The experts' rows of A follow one another, and their columns of B alternate.
            own_a = a[part.expert * rank : (part.expert + 1) * rank]
            changes[name] = LowRank(own_a, b[part.start : part.stop, part.expert :: count], scale)
    return changes


def check_shapes(name: str, found: Mapping[str, Shape], base: Mapping[str, Shape]) -> None:
    """Raise `UserError` unless the base has each tensor that the adapter `name` changes, in the same shape."""
    if unknown := [tensor for tensor in found if tensor not in base]:
        raise UserError(f"{name} changes tensors that its base does not have: {some_of(unknown)}.")
    for tensor, shape in found.items():
        if shape != base[tensor]:
            raise UserError(f"{name} does not fit its base: {tensor} is {list(shape)}, not {list(base[tensor])}.")


def random_a(name: str, shape: Shape, seed: int) -> np.ndarray:
    """Initialise LoRA's A as PEFT does. Each `name` gets random numbers of its own."""
    bound = shape[-1] ** -0.5
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return random.uniform(-bound, bound, shape).astype(np.float32)


def uniform_factors(
    name: str, changes: Changes, parameters: list[Parameter], scale: float, seed: int
) -> dict[str, np.ndarray]:
    """Express the adapter `name` as the tensors of `parameters`, which have one rank and one `scale` throughout.

    The result changes the base exactly as the adapter does. A module's own scale goes into its B. Where the adapter
    has a lower rank or lacks a module, the rest starts as a new adapter does, with a random A and a B of zero.
    """
    shapes = tensor_shapes(parameters)
    factors = {}
    for factor, shape in shapes.items():
        factors[factor] = random_a(factor, shape, seed) if ".lora_A." in factor else np.zeros(shape, np.float32)

    modules = {tensor: PREFIX + tensor.removesuffix(".weight") for tensor in changes.low_rank}
    others = [tensor for tensor, module in modules.items() if f"{module}.lora_A.weight" not in shapes]
    if others := [*others, *changes.replaced]:
        raise UserError(
            f"{name} also changes {some_of(others, 3)}, which Tandem's LoRA does not train. To train the whole model "
            "from it, set lora.rank = 0. To train a new adapter, first merge it with `tandem convert-checkpoint`."
        )
    for tensor, change in changes.low_rank.items():
        a, b = (factors[f"{modules[tensor]}.lora_{part}.weight"] for part in "AB")
        check_shapes(name, {tensor: change.shape}, {tensor: (len(b), a.shape[1])})
        rank = len(change.a)
        a[:rank] = change.a
        b[:, :rank] = change.b * (change.scale / scale)
    return factors
