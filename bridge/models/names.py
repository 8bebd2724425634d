"""Lists a model's parameters, and maps each to the HuggingFace tensors that it holds.

A parameter has the layout of its tensors. Those of all the layers that have it are stacked along a first axis, for the
scan over layers, and those of a layer's experts along a second. If its shape differs between layers, each further
shape is a parameter of its own: `layers.query.weight` is followed by `layers_2.query.weight`.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

from bridge.errors import UserError, some_of
from bridge.models.architecture import Architecture
from bridge.models.layer_kind import LayerParameter
from bridge.models.layers import KINDS, MIXER_KINDS

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PROJECTIONS = tuple(dict.fromkeys(name for kind in KINDS for name in kind.lora_targets))
MIXER_PROJECTIONS = tuple(dict.fromkeys(name for kind in MIXER_KINDS for name in kind.lora_targets))
ALL_LINEAR = "all-linear"  # PEFT's word for all of the projections.
ROUTER = "layers.router.weight"
ROUTER_BIAS = "layers.router.bias"
ROUTER_LOGIT_BIAS = "layers.router.logit_bias"
TRAINED_IN_ROUTER = (ROUTER, ROUTER_LOGIT_BIAS)
MULTI_TOKEN_PROJECTION = "mtp.projection.weight"
SHARED_GATE = "layers.shared_gate.weight"
# These are published in float32, as vLLM holds them. Each has the trainer's name and the end of HuggingFace's.
FLOAT32 = (ROUTER_BIAS, ".e_score_correction_bias", "delta_decay.log_rate", ".A_log")

Shape = tuple[int, ...]
Index = tuple[int, ...]


class Parameter(NamedTuple):
    """The spec of one of the trainer's arrays."""

    name: str
    """Its name in the trainer and in checkpoints."""
    pattern: str
    """HuggingFace's name for its tensors, with {} for the layer's number and then for the expert's."""
    axes: tuple[str, ...]
    shape: Shape
    layers: tuple[int, ...] = ()
    """The numbers of the layers that it stacks. A parameter outside the layers has none."""

    @property
    def name_in_layer(self) -> str:
        """The name by which a layer finds it. That starts with `layers.`, whichever shape it has in that layer."""
        return "layers." + self.name.partition(".")[2] if self.layers else self.name

    @property
    def stacks(self) -> int:
        """The number of leading axes along which its tensors are stacked."""
        return self.pattern.count("{}")

    def tensor(self, index: Index) -> str:
        """Return HuggingFace's name for the tensor at this index of the stacked axes."""
        return self.pattern.format(self.layers[index[0]], *index[1:]) if index else self.pattern

    @property
    def tensors(self) -> dict[str, Index]:
        """Each HuggingFace tensor's name, and the index that takes it out of the parameter."""
        return {self.tensor(index): index for index in product(*map(range, self.shape[: self.stacks]))}


def _stacked_parameters(model: Architecture) -> list[Parameter]:
    by_spec = {spec: spec.parameters(model.hidden_size) for spec in dict.fromkeys(model.layers)}
    forms: dict[str, list[LayerParameter]] = defaultdict(list)
    layers = defaultdict(list)
    for number, spec in enumerate(model.layers):
        for parameter in by_spec[spec]:
            known = forms[parameter.name]
            if parameter not in known:
                known.append(parameter)
            layers[parameter.name, known.index(parameter)].append(number)

    def stacked(name: str, form: int) -> Parameter:
        parameter = forms[name][form]
        return Parameter(
            name=f"layers_{form + 1}.{name}" if form else f"layers.{name}",
            pattern=f"model.layers.{{}}.{parameter.pattern}",
            axes=("layer", *parameter.axes),
            shape=(len(layers[name, form]), *parameter.axes.values()),
            layers=tuple(layers[name, form]),
        )

    return [stacked(name, form) for name, form in layers]


def _per_layer_embedding_parameters(model: Architecture) -> list[Parameter]:
    if model.per_layer_embedding is None:
        return []
    shared = model.per_layer_embedding.shared_parameters(model.hidden_size, len(model.layers))
    return [
        Parameter(each.name, f"model.{each.pattern}", tuple(each.axes), tuple(each.axes.values())) for each in shared
    ]


def multi_token_parameters(model: Architecture) -> list[Parameter]:
    """List the parameters of the multi-token layer, if that is trained. Its decoder layer is a stack of one."""
    if (layer := model.multi_token) is None:
        return []
    layout, size = layer.layout, model.hidden_size
    norms = {"embedding": layout.embedding_norm, "hidden": layout.hidden_norm, "final": layout.final_norm}
    around = [
        Parameter(f"mtp.{name}_norm.weight", layer.module(f"{module}.weight"), ("embed",), (size,))
        for name, module in norms.items()
    ]
    projection = layer.module(f"{layout.projection}.weight")
    around.append(Parameter(MULTI_TOKEN_PROJECTION, projection, ("embed", "joined"), (size, 2 * size)))
    return around + [
        Parameter(
            name=f"mtp_layers.{each.name}",
            pattern=f"{layout.layer}.{each.pattern}",
            axes=("layer", *each.axes),
            shape=(1, *each.axes.values()),
            layers=(layer.number,),
        )
        for each in layer.spec.parameters(size)
    ]


