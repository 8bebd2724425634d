"""Runs repeating periods of layers as one loop over their stacked weights, with rematerialisation."""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from trainer_jax.kernels.attention import RESIDUAL
from trainer_jax.model.gathering import Gatherer
from trainer_jax.model.kinds import router
from trainer_jax.model.layers import MIXED, Layer, Scan
from trainer_jax.model.linear import MEAN_SQUARE, Hidden
from trainer_jax.model.weights import Params, Weight, by_name
from trainer_jax.packing import Microbatch
from trainer_jax.parallel.sharding import laid_out

Statistics = dict[str, Array]

# What the backward pass keeps of a layer, besides its input. A gathered weight is never kept.
REMAT = {
    "full": jax.checkpoint_policies.save_only_these_names(router.CHOICE),
    "attention": jax.checkpoint_policies.save_only_these_names(RESIDUAL, router.CHOICE, MEAN_SQUARE),
    "matmuls": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        jax.checkpoint_policies.save_only_these_names(RESIDUAL, router.CHOICE, MEAN_SQUARE, MIXED),
    ),
    # Within a dense layer, only arrays that are computed from activations have more than two axes.
    "none": lambda primitive, *inputs, **_: any(each.ndim > 2 for each in inputs),
}


def run_scan(
    x: Hidden,
    batch: Microbatch,
    scan: Scan,
    period: list[Layer],
    prepared: Mapping[Any, Any],
    embeddings: Array | None,
    gatherer: Gatherer,
) -> tuple[Hidden, Statistics]:
    """Run the scan's layers, and return the hidden states and the sparse layers' statistics.

    `prepared` is keyed by `Layer.mixer_settings`. `embeddings` has the per-layer embeddings of these layers alone.
    """
    runtime = gatherer.runtime
    policy = REMAT[runtime.remat(x.shape[1])]
    unrolls = runtime.unrolls(x.shape[1])
    # Without the barrier of `prevent_cse`, XLA would recompute all of a period's layers at the same time. Unrolled,
    # it would keep their activations. There the weights get no barrier, which would copy each one in float32.
    prevent_cse = (True, False, False) if unrolls else scan.period > 1
    weights_of = [by_name(nnx.state(layer)) for layer in period]
    in_period = {name: weight for weights in weights_of for name, weight in weights.items()}
    stacks = {name: _by_repeat(weight, scan) for name, weight in in_period.items()}
    routing = None if batch.experts is None else jnp.moveaxis(batch.experts, 2, 0)[scan.first : scan.stop]
    layer_inputs = jax.tree.map(partial(_by_period, scan), (routing, embeddings))

    def run_layer(offset: int, x: Hidden, repeat: Params, layer_inputs: Any) -> tuple[Hidden, Statistics]:
        layer = period[offset]
        # Slices that were taken outside this function would be kept for the backward pass: a copy of the model.
        arrays = {name: _of_layer(in_period[name], part, scan, offset) for name, part in repeat.items()}
        experts, embedding = jax.tree.map(itemgetter(offset), layer_inputs)
        single = gatherer.module(layer, arrays)
        x, statistics = single(x, batch._replace(experts=experts), prepared[layer.mixer_settings], runtime, embedding)
        return laid_out(x, runtime.mesh, "batch", "tokens"), statistics

    def run_period(x: Hidden, inputs: tuple[Params, Any]) -> tuple[Hidden, Statistics]:
        repeat, layer_inputs = inputs
        statistics = []
        for offset, weights in enumerate(weights_of):
            run = jax.checkpoint(partial(run_layer, offset), prevent_cse=prevent_cse, policy=policy)
            x, of_layer = run(x, {name: repeat[name] for name in weights}, layer_inputs)
            statistics.append(of_layer)
        return x, joined(jnp.stack, statistics)

    x, statistics = jax.lax.scan(run_period, x, (stacks, layer_inputs), unroll=unrolls)
    return x, {name: jax.lax.collapse(value, 0, 2) for name, value in statistics.items()}


def _by_period(scan: Scan, by_layer: Array) -> Array:
    """Rearrange an array over a scan's layers as [repeats, period, ...]."""
    return by_layer.reshape(scan.repeats, scan.period, *by_layer.shape[1:])


def _by_repeat(weight: Weight, scan: Scan) -> Array:
    """Take a scan's layers out of a stacked weight, as [repeats, ...].

    If several layers of a period have the weight, they lie along a second axis.
    """
    places = [place for place, number in enumerate(weight.parameter.layers) if scan.first <= number < scan.stop]
    part: Array = weight[places[0] : places[-1] + 1]
    # Even an axis of length 1 would make XLA copy the whole stack.
    return part if len(part) == scan.repeats else part.reshape(scan.repeats, -1, *part.shape[1:])


def _of_layer(weight: Weight, repeat: Array, scan: Scan, offset: int) -> Array:
    """Take the layer at `offset` in the period out of one repeat of what `_by_repeat` returns."""
    if repeat.ndim < len(weight.parameter.shape):
        return repeat
    return repeat[sum(scan.first <= number < scan.first + offset for number in weight.parameter.layers)]


def joined(join: Any, statistics: list[Statistics]) -> Statistics:
    """Join each statistic over the entries that have it."""
    names = dict.fromkeys(name for entry in statistics for name in entry)
    return {name: join([entry[name] for entry in statistics if name in entry]) for name in names}
