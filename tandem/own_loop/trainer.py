"""Defines `tandem.Trainer`, which offers the engine's verbs to a training loop that the user writes.

Modules that import JAX are imported inside functions, because JAX reads variables that `Trainer` must set first.
"""

import logging
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import cached_property
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

from bridge.errors import UserError
from rollout.data.prompts import load_tokenizer
from rollout.kept_tokens import Truncation
from rollout.sample import Sample
from rollout.server.gpu.devices import visible_gpus
from tandem.config import RunConfig
from tandem.doctor.host import jax_environment, require_host
from tandem.doctor.packages import require_trainer
from tandem.inputs.model import CheckedModel, read_model
from tandem.launch.launcher import plan_servers
from tandem.launch.placement import Placement
from tandem.own_loop import inputs
from tandem.own_loop.servers import Servers
from tandem.own_loop.settings import asks_for_servers, make_config, refuse_ineffective_settings
from tandem.training.borrowed_process import borrowed_process
from tandem.training.process_setup import configure_process

if TYPE_CHECKING:
    from trainer_jax.engine.engine import UpdateResult
    from trainer_jax.rl.sample_passes import ForwardResult, LossChoice

log = logging.getLogger(__name__)


class Trainer:
    """Trains one model on the samples and losses that its caller gives it. Use it in a `with` block.

    Args:
        model: Anything that `model.path` takes.
        resume_from: A checkpoint that `save` wrote for this model. It restores the weights, the optimizer and `step`.
        settings: A run's settings as keywords, such as `lora_rank=16` or `trainer={"weight_decay": 0.1}`.
    """

    def __init__(
        self, model: str | PathLike[str], *, resume_from: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        self.step = 0
        """How many updates have been applied. It numbers the published versions and the checkpoints."""
        self._servers: Servers | None = None
        self._unusable = ""  # Why no method may be called any more.
        with ExitStack() as stack:
            scratch = stack.enter_context(TemporaryDirectory(prefix="tandem-"))
            self._config = config = make_config(model, settings, default_run_dir=scratch)
            # JAX reads its variables once, as it starts. Afterwards the user's process is as it was.
            with borrowed_process():
                require_trainer()
                require_host(trainer=True, servers=[])
                self._model = read_model(config)  # An adapter fills in the LoRA settings, which the servers need.
                refuse_ineffective_settings(config, self._model)
                _check_base_is_kept(self._model, scratch)
                self._placement = _plan_servers(config) if asks_for_servers(config) else Placement({}, [])
                os.environ.update(self._placement.trainer_environment)
                os.environ.update(jax_environment())
                configure_process()
                self._load(resume_from)
            self._stack = stack.pop_all()
        # A notebook may drop a trainer without closing it. Its servers and its port must not outlive it.
        self._finalizer = weakref.finalize(self, self._stack.close)

    def _load(self, resume_from: str | PathLike[str] | None) -> None:
        from tandem.own_loop.checkpoints import open_checkpoint
        from tandem.training.recipe import make_recipe
        from trainer_jax.rl import trainer as rl
        from trainer_jax.rl.sample_passes import SamplePasses

        config, model = self._config, self._model
        _check_devices(self._placement)
        checkpoint = None if resume_from is None else open_checkpoint(resume_from, model)
        self._engines = rl.Trainer(model.folder, make_recipe(config, 1, quantized=model.quantized), checkpoint)
        self._passes = SamplePasses(self._engines.policy, self._engines.reference, config.algorithm)
        self.step = checkpoint.info.step if checkpoint else 0

    @cached_property
    def tokenizer(self) -> Any:
        """The model's HuggingFace tokenizer."""
        return load_tokenizer(self._model.folder.path, self._config.model)

    @property
    def address(self) -> str:
        """The HOST:PORT from which servers pull weights, as in `tandem serve MODEL --weights ADDRESS`."""
        self._check_usable()
        return self._open_servers().address

    def forward(
        self, samples: Iterable[Sample], loss: "LossChoice" = "cross_entropy", weights: Iterable[float] | None = None
    ) -> "ForwardResult":
        """Return the loss and the logprobs that `forward_backward` would, and leave the gradient as it is."""
        return self._run_passes(samples, loss, weights, backward=False)

    def forward_backward(
        self, samples: Iterable[Sample], loss: "LossChoice" = "cross_entropy", weights: Iterable[float] | None = None
    ) -> "ForwardResult":
        """Add the gradient of the loss, summed over the trained tokens, to the gradient that `optim_step` applies.

        Args:
            samples: Each has `tokens` and a `response_length`. Its `advantage` counts as 1 if it is not set.
            loss: "cross_entropy", "clip", "episode_clip", "weighted", "trust_region", or a function of `tokens` that
                returns each token's loss.
            weights: A factor on each sample's whole loss, with which the sum can be made a mean.
        """
        return self._run_passes(samples, loss, weights, backward=True)

    def _run_passes(
        self, samples: Iterable[Sample], loss: "LossChoice", weights: Iterable[float] | None, backward: bool
    ) -> "ForwardResult":
        self._check_usable()
        limits = self._model.limits
        if loss == "cross_entropy":  # It has no importance ratio.
            limits = limits._replace(needs_kept_tokens=False)
        checked = inputs.checked_samples(samples, limits)
        factors = inputs.checked_weights(weights, len(checked))
        self._claim_devices()
        return self._passes.run(checked, loss, factors, backward)

    def optim_step(self, learning_rate: float | None = None) -> "UpdateResult":
        """Clip the gradient, apply it and clear it. The default rate is the setting `trainer.learning_rate`.

        The update is skipped if the loss or the gradient is not finite, or if no token was trained.
        """
        self._check_usable()
        rate = self._config.trainer.learning_rate if learning_rate is None else learning_rate
        rate = inputs.checked_learning_rate(rate)
        self._claim_devices()
        policy = self._engines.policy
        updates_before = policy.updates_begun
        try:
            update = self._passes.optim_step(rate)
        except BaseException:
            if policy.updates_begun != updates_before:
                self._unusable = "An optim_step was cut short, so only some weights have changed. Make a new Trainer."
            raise
        if update.skipped:
            log.warning("An update was skipped: it has no trained tokens, or its loss or gradient is not finite.")
        else:
            self.step += 1
        return update

    def publish(self) -> int:
        """Offer the weights to the servers, and return the version's number, which is `step`.

        This returns once the version can be pulled. Servers load it in the background.
        """
        self._check_usable()
        self._open_servers().publish(self.step)
        return self.step

    def sample(
        self, prompts: Iterable[inputs.Prompt], n: int = 1, *, evaluation: bool = False, **sampling_params: Any
    ) -> list[Sample]:
        """Generate `n` samples for each prompt with the current weights, which are published first if need be.

        Args:
            prompts: Texts, lists of chat messages, or samples that have a `prompt` or `tokens`.
            n: The size of each group. The result has the first prompt's group, then the second's, and so on.
            evaluation: Allow any `temperature`, `top_p` and `top_k`, and ignore the trainer's top-p and top-k. Such
                samples bias an RL loss.
            sampling_params: Such as `max_new_tokens` and `stop`.
        """
        self._check_usable()
        inputs.check_count("n", n)
        temperature = None if evaluation else self._config.rollout.temperature
        truncation = Truncation() if evaluation else self._config.truncation
        inputs.check_sampling_params(sampling_params, temperature, truncation)
        samples = inputs.prompt_samples(prompts)
        servers = self._open_servers()
        servers.encode(samples, self.tokenizer)
        if not servers.has_any and self._config.server.count is None:
            servers.start(_plan_late_server(self._config))
        servers.publish(self.step)
        return servers.sample(samples, n, sampling_params, truncation)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write a checkpoint of the weights and the optimizer as the new folder `path`, and return that path."""
        from tandem.own_loop.checkpoints import save_checkpoint

        self._check_usable()
        folder = inputs.new_folder(path)
        self._claim_devices()
        engines = self._engines
        save_checkpoint(folder, self._config, self._model, self.step, engines.policy.state, engines.plan.kernels)
        return folder

    def export(self, path: str | PathLike[str], merge: bool | None = None) -> Path:
        """Write a HuggingFace model as the new folder `path`, and return that path.

        With LoRA it is a PEFT adapter, unless `merge`, which defaults to `lora.merge`, asks for the merged model.
        """
        from tandem.own_loop.checkpoints import export_weights

        self._check_usable()
        folder = inputs.new_folder(path)
        self._claim_devices()
        merges = self._config.lora.merge if merge is None else merge
        export_weights(folder, self._config, self._model, self._engines.policy.state["params"], merges)
        return folder

    def close(self) -> None:
        """Stop the servers that this trainer started, stop listening, and free the weights. Nothing is saved."""
        self._unusable = "This Trainer is closed."
        self._finalizer()
        self._servers = None
        for name in ("_engines", "_passes"):
            vars(self).pop(name, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_usable(self) -> None:
        if self._unusable:
            raise UserError(self._unusable)

    def _open_servers(self) -> Servers:
        """Listen and start the servers only when they are first needed, so that a loop without them takes no port."""
        if self._servers is None:
            # gRPC reads its variables as it starts. Without them, a fork in the user's loop could crash or hang it.
            with borrowed_process(), ExitStack() as stack:
                servers = stack.enter_context(closing(Servers(self._config, self._model, self._engines)))
                if self._placement.servers:
                    servers.start(self._placement)
                self._stack.enter_context(stack.pop_all())
            self._servers = servers
            # A script may end without `close`. Python stops gRPC's thread pool before it runs `atexit`'s functions, and
            # closing would then wait for ever. This hook is the one that the pool uses, and later entries run first.
            threading._register_atexit(self._finalizer)  # type: ignore[attr-defined]
        return self._servers

    def _claim_devices(self) -> None:
        if self._servers:
            self._servers.claim_devices()


def _check_base_is_kept(model: CheckedModel, scratch: str) -> None:
    """Refuse to train an adapter whose config would name a base that `close` removes."""
    if model.adapter_config and Path(model.base_name).is_relative_to(scratch):
        raise UserError(
            f"An adapter needs a base that stays on disk as a HuggingFace folder, and {model.name} has to be converted "
            "into one. Give the Trainer a run_dir to keep that in, or give it the exported model."
        )


def _plan_servers(config: RunConfig) -> Placement:
    groups = config.server_groups().values()
    require_host(trainer=False, servers=[group for group in groups if group.count != 0 and not group.python])
    return plan_servers(config, beside_trainer=True)


def _plan_late_server(config: RunConfig) -> Placement:
    """Plan the server of a trainer that was given no server settings, and so has taken all of the GPUs."""
    if visible_gpus():
        raise UserError(
            "sample needs a server, and this Trainer has taken all of the GPUs. Give it server_count=1 to set a GPU "
            'aside, server_colocate=True to share them, or rollout_servers=["HOST:PORT"] for servers that run already.'
        )
    return _plan_servers(config)


def _check_devices(placement: Placement) -> None:
    """Raise `UserError` if JAX holds GPUs that are meant for the servers."""
    from trainer_jax.parallel.sharding import local_devices, on_accelerator

    if placement.trainer_gpus and on_accelerator() and local_devices() > len(placement.trainer_gpus):
        raise UserError(
            "JAX has already started in this process, and holds the GPUs that the servers need. "
            "Make the Trainer before anything else uses JAX. In a notebook, restart the kernel."
        )
