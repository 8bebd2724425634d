"""Writes a temporary copy of a model that vLLM cannot load as it is stored, or that is to be served in FP8."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from bridge.hf.expert_layouts import experts_of
from bridge.hf.export import write_model
from bridge.hf.fp8 import config_for, in_fp8
from bridge.hf.model_folder import CONFIG, INDEX, ModelFolder, read_companions, read_json, write_companions
from bridge.hf.moonlight_tokenizer import converted_files
from bridge.hf.tensor_names import has_tower, name_in_memory
from bridge.models.architecture import is_mxfp4
from bridge.models.multi_token import COUNT_KEYS

log = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"


@contextmanager
def prepared(
    model: ModelFolder, quantization: str | None, keeps_mxfp4: bool, drafts: bool = False
) -> Iterator[ModelFolder]:
    """Yield a folder that vLLM can start from: `model` itself, or a temporary copy.

    A copy is needed to quantize, and for a Mixtral saved by transformers 5, whose tensor names vLLM does not know.
    Unless the server `keeps_mxfp4`, experts in MXFP4 are unpacked to bfloat16, as they are in the trainer.
    If it `drafts`, the model must have a multi-token layer, and a quantized copy includes that.
    """
    if drafts:
        model.with_multi_token().checked_parameters()
    stored = model.stored if experts_of(model.config) else {}
    sources = {name: tensor.source for name, tensor in stored.items() if ".experts." not in name}
    renamed = any(name != name_in_memory(source, model.config) for name, source in sources.items())
    unpacks = bool(stored) and is_mxfp4(model.config) and not keeps_mxfp4
    files = _without_suppressed_tokens(model) | converted_files(model.path)
    if not (quantization or renamed or unpacks):
        with _with_files(model, files) if files else nullcontext(model) as unchanged_weights:
            yield unchanged_weights
        return
    if quantization:
        model = model.with_multi_token() if drafts else model
        model.checked_parameters()
        config = config_for(model.config, quantization)
        source = {name: (np.dtype(dtype), model.stored[name].shape) for name, dtype in model.source_dtypes().items()}
        # A model that is stored in FP8 goes through bfloat16, as it does in the trainer. The copy then has exactly the
        # bits of the trainer's first version.
        layout, read = in_fp8(source, lambda name: model.weight(name).astype(source[name][0]), config)
    else:
        config = model.config
        layout = {name: (model.dtype(name), shape) for name, shape in model.shapes.items()}
        read = model.read
    with tempfile.TemporaryDirectory(prefix="tandem-model-") as scratch:
        log.info("Writing a copy of the model for vLLM to %s.", scratch)
        write_model(Path(scratch), layout, read, config, read_companions(model.path) | files)
        _count_multi_token_layers(Path(scratch), model)
        yield ModelFolder(scratch)


def _count_multi_token_layers(copy: Path, model: ModelFolder) -> None:
    """Give the copy the model's count of multi-token layers, so that the server knows their tensors in a version."""
    counts = {key: model.config[key] for key in COUNT_KEYS if key in model.config}
    (copy / CONFIG).write_text(json.dumps(read_json(copy / CONFIG) | counts))


def _without_suppressed_tokens(model: ModelFolder) -> dict[str, bytes]:
    """Return the files to replace, so that every token can be sampled, as the trainer assumes.

    vLLM's Gemma 4 applies `suppress_tokens` even when it is told to ignore the generation config.
    """
    path = model.path / GENERATION_CONFIG
    generation = read_json(path) if has_tower(model.config) and path.exists() else {}
    suppressed = generation.pop("suppress_tokens", None)
    return {GENERATION_CONFIG: json.dumps(generation).encode()} if suppressed else {}


@contextmanager
def _with_files(model: ModelFolder, files: dict[str, bytes]) -> Iterator[ModelFolder]:
    """Yield a temporary folder in which `files` replace the model's own. Its weights are links to the model's."""
    with tempfile.TemporaryDirectory(prefix="tandem-model-") as scratch:
        write_companions(Path(scratch), read_companions(model.path) | files)
        for file in (*model.path.glob("*.safetensors"), *model.path.glob(INDEX)):
            Path(scratch, file.name).symlink_to(file.absolute())
        yield ModelFolder(scratch)


def discard_weights(copy: ModelFolder) -> None:
    """Delete the copy's weights once vLLM has loaded them, so that a killed server does not leave them on disk."""
    for file in copy.path.glob("*.safetensors"):
        file.unlink()
