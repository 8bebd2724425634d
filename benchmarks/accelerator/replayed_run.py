"""Runs the real `tandem train --replay` in lockstep with a `WeightClient`, which pulls every version.

Each step's file of samples is a named pipe. The trainer therefore waits for the samples as it would for a server's,
and they can depend on the version that was just pulled.
"""

import errno
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from benchmarks.stages import ROOT
from bridge import WEIGHTS_SEQ_NO, WeightClient
from bridge.hf.model_folder import ModelFolder
from rollout.sample import Sample
from tandem.launch.gpu_shares import JAX_SHARE, OLD_JAX_SHARE
from trainer_jax.engine.memory import GPU_SHARE

Weights = dict[str, np.ndarray]


class ReplayedRun:
    def __init__(self, folder: Path, process: subprocess.Popen, client: WeightClient) -> None:
        self._folder, self._process, self.client = folder, process, client
        self.version = -1
        self.weights: Weights = {}

    def _check_running(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"`tandem train` ended early, with status {self._process.returncode}.")

    def pull(self) -> None:
        """Wait for the next version, and hold it in `weights`."""
        state = None
        while state is None:
            self._check_running()
            try:
                state = self.client.pull_if_newer(self.version, wait=1)
            except ConnectionError:
                if self.version >= 0:
                    raise
                time.sleep(0.2)  # The trainer is not listening yet.
        if state[WEIGHTS_SEQ_NO] != self.version + 1:
            raise RuntimeError(f"Version {state[WEIGHTS_SEQ_NO]} came after version {self.version}.")
        self.version, self.weights = state[WEIGHTS_SEQ_NO], state["weights"]

    def _send(self, samples: Sequence[Sample]) -> None:
        """Write the next step's pipe. A blocking open would hang if the trainer had died."""
        while True:
            self._check_running()
            try:
                descriptor = os.open(self._folder / "steps" / f"{self.version + 1}.jsonl", os.O_WRONLY | os.O_NONBLOCK)
                break
            except OSError as error:
                if error.errno != errno.ENXIO:  # This one means that the pipe has no reader yet.
                    raise
                time.sleep(0.01)
        os.set_blocking(descriptor, True)
        with os.fdopen(descriptor, "w") as pipe:
            pipe.writelines(f"{sample.to_json()}\n" for sample in samples)

    def _line(self, file: str) -> dict[str, Any]:
        """Wait for the line of the step that published `version`."""
        while True:
            with suppress(FileNotFoundError):
                for line in (self._folder / "run" / file).read_text().split("\n")[:-1]:
                    if (fields := json.loads(line))["step"] == self.version:
                        return fields
            self._check_running()
            time.sleep(0.01)

    def step(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Train one step and pull its version. Return the step's metrics, and two that the client measured."""
        received = self.client.bytes_received
        self._send(samples)
        self.pull()
        pulled = time.time()
        metrics = self._line("metrics.jsonl")
        if metrics["skipped"]:
            raise RuntimeError(f"Step {self.version} was skipped, because its loss or gradient is not finite.")
        [began] = (start for _, part, start, _ in self._line("timeline.jsonl")["spans"] if part == "publish")
        return metrics | {"pulled_bytes": self.client.bytes_received - received, "seconds_until_pulled": pulled - began}

    def finish(self) -> None:
        """End the run, and check that the model exported from its checkpoint equals the last version pulled.

        The run's last step is empty and changes no weight. It keeps the trainer up until that version is pulled.
        """
        self._send([])
        if status := self._process.wait():
            raise RuntimeError(f"`tandem train` ended with status {status}.")
        export = ModelFolder(self._folder / "run" / "model")
        if export.shapes.keys() != self.weights.keys():
            raise RuntimeError("The export and the pulled weights have different tensors.")
        for name, pulled in self.weights.items():
            if export.read(name).tobytes() != pulled.tobytes():
                raise RuntimeError(f"The pulled {name} differs from the export's.")


def _environment(folder: Path) -> dict[str, str]:
    """Return the trainer's environment, with the package metadata that `tandem` needs if it is not installed."""
    path = [str(ROOT), os.environ.get("PYTHONPATH", "")]
    if not any(distributions(name="tandem-rl")):
        version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        metadata = folder / f"tandem_rl-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir()
        metadata.write_text(f"Metadata-Version: 2.1\nName: tandem-rl\nVersion: {version}\n")
        path.append(str(folder))
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


@contextmanager
def replayed_run(
    model: Path, scratch: Path, steps: int, learning_rate: float, shares_gpu: bool = False
) -> Iterator[ReplayedRun]:
    """Start a trainer on one device that takes `steps` steps. If it `shares_gpu`, it leaves a quarter of that free."""
    share = {JAX_SHARE: str(GPU_SHARE)} if shares_gpu and OLD_JAX_SHARE not in os.environ else {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = {"run_dir": "run", "model": {"path": str(model)}, "weights": {"listen": address}}
    config["trainer"] = {"learning_rate": learning_rate, "mesh": {"fsdp": 1}}
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        (folder / "config.toml").write_text(tomli_w.dumps(config))
        (folder / "steps").mkdir()
        for step in range(1, steps + 2):
            os.mkfifo(folder / "steps" / f"{step}.jsonl")
        command = [sys.executable, "-m", "tandem", "train", str(folder / "config.toml"), f"--replay={folder / 'steps'}"]
        with subprocess.Popen(command, env=share | _environment(folder)) as process, WeightClient(address) as client:
            try:
                yield ReplayedRun(folder, process, client)
            finally:
                process.kill()
