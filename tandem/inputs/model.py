"""Reads the policy's model folder and checks it against the run's settings, without loading the weights."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from bridge.errors import UserError
from bridge.hf import untrained
from bridge.hf.adapter import Adapter, peft_config
from bridge.hf.fp8 import config_for, quantized_parameters
from bridge.hf.lora import read_changes, uniform_factors
from bridge.hf.model_folder import CHAT_TEMPLATE, ModelFolder, read_companions
from bridge.hf.tensor_names import has_tower
from bridge.hf.tensors import NO_TENSORS, LazyTensors
from bridge.models.architecture import Architecture, fp8_block, read_architecture
from bridge.models.multi_token import with_multi_token
from bridge.models.names import Parameter, adapted_modules, adapter_parameters
from bridge.transfer.manifest import content_digest
from rollout.data.prompts import read_template
from rollout.episodes.validation import Limits
from rollout.model_identity import Expected, describe, digest_weights
from tandem.config import RunConfig
from tandem.inputs.origin import open_origin

# The key in a fingerprint of the adapter that a run continues.
ADAPTER_PART = "adapter weights"


@dataclass(frozen=True)
class CheckedModel:
    """The model that a run starts from. The properties that read its weights do so on first use, and only once."""

    name: str
    """`model.path`, as the user gave it."""

    base_name: str
    """The folder or hub name of the whole model. It differs from `name` for an adapter, a checkpoint or a run."""

    folder: ModelFolder
    architecture: Architecture

    limits: Limits
    """The vocabulary and the context that every sample must fit."""

    files: dict[str, bytes]
    """The tokenizer and the other small files that go beside the weights in a checkpoint or an export."""

    published_config: dict[str, Any]
    """The config.json that goes with each published version."""

    quantized: list[Parameter]
    """The parameters that are published in FP8."""

    adapter_config: dict[str, Any] | None
    """The PEFT config of the run's LoRA adapter, if it trains one."""

    @cached_property
    def trained_folder(self) -> ModelFolder:
        """`folder`, with the multi-token layer among the trained tensors if the run trains it."""
        return self.folder.with_multi_token() if self.architecture.multi_token else self.folder

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        """Digests of the tokenizer and of the first rows of every tensor, which identify the model wherever it is."""
        # A tensor that stacks experts is cut along two axes, since two whole experts of each layer are gigabytes.
        starts = {name: (slice(0, 2),) * max(1, len(shape) - 1) for name, shape in self.folder.shapes.items()}
        first_rows = (self.folder.read(name, starts[name]).tobytes() for name in sorted(starts))
        tokenizer = self.files.get("tokenizer.json", b"")
        parts = {"weights": xxh3_64_hexdigest(b"".join(first_rows)), "tokenizer files": xxh3_64_hexdigest(tokenizer)}
        # A is left out, because the rows that fill it up to the run's rank depend on the seed.
        if of_b := [factor for name, factor in sorted(self.folder.adapter_factors.items()) if ".lora_B." in name]:
            digests = [xxh3_64_hexdigest(factor.tobytes()) for factor in of_b]
            parts[ADAPTER_PART] = xxh3_64_hexdigest("".join(digests).encode())
        return parts

    @cached_property
    def adapter(self) -> Adapter | None:
        """The run's LoRA adapter, with a digest of the base weights that it belongs to."""
        if self.adapter_config is None:
            return None
        return Adapter(self.adapter_config, content_digest(self.folder.shapes, self.folder.read))

    @cached_property
    def untrained(self) -> LazyTensors:
        """The tensors that every copy of the trained model gets unchanged. An adapter leaves them in its base."""
        if self.adapter_config is not None:
            return NO_TENSORS
        layout, read = untrained.of_folder(self.trained_folder)
        return layout, cache(read)  # Checkpoints and publishing share one copy in memory.

    @cached_property
    def expected(self) -> Expected:
        """What a server of the policy must have loaded, if it will be sent weights."""
        return Expected(describe(self.base_name, self.folder.config, self.files))

    @cached_property
    def expected_untrained(self) -> Expected:
        """What a server of the policy must have loaded, if it will be sent no weights."""
        return Expected(self.expected.model, digest_weights(self.folder), untrained=True)


