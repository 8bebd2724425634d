"""Joins the trainer's processes, one on each host, and passes values between them.

`gather` and the `share` functions are collectives: every process must call them, in the same order.
"""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from bridge.errors import UserError
from bridge.net.rpc import split_address
from trainer_jax.settings import HostSettings

LEAST_BYTES = 4096
# Shared bytes pass through device memory in pieces of this size. It is a power of two.
PIECE_BYTES = 2**23


def join(settings: HostSettings) -> int:
    """Connect to the other processes, and return this one's index. Call it before anything else uses JAX."""
    jax.config.update("jax_enable_preemption_service", False)  # That service would take SIGTERM for itself.
    # Hosts reach one program through different Python calls. If it records them, it differs between the hosts, and with
    # JAX 0.12 their collectives then wait for each other for ever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    options: dict[str, Any] = {}
    if not settings.detect:
        address = str(settings.coordinator)
        options = {
            "coordinator_address": address,
            "num_processes": settings.count,
            "process_id": settings.index,
            "cluster_detection_method": "deactivate",
        }
        if split_address(address)[0] in ("127.0.0.1", "localhost"):  # By default JAX listens on every interface.
            options["coordinator_bind_address"] = address
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The trainer's processes could not connect. Check trainer.hosts. {error}") from None
    gather(None)  # The first collective opens connections, and would time out while process 0 reads its tasks.
    return jax.process_index()


def leave() -> None:
    """Disconnect. This waits until the other processes do the same, or exit."""
    jax.distributed.shutdown()


def several() -> bool:
    """Return whether the trainer has more than one process."""
    return jax.process_count() > 1


def index() -> int:
    return jax.process_index()


def _padded(data: bytes | bytearray, length: int) -> np.ndarray:
    """Pad with spaces to a power of two of at least `length`, so that few programs are compiled."""
    return np.frombuffer(data.ljust(max(LEAST_BYTES, 1 << (length - 1).bit_length())), np.uint8)


def gather(value: Any) -> list[Any]:
    """Return every process's `value`, which must be small and have a JSON form."""
    if not several():
        return [value]
    data = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(_padded(data, longest))]


def share(value: Any, sender: int = 0) -> Any:
    """Return the `value` of process `sender`, which must have a JSON form, on every process."""
    if not several():
        return value
    return json.loads(share_bytes(json.dumps(value).encode(), sender))


def share_bytes(data: bytes | bytearray, sender: int = 0) -> bytes | bytearray:
    """Return the `data` of process `sender`, which may have any size, on every process."""
    is_sender = index() == sender
    # JAX has no 64-bit integers by default, so the length travels as two numbers.
    high, low = multihost_utils.broadcast_one_to_all(np.array(divmod(len(data), 2**30), np.int32), is_sender)
    length = int(high) * 2**30 + int(low)
    source = data if is_sender else b""
    received = bytearray()
    for start in range(0, length, PIECE_BYTES):
        piece = _padded(source[start : start + PIECE_BYTES], min(length, PIECE_BYTES))
        # The broadcast is a sum, which would widen each byte to four. So it gets 32-bit words.
        arrived = multihost_utils.broadcast_one_to_all(piece.view(np.uint32), is_sender)
        if not is_sender:  # A step's micro-batches can take gigabytes, so the sender keeps no second copy.
            received += arrived.tobytes()
    del received[length:]
    return data if is_sender else received