def is_of_multi_token(name: str) -> bool:
    """Say whether the parameter that the trainer calls `name` is one of `multi_token_parameters`."""
    return name.startswith(("mtp.", "mtp_layers."))


def model_parameters(model: Architecture) -> list[Parameter]:
    """List the parameters that a HuggingFace folder of this model holds."""
    embedding = Parameter("embedding.weight", EMBEDDING, ("vocab", "embed"), (model.vocab_size, model.hidden_size))
    final_norm = Parameter("final_norm.weight", "model.norm.weight", ("embed",), (model.hidden_size,))
    parameters = [embedding, *_per_layer_embedding_parameters(model), *_stacked_parameters(model), final_norm]
    if not model.tie_word_embeddings:
        parameters.append(embedding._replace(name="head.weight", pattern=HEAD))
    parameters += multi_token_parameters(model)
    return [parameter._replace(pattern=prefixed(parameter.pattern, model)) for parameter in parameters]


def prefixed(name: str, model: Architecture) -> str:
    """Return the name that a tensor or module has in `model`, given its name in a model without a tower."""
    return model.prefix + name.removeprefix("model.") if name.startswith("model.") else name


def _module_name(parameter: Parameter) -> str:
    """Return the last part of the name of the module whose matrix this is, such as `q_proj`."""
    return parameter.pattern.removesuffix(".weight").rpartition(".")[2]


def adapted_modules(model: Architecture, targets: Collection[str] = PROJECTIONS) -> list[str]:
    """Return PEFT's names for the LoRA `targets` in this model. With experts, only the mixers are adapted."""
    wanted = set(targets)
    if wanted & {"gate_proj", "up_proj"}:
        wanted.add("gate_up_proj")
    present = {_module_name(parameter) for parameter in model_parameters(model)}
    allowed = MIXER_PROJECTIONS if model.experts else (*PROJECTIONS, "gate_up_proj")
    return [name for name in allowed if name in wanted and name in present]


def _lora_matrices(base: Parameter, rank: int) -> list[Parameter]:
    name = base.name.removesuffix(".weight")
    module = "base_model.model." + base.pattern.removesuffix(".weight")
    _, output_axis, input_axis = base.axes
    layers, outputs, inputs = base.shape
    lora_a = base._replace(
        name=f"{name}.lora_a",
        pattern=f"{module}.lora_A.weight",
        axes=("layer", "rank", input_axis),
        shape=(layers, rank, inputs),
    )
    lora_b = base._replace(
        name=f"{name}.lora_b",
        pattern=f"{module}.lora_B.weight",
        axes=("layer", output_axis, "rank"),
        shape=(layers, outputs, rank),
    )
    return [lora_a, lora_b]


def adapter_parameters(model: Architecture, rank: int, targets: Collection[str] = PROJECTIONS) -> list[Parameter]:
    """List a LoRA adapter's parameters, with the names that PEFT gives their tensors."""
    modules = adapted_modules(model, targets)
    adapted = [parameter for parameter in model_parameters(model) if _module_name(parameter) in modules]
    return [matrix for parameter in adapted for matrix in _lora_matrices(parameter, rank)]


def value_head(model: Architecture) -> Parameter:
    """Return the parameter that a critic has in place of the head. It is never published."""
    return Parameter("value_head.weight", "value_head.weight", ("embed",), (model.hidden_size,))


def tensor_shapes(parameters: list[Parameter]) -> dict[str, Shape]:
    """Return the shape of each HuggingFace tensor that the parameters hold, by the tensor's name."""
    return {name: parameter.shape[parameter.stacks :] for parameter in parameters for name in parameter.tensors}


def published_dtype(name: str, dtype: str) -> str:
    """Return the dtype of a parameter or tensor in a model that is published in `dtype`.

    A few small ones stay float32. Rounding a router's bias, for example, would change which experts are chosen.
    """
    return "float32" if name.endswith(FLOAT32) else dtype


def is_derived(name: str, tied: bool) -> bool:
    """Say whether loaders ignore this tensor: a tied head or RoPE's frequencies, which some checkpoints hold."""
    return (tied and name == HEAD) or name.endswith("rotary_emb.inv_freq")


def check_tensors(what: str, found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
    """Raise a `UserError` about `what` if any tensor is missing, unexpected or of the wrong shape."""
    problems = {
        "Missing": [name for name in expected if name not in found],
        "Unexpected": [name for name in found if name not in expected],
        "Misshapen": [
            f"{name} is {list(found[name])} instead of {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    if any(problems.values()):
        listed = " ".join(f"{kind}: {some_of(names)}." for kind, names in problems.items() if names)
        raise UserError(f"{what} does not fit the model. {listed}")