def read_model(config: RunConfig, with_weights: bool = True) -> CheckedModel:
    """Open `model.path`, and refuse settings that do not suit it.

    If it is an adapter, this fills in the settings of `config.lora` that the user has not given. Without
    `with_weights`, only the small files of a model on the hub are downloaded, and no checkpoint is converted.
    """
    origin = open_origin(config, with_weights)
    folder = origin.folder
    _check_multi_token(config, folder)
    trained_config = with_multi_token(folder.config, bool(config.algorithm.mtp_weight))
    architecture = read_architecture(trained_config)
    lora, quantization = config.lora, config.weights.quantization
    adapted = adapted_modules(architecture, lora.targets)
    if lora.rank and not adapted:
        possible = ", ".join(adapted_modules(architecture))
        why = " In a mixture-of-experts model only attention takes adapters." if architecture.experts else ""
        raise UserError(f"lora.targets names no projection that this model can adapt.{why} Add any of {possible}.")
    if config.algorithm.balance_weight and not architecture.experts:
        raise UserError(
            f"algorithm.balance_weight needs a mixture-of-experts model, but {config.model.path} is dense. "
            "Remove the setting."
        )
    if lora.rank and quantization:
        raise UserError("weights.quantization is for whole models. For LoRA in FP8, start from a model in FP8.")
    if fp8_block(folder.config) and not (lora.rank or quantization):
        raise UserError(f'{config.model.path} is in FP8, so its servers need weights.quantization = "fp8".')

    files = read_companions(folder.path)
    if template := read_template(config.model):
        files[CHAT_TEMPLATE] = template.encode()
    adapter_config = peft_config(origin.name, lora.rank, lora.alpha, adapted, has_tower(folder.config))
    model = CheckedModel(
        name=config.model.path,
        base_name=origin.name,
        folder=folder,
        architecture=architecture,
        limits=Limits(architecture.vocab_size, _context(config, architecture), architecture, config.truncation.is_on),
        files=files,
        published_config=config_for(trained_config, quantization),
        quantized=quantized_parameters(architecture) if quantization else [],
        adapter_config=adapter_config if lora.rank else None,
    )
    if origin.adapter:
        _add_adapter(model, origin.adapter, config, with_weights)
    return model


def _check_multi_token(config: RunConfig, folder: ModelFolder) -> None:
    """Refuse the settings that need a multi-token layer, if the model has none that they can use."""
    drafts = any(group.speculative_tokens for group in config.server.all_groups().values())
    if not (config.algorithm.mtp_weight or drafts):
        return
    read_architecture(folder.config)  # Any other fault of the config is not these settings'.
    try:
        read_architecture(with_multi_token(folder.config))
    except UserError as error:
        setting = "algorithm.mtp_weight" if config.algorithm.mtp_weight else "server.speculative_tokens"
        raise UserError(f"{setting} cannot be used with {config.model.path}. {error} Remove the setting.") from None
    if config.algorithm.mtp_weight and config.lora.rank:
        raise UserError(
            "algorithm.mtp_weight cannot be used with LoRA, because vLLM's drafter takes no adapter. "
            "Remove it or lora.rank."
        )


def _add_adapter(model: CheckedModel, adapter: Path, config: RunConfig, with_weights: bool) -> None:
    """Make the run's adapter start as the one in the folder `adapter`."""
    changes, lora = read_changes(adapter, model.folder.config), config.lora
    parameters = adapter_parameters(model.architecture, lora.rank, lora.targets)
    model.folder.adapter_factors = uniform_factors(model.name, changes, parameters, lora.scale, config.seed)
    if with_weights and model.adapter and changes.base_digest not in ("", model.adapter.base_digest):
        raise UserError(f"{model.base_name} is not the base that {model.name} was trained on. Set lora.base to that.")


def _context(config: RunConfig, architecture: Architecture) -> int:
    """Return the most tokens that a prompt and its response may have together."""
    groups = config.server.all_groups().values()
    on_servers = min(group.max_model_len or architecture.max_position_embeddings for group in groups)
    return min(on_servers, config.rollout.max_total_tokens or on_servers)


def run_identity(config: RunConfig, model: CheckedModel) -> dict[str, Any]:
    """Return the values that decide a run's samples. Processes that share a buffer must agree in them."""
    return {
        "model": " ".join(model.fingerprint.values()),
        "seed": config.seed,
        "tasks": [Path(path).name for task_set in config.data.all_sets().values() for path in task_set.paths],
        "reward": Path(config.rollout.custom_rm_path or config.rollout.rm_type or "").name,
        "rollout.temperature": config.rollout.temperature,
        **{f"rollout.{name}": value for name, value in config.truncation.params.items()},
    }
