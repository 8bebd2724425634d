"""Implements `tandem pull`, which keeps a HuggingFace folder at the newest version for any engine to load."""

import logging
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from bridge.errors import UserError
from bridge.hf import untrained
from bridge.hf.export import atomic_folder, is_occupied, keep_other_files, write_model
from bridge.hf.model_folder import ModelFolder
from bridge.hf.tensors import as_lazy, read_all
from bridge.sync.folder import MARKER, write_marker
from bridge.sync.weight_source import Pulled, WeightSource

log = logging.getLogger(__name__)


def mirror(source: str, target: Path, follow: bool) -> None:
    """Write the newest version of `source` to `target`. With `follow`, keep doing so until interrupted."""
    with closing(_open(source, target)) as upstream:
        while follow:
            if pulled := upstream.poll():
                _write(pulled, upstream, target)
                del pulled  # Otherwise its large arrays of changed positions stay in memory during the next poll.
        try:
            pulled = upstream.pull()
        except ValueError as error:
            raise UserError(str(error)) from None
        if pulled is None:
            raise UserError(f"{source} has no version yet. With --follow, this command waits for one.")
        _write(pulled, upstream, target)


def _open(source: str, target: Path) -> WeightSource:
    """Open `source` with the weights that an earlier pull left in `target`, so that only changes are downloaded."""
    trained: dict[str, np.ndarray] = {}
    others: dict[str, np.ndarray] = {}
    if (target / MARKER).is_file():
        with suppress(UserError):
            folder = ModelFolder(target, multi_token=None)
            trained = {name: folder.read(name) for name in folder.stored}
            others = read_all(untrained.of_folder(folder))
    elif is_occupied(target):
        raise UserError(f"{target} exists, and `tandem pull` did not write it. Name a new or empty folder.")
    return WeightSource(source, trained, in_place=True, untrained=others)


def _write(pulled: Pulled, upstream: WeightSource, target: Path) -> None:
    with atomic_folder(target) as path:
        write_marker(path, pulled.version)
        client, others = upstream.client, as_lazy(upstream.untrained)
        write_model(
            path, *as_lazy(pulled.weights), client.config, upstream.files(), adapter=client.adapter, untrained=others
        )
        keep_other_files(target, path)
    log.info("%s holds version %d.", target, pulled.version.number)
