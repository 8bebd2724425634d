"""A vLLM platform that runs the CUDA wheel on a machine without an accelerator."""

import os

from bridge.heap import collect_rarely


def detect() -> str | None:
    """Name our platform, unless vLLM has one of its own for this machine."""
    from vllm.platforms import builtin_platform_plugins

    # A plugin outranks every built-in platform, so it has to yield by itself.
    # The built-in detectors cover the accelerators and the CPU build.
    if any(found() for found in builtin_platform_plugins.values()):
        return None
    # vLLM reads a blank value as "a GPU will appear later" and keeps its Triton kernels on.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    collect_rarely()  # This is the first of Tandem that an engine's process runs.
    return "rollout.server.cpu.platform.TorchCpuPlatform"
