"""Describes a model's tensors without loading them, so that a model can be converted one tensor at a time."""

from collections.abc import Callable, Mapping

import numpy as np

# The dtype and shape of each tensor, by name.
Layout = dict[str, tuple[np.dtype, tuple[int, ...]]]
# A function that takes a tensor's name and returns its values.
ReadTensor = Callable[[str], np.ndarray]
# A model whose tensors are read on demand.
LazyTensors = tuple[Layout, ReadTensor]


def layout_of(weights: Mapping[str, np.ndarray]) -> Layout:
    return {name: (array.dtype, array.shape) for name, array in weights.items()}


def as_lazy(weights: Mapping[str, np.ndarray]) -> LazyTensors:
    return layout_of(weights), weights.__getitem__


def read_all(tensors: LazyTensors) -> dict[str, np.ndarray]:
    layout, read = tensors
    return {name: read(name) for name in layout}


NO_TENSORS = as_lazy({})
