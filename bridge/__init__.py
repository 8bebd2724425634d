"""Sends numbered versions of a model's weights from a trainer to the clients that poll for them.

Each name is imported on first use, so that a small module such as `bridge.errors` does not load gRPC and NumPy.
"""

from typing import TYPE_CHECKING

from bridge.lazy_exports import lazy_exports

if TYPE_CHECKING:
    from bridge.transfer.client import WeightClient
    from bridge.transfer.service import serve_weights
    from bridge.transfer.store import WeightStore
    from bridge.versions import WEIGHTS_SEQ_NO

__all__ = ["WEIGHTS_SEQ_NO", "WeightClient", "WeightStore", "serve_weights"]

_MODULES = {
    "WEIGHTS_SEQ_NO": "bridge.versions",
    "WeightClient": "bridge.transfer.client",
    "WeightStore": "bridge.transfer.store",
    "serve_weights": "bridge.transfer.service",
}
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
