"""Turns a run's settings into what the trainer needs, with the user's loss and advantage loaded."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bridge.checkpoint.format import Info
from bridge.models.names import Parameter
from rollout import plugins
from rollout.server.gpu.devices import least_memory, visible_gpus
from tandem.config import RunConfig
from tandem.inputs.lengths import longest_sample
from tandem.inputs.model import CheckedModel
from trainer_jax.engine.memory import GPU_SHARE
from trainer_jax.engine.planning import DeviceOptions
from trainer_jax.model.precision import Precision
from trainer_jax.parallel.sharding import on_accelerator
from trainer_jax.rl.advantages import Advantage, Scored
from trainer_jax.rl.algorithms import is_plugin
from trainer_jax.rl.losses import TokenLoss
from trainer_jax.rl.trainer import Recipe

# A shorter run is unlikely to meet every row width, so it compiles each when it comes.
STEPS_WORTH_COMPILING_AHEAD = 20


def advantage_plugin(path: str) -> Advantage:
    """Wrap the user's advantage function, so that its errors name it and its results are checked."""

    def call(scored: Sequence[Scored], settings: Any) -> list[np.ndarray]:
        samples = [each.sample for each in scored]
        with plugins.blamed(path):
            advantages = plugins.load_function(path)(samples, settings)
            if len(advantages) != len(samples):
                raise ValueError(f"It gave {len(advantages)} advantages for {len(samples)} samples.")
            return [
                np.broadcast_to(np.asarray(advantage, float), sample.response_length)
                for advantage, sample in zip(advantages, samples, strict=True)
            ]

    return call


def loss_plugin(path: str) -> TokenLoss:
    """Wrap the user's loss function, so that its errors name it."""

    def call(tokens: Any, settings: Any) -> Any:
        with plugins.blamed(path):
            return plugins.load_function(path)(tokens, settings)

    return call


def _capacity() -> int | None:
    """Return the bytes that the trainer may use of each GPU, if JAX cannot tell.

    A colocated trainer uses XLA's platform allocator, which reports no limit.
    """
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") != "platform" or not visible_gpus():
        return None
    return int(least_memory() * float(os.environ.get("XLA_CLIENT_MEM_FRACTION", GPU_SHARE)))


def make_recipe(
    config: RunConfig, last_step: int, longest_prompt: int | None = None, quantized: Collection[Parameter] = ()
) -> Recipe:
    """Give `longest_prompt` only if every sample is one prompt and one response. It then bounds the rows' widths."""
    advantage, loss = str(config.algorithm.advantage), str(config.algorithm.loss)
    return Recipe(
        settings=config.trainer,
        algorithm=config.algorithm,
        precision=Precision.for_backend(config.weights.dtype),
        lora=config.lora if config.lora.rank else None,
        temperature=config.rollout.temperature,
        max_new_tokens=config.rollout.max_new_tokens,
        last_step=last_step,
        seed=config.seed,
        advantage=advantage_plugin(advantage) if is_plugin(advantage) else None,
        loss=loss_plugin(loss) if is_plugin(loss) else None,
        quantized=quantized,
        devices=DeviceOptions(
            capacity=_capacity(),
            longest=longest_sample(config, longest_prompt),
            longest_prompt=longest_prompt,
            compile_ahead=on_accelerator() and last_step >= STEPS_WORTH_COMPILING_AHEAD,
            shared_cache=f"{config.checkpoint_folder}/compiled",
            top_k=config.truncation.top_k,
        ),
    )


def checkpoint_info(
    config: RunConfig, model: CheckedModel, step: int, kernels: Mapping[str, str] | None = None
) -> Info:
    """Return the record of a checkpoint of `step`, without the position in the data."""
    dtypes = model.trained_folder.source_dtypes()
    if config.weights.dtype == "float32":  # An export in 16 bits would not be the policy that was trained.
        dtypes = dict.fromkeys(dtypes, "float32")
    return Info(
        step=step,
        seed=config.seed,
        dtypes=dtypes,
        source=model.fingerprint,
        adapter=model.adapter,
        optimizer=config.trainer.optimizer,
        kernels=dict(kernels or {}),
    )
