"""A model as the stages of a pipeline, each a `Transformer` on devices of its own. Usually there is one stage."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from flax import nnx

from bridge.models.architecture import Architecture
from trainer_jax.model.transformer import Transformer
from trainer_jax.model.weights import FlatWeights, Runtime, Weight
from trainer_jax.parallel.sharding import stage_meshes
from trainer_jax.parallel.stages import EMBEDDING, divide_layers
from trainer_jax.settings import LoraSettings


class StagedModel:
    """Holds every stage, and gives views of the weights of those that have devices on this host.

    The other stages stay abstract. The arguments are those of `Transformer`.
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
        self.architecture = architecture
        self.runtime = runtime
        self.is_critic = critic
        meshes = stage_meshes(runtime.mesh)
        self.stages: list[Transformer] = [
            Transformer(
                architecture,
                replace(runtime, mesh=mesh),
                trainable,
                lora=lora,
                critic=critic,
                base=base.stages[stage.number] if base else None,
                freeze_router=freeze_router,
                stage=stage,
            )
            for stage, mesh in zip(divide_layers(architecture, len(meshes)), meshes, strict=True)
        ]
        self.local_stages = [each for each in self.stages if len(meshes) == 1 or each.runtime.mesh.local_devices]

    def key(self, part: Transformer, name: str) -> str:
        """Return the key in the views of a stage's part of the parameter `name`. With one stage, it is the name."""
        return name if len(self.stages) == 1 else f"{name} in stage {part.stage.number}"

    @property
    def trained(self) -> FlatWeights:
        """The weights that the optimizer updates, checkpoints store and servers get."""
        return self._view(lambda part, weight: weight.trained and not _is_copy(part, weight))

    @property
    def frozen(self) -> FlatWeights:
        return self._view(lambda part, weight: not weight.trained)

    @property
    def copies(self) -> FlatWeights:
        """The last stage's copy of a trained embedding that is also the head, if there is one."""
        return self._view(lambda part, weight: weight.trained and _is_copy(part, weight))

    def _view(self, includes: Callable[[Transformer, Weight], bool]) -> FlatWeights:
        chosen = [(part, weight) for part in self.stages for weight in part.weights.values() if includes(part, weight)]
        own = {self.key(part, weight.parameter.name): weight for part, weight in chosen if part in self.local_stages}
        return FlatWeights(own, self.runtime.mesh, list(dict.fromkeys(weight.whole for _, weight in chosen)))


def _is_copy(part: Transformer, weight: Weight) -> bool:
    return weight.parameter.name == EMBEDDING and not part.stage.is_first
