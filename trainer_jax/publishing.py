"""Copies the policy's weights to host memory, under HuggingFace's names."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from bridge.fp8 import SCALES, quantize
from bridge.names import Parameter, published_dtype, tensor_shapes
from trainer_jax.learner import Learner
from trainer_jax.precision import rounded


def owners(table: Sequence[Parameter], hosts: int) -> dict[str, int]:
    """Which host publishes each tensor. Whole tensors give a version the same digest on any number of hosts."""
    loads, owner = [0] * hosts, {}
    for name, shape in sorted(tensor_shapes(list(table)).items(), key=lambda item: -math.prod(item[1])):
        owner[name] = loads.index(min(loads))
        loads[owner[name]] += math.prod(shape)
    return owner


@partial(jax.jit, static_argnums=(2, 3, 4))
def _cast(parameter: Array, index: tuple[int, ...], dtype: str, in_fp8: bool, layout: Any) -> dict[str, Array]:
    """By what follows the tensor's name."""
    if in_fp8:
        arrays = dict(zip(("", SCALES), quantize(rounded(parameter[index], dtype), jnp), strict=True))
    else:
        arrays = {"": parameter[index].astype(dtype)}
    return jax.lax.with_sharding_constraint(arrays, layout) if layout else arrays


def own_weights(policy: Learner, dtype: str, quantized: Collection[Parameter] = ()) -> dict[str, np.ndarray]:
    """This host's share, in memory that no later step will touch. No device holds more than one layer's of it whole."""
    weights: dict[str, np.ndarray] = {}
    owner = owners(policy.table, jax.process_count())
    for row in policy.table:
        parameter, form = policy.params[row.name], (published_dtype(row.name, dtype), row in quantized)
        if jax.process_count() == 1:
            for suffix, array in _cast(parameter, (), *form, None).items():
                whole = np.array(array)
                weights |= {name + suffix: whole[index] for name, index in row.tensors.items()}
            continue
        everywhere = NamedSharding(parameter.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        for layer, tensors in groupby(row.tensors.items(), lambda item: item[1][:1]):
            own = [(name, index[1:]) for name, index in tensors if owner[name] == jax.process_index()]
            for suffix, array in jax.block_until_ready(_cast(parameter, layer, *form, everywhere)).items():
                weights |= {name + suffix: np.array(array.addressable_data(0)[index]) for name, index in own}
    return weights
