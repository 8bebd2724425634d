"""The model of every supported family: an embedding, a scan over the layers, and a head."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from bridge.models.architecture import Architecture
from bridge.models.names import HEAD, adapter_parameters, is_of_multi_token, model_parameters, value_head
from trainer_jax.model import head, multi_token
from trainer_jax.model.gathering import Gatherer
from trainer_jax.model.layers import Layer, plan_scans
from trainer_jax.model.linear import Hidden, RMSNorm
from trainer_jax.model.per_layer_embeddings import PerLayerInputs
from trainer_jax.model.scans import REMAT, Statistics, joined, run_scan
from trainer_jax.model.weights import AddedWeight, FlatWeights, Runtime, Weight, abstract, by_name
from trainer_jax.packing import Microbatch
from trainer_jax.parallel.lookup import look_up
from trainer_jax.parallel.sharding import laid_out, sharding
from trainer_jax.parallel.stages import Stage, divide_layers
from trainer_jax.settings import LoraSettings


class Carry(NamedTuple):
    """All that later layers need from earlier ones. Each stage of a pipeline hands it to the next."""

    x: Hidden
    statistics: Statistics
    """`router.usage`, for each sparse layer so far."""
    shared_kv: dict[int, tuple[Array, ...]]
    """The keys and values that layers have stored for later ones, by their window, or under 0 if they have none."""
    per_layer: Float[Array, "layers rows tokens size"] | None
    """The per-layer embeddings of the layers that are still to come."""
    embedded: Hidden | None
    """The tokens' embeddings, if a multi-token layer needs them."""


def carry_shardings(mesh: Mesh) -> Any:
    """Return a `Carry` whose fields are the shardings of their arrays."""
    by_token = sharding(mesh, "batch", "tokens")
    fields: tuple[Any, ...] = by_token, sharding(mesh), by_token, sharding(mesh, None, "batch", "tokens"), by_token
    return Carry(*fields)


class Scores(NamedTuple):
    """What the model computes for a micro-batch."""

    by_token: tuple[Array, ...]
    """Arrays of [rows, tokens]: logprobs and entropies, or the critic's values."""
    sums: Statistics
    """Sums over the trained tokens: `router.usage`, by sparse layer, `multi_token.loss_sums`, and a given "loss"."""


