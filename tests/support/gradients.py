"""Reads the gradient that an engine has added up, without applying it."""

from typing import NamedTuple

import numpy as np

from trainer_jax.rl.step_items import scored_samples


class Totals(NamedTuple):
    gradient: dict
    sums: dict


def take_gradient(engine):
    """Remove and return what the engine's next `optim_step` would have applied."""
    gradient, _ = engine._take_gradient()
    return gradient if len(engine.model.stages) == 1 else joined(engine.params, gradient)


def joined(weights, arrays):
    """Put the pipeline stages' parts of each parameter together on the host. `arrays` has the keys of `weights`."""
    parts = {}
    for key, weight in weights.variables.items():
        parts.setdefault(weight.parameter.name, []).append(np.asarray(arrays[key]))
    assert arrays.keys() == weights.keys()
    return {name: np.concatenate(own) for name, own in parts.items()}


def policy_gradient(trainer, samples):
    """Return the policy's gradient over the whole batch, and the sums of the loss's terms."""
    result = trainer.add_policy_gradient(trainer.prepare(scored_samples(samples)))
    return Totals(take_gradient(trainer.policy), result.sums)
