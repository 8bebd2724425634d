"""Finds this machine's NVIDIA GPUs without taking any of their memory."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from bridge.errors import UserError


def present_gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def visible_gpus() -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES would name it."""
    present = present_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return [name for name in map(str.strip, chosen.split(",")) if name in present or name.startswith(("GPU-", "MIG-"))]


def select_gpus(indices: Sequence[int], gpus: Sequence[str] | None = None) -> list[str]:
    gpus = visible_gpus() if gpus is None else gpus
    if max(indices) >= len(gpus) or len(set(indices)) < len(indices):
        raise UserError(f"devices = {list(indices)} must name different GPUs among the {len(gpus)} that are visible.")
    return [gpus[index] for index in indices]


def least_memory() -> int:
    """In bytes, of this machine's smallest GPU."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return min(map(int, subprocess.check_output(query).split())) * 2**20
