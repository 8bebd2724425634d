"""Reads a mapping file, which says where HuggingFace's tensors are among another program's arrays."""

import re
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from bridge.convert.placement import STACKS, Axes, Placement, Slice, Target, axes_text, names_in, shape_of
from bridge.errors import UserError, some_of, suggestion
from bridge.hf.tensors import LazyTensors
from bridge.models.architecture import Architecture
from bridge.models.attention import GroupedQueryAttention
from bridge.models.names import HEAD, Index, model_parameters, published_dtype

OPEN = "?"  # What a draft has in place of a value that names and shapes do not settle.
_AXIS = r"\(\s*\w+(?:\s+\w+)*\s*\)|\w+"


def parse_axes(text: str) -> Axes:
    """Parse axes such as "embed (heads head_dim)"."""
    if re.sub(_AXIS, "", text).strip():
        raise UserError(f'axes must be names and groups of names, as in "embed (heads head_dim)", not "{text}".')
    return tuple(tuple(axis.strip("()").split()) for axis in re.findall(_AXIS, text))


class Rule(BaseModel, extra="forbid"):
    """Says which array holds one kind of tensor, and what that array's axes are."""

    array: str = Field(alias="from")
    axes: str
    part: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = Field(None, alias="slice")

    def place(self, target: Target, index: Index) -> Placement:
        """Place one of `target`'s tensors, after checking that the rule describes such a tensor."""
        axes = parse_axes(self.axes)
        needed = names_in(target.axes)
        stacked = [stack for stack in target.stacks if stack in names_in(axes)]
        if sorted(names_in(axes)) != sorted(needed + stacked):
            optional = f" They may also name {' and '.join(target.stacks)}." if target.stacks else ""
            raise UserError(f'axes must name each of {", ".join(needed)} once, but they are "{self.axes}".{optional}')
        for stack in stacked:
            if STACKS[stack] in self.array:
                raise UserError(f"it has both {STACKS[stack]} in the array's name and {stack} in its axes.")
        part = Slice(*self.part) if self.part else None
        if part and shape_of(axes, target.sizes)[part.axis : part.axis + 1] != (part.stop - part.start,):
            raise UserError(
                f"slice is [axis, start, stop], and {list(part)} does not leave the shape "
                f'{list(shape_of(axes, target.sizes))}, which "{axes_text(axes)}" has in this model.'
            )
        return target.place(self.array, axes, index)._replace(part=part)


class TensorMapping(BaseModel, extra="forbid"):
    """The content of a mapping file. docs/reference/orbax.md describes its keys."""

    rope: Literal["halves", "pairs"]
    norm_scale: Literal["w", "1 + w"]
    ignore: list[str] = []
    tensors: dict[str, Rule]

    def placements(self, targets: list[Target]) -> dict[str, Placement]:
        """Place every tensor of the model. A rule for one tensor takes precedence over the rule for its kind."""
        self._check_names(targets)
        placements = {}
        for target in targets:
            for tensor, index in target.parameter.tensors.items():
                key = tensor if tensor in self.tensors else target.pattern
                if key not in self.tensors:
                    raise UserError(f'The mapping has no rule for "{key}", which the model needs.')
                try:
                    placements[tensor] = self.tensors[key].place(target, index)
                except UserError as error:
                    raise UserError(f'The mapping\'s rule for "{key}" is wrong: {error}') from None
        _check_distinct(placements)
        return placements

    def _check_names(self, targets: list[Target]) -> None:
        patterns = [target.pattern for target in targets]
        tensors = {tensor for target in targets for tensor in target.parameter.tensors}
        for key in self.tensors:
            if key not in tensors and key not in patterns:
                hint = " Its config sets tie_word_embeddings." if key == HEAD else suggestion(key, patterns)
                raise UserError(f'The mapping has a rule for "{key}", but the model has no such tensor.{hint}')

    def in_huggingface_conventions(self, tensors: LazyTensors, model: Architecture, dtype: str | None) -> LazyTensors:
        """Reorder the features that RoPE rotates, and shift the norms by one, where the mapping and the model differ.

        `tensors` has the stored dtypes, and the result has `dtype` if that is given.
        """
        stored, read_stored = tensors
        offset = (self.norm_scale == "1 + w") - model.zero_centered_norms
        # A recurrent layer's own norm multiplies by its weight, whatever the model's other norms do.
        norms = {name for name in stored if name.endswith("norm.weight") and ".linear_attn." not in name}
        offset_norms = norms if offset else set()
        layout = dict(stored)
        for name, (_, shape) in stored.items():
            if dtype:
                layout[name] = np.dtype(published_dtype(name, dtype)), shape
            elif name in offset_norms:  # Adding one in 16 bits would round away most of what a norm has learnt.
                layout[name] = np.dtype("float32"), shape
        orders = _feature_orders(model, interleaved=self.rope == "pairs")

        def read(name: str) -> np.ndarray:
            values = read_stored(name)
            if name in orders:
                by_head = values.reshape(-1, len(orders[name]), *values.shape[1:])
                values = by_head[:, orders[name]].reshape(values.shape)
            if name in offset_norms:
                values = values.astype(np.float32) + offset
            return np.asarray(values, layout[name][0], order="C")

        return layout, read


