"""Connects a `Trainer` to its servers: offers them weights, starts the local ones, and generates on them."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bridge import WeightClient
from bridge.errors import UserError
from bridge.net.rpc import Server, dialable
from rollout import event_loop
from rollout.args import Args
from rollout.context import derive_seed, request_context
from rollout.data.prompts import encode_prompt
from rollout.episodes.episode import generate
from rollout.episodes.in_flight import episode_slot
from rollout.kept_tokens import Truncation
from rollout.sample import Sample
from tandem.config import RunConfig
from tandem.inputs.model import CheckedModel
from tandem.inputs.offer import offering
from tandem.launch.colocation import Colocation
from tandem.launch.launcher import Launcher
from tandem.launch.placement import Placement
from tandem.reporting.console import REMINDER_SECONDS, ConsoleReporter
from tandem.reporting.join_command import log_join_command
from tandem.reporting.status_service import StatusService

if TYPE_CHECKING:  # It imports JAX.
    from trainer_jax.rl.trainer import Trainer

log = logging.getLogger(__name__)

SAMPLES = "the samples"


class _LoggingReporter(ConsoleReporter):
    """Leaves the console to the user's loop. It only logs a wait that has gone on for long, other than for samples."""

    def __init__(self) -> None:
        super().__init__(steps=None)
        self._since = time.monotonic()

    def waiting(self, what: str) -> None:
        if what != self.awaited:
            self.awaited = what
            self._since = time.monotonic()
        elif what != SAMPLES and time.monotonic() - self._since > REMINDER_SECONDS:
            log.warning("Waiting for %s.", what)
            self._since = time.monotonic()


class Servers:
    """Listens at `weights.listen` from its creation until `close`. Servers register there, and pull weights from it."""

    def __init__(self, config: RunConfig, model: CheckedModel, trainer: "Trainer") -> None:
        from trainer_jax.engine.publisher import Publisher

        self._config = config
        self._model = model
        self._trainer = trainer
        self._args = Args(
            **dict(config.rollout) | {"max_total_tokens": model.limits.context},
            apply_chat_template=config.data.apply_chat_template is not False,
            chat_template_kwargs=config.model.chat_template_kwargs,
        )
        self._pool = self._args.servers
        self._pool.router.expect(model.expected)
        self._progress = _LoggingReporter()
        self._launcher = Launcher(config, Placement({}, []), self._pool, Path(config.run_dir, "logs"), self._progress)
        self._colocation = Colocation(self._launcher, trainer.move)
        self._devices: ExitStack | None = None  # It keeps colocated servers asleep.
        self._indices = count()
        self._groups = count()
        self._seeds = count()  # It restarts with each version, so that a resumed loop repeats an unbroken one.
        with ExitStack() as stack:
            self._publisher = Publisher(
                config.weights, model.published_config, model.files, model.adapter, model.untrained
            )
            stack.enter_context(closing(self._publisher))
            status = StatusService(self._progress, self._pool)
            services = {**self._publisher.as_services(several_hosts=False), **self._launcher.services(status)}
            services |= stack.enter_context(offering(config, model, config.weights.folder))
            self.address = stack.enter_context(Server(config.weights.listen, services, config.insecure)).address
            stack.enter_context(closing(self._launcher))
            self._stack = stack.pop_all()
        log_join_command(config, self.address, self.address)

    @property
    def has_started_any(self) -> bool:
        return bool(self._launcher.placement.servers)

    @property
    def has_any(self) -> bool:
        """Whether a server has been started, is listed in the settings, or has registered."""
        return self.has_started_any or bool(self._pool.router.connections)

    def start(self, placement: Placement) -> None:
        """Start these servers. They load in the background."""
        source = dialable(self.address)
        with WeightClient(
            source
        ) as client:  # With a TLS certificate that lacks this address, they would retry forever.
            client.get_version()
        self._launcher.placement = placement
        self._colocation.offload_trainer()
        self._launcher.start(self._model.folder.path, self.address, self._config.weights.folder or source)

    def claim_devices(self) -> None:
        """Give the trainer its devices until the next `sample`. Colocated servers sleep meanwhile."""
        if self._devices is None and self.has_started_any:
            devices = ExitStack()
            devices.enter_context(self._colocation.trainer_on_gpus(self._on_wait))
            self._devices = devices

    def _release_devices(self) -> None:
        devices, self._devices = self._devices, None
        if devices:
            devices.close()

    def publish(self, step: int) -> None:
        """Offer the weights as version `step` unless that has been done, and wait until they can be pulled."""
        newest = self._pool.router.newest
        if newest is None or newest.number != step:
            self.claim_devices()
            self._pool.router.newest, _ = self._trainer.policy.publish(self._publisher, step)
            self._progress.step = step
            self._seeds = count()
        self._publisher.wait()
        self._check_publisher()

    def encode(self, prompts: Sequence[Sample], tokenizer: Any) -> None:
        """Give each prompt its tokens, unless it has them, and check that they leave room for a response."""
        self._args.tokenizer = self._pool.tokenizers[None] = tokenizer
        limits = self._model.limits
        for position, prompt in enumerate(prompts):
            try:
                prompt.tokens = prompt.tokens or encode_prompt(self._args, prompt)
            except ValueError as error:
                raise UserError(f"prompts[{position}] cannot be shown to the model. {error}") from None
            if not all(0 <= token < limits.vocabulary for token in prompt.tokens):
                raise UserError(f"prompts[{position}] has an id outside the model's vocabulary of {limits.vocabulary}.")
            if len(prompt.tokens) >= limits.context:
                raise UserError(
                    f"prompts[{position}] has {len(prompt.tokens)} tokens, which leaves no room for a response in "
                    f"the context of {limits.context}."
                )

    def sample(
        self, prompts: Sequence[Sample], n: int, params: Mapping[str, Any], truncation: Truncation
    ) -> list[Sample]:
        """Generate `n` responses to each of the encoded prompts, with the version that was published last."""
        self._release_devices()
        samples = []
        for prompt in prompts:
            group = next(self._groups)
            samples += [replace(deepcopy(prompt), index=next(self._indices), group_index=group) for _ in range(n)]
        version = self._pool.router.newest
        seeds = [derive_seed(self._config.seed, version.number, next(self._seeds)) for _ in samples]

        async def generate_all() -> list[Sample]:
            pairs = zip(samples, seeds, strict=True)
            return await event_loop.together(self._generate(sample, seed, params) for sample, seed in pairs)

        try:
            with request_context(version=version, truncation=truncation, routing=self._args.routing_replay):
                return event_loop.wait(generate_all(), lambda: self._on_wait(self._pool.obstacle() or SAMPLES))
        except UserError:
            raise
        except ValueError as error:  # A server has refused the request.
            raise UserError(str(error)) from None
        finally:
            self._progress.waiting("the loop")

    async def _generate(self, sample: Sample, seed: int, params: Mapping[str, Any]) -> Sample:
        async with episode_slot(self._args, sample):
            with request_context(group=sample.group_index, seed=seed):
                return await generate(self._args, sample, params)

    def _on_wait(self, what: str) -> None:
        self._check_publisher()
        self._launcher.on_wait(what)

    def _check_publisher(self) -> None:
        if problem := self._publisher.problem():
            raise UserError(problem)

    def close(self) -> None:
        with self._stack:
            self._release_devices()
