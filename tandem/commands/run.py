"""`tandem run`: do what `tandem train` does, and also start the servers on this machine."""

from argparse import Namespace
from typing import Any

from bridge.errors import UserError
from tandem.commands.train import run_trainer
from tandem.config import RunConfig, load_config
from tandem.doctor.host import require_host
from tandem.doctor.packages import require_trainer
from tandem.inputs.origin import open_origin
from tandem.launch.launcher import plan_servers
from tandem.launch.placement import Placement


def main(arguments: Namespace, flags: dict[str, Any]) -> None:
    config = load_config(arguments.CONFIG, flags)
    run_trainer(config, plan_run(config))


def plan_run(config: RunConfig) -> Placement:
    """Check that this machine can carry out the run, and decide which servers to start on it."""
    if config.trainer.hosts.several:
        raise UserError("trainer.hosts needs `tandem train` on each host, since `run` is for one machine.")
    require_trainer()
    if config.algorithm.is_supervised:  # Supervised training starts no server.
        require_host(trainer=True, servers=[])
        return Placement({}, [])
    groups = () if config.rollout.publish_only else config.server_groups().values()
    # A server in another Python environment checks the host itself when it starts.
    require_host(trainer=True, servers=[group for group in groups if group.count != 0 and not group.python])
    open_origin(config, with_weights=False)  # An adapter fills in the LoRA settings, which the servers need.
    return plan_servers(config, beside_trainer=True)
