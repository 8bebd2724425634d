"""Defines `TaskSet`, which reads a set's files once into the `datasets` cache, and then memory-maps that."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from xxhash import xxh3_64, xxh3_128_hexdigest

from bridge.errors import UserError
from rollout.data.locations import import_datasets, locate
from rollout.data.settings import SetSettings
from rollout.data.tasks import Columns, Rows, Task, in_normal_form, parse_task, with_known_metadata
from rollout.sample import to_json

# Part of each cache's key. Raise it whenever the same file would give other tasks, other tokens or other errors.
CACHE_VERSION = 6


@dataclass(frozen=True)
class TaskCheck:
    """The check that each task goes through when its set is first read."""

    measure: Callable[[Task], int | str] = lambda task: 0
    """Returns a task's length in tokens, or a text that says why the task must be skipped."""
    depends_on: Any = None
    """Everything that could change the check's results. Its JSON is part of the cache's key."""
    finish: Callable[[], None] = lambda: None
    """Called after the last task. If it raises, nothing is cached."""


def _cache_records(rows: Rows, columns: Columns, check: TaskCheck) -> Iterator[dict[str, str]]:
    """Yield a record for each task that passes the check, and then a last one that summarizes the set.

    Each record is one JSON text, so that `datasets` does not infer column types.
    """
    skipped = 0
    first_skipped = None
    longest = 0
    digest = xxh3_64()
    names: set[str] = set()
    for number, (origin, row) in enumerate(rows):
        parsed = parse_task(row, number, origin, columns)
        task = with_known_metadata(parsed, columns)
        names.update(task.metadata)
        length_or_reason = check.measure(task)
        if isinstance(length_or_reason, str):
            skipped += 1
            first_skipped = first_skipped or f"{origin}: {length_or_reason}"
            continue
        longest = max(longest, length_or_reason)
        normal = in_normal_form(parsed, with_tools=bool(row.get(columns.tools)))
        digest.update(to_json([normal.prompt, normal.label, sorted(normal.metadata.items())]).encode())
        yield {"json": to_json(vars(task))}
    check.finish()
    yield {"json": to_json([skipped, first_skipped, longest, digest.hexdigest(), sorted(names)])}


class TaskSet(Sequence[Task]):
    """The tasks of one set that passed `check`."""

    skipped: int
    """How many tasks the check skipped."""
    first_skipped: str | None
    """Where the first skipped task is, and why it was skipped."""
    longest: int
    """The length of the longest prompt, in tokens."""
    digest: str
    """A digest of the tasks. It does not depend on the name or the format of their file."""
    columns: list[str]
    """The keys that any task has in its metadata."""

    def __init__(self, settings: SetSettings, default_split: str = "train", check: TaskCheck | None = None) -> None:
        datasets = import_datasets()
        check = check or TaskCheck()
        keys = {"prompt": settings.prompt_key, "label": settings.label_key, "tools": settings.tools_key}
        columns = Columns(**{name: key for name, key in keys.items() if key is not None})
        location = locate(settings, default_split, columns)
        cache_key = to_json([CACHE_VERSION, location.stamp(), columns, settings.max_rows, check.depends_on])
        try:
            self._table = datasets.Dataset.from_generator(
                lambda: _cache_records(islice(location.read(), settings.max_rows), columns, check),
                datasets.Features(json=datasets.Value("large_string")),
                fingerprint=xxh3_128_hexdigest(cache_key.encode()),
            )
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None
        self.skipped, self.first_skipped, self.longest, self.digest, self.columns = json.loads(self._table[-1]["json"])
        if self.skipped and not self:
            raise UserError(f"Every task in {settings.location} is skipped. The first is at {self.first_skipped}.")
        if not self:
            raise UserError(f"{settings.location} holds no tasks.")

    def __len__(self) -> int:
        return len(self._table) - 1

    def __getitem__(self, position: int) -> Task:  # type: ignore[override]
        index = range(len(self))[position]  # A negative position, or one past the end, must not reach the summary.
        return Task(**json.loads(self._table[index]["json"]))
