"""Reads the rows of one task file, each with its place in it.

The loaders of `datasets` would infer one type for each column, which makes 7 of `007`, and would name no row in an
error. These keep each value as it was typed.
"""

import csv
import gzip
import json
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from bridge.errors import UserError, some_of
from rollout.data.tasks import without_nulls

Rows = Iterator[tuple[str, Any]]
DELIMITERS = ",;\t|"


def _text(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _json_lines(path: Path, column: str) -> Rows:
    with _text(path) as lines:
        for number, line in enumerate(lines, 1):
            # Files that were joined have a byte order mark at each seam.
            if line := line.lstrip("\ufeff").rstrip():
                try:
                    yield f"line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    rule = "Each line must be one JSON object. Name a file with one list of them .json"
                    raise UserError(f"{path}, line {number}, column {error.colno}: {error.msg}. {rule}.") from None


def _json(path: Path, column: str) -> Rows:
    with _text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            # `datasets` writes lines to a file named .json.
            if error.msg == "Extra data" or not error.doc.strip():
                return _json_lines(path, column)
            raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}.") from None
    if isinstance(content, dict) and not isinstance(content.get(column), str):
        lists = [value for key, value in content.items() if isinstance(value, list) and key != column]
        if column.partition(".")[0] not in content and len(lists) == 1:
            content = lists[0]
        elif all(isinstance(value, list | dict) for value in content.values()):
            raise UserError(f"{path} must hold one list of rows, not an object of {some_of(map(repr, content))}.")
    return ((f"row {n}", row) for n, row in enumerate(content if isinstance(content, list) else [content], 1))


def _header(lines: Iterator[str], path: Path, column: str) -> tuple[int, dict[str, Any], list[str]]:
    """The first line that names `column` is the header, and shows the dialect. Titles may stand above it."""
    first = ""
    for number, line in zip(range(1, 21), lines, strict=False):
        first = first or line.strip()
        for delimiter in "\t" * (".tsv" in path.suffixes) + DELIMITERS:
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            names = [name.strip() for name in next(csv.reader([line], **dialect), [])]
            if column in names:
                for name in (name for name, count in Counter(names).items() if name and count > 1):
                    raise UserError(f"{path}, line {number}: there are several columns named {name!r}.")
                return number, dialect, names
    raise UserError(f"{path}: no header has the column {column!r}. It begins with {first[:200]!r}. Check prompt_key.")


def _csv(path: Path, column: str) -> Rows:
    csv.field_size_limit(sys.maxsize)
    with _text(path) as lines:
        above, dialect, names = _header(lines, path, column)
        reader, place = csv.reader(lines, strict=True, **dialect), f"line {above + 1}"
        try:
            for cells in reader:
                # Files that were joined repeat their header.
                if any(cell.strip() for cell in cells) and [cell.strip("\ufeff ") for cell in cells] != names:
                    if len(cells) > len(names):
                        raise UserError(
                            f"{path}, {place}: {len(cells)} cells under {len(names)} columns. "
                            f"Put quotes around a cell that holds {dialect['delimiter']!r}."
                        )
                    yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip()}
                place = f"line {above + reader.line_num + 1}"
        except csv.Error as error:
            raise UserError(f"{path}, {place}: {error}. Check the quotes.") from None


def table_rows(batches: Iterable[Any]) -> Rows:
    """From Arrow, which gives each dictionary the keys of all those in its column."""
    rows = (row for batch in batches for row in _widened(batch).to_pylist(maps_as_pydicts="strict"))
    return ((f"row {number}", without_nulls(row)) for number, row in enumerate(rows, 1))


def _widened(batch: Any) -> Any:
    """By way of text, or a float32 of 0.1 would be 0.10000000149."""
    for position, field in enumerate(batch.schema):
        if field.type == "float32":
            batch = batch.set_column(position, field.name, batch[position].cast("string").cast("float64"))
    return batch


def _parquet(path: Path, column: str) -> Rows:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        yield from table_rows(file.iter_batches(1024))


READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}


def reader_of(path: str | Path) -> Callable[[Path, str], Rows] | None:
    return READERS.get(Path(str(path).lower().removesuffix(".gz")).suffix)


def read_rows(path: Path, column: str) -> Rows:
    """`column` is one that every row should have."""
    if (reader := reader_of(path)) is None:
        raise UserError(f"{path} is not a task file. Its name must end in one of {', '.join(READERS)}.")
    try:
        yield from ((f"{path}, {place}", row) for place, row in reader(path, column))
    except UserError:
        raise
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise UserError(f"Cannot read the tasks in {path}: {error}") from None
