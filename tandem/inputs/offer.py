"""Works out what a command offers to servers that start without a model."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from bridge.hf.model_folder import weight_files
from bridge.net.rpc import Services
from bridge.offer.folder import FolderOffer
from bridge.offer.local import LocalOffer
from bridge.offer.service import OfferService
from bridge.transfer.service import WeightService
from bridge.transfer.store import WeightStore
from bridge.v1.offer_pb2 import OfferedSettings
from tandem.config import RunConfig
from tandem.inputs.model import CheckedModel


def offered_settings(config: RunConfig, model_context: int) -> OfferedSettings:
    """Return the settings of the run's own servers that depend on the run, and not on the machine."""
    groups = [group for name, group in config.server_groups().items() if name not in config.models]
    return OfferedSettings(
        max_lora_rank=max(group.max_lora_rank for group in groups),
        max_model_len=min((group.max_model_len for group in groups if group.max_model_len), default=0),
        least_context=min(config.rollout.max_total_tokens or 0, model_context),
        fp8=any(group.quantization for group in groups),
        float32=config.weights.dtype == "float32",
        report_kept_tokens=any(group.report_kept_tokens for group in groups),
        omit_routed_experts=not config.rollout.routing_replay,
        drain=all(group.drain for group in groups),
        speculative_tokens=min(group.speculative_tokens for group in groups),
    )


@contextmanager
def offering(
    config: RunConfig, model: CheckedModel, folder: str | None = None, has_versions: bool = True
) -> Iterator[Services]:
    """Yield the services that give servers the model, and also write the offer to the sync `folder`, if there is one.

    Unless the command `has_versions` to publish, servers get the model's own weights, and an empty weight service.
    A base may be a thousand times as large as its adapters, so the folder gets it only with `weights.write_base`.
    """
    settings = offered_settings(config, model.architecture.max_position_embeddings)
    has_base = bool(settings.max_lora_rank) or not has_versions
    base = [model.folder.path / name for name in weight_files(model.folder.path)] if has_base else []
    with ExitStack() as stack:
        offer = stack.enter_context(closing(LocalOffer(model.base_name, settings, model.files, base)))
        if folder:
            without_base = LocalOffer(model.base_name, settings, model.files)
            stack.enter_context(FolderOffer(folder).writing(offer if config.weights.write_base else without_base))
        no_versions = {} if has_versions else WeightService(WeightStore()).as_services()
        yield {**OfferService(offer).as_services(), **no_versions}
