"""Copies the policy's weights to host memory, under HuggingFace's names."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from bridge.names import Parameter, tensor_shapes
from trainer_jax.learner import Learner


def owners(table: Sequence[Parameter], hosts: int) -> dict[str, int]:
    """Which host publishes each tensor. Whole tensors give a version the same digest on any number of hosts."""
    loads, owner = [0] * hosts, {}
    for name, shape in sorted(tensor_shapes(list(table)).items(), key=lambda item: -math.prod(item[1])):
        owner[name] = loads.index(min(loads))
        loads[owner[name]] += math.prod(shape)
    return owner


@partial(jax.jit, static_argnums=(2, 3))
def _whole_tensor(parameter: Array, index: tuple[int, ...], dtype: str, everywhere: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(parameter[index].astype(dtype), everywhere)


def own_weights(policy: Learner, dtype: str) -> dict[str, np.ndarray]:
    """This host's share, in memory that no later step will touch. No device holds more than one whole tensor."""
    weights: dict[str, np.ndarray] = {}
    owner = owners(policy.table, jax.process_count())
    for row in policy.table:
        parameter = policy.params[row.name]
        if jax.process_count() == 1:
            cast = np.array(parameter.astype(dtype))
            weights |= {name: cast[index] for name, index in row.tensors.items()}
            continue
        everywhere = NamedSharding(parameter.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        for name, index in row.tensors.items():
            tensor = _whole_tensor(parameter, index, dtype, everywhere).block_until_ready()
            if owner[name] == jax.process_index():
                weights[name] = np.array(tensor.addressable_data(0))
    return weights
