"""The `tandem` command and its Python API: `run` trains from a config, and `Trainer` serves a loop of your own.

Each name is imported on first use, so that importing this package takes no time.
"""

from typing import TYPE_CHECKING

from bridge.lazy_exports import lazy_exports

if TYPE_CHECKING:
    from bridge.errors import UserError
    from tandem.api.outcomes import RunResult, RunStopped
    from tandem.api.run import run
    from tandem.own_loop.trainer import Trainer

__all__ = ["RunResult", "RunStopped", "Trainer", "UserError", "run"]

_MODULES = {
    "RunResult": "tandem.api.outcomes",
    "RunStopped": "tandem.api.outcomes",
    "Trainer": "tandem.own_loop.trainer",
    "UserError": "bridge.errors",
    "run": "tandem.api.run",
}
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
