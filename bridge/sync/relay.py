"""Implements `tandem relay`, which pulls each version once for many servers, and carries their work."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing

from google.protobuf.descriptor import ServiceDescriptor

from bridge.net.forwarding import Forwarder
from bridge.net.rpc import Server, Services
from bridge.offer.relaying import RelayedOffer
from bridge.settings import RelaySettings
from bridge.sync.weight_source import Pulled, WeightSource, is_address
from bridge.transfer.service import UntrainedService, WeightService
from bridge.transfer.store import WeightStore
from bridge.versions import WEIGHTS_SEQ_NO, Version

log = logging.getLogger(__name__)


class RelayedWeights:
    """Serves the versions that it pulls from `source`, and the untrained tensors that go with them.

    It encodes deltas between the versions that it pulled, so they also span any versions that it skipped.
    """

    def __init__(self, source: str) -> None:
        self._upstream = WeightSource(source, untrained={})
        self._store = WeightStore()
        self._untrained = UntrainedService()
        self._offered_untrained: object = None

    def as_services(self) -> Services:
        return {**WeightService(self._store).as_services(), **self._untrained.as_services()}

    def poll(self) -> None:
        """Wait a while for a new version, and serve it if one comes."""
        self._store.version_cache().wait()  # This keeps the copies of the weights in memory to three.
        if pulled := self._upstream.poll():
            self._offer_untrained()
            self._push(pulled)
            log.info("Relaying version %d.", pulled.version.number)

    def _offer_untrained(self) -> None:
        if self._upstream.untrained is not self._offered_untrained:  # Offering them hashes them.
            self._offered_untrained = self._upstream.untrained
            self._untrained.offer(self._upstream.untrained)
            self._untrained.cache.wait()  # Otherwise a client could get the next version with an earlier model's tower.

    def _push(self, pulled: Pulled) -> None:
        lineage = pulled.version.lineage or self._store.lineage
        if not Version(lineage, pulled.version.number).is_newer_than(self._store.newest.version):
            lineage = uuid.uuid4().hex  # A folder can go backwards without naming a new lineage.
        state = {WEIGHTS_SEQ_NO: pulled.version.number, "weights": pulled.weights}
        client, files = self._upstream.client, self._upstream.files()
        self._store.push(state, lineage=lineage, config=client.config, files=files, adapter=client.adapter)

    def close(self) -> None:
        self._upstream.close()


def relay(source: str, settings: RelaySettings, trainer_services: Sequence[ServiceDescriptor]) -> None:
    """Relay the versions of `source`, and forward calls of `trainer_services` to the trainer, until interrupted."""
    trainer = settings.trainer or (source if is_address(source) else None)
    with ExitStack() as stack:
        weights = stack.enter_context(closing(RelayedWeights(source)))
        offer = stack.enter_context(closing(RelayedOffer(source, trainer=trainer)))
        services = {**weights.as_services(), **offer.as_services()}
        if trainer:
            services |= stack.enter_context(closing(Forwarder(trainer))).as_services(trainer_services)
        server = stack.enter_context(Server(settings.listen, services, settings.insecure))
        log.info("Relaying %s at %s.", source, server.address)
        if not trainer:
            log.info("Servers get no work through this relay, because it was not given --trainer.")
        while True:
            weights.poll()
