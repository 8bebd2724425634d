"""The engine: trains one model on whatever data and loss its caller gives it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.saver import Saver
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.names import Parameter
from bridge.versions import Version
from trainer_jax.engine.gradient import Loss, MicrobatchTerms, expert_load, first_scores, loss_terms
from trainer_jax.engine.loading import load_weights
from trainer_jax.engine.memory import Budget
from trainer_jax.engine.optimizer import Optimizer, check_same_optimizer
from trainer_jax.engine.pipeline import Pipeline
from trainer_jax.engine.planning import explaining_memory
from trainer_jax.engine.publisher import Publisher
from trainer_jax.engine.state import read_optimizer, read_weights, whole_optimizer, whole_weights
from trainer_jax.engine.weight_diff import ChangeTracker
from trainer_jax.model.staged import StagedModel
from trainer_jax.model.weights import Params
from trainer_jax.packing import Item, Microbatch, Places, pack
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.parallel.lockstep import LeaderOnly, on_every_host
from trainer_jax.parallel.sharding import batch_rows


class LossResult(NamedTuple):
    sums: dict[str, Any]
    """The loss's terms and the routers' statistics, each summed over the trained tokens."""
    by_token: dict[str, list[np.ndarray]]
    """For each of `Loss.returned_terms`, an array for each item with a value for each response token."""


class UpdateResult(NamedTuple):
    grad_norm: float
    """The gradient's global norm, before clipping. It leaves out a multi-token layer's."""
    skipped: bool
    """Whether the gradient was dropped, because it or the loss was not finite."""


class Published(NamedTuple):
    version: Version
    size: int
    """How many bytes left the devices of all hosts."""


class Engine:
    """Runs a model forwards and backwards, updates it, saves it and publishes it.

    Every host builds its engine and gives it weights, with `initialise` or `restore`. From then on only process 0 calls
    it. Process 0 packs the data, and `lockstep` repeats each call on every host.
    """

    def __init__(
        self,
        model: StagedModel,
        budget: Budget,
        widths_to_compile: Sequence[int] = (),
        temperature: float = 1.0,
        quantized: Collection[Parameter] = (),
    ) -> None:
        """Each program is compiled for all `widths_to_compile` at its first use, and for other widths as they come.

        Logits are divided by `temperature`. The parameters in `quantized` are published in FP8.
        """
        self.model = model
        self.params = model.trained
        self.frozen = model.frozen
        self.optimizer = Optimizer(self.params, budget.settings)
        self.tracker = ChangeTracker(self.params, model.runtime.precision.published, quantized)
        self.updates_begun = 0
        """How many updates `optim_step` has started. The last one may be incomplete, if it raised."""

        self._checkpoint_prefix = "critic_" if model.is_critic else ""
        self._budget = budget
        self._mesh = model.runtime.mesh
        self._pipeline = Pipeline(model, widths_to_compile, temperature)
        self._gradient: Params = {}  # It is empty while it is zero.
        self._is_loss_finite = True
        lockstep.register(self)

    def initialise(self, folder: ModelFolder, seed: int = 0) -> None:
        """Load the trained weights from a HuggingFace folder, and start the optimizer."""
        load_weights(self.params, folder, seed=seed)
        self._pipeline.copy_embedding()
        self.optimizer.initialise()

    def is_in(self, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint has any of this engine's state."""
        return any(checkpoint.has(name) for name in self.state)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the trained weights and the optimizer's state from a checkpoint, which any mesh may have saved."""
        check_same_optimizer(checkpoint, self._budget.settings)
        params_name, optimizer_name = self.state
        self.params.update(read_weights(checkpoint, params_name, self.params))
        self._pipeline.copy_embedding()
        if checkpoint.info.step or checkpoint.has(optimizer_name):
            self.optimizer.state = read_optimizer(checkpoint, optimizer_name, self.params, self.optimizer)
        else:  # It is a converted model that has never been trained.
            self.optimizer.initialise()

    @property
    def state(self) -> dict[str, Any]:
        """The trained weights and the optimizer's state, under their names in a checkpoint."""
        prefix = self._checkpoint_prefix
        return {
            f"{prefix}params": whole_weights(self.params),
            f"{prefix}optimizer": whole_optimizer(self.params, self.optimizer),
        }

    def forward(self, data: Sequence[Item]) -> list[np.ndarray]:
        """Return the logprob of each response token of each item, or its value if the model is a critic."""
        batches, places = self._pack(data, ["mask"])
        return [scores.astype(float) for scores in _by_item(self._forward(batches), places)]

    def expert_load(self, data: Sequence[Item]) -> np.ndarray:
        """Count the trained tokens that go to each expert of each sparse layer."""
        batches, _ = self._pack(data, ["mask"])
        return np.sum(self._expert_load(batches), axis=0)

    def evaluate(self, data: Sequence[Item], loss: Loss) -> LossResult:
        """Return what `forward_backward` would, without computing a gradient. The loss may have no `batch_term`."""
        batches, places = self._pack(data, _shared_columns(data))
        return _loss_result(self._evaluate(batches, loss), places, loss)

    def forward_backward(
        self, data: Sequence[Item], loss: Loss, loss_inputs: Mapping[str, np.ndarray] | None = None
    ) -> LossResult:
        """Add the gradient of `loss` on `data` to the gradient that the next `optim_step` applies.

        The loss sees the columns that all items have. With several hosts, each must have passed the loss to
        `lockstep.register`.

        If this raises, the gradient of earlier calls may be lost. To try again, call `clear_gradient` and repeat
        those calls too.
        """
        batches, places = self._pack(data, _shared_columns(data))
        return _loss_result(self._forward_backward(batches, loss, dict(loss_inputs or {})), places, loss)

    @on_every_host(recoverable=True)
    def clear_gradient(self) -> None:
        """Drop the gradient that has been added up so far."""
        self._gradient = {}
        self._is_loss_finite = True

    @on_every_host(recoverable=True)
    @explaining_memory()
    def optim_step(self, learning_rate: float | None) -> UpdateResult:
        """Apply the gradient, and clear it. With a `learning_rate` of None, it is only measured and cleared."""
        gradient, is_loss_finite = self._take_gradient()
        norm, multi_token_norm = self._pipeline.norms(gradient)
        is_finite = is_loss_finite and math.isfinite(norm + multi_token_norm)
        if is_finite and learning_rate is not None:
            self.tracker.keep_published_bits()
            self.updates_begun += 1
            self.optimizer.update(gradient, norm, learning_rate, multi_token_norm)
            self._pipeline.copy_embedding()
        return UpdateResult(norm, skipped=not is_finite)

    def save(self, saver: Saver, info: Info, files: Mapping[str, bytes], also: Sequence["Engine"] = ()) -> None:
        """Start writing one checkpoint of this engine and of those in `also`. `saver.wait()` finishes it.

        With several hosts, each must have passed its saver to `lockstep.register`.
        """
        info = info.model_copy(update={"optimizer": self._budget.settings.optimizer})
        engines = [self, *also]
        _save(saver, engines, [engine.updates_begun for engine in engines], info.step, LeaderOnly((info, files)))

    def publish(self, publisher: Publisher, step: int) -> Published:
        """Offer the weights to the servers as version `step`. Only what has changed leaves the devices.

        With several hosts, each must have passed its publisher to `lockstep.register`.
        """
        publisher.wait()  # This can fail on process 0 alone, so call it before the other hosts join in.
        return self._publish(publisher, step)

    @on_every_host(recoverable=True)
    def move(self, memory: str) -> None:
        """Move the weights and optimizer state to host memory ("pinned_host"), or back ("device")."""
        held: list[MutableMapping[str, Array]] = [self.params, self.frozen, self.model.copies]
        held += self.optimizer.moments_on_device
        with self.tracker.moving():
            for arrays in held:
                for name in arrays:
                    moved = jax.device_put(arrays[name], arrays[name].sharding.with_memory_kind(memory))
                    arrays[name] = moved.block_until_ready()

    def trace_gradient(self, loss: Loss, batch: Microbatch) -> jax.stages.Traced:
        """Trace the last stage's program of `forward_backward`. The model and the batch may be abstract."""
        return self._pipeline.last.trace_gradient(loss, batch)

    def _pack(self, data: Sequence[Item], columns: Sequence[str]) -> tuple[Iterator[Microbatch], list[Places]]:
        """Return the micro-batches, and a list that receives the places of each one's items as it is made.

        They are made on demand, so that on a single host each is packed while the one before it runs.
        """
        budget, architecture = self._budget, self.model.architecture
        experts = architecture.experts
        routing = (architecture.num_hidden_layers, experts.per_token) if experts else None
        rows, multiple = batch_rows(self._mesh), self._mesh.shape["context"]
        all_places: list[Places] = []

        def batches() -> Iterator[Microbatch]:
            for batch, places in pack(data, rows, budget.width(), columns, multiple, budget.widest(), routing):
                all_places.append(places)
                yield batch

        return batches(), all_places

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _forward(self, batches: Iterable[Microbatch]) -> list[np.ndarray]:
        return self._pipeline.run(first_scores, (), batches)

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _expert_load(self, batches: Iterable[Microbatch]) -> list[np.ndarray]:
        return self._pipeline.run(expert_load, (), batches)

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _evaluate(self, batches: Iterable[Microbatch], loss: Loss) -> list[MicrobatchTerms]:
        return [MicrobatchTerms(*terms) for terms in self._pipeline.run(loss_terms, (loss,), batches)]

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _forward_backward(
        self, batches: Iterable[Microbatch], loss: Loss, loss_inputs: dict[str, np.ndarray]
    ) -> list[MicrobatchTerms]:
        gradient, is_loss_finite = self._gradient, self._is_loss_finite
        self.clear_gradient()
        results = self._pipeline.add_gradient(gradient, loss, loss_inputs, batches)
        self._gradient = gradient
        self._is_loss_finite = is_loss_finite and all(np.isfinite(result.sums["loss"]) for result in results)
        return results

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _publish(self, publisher: Publisher, step: int) -> Published:
        publisher.wait()  # Let the previous publish finish, which frees its memory.
        outgoing = self.tracker.take_changes()
        size = sum(hosts.gather(outgoing.size))
        return Published(publisher.publish(outgoing, step), size)

    def _take_gradient(self) -> tuple[Params, bool]:
        """Remove and return the gradient so far, and whether all the losses behind it were finite."""
        gradient = self._gradient or self._pipeline.zeros()
        is_loss_finite = self._is_loss_finite
        self.clear_gradient()
        return gradient, is_loss_finite


