"""Says how each optimizer updates each parameter. The memory plan reads this too, so importing it needs no JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from bridge.models.names import ROUTER, SHARED_GATE, Parameter
from trainer_jax.settings import TrainerSettings


@dataclass(frozen=True)
class Adam:
    beta1: float
    beta2: float
    epsilon: float

    moments: ClassVar[tuple[str, ...]] = ("mu", "nu")
    """The names of its arrays of state, each of which has the parameter's shape."""
    is_elementwise: ClassVar[bool] = True
    """Whether each value is updated on its own. If not, the parameter's first axis must be the layer."""


@dataclass(frozen=True)
class Muon:
    momentum: float

    moments: ClassVar[tuple[str, ...]] = ("mu",)
    is_elementwise: ClassVar[bool] = False


class UpdateRule(NamedTuple):
    """Everything that decides how one parameter is updated, besides the learning rate."""

    method: Adam | Muon
    weight_decay: float
    max_grad_norm: float


def _is_matrix(parameter: Parameter) -> bool:
    """Return whether the parameter is a matrix, or a stack of them over layers and experts. A convolution is not."""
    return len([axis for axis in parameter.axes if axis not in ("layer", "experts")]) == 2


def _adamw(settings: TrainerSettings, parameter: Parameter) -> Adam:
    return Adam(settings.adam_beta1, settings.adam_beta2, settings.adam_epsilon)


def _muon(settings: TrainerSettings, parameter: Parameter) -> Adam | Muon:
    """Use Muon for the matrices that map one hidden state to another, LoRA's included, and Adam for the rest.

    The embedding, the head and the routers have an independent row for each token or expert, so they take Adam.
    """
    if parameter.layers and _is_matrix(parameter) and parameter.name_in_layer not in (ROUTER, SHARED_GATE):
        return Muon(settings.muon_momentum)
    return _adamw(settings, parameter)


# For each value of `trainer.optimizer`, the function that chooses a parameter's method.
OPTIMIZERS: dict[str, Callable[[TrainerSettings, Parameter], Adam | Muon]] = {"adamw": _adamw, "muon": _muon}


def update_rule(settings: TrainerSettings, parameter: Parameter) -> UpdateRule:
    is_frozen = parameter.name_in_layer == ROUTER and settings.freeze_router
    weight_decay = settings.weight_decay if _is_matrix(parameter) and not is_frozen else 0.0
    return UpdateRule(OPTIMIZERS[settings.optimizer](settings, parameter), weight_decay, settings.max_grad_norm)
