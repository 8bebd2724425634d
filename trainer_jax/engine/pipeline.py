"""Runs a pass over the micro-batches through all of a model's stages. Every host calls each method here.

A host runs only the stages that have devices on it. If it has several, each gets a thread, because starting a program
on a GPU can block until most of it has run.
"""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer_jax.engine.gradient import Loss, MicrobatchTerms
from trainer_jax.engine.optimizer import gradient_norms
from trainer_jax.engine.stage import Border, EarlyStage, LastStage
from trainer_jax.model.staged import StagedModel
from trainer_jax.model.weights import Params
from trainer_jax.packing import Microbatch
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.parallel.links import link_between
from trainer_jax.parallel.sharding import place, sharding
from trainer_jax.parallel.stages import EMBEDDING

Stage = EarlyStage | LastStage

_norms = jax.jit(gradient_norms)


class Pipeline:
    """A gradient here has the keys of `StagedModel.trained`."""

    def __init__(self, model: StagedModel, widths_to_compile: Sequence[int], temperature: float) -> None:
        self._model = model
        self._trained = model.trained
        self._copies = model.copies
        early: list[EarlyStage] = []
        for part in model.stages[:-1]:
            early.append(EarlyStage(part, early[-1] if early else None, widths_to_compile))
        self.last = LastStage(model.stages[-1], early[-1] if early else None, widths_to_compile, temperature)
        self._stages: list[Stage] = [*early, self.last]
        self._local = [stage for stage in self._stages if stage.model in model.local_stages]
        self._spans_hosts = bool(early) and hosts.several()
        if self._spans_hosts:
            self._connect()

    def run(self, function: Callable[..., Any], options: Sequence[Any], batches: Iterable[Microbatch]) -> list[Any]:
        """Run the forward passes, and return what `LastStage.run` does."""
        batches = self._reusable(batches)

        def work(stage: Stage, before: Border | None, after: Any) -> Any:
            if isinstance(stage, EarlyStage):
                return stage.run(batches, before, after)
            return stage.run(function, options, batches, before)

        return self._through_stages(work)

    def add_gradient(
        self, gradient: Params, loss: Loss, loss_inputs: Mapping[str, np.ndarray], batches: Iterable[Microbatch]
    ) -> list[MicrobatchTerms]:
        """Add the loss's gradient to `gradient`, which is empty if it is zero. Returns each micro-batch's terms."""
        reusable = self._reusable(batches)
        so_far = {stage: self._take_part(gradient, stage) for stage in self._local}

        def work(stage: Stage, before: Border | None, after: Any) -> Any:
            results = None
            if isinstance(stage, EarlyStage):
                own = stage.add_gradient(so_far.pop(stage), reusable, before, after)
            else:
                own, results = stage.add_gradient(so_far.pop(stage), loss, loss_inputs, reusable, before)
            gradient.update({self._model.key(stage.model, name): array for name, array in own.items()})
            return results

        results = self._through_stages(work)
        if self._copies.whole:
            self._add_heads_gradient(gradient)
        return [MicrobatchTerms(*terms) for terms in results]

    def zeros(self) -> Params:
        zeros = {self._model.key(each.model, name): x for each in self._local for name, x in each.zeros().items()}
        return {key: zeros[key] for key in self._trained}

    def norms(self, gradient: Params) -> tuple[float, float]:
        """Return the `gradient_norms` over all stages."""
        by_stage = {}
        for stage in self._local:
            own = {name: gradient[key] for name, key in self._keys(stage).items() if key in gradient}
            by_stage[str(stage.model.stage.number)] = _norms(own)
        found = {number: [float(norm) for norm in norms] for number, norms in by_stage.items()}
        if self._spans_hosts:
            found = {number: norms for of_host in hosts.gather(found) for number, norms in of_host.items()}
        of_policy, of_multi_token = zip(*found.values(), strict=True)
        return math.hypot(*of_policy), math.hypot(*of_multi_token)

    def copy_embedding(self) -> None:
        """Give the last stage the current values of a tied embedding. Only the first stage updates it."""
        if self._copies.whole:
            first = self._stages[0]
            embedding = self._trained.get(self._model.key(first.model, EMBEDDING))
            copy = self._hand_over(embedding, first, self.last, self.last.model.trained.layout[EMBEDDING])
            self._copies.update(dict.fromkeys(self._copies, copy))

    def _add_heads_gradient(self, gradient: Params) -> None:
        """Move the gradient of the last stage's copy of a tied embedding into that of the first stage."""
        first = self._stages[0]
        of_head = gradient.pop(self._model.key(self.last.model, EMBEDDING), None)
        arrived = self._hand_over(of_head, self.last, first, first.model.trained.layout[EMBEDDING])
        if first in self._local:
            gradient[self._model.key(first.model, EMBEDDING)] += arrived

    def _hand_over(self, array: Any, source: Stage, target: Stage, like: jax.ShapeDtypeStruct) -> Any:
        """Return the `array` of one stage on the devices of another, or None on a host that has none of those."""
        link = link_between(source.mesh, target.mesh, threading.Event())
        if source in self._local:
            link.send(array)
        return link.receive(like) if target in self._local else None

    def _connect(self) -> None:
        """Use each link once. Opening its connections would time out later, while one side compiles."""
        hosts.gather(None)
        tied = [(self._stages[0], self.last)] if self._copies.whole else []
        for source, target in [*pairwise(self._stages), *tied]:
            array = place(np.zeros(1, np.float32), sharding(source.mesh)) if source in self._local else None
            like = jax.ShapeDtypeStruct((1,), np.float32, sharding=sharding(target.mesh))
            jax.block_until_ready(self._hand_over(array, source, target, like))

    def _keys(self, stage: Stage) -> dict[str, str]:
        return {name: self._model.key(stage.model, name) for name in stage.model.names}

    def _take_part(self, gradient: Params, stage: Stage) -> Params:
        """Remove a stage's part from `gradient`, and return it under the stage's own names, with zeros for the rest."""
        own = {name: gradient.pop(key) for name, key in self._keys(stage).items() if key in gradient}
        if not own:
            return dict(stage.zeros())
        if stage is self.last and self._copies:
            own[EMBEDDING] = jnp.zeros_like(stage.model.trained[EMBEDDING])
        return own

    def _reusable(self, batches: Iterable[Microbatch]) -> Any:
        """Pack all micro-batches now, if several stages read them."""
        return list(batches) if len(self._stages) > 1 else batches

    def _in_each_stage(self, work: Callable[[Stage, Border | None, Any], Any]) -> Any:
        """Call `work` with each of this host's stages and its two borders. Returns the last one's result."""
        stopped = threading.Event()
        borders: list[Border | None] = [None]
        for first, second in pairwise(stage.mesh for stage in self._stages):
            borders.append(Border(link_between(first, second, stopped), link_between(second, first, stopped)))
        around = dict(zip(self._stages, pairwise([*borders, None]), strict=True))
        if len(self._local) == 1:
            return work(self._local[0], *around[self._local[0]])
        with ThreadPoolExecutor(len(self._local), "stage") as pool:
            try:
                jobs = [pool.submit(work, stage, *around[stage]) for stage in self._local]
                wait(jobs, return_when=FIRST_EXCEPTION)
            finally:  # After an error or Ctrl-C, the other stages would wait for ever.
                stopped.set()
        for job in jobs:
            if (error := job.exception()) and not isinstance(error, CancelledError):
                raise error
        return jobs[-1].result()

    def _through_stages(self, work: Callable[[Stage, Border | None, Any], Any]) -> list[Any]:
        """Run `_in_each_stage`, and return the last stage's results on every host."""
        if not self._spans_hosts:
            return list(self._in_each_stage(work))
        with lockstep.unrecoverable():
            results = self._in_each_stage(work)
            return list(lockstep.share_result(results, self.last.mesh.devices.flat[0].process_index))
