"""`tandem eval`: score the model, or checkpoints of it, on the held-out sets."""

import json
import logging
import os
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.errors import UserError
from bridge.hf.adapter import ADAPTER_CONFIG, Adapter, read_adapter
from bridge.hf.fp8 import config_for, in_fp8
from bridge.hf.model_folder import CONFIG, ModelFolder, read_companions
from bridge.hf.tensors import layout_of
from bridge.models.architecture import read_architecture
from bridge.models.names import is_derived, published_dtype
from bridge.transfer.manifest import content_digest
from bridge.transfer.service import WeightService
from bridge.versions import NO_VERSION, Version
from rollout.model_identity import Files, describe, difference
from tandem.config import RunConfig, load_config
from tandem.inputs.model import CheckedModel, read_model
from tandem.inputs.offer import offering
from tandem.inputs.rollout_args import make_args
from tandem.inputs.tasks import read_evaluator
from tandem.launch.launcher import Launcher, plan_servers
from tandem.launch.placement import Placement
from tandem.reporting.console import ConsoleReporter, print_scores
from tandem.reporting.join_command import log_join_command
from tandem.reporting.status_service import StatusService

log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    """A model, an adapter or a checkpoint to score."""

    name: str
    step: int
    config: Mapping[str, Any]
    """Its config.json. A PEFT adapter has none, so this is then empty."""
    tensors: Mapping[str, Callable[[], np.ndarray]]
    """For each tensor, a function that reads it."""
    adapter: Adapter | None = None
    files: Files | None = None


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    evaluate(load_config(arguments.CONFIG, flags), arguments.MODEL, arguments.output)


