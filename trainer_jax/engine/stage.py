"""One pipeline stage's compiled programs, and the order in which it runs them on the micro-batches.

Without a pipeline, the whole model is a `LastStage` that has no neighbours.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from trainer_jax.engine.compiling import Precompiler, abstract_results
from trainer_jax.engine.gradient import Loss, MicrobatchTerms, Saved, TwoPasses, add_gradient
from trainer_jax.kernels.dtypes import with_exact_products
from trainer_jax.model.transformer import Carry, Scores, Transformer, carry_shardings
from trainer_jax.model.weights import Params
from trainer_jax.packing import Microbatch, PackedSets
from trainer_jax.parallel.links import Link
from trainer_jax.parallel.sharding import place, sharding


class Border(NamedTuple):
    """The links between two consecutive stages."""

    forward: Link
    backward: Link


class _InFlight(NamedTuple):
    """A micro-batch whose backward pass is still to come."""

    output: Carry
    saved: Saved
    batch: Microbatch
    carry: Carry | None


class _Stage:
    """What all stages have. A program takes the weights first, and a micro-batch and its carry last."""

    def __init__(self, model: Transformer, previous: "EarlyStage | None", widths_to_compile: Sequence[int]) -> None:
        self.model = model
        self.mesh = model.runtime.mesh
        self._previous = previous
        self._precompiler = Precompiler(widths_to_compile)
        self._carry_layouts: dict[int, Carry] = {}
        # These states hold the model's own variables, so they see every assignment to its weights.
        self._graphdef, *self._states = model.split()
        layout = model.trained.layout
        self._shardings = {name: like.sharding for name, like in layout.items()}
        self._d_carry_shardings = carry_shardings(self.mesh) if previous else None
        self.zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, layout), out_shardings=self._shardings)

    def carry_layout(self, batch: Microbatch) -> Carry | None:
        """Describe the carry that this stage receives with a micro-batch. It traces the earlier stages to find out."""
        if self._previous is None:
            return None
        width = batch.tokens.shape[1]
        if width not in self._carry_layouts:
            shapes = self._previous.output_shapes(batch)
            shardings = jax.tree.broadcast(carry_shardings(self.mesh), shapes)
            self._carry_layouts[width] = jax.tree.map(lambda like, own: like.update(sharding=own), shapes, shardings)
        return self._carry_layouts[width]

    def _jit(self, function: Any, **options: Any) -> Any:
        runtime = self.model.runtime
        return jax.jit(with_exact_products(function, runtime.precision.compute, runtime.platform), **options)

    def _receive(self, packed: Microbatch, before: Border | None) -> tuple[Microbatch, Carry | None]:
        """Put a micro-batch on the devices, and take its carry from the stage before."""
        packed = Microbatch(*packed)  # The other hosts get a plain list.
        batch = _on_devices(packed if self.model.stage.is_last else packed._replace(kept=None), self.mesh)
        return batch, before.forward.receive(self.carry_layout(batch)) if before else None

    def _start(self, program: Any, inputs: Sequence[Any], batch: Microbatch, carry: Carry | None) -> Any:
        """Start `program` on a micro-batch, without waiting for its result."""
        arguments = (*self._states, *inputs)
        self._precompiler.compile(program, batch, lambda each: (*arguments, each, self.carry_layout(each)))
        return program(*arguments, batch, carry)


class EarlyStage(_Stage):
    """A stage before the last. A micro-batch's forward and backward passes are separate programs here."""

    def __init__(self, model: Transformer, previous: "EarlyStage | None", widths_to_compile: Sequence[int]) -> None:
        super().__init__(model, previous, widths_to_compile)
        graphdef = self._graphdef

        def run_layers(trained: Any, frozen: Any, batch: Microbatch, carry: Carry | None) -> Carry:
            return nnx.merge(graphdef, trained, frozen).run_layers(batch, carry)

        passes, of_carry = TwoPasses(run_layers), carry_shardings(self.mesh)
        self._run_layers = self._jit(run_layers, out_shardings=of_carry)
        self._forward = self._jit(passes.forward, out_shardings=(of_carry, None))
        of_gradients = self._shardings, self._d_carry_shardings
        self._backward = self._jit(passes.backward, out_shardings=of_gradients, donate_argnums=2)

    def output_shapes(self, batch: Microbatch) -> Carry:
        """Describe the carry that this stage sends. The micro-batch may be on another stage's devices."""
        layout = sharding(self.mesh, "batch", "tokens")
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout), batch._replace(kept=None))
        shapes: Carry = self._run_layers.eval_shape(*self._states, own, self.carry_layout(own))
        return shapes

    def run(self, batches: Iterable[Microbatch], before: Border | None, after: Border) -> None:
        """Run the forward passes alone."""
        output = None
        for packed in batches:
            batch, carry = self._receive(packed, before)
            jax.block_until_ready(output)
            output = self._start(self._run_layers, (), batch, carry)
            after.forward.send(output)

    def add_gradient(
        self, gradient: Params, batches: Sequence[Microbatch], before: Border | None, after: Border
    ) -> Params:
        """Run forward passes until the first gradient can be back, and then backward and forward passes in turn.

        This is the schedule called 1F1B. Both sides of a border use its two links in the same order.
        """
        ahead = self.model.stage.later
        in_flight: deque[_InFlight] = deque()
        d_carry = None
        for number in range(len(batches) + ahead):
            inputs = self._receive(batches[number], before) if number < len(batches) else None
            _send_back(d_carry, before)
            if inputs:
                jax.block_until_ready(in_flight[-1].output if in_flight else None)
                in_flight.append(self._start_forward(gradient, *inputs))
                after.forward.send(in_flight[-1].output)
            if number >= ahead:
                gradient, d_carry = self._start_backward(gradient, in_flight.popleft(), after)
        _send_back(d_carry, before)
        return gradient

    def _start_forward(self, gradient: Params, batch: Microbatch, carry: Carry | None) -> _InFlight:
        def backward_arguments(each: Microbatch) -> tuple[Any, ...]:
            inputs = each, self.carry_layout(each)
            return (*self._states, gradient, *abstract_results(self._forward, *self._states, *inputs), *inputs)

        output, saved = self._start(self._forward, (), batch, carry)
        self._precompiler.compile(self._backward, batch, backward_arguments)
        return _InFlight(output, saved, batch, carry)

    def _start_backward(self, gradient: Params, oldest: _InFlight, after: Border) -> Any:
        d_output = after.backward.receive(oldest.output)
        return self._backward(*self._states, gradient, d_output, oldest.saved, oldest.batch, oldest.carry)


