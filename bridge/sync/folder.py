"""Defines a sync folder, which holds each version N in `global_step_N/actor/huggingface/`."""

import json
import re
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, ValidationError

from bridge.errors import UserError
from bridge.versions import Version

MODEL = "actor/huggingface"
# This file says which version a model folder holds, and that Tandem may replace the folder. Readers do not require it.
MARKER = "tandem.json"
MAX_MARKER_BYTES = 2**16
# This file holds the changes since the version that was written before.
DELTA = "delta.bin"
# In format 1, every version is a whole model. In format 2, every version has digests, and some are only a delta.
WHOLE_FORMAT, DELTA_FORMAT = 1, 2


class DeltaInfo(BaseModel):
    """Describes a delta file, and the version that it applies to."""

    base_version: int
    base_digest: str
    size: int
    checksum: str


class Marker(BaseModel):
    """The content of `MARKER`. Format 1 has only the first three fields."""

    format_version: int = WHOLE_FORMAT
    lineage: str = ""
    version: int = -1
    digest: str = ""  # The content digest of the trained tensors.
    untrained_digest: str = ""
    delta: DeltaInfo | None = None


def write_marker(folder: Path, version: Version, **fields: Any) -> Path:
    """Write the marker of `version`, in format 1 unless `fields` say otherwise."""
    content = {"format_version": WHOLE_FORMAT, "lineage": version.lineage, "version": version.number}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).write_text(json.dumps(content | fields) + "\n")
    return folder / MARKER


class SyncFolder:
    """A sync folder, which is local or at an fsspec URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self.fs, self.root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            advice = " Tandem's `s3` extra has a release that fits." if url.startswith("s3://") else ""
            raise UserError(f"Cannot open {url}: {str(error).rstrip('.')}.{advice}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def step(self, number: int) -> str:
        return f"{self.root}/global_step_{number}"

    def _list(self, path: str, detail: bool) -> list[Any]:
        self.fs.invalidate_cache()
        try:
            return self.fs.ls(path, detail=detail)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def names_in(self, path: str) -> set[str]:
        return set(map(_last_part, self._list(path, detail=False)))

    def sizes_in(self, path: str) -> dict[str, int]:
        """Return the size of everything directly in `path`, by name."""
        return {_last_part(child["name"]): child["size"] for child in self._list(path, detail=True)}

    def steps(self) -> dict[int, str]:
        """Return the path of each `global_step_N` by N, in ascending order. Incomplete ones are included."""
        matches = [re.fullmatch(r"global_step_(\d{1,18})", name) for name in self.names_in(self.root)]
        return dict(sorted((int(match[1]), f"{self.root}/{match[0]}") for match in matches if match))

    def read(self, path: str, max_bytes: int) -> bytes:
        """Return the start of a file, which is all of it unless it is longer than `max_bytes`."""
        try:
            with self.fs.open(path, "rb") as file:
                return file.read(max_bytes)
        except FileNotFoundError:
            raise UserError(f"{path} is missing.") from None

    def read_marker(self, step: str) -> Marker:
        path = f"{step}/{MODEL}/{MARKER}"
        try:
            marker = Marker.model_validate_json(self.read(path, MAX_MARKER_BYTES))
        except ValidationError as error:
            raise UserError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None
        if marker.format_version > DELTA_FORMAT:
            raise UserError(f"{path} has format {marker.format_version}, which needs a newer release of Tandem.")
        return marker


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
