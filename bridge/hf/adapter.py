"""Reads and writes a LoRA adapter in PEFT's folder format. An adapter identifies its base by the weights' digest."""

import json
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from bridge.errors import UserError
from bridge.hf.model_folder import (
    CONFIG,
    MODEL_CODE,
    PROCESSOR_FILES,
    holds_weights,
    locate,
    read_companions,
    read_json,
    write_companions,
)
from bridge.models.architecture import NESTED_PREFIX

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Older versions of PEFT saved a pickle of torch's, which only torch can read safely. This program converts it.
PICKLED_WEIGHTS = "adapter_model.bin"
CONVERT_PICKLE = (
    f'import torch, safetensors.torch as st; weights = torch.load("{PICKLED_WEIGHTS}", "cpu", weights_only=True); '
    f'st.save_file({{k: v.contiguous().clone() for k, v in weights.items()}}, "{ADAPTER_WEIGHTS}")'
)


class Adapter(NamedTuple):
    """Describes a LoRA adapter, without its weights."""

    config: dict[str, Any]  # The content of PEFT's adapter_config.json.
    base_digest: str  # The content digest of the base model. It is empty if another program wrote the adapter.

    @property
    def rank(self) -> int:
        return self.config["r"]


def peft_config(base: str, rank: int, alpha: float, targets: list[str], has_tower: bool = False) -> dict[str, Any]:
    """Return the content of adapter_config.json for an adapter on the modules `targets` of the model `base`."""
    fixed = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "lora_dropout": 0.0, "bias": "none"}
    if has_tower:  # A tower has modules with the same names, which PEFT would adapt too.
        fixed["exclude_modules"] = f"(?!{re.escape(NESTED_PREFIX)}).*"
    return fixed | {"base_model_name_or_path": base, "r": rank, "lora_alpha": alpha, "target_modules": targets}


def write_adapter(
    folder: Path,
    weights: Mapping[str, np.ndarray],
    adapter: Adapter,
    files: Mapping[str, bytes],
    on_file: Callable[[Path], object] = lambda _: None,
) -> None:
    """Write an adapter and the companion `files` into `folder`, leaving out the base model's config.json.

    `on_file` is called with each finished file, and with the adapter's config last.
    """
    folder.mkdir(parents=True, exist_ok=True)
    companions = {name: content for name, content in files.items() if name != CONFIG}
    write_companions(folder, companions)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter.config, indent=2) + "\n")
    try:
        save_file(dict(weights), folder / ADAPTER_WEIGHTS, {"format": "pt", "base_digest": adapter.base_digest})
    except SafetensorError as error:
        raise UserError(f"Cannot write {folder / ADAPTER_WEIGHTS}: {error}") from None
    (folder / ADAPTER_WEIGHTS).chmod((folder / ADAPTER_CONFIG).stat().st_mode)  # safetensors makes its files private.
    for name in (*companions, ADAPTER_WEIGHTS, ADAPTER_CONFIG):
        on_file(folder / name)


def find_adapter(name: str, with_weights: bool = True) -> Path | None:
    """Return the folder of the PEFT adapter `name`, which is downloaded if it is on the hub. Anything else gives None.

    A whole model with an adapter's files beside its own counts as the whole model.
    """
    if "://" in name:
        return None
    folder = locate(name, with_weights=False, also=[ADAPTER_CONFIG])
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    if (folder / CONFIG).exists() and (not Path(name).exists() or holds_weights(folder)):
        return None
    return locate(name, with_weights=False, also=[ADAPTER_CONFIG, ADAPTER_WEIGHTS]) if with_weights else folder


def base_name(name: str, config: Mapping[str, Any], advice: str) -> str:
    """Return the absolute folder or the hub name of the base that the config of the adapter `name` gives.

    `advice` starts a sentence that tells the user how to name the base instead.
    """
    base = config.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise UserError(
            f"The adapter {name} does not name its base model. {advice} to that model's folder or hub name."
        )
    if Path(base).exists():
        return str(Path(base).absolute())
    if base.startswith(("/", ".", "~")) or base.count("/") > 1:
        raise UserError(f"The base of the adapter {name} was in {base}, which does not exist. {advice} to where it is.")
    return base


def companions_with(adapter: Path, base: Path) -> dict[str, bytes]:
    """Return the companion files of the model in `base`, with any tokenizer or template that the adapter has."""
    own = {name: content for name, content in read_companions(adapter).items() if name != CONFIG}
    inherited = read_companions(base)
    if own.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json"}:  # Two tokenizers' files must not be mixed.
        kept = (CONFIG, "generation_config.json", *PROCESSOR_FILES, *MODEL_CODE)
        inherited = {name: file for name, file in inherited.items() if any(fnmatchcase(name, each) for each in kept)}
    return inherited | own


def read_adapter(folder: Path) -> tuple[dict[str, np.ndarray], Adapter]:
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(
            f"{folder} has no {ADAPTER_WEIGHTS}, and Tandem reads only safetensors. If the adapter has an "
            f"{PICKLED_WEIGHTS}, run this in a local copy of its folder: python -c '{CONVERT_PICKLE}'"
        )
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "numpy", backend="pread") as opened:
            weights = {name: opened.get_tensor(name) for name in opened.offset_keys()}
            digest = (opened.metadata() or {}).get("base_digest", "")
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / ADAPTER_WEIGHTS}: {error}") from None
    return weights, Adapter(read_json(folder / ADAPTER_CONFIG), digest)
