"""The engine: trains one model on whatever data and loss its caller gives it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.saver import Saver
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.names import Parameter
from bridge.versions import Version
from trainer_jax.engine.compiling import compile_widths
from trainer_jax.engine.gradient import Loss, MicrobatchTerms, add_gradient, loss_terms
from trainer_jax.engine.loading import load_weights
from trainer_jax.engine.memory import Budget
from trainer_jax.engine.optimizer import Optimizer, check_same_optimizer, gradient_norms
from trainer_jax.engine.planning import explaining_memory
from trainer_jax.engine.publisher import Publisher
from trainer_jax.engine.weight_diff import ChangeTracker
from trainer_jax.kernels.dtypes import with_exact_products
from trainer_jax.model.transformer import Scores, Transformer
from trainer_jax.model.weights import Params
from trainer_jax.packing import Item, Microbatch, PackedSets, Places, pack
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.parallel.lockstep import LeaderOnly, on_every_host
from trainer_jax.parallel.sharding import batch_rows, place, sharding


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
        model: Transformer,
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

        is_critic = model.value_head is not None
        self._checkpoint_prefix = "critic_" if is_critic else ""
        self._budget = budget
        self._mesh = model.runtime.mesh
        self._widths_to_compile = widths_to_compile
        self._compiled_ahead: set[Any] = set()
        self._gradient: Params | None = None
        self._is_loss_finite = True

        # These states hold the model's own variables, so they see every assignment to `params` and `frozen`.
        graphdef, *self._states = model.split()

        def score(trained: Any, frozen: Any, batch: Microbatch, *of_head: Any) -> Scores:
            merged = nnx.merge(graphdef, trained, frozen)
            return merged.values(batch) if is_critic else merged.log_probs(batch, temperature, *of_head)

        layout = self.params.layout
        self._score = score
        self._shardings = {name: like.sharding for name, like in layout.items()}
        self._forward_program = self._jit(lambda *inputs: score(*inputs).by_token[0])
        self._expert_load_program = self._jit(lambda *inputs: score(*inputs).sums["load"])
        self._loss_programs: dict[Loss, Any] = {}
        self._gradient_programs: dict[Loss, Any] = {}
        self._zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, layout), out_shardings=self._shardings)
        self._norms = jax.jit(gradient_norms, out_shardings=sharding(self._mesh))
        lockstep.register(self)

    def initialise(self, folder: ModelFolder, seed: int = 0) -> None:
        """Load the trained weights from a HuggingFace folder, and start the optimizer."""
        load_weights(self.params, folder, seed=seed)
        self.optimizer.initialise()

    def is_in(self, checkpoint: Checkpoint) -> bool:
        """Return whether the checkpoint has any of this engine's state."""
        return any(checkpoint.has(name) for name in self.state)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the trained weights and the optimizer's state from a checkpoint, which any mesh may have saved."""
        check_same_optimizer(checkpoint, self._budget.settings)
        params_name, optimizer_name = self.state
        self.params.update(checkpoint.restore(params_name, self.params.layout))
        if checkpoint.info.step or checkpoint.has(optimizer_name):
            self.optimizer.state = checkpoint.restore(optimizer_name, self.optimizer.layout)
        else:  # It is a converted model that has never been trained.
            self.optimizer.initialise()

    @property
    def state(self) -> dict[str, Any]:
        """The trained weights and the optimizer's state, under their names in a checkpoint."""
        prefix = self._checkpoint_prefix
        return {f"{prefix}params": dict(self.params), f"{prefix}optimizer": self.optimizer.state}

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
        self._gradient = None
        self._is_loss_finite = True

    @on_every_host(recoverable=True)
    @explaining_memory()
    def optim_step(self, learning_rate: float | None) -> UpdateResult:
        """Apply the gradient, and clear it. With a `learning_rate` of None, it is only measured and cleared."""
        gradient, is_loss_finite = self._take_gradient()
        norm, multi_token_norm = map(float, self._norms(gradient))
        is_finite = is_loss_finite and math.isfinite(norm + multi_token_norm)
        if is_finite and learning_rate is not None:
            self.tracker.keep_published_bits()
            self.updates_begun += 1
            self.optimizer.update(gradient, norm, learning_rate, multi_token_norm)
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
        held: list[MutableMapping[str, Array]] = [self.params, self.frozen, *self.optimizer.moments_on_device]
        with self.tracker.moving():
            for arrays in held:
                for name in arrays:
                    moved = jax.device_put(arrays[name], arrays[name].sharding.with_memory_kind(memory))
                    arrays[name] = moved.block_until_ready()

    def trace_gradient(self, loss: Loss, batch: Microbatch) -> jax.stages.Traced:
        """Trace the program of `forward_backward` for one micro-batch. The model and the batch may be abstract."""
        traced: jax.stages.Traced = self._gradient_program(loss).trace(*self._states, self.params.layout, {}, batch)
        return traced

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
        return self._run_all(self._forward_program, batches)

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _expert_load(self, batches: Iterable[Microbatch]) -> list[np.ndarray]:
        return self._run_all(self._expert_load_program, batches)

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _evaluate(self, batches: Iterable[Microbatch], loss: Loss) -> list[MicrobatchTerms]:
        if loss not in self._loss_programs:
            self._loss_programs[loss] = self._jit(partial(loss_terms, self._score, loss))
        return self._run_all(self._loss_programs[loss], batches, inputs=({},))

    @on_every_host(recoverable=True)
    @explaining_memory()
    def _forward_backward(
        self, batches: Iterable[Microbatch], loss: Loss, loss_inputs: dict[str, np.ndarray]
    ) -> list[MicrobatchTerms]:
        program = self._gradient_program(loss)
        inputs = {name: place(array, sharding(self._mesh)) for name, array in loss_inputs.items()}
        gradient, is_loss_finite = self._take_gradient()
        running: list[MicrobatchTerms] = []
        for batch in batches:
            gradient, terms = self._start(program, (gradient, inputs), batch, running)
            running.append(terms)
        results: list[MicrobatchTerms] = jax.device_get(running)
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
        gradient = self._zeros() if self._gradient is None else self._gradient
        is_loss_finite = self._is_loss_finite
        self.clear_gradient()
        return gradient, is_loss_finite

    def _jit(self, function: Any, **options: Any) -> Any:
        """Compile a pass of the model. By default every device gets the whole result."""
        runtime = self.model.runtime
        exact = with_exact_products(function, runtime.precision.compute, runtime.platform)
        options.setdefault("out_shardings", sharding(self._mesh))
        return jax.jit(exact, **options)

    def _gradient_program(self, loss: Loss) -> Any:
        if loss not in self._gradient_programs:
            self._gradient_programs[loss] = self._jit(
                partial(add_gradient, self._score, loss),
                out_shardings=(self._shardings, sharding(self._mesh)),
                donate_argnums=2,
            )
        return self._gradient_programs[loss]

    def _run_all(self, program: Any, batches: Iterable[Microbatch], inputs: Sequence[Any] = ()) -> list[Any]:
        running: list[Any] = []
        for batch in batches:
            running.append(self._start(program, inputs, batch, running))
        results: list[Any] = jax.device_get(running)
        return results

    def _start(self, program: Any, inputs: Sequence[Any], packed: Microbatch, running: list[Any]) -> Any:
        """Start `program` on a micro-batch, without waiting for its result. `running` has the earlier results."""
        batch = _on_devices(Microbatch(*packed), self._mesh)  # The other hosts get a plain list.
        # Staying one micro-batch ahead keeps the devices busy. Staying no further ahead keeps Ctrl-C prompt.
        jax.block_until_ready(running[-2:-1])
        arguments = (*self._states, *inputs)
        if self._widths_to_compile:
            signature = (program, jax.tree.structure((inputs, batch)), getattr(batch.kept, "shape", ())[2:])
            if signature not in self._compiled_ahead:
                self._compiled_ahead.add(signature)
                compile_widths(program, arguments, batch, self._widths_to_compile)
        return program(*arguments, batch)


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


def _on_devices(packed: Microbatch, mesh: Mesh) -> Microbatch:
    layout = sharding(mesh, "batch", "tokens")
    batch: Microbatch = jax.tree.map(partial(place, layout=layout), packed._replace(kept=None))
    if packed.kept is None:
        return batch
    sets = PackedSets(*packed.kept)
    return batch._replace(kept=jax.make_array_from_callback((*sets.counts.shape, sets.size), layout, sets.padded))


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
