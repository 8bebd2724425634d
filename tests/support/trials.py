"""A trial whose candidates do what their names say. It is a module of its own, since a rehearsal imports it."""

import os
import signal
from dataclasses import dataclass
from typing import NamedTuple

from trainer_jax.kernels.choice.trial import Trial

# The names of the candidates that this process has checked.
CHECKED = []


class Scripted(NamedTuple):
    name: str


@dataclass(frozen=True)
class ScriptedTrial(Trial[Scripted]):
    job = "a job"

    names: tuple[str, ...]

    def candidates(self):
        return [Scripted(name) for name in self.names]

    def deviation(self, candidate):
        CHECKED.append(candidate.name)
        if candidate.name == "crashing":
            os.kill(os.getpid(), signal.SIGKILL)
        if candidate.name == "raising":
            raise ValueError("unsupported")
        return 1.0 if candidate.name == "wrong" or candidate.name == os.environ.get("WRONG_HERE") else 0.0

    def workload(self, candidate):
        return lambda: None
