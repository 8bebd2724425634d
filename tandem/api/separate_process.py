"""Carries out a run in a child process, whose end gives all of its accelerators' memory back.

The request and the outcome travel as pickles, in two files that have no name and that the child inherits.
"""

import codecs
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import IO, Any

import cloudpickle

from bridge.errors import UserError
from rollout.processes import children
from rollout.workers import Failure, Unavailable
from rollout.workers.by_value import dumps_by_value
from tandem.api.in_process import run_in_process
from tandem.api.outcomes import RunResult, RunStopped
from tandem.inputs.python_settings import ConfigSource
from tandem.training.stop_signals import StopSignals

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
# How long the child may take to exit after its run. A thread that a plugin has left running would keep it for ever.
EXIT_SECONDS = 15
# The child takes on the caller's import path first, so that it finds the same modules, including this one.
PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


def run_in_separate_process(source: ConfigSource, overrides: Mapping[str, Any]) -> RunResult:
    """Train in a child process. Show its output, pass on Ctrl-C and stop signals, and raise what it raises."""
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as reply, closing(StopSignals()) as signals:
        request.write(_pickled_request(source, overrides))
        request.seek(0)
        signals.listen()
        child = _start(request, reply)
        try:
            _follow(child, signals)
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)
            _follow(child, signals)  # It stops its servers first. A second Ctrl-C ends this wait.
            raise
        finally:
            children.stop([child], grace_seconds=0)
            assert child.stdout
            child.stdout.close()
        reply.seek(0)
        pickled = reply.read()
    if not pickled:
        if signals.received:
            raise RunStopped("A signal stopped the run before it had begun to train.")
        hint = " Linux kills a process in this way when memory runs out." if child.returncode == -signal.SIGKILL else ""
        raise RuntimeError(f"The run's process ended with status {child.returncode}.{hint}")
    outcome = pickle.loads(pickled)
    if isinstance(outcome, Failure):
        outcome.throw()
    return outcome


def _pickled_request(source: ConfigSource, overrides: Mapping[str, Any]) -> bytes:
    """Pickle the run as a function to call. If the user's modules cannot be copied, the child imports them itself."""
    request = partial(run_in_process, source, overrides)
    try:
        return dumps_by_value(request)
    except Unavailable as error:
        obstacle = error
    try:
        pickled = cloudpickle.dumps(request)
    except Exception as error:
        setting = _unpicklable_setting(overrides) or _unpicklable_setting(source) or "A setting"
        raise UserError(
            f"{setting} cannot be copied to the run's process: {error}. Create the object that it uses inside the "
            "function, or move the function to a file. Or pass separate_process=False."
        ) from None
    log.warning(
        f"The run's process imports your modules anew, because they cannot be copied ({obstacle}). It does not see "
        "variables that this program has set in them."
    )
    return pickled


def _unpicklable_setting(values: Any) -> str | None:
    """Return the dotted name of the first value that cannot be pickled, if `values` is a dictionary that has one."""
    if not isinstance(values, Mapping):
        return None
    for key, value in values.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            inner = _unpicklable_setting(value)
            return f"{key}.{inner}" if inner else str(key)
    return None


def _start(request: IO[bytes], reply: IO[bytes]) -> subprocess.Popen[bytes]:
    # Jupyter sets FORCE_COLOR, with which the child would take its pipe for a terminal.
    environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}
    return children.start(
        [sys.executable, "-P", "-u", "-c", PROGRAM, str(reply.fileno()), *map(str, sys.path)],
        env=environment,
        stdin=request,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[reply.fileno()],
    )


def _follow(child: subprocess.Popen[bytes], signals: StopSignals) -> None:
    """Copy the child's output to `sys.stdout`, where a notebook shows it, until the child has ended."""
    assert child.stdout
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    output = select.poll()
    output.register(child.stdout, select.POLLIN)
    was_told_to_stop = False
    while True:
        if signals.received and not was_told_to_stop:
            child.terminate()
            was_told_to_stop = True
        has_ended = child.poll() is not None  # A process that it has started may keep the pipe open.
        if not output.poll(1000 * POLL_SECONDS):
            if has_ended:
                return
        elif data := os.read(child.stdout.fileno(), 2**16):
            print(decoder.decode(data), end="", flush=True)
        else:
            child.wait()
            return


def serve(reply_descriptor: int) -> None:
    """Be the child: carry out the request that is on standard input, and write the outcome to this file."""
    os.set_inheritable(reply_descriptor, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A child of a background job would ignore it.
    children.guard_all()
    outcome: RunResult | Failure
    try:
        outcome = pickle.load(sys.stdin.buffer)()
    except BaseException as error:
        outcome = Failure.of(error)
    with os.fdopen(reply_descriptor, "wb") as reply:
        pickle.dump(outcome, reply)
    deadline = threading.Timer(EXIT_SECONDS, os._exit, [0])
    deadline.daemon = True
    deadline.start()