def evaluate(config: RunConfig, names: Sequence[str], output: Path | None) -> None:
    """Score the models in `names`, by sending their weights to servers of model.path. With none, score model.path."""
    model = read_model(config)
    args = make_args(config, model)
    evaluator = read_evaluator(config, args)
    if not evaluator:
        raise UserError("There is nothing to evaluate on. Set eval.path.")
    candidates = [_read_candidate(name) for name in names]
    if not names and model.folder.adapter_factors:  # The servers start on the base, so they must be sent the adapter.
        candidates = [_adapter_candidate(model.name, model.folder.adapter_factors, model.adapter)]
    _check_candidates(candidates, model)
    sends_weights = bool(candidates)

    # The candidates decide whether the servers take adapters, whatever the config trains.
    lora_rank = max((candidate.adapter.rank for candidate in candidates if candidate.adapter), default=0)
    config.lora.rank = 0
    for group in (config.server, *config.server.groups.values()):
        group.max_lora_rank = lora_rank
    if not sends_weights:
        args.servers.router.expect(model.expected_untrained)
    elif lora_rank:  # An adapter need not say what its base is, and a server keeps the base that it started with.
        args.servers.router.expect(replace(model.expected_untrained, untrained=False))
    output = _make_output_folder(config, output)

    store = WeightStore()
    weights = WeightService(store).as_services() if sends_weights else None
    progress = ConsoleReporter(None)
    placement = plan_servers(config, beside_trainer=False, updates=sends_weights, routing=False)
    launcher = Launcher(config, placement, args.servers, output, progress)
    listen = _listen_address(config, placement, sends_weights)
    status = StatusService(progress, args.servers)
    results = []
    with (
        progress.shown(),
        offering(config, model, has_versions=sends_weights) as offer,
        launcher.running_without_trainer(model.folder.path, listen, status, weights, offer) as address,
    ):
        log_join_command(config, address)
        for number, candidate in enumerate(candidates or [Candidate(config.model.path, 0, {}, {})]):
            version = _publish(store, number, candidate, config, model) if sends_weights else NO_VERSION
            evaluation = evaluator.run(version, candidate.step, launcher.on_wait)
            results.append((candidate.name, evaluation.scores))
            (output / f"{number}.jsonl").write_text("".join(f"{sample.to_json()}\n" for sample in evaluation.samples))
            line = {"model": candidate.name, "step": candidate.step, **evaluation.metrics}
            with (output / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")
    print_scores(results)
    log.info("The scores and samples are in %s.", output)


def _adapter_candidate(name: str, weights: Mapping[str, np.ndarray], adapter: Adapter | None) -> Candidate:
    return Candidate(name, 0, {}, {tensor: partial(weights.__getitem__, tensor) for tensor in weights}, adapter)


def _read_candidate(name: str) -> Candidate:
    """Open a PEFT adapter, a checkpoint or run folder, or a HuggingFace model."""
    if Path(name, ADAPTER_CONFIG).exists():
        return _adapter_candidate(name, *read_adapter(Path(name)))
    if "://" in name or (Path(name).is_dir() and not Path(name, CONFIG).exists()):
        os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would take the servers' accelerator.
        try:
            from bridge.convert.folders import find_checkpoint, model_tensors
        except ImportError:
            raise UserError(f"Reading {name} needs Orbax. Install Tandem with its `trainer` extra.") from None
        if checkpoint := find_checkpoint(name, None):
            layout, read = model_tensors(checkpoint, "float32")
            tensors = {tensor: partial(read, tensor) for tensor in layout}
            info = checkpoint.info
            return Candidate(name, info.step, checkpoint.config, tensors, info.adapter, checkpoint.files)
    folder = ModelFolder(name)
    folder.checked_parameters()
    tensors = {tensor: partial(folder.weight, tensor) for tensor in folder.source_dtypes()}
    return Candidate(name, 0, folder.config, tensors, files=read_companions(folder.path))


def _check_candidates(candidates: Sequence[Candidate], model: CheckedModel) -> None:
    """Refuse a candidate that servers of `model` would not score correctly, given only its weights."""
    has_adapters = any(candidate.adapter for candidate in candidates)
    if has_adapters and not all(candidate.adapter for candidate in candidates):
        raise UserError("A server takes either adapters or whole models. Evaluate the two kinds separately.")
    base_digest = content_digest(model.folder.shapes, model.folder.read) if has_adapters else ""
    for candidate in candidates:
        if candidate.adapter and candidate.adapter.base_digest not in ("", base_digest):
            raise UserError(f"{candidate.name} is an adapter for another base than model.path.")
        if not candidate.config:
            continue
        same_context = {"max_position_embeddings": model.architecture.max_position_embeddings}
        if read_architecture(candidate.config).policy.model_copy(update=same_context) != model.architecture.policy:
            raise UserError(f"{candidate.name} has another architecture than model.path. Give it as --model.path.")
        # The servers keep the tokenizer and the stop tokens of model.path.
        identity = describe(candidate.name, candidate.config, candidate.files or {})
        if identity.tokenizer and (how_it_differs := difference(identity, model.expected.model)):
            raise UserError(f"{how_it_differs} Give it as --model.path.")


def _make_output_folder(config: RunConfig, output: Path | None) -> Path:
    if output and output.exists() and any(output.iterdir()):
        raise UserError(f"{output} is not empty. Name a new folder.")
    output = output or Path(config.run_dir, "eval", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    output.mkdir(parents=True, exist_ok=True)
    return output


def _listen_address(config: RunConfig, placement: Placement, sends_weights: bool) -> str:
    """Choose a free port, since a trainer may hold weights.listen, unless servers elsewhere must find this process."""
    starts_policy_servers = any(server.group not in config.models for server in placement.servers)
    has_policy_servers = starts_policy_servers or (config.rollout.servers and not sends_weights)
    awaits_frozen_model = any(frozen.must_join for frozen in config.models.values())
    return "127.0.0.1:0" if has_policy_servers and not awaits_frozen_model else config.weights.listen


def _publish(store: WeightStore, number: int, candidate: Candidate, config: RunConfig, model: CheckedModel) -> Version:
    """Publish a candidate in the dtype that training publishes, so that it gets the score that training reports."""
    weights = {
        name: read_tensor().astype(published_dtype(name, config.weights.dtype))
        for name, read_tensor in candidate.tensors.items()
        if not is_derived(name, model.folder.tied)
    }
    if model.quantized and not candidate.adapter:
        layout, read = in_fp8(layout_of(weights), weights.__getitem__, candidate.config or model.folder.config)
        weights = {name: read(name) for name in layout}
    model_config = candidate.config and config_for(candidate.config, config.weights.quantization)
    store.push({WEIGHTS_SEQ_NO: number, "weights": weights}, config=model_config, adapter=candidate.adapter)
    return Version(store.lineage, number)
