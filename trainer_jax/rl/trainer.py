"""A run's training step.

In RL it turns scored samples into advantages and loss weights, and trains the policy and the critic on them. In
supervised training the samples are demonstrations, and the policy learns their tokens.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bridge.checkpoint.format import Checkpoint
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.names import Parameter
from rollout.sample import Sample
from trainer_jax.engine.engine import Engine, LossResult, UpdateResult
from trainer_jax.engine.loading import load_weights, reference_model
from trainer_jax.engine.optimizer import rate_share
from trainer_jax.engine.planning import DeviceOptions, explaining_memory, lora_base_dtype, plan_devices
from trainer_jax.model.precision import Precision
from trainer_jax.model.staged import StagedModel
from trainer_jax.model.weights import ADDED, EVERYTHING, NOTHING
from trainer_jax.parallel import lockstep
from trainer_jax.rl import losses, step_items
from trainer_jax.rl.advantages import ADVANTAGES, Advantage, Scored
from trainer_jax.rl.algorithms import AlgorithmSettings
from trainer_jax.rl.metrics import UpdateSums, source_losses, step_metrics, supervised_metrics
from trainer_jax.rl.step_items import StepItem
from trainer_jax.settings import LoraSettings, TrainerSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """Everything that decides what a step computes, besides the weights and the samples."""

    settings: TrainerSettings
    algorithm: AlgorithmSettings
    precision: Precision
    lora: LoraSettings | None = None
    temperature: float = 1.0
    max_new_tokens: int = 1
    last_step: int = 1
    seed: int = 0
    advantage: Advantage | None = None
    """The user's function, in place of the algorithm's."""
    loss: losses.TokenLoss | None = None
    """The user's function, in place of the algorithm's."""
    quantized: Collection[Parameter] = ()
    """The parameters that are published in FP8."""
    devices: DeviceOptions = field(default_factory=DeviceOptions)


class Trainer:
    """Runs steps on an engine for the policy, and on engines for a critic and a reference model where needed.

    Every host builds a trainer. Only process 0 calls `step`.
    """

    @explaining_memory()
    def __init__(self, folder: ModelFolder, recipe: Recipe, resume_from: Checkpoint | None = None) -> None:
        self._recipe = recipe
        self._algorithm = algorithm = recipe.algorithm.filled()
        self.gaps: dict[int, np.ndarray] = {}
        """Each token's logprob gap in the last step, keyed by the position of its sample in the batch."""

        if algorithm.mtp_weight:
            folder = folder.with_multi_token()
        folder.checked_parameters()
        architecture = read_architecture(folder.config)
        settings, lora, precision = recipe.settings, recipe.lora, recipe.precision
        frozen_dtype = lora_base_dtype(folder, precision) if lora else precision.published
        self.plan = plan_devices(
            architecture,
            settings,
            lora or LoraSettings(),
            algorithm.extra_state,
            precision,
            frozen_dtype,
            recipe.devices._replace(stored_kernels=resume_from.info.kernels if resume_from else {}),
        )

        temperature = 1.0 if algorithm.is_supervised else recipe.temperature

        def engine_for(model: StagedModel, quantized: Collection[Parameter] = ()) -> Engine:
            return Engine(model, self.plan.budget, self.plan.widths_to_compile, temperature, quantized)

        # One frozen copy of the initial model serves as both LoRA's base and the reference of the KL penalty.
        initial = None
        if lora or algorithm.kl_weight:
            initial = StagedModel(architecture.policy, self.plan.runtime, NOTHING)
            load_weights(initial.frozen, folder, frozen_dtype)

        def trained_model(critic: bool) -> StagedModel:
            return StagedModel(
                architecture.policy if critic else architecture,
                self.plan.runtime,
                ADDED if lora else EVERYTHING,
                lora=lora,
                critic=critic,
                base=initial,
                freeze_router=settings.freeze_router,
            )

        self.reference = None
        if initial is not None and algorithm.kl_weight:
            self.reference = engine_for(reference_model(initial, folder, lora))
        self.policy = engine_for(trained_model(critic=False), recipe.quantized)
        self.critic = engine_for(trained_model(critic=True)) if algorithm.extra_state.critic else None
        self._load_trained_weights(folder, resume_from)

        self.policy_loss = losses.policy_loss(algorithm, recipe.loss)
        self.critic_loss = losses.critic_loss(algorithm)
        lockstep.register(self.policy_loss, self.critic_loss)

    def _load_trained_weights(self, folder: ModelFolder, checkpoint: Checkpoint | None) -> None:
        for engine in self.trained_engines:
            if checkpoint is None:
                engine.initialise(folder, self._recipe.seed)
            elif engine is self.critic and not engine.is_in(checkpoint):
                log.warning("%s is from a run without a critic, so the critic starts untrained.", checkpoint.path)
                engine.initialise(folder, self._recipe.seed)
            else:
                engine.restore(checkpoint)

    @property
    def trained_engines(self) -> list[Engine]:
        """The policy's engine, and then the critic's if there is one."""
        return [self.policy, self.critic] if self.critic else [self.policy]

    @property
    def state(self) -> dict[str, Any]:
        """All that a step changes, under its names in a checkpoint."""
        return {name: tree for engine in self.trained_engines for name, tree in engine.state.items()}

    def move(self, memory: str) -> None:
        """Move the weights and optimizer state to host memory ("pinned_host"), or back ("device")."""
        for engine in (self.reference, self.policy, self.critic):
            if engine:
                engine.move(memory)

    def step(self, samples: Sequence[Sample], step: int = 1) -> dict[str, Any]:
        """Train on one batch, and return its metrics.

        An update is skipped if there is nothing to train on, or if its loss or gradient is not finite.
        """
        if self._algorithm.is_supervised:
            return self._supervised_step(samples, step)
        return self._rl_step(samples, step)

    def log_probs(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Return the policy's logprobs of the trained tokens, with an array for each sample that has any."""
        items = step_items.demonstrated_items(samples)
        scores = self.policy.forward(items)
        return [own[item.columns["mask"] > 0] for item, own in zip(items, scores, strict=True)]

    def _supervised_step(self, samples: Sequence[Sample], step: int) -> dict[str, Any]:
        algorithm, settings = self._algorithm, self._recipe.settings
        items = step_items.demonstrated_items(samples)
        minibatches = step_items.minibatches(items, algorithm.minibatches) * algorithm.passes
        learning_rate = rate_share(settings, step, self._recipe.last_step) * settings.learning_rate
        updates = []
        visits: list[tuple[StepItem, np.ndarray]] = []
        for minibatch in minibatches:
            result = self.add_policy_gradient(minibatch)
            visits += zip(minibatch, result.by_token["log_probs"], strict=True)
            updates.append(_summary(result, self.policy.optim_step(learning_rate)))
        _warn_of_skipped(updates)
        metrics = supervised_metrics(items, minibatches, updates) | source_losses(samples, visits)
        return metrics | {"learning_rate": learning_rate}

    def _rl_step(self, samples: Sequence[Sample], step: int) -> dict[str, Any]:
        algorithm, settings = self._algorithm, self._recipe.settings
        scored = step_items.scored_samples(samples)
        items = self.prepare(scored)
        minibatches = step_items.minibatches(items, algorithm.minibatches) * algorithm.passes

        share = rate_share(settings, step, self._recipe.last_step)
        only_critic_learns = self.critic is not None and step <= algorithm.critic_warmup_steps
        learning_rate = None if only_critic_learns else share * settings.learning_rate

        self.gaps = {}
        policy_updates: list[UpdateSums] = []
        critic_updates: list[UpdateSums] = []
        for minibatch in minibatches:
            if self.critic:
                step_items.assign_weights(minibatch, "tokens")
                result = self.critic.forward_backward(minibatch, self.critic_loss)
                critic_updates.append(_summary(result, self.critic.optim_step(share * algorithm.critic_learning_rate)))
            result = self.add_policy_gradient(minibatch)
            if not policy_updates:  # Only the first update sees the weights that were published.
                self.gaps = _gaps_by_sample(result, minibatch, scored, samples)
            policy_updates.append(_summary(result, self.policy.optim_step(learning_rate)))

        _warn_of_skipped([*policy_updates, *critic_updates])
        metrics = step_metrics(scored, items, minibatches, policy_updates, critic_updates)
        return metrics | {"learning_rate": learning_rate or 0.0}

    def prepare(self, scored: Sequence[Scored]) -> list[StepItem]:
        """Return the items to train on, with every column that is fixed before the step's first update."""
        algorithm = self._algorithm
        items = step_items.trained_items(scored)
        if not items:
            return items
        if self.critic:
            _fill_column(items, "value", self.critic.forward(items))
        step_items.assign_advantages(
            items, scored, self._recipe.advantage or ADVANTAGES[algorithm.advantage], algorithm
        )

        # Only the built-in losses, without further terms, are known to be zero wherever the advantage is.
        extras = algorithm.kl_weight, algorithm.entropy_weight, algorithm.distill_weight, algorithm.balance_weight
        if not (any(extras) or algorithm.mtp_weight or self._recipe.loss):
            step_items.skip_zero_advantage(items, algorithm.minibatches)
        active = step_items.active(items)

        if algorithm.correction != "none" or not all("sampler" in item.columns for item in active):
            old_log_probs = self.policy.forward(active)
            _fill_column(active, "old", old_log_probs)
            _fill_column(active, "sampler", old_log_probs)
        if self.reference:
            # Routing replay applies only to the policy. The reference model chooses its own experts.
            without_routing = [replace(item, experts=None) for item in active]
            _fill_column(active, "reference", self.reference.forward(without_routing))
        if algorithm.distill_weight:
            if truncated := [item for item in active if item.kept is not None]:
                untruncated = self.policy.forward([replace(item, kept=None) for item in truncated])
                _fill_column(truncated, "untruncated", untruncated)
            step_items.add_teacher(active, scored, algorithm.distill_weight)
        return items

    def add_policy_gradient(self, minibatch: Sequence[StepItem]) -> LossResult:
        """Weight the tokens of one minibatch, and add the gradient of their loss to the policy's."""
        algorithm = self._algorithm
        step_items.assign_weights(minibatch, algorithm.normalisation, self._recipe.max_new_tokens)
        active = step_items.active(minibatch)
        if algorithm.loss == "episode_clip":
            baseline = "sampler" if algorithm.correction == "none" else "old"
            step_items.assign_episode_ratios(active, self.policy.forward(active), baseline)
        loss_inputs = {}
        if algorithm.balance_weight and active:
            loss_inputs[losses.EXPERT_LOAD] = self.policy.expert_load(active)
        return self.policy.forward_backward(active, self.policy_loss, loss_inputs)


def _fill_column(items: Sequence[StepItem], column: str, values: Sequence[np.ndarray]) -> None:
    """Give the column to each item that does not have it yet."""
    for item, own_values in zip(items, values, strict=True):
        item.columns.setdefault(column, own_values)


def _summary(result: LossResult, update: UpdateResult) -> UpdateSums:
    return result.sums | update._asdict()


def _warn_of_skipped(updates: Sequence[UpdateSums]) -> None:
    if not updates:
        log.warning("An update was skipped: the step has no scored tokens.")
    elif any(update["skipped"] for update in updates):
        log.warning("An update was skipped: its loss or gradient is not finite.")


def _gaps_by_sample(
    result: LossResult, minibatch: Sequence[StepItem], scored: Sequence[Scored], samples: Sequence[Sample]
) -> dict[int, np.ndarray]:
    """Return the logprob gaps of the items that have the sampler's logprobs, keyed by their position in `samples`."""
    positions = {id(sample): position for position, sample in enumerate(samples)}
    measured = zip(step_items.active(minibatch), result.by_token["logprob_gap"], strict=True)
    return {
        positions[id(scored[item.position].sample)]: gaps for item, gaps in measured if item.columns["sampled"].any()
    }
