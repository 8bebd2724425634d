"""Reads a model from another program's checkpoint, by HuggingFace's names or by a mapping file."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from bridge.convert.draft import draft_mapping
from bridge.convert.mapping import TensorMapping
from bridge.convert.placement import Placement, Slice, Target, expected_shapes, placed_tensors, targets_of
from bridge.convert.saved_arrays import SavedArrays
from bridge.errors import UserError, some_of
from bridge.hf.expert_layouts import parts_of
from bridge.hf.tensors import LazyTensors
from bridge.models.architecture import Architecture, read_architecture
from bridge.models.names import EMBEDDING, HEAD, Index, Shape, check_tensors, is_derived, prefixed

# The names that transformers 5 gives in memory to the trainer's modules of a mixture of experts, after the prefix.
FUSED_NAMES = {
    "router": "layers.{layer}.mlp.gate.weight",
    "experts.gate": "layers.{layer}.mlp.experts.gate_up_proj",
    "experts.up": "layers.{layer}.mlp.experts.gate_up_proj",
    "experts.down": "layers.{layer}.mlp.experts.down_proj",
}


class NeedsMapping(UserError):
    """The checkpoint's arrays are not HuggingFace's tensors. `draft` is the text of a mapping file to complete."""

    def __init__(self, reason: str, draft: str) -> None:
        super().__init__(
            f"{reason} If --model is right, save the printed draft of a mapping in a file, "
            "complete it, and give it as --mapping."
        )
        self.draft = draft


def shapes_under(saved: SavedArrays, wrapper: str) -> dict[str, Shape]:
    """Return the shapes of the arrays under `wrapper`, by their names within it. Scalars outside a module are left out.

    Raises a `UserError` if arrays lie outside `wrapper`, since the model may depend on them, as on an adapter.
    """
    if outside := [name for name, shape in saved.shapes.items() if shape and not name.startswith(wrapper)]:
        subtree = wrapper.rstrip(".")
        raise UserError(
            f"Besides the weights in {subtree}, {saved.path} holds {some_of(outside)}. "
            f"If the model does not use those, give --subtree {subtree}."
        )
    shapes = {name.removeprefix(wrapper): shape for name, shape in saved.shapes.items() if name.startswith(wrapper)}
    modules = {name.partition(".")[0] for name, shape in shapes.items() if shape}
    return {name: shape for name, shape in shapes.items() if name.partition(".")[0] in modules}


def mapped_tensors(saved: SavedArrays, mapping: TensorMapping, model: Architecture, dtype: str | None) -> LazyTensors:
    """Return the model that `mapping` describes, after checking that it accounts for every array."""
    placements = mapping.placements(targets_of(model))
    embedding = placements[prefixed(EMBEDDING, model)].array
    wrapper = saved.wrapper_of(embedding)
    if wrapper is None:
        raise UserError(
            f"The mapping takes the embedding from {embedding}, but {saved.path} has no such array. "
            f"It has {some_of(saved.shapes)}."
        )
    shapes = shapes_under(saved, wrapper)
    expected = expected_shapes(placements, shapes)
    ignored = {name for name in shapes if any(fnmatchcase(name, pattern) for pattern in mapping.ignore)}
    kept = {name: shape for name, shape in shapes.items() if name in expected or name not in ignored}
    check_tensors(f"With this mapping, {saved.path}", kept, expected)
    return mapping.in_huggingface_conventions(placed_tensors(saved, wrapper, placements, None), model, dtype)


def _place_by_name(target: Target, index: Index, shapes: Mapping[str, Shape], prefix: str) -> Placement:
    """Place a tensor among arrays with HuggingFace's names. transformers 5 renames routers and fuses experts."""
    tensor = target.parameter.tensor(index)
    module = target.parameter.name.removeprefix("layers.").removesuffix(".weight")
    if tensor in shapes or module not in FUSED_NAMES:
        return target.place(tensor, target.axes, index)
    array = target.array_name(prefix + FUSED_NAMES[module], index)
    if array not in shapes:
        return target.place(tensor, target.axes, index)
    if module == "router":
        return target.place(array, target.axes, index)
    rows = target.sizes["mlp"]
    halves = {"experts.gate": Slice(1, 0, rows), "experts.up": Slice(1, rows, 2 * rows)}
    return target.place(array, (("experts",), *target.axes), index)._replace(part=halves.get(module))


def _untrained_tensors(saved: SavedArrays, wrapper: str, shapes: Mapping[str, Shape]) -> LazyTensors:
    layout = {name: (saved.dtype(wrapper + name), shape) for name, shape in shapes.items()}
    return layout, lambda name: np.asarray(saved.read(wrapper + name), layout[name][0], order="C")


def named_tensors(saved: SavedArrays, config: Mapping[str, Any], dtype: str | None) -> tuple[LazyTensors, LazyTensors]:
    """Return the model that `saved` holds under HuggingFace's names, and the tensors that Tandem would not train.

    Raises `NeedsMapping` if the arrays have other names or shapes.
    """
    model = read_architecture(config)
    targets = targets_of(model)
    embedding = prefixed(EMBEDDING, model)
    wrapper = saved.wrapper_of(embedding)
    if wrapper is None:
        raise NeedsMapping(f"{saved.path} does not use HuggingFace's names.", draft_mapping(saved, targets))
    shapes = shapes_under(saved, wrapper)
    trained = {part.source for part in parts_of(shapes, config).values()}
    untrained = {name: shape for name, shape in shapes.items() if name not in trained}
    placements = {
        tensor: _place_by_name(target, index, shapes, model.prefix)
        for target in targets
        for tensor, index in target.parameter.tensors.items()
    }
    tied = model.tie_word_embeddings
    found = {name: shape for name, shape in shapes.items() if name in trained and not is_derived(name, tied)}
    # Whole shapes are expected, because a fused array that is longer than its slices belongs to another config.
    expected = {placement.array: placement.array_shape(()) for placement in placements.values()}
    try:
        check_tensors(str(saved.path), found, expected)
    except UserError as error:
        raise NeedsMapping(str(error), draft_mapping(saved, targets)) from None
    if tied and HEAD in shapes and not np.array_equal(saved.read(wrapper + HEAD), saved.read(wrapper + embedding)):
        raise UserError(f"--model sets tie_word_embeddings, but {HEAD} in {saved.path} differs from {embedding}.")
    return placed_tensors(saved, wrapper, placements, dtype), _untrained_tensors(saved, wrapper, untrained)
