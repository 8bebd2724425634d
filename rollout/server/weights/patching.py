"""Writes changed values straight into vLLM's parameters. This runs in each of vLLM's workers.

vLLM's load plan traces the model's own loader. It says which box (a range along each axis) of each checkpoint tensor
this worker copies, and to which memory. That alone does not make a patch exact: after loading, vLLM may repack a
parameter for its kernels, or derive another tensor from it. So the first reload is observed, and only the parameters
that vLLM leaves alone after loading them are ever patched.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import plan_loads, trace
from vllm.model_executor.model_loader.reload.direct import loadable_tensors
from vllm.platforms import current_platform

log = logging.getLogger(__name__)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Destination(NamedTuple):
    """A box of a checkpoint tensor, and the view of a parameter that holds the box's values in row-major order."""

    box: tuple[tuple[int, int], ...]
    view: Tensor

    def part_of(self, source: Tensor) -> Tensor:
        return source[tuple(slice(*bounds) for bounds in self.box)].reshape(self.view.shape)

    def holds(self, source: Tensor) -> bool:
        """Return whether the parameter has exactly the bits of this box of `source`."""
        expected = self.part_of(source).to(self.view.device, self.view.dtype)
        return torch.equal(_bits(self.view), _bits(expected))

    def copy(self, source: Tensor) -> None:
        self.view.copy_(self.part_of(source), non_blocking=True)

    def patch(self, shape: torch.Size, positions: Tensor, values: Tensor) -> None:
        """Write those `values` whose flat `positions`, in a tensor of `shape`, fall inside the box."""
        positions = positions.to(self.view.device)
        words = _bits(values.to(self.view.device, self.view.dtype))
        if self.view.numel() < shape.numel():
            inside = torch.ones_like(positions, dtype=torch.bool)
            position_in_box = torch.zeros_like(positions)
            for axis, (start, stop) in enumerate(self.box):
                coordinate = positions // math.prod(shape[axis + 1 :]) % shape[axis] - start
                inside &= (coordinate >= 0) & (coordinate < stop - start)
                position_in_box = position_in_box * (stop - start) + coordinate
            positions = position_in_box[inside]
            words = words[inside]
        _bits(self.view).put_(positions, words)


# Each checkpoint tensor's destinations. The list is empty if this worker holds no part of the tensor.
Plan = dict[str, list[Destination]]


def trace_loader(model: torch.nn.Module, weights: Mapping[str, Tensor]) -> Plan:
    """Find the tensors that the model's loader only copies, and where to. Call this after `start_reload`."""
    # Gemma 4's loader detaches a key matrix to load it as the value matrix too. vLLM does not count that as a view.
    trace.VIEW_OPS |= {torch.Tensor.detach}
    try:
        plan = plan_loads(model, [ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in weights.items()])
    except RuntimeError as error:
        log.warning("Every version will be reloaded whole, because vLLM cannot plan this model's loading: %s", error)
        return {}
    traced = {name: [Destination(*pair) for pair in pairs] for name, pairs in plan.dests.items()}
    for name, entry in plan.entries.items():
        # gpt-oss's loader gives this bias to one rank, and zeros of its shape to the others, which need no patch.
        if name.endswith(".experts.down_proj_bias") and "zeros_like" in (entry.reason or ""):
            traced[name] = []
    return traced


class StorageWatch(TorchDispatchMode):
    """Records the storage of each tensor whose values an operation reads or writes."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # vLLM "replaces" a parameter that needs no repacking by copying it onto itself.
        onto_itself = func is torch.ops.aten.copy_.default and _is_same_view(*args[:2])
        inputs = _storages((args, kwargs))
        result = func(*args, **kwargs)
        is_view = func.is_view and _storages(result) <= inputs  # Operations like `to` and `reshape` may also copy.
        if not (is_view or onto_itself):
            self.used |= inputs
        return result


def exact_part(plan: Plan, model: torch.nn.Module, weights: Mapping[str, Tensor], processed: set[int]) -> Plan:
    """Keep the tensors for which a patch gives what a reload would. Call this once a reload of `weights` has finished.

    `processed` is what a `StorageWatch` saw during `finish_reload`. The values are compared too, which checks the plan
    against the loader, and finds the work of a kernel that was launched without torch.
    """
    if not _kernels_read_parameters():
        return {}
    untouched = {_storage(tensor) for _, tensor in loadable_tensors(model)} - processed
    return {
        name: destinations
        for name, destinations in plan.items()
        if all(_storage(each.view) in untouched and each.holds(weights[name]) for each in destinations)
    }


def _kernels_read_parameters() -> bool:
    """Return whether the kernels read the parameters themselves, so that a patch takes effect.

    vLLM's own CPU build does not. It packs a copy of the head during a forward pass, where no `StorageWatch` sees it.
    """
    return current_platform.is_cuda_alike() or type(current_platform).__module__.startswith("rollout.")


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _storages(tree: Any) -> set[int]:
    return {_storage(leaf) for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)}


def _is_same_view(first: Tensor, second: Any) -> bool:
    if not isinstance(second, Tensor):
        return False
    one, other = ((each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (first, second))
    return one == other
