"""Implements `tandem relay`, which pulls each version once and serves it to many clients."""

import logging
import uuid
from contextlib import closing

from bridge.net.rpc import Server
from bridge.settings import RelaySettings
from bridge.sync.weight_source import WeightSource
from bridge.transfer.service import UntrainedService, WeightService
from bridge.transfer.store import WeightStore
from bridge.versions import WEIGHTS_SEQ_NO, Version

log = logging.getLogger(__name__)


def relay(source: str, settings: RelaySettings) -> None:
    """Relay the versions of `source` until interrupted.

    The relay encodes deltas between the versions that it pulled, so they also span any versions that it skipped.
    """
    store = WeightStore()
    untrained = UntrainedService()
    services = {**WeightService(store).as_services(), **untrained.as_services()}
    with (
        closing(WeightSource(source, untrained={})) as upstream,
        Server(settings.listen, services, settings.insecure) as server,
    ):
        log.info("Relaying %s at %s.", source, server.address)
        while True:
            store.version_cache().wait()  # This keeps the copies of the weights in memory to three.
            if (pulled := upstream.poll()) is None:
                continue
            version = pulled.version
            lineage = version.lineage or store.lineage
            if not Version(lineage, version.number).is_newer_than(store.newest.version):
                lineage = uuid.uuid4().hex  # A folder can go backwards without naming a new lineage.
            untrained.offer(upstream.untrained)
            untrained.cache.wait()  # Otherwise a client could get this version with an earlier model's tower.
            state = {WEIGHTS_SEQ_NO: version.number, "weights": pulled.weights}
            client = upstream.client
            store.push(state, lineage=lineage, config=client.config, files=upstream.files(), adapter=client.adapter)
            del pulled  # Otherwise its large arrays of changed positions stay in memory during the next poll.
            log.info("Relaying version %d.", version.number)
