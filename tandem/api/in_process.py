"""Carries out a run in the process that asks for it."""

import signal
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bridge.errors import UserError
from bridge.redaction import redact_text
from rollout import plugins, workers
from rollout.rewards.functions import forget_rewards
from tandem.api.accelerators import check_gpus_can_be_divided
from tandem.api.outcomes import RunResult, RunStopped
from tandem.commands.run import plan_run
from tandem.commands.train import run_trainer
from tandem.inputs.python_settings import ConfigSource, config_from_python
from tandem.records.run_folder import RunFolder
from tandem.training.borrowed_process import borrowed_process

_running = threading.Lock()


def run_in_process(source: ConfigSource, overrides: Mapping[str, Any]) -> RunResult:
    """Train, and then leave this process as it was found."""
    with _only_run(), borrowed_process(), _raising_for_a_program():
        return _train(source, overrides)


def _train(source: ConfigSource, overrides: Mapping[str, Any]) -> RunResult:
    with config_from_python(source, overrides) as config:
        placement = plan_run(config)
        check_gpus_can_be_divided(placement)
        try:
            run_trainer(config, placement)
        finally:
            # The next run must see the edits to a plugin's file.
            workers.shut_down()
            plugins.forget_files()
            forget_rewards()
    run = RunFolder(config.run_dir)
    return RunResult(list(run.metrics), run.model)


@contextmanager
def _only_run() -> Iterator[None]:
    """Refuse a second run at once, since each would undo the other's changes to the process."""
    if not _running.acquire(blocking=False):
        raise UserError("A run is under way in this process. Wait for it to end, or pass separate_process=True.")
    try:
        yield
    finally:
        _running.release()


@contextmanager
def _raising_for_a_program() -> Iterator[None]:
    """Raise an exception in place of an exit. No exception that leaves the block shows a secret or holds weights."""
    try:
        yield
    except SystemExit as error:
        _clear_frames(error)
        if error.code == 128 + signal.SIGTERM:
            raise RunStopped("A signal stopped the run. The same call goes on from its last checkpoint.") from None
        raise RuntimeError(f"The run was ended by a call of sys.exit({error.code!r}).") from error
    except BaseException as error:
        _clear_frames(error)
        shown = "".join(traceback.format_exception(error))
        if not isinstance(error, Exception) or redact_text(shown) == shown:
            raise
        if isinstance(error, UserError):
            raise UserError(redact_text(str(error))) from None
        raise RuntimeError(redact_text(shown)) from None


def _clear_frames(error: BaseException | None) -> None:
    """Drop the local variables of the exception's frames. A notebook keeps its last exception, and so the weights."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
