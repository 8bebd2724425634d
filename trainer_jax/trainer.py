"""A model being trained: its sharded parameters and optimizer state, from loading to saving."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bridge.architecture import read_architecture
from bridge.convert import checkpoint
from bridge.errors import UserError
from bridge.huggingface import ModelFolder
from bridge.names import Parameter
from rollout.sample import Sample
from trainer_jax import step
from trainer_jax.algorithms import ALGORITHMS
from trainer_jax.credit import assign_credit
from trainer_jax.decoder import Decoder, Params
from trainer_jax.packing import pack
from trainer_jax.precision import Precision
from trainer_jax.settings import AlgorithmSettings, TrainerSettings
from trainer_jax.sharding import make_mesh, sharding

log = logging.getLogger(__name__)

# Saved under these names, so that checkpoints do not depend on how Optax nests its states.
ADAM_FIELDS = ("count", "mu", "nu")


def _read_shard(folder: ModelFolder, parameter: Parameter, index: Any) -> np.ndarray:
    if parameter.stacked:
        return np.stack([folder.read(name, index[1:]) for name in list(parameter.tensors)[index[0]]], dtype=np.float32)
    return folder.read(parameter.pattern, index).astype(np.float32)


def _adam_fields(state: Any) -> dict[str, Any]:
    return {name: optax.tree.get(state, name) for name in ADAM_FIELDS}


class Trainer:
    def __init__(
        self,
        folder: ModelFolder,
        settings: TrainerSettings,
        algorithm: AlgorithmSettings,
        temperature: float,
        precision: Precision,
        resume_from: checkpoint.Checkpoint | None = None,
    ) -> None:
        model = read_architecture(folder.config)
        self.mesh = make_mesh(settings.mesh, model)
        self.decoder = partial(Decoder, model=model, precision=precision, mesh=self.mesh)
        self._table, self._dtypes = folder.checked_table(), folder.source_dtypes()
        self._settings, self._algorithm, self._precision = settings, ALGORITHMS[algorithm.name], precision
        optimizer = step.make_optimizer(settings, self._table)

        whole = sharding(self.mesh)
        layout = {row.name: sharding(self.mesh, *row.axes) for row in self._table}
        params = {r.name: jax.ShapeDtypeStruct(r.shape, jnp.float32, sharding=layout[r.name]) for r in self._table}
        state = jax.eval_shape(optimizer.init, params)
        state_layout = optax.tree.set(state, count=whole, mu=layout, nu=layout)
        if resume_from is None:
            self.params: Params = {
                row.name: jax.make_array_from_callback(row.shape, layout[row.name], partial(_read_shard, folder, row))
                for row in self._table
            }
            self.optimizer_state = jax.jit(optimizer.init, out_shardings=state_layout)(self.params)
        else:
            if read_architecture(resume_from.config) != model:
                raise UserError(f"{resume_from.path} holds another model than {folder.path}. Use a new run_dir.")
            self.params = resume_from.restore("params", params)
            adam = {"count": jax.ShapeDtypeStruct((), jnp.int32, sharding=whole), "mu": params, "nu": params}
            self.optimizer_state = optax.tree.set(state, **resume_from.restore("optimizer", adam))

        totals = step.Totals(params, *[jax.ShapeDtypeStruct((), jnp.float32, sharding=whole)] * 3)  # type: ignore[arg-type]
        totals_layout = jax.tree.map(lambda leaf: leaf.sharding, totals)
        self._zero_totals = jax.jit(lambda: jax.tree.map(jnp.zeros_like, totals), out_shardings=totals_layout)
        self._accumulate = jax.jit(
            partial(step.accumulate, self.decoder, self._algorithm, temperature),
            out_shardings=totals_layout,
            donate_argnums=1,
        )
        self._norm = jax.jit(optax.tree.norm)
        self._update = jax.jit(
            partial(step.update, optimizer), out_shardings=(layout, state_layout), donate_argnums=(0, 1)
        )

    def gradient(self, samples: Sequence[Sample]) -> tuple[step.Totals, int]:
        """The whole step's loss and gradient, and the number of tokens they come from."""
        totals, tokens = self._zero_totals(), 0
        for batch in pack(
            assign_credit(samples, self._algorithm), self.mesh.size, self._settings.tokens_per_microbatch
        ):
            tokens += int(np.count_nonzero(batch.weights))
            placed = jax.device_put(batch, sharding(self.mesh, "batch"))
            # Staying at most one micro-batch ahead of the devices keeps Ctrl-C prompt.
            totals.loss.block_until_ready()
            totals = self._accumulate(self.params, totals, placed)
        return totals, tokens

    def step(self, samples: Sequence[Sample]) -> dict[str, float]:
        """One optimizer step. It is skipped if there is nothing to train on, or anything in it is not finite."""
        totals, tokens = self.gradient(samples)
        loss, norm = float(totals.loss), float(self._norm(totals.gradient))
        applied = tokens > 0 and math.isfinite(loss) and math.isfinite(norm)
        if applied:
            updated = self._update(self.params, self.optimizer_state, totals.gradient)
            self.params, self.optimizer_state = jax.block_until_ready(updated)  # Or publishing would get its time.
        else:
            reason = "its loss or gradient is not finite" if tokens else "it has no scored tokens"
            log.warning("A step left the weights as they were: %s.", reason)
        gap = float(totals.gap) / compared if (compared := float(totals.compared)) else math.nan
        return {"loss": loss, "grad_norm": norm, "logprob_gap": gap, "trained_tokens": tokens, "skipped": not applied}

    def published_weights(self) -> dict[str, np.ndarray]:
        """Under HuggingFace's names, in host memory that no later step will touch."""
        weights: dict[str, np.ndarray] = {}
        for row in self._table:
            cast = np.array(self.params[row.name].astype(self._precision.published))
            weights |= {name: cast[index] for name, index in row.tensors.items()}
        return weights

    def save(self, path: Path, files: Mapping[str, bytes], step: int, experience: dict[str, Any]) -> None:
        info = checkpoint.Info(step=step, experience=experience, dtypes=self._dtypes)
        checkpoint.save(path, info, files, {"params": self.params, "optimizer": _adam_fields(self.optimizer_state)})
