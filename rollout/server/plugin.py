"""The entry point that every vLLM process runs. It adds weight transfer and MiMo, redacts the log and bounds masks."""

import os

from rollout.server.log_redaction import SETTINGS_TO_HIDE, hide_inherited
from rollout.server.sampling_masks import REPORTS_MASKS, drop_large_masks

TRANSFER_BACKEND = "tandem"


def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    # Registered by module name, so that only a vLLM that uses this backend imports it.
    from rollout.server import mimo_config

    mimo_config.register()
    WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, "rollout.server.weights.worker", "FileTransfer")
    if SETTINGS_TO_HIDE in os.environ:
        hide_inherited()
    if REPORTS_MASKS in os.environ:
        drop_large_masks()
