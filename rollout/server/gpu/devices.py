"""Finds this machine's NVIDIA GPUs through NVML, which neither starts CUDA nor takes any GPU memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pynvml

from bridge.errors import UserError

# CUDA reads this value of CUDA_VISIBLE_DEVICES as it does a blank one. vLLM reads a blank one as "GPUs will come".
NO_GPUS = "-1"


class DriverError(Exception):
    """NVIDIA's driver does not answer."""


class NoDriver(DriverError):
    """NVIDIA's driver is not installed."""


class Gpu(NamedTuple):
    """A GPU or a MIG slice. A value that the driver does not report is None."""

    number: str
    """Its index on this machine, or a slice's UUID."""
    name: str
    driver: str
    """The driver's version."""
    capability: float | None = None
    memory: int | None = None
    """In bytes."""
    free: int | None = None
    """The bytes that no process holds."""


@contextmanager
def _nvml() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
        try:
            yield
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound as error:
        raise NoDriver(str(error)) from None
    except pynvml.NVMLError as error:
        raise DriverError(str(error)) from None


def gpus_are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES asks for the CPU."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen is not None and chosen.strip() in ("", NO_GPUS)


def present_gpus() -> list[str]:
    """Return the indices of all GPUs, whether or not they are visible. Without a working driver there are none."""
    with suppress(DriverError), _nvml():
        return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, by their names in CUDA_VISIBLE_DEVICES: indices or UUIDs."""
    present = present_gpus()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return [name for name in map(str.strip, chosen.split(",")) if name in present or name.startswith(("GPU-", "MIG-"))]


def select_gpus(indices: Sequence[int], gpus: Sequence[str] | None = None) -> list[str]:
    """Return the GPUs at these positions in `gpus`, which by default are the visible ones."""
    gpus = visible_gpus() if gpus is None else gpus
    if max(indices) >= len(gpus) or len(set(indices)) < len(indices):
        raise UserError(f"devices = {list(indices)} must name different GPUs among the {len(gpus)} that are visible.")
    return [gpus[index] for index in indices]


def describe_gpus(gpus: Sequence[str]) -> list[Gpu]:
    """Ask the driver about each of these GPUs. Raises `DriverError` if it does not answer, even for an empty list."""
    with _nvml():
        return [_describe(gpu) for gpu in gpus]


def _describe(gpu: str) -> Gpu:
    driver = pynvml.nvmlSystemGetDriverVersion()
    number, device = _find(gpu)
    if device is None:
        return Gpu(number, "unknown GPU", driver)
    capability = None
    with suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
        capability = float(f"{major}.{minor}")
    try:
        reported = pynvml.nvmlDeviceGetMemoryInfo(device)
        memory, free = reported.total, reported.free
    except pynvml.NVMLError:  # A GPU that reports no memory of its own uses the host's.
        memory, free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), None
    return Gpu(number, pynvml.nvmlDeviceGetName(device), driver, capability, memory, free)


def _find(gpu: str) -> tuple[str, Any]:
    """Return the GPU's number and its NVML handle, which is None if there is no such GPU."""
    if gpu.startswith("MIG-"):
        with suppress(pynvml.NVMLError):
            return gpu, pynvml.nvmlDeviceGetHandleByUUID(gpu)
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # One broken GPU must not hide the others.
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            if gpu == str(index) or pynvml.nvmlDeviceGetUUID(device).startswith(gpu):  # CUDA accepts a UUID's start.
                return str(index), device
    return gpu, None


def least_memory(gpus: Sequence[str] | None = None) -> int:
    """Return the memory in bytes of the smallest of `gpus`, which by default are the visible ones."""
    sizes = []
    for gpu in describe_gpus(visible_gpus() if gpus is None else gpus):
        if gpu.memory is None:
            raise UserError(f"CUDA_VISIBLE_DEVICES names {gpu.number}, which NVIDIA's driver cannot find.")
        sizes.append(gpu.memory)
    return min(sizes)
