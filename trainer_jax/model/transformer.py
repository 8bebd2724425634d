"""The model of every supported family: an embedding, a scan over the layers, and a head."""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from bridge.models.architecture import Architecture
from bridge.models.names import (
    FLOAT32,
    HEAD,
    TRAINED_IN_ROUTER,
    adapter_parameters,
    is_of_multi_token,
    model_parameters,
    value_head,
)
from trainer_jax.kernels.attention import RESIDUAL
from trainer_jax.kernels.dtypes import gathered_in
from trainer_jax.model import head, multi_token, router
from trainer_jax.model.layers import MIXED, Layer, Scan, plan_scans
from trainer_jax.model.linear import MEAN_SQUARE, Hidden, RMSNorm
from trainer_jax.model.per_layer_embeddings import PerLayerInputs
from trainer_jax.model.precision import rounded
from trainer_jax.model.weights import AddedWeight, FlatWeights, Params, Runtime, Weight, abstract, by_name
from trainer_jax.packing import Microbatch
from trainer_jax.parallel.sharding import laid_out
from trainer_jax.settings import LoraSettings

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


class Scores(NamedTuple):
    """What the model computes for a micro-batch."""

    by_token: tuple[Array, ...]
    """Arrays of [rows, tokens]: logprobs and entropies, or the critic's values."""
    sums: Statistics
    """Sums over the trained tokens: `router.usage`, by sparse layer, `multi_token.loss_sums`, and a given "loss"."""


