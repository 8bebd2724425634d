"""vLLM's NIXL connector, with the few changes that Tandem's servers need. vLLM's processes import this by name."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPullConnector

log = logging.getLogger(__name__)

# The longest sleep of NIXL's progress thread, which any traffic ends at once.
PROGRESS_SLEEP_MICROSECONDS = 100_000


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _agent_that_sleeps(create: Callable[[str, Any], Any], name: str, config: Any) -> Any:
    config.pthrDelay = PROGRESS_SLEEP_MICROSECONDS  # NIXL's Python API sets 0, so an idle server takes a whole core.
    return create(name, config)


def _read_or_fail(worker: Any, read: Callable[[str, Any], None], request_id: str, metadata: Any) -> None:
    """Start a transfer. If the other server's blocks do not fit ours, fail that load and not the whole engine."""
    try:
        read(request_id, metadata)
    except Exception:
        log.exception("Cannot load the cache of request %s.", request_id)
        worker._handle_failed_transfer(request_id, None, worker._recv_failures)


class NixlConnector(NixlPullConnector):
    """It keeps vLLM's name, by which vLLM's checks of a config know it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        from vllm.distributed.nixl_utils import NixlWrapper  # noqa: F401  # It sets UCX's variables before NIXL loads.

        # On, NIXL exports its timings. Off, it refuses them to vLLM, which fails the load. Unset, they stay in memory.
        os.environ.pop("NIXL_TELEMETRY_ENABLE", None)
        bindings = import_module("nixl._bindings")
        with _replaced(bindings, "nixlAgent", partial(_agent_that_sleeps, bindings.nixlAgent)):
            super().__init__(vllm_config, role, kv_cache_config)
        if worker := self.connector_worker:
            worker._read_blocks_for_req = partial(_read_or_fail, worker, worker._read_blocks_for_req)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        # vLLM pairs only engines whose models have the same path, but ours may each have a copy of their own.
        with _replaced(self._vllm_config.model_config, "model", "policy"):
            super().register_kv_caches(kv_caches)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """Start the listener for handshakes on a free port. Each cache names that port to its decode server."""
        scheduler = self.connector_scheduler
        if scheduler._nixl_handshake_listener_t is None:
            with socket.create_server((scheduler.side_channel_host, 0)) as probe:
                scheduler.side_channel_port = probe.getsockname()[1]
        super().set_xfer_handshake_metadata_pp_aware(metadata)
