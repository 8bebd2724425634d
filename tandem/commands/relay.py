"""`tandem relay`: stand in for a trainer at another site, with its weights and its work."""

from argparse import Namespace
from typing import Any

from bridge.settings import RelaySettings
from bridge.sync.relay import relay
from bridge.v1 import tunnel_pb2
from rollout.v1 import rollout_pb2, status_pb2
from tandem.config import validate

# The calls that a relay forwards to the trainer.
TRAINER_SERVICES = (
    tunnel_pb2.DESCRIPTOR.services_by_name["TunnelService"],
    rollout_pb2.DESCRIPTOR.services_by_name["RegistryService"],
    status_pb2.DESCRIPTOR.services_by_name["StatusService"],
)


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    relay(arguments.SOURCE, validate(RelaySettings, flags), TRAINER_SERVICES)
