"""Stores in a checkpoint the tensors that are not trained, so that exporting it needs nothing else."""

from typing import Any

from bridge.checkpoint.lazy_arrays import LazyArray
from bridge.hf.tensors import LazyTensors

TREE = "untrained"


def as_trees(tensors: LazyTensors) -> dict[str, Any]:
    """Return the tree to add to a checkpoint's trees, or none if there are no tensors. Each is read as it is saved."""
    layout, read = tensors
    tree = {name: LazyArray(shape, dtype, {name: ()}, read) for name, (dtype, shape) in layout.items()}
    return {TREE: tree} if tree else {}
