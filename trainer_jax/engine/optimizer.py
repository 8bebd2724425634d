"""Applies an Optax transformation to one parameter at a time, so that the optimizer's state can stay in host memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bridge.checkpoint.format import Checkpoint
from bridge.errors import UserError
from bridge.models.names import Parameter, is_of_multi_token
from trainer_jax.engine.update_rules import Adam, Muon, UpdateRule, update_rule
from trainer_jax.model.weights import FlatWeights, Params
from trainer_jax.parallel.sharding import sharding
from trainer_jax.settings import TrainerSettings

# Muon's updates are scaled to this root mean square, which is typical of Adam's. One learning rate then suits both.
MUON_UPDATE_RMS = 0.2

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def rate_share(settings: TrainerSettings, step: int, last: int) -> float:
    """Return the fraction of the peak learning rate that applies at `step`, from 1 to `last`. It is never zero."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / max(1, last - settings.warmup_steps)
    return settings.final_rate_share + (1 - settings.final_rate_share) * SCHEDULES[settings.schedule](progress)


def _scale_by_adam(adam: Adam) -> optax.GradientTransformation:
    return optax.scale_by_adam(adam.beta1, adam.beta2, adam.epsilon)


def _scale_by_muon(muon: Muon) -> optax.GradientTransformation:
    """Orthogonalise the matrices in the last two axes. An axis before them, such as the experts', is a batch axis."""

    def to_adams_size(orthogonal: Any, weight: Any) -> Any:
        # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
        return MUON_UPDATE_RMS * math.sqrt(max(orthogonal.shape[-2:])) * orthogonal

    matrix_axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return optax.chain(
        optax.contrib.scale_by_muon(beta=muon.momentum, weight_dimension_numbers=matrix_axes),
        optax.stateless(to_adams_size),
    )


METHODS: dict[type, Callable[[Any], optax.GradientTransformation]] = {Adam: _scale_by_adam, Muon: _scale_by_muon}


