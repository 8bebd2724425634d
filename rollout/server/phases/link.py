"""Decides where the link between prefill and decode servers listens, and who can use it. This needs no vLLM."""

import hashlib
import json
import os
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bridge.errors import UserError
from rollout.server.settings import EngineSettings
from rollout.v1 import rollout_pb2 as wire

LOOPBACK = "127.0.0.1"
PHASES = {None: wire.PHASE_UNSPECIFIED, "prefill": wire.PHASE_PREFILL, "decode": wire.PHASE_DECODE}


def link_of(settings: EngineSettings) -> str:
    """Return a name that two servers share only if one can reach the other, and use its cache.

    vLLM itself compares the shape and the dtype of their caches when they first connect.
    """
    if not settings.phase:
        return ""
    network = "any" if settings.kv_host else _loopback_identity()
    arithmetic = [settings.quantization, settings.engine_args.get("quantization")]
    return hashlib.sha256(json.dumps([network, arithmetic]).encode()).hexdigest()[:16]


def _loopback_identity() -> str:
    """Name this process's loopback interface. Every machine has its own, and so does every network namespace."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/net").readlink())


def link_environment(settings: EngineSettings) -> dict[str, str]:
    """Return the environment variables that keep NIXL to loopback and `kv_host`. By default UCX listens everywhere."""
    if find_spec("nixl") is None:
        raise UserError(f'phase = "{settings.phase}" needs NIXL. Install Tandem with its `nixl` extra.')
    devices = "lo"
    if settings.kv_host:
        # UCX finds no route to another interface of the same machine, so such a pair needs loopback.
        devices = ",".join(sorted({_interface_with(settings.kv_host), "lo"}))
        chosen = os.environ.get("UCX_NET_DEVICES", "")  # The user may have chosen an RDMA device.
        if chosen not in ("", "all"):
            devices = chosen
    return {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": settings.kv_host or LOOPBACK,
        "UCX_NET_DEVICES": devices,
        "VLLM_SSM_CONV_STATE_LAYOUT": "DS",  # NIXL can move a recurrent layer's state only in this layout.
    }


def _interface_with(host: str) -> str:
    """Return the interface on which UCX would listen at `host`. It always takes an interface's first address."""
    import psutil  # vLLM depends on it.

    for name, addresses in psutil.net_if_addrs().items():
        hosts = [each.address for each in addresses if each.family == socket.AF_INET]
        if host in hosts:
            if host != hosts[0]:
                raise UserError(
                    f"kv_host = {host!r} is not the first address of {name}, so the link would also listen on "
                    f"{hosts[0]}. Give an interface's first address."
                )
            state = psutil.net_if_stats().get(name)  # An alias, such as eth0:1, has none.
            if state and not state.isup:  # UCX would pass over it, and vLLM would fail with NIXL_ERR_BACKEND.
                raise UserError(f"kv_host = {host!r} is on {name}, which is down or has no carrier.")
            return str(name)
    raise UserError(f"kv_host = {host!r} is not an address of this machine.")


def link_arguments(settings: EngineSettings) -> dict[str, Any]:
    """Return the arguments of vLLM's `KVTransferConfig`."""
    return {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": "rollout.server.phases.connector",
        "kv_role": "kv_producer" if settings.phase == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "fail",  # The requests that follow a failed load compute the prompt.
    }
