"""The one table between the trainer's parameters and HuggingFace's tensors, read in both directions.

A parameter has its tensor's layout. Those of the layers are stacked along a first axis, for the scan.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from bridge.errors import UserError, some_of

if TYPE_CHECKING:
    from bridge.architecture import Architecture

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

Shape = tuple[int, ...]


class Parameter(NamedTuple):
    name: str
    pattern: str  # The HuggingFace name, with {} for the layer.
    axes: tuple[str, ...]
    shape: Shape

    @property
    def stacked(self) -> bool:
        return self.axes[0] == "layer"

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Each HuggingFace tensor's name, and the index that takes it out of the parameter."""
        if self.stacked:
            return {self.pattern.format(layer): (layer,) for layer in range(self.shape[0])}
        return {self.pattern: ()}


def parameter_table(model: Architecture) -> list[Parameter]:
    attention, mlp = "model.layers.{}.self_attn", "model.layers.{}.mlp"
    rows = [
        # The trainer's name, HuggingFace's name, logical axes, and whether this model has it.
        ("embedding.weight", EMBEDDING, "vocab embed", True),
        ("layers.attention_norm.weight", "model.layers.{}.input_layernorm.weight", "layer embed", True),
        ("layers.query.weight", f"{attention}.q_proj.weight", "layer heads embed", True),
        ("layers.query.bias", f"{attention}.q_proj.bias", "layer heads", model.qkv_bias),
        ("layers.query_norm.weight", f"{attention}.q_norm.weight", "layer head_dim", model.qk_norm),
        ("layers.key.weight", f"{attention}.k_proj.weight", "layer kv_heads embed", True),
        ("layers.key.bias", f"{attention}.k_proj.bias", "layer kv_heads", model.qkv_bias),
        ("layers.key_norm.weight", f"{attention}.k_norm.weight", "layer head_dim", model.qk_norm),
        ("layers.value.weight", f"{attention}.v_proj.weight", "layer kv_heads embed", True),
        ("layers.value.bias", f"{attention}.v_proj.bias", "layer kv_heads", model.qkv_bias),
        ("layers.output.weight", f"{attention}.o_proj.weight", "layer embed heads", True),
        ("layers.output.bias", f"{attention}.o_proj.bias", "layer embed", model.output_bias),
        ("layers.mlp_norm.weight", "model.layers.{}.post_attention_layernorm.weight", "layer embed", True),
        ("layers.gate.weight", f"{mlp}.gate_proj.weight", "layer mlp embed", True),
        ("layers.gate.bias", f"{mlp}.gate_proj.bias", "layer mlp", model.mlp_bias),
        ("layers.up.weight", f"{mlp}.up_proj.weight", "layer mlp embed", True),
        ("layers.up.bias", f"{mlp}.up_proj.bias", "layer mlp", model.mlp_bias),
        ("layers.down.weight", f"{mlp}.down_proj.weight", "layer embed mlp", True),
        ("layers.down.bias", f"{mlp}.down_proj.bias", "layer embed", model.mlp_bias),
        ("final_norm.weight", "model.norm.weight", "embed", True),
        ("head.weight", HEAD, "vocab embed", not model.tie_word_embeddings),
    ]
    sizes = {
        "layer": model.num_hidden_layers,
        "vocab": model.vocab_size,
        "embed": model.hidden_size,
        "mlp": model.intermediate_size,
        "heads": model.num_attention_heads * model.head_dim,
        "kv_heads": model.num_key_value_heads * model.head_dim,
        "head_dim": model.head_dim,
    }
    return [
        Parameter(name, pattern, tuple(axes.split()), tuple(sizes[axis] for axis in axes.split()))
        for name, pattern, axes, present in rows
        if present
    ]


def adapter_table(model: Architecture, rank: int, targets: Collection[str] = PROJECTIONS) -> list[Parameter]:
    """A LoRA adapter's parameters, with the names that PEFT gives their tensors."""
    table = []
    for row in parameter_table(model):
        module, name = row.pattern.removesuffix(".weight"), row.name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            (layer, outputs, inputs), (layers, height, width) = row.axes, row.shape
            pattern = f"base_model.model.{module}.lora_%s.weight"
            table.append(Parameter(f"{name}.lora_a", pattern % "A", (layer, "rank", inputs), (layers, rank, width)))
            table.append(Parameter(f"{name}.lora_b", pattern % "B", (layer, outputs, "rank"), (layers, height, rank)))
    return table


def value_head(model: Architecture) -> Parameter:
    """A critic has it in place of the head. It is never published."""
    return Parameter("value_head.weight", "value_head.weight", ("embed",), (model.hidden_size,))


@cache
def logical_axes(model: Architecture) -> dict[str, tuple[str, ...]]:
    return {row.name: row.axes for row in (*parameter_table(model), *adapter_table(model, 1), value_head(model))}


def tensor_shapes(table: list[Parameter]) -> dict[str, Shape]:
    return {name: row.shape[len(index) :] for row in table for name, index in row.tensors.items()}


def is_derived(name: str, tied: bool) -> bool:
    """Some checkpoints hold tensors that no loader reads: a tied head, and RoPE's frequencies."""
    return (tied and name == HEAD) or name.endswith("rotary_emb.inv_freq")


def check_tensors(what: str, found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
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
