"""Reads the rows of one task file, each with its place in it.

The loaders of `datasets` would infer one type for each column, which makes 7 of `007`, and would name no row in an
error. These keep each value as it was typed.
"""

import csv
import gzip
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from bridge.errors import UserError

Rows = Iterator[tuple[str, Any]]
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstandard.open}
DELIMITERS = ",;\t|"


def _text(path: Path) -> IO[str]:
    return OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig")


def _json_lines(path: Path, column: str) -> Rows:
    with _text(path) as lines:
        for number, line in enumerate(lines, 1):
            # Files that were joined have a byte order mark at each seam.
            if line := line.lstrip("\ufeff").rstrip():
                try:
                    yield f"line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    raise UserError(
                        f"{path}, line {number}, column {error.colno}: {error.msg}. Each line must be one JSON object."
                    ) from None


def _json(path: Path, column: str) -> Rows:
    with _text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            # `datasets` writes lines to a file named .json.
            if error.msg == "Extra data" or not error.doc.strip():
                return _json_lines(path, column)
            raise UserError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}.") from None
    if isinstance(content, dict) and column.partition(".")[0] not in content:
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 else content
    return ((f"row {n}", row) for n, row in enumerate(content if isinstance(content, list) else [content], 1))


def _cell(text: str) -> Any:
    """Text stays text, unless it is a JSON list of objects: that is how a CSV holds messages and tools."""
    if text.lstrip().startswith("["):
        try:
            if (items := json.loads(text)) and all(isinstance(item, dict) for item in items):
                return items
        except json.JSONDecodeError:
            pass
    return text


def _header(lines: Iterator[str], path: Path, column: str) -> tuple[int, str, list[str]]:
    """The first line that names `column` is the header, and shows the delimiter. Titles may stand above it."""
    first = ""
    for number, line in zip(range(1, 21), lines, strict=False):
        first = first or line.strip()
        for delimiter in "\t" * (".tsv" in path.suffixes) + DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if column in names:
                for name in (name for name, count in Counter(names).items() if name and count > 1):
                    raise UserError(f"{path}, line {number}: there are several columns named {name!r}.")
                return number, delimiter, names
    raise UserError(f"{path}: no header has the column {column!r}. It begins with {first[:200]!r}. Check prompt_key.")


def _csv(path: Path, column: str) -> Rows:
    csv.field_size_limit(sys.maxsize)
    with _text(path) as lines:
        above, delimiter, names = _header(lines, path, column)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        place = f"line {above + 1}"
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise UserError(
                        f"{path}, {place}: {len(cells)} cells under {len(names)} columns. "
                        f"Put quotes around a cell that holds {delimiter!r}."
                    )
                # Files that were joined repeat their header.
                if any(cell.strip() for cell in cells) and [cell.strip("\ufeff ") for cell in cells] != names:
                    yield (
                        place,
                        {name: _cell(cell) for name, cell in zip(names, cells, strict=False) if name and cell.strip()},
                    )
                place = f"line {above + reader.line_num + 1}"
        except csv.Error as error:
            raise UserError(f"{path}, {place}: {error}. Check the quotes.") from None


def _parquet(path: Path, column: str) -> Rows:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}


def reader_of(path: str | Path) -> Callable[[Path, str], Rows] | None:
    name = Path(str(path).lower())
    return READERS.get((name.with_suffix("") if name.suffix in OPENERS else name).suffix)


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
    except (OSError, EOFError, ValueError, RecursionError, zstandard.ZstdError) as error:
        raise UserError(f"Cannot read the tasks in {path}: {error}") from None
