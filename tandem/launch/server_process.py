"""One `tandem serve` child process: its command line, its log, and when it is restarted."""

import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

from bridge.errors import UserError
from bridge.net.rpc import dialable
from rollout.client.connection import ServerConnection
from rollout.processes import children
from rollout.server.settings import EngineSettings, FrozenModel
from tandem.launch.placement import PlacedServer

log = logging.getLogger(__name__)

LOG_LINES_SHOWN = 12
# The pause before a restart doubles with each failure, and is reset once a server has stayed up for STEADY_SECONDS.
FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 300
STEADY_SECONDS = 600
# A server counts as frozen if it is silent for this many times rollout.server_timeout, or if a restart takes longer
# than RESTART_SECONDS. Both limits double after each freeze, in case the server is only slow.
SILENT_TIMEOUTS = 12
RESTART_SECONDS = 1800
# The run ends once a server has failed this many times in a row, without answering a request or staying up.
MAX_FUTILE_STARTS = 5
# A server gets its settings in this environment variable. They may hold a key, and any user can read a command line.
SETTINGS_VARIABLE = "TANDEM_SERVER_SETTINGS"


def _command(server: PlacedServer, policy: Path) -> list[str]:
    settings = server.settings
    model = settings.path if isinstance(settings, FrozenModel) else policy
    # -P keeps the working folder, which may hold a rollout.py of the user's, off the import path.
    python = [settings.python or sys.executable, "-P"]
    return [*python, "-m", "tandem", "serve", str(model), f"--settings-from={SETTINGS_VARIABLE}"]


def _environment(server: PlacedServer, registry: str, weights: str | None) -> dict[str, str]:
    settings = server.settings.model_dump(include=EngineSettings.model_fields.keys() - {"devices"})
    settings |= {"role": server.group} if isinstance(server.settings, FrozenModel) else {"weights": weights}
    settings |= {"trainer": dialable(registry), "name": server.name}
    if server.settings.phase and server.settings.kv_host:  # `plan_servers` has checked that the run allows this.
        settings["insecure"] = True
    return {**server.environment, SETTINGS_VARIABLE: json.dumps(settings, default=str)}


class ServerProcess:
    """A local server over all of its restarts. Times are those of `time.monotonic`."""

    def __init__(self, server: PlacedServer, policy: Path, registry: str, weights: str | None, logs: Path) -> None:
        """The server registers at the address `registry`. If it serves the `policy`, it pulls from `weights`."""
        self.name = server.name
        self.gpus = server.gpus
        self.process: subprocess.Popen[bytes] | None = None
        self.start_at = 0.0
        """The earliest time for the next start."""
        self._command = _command(server, policy)
        self._environment = _environment(server, registry, weights)
        self._log = logs / f"{server.name}.log"
        self._has_ever_joined = False
        self._started_at = 0.0
        self._last_healthy_at: float | None = None  # None until the current process has joined.
        self._frozen_at: float | None = None  # When to give up on the current process. None while it is healthy.
        self._connections: set[ServerConnection] = set()  # All that the pool has had to it since its last failure.
        self._failures = 0
        self._freezes = 0
        self._futile_starts = 0

    @property
    def is_starting(self) -> bool:
        return self.process is not None and self._last_healthy_at is None

    def start(self) -> None:
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as output:
            self.process = children.start(
                self._command,
                env=os.environ | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._started_at = time.monotonic()
        self._last_healthy_at = None
        self._frozen_at = self._started_at + RESTART_SECONDS * 2**self._freezes
        log.info("Starting a server. Its log is %s.", self._log)

    def check(self, connections: list[ServerConnection], server_timeout: float) -> None:
        """Notice whether the server has joined, exited or frozen. `connections` are the pool's to this server.

        A server that has failed is killed and gets a new `start_at`. Raises `UserError` if a restart would not help.
        """
        if self.process is None:
            return
        now = time.monotonic()
        self._connections.update(connections)
        live = [connection for connection in connections if not connection.lost]
        if (status := self.process.poll()) is not None:
            self._fail(f"ended with status {status}")
        elif live:
            if refusal := live[-1].refusal:
                raise UserError(f"With its engine_args, server {self.name} is refused. {refusal}")
            self._has_ever_joined = True
            self._last_healthy_at = now
            self._frozen_at = None
        elif self._frozen_at is None:
            self._frozen_at = now + SILENT_TIMEOUTS * server_timeout * 2**self._freezes
        elif self._has_ever_joined and now >= self._frozen_at:
            self._freezes += 1
            self._fail("was frozen")

    def _fail(self, how: str) -> None:
        if self.process:
            # This also kills its engine and waits for that to exit, so that the next start finds the GPU free.
            children.stop([self.process], grace_seconds=0)
            self.process = None
        if not self._has_ever_joined:  # The cause is probably a setting, so another start would fail in the same way.
            raise self._error_with_log(f"A server {how}.")

        answered = self._take_has_answered()
        was_steady = self._last_healthy_at is not None and self._last_healthy_at - self._started_at > STEADY_SECONDS
        self._futile_starts = 0 if answered or was_steady else self._futile_starts + 1
        if self._futile_starts >= MAX_FUTILE_STARTS:
            raise self._error_with_log(
                f"Server {self.name} {how}. "
                f"It has failed {self._futile_starts} times in a row without answering a request."
            )

        if was_steady:
            self._failures = 0
        pause = min(FIRST_PAUSE_SECONDS * 2**self._failures, LONGEST_PAUSE_SECONDS)
        self._failures += 1
        self.start_at = time.monotonic() + pause
        log.warning("Server %s %s, and starts again in %g s. See %s.", self.name, how, pause, self._log)

    def _take_has_answered(self) -> bool:
        """Return whether the server has answered a request since the last call."""
        answered = any(connection.has_answered for connection in self._connections)
        for connection in self._connections:
            connection.has_answered = False
        self._connections.clear()
        return answered

    def _error_with_log(self, what: str) -> UserError:
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        return UserError("\n".join([f"{what} From {self._log}:", *lines]))
