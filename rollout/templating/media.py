"""Finds the images, video and audio that a data set keeps in columns beside a task's prompt, as verl and TRL do."""

import re
from collections.abc import Mapping
from typing import Any

from bridge.errors import UserError

# For each medium, the columns that may hold it.
COLUMNS = {medium: (medium, f"{medium}s", f"{medium}_url") for medium in ("image", "video", "audio")}
_FILE_OR_URL = re.compile(
    r"^(data:|https?://)|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)\W*$", re.IGNORECASE
)


def _is_medium(value: Any) -> bool:
    """Return whether a cell holds media or says where they are. The name of a container's image does not count."""
    if isinstance(value, list):
        return any(map(_is_medium, value))
    if isinstance(value, str):
        return bool(_FILE_OR_URL.search(value))
    return isinstance(value, bytes | dict) and bool(value)


def refuse_media(prompt: Any, columns: Mapping[str, Any], origin: str, model_has_tower: bool) -> None:
    """Raise `UserError` if the prompt of the row at `origin` comes with media, which the model would never be shown.

    A prompt does if it has a placeholder such as `<image>` for a column. For a model that could read them, any column
    of media counts.
    """
    for medium, names in COLUMNS.items():
        for column in names:
            value = columns.get(column)
            if value and (f"<{medium}>" in str(prompt) or (model_has_tower and _is_medium(value))):
                raise UserError(
                    f"{origin}: the column {column!r} adds {medium} input to the prompt, but Tandem trains on "
                    "text only. Remove these rows. If only the reward reads that column, rename it."
                )