@on_every_host(recoverable=False)
def _save(
    saver: Saver,
    engines: Sequence[Engine],
    leaders_updates: list[int],
    step: int,
    record: LeaderOnly[tuple[Info, Mapping[str, bytes]]],
) -> None:
    """Write this host's shards. Only process 0 writes the checkpoint's record and its small files."""
    if [engine.updates_begun for engine in engines] != leaders_updates:
        raise UserError(f"Process {hosts.index()} no longer holds the weights of step {step}.")
    info, files = record.value or (Info(step=step, dtypes={}), {})
    saver.save(info, files, {name: tree for engine in engines for name, tree in engine.state.items()})


def _shared_columns(data: Sequence[Item]) -> list[str]:
    return sorted(set.intersection(*(set(item.columns) for item in data))) if data else []


def _loss_result(results: Sequence[MicrobatchTerms], all_places: Sequence[Places], loss: Loss) -> LossResult:
    """Add up the micro-batches' sums, and sort their terms by item."""
    sums: dict[str, Any] = {"loss": 0.0}
    for result in results:
        sums = {name: sums.get(name, 0.0) + value.astype(float)[()] for name, value in result.sums.items()}
    by_token = {name: _by_item([each.by_token[name] for each in results], all_places) for name in loss.returned_terms}
    return LossResult(sums, by_token)


def _by_item(arrays: Sequence[Any], all_places: Sequence[Places]) -> list[np.ndarray]:
    """Cut each item's response out of the micro-batches' arrays, and return them in the order of the items."""
    found: dict[int, np.ndarray] = {}
    for array, places in zip(arrays, all_places, strict=True):
        found |= {number: array[at] for number, at in places.items()}
    return [found[number] for number in range(len(found))]
