"""Loads a safetensors file into the running model. This runs in each of vLLM's workers."""

from dataclasses import dataclass

from safetensors import safe_open
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from bridge.layouts import Part


@dataclass
class WeightFile(WeightTransferUpdateInfo):
    path: str
    parts: dict[str, Part]


class FileTransfer(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = WeightFile

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """A file needs no connection."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: WeightFile) -> None:
        with safe_open(update_info.path, "pt") as file:
            parts = ((name, Part(*part)) for name, part in update_info.parts.items())
            self.model.load_weights((name, file.get_tensor(part.source)[part.index]) for name, part in parts)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Nothing stays open between updates."""
