"""Pulls versions from a weight service or a sync folder through one interface."""

import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bridge.hf.model_folder import is_companion
from bridge.net.rpc import ADDRESS
from bridge.sync.folder_client import FolderClient
from bridge.transfer.client import NoSuchService, WeightClient
from bridge.transfer.service import UNTRAINED_SERVICE
from bridge.versions import NO_VERSION, WEIGHTS_SEQ_NO, Version

log = logging.getLogger(__name__)

LONG_POLL_SECONDS = 30
RETRY_SECONDS = 0.5
# How long a source that has just started may take to hash its untrained tensors.
HASHING_SECONDS = 600


class Pulled(NamedTuple):
    """A version that was just pulled."""

    version: Version
    weights: dict[str, np.ndarray]
    changed: dict[str, np.ndarray | None] | None  # See `WeightClient.changed`. It is None if read whole from a folder.


def is_address(source: str) -> bool:
    """Whether `source` is the HOST:PORT of a weight service, and not the path or URL of a sync folder."""
    return ADDRESS.fullmatch(source) is not None


class WeightSource:
    """Follows `source`, which is a weight service's address or a sync folder's path or URL.

    `held` and `in_place` are as for `WeightClient`. A version that a sync folder gives whole comes in new arrays.

    A version has only the tensors that are trained. If `untrained` is given, each pull also brings the model's other
    tensors up to date, starting from these. They never change within a run, so they are downloaded once.
    """

    def __init__(
        self,
        source: str,
        held: Mapping[str, np.ndarray] | None = None,
        in_place: bool = False,
        untrained: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.client: WeightClient | FolderClient
        self._untrained_client = None
        if is_address(source):
            self.client = WeightClient(source, held=held, in_place=in_place)
            if untrained is not None:
                self._untrained_client = WeightClient(source, held=untrained, service=UNTRAINED_SERVICE)
        else:
            self.client = FolderClient(source, held, in_place, untrained)
        self.untrained: dict[str, np.ndarray] = {}
        """The untrained tensors that go with the last version. It stays the same object while they do not change."""
        self.problem = ""
        """Why the last poll failed."""
        self._last = NO_VERSION
        self._untrained_number = NO_VERSION.number
        self._closed = False
        self._was_down = False
        self._last_content: object = None
        self._files: dict[str, bytes] = {}
        self._files_lineage = ""

    def pull(self, wait: float = 0) -> Pulled | None:
        """Return the source's version if it differs from the last one returned, waiting up to `wait` seconds."""
        if (state := self.client.pull_if_newer(self._last.number, wait=wait)) is None:
            return None
        changed, self.client.changed = self.client.changed, {}  # The positions are large, so it must not keep them.
        earlier = self._last, self._last_content
        self._last = NO_VERSION  # If the next line fails, the next pull must return this version again.
        self.untrained = self._pull_untrained()
        self._last = Version(self.client.lineage, state[WEIGHTS_SEQ_NO])
        self._last_content = self.client.digest, self.client.config, self.client.adapter
        if (self._last, self._last_content) == earlier:  # A folder is read again even if it was only touched.
            return None
        return Pulled(self._last, state["weights"], changed)

    def _pull_untrained(self) -> dict[str, np.ndarray]:
        if isinstance(self.client, FolderClient):
            return self.client.untrained
        if not self._untrained_client:
            return {}
        is_first = self._untrained_number == NO_VERSION.number
        wait = HASHING_SECONDS if is_first else 0
        try:
            state = self._untrained_client.pull_if_newer(self._untrained_number, wait=wait)
        except NoSuchService:  # A plain weight service, whose versions are all that there is.
            return {}
        if state is None and is_first:
            raise ConnectionError(f"The weight service at {self.client.address} did not send its untrained tensors.")
        if state is None:
            return self.untrained
        self._untrained_number = state[WEIGHTS_SEQ_NO]
        return state["weights"]

    def poll(self) -> Pulled | None:
        """Like `pull`, but made for a loop: it waits a while, and logs each new failure instead of raising it."""
        # A pull may take long, so `problem` is cleared as soon as the service is back.
        if self._was_down and self._is_up():
            self.problem = ""
            self._was_down = False
        try:
            if isinstance(self.client, WeightClient) and not self.client.made_contact:
                self.client.get_version()  # A long poll would hide a wrong address until it ends.
            pulled = self.pull(0 if self.problem else LONG_POLL_SECONDS)
        except (OSError, ValueError) as error:
            if str(error) != self.problem and not self._closed:
                log.warning("%s", error)
            self._was_down = not self._is_up()
            self.problem = str(error)
            time.sleep(RETRY_SECONDS)
            return None
        self.problem = ""
        return pulled

    def _is_up(self) -> bool:
        """Whether the service answers. A sync folder always counts as up."""
        try:
            if isinstance(self.client, WeightClient):
                self.client.get_version()
        except (OSError, ValueError):
            return False
        return True

    def files(self) -> dict[str, bytes]:
        """Return the companion files, such as the tokenizer. They are downloaded once for each lineage."""
        if not self._last.lineage or self._last.lineage != self._files_lineage:
            try:
                self._files = {name: data for name, data in self.client.get_files().items() if is_companion(name)}
                self._files_lineage = self._last.lineage
            except (OSError, ValueError) as error:
                log.warning("Could not download the tokenizer files of version %d. %s", self._last.number, error)
        return self._files

    def replace_held(self, weights: Mapping[str, np.ndarray]) -> None:
        """Make the next pull start from `weights`, which are a copy of the arrays last pulled, and release those."""
        self.client.hold(weights)

    def close(self) -> None:
        self._closed = True
        self.client.close()
        if self._untrained_client:
            self._untrained_client.close()
