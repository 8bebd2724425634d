"""Defines the base of all config sections, the `[weights]` section, and the flags of `tandem relay`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from bridge.errors import UserError
from bridge.net.rpc import check_address

# A function or a data set that is given in Python appears in the settings as the text `<python>:NAME`.
OBJECT_PREFIX = "<python>:"

# The default size of the cache in which servers and relays keep a source's model.
CACHE_GIGABYTES = 200

_objects: dict[str, Any] = {}


class Section(BaseModel):
    """The base class of a config section. It rejects unknown keys, and takes help texts from attribute docstrings."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Anchored:
    """Marks a setting that may hold a relative path.

    `resolve(value, base)` makes the value absolute, where `base` is the folder that it is relative to. `takes` lists
    the types of value that `resolve` is called for.
    """

    resolve: Callable[[Any, Path], Any]
    takes: tuple[type, ...] = (str,)


def cache_folder(name: str) -> Path:
    """Return the folder for one kind of cached data, in the user's cache folder."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tandem", name)
    # Path.expanduser would raise if the user has no home folder.
    return Path(os.path.expanduser(folder))  # noqa: PTH111


def absolute(value: str, base: Path) -> str:
    """Return the absolute form of a path that is relative to `base`, with `~` expanded."""
    return os.path.abspath(base / os.path.expanduser(value))  # noqa: PTH100, PTH111 (resolving links breaks venvs)


def absolute_if_present(value: str, base: Path) -> str:
    """Make `value` absolute only if that path exists. Otherwise it is a hub name or a program, and stays as it is."""
    path = absolute(value, base)
    return path if Path(path).exists() else value


def absolute_unless_url(value: str, base: Path) -> str:
    return value if "://" in value else absolute(value, base)


def split_plugin(path: str) -> tuple[str, str]:
    """Split `module.name`, `module:name` or `file.py:name` into the module or file, and the name."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    return module, name


def anchor_plugin(path: str, base: Path) -> str:
    """Make the file in `file.py:name` absolute. A plugin that is named by its module stays as it is."""
    module, name = split_plugin(path)
    return f"{absolute(module, base)}:{name}" if module.endswith(".py") else path


def names_object(path: str) -> bool:
    """Return whether a setting's value stands for a Python object, and not for a file or a module."""
    return path.startswith(OBJECT_PREFIX)


def named_object(path: str) -> Any:
    """Return the function or the data set that `<python>:NAME` stands for."""
    if path not in _objects:
        raise UserError(
            f"{path} stands for an object that a Python program gave to `tandem.run`, and was not saved with the run. "
            "Give the object again, or put a path in its place."
        )
    return _objects[path]


@contextmanager
def naming_objects(replace: bool = False) -> Iterator[Callable[[Any, str], str]]:
    """Yield `name(value, wanted)`, which returns text that stands for `value` until the block ends.

    So settings stay plain text, which can be saved and compared. If another object has the `wanted` name, a number is
    appended to it. With `replace`, a later object of this block takes the name over instead.
    """
    paths: list[str] = []

    def name(value: Any, wanted: str) -> str:
        path = OBJECT_PREFIX + wanted
        number = 1
        while path in _objects and not (path in paths and (replace or _objects[path] is value)):
            number += 1
            path = f"{OBJECT_PREFIX}{wanted}_{number}"
        _objects[path] = value
        paths.append(path)
        return path

    try:
        yield name
    finally:
        for path in set(paths):
            del _objects[path]


Address = Annotated[str, AfterValidator(check_address)]


class WeightSettings(Section):
    listen: Address = "127.0.0.1:7700"
    """The HOST:PORT address at which the trainer publishes weights and servers register."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The dtype of the published weights: `"bfloat16"` or `"float32"`. With `"float32"`, the trainer and the policy's
    servers also compute in float32."""

    quantization: Literal["fp8"] | None = None
    """`"fp8"` publishes the layers' matrices in block-scaled FP8, while the trainer still computes in `weights.dtype`.
    If unset, the weights are not quantized."""

    folder: Annotated[str | None, Anchored(absolute_unless_url)] = None
    """A folder or fsspec URL to which each version N is also written, as `global_step_N/actor/huggingface`, so that
    servers can sync through it. If unset, versions are only served over gRPC."""

    keep: int = Field(3, ge=1)
    """How many of the newest versions are kept in `weights.folder`. Older ones stay while a kept delta needs them."""

    whole_every: int = Field(1, ge=1)
    """`weights.folder` gets a whole model every this many steps, and only deltas in between. Only Tandem reads deltas,
    so leave this at 1 if another engine loads each version from the folder."""

    write_base: bool = False
    """A LoRA run also writes its base model to `weights.folder`, once, for servers that have no MODEL. Otherwise they
    download the base from the trainer."""

    @model_validator(mode="after")
    def _check_has_a_folder(self) -> Self:
        if (self.whole_every > 1 or self.write_base) and not self.folder:
            name = "write_base" if self.write_base else "whole_every"
            raise ValueError(f"{name} has no effect without weights.folder. Set a folder, or remove the setting")
        return self


class RelaySettings(Section):
    listen: Address
    """The HOST:PORT address at which servers reach the relay."""

    trainer: Address | None = None
    """The HOST:PORT of the trainer, or of another relay, from which the relay's servers get their work, and a LoRA
    base that SOURCE lacks. If unset, SOURCE, unless that is a sync folder."""

    insecure: bool = False
    """Allow listening beyond loopback without a token in TANDEM_TOKEN."""