def _feature_orders(model: Architecture, interleaved: bool) -> dict[str, np.ndarray]:
    """Return the stored position of each feature of a head, for the tensors that RoPE does not pair as stored."""
    orders = {}
    for parameter in model_parameters(model):
        for place, number in enumerate(parameter.layers):
            layer = model.layers[number]
            features = layer.mixer.rotary_features().get(parameter.name.split(".")[1])
            if not (features and layer.rope and layer.rope.interleaved != interleaved):
                continue
            if isinstance(layer.mixer, GroupedQueryAttention) and layer.mixer.key_as_value:
                raise UserError(
                    'The model takes its values from its keys, which cannot be reordered for rope = "pairs".'
                )
            paired_share = 1 if layer.rope.rope_type == "proportional" else layer.rope.partial_rotary_factor
            start = features.start
            stop = start + int(features.width * paired_share)
            pairs_to_halves = np.r_[:start, start:stop:2, start + 1 : stop : 2, stop : features.period]
            orders[parameter.tensor((place,))] = pairs_to_halves if interleaved else np.argsort(pairs_to_halves)
    return orders


def _check_distinct(placements: dict[str, Placement]) -> None:
    """Refuse two tensors that are taken from the same values. Only a head may repeat the embedding."""
    neighbours: dict[tuple[str, Index], list[str]] = defaultdict(list)
    for tensor, placement in placements.items():
        if tensor == HEAD:
            continue
        others = neighbours[placement.array, tuple(placement.picks.values())]
        for other in others:
            if placement.overlaps(placements[other]):
                raise UserError(
                    f"The mapping takes both {other} and {tensor} from the same values of {placement.array}. "
                    "Give each its own array or slice, or name the axis that stacks them."
                )
        others.append(tensor)


def _open_questions(content: object, path: tuple[str, ...] = ()) -> list[str]:
    if isinstance(content, dict):
        return [question for key, value in content.items() for question in _open_questions(value, (*path, key))]
    return [" of ".join(reversed(path[-2:]))] if content == OPEN else []


def read_mapping(path: Path) -> TensorMapping:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the mapping {path}: {error}") from None
    if questions := _open_questions(content):
        raise UserError(
            f'The mapping {path} still has "{OPEN}" for {some_of(questions, 10)}. Names and shapes do not settle '
            "these, so answer them from the model's code."
        )
    try:
        return TensorMapping.model_validate(content)
    except ValidationError as error:
        problems = [f"{' > '.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
        raise UserError(f"The mapping {path} is not valid. {some_of(problems)}.") from None
