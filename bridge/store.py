"""The newest published version, held in memory."""

import operator
import threading
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge.manifest import Snapshot, take_snapshot

WEIGHTS_SEQ_NO = "weights_seq_no"

State = Mapping[str, Any]


class Version(NamedTuple):
    lineage: str
    number: int

    def is_newer_than(self, held: "Version") -> bool:
        """Anything from another lineage is newer, which is how a rollback reaches the servers."""
        return self.number >= 0 and (self.number > held.number or held.lineage not in ("", self.lineage))

    def satisfies(self, minimum: "Version") -> bool:
        return self.number >= minimum.number and minimum.lineage in ("", self.lineage)


NO_VERSION = Version("", -1)


@dataclass
class Publication:
    """One push. A pull keeps hold of it, so later pushes cannot mix into the transfer."""

    version: Version
    state: State | None = None
    weights: Any = None
    config: Mapping[str, Any] | None = None
    _snapshot: Snapshot | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def snapshot(self) -> Snapshot:
        """Digests are computed once, by the first puller, so that a push costs the trainer nothing."""
        with self._lock:
            if self._snapshot is None:
                self._snapshot = take_snapshot(self.weights, self.config)
            return self._snapshot


class WeightStore:
    """Holds the state last pushed: any mapping with a `WEIGHTS_SEQ_NO`. Safe to share between threads."""

    def __init__(self) -> None:
        self._newest = Publication(Version(uuid.uuid4().hex, -1))
        self._pushed = threading.Condition()

    @property
    def lineage(self) -> str:
        """The lineage of the versions held. Each store starts a new one."""
        return self._newest.version.lineage

    def push(self, state: State, *, lineage: str | None = None, config: Mapping[str, Any] | None = None) -> None:
        """Publish `state`, whose arrays must not be altered afterwards.

        The version must advance, unless `lineage` starts a new one. `config` is the model's HuggingFace config.
        """
        if WEIGHTS_SEQ_NO not in state:
            raise ValueError(f"A pushed state needs the key WEIGHTS_SEQ_NO ({WEIGHTS_SEQ_NO!r}).")
        number = state[WEIGHTS_SEQ_NO]
        if not hasattr(number, "__index__") or not 0 <= operator.index(number) < 2**63:
            raise ValueError(f"WEIGHTS_SEQ_NO must be an integer from 0 to 2**63 - 1, not {number!r}.")
        weights = state.get("weights")
        if isinstance(weights, Mapping):
            weights = dict(weights)  # The caller may refill its own dictionary for the next push.
        with self._pushed:
            version = Version(lineage or self.lineage, operator.index(number))
            if not version.is_newer_than(self._newest.version):
                raise ValueError(f"WEIGHTS_SEQ_NO must advance: got {number} after {self.get_version()}.")
            self._newest = Publication(version, state, weights, config)
            self._pushed.notify_all()

    def pull(self) -> State | None:
        """The very object last pushed, or None before the first push."""
        return self._newest.state

    def pull_if_newer(self, version: int) -> State | None:
        """The state, if its version is strictly greater than `version`."""
        newest = self._newest
        return newest.state if newest.version.number > version else None

    def get_version(self) -> int:
        """The newest version, or -1 before the first push."""
        return self._newest.version.number

    def _wait(self, held: Version = NO_VERSION, seconds: float = 0) -> Publication:
        """For the service: the newest publication, once it is newer than `held` or the time is up."""
        with self._pushed:
            self._pushed.wait_for(lambda: self._newest.version.is_newer_than(held), seconds)
            return self._newest
