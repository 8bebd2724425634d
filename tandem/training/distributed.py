"""Sets up a run's trainer on each host, with a weight server, a checkpoint writer and signal handlers.

Process 0 calls `DistributedTrainer`, and the other processes wait in `follow`. `trainer_jax.parallel.lockstep` makes
them run the engine's verbs, and the methods here that are marked `on_every_host`.
"""

import logging
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from bridge.checkpoint.format import Checkpoint, is_checkpoint
from bridge.checkpoint.saver import Saver
from bridge.errors import UserError
from bridge.net.rpc import Server, Services, is_wildcard, split_address
from bridge.versions import Version
from rollout.sample import Sample
from tandem.config import RunConfig
from tandem.inputs.model import CheckedModel
from tandem.inputs.offer import offering
from tandem.training.host_checks import check_same_settings, check_shared_folder
from tandem.training.recipe import checkpoint_info, make_recipe
from tandem.training.stop_signals import StopSignals
from trainer_jax.engine.publisher import Publisher
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.parallel.lockstep import on_every_host
from trainer_jax.rl.trainer import Trainer

log = logging.getLogger(__name__)


class DistributedTrainer:
    """The trainer of a run, on one host or on several. `open_trainer` makes one, and `load` gives it its weights."""

    def __init__(
        self, config: RunConfig, model: CheckedModel, publisher: Publisher, address: str, signals: StopSignals
    ) -> None:
        self.address = address
        """Where this host serves weights."""
        self.held_step: int | None = None
        """The step whose weights and optimizer state the trainer holds. It is None while a step is partly applied."""
        self.bytes_sent = 0
        """How many bytes of weights all hosts had sent to servers when the last step began."""
        self.publish_bytes = 0
        """How many bytes left the devices of all hosts for the last version."""
        self._config = config
        self._model = model
        self._publisher = publisher
        self._signals = signals
        self._saver = Saver(config.checkpoint_folder, config.trainer.keep_checkpoints, model.untrained)
        lockstep.register(self, publisher, self._saver)

    @property
    def stopping(self) -> bool:
        """Whether this host has had SIGTERM or SIGHUP, or another had by the last heartbeat."""
        return self._signals.received

    @property
    def gaps(self) -> dict[int, np.ndarray]:
        """Each token's logprob gap in the last step, keyed by the position of its sample in the batch."""
        return self._trainer.gaps

    @on_every_host(recoverable=False)
    def load(self, start: int, last: int, longest_prompt: int | None = None) -> None:
        """Load the checkpoint of step `start`, or the model if that is 0, for a run that ends at step `last`."""
        config = self._config
        if hosts.several():
            self._connect_hosts()
        checkpoint = Checkpoint(f"{config.checkpoint_folder}/{start}") if start else None
        recipe = make_recipe(config, last, longest_prompt, self._model.quantized)
        self._trainer = Trainer(self._model.folder, recipe, checkpoint)
        self.held_step = start

        mesh = self._trainer.plan.runtime.mesh
        axes = "".join(f", {axis} {size}" for axis, size in mesh.shape.items() if size > 1)
        log.info("Training on %d x %s%s.", mesh.size, mesh.devices.flat[0].device_kind, axes)
        self._signals.listen()  # Until now there was nothing to save, so a signal could end the process at once.

    def _connect_hosts(self) -> None:
        """Check that the hosts can work together, and tell their publishers about each other."""
        check_same_settings(self._config, self._model)
        host, port = split_address(self.address)
        host = self._config.trainer.hosts.advertise or (socket.getfqdn() if is_wildcard(self.address) else host)
        addresses = hosts.gather(f"{host}:{port}")
        lineage, secret = hosts.share([self._publisher.lineage, secrets.token_hex()])
        self._publisher.connect(addresses, hosts.index(), lineage, secret)
        check_shared_folder(self._config.checkpoint_folder, lineage)

    def heartbeat(self) -> None:
        """Raise what has failed in the background on any host, and learn whether any host has been told to stop.

        Process 0 calls this while it waits, which also keeps the others from timing out.
        """
        for problem in self._poll_hosts():
            if problem:  # Only process 0 raises it. The others go on following, so that the run can be saved.
                raise UserError(problem)

    @on_every_host(recoverable=False)
    def _poll_hosts(self) -> list[str]:
        """Return each host's problem with publishing, which is empty if it has none."""
        reports = hosts.gather({"stopping": self.stopping, "problem": self._publisher.problem()})
        self._saver.check()
        if any(report["stopping"] for report in reports):
            self._signals.received = True
        return [report["problem"] for report in reports]

    def step(self, samples: Sequence[Sample], step: int) -> dict[str, Any]:
        """Train on one batch, and return its metrics."""
        self._before_step()
        engines = self._trainer.trained_engines
        updates_before = [engine.updates_begun for engine in engines]
        try:
            metrics = self._trainer.step(samples, step)
        except BaseException:
            if [engine.updates_begun for engine in engines] != updates_before:
                self.held_step = None
            raise
        self.held_step = step
        return metrics

    @on_every_host(recoverable=True)
    def _before_step(self) -> None:
        self.bytes_sent = sum(hosts.gather(self._publisher.service.bytes_sent))
        self._publisher.wait_for_devices()

    def log_probs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return the policy's logprobs of each sample's trained tokens."""
        return self._trainer.log_probs(samples)

    @on_every_host(recoverable=True)
    def move(self, memory: str) -> None:
        """Move the trainer's state to the host's memory ("pinned_host"), or back ("device")."""
        self._publisher.wait_for_devices()
        self._trainer.move(memory)

    def publish(self, step: int) -> Version:
        """Offer the policy's weights to the servers as version `step`."""
        version, self.publish_bytes = self._trainer.policy.publish(self._publisher, step)
        return version

    def wait_for_publishing(self) -> None:
        """Wait until the last version can be pulled. The other hosts keep serving their shares meanwhile."""
        self._publisher.wait()

    def save(self, step: int, cursor_and_record: dict[str, Any]) -> None:
        """Start writing the checkpoint of `step`. It stores `cursor_and_record` under the key `experience`."""
        if self.held_step != step:
            raise UserError(f"The trainer no longer holds the weights of step {step}.")
        info = checkpoint_info(self._config, self._model, step, self._trainer.plan.kernels)
        info = info.model_copy(update={"experience": cursor_and_record})
        policy, *others = self._trainer.trained_engines
        policy.save(self._saver, info, self._model.files, also=others)

    def has_checkpoint(self, step: int) -> bool:
        return is_checkpoint(f"{self._config.checkpoint_folder}/{step}")

    @on_every_host(recoverable=False)
    def wait_for_checkpoint(self) -> None:
        """Wait until the checkpoint that is being written is complete."""
        self._saver.wait()


