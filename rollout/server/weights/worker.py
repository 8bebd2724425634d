"""Brings the running model up to date with the server's host copy. This runs in each of vLLM's workers."""

import math
import mmap
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.utils.platform_utils import is_pin_memory_available

from rollout.server.weights.patching import Plan, StorageWatch, exact_part, trace_loader
from rollout.server.weights.shared_arrays import Location


@dataclass
class UpdateMessage(WeightTransferUpdateInfo):
    weights_path: str
    reload: dict[str, Location] | None
    """Every tensor in `weights_path`, to force a reload. The first update from a host copy always has this."""
    whole: list[str]
    """Tensors that may have changed anywhere."""
    changes_path: str
    sparse: dict[str, tuple[Location, Location]]
    """For the other changed tensors, where their changed positions and values are in `changes_path`."""
    reloaded: Location
    """A flag in `changes_path`, which a worker sets if it reloaded instead of patching."""
    drafter: dict[str, Location] = field(default_factory=dict)
    """The drafter's tensors in `weights_path`. If there are any, the message is sent again, `for_drafter`."""
    for_drafter: bool = False


class MappedFile:
    """A shared mapping of a `SharedArrays` file, so that it always shows what the server has written."""

    def __init__(self, path: str) -> None:
        with Path(path).open("r+b") as file:
            self.inode = os.fstat(file.fileno()).st_ino
            self.bytes = torch.frombuffer(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED), dtype=torch.uint8)

    def tensor(self, location: Location) -> Tensor:
        name, shape, offset = location
        dtype = getattr(torch, name)
        return self.bytes[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class FileTransfer(WeightTransferEngine):
    """Tandem's weight transfer backend for vLLM. It patches the changed values if it can, and reloads otherwise."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = UpdateMessage

    _file: MappedFile | None = None
    _pinned = False
    _weights: dict[str, Tensor]
    _only_copied: set[str]
    _plan: Plan | None = None  # The tensors that can be patched. Found during a host copy's first reload.

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """A file needs no connection."""

    def start_weight_update(self) -> None:
        """Only `receive_weights` knows whether a reload has to start."""

    def finish_weight_update(self) -> None:
        """`receive_weights` leaves nothing to do."""

    @torch.no_grad()
    def receive_weights(self, message: UpdateMessage) -> None:
        if message.for_drafter:
            self._reload_drafter(message.drafter)
            return
        changes = MappedFile(message.changes_path)
        plan = self._plan
        if message.reload is not None:
            self._map(message.weights_path, message.reload)
        elif plan is not None and plan.keys() >= {*message.whole, *message.sparse}:
            self._patch(plan, message, changes)
            return
        self._reload()
        changes.tensor(message.reloaded).fill_(1)

    def _map(self, path: str, locations: dict[str, Location]) -> None:
        """Map and pin the host copy, unless it is the one that is mapped already."""
        if self._file and self._file.inode == Path(path).stat().st_ino:
            return
        self.shutdown()
        self._file = file = MappedFile(path)
        self._weights = {name: file.tensor(location) for name, location in locations.items()}
        if self.device.type != "cpu" and is_pin_memory_available():
            from vllm.v1.kv_offload.cpu.host_register import host_register

            self._pinned = host_register(file.bytes.data_ptr(), len(file.bytes))

    def _patch(self, plan: Plan, message: UpdateMessage, changes: MappedFile) -> None:
        for name in message.whole:
            for destination in plan[name]:
                destination.copy(self._weights[name])
        for name, (positions, values) in message.sparse.items():
            for destination in plan[name]:
                destination.patch(self._weights[name].shape, changes.tensor(positions), changes.tensor(values))

    def _reload(self) -> None:
        """Load every tensor through the model's own loader. The first reload also finds what may be patched."""
        start_reload(self.model)
        traced: Plan = {}
        if self._plan is None:
            traced = trace_loader(self.model, self._weights)
            self._plan = {}
            self._only_copied = set(traced)
        # A loader that does more than copy a tensor gets a clone, since it might alter or keep the original.
        weights = self._weights.items()
        self.model.load_weights((name, each if name in self._only_copied else each.clone()) for name, each in weights)
        if not traced:
            finish_reload(self.model, self.model_config, self.device)
            return
        with StorageWatch() as watch:
            finish_reload(self.model, self.model_config, self.device)
        self._plan = exact_part(traced, self.model, self._weights, watch.used)

    def _reload_drafter(self, locations: dict[str, Location]) -> None:
        """Load the drafter, which vLLM has made `self.model` for this update. It is never patched."""
        assert self._file is not None
        start_reload(self.model)
        # The loader gets clones, since it might alter or keep what it is given.
        self.model.load_weights((name, self._file.tensor(location).clone()) for name, location in locations.items())
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self._file and self._pinned:
            from vllm.v1.kv_offload.cpu.host_register import host_unregister

            host_unregister(self._file.bytes.data_ptr())
        self._file = None
        self._pinned = False
        self._weights = {}
        self._plan = None
