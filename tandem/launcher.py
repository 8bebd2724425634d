"""Starts the servers of `tandem run`, and leaves none behind."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from bridge.errors import UserError
from bridge.network import dialable
from rollout.server.settings import ServerSettings
from tandem.placement import Placement

log = logging.getLogger(__name__)

GRACE_SECONDS = 10
LOG_LINES_SHOWN = 12


def check_server_python(settings: ServerSettings, placement: Placement) -> None:
    if placement.servers and settings.python and not shutil.which(settings.python):
        raise UserError(f"server.python = {settings.python!r} is not a program.")
    if placement.servers and not settings.python and not find_spec("vllm"):
        raise UserError(
            "`tandem run` needs vLLM. Install Tandem's `server` extra, here or in an environment that "
            "server.python names. Or use `tandem train`, with servers elsewhere."
        )


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


class Launcher:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._servers: list[tuple[subprocess.Popen[bytes], Path]] = []

    def start(
        self, model: Path, settings: ServerSettings, placement: Placement, trainer: str, weights: str | None
    ) -> None:
        for number, place in enumerate(placement.servers):
            flags = {
                "weights": weights,
                "trainer": dialable(trainer),
                "drain": settings.drain,
                "max-lora-rank": settings.max_lora_rank,
                "tensor-parallel-size": settings.tensor_parallel_size,
                "max-model-len": settings.max_model_len,
                "gpu-memory-utilization": place.gpu_memory_utilization,
                "engine-args": json.dumps(settings.engine_args, default=str),
            }
            # -P keeps the working folder, which may hold a rollout.py of the user's, off the import path.
            command = [
                settings.python or sys.executable,
                "-P",
                "-m",
                "tandem",
                "serve",
                "--exit-with-stdin",
                str(model),
            ]
            command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
            self._logs.mkdir(exist_ok=True)
            path = self._logs / f"server-{number}.log"
            with path.open("ab") as output:
                process = subprocess.Popen(
                    command,
                    env=os.environ | place.environment,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # A group of its own, which also holds vLLM's processes.
                )
            self._servers.append((process, path))
            log.info("Starting a server. Its log is %s.", path)

    def check(self) -> None:
        for process, path in self._servers:
            if process.poll() is not None:
                lines = path.read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_LINES_SHOWN:]
                raise UserError("\n".join([f"A server ended with status {process.returncode}. From {path}:", *lines]))

    def close(self) -> None:
        try:
            for process, _ in self._servers:
                process.terminate()
            deadline = time.monotonic() + GRACE_SECONDS
            for process, _ in self._servers:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:  # Also on a second Ctrl-C.
            for process, _ in self._servers:
                _signal_group(process, signal.SIGKILL)
                process.communicate()