class Transformer(nnx.Module):
    """A decoder-only language model, or a critic, that owns its sharded weights. It may be one pipeline stage of that.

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
        stage: Stage | None = None,
    ) -> None:
        """The filter `trainable` chooses what trains. The other weights are shared with `base`, if it is given.

        A `critic` has a value head in place of the head. `freeze_router` makes the routers' gradient zero.
        """
        self.architecture = architecture
        self.runtime = runtime
        self.is_critic = critic
        self.stage = stage = stage or divide_layers(architecture, 1)[0]
        self.gatherer = Gatherer(runtime, lora.scale if lora else 0, freeze_router)

        pretrained = [each for each in model_parameters(architecture) if not (critic and each.pattern == HEAD)]
        added = adapter_parameters(architecture, lora.rank, lora.targets) if lora else []
        if critic:
            added.append(value_head(architecture))
        whole = {parameter.name: parameter for parameter in (*pretrained, *added)}
        is_trained = nnx.filterlib.to_predicate(trainable)
        shared = base.frozen.variables if base else {}
        weights: dict[str, Weight] = {}
        for parameter in stage.parameters(whole.values(), tied=architecture.tie_word_embeddings and not critic):
            name = parameter.name
            kind = AddedWeight if whole[name] in added else Weight
            like = abstract(parameter, runtime.mesh)
            weight = kind(like, parameter=parameter, whole=whole[name], stage_mesh=runtime.mesh)
            weight.set_metadata(trained=is_trained(tuple(name.split(".")), weight))
            weights[name] = weight if weight.trained else shared.get(name, weight)
        self.names = tuple(weights)

        self.embedding = weights.get("embedding.weight")
        self.per_layer_table = weights.get("per_layer_embedding.weight")
        self.per_layer_inputs = None if self.per_layer_table is None else PerLayerInputs(weights, architecture.norm)
        # There is one module for each distinct spec. Those that have the same parameter share its variable.
        self.layers = nnx.List[Layer]()
        of_policy = [each for name, each in weights.items() if not is_of_multi_token(name)]
        for spec, number in {architecture.layers[number]: number for number in stage.layers}.items():
            own = {each.parameter.name_in_layer: each for each in of_policy if number in each.parameter.layers}
            self.layers.append(Layer(own, spec, architecture.norm))
        if stage.is_last:
            self.final_norm = RMSNorm(weights, "final_norm", architecture.norm)
        self.head = weights.get("head.weight")
        self.value_head = weights.get("value_head.weight")
        extra = architecture.multi_token if stage.is_last else None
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

    @property
    def weights(self) -> dict[str, Weight]:
        variables = by_name(nnx.state(self))
        return {name: variables[name] for name in self.names}

    def _view(self, trained: bool) -> FlatWeights:
        chosen = {name: weight for name, weight in self.weights.items() if weight.trained == trained}
        return FlatWeights(chosen, self.runtime.mesh, [weight.whole for weight in chosen.values()])

    def run_layers(self, batch: Microbatch, carry: Carry | None = None) -> Carry:
        """Run this stage's layers on the `carry` of the stage before. The first stage starts from the tokens."""
        # A critic's routers train apart from the policy's, so they do not replay it.
        if self.is_critic and batch.experts is not None:
            batch = batch._replace(experts=jnp.full_like(batch.experts, -1))
        x, earlier, shared_kv, per_layer, embedded = self._embed(batch) if carry is None else carry
        specs = self.architecture.layers
        by_spec = {layer.spec: layer for layer in self.layers}
        prepared: dict[Any, Any] = {}
        shared_kv = dict(shared_kv)
        statistics = [earlier]
        for scan in plan_scans(specs, self.stage.layers):
            period = [by_spec[spec] for spec in specs[scan.first : scan.first + scan.period]]
            for layer in period:
                if layer.mixer_settings not in prepared:
                    prepared[layer.mixer_settings] = self._prepare(layer, x, batch, shared_kv)
            own_embeddings = None
            if per_layer is not None:
                own_embeddings, per_layer = jnp.split(per_layer, [scan.stop - scan.first])
            x, of_scan = run_scan(x, batch, scan, period, prepared, own_embeddings, self.gatherer)
            statistics.append(of_scan)
        return Carry(x, joined(jnp.concatenate, statistics), shared_kv, per_layer, embedded)

    def normalise(self, x: Hidden) -> Hidden:
        """Apply the final norm to the last layer's hidden states."""
        return self.gatherer.module(self.final_norm, {})(x)

    def head_matrix(self) -> Float[Array, "vocab embed"]:
        """Return the matrix that turns normalised hidden states into logits. `head` gathers it."""
        weight: Any = self.embedding if self.head is None else self.head
        return self.gatherer.as_published(weight, weight[...])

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
        if loss is None:
            return Scores(head.log_probs(*inputs), {})
        by_token, total = head.scores_and_loss(*inputs, loss, batch.columns)
        return Scores(by_token, {"loss": total})

    def log_probs(
        self,
        batch: Microbatch,
        temperature: float,
        entropy_learns: bool = False,
        loss: head.TokenLoss | None = None,
        carry: Carry | None = None,
    ) -> Scores:
        """Run the last stage, and return what `score_tokens` does, with the statistics of all layers."""
        carry = self.run_layers(batch, carry)
        statistics = carry.statistics | self._multi_token_sums(carry, batch, temperature)
        scores = self.score_tokens(carry.x, batch, temperature, entropy_learns, loss)
        return Scores(scores.by_token, statistics | scores.sums)

    def values(self, batch: Microbatch, carry: Carry | None = None) -> Scores:
        """Run the critic's last stage, and return each token's value."""
        if self.value_head is None:
            raise ValueError("Only a model that was built with critic=True computes values.")
        x = self.run_layers(batch, carry).x
        weight = self.gatherer.gathered(self.value_head, self.value_head[...])
        return Scores((jnp.einsum("rte,e->rt", self.normalise(x), weight, preferred_element_type=jnp.float32),), {})

    def _embed(self, batch: Microbatch) -> Carry:
        """Look up the tokens' embeddings, and return what the first layer starts from."""
        x = self._looked_up(self.embedding, batch)
        if (scale := self.architecture.embedding_scale) != 1:
            x *= jnp.asarray(scale, x.dtype)  # As in vLLM, the scale itself is rounded to the compute dtype.
        per_layer = None
        if self.per_layer_inputs is not None:
            inputs = self.gatherer.module(self.per_layer_inputs, {})
            per_layer = inputs(x, self._looked_up(self.per_layer_table, batch))
            per_layer = laid_out(per_layer, self.runtime.mesh, None, "batch", "tokens")
        return Carry(x, {}, {}, per_layer, x if self.architecture.multi_token else None)

    def _looked_up(self, table: Any, batch: Microbatch) -> Array:
        """Take each token's row out of a table."""
        rows = self.gatherer.as_published(table, look_up(table[...], batch.tokens, self.runtime.mesh))
        return laid_out(rows.astype(self.runtime.precision.compute), self.runtime.mesh, "batch", "tokens")

    def _multi_token_sums(self, carry: Carry, batch: Microbatch, temperature: float) -> Statistics:
        """Run the multi-token layer, if there is one, on the last hidden states. No gradient passes from it to them."""
        if self.predictor is None:
            return {}
        graphdef, state = nnx.split(self.predictor)

        def predict(state: Any, hidden: Hidden, embeddings: Hidden) -> Hidden:
            arrays = {name: each[0] for name, each in by_name(state).items() if each.parameter.layers}
            return self.gatherer.module(nnx.merge(graphdef, state), arrays)(hidden, embeddings, batch, self.runtime)

        hidden = self.normalise(carry.x) if self.predictor.layout.after_final_norm else carry.x
        *inputs, head_matrix = jax.lax.stop_gradient((hidden, carry.embedded, self.head_matrix()))
        predicted = jax.checkpoint(predict, policy=REMAT[self.runtime.remat(hidden.shape[1])])(state, *inputs)
        return multi_token.loss_sums(head.Scoring(self.runtime.mesh, temperature, False), head_matrix, predicted, batch)

    def _prepare(self, layer: Layer, x: Hidden, batch: Microbatch, shared_kv: dict[int, tuple[Array, ...]]) -> Any:
        """Prepare a layer's mixer. If the layer stores keys and values, add them to `shared_kv`.

        Such a layer is like no other, so it is a scan of its own, and `x` is its input.
        """
        prepared = layer.mixer.prepare(batch, self.runtime)
        window = layer.spec.window or 0
        if layer.kv_sharing == "store":
            number = self.architecture.layers.index(layer.spec)
            stacks = by_name(nnx.state(layer))
            arrays = {name: each[each.parameter.layers.index(number)] for name, each in stacks.items()}
            shared_kv[window] = self.gatherer.module(layer, arrays).stored_kv(x, prepared)
        return prepared._replace(shared_kv=shared_kv[window]) if layer.kv_sharing else prepared
