"""Reads settings that are given in Python: dictionaries, keywords, and functions or data sets in place of paths."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from bridge.errors import UserError
from bridge.settings import Anchored, Section, anchor_plugin, naming_objects
from rollout.data.settings import SetSettings
from tandem.config import RunConfig, build_config, named_sections, overlay, read_settings, setting_names, subsections

# The path of a TOML file, or the tables that such a file would hold.
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
# Takes an object and a name for it, and returns the text that stands for it in the settings.
NameObject = Callable[[Any, str], str]

_BY_KEYWORD = {name.replace(".", "_"): name for name in setting_names(RunConfig)}


@contextmanager
def config_from_python(config: ConfigSource, overrides: Mapping[str, Any]) -> Iterator[RunConfig]:
    """Yield the checked settings. The functions and data sets among them can be looked up until the block ends.

    A key of `config` or `overrides` is a section, or one setting as in `lora.rank` or `lora_rank`. Neither is changed.
    """
    # Each object is named after its setting, so one in `overrides` replaces its counterpart in `config`.
    with naming_objects(replace=True) as name_object:
        if isinstance(config, Mapping):
            written = _nested(config, name_object)
            base = Path.cwd()
        elif isinstance(config, str | os.PathLike):
            written = read_settings(Path(config))
            base = Path(config).absolute().parent
        else:
            raise UserError(f"The config must be a TOML file's path or a dictionary, not a {type(config).__name__}.")
        yield build_config(written, base, _nested(overrides, name_object))


def _nested(values: Mapping[str, Any], name_object: NameObject) -> dict[str, Any]:
    """Return `values` as the nested tables of a config file."""
    tables: dict[str, Any] = {}
    for key, value in _with_text_keys(values, "The config").items():
        outermost, *inner = _BY_KEYWORD.get(key, key).replace("__", ".").split(".")
        for name in reversed(inner):
            value = {name: value}
        tables = overlay(tables, _plain_section(RunConfig, {outermost: value}, "", name_object))
    return tables


def _with_text_keys(values: Mapping[Any, Any], where: str) -> Mapping[str, Any]:
    for key in values:
        if not isinstance(key, str):
            raise UserError(f"{where} has the key {key!r}, but its keys must be text.")
    return values


def _is_table(value: Any) -> bool:
    """Return whether `value` holds settings. A `DatasetDict` is a dictionary too, but holds data."""
    return isinstance(value, Mapping) and not type(value).__module__.startswith("datasets.")


def _plain_section(section: type[Section], values: Any, prefix: str, name_object: NameObject) -> Any:
    """Return a copy of a section's values that has text in place of each function, data set and `Path`."""
    if not _is_table(values):
        if "path" not in section.model_fields:
            return values  # Validation reports it.
        values = {"path": values}  # `model="name"` and `data=rows` give only the path.
    plain = {}
    for key, value in _with_text_keys(values, prefix.rstrip(".")).items():
        name = prefix + key
        if key not in section.model_fields:
            plain[key] = value  # Validation reports it.
        elif inner := subsections(section).get(key):
            plain[key] = _plain_section(inner, value, f"{name}.", name_object)
        elif (inner := named_sections(section).get(key)) and _is_table(value):
            named = _with_text_keys(value, name).items()
            plain[key] = {own: _plain_section(inner, each, f"{name}.{own}.", name_object) for own, each in named}
        elif key == "path" and issubclass(section, SetSettings) and not _names_files(value):
            plain[key] = name_object(value, name)
        elif _takes_plugin(section, key):
            plain[key] = _plain_value(_with_named_functions(value, name, name_object), name)
        else:
            plain[key] = _plain_value(value, name)
    return plain


def _names_files(value: Any) -> bool:
    """Return whether a set's `path` is unset, or is one or more paths. Anything else is taken for its rows."""
    if isinstance(value, list | tuple) and value:
        return all(isinstance(each, str | os.PathLike) for each in value)
    return value is None or isinstance(value, str | os.PathLike)


def _takes_plugin(section: type[Section], key: str) -> bool:
    markers = section.model_fields[key].metadata
    return any(isinstance(marker, Anchored) and marker.resolve is anchor_plugin for marker in markers)


def _with_named_functions(value: Any, setting: str, name_object: NameObject) -> Any:
    if isinstance(value, list | tuple):
        return [_with_named_functions(each, f"{setting}.{index}", name_object) for index, each in enumerate(value)]
    if not callable(value):
        return value
    function = getattr(value, "func", value)  # A partial has the function in `func`.
    name = getattr(function, "__name__", type(function).__name__)
    identifier = re.sub(r"\W", "", name)
    return name_object(value, f"{setting}:{identifier}")


def _plain_value(value: Any, name: str) -> Any:
    """Return a copy of the setting `name` that the run folder's config.toml can hold, or raise `UserError`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if _is_table(value):
        return {key: _plain_value(each, f"{name}.{key}") for key, each in _with_text_keys(value, name).items()}
    if isinstance(value, list | tuple):
        items = [_plain_value(each, name) for each in value]
        _check_storable(items, name, "a list that holds None")
        return items
    if getattr(value, "shape", None) == ():  # A scalar of NumPy's, as a sweep over `np.logspace` gives.
        return value.item()
    if value is not None:
        _check_storable(value, name, f"an object of type {type(value).__name__}")
    return value


def _check_storable(value: Any, name: str, described: str) -> None:
    try:
        tomli_w.dumps({"value": value})
    except TypeError:
        raise UserError(
            f"{name} cannot be {described}. Settings are saved with the run, so they hold only text, numbers, lists "
            "and dictionaries. A function fits only where a plugin's path does, and it may use any object."
        ) from None
