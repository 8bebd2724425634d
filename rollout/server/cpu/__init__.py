"""A vLLM platform that runs the CUDA wheel on a CPU."""

import os

from bridge.process_memory import collect_garbage_rarely
from rollout.server.gpu.devices import NO_GPUS


def detect() -> str | None:
    """Return our platform's class name, or None if vLLM has its own for the devices that this process may use."""
    from vllm.platforms import builtin_platform_plugins

    detectors = dict(builtin_platform_plugins)  # For the accelerators, and for vLLM's CPU build.
    # CUDA's detector asks the driver, which also counts hidden GPUs. A blank variable is left to vLLM, because Ray
    # sets one in processes that get their GPUs later. `tandem serve` turns it into NO_GPUS.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == NO_GPUS:
        del detectors["cuda"]
    # vLLM prefers a plugin to every built-in platform, so the plugin itself must decline.
    if any(found() for found in detectors.values()):
        return None
    # vLLM reads a blank value as "a GPU will appear later" and keeps its Triton kernels on.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    # torch then asks for huge pages. With small ones, each step stalls on the first use of its pages of the KV cache.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    collect_garbage_rarely()  # This is the first Tandem code that an engine's process runs.
    return "rollout.server.cpu.platform.TorchCpuPlatform"