class LastStage(_Stage):
    """The stage that has the head. It runs a micro-batch's forward and backward passes as one program."""

    def __init__(
        self, model: Transformer, previous: EarlyStage | None, widths_to_compile: Sequence[int], temperature: float
    ) -> None:
        super().__init__(model, previous, widths_to_compile)
        graphdef, is_critic = self._graphdef, model.is_critic

        def score(
            trained: Any,
            frozen: Any,
            batch: Microbatch,
            carry: Carry | None,
            entropy_learns: bool = False,
            loss: Any = None,
        ) -> Scores:
            merged = nnx.merge(graphdef, trained, frozen)
            if is_critic:
                return merged.values(batch, carry)
            return merged.log_probs(batch, temperature, entropy_learns, loss, carry)

        self._score = score
        self._programs: dict[Any, Any] = {}

    def run(
        self, function: Callable[..., Any], options: Sequence[Any], batches: Iterable[Microbatch], before: Border | None
    ) -> list[Any]:
        """Return `function(score, *options, trained, frozen, batch, carry)` for each micro-batch, on the host."""
        program = self._program(function, *options, out_shardings=sharding(self.mesh))
        running: list[Any] = []
        for packed in batches:
            batch, carry = self._receive(packed, before)
            _stay_one_ahead(running)
            running.append(self._start(program, (), batch, carry))
        results: list[Any] = jax.device_get(running)
        return results

    def add_gradient(
        self, gradient: Params, loss: Loss, loss_inputs: Any, batches: Iterable[Microbatch], before: Border | None
    ) -> tuple[Params, list[MicrobatchTerms]]:
        """Return `gradient` plus that of the loss, and each micro-batch's terms, on the host."""
        program = self._gradient_program(loss)
        inputs = {name: place(array, sharding(self.mesh)) for name, array in loss_inputs.items()}
        running: list[MicrobatchTerms] = []
        d_carry = None
        for packed in batches:
            batch, carry = self._receive(packed, before)
            _send_back(d_carry, before)
            _stay_one_ahead(running)
            gradient, d_carry, terms = self._start(program, (gradient, inputs), batch, carry)
            running.append(terms)
        _send_back(d_carry, before)
        return gradient, jax.device_get(running)

    def trace_gradient(self, loss: Loss, batch: Microbatch) -> jax.stages.Traced:
        inputs: tuple[Any, ...] = self.model.trained.layout, {}, batch, self.carry_layout(batch)
        traced: jax.stages.Traced = self._gradient_program(loss).trace(*self._states, *inputs)
        return traced

    def _gradient_program(self, loss: Loss) -> Any:
        shardings = self._shardings, self._d_carry_shardings, sharding(self.mesh)
        return self._program(add_gradient, loss, out_shardings=shardings, donate_argnums=2)

    def _program(self, function: Callable[..., Any], *options: Any, **of_jit: Any) -> Any:
        if (function, options) not in self._programs:
            self._programs[function, options] = self._jit(partial(function, self._score, *options), **of_jit)
        return self._programs[function, options]


def _stay_one_ahead(running: list[Any]) -> None:
    """Staying one micro-batch ahead keeps the devices busy. Staying no further ahead keeps Ctrl-C prompt."""
    jax.block_until_ready(running[-2:-1])


def _send_back(d_carry: Carry | None, before: Border | None) -> None:
    if before and d_carry is not None:
        before.backward.send(d_carry)


def _on_devices(packed: Microbatch, mesh: Mesh) -> Microbatch:
    layout = sharding(mesh, "batch", "tokens")
    batch: Microbatch = jax.tree.map(partial(place, layout=layout), packed._replace(kept=None))
    if packed.kept is None:
        return batch
    sets = PackedSets(*packed.kept)
    return batch._replace(kept=jax.make_array_from_callback((*sets.counts.shape, sets.size), layout, sets.padded))