@contextmanager
def open_trainer(config: RunConfig, model: CheckedModel, services: Services) -> Iterator[DistributedTrainer]:
    """Start this host's weight server, which also offers `services`, and yield the trainer."""
    if hosts.index() == 0:
        publisher = Publisher(config.weights, model.published_config, model.files, model.adapter, model.untrained)
    else:  # Only process 0 writes the sync folder, describes the adapter and serves the untrained tensors.
        without_folder = config.weights.model_copy(update={"folder": None})
        publisher = Publisher(without_folder, model.published_config, model.files, None)
    with ExitStack() as stack:
        signals = stack.enter_context(closing(StopSignals()))
        stack.enter_context(closing(publisher))
        if hosts.index() == 0 and not config.algorithm.is_supervised:
            services = {**services, **stack.enter_context(offering(config, model, config.weights.folder))}
        host, port = split_address(config.weights.listen)
        listen = f"{host}:{port + hosts.index() if port else 0}"
        all_services = {**publisher.as_services(hosts.several()), **services}
        server = stack.enter_context(Server(listen, all_services, config.insecure))
        purpose = "Reporting the status" if config.algorithm.is_supervised else "Publishing weights"
        log.info("%s at %s.", purpose, server.address)
        yield DistributedTrainer(config, model, publisher, server.address, signals)


def follow(config: RunConfig, model: CheckedModel) -> None:
    """Take part in process 0's training until it calls `lockstep.release`."""
    with open_trainer(config, model, {}):
        lockstep.follow()
