"""Names a state of the weights."""

from typing import NamedTuple

from bridge.v1 import weights_pb2 as wire

WEIGHTS_SEQ_NO = "weights_seq_no"


class Version(NamedTuple):
    lineage: str
    number: int

    def is_newer_than(self, held: "Version") -> bool:
        """Anything from another lineage is newer, which is how a rollback reaches the servers."""
        return self.number >= 0 and (self.number > held.number or held.lineage not in ("", self.lineage))

    def satisfies(self, minimum: "Version") -> bool:
        return self.number >= minimum.number and minimum.lineage in ("", self.lineage)

    def matches(self, exact: "Version") -> bool:
        return self.number == exact.number and self.satisfies(exact)


NO_VERSION = Version("", -1)


def to_wire(version: Version) -> wire.Version:
    return wire.Version(lineage=version.lineage, number=version.number)


def from_wire(version: wire.Version) -> Version:
    return Version(version.lineage, version.number)
