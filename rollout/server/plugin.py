"""The entry point through which every vLLM process learns of Tandem's weight transfer."""

TRANSFER_BACKEND = "tandem"


def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    # By name, so that a vLLM that has nothing to do with Tandem imports no more than this file.
    WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, "rollout.server.worker", "FileTransfer")
