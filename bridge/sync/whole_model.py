"""Reads one whole model, or one LoRA adapter, from a sync folder."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.hf import untrained
from bridge.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, read_adapter
from bridge.hf.model_folder import CONFIG, INDEX, SINGLE_FILE, ModelFolder, is_companion, read_companions
from bridge.hf.tensors import read_all
from bridge.sync.folder import MARKER, SyncFolder

# The files that make up one version, each with a token that changes when the file does.
Fingerprint = frozenset[tuple[str, str]]


class WholeModel(NamedTuple):
    """What a model folder holds."""

    weights: dict[str, np.ndarray]
    untrained: dict[str, np.ndarray]
    config: dict[str, Any] | None
    adapter: Adapter | None
    files: dict[str, bytes]


def fingerprint_of(folder: SyncFolder, model: str, names: Iterable[str]) -> Fingerprint | None:
    """Return the fingerprint of the files `names` in the folder `model`, or None if one of them is missing."""
    try:
        return frozenset((name, f"{model} {folder.fs.ukey(f'{model}/{name}')}") for name in names)
    except (FileNotFoundError, NotADirectoryError):  # It was just removed, or it is a link to nothing.
        return None


def whole_fingerprint(folder: SyncFolder, model: str) -> Fingerprint | None:
    """Return the fingerprint of the whole model in the folder `model`, or None if one of its files is missing."""
    names = folder.names_in(model)
    needed = {CONFIG, SINGLE_FILE}
    if ADAPTER_CONFIG in names and not {SINGLE_FILE, INDEX} & names:
        needed = {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    elif SINGLE_FILE not in names and INDEX in names:
        try:
            needed = {CONFIG, INDEX, *json.loads(folder.fs.cat_file(f"{model}/{INDEX}"))["weight_map"].values()}
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, AttributeError):
            return None  # A link to nothing, or an index that is half written.
    return fingerprint_of(folder, model, needed | (names & {MARKER})) if needed <= names else None


def read_whole(
    folder: SyncFolder, model: str, fingerprint: Fingerprint, with_weights: bool = True, with_untrained: bool = False
) -> WholeModel | None:
    """Read the model that has `fingerprint`. Returns None if it changed while it was being read.

    Without `with_weights`, only its small files are read. An adapter is always read in full.
    """
    names = dict(fingerprint).keys()
    is_adapter = ADAPTER_CONFIG in names
    with _local(folder, model, names if with_weights or is_adapter else ()) as path:
        config = adapter = None
        weights: dict[str, np.ndarray] = {}
        others = {}
        if is_adapter:
            weights, adapter = read_adapter(path)
        else:
            stored = ModelFolder(path, multi_token=None)
            config = stored.config
            if with_weights:
                weights = {name: stored.read(name) for name in stored.stored}
                others = read_all(untrained.of_folder(stored)) if with_untrained else {}
        files = read_companions(path)
    if whole_fingerprint(folder, model) != fingerprint:
        return None
    return WholeModel(weights, others, config, adapter, files)


@contextmanager
def _local(folder: SyncFolder, model: str, names: Iterable[str]) -> Iterator[Path]:
    """Yield a local path to a model folder. Of a remote one, `names` and the companion files are downloaded."""
    if folder.is_local:
        yield Path(model)
        return
    found = (file.removeprefix(f"{model}/") for file in folder.fs.find(model))
    with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:
        for name in {*names, *filter(is_companion, found)}:
            Path(scratch, name).parent.mkdir(exist_ok=True)
            folder.fs.get_file(f"{model}/{name}", f"{scratch}/{name}")
        yield Path(scratch)
