"""Converts between HuggingFace's two layouts of experts.

On the hub, each expert has tensors of its own. transformers 5 instead fuses all the experts of a layer into two
tensors. Tandem uses the first layout, and splits fused tensors whenever it reads them. gpt-oss has only a fused
layout of its own, which is left as it is.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bridge.errors import UserError
from bridge.hf.tensor_names import architecture_of, is_untrained, name_in_memory
from bridge.hf.tensors import Layout, LazyTensors, ReadTensor
from bridge.models.architecture import fp8_block
from bridge.models.experts import Experts
from bridge.models.names import Shape

_FUSED = re.compile(r"(.+\.\d+)\.\w+\.experts\.(gate_up|down)_proj(_scale_inv)?")
_OF_EXPERT = re.compile(r"(.+\.\d+)\.\w+\.experts\.\d+\.(\w+)\.weight(_scale_inv)?")


class TensorPart(NamedTuple):
    """Locates a tensor: it is all of the stored tensor `source`, or rows `start` to `stop` of one expert in it."""

    source: str
    expert: int | None = None
    start: int = 0
    stop: int = 0

    @property
    def index(self) -> tuple[Any, ...]:  # type: ignore[override]
        return () if self.expert is None else (self.expert, slice(self.start, self.stop))

    def shape_in(self, whole: Shape) -> Shape:
        return whole if self.expert is None else (self.stop - self.start, *whole[2:])


def experts_of(config: Mapping[str, Any]) -> Experts | None:
    """Return the model's experts, or None if it is dense or if Tandem does not know its architecture."""
    model = architecture_of(config)
    return model.experts if model else None


def _split(source: str, name: str, shape: Shape, experts: Experts | None) -> dict[str, TensorPart]:
    """Return the tensors that the stored tensor `source` holds. `name` is its name with Tandem's prefix."""
    if not experts or experts.clamped:
        return {name: TensorPart(source)}
    fused = _FUSED.fullmatch(name)
    if not (fused and len(shape) == 3 and shape[0] == experts.count):
        return {name.replace(".mlp.gate.", f".{experts.block}.gate."): TensorPart(source)}
    prefix, kind, suffix = fused.groups("")
    projections = experts.projections[:2] if kind == "gate_up" else experts.projections[2:]
    bounds = [number * shape[1] // len(projections) for number in range(len(projections) + 1)]
    parts = {}
    for expert in range(experts.count):
        for number, projection in enumerate(projections):
            part_name = f"{prefix}.{experts.block}.experts.{expert}.{projection}.weight{suffix}"
            parts[part_name] = TensorPart(source, expert, bounds[number], bounds[number + 1])
    return parts


def parts_of(shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> dict[str, TensorPart]:
    """Map each of Tandem's tensor names to its place among the stored tensors, whose shapes are `shapes`.

    Tensors that are not trained, such as a vision tower's, are left out.
    """
    if not (model := architecture_of(config)):
        return {name: TensorPart(name) for name in shapes}
    experts = model.experts
    parts: dict[str, TensorPart] = {}
    for source, shape in shapes.items():
        for name, part in _split(source, name_in_memory(source, config), shape, experts).items():
            if name in parts:
                raise UserError(f"The model has {name} twice: in {parts[name].source} and in {source}.")
            if not is_untrained(name, model, config):
                parts[name] = part
    return parts


def fuse(layout: Layout, read: ReadTensor, config: Mapping[str, Any]) -> LazyTensors:
    """Return the same model with each layer's experts fused, as transformers 5 holds them in memory."""
    if not (experts := experts_of(config)):
        raise UserError("The model has no experts to fuse.")
    if fp8_block(config):
        raise UserError("Experts in FP8 cannot be fused: transformers would load them without their scales.")
    fused: Layout = {}
    for name, (dtype, shape) in layout.items():
        if match := _OF_EXPERT.fullmatch(name):
            prefix, projection, suffix = match.groups("")
            kind, matrices = ("down", 1) if projection == experts.projections[2] else ("gate_up", 2)
            name = f"{prefix}.mlp.experts.{kind}_proj{suffix}"
            shape = (experts.count, matrices * shape[0], shape[1])
        fused[name.replace(f".{experts.block}.", ".mlp.")] = dtype, shape

    def read_fused(name: str) -> np.ndarray:
        dtype, shape = fused[name]
        tensor = np.empty(shape, dtype)
        for part_name, part in parts_of({name: shape}, config).items():
            tensor[part.index] = read(part_name)
        return tensor

    return fused, read_fused