class Transformer(nnx.Module):
    """A decoder-only language model, or a critic, that owns its sharded weights.

    It is built abstract: each variable holds only a shape and a sharding, until an array is assigned to it through
    `trained` or `frozen`. It crosses `jax.jit` by `split` and `nnx.merge`.
    """

    def __init__(
        self,
        architecture: Architecture,
        runtime: Runtime,
        trainable: nnx.filterlib.Filter,
        *,
        lora: LoraSettings | None = None,
        critic: bool = False,
        base: Self | None = None,
        freeze_router: bool = False,
    ) -> None:
        """The filter `trainable` chooses what trains. The other weights are shared with `base`, if it is given.

        A `critic` has a value head in place of the head. `freeze_router` makes the routers' gradient zero.
        """
        self.architecture = architecture
        self.runtime = runtime
        self.lora_scale = lora.scale if lora else 0
        self.freeze_router = freeze_router

        pretrained = [each for each in model_parameters(architecture) if not (critic and each.pattern == HEAD)]
        added = adapter_parameters(architecture, lora.rank, lora.targets) if lora else []
        if critic:
            added.append(value_head(architecture))
        is_trained = nnx.filterlib.to_predicate(trainable)
        shared = base.frozen.variables if base else {}
        weights: dict[str, Weight] = {}
        for parameter in (*pretrained, *added):
            kind = AddedWeight if parameter in added else Weight
            weight = kind(abstract(parameter, runtime.mesh), parameter=parameter)
            weight.set_metadata(trained=is_trained(tuple(parameter.name.split(".")), weight))
            weights[parameter.name] = weight if weight.trained else shared.get(parameter.name, weight)
        self.names = tuple(weights)

        self.embedding = weights["embedding.weight"]
        self.per_layer_table = weights.get("per_layer_embedding.weight")
        self.per_layer_inputs = PerLayerInputs(weights, architecture.norm) if architecture.per_layer_embedding else None
        # There is one module for each distinct spec. Those that have the same parameter share its variable.
        self.layers = nnx.List[Layer]()
        of_policy = [each for name, each in weights.items() if not is_of_multi_token(name)]
        for spec in dict.fromkeys(architecture.layers):
            number = architecture.layers.index(spec)
            own = {each.parameter.name_in_layer: each for each in of_policy if number in each.parameter.layers}
            self.layers.append(Layer(own, spec, architecture.norm))
        self.final_norm = RMSNorm(weights, "final_norm", architecture.norm)
        self.head = weights.get("head.weight")
        self.value_head = weights.get("value_head.weight")
        extra = architecture.multi_token
        self.predictor = multi_token.MultiTokenPredictor(weights, extra, architecture.norm) if extra else None

    def split(self) -> tuple[nnx.GraphDef[Self], nnx.State[Any, Any], nnx.State[Any, Any]]:
        """Return the structure, the trained state and the frozen state. The states hold the model's own variables."""
        graphdef, *states = nnx.split(self, lambda path, weight: weight.trained, ...)
        trained, frozen = states
        return graphdef, trained, frozen

    @property
    def trained(self) -> FlatWeights:
        return self._view(trained=True)

    @property
    def frozen(self) -> FlatWeights:
        return self._view(trained=False)

    def _view(self, trained: bool) -> FlatWeights:
        weights = by_name(nnx.state(self))
        chosen = {name: weights[name] for name in self.names if weights[name].trained == trained}
        return FlatWeights(chosen, self.runtime.mesh)

    def embed(self, batch: Microbatch) -> Hidden:
        """Look up the tokens' embeddings."""
        x = self._looked_up(self.embedding, batch)
        scale = self.architecture.embedding_scale
        # As in vLLM, the scale itself is rounded to the compute dtype.
        return x if scale == 1 else x * jnp.asarray(scale, x.dtype)

    def run_layers(self, x: Hidden, batch: Microbatch, numbers: range | None = None) -> tuple[Hidden, Statistics]:
        """Run consecutive layers, by default all. Returns the hidden states and the sparse layers' statistics.

        A layer that reuses keys and values must run in the same call as the layer that stores them.
        """
        specs = self.architecture.layers
        by_spec = {layer.spec: layer for layer in self.layers}
        prepared: dict[Any, Any] = {}
        shared_kv: dict[int | None, tuple[Array, ...]] = {}
        embeddings = self._per_layer_embeddings(batch)
        statistics = []
        for scan in plan_scans(specs, range(len(specs)) if numbers is None else numbers):
            period = [by_spec[spec] for spec in specs[scan.first : scan.first + scan.period]]
            for layer in period:
                if layer.mixer_settings not in prepared:
                    prepared[layer.mixer_settings] = self._prepare(layer, x, batch, shared_kv)
            x, of_scan = self._run_scan(x, batch, scan, period, prepared, embeddings)
            statistics.append(of_scan)
        return x, _joined(jnp.concatenate, statistics)

    def normalise(self, x: Hidden) -> Hidden:
        """Apply the final norm to the last layer's hidden states."""
        graphdef, state = nnx.split(self.final_norm)
        return nnx.merge(graphdef, self._gathered_state(state, {}))(x)

    def head_matrix(self) -> Float[Array, "vocab embed"]:
        """Gather the matrix that turns normalised hidden states into logits."""
        weight = self.embedding if self.head is None else self.head
        return self._gathered(weight, weight[...])

    def score_tokens(
        self,
        x: Hidden,
        batch: Microbatch,
        temperature: float,
        entropy_learns: bool = False,
        loss: head.TokenLoss | None = None,
    ) -> Scores:
        """Turn the last layer's hidden states into each trained token's logprob and entropy.

        The entropy has a gradient only if `entropy_learns`. Given a `loss`, only its sum has a gradient, and the head
        makes three products in place of four.
        """
        scoring = head.Scoring(self.runtime.mesh, temperature, entropy_learns, self.architecture.logit_cap)
        is_trained = batch.columns["mask"] > 0
        inputs = scoring, self.head_matrix(), self.normalise(x), batch.targets, is_trained, batch.kept
        # On several CPU devices, the step with the loss in the head sometimes hangs.
        if loss is None or (self.runtime.platform == "cpu" and self.runtime.mesh.size > 1):
            return Scores(head.log_probs(*inputs), {})
        by_token, total = head.scores_and_loss(*inputs, loss, batch.columns)
        return Scores(by_token, {"loss": total})

    def log_probs(
        self, batch: Microbatch, temperature: float, entropy_learns: bool = False, loss: head.TokenLoss | None = None
    ) -> Scores:
        """Run the whole model, and return what `score_tokens` does, with the layers' statistics."""
        x, statistics = self.run_layers(self.embed(batch), batch)
        statistics |= self._multi_token_sums(x, batch, temperature)
        scores = self.score_tokens(x, batch, temperature, entropy_learns, loss)
        return Scores(scores.by_token, statistics | scores.sums)

    def values(self, batch: Microbatch) -> Scores:
        """Run the whole critic, and return each token's value."""
        if self.value_head is None:
            raise ValueError("Only a model that was built with critic=True computes values.")
        if batch.experts is not None:  # The critic's routers train apart from the policy's, so they do not replay it.
            batch = batch._replace(experts=jnp.full_like(batch.experts, -1))
        x, _ = self.run_layers(self.embed(batch), batch)
        weight = self._gathered(self.value_head, self.value_head[...])
        return Scores((jnp.einsum("rte,e->rt", self.normalise(x), weight, preferred_element_type=jnp.float32),), {})

    def _multi_token_sums(self, x: Hidden, batch: Microbatch, temperature: float) -> Statistics:
        """Run the multi-token layer, if there is one, on the last hidden states. No gradient passes from it to them."""
        if self.predictor is None:
            return {}
        graphdef, state = nnx.split(self.predictor)

        def predict(state: Any, hidden: Hidden, embeddings: Hidden) -> Hidden:
            arrays = {name: each[0] for name, each in by_name(state).items() if each.parameter.layers}
            return nnx.merge(graphdef, self._gathered_state(state, arrays))(hidden, embeddings, batch, self.runtime)

        hidden = self.normalise(x) if self.predictor.layout.after_final_norm else x
        *inputs, head_matrix = jax.lax.stop_gradient((hidden, self.embed(batch), self.head_matrix()))
        predicted = jax.checkpoint(predict, policy=REMAT[self.runtime.remat(x.shape[1])])(state, *inputs)
        return multi_token.loss_sums(head.Scoring(self.runtime.mesh, temperature, False), head_matrix, predicted, batch)

    def _looked_up(self, table: Weight, batch: Microbatch) -> Array:
        """Take each token's row out of a table."""
        rows = self._as_published(table, table[...][batch.tokens])
        return laid_out(rows.astype(self.runtime.precision.compute), self.runtime.mesh, "batch", "tokens")

    def _per_layer_embeddings(self, batch: Microbatch) -> Float[Array, "layers rows tokens size"] | None:
        if self.per_layer_inputs is None or self.per_layer_table is None:
            return None
        graphdef, state = nnx.split(self.per_layer_inputs)
        inputs = nnx.merge(graphdef, self._gathered_state(state, {}))
        embeddings = inputs(self.embed(batch), self._looked_up(self.per_layer_table, batch))
        return laid_out(embeddings, self.runtime.mesh, None, "batch", "tokens")

    def _prepare(
        self, layer: Layer, x: Hidden, batch: Microbatch, shared_kv: dict[int | None, tuple[Array, ...]]
    ) -> Any:
        """Prepare a layer's mixer. If the layer stores keys and values, add them to `shared_kv` under its window.

        Such a layer is like no other, so it is a scan of its own, and `x` is its input.
        """
        prepared = layer.mixer.prepare(batch, self.runtime)
        if layer.kv_sharing == "store":
            number = self.architecture.layers.index(layer.spec)
            graphdef, state = nnx.split(layer)
            arrays = {name: each[each.parameter.layers.index(number)] for name, each in by_name(state).items()}
            single = nnx.merge(graphdef, self._gathered_state(state, arrays))
            shared_kv[layer.spec.window] = single.stored_kv(x, prepared)
        return prepared._replace(shared_kv=shared_kv[layer.spec.window]) if layer.kv_sharing else prepared

    def _run_scan(
        self,
        x: Hidden,
        batch: Microbatch,
        scan: Scan,
        period: list[Layer],
        prepared: Mapping[Any, Any],
        embeddings: Array | None,
    ) -> tuple[Hidden, Statistics]:
        policy = REMAT[self.runtime.remat(x.shape[1])]
        unrolls = self.runtime.unrolls(x.shape[1])
        # Without the barrier of `prevent_cse`, XLA would recompute all of a period's layers at the same time. Unrolled,
        # it would keep their activations. There the weights get no barrier, which would copy each one in float32.
        prevent_cse = (True, False, False) if unrolls else scan.period > 1
        weights_of = [by_name(nnx.state(layer)) for layer in period]
        in_period = {name: weight for weights in weights_of for name, weight in weights.items()}
        stacks = {name: _by_repeat(weight, scan) for name, weight in in_period.items()}
        routing = None if batch.experts is None else jnp.moveaxis(batch.experts, 2, 0)
        layer_inputs = jax.tree.map(partial(_by_period, scan), (routing, embeddings))

        def run_layer(offset: int, x: Hidden, repeat: Params, layer_inputs: Any) -> tuple[Hidden, Statistics]:
            layer = period[offset]
            # Slices that were taken outside this function would be kept for the backward pass: a copy of the model.
            arrays = {name: _of_layer(in_period[name], part, scan, offset) for name, part in repeat.items()}
            experts, embedding = jax.tree.map(itemgetter(offset), layer_inputs)
            graphdef, state = nnx.split(layer)
            single = nnx.merge(graphdef, self._gathered_state(state, arrays))
            own_batch = batch._replace(experts=experts)
            x, statistics = single(x, own_batch, prepared[layer.mixer_settings], self.runtime, embedding)
            return laid_out(x, self.runtime.mesh, "batch", "tokens"), statistics

        def run_period(x: Hidden, inputs: tuple[Params, Any]) -> tuple[Hidden, Statistics]:
            repeat, layer_inputs = inputs
            statistics = []
            for offset, weights in enumerate(weights_of):
                run = jax.checkpoint(partial(run_layer, offset), prevent_cse=prevent_cse, policy=policy)
                x, of_layer = run(x, {name: repeat[name] for name in weights}, layer_inputs)
                statistics.append(of_layer)
            return x, _joined(jnp.stack, statistics)

        x, statistics = jax.lax.scan(run_period, x, (stacks, layer_inputs), unroll=unrolls)
        return x, {name: jax.lax.collapse(value, 0, 2) for name, value in statistics.items()}

    def _gathered_state(self, state: nnx.State[Any, Any], arrays: Params) -> nnx.State[Any, Any]:
        """Return new variables that are ready for use. `arrays` has one layer's part of each stacked weight."""

        def gathered(path: Any, weight: Weight) -> nnx.Variable[Array]:
            array = arrays[weight.parameter.name] if weight.parameter.layers else weight[...]
            return weight.replace(self._gathered(weight, array))

        return nnx.map_state(gathered, state)

    def _gathered(self, weight: Weight, array: Array) -> Array:
        """Make the `embed` axis of `array`, which is all or one layer of `weight`, whole on each device.

        This is FSDP's all-gather. It moves the values in the compute dtype.
        """
        name = weight.parameter.name
        mesh = self.runtime.mesh
        axes = weight.parameter.axes[-array.ndim :]
        array = self._as_published(weight, array)
        if name.endswith(".lora_b"):
            array = array.astype(jnp.float32) * self.lora_scale

        def gather(array: Array) -> Array:
            # Without the first constraint, XLA may gather the float32 array and cast it afterwards.
            shard = laid_out(array, mesh, *axes)
            return laid_out(shard, mesh, *(None if axis == "embed" else axis for axis in axes))

        return gathered_in(array.dtype if name.endswith(FLOAT32) else self.runtime.precision.compute, gather, array)

    def _as_published(self, weight: Weight, array: Array) -> Array:
        """Round `array`, a part of `weight`, to the values that the servers have.

        A trained weight stays float32, so that its gradient does too. This runs at each use of a weight, so that no
        second copy of the model is kept.
        """
        if weight.parameter.name.endswith(FLOAT32):
            return array
        if weight.parameter.name_in_layer in TRAINED_IN_ROUTER and self.freeze_router:
            array = jax.lax.stop_gradient(array)
        if weight.trained:
            return rounded(array, self.runtime.precision.published)
        return array.astype(self.runtime.precision.compute)


def _by_period(scan: Scan, by_layer: Array) -> Array:
    """Take a scan's layers out of an array of [layers, ...], as [repeats, period, ...]."""
    return by_layer[scan.first : scan.stop].reshape(scan.repeats, scan.period, *by_layer.shape[1:])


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


def _joined(join: Any, statistics: list[Statistics]) -> Statistics:
    """Join each statistic over the entries that have it."""
    names = dict.fromkeys(name for entry in statistics for name in entry)
    return {name: join([entry[name] for entry in statistics if name in entry]) for name in names}
