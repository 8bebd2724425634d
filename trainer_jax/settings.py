"""The `[algorithm]` and `[trainer]` sections. Importing this needs no JAX."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from bridge.settings import Section


class AlgorithmSettings(Section):
    name: Literal["grpo", "dppo"] = "dppo"
    """The advantage, token loss and normalisation."""


class MeshSettings(Section):
    fsdp: PositiveInt | None = None
    """How many devices share the parameters, the optimizer state and the batch. By default, all."""

    tensor: int = 1
    """Tensor parallelism. Only 1 is supported."""

    context: int = 1
    """Context parallelism. Only 1 is supported."""

    @field_validator("tensor", "context")
    @classmethod
    def _unsharded(cls, size: int) -> int:
        if size != 1:
            raise ValueError("Only 1 is supported")
        return size


class TrainerSettings(Section):
    steps: PositiveInt | None = None
    """The step at which the run ends. Raise it to continue a finished run."""

    epochs: PositiveInt = 1
    """Without `steps`, the run has as many as it takes to go through the tasks so many times."""

    learning_rate: NonNegativeFloat = 1e-6
    """AdamW's, constant."""

    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the gradient's running mean."""

    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of its running square."""

    adam_epsilon: PositiveFloat = 1e-8
    """Added to the root of the running square."""

    weight_decay: NonNegativeFloat = 0.0
    """Applied to matrices, not to norms or biases."""

    max_grad_norm: PositiveFloat = 1.0
    """A gradient with a greater global norm is scaled down to it."""

    tokens_per_microbatch: PositiveInt = 1024
    """For each device. It trades speed against memory and never changes the gradient."""

    save_every: PositiveInt = 50
    """Steps between checkpoints. The last step is always saved."""

    mesh: MeshSettings = Field(default_factory=MeshSettings)