def transformation(rule: UpdateRule, global_norm: Any, learning_rate: Any) -> optax.GradientTransformation:
    """Return the whole update of one parameter: clipping, the optimizer's method, weight decay and the rate.

    `optax.clip_by_global_norm` would see only this parameter, so the norm over all parameters is an argument.
    """
    return optax.chain(
        optax.scale(rule.max_grad_norm / jnp.maximum(global_norm, rule.max_grad_norm)),
        METHODS[type(rule.method)](rule.method),
        optax.add_decayed_weights(rule.weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


@partial(jax.jit, static_argnames="rule", donate_argnames=("weight", "moments"))
def _update(
    rule: UpdateRule, weight: Array, moments: Params, count: Any, gradient: Array, norm: float, learning_rate: float
) -> tuple[Any, Params]:
    """Return the new weight and moments of one parameter, or of one of its layers."""
    optimizer = transformation(rule, norm, learning_rate)
    state = optax.tree.set(optimizer.init(weight), count=count, **moments)
    change, state = optimizer.update(gradient, state, weight)
    return optax.apply_updates(weight, change), {name: optax.tree.get(state, name) for name in moments}


@jax.jit
def _read_layer(stacks: Any, layer: int) -> Any:
    return jax.tree.map(lambda stack: stack[layer], stacks)


@partial(jax.jit, donate_argnames="stacks")
def _write_layer(stacks: Any, layer: int, values: Any) -> Any:
    return jax.tree.map(lambda stack, value: stack.at[layer].set(value), stacks, values)


def _update_by_layer(
    rule: UpdateRule, weight: Array, moments: Params, count: Any, gradient: Array, norm: float, learning_rate: float
) -> tuple[Any, Params]:
    """Run `_update` on one layer at a time, since matrix products need several temporary copies of their input.

    Reading, updating and writing are separate programs. In one compiled loop, XLA copies or transposes whole stacks.
    """
    for layer in range(len(weight)):
        own_weight, own_moments, own_gradient = _read_layer((weight, moments, gradient), layer)
        updated = _update(rule, own_weight, own_moments, count, own_gradient, norm, learning_rate)
        weight, moments = _write_layer((weight, moments), layer, updated)
        weight.block_until_ready()  # Layers that wait in the device's queue could each hold their copies.
    return weight, moments


def gradient_norms(gradient: Params) -> tuple[Array, Array]:
    """Return the global norm of the policy's gradient, and that of the multi-token layer's."""
    of_policy = {name: array for name, array in gradient.items() if not is_of_multi_token(name)}
    others = {name: array for name, array in gradient.items() if name not in of_policy}
    return optax.tree.norm(of_policy), optax.tree.norm(others)


def check_same_optimizer(checkpoint: Checkpoint, settings: TrainerSettings) -> None:
    """Raise `UserError` if the checkpoint holds the state of another optimizer than the settings name."""
    saved = checkpoint.info.optimizer
    if checkpoint.has("optimizer") and saved != settings.optimizer:
        raise UserError(
            f'{checkpoint.path} was trained with trainer.optimizer = "{saved}", and "{settings.optimizer}" cannot go '
            f'on from that state. Set trainer.optimizer = "{saved}" to resume. To switch, convert the checkpoint with '
            "`tandem convert-checkpoint`, and start a new run from that model."
        )


class Optimizer:
    """Holds the optimizer's state for a model's trained weights, and updates them.

    The state is `{"count": updates so far, "mu": {name: array}, "nu": {name: array}}`. Checkpoints store it in this
    form, so they do not depend on how Optax nests its states. A parameter has only the moments that its method needs.
    """

    def __init__(self, weights: FlatWeights, settings: TrainerSettings) -> None:
        self._weights = weights
        self._offload = settings.offload_optimizer
        self._rules = {name: update_rule(settings, weight.parameter) for name, weight in weights.variables.items()}
        self.parameters_with: dict[str, list[Parameter]] = {}
        """For each moment, the parameters that have it, over all stages of a pipeline."""
        for parameter in weights.whole:
            for moment in update_rule(settings, parameter).method.moments:
                self.parameters_with.setdefault(moment, []).append(parameter)
        self.state: dict[str, Any] = {}
        self.layout: dict[str, Any] = {"count": jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding(weights.mesh))}
        """The shape and sharding of each array of `state`."""
        self.layout |= {moment: {} for moment in self.parameters_with}
        for name, like in weights.layout.items():
            at_rest = like.sharding.with_memory_kind("pinned_host") if self._offload else like.sharding
            for moment in self._rules[name].method.moments:
                self.layout[moment][name] = like.update(sharding=at_rest)

    def initialise(self) -> None:
        """Set the state to zeros."""

        def zeros(like: Any) -> Array:
            on_device = jnp.zeros(like.shape, like.dtype, device=like.sharding.with_memory_kind("device"))
            return jax.block_until_ready(jax.device_put(on_device, like.sharding))

        self.state = jax.tree.map(zeros, self.layout)

    @property
    def moments_on_device(self) -> list[Params]:
        """The dictionaries of `state` that are kept in device memory. Offloading leaves none."""
        return [] if self._offload else [arrays for key, arrays in self.state.items() if key != "count"]

    def update(self, gradient: Params, norm: float, learning_rate: float, multi_token_norm: float = 0) -> None:
        """Update the weights. This empties `gradient`, to free its memory on the way.

        The two norms are those of `gradient_norms`. Each part is clipped by its own.
        """
        state = self.state
        count = np.asarray(state["count"])  # It lies on the devices of all stages, and a parameter on those of one.
        for name, like in self._weights.layout.items():
            rule = self._rules[name]
            moments = {key: jax.device_put(state[key].pop(name), like.sharding) for key in rule.method.moments}
            update = _update if rule.method.is_elementwise else _update_by_layer
            own_norm = multi_token_norm if is_of_multi_token(self._weights.variables[name].parameter.name) else norm
            weight, moments = update(
                rule, self._weights[name], moments, count, gradient.pop(name), own_norm, learning_rate
            )
            self._weights[name] = jax.device_put(weight, like.sharding)
            for key in rule.method.moments:
                state[key][name] = jax.device_put(moments.pop(key), self.layout[key][name].sharding)
                if self._offload:  # Waiting keeps no more than one parameter's moments on the device.
                    state[key][name].block_until_ready()
        state["count"] = state["count"] + 1
