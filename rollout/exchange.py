"""What explorer and trainer tell each other through a buffer. Either may be killed and started again.

Both read the same records by the same rule, `Start.accepts`, so they agree on which steps still count after the
trainer has gone back to a checkpoint.
"""

import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from bridge.errors import UserError
from bridge.versions import Version
from rollout.buffers.buffer import Buffer
from rollout.explorer import Batch, Position
from rollout.sample import Sample
from rollout.validation import trained_versions

FORMAT_VERSION = 1
RECORDS_AT_ONCE = 16


class Bookmark(BaseModel):
    """How far the trainer has come. Each checkpoint holds one."""

    position: Position = Position()
    batch: str = ""
    """The last one trained on."""
    ancestry: dict[str, int] = {}
    """For each earlier lineage, the last version from which these weights descend."""


class _Record(BaseModel):
    format_version: int = FORMAT_VERSION


class Played(_Record):
    kind: Literal["group"] = "group"
    batch: str
    samples: list[dict[str, Any]]


class Filled(_Record):
    """Follows its groups, which count for nothing without it."""

    kind: Literal["step"] = "step"
    batch: str
    model: str
    groups: int
    versions: list[Version]
    metrics: dict[str, Any]
    position: Position


class Start(_Record):
    """A trainer has started, and published the version of its bookmark."""

    kind: Literal["start"] = "start"
    lineage: str
    model: str
    max_staleness: int
    bookmark: Bookmark

    def accepts(self, filled: Filled, step: int) -> bool:
        def usable(lineage: str, number: int) -> bool:
            ancestor = lineage == self.lineage or number <= self.bookmark.ancestry.get(lineage, 0)
            return ancestor and step - 1 - number <= self.max_staleness

        return filled.position.step == step and all(usable(*version) for version in filled.versions)


class Published(_Record):
    kind: Literal["version"] = "version"
    version: Version


Record = Played | Filled | Start | Published
_RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])


class Exchange:
    def __init__(self, buffer: Buffer, model: str) -> None:
        """`model` stands for the model's architecture and tokenizer, which all who share a buffer must have."""
        self._buffer, self.model = buffer, model
        self._unread: list[dict[str, Any]] = []
        self._groups: list[Played] = []

    def tell(self, record: Start | Published) -> None:
        self._buffer.write([record.model_dump()])

    async def put(self, batch: Batch) -> None:
        name = uuid.uuid4().hex
        filled = Filled(
            batch=name,
            model=self.model,
            groups=len(batch.groups),
            versions=sorted(set(trained_versions(batch.samples))),
            metrics=batch.metrics,
            position=batch.position,
        )
        groups = (dict(Played(batch=name, samples=[s.to_dict() for s in group])) for group in batch.groups)
        await self._buffer.write_async([*groups, filled.model_dump()])

    def news(self) -> Iterator[Filled | Start | Published]:
        """The records that are there now, from where the last call was left."""
        while self._unread or (more := self._buffer.read(RECORDS_AT_ONCE)):
            self._unread = self._unread or more
            record = self._parse(self._unread.pop(0))
            if isinstance(record, Played):
                self._groups = [*(g for g in self._groups if g.batch == record.batch), record]
            else:
                yield record

    def batch_of(self, filled: Filled) -> Batch:
        """For the record that `news` has just given."""
        groups, self._groups = [g for g in self._groups if g.batch == filled.batch], []
        if len(groups) != filled.groups:
            raise UserError(f"The buffer has {len(groups)} of step {filled.position.step}'s {filled.groups} groups.")
        samples = [[Sample.from_dict(fields) for fields in group.samples] for group in groups]
        return Batch(samples, filled.metrics, filled.position)

    def _parse(self, fields: dict[str, Any]) -> Record:
        if (found := fields.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise UserError(f"The buffer has format {found}, and this Tandem reads {FORMAT_VERSION}. Upgrade Tandem.")
        try:
            record = _RECORD.validate_python(fields)
        except ValidationError:
            raise UserError(f"The buffer holds a record that no run wrote: {fields!r:.200}. Use a new one.") from None
        if isinstance(record, Filled | Start) and record.model != self.model:
            raise UserError("The buffer belongs to a run with another model. Give each run a buffer of its own.")
        return record


def catch_up(records: Iterable[Filled | Start | Published], start: Start) -> tuple[Start, Version | None, Position]:
    """From all of a buffer's records: the newest trainer, its newest version, and where exploring goes on.

    `start` stands in for a trainer, if none has written to the buffer.
    """
    steps: list[Filled] = []
    version = None
    for record in records:
        if isinstance(record, Filled):
            steps.append(record)
        elif isinstance(record, Start):
            start, version = record, Version(record.lineage, record.bookmark.position.step)
        else:
            version = record.version
    trained = next((n for n, filled in enumerate(steps, 1) if filled.batch == start.bookmark.batch), 0)
    position = start.bookmark.position
    for filled in steps[trained:]:
        position = filled.position if start.accepts(filled, position.step + 1) else position
    return start, version, position
