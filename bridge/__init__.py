"""Carries numbered versions of a model's weights from a trainer to whoever polls for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bridge.client import WeightClient
    from bridge.service import serve_weights
    from bridge.store import WeightStore
    from bridge.versions import WEIGHTS_SEQ_NO

__all__ = ["WEIGHTS_SEQ_NO", "WeightClient", "WeightStore", "serve_weights"]
_MODULES = {"WEIGHTS_SEQ_NO": "versions", "WeightClient": "client", "WeightStore": "store", "serve_weights": "service"}


def __getattr__(name: str) -> Any:
    """Imports at first use, so that the training step, which needs `bridge.names`, runs with JAX's packages alone."""
    if name not in _MODULES:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    return getattr(import_module(f"bridge.{_MODULES[name]}"), name)
