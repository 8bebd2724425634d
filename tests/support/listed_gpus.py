"""Replaces the calls that pynvml makes to NVIDIA's driver, so that a test chooses the machine's GPUs."""

from types import SimpleNamespace
from typing import NamedTuple

import pynvml


class FakeGpu(NamedTuple):
    """A value of None is one that the driver does not report."""

    mebibytes: int | None = 46068
    name: str = "NVIDIA L40S"
    capability: tuple[int, int] | None = (8, 9)
    used_mebibytes: int = 0


def _reported(value, error=pynvml.NVML_ERROR_NOT_SUPPORTED):
    if value is None:
        raise pynvml.NVMLError(error)
    return value


def install_driver(monkeypatch, gpus, slices=None, version="580.65.06"):
    """GPU n has the UUID `GPU-nabc-def`, and is broken if it is None. `slices` holds MIG slices by their UUIDs."""
    devices = {f"GPU-{index}abc-def": gpu for index, gpu in enumerate(gpus)} | (slices or {})

    def find(uuid, error):
        _reported(devices.get(uuid), error)
        return uuid

    def memory(uuid):
        total = _reported(devices[uuid].mebibytes) * 2**20
        return SimpleNamespace(total=total, free=total - devices[uuid].used_mebibytes * 2**20)

    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: version,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda index: find(f"GPU-{index}abc-def", pynvml.NVML_ERROR_GPU_IS_LOST),
        "nvmlDeviceGetHandleByUUID": lambda uuid: find(uuid, pynvml.NVML_ERROR_NOT_FOUND),
        "nvmlDeviceGetUUID": lambda uuid: uuid,
        "nvmlDeviceGetName": lambda uuid: devices[uuid].name,
        "nvmlDeviceGetCudaComputeCapability": lambda uuid: _reported(devices[uuid].capability),
        "nvmlDeviceGetMemoryInfo": memory,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # So that it is restored even if the code under test sets it.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def break_driver(monkeypatch, error):
    """Make NVML fail to start, with one of its error codes."""
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: _reported(None, error))


def list_gpus(monkeypatch, *mebibytes):
    """Give the machine one visible GPU of each size."""
    install_driver(monkeypatch, [FakeGpu(size) for size in mebibytes])
