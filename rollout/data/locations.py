"""Finds the rows that a set's `path` names: in files, folders or a glob, on the hub, or in a Python object."""

import datetime
import decimal
import glob
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from xxhash import xxh3_128

from bridge.errors import UserError, some_of
from bridge.settings import named_object, names_object
from rollout.data.files import read_rows, table_rows
from rollout.data.folders import check_only_split, files_of_glob, files_of_split, has_card, pick_split, without_notices
from rollout.data.settings import SetSettings, is_hub_name
from rollout.data.tasks import Columns, Rows
from rollout.sample import to_json


class Location(NamedTuple):
    """Where some rows are, and how to read them."""

    files: list[Path]
    read: Callable[[], Rows]
    content: str = ""
    """For rows that are in no file, a digest of them."""

    def stamp(self) -> list[Any]:
        """Return values that change whenever the rows do."""
        return [self.content, *map(_file_stamp, self.files)]


def _file_stamp(file: Path) -> tuple[str, int, int, int]:
    status = file.stat()
    return str(file.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def import_datasets() -> Any:
    import datasets  # It takes seconds to import.

    # Either feature would contact a host that the user did not name.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    return datasets


def locate(settings: SetSettings, default_split: str, columns: Columns) -> Location:
    """Find a set's rows. Those of a list of paths follow each other in the list's order."""
    parts = [_locate_one(settings.model_copy(update={"path": path}), default_split, columns) for path in settings.paths]
    uses = Counter(file for part in parts for file in dict.fromkeys(map(Path.resolve, part.files)))
    if repeated := [file for file, count in uses.items() if count > 1]:
        raise UserError(
            f"{repeated[0]} would be read twice, because several of these paths include it: {settings.location}. "
            "To train on some tasks more often, put them in data.sets with a weight."
        )
    return Location(
        files=[file for part in parts for file in part.files],
        read=lambda: chain.from_iterable(part.read() for part in parts),
        content="".join(part.content for part in parts),
    )


def refuse_training_on_held_out_files(training: Iterable[SetSettings], held_out: Iterable[SetSettings]) -> None:
    """Raise `UserError` if a training glob or folder includes a file of a held-out set. A `split` of "" allows that."""
    paths = [(each, path) for each in training if each.split != "" for path in each.paths if not Path(path).is_file()]
    if not paths:
        return
    evaluated = {file for each in held_out for path in each.paths for file in _local_files(each, path, "test")}
    if not evaluated:
        return
    for settings, path in paths:
        if shared := sorted(evaluated.intersection(_local_files(settings, path, "train"))):
            raise UserError(
                f"{path} would train on {some_of(map(str, shared))}, which a held-out set reads. "
                'Narrow the path or move those files. To train on them anyway, set split to "".'
            )


def _local_files(settings: SetSettings, path: str, default_split: str) -> list[Path]:
    """Return the files on this host that one path of a set names. Errors and warnings wait until the set is read."""
    if not (names_object(path) or is_hub_name(path)):
        with suppress(UserError), without_notices():
            location = _locate_one(settings.model_copy(update={"path": path}), default_split, Columns())
            return [file.resolve() for file in location.files]
    return []


def _locate_one(settings: SetSettings, default_split: str, columns: Columns) -> Location:
    name = settings.location
    path = Path(name)
    if names_object(name):
        return _in_object(named_object(name), settings, default_split)
    if path.is_file():
        check_only_split(path, settings)
        return _in_files([path], columns)
    if is_hub_name(name) or path.exists():
        return _in_folder_or_hub(settings, default_split, columns)
    # The pattern starts below the last folder that exists, whose own name may have brackets.
    folder = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(folder))
    if glob.escape(pattern) == pattern:
        raise UserError(f"Cannot read the tasks in {path}: it does not exist.")
    return _in_files(files_of_glob(folder, pattern, settings, default_split), columns)


def _in_files(files: list[Path], columns: Columns) -> Location:
    return Location(files, lambda: chain.from_iterable(read_rows(file, columns) for file in files))


def _in_folder_or_hub(settings: SetSettings, default_split: str, columns: Columns) -> Location:
    datasets = import_datasets()
    name = settings.location
    path = Path(name)
    if (path / "state.json").exists():
        check_only_split(path, settings)
    try:
        if is_hub_name(name):
            loaded = datasets.load_dataset(name, settings.subset)
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(name)
        else:
            card = datasets.load_dataset_builder(name, settings.subset).config.data_files if has_card(path) else None
            files = files_of_split(path, settings, default_split, card)
            for file in files:
                file.stat()  # A broken link fails here.
            return _in_files(files, columns)
    except UserError:
        raise
    except Exception as error:  # `datasets` and the hub's client raise many unrelated exception types.
        if is_hub_name(name):
            raise UserError(
                f"{name} is not a file or folder, and could not be fetched from the hub: {error}"
            ) from error
        raise UserError(f"Cannot read the tasks in {name}: {error}") from error
    table = loaded[pick_split(loaded, settings, default_split)] if isinstance(loaded, dict) else loaded
    return Location([Path(file["filename"]) for file in table.cache_files], lambda: _dataset_rows(table, name))


def _in_object(given: Any, settings: SetSettings, default_split: str) -> Location:
    """Locate the rows of a `Dataset`, a `DatasetDict` or a list that a Python program gave."""
    datasets = import_datasets()
    name = settings.location
    if isinstance(given, datasets.DatasetDict):
        given = given[pick_split(given, settings, default_split)]
    elif not isinstance(given, datasets.Dataset | list | tuple):
        raise UserError(
            f"{name} must be a path, a datasets.Dataset, a DatasetDict or a list of rows, but its type is "
            f"{type(given).__name__}. Convert it, for example with Dataset.from_pandas(frame) or list(rows)."
        )
    elif settings.split and settings.split != str(getattr(given, "split", "")):
        raise UserError(f"split is {settings.split!r}, but {name} has no splits. Pass only that split's rows.")

    def read() -> Rows:
        # Reading a `Dataset` as Arrow would bypass the function of its `with_transform`.
        is_plain_table = isinstance(given, datasets.Dataset) and given.format["type"] != "custom"
        return _dataset_rows(given, name) if is_plain_table else _python_rows(given, name)

    digest = xxh3_128()
    for origin_and_row in islice(read(), settings.max_rows):
        digest.update(to_json(origin_and_row).encode())
    return Location([], read, digest.hexdigest())


def _dataset_rows(dataset: Any, name: str) -> Rows:
    for place, row in table_rows(dataset.with_format("arrow").iter(1024)):
        yield f"{name}, {place}", row


def _python_rows(rows: Any, name: str) -> Rows:
    """Yield a copy of each row with the types that it would have in a JSON file."""
    for number, row in enumerate(rows, 1):
        origin = f"{name}, row {number}"
        try:
            text = json.dumps(row, default=_as_json)
        except (TypeError, ValueError) as error:
            raise UserError(f"{origin}: {error}. A row may hold text, numbers, lists and dictionaries.") from None
        yield origin, json.loads(text)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | decimal.Decimal | PurePath):
        return str(value)
    raise TypeError(f"a value of the type {type(value).__name__} cannot be stored")
