"""Finds JAX's devices and checks the attention kernel on them. `tandem doctor` runs this in a process of its own.

python -m trainer_jax.kernels.probe MODEL RESULT.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax

from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from trainer_jax.kernels.attention import Kernel
from trainer_jax.kernels.selection import AttentionTrial, choose_attention
from trainer_jax.kernels.tiled import TILED
from trainer_jax.parallel.mesh import MeshShape


def probe(folder: Path) -> dict[str, Any]:
    """Choose a kernel as the trainer would, by default and in float32. The reason for each rejection is logged."""
    model = read_architecture(ModelFolder(folder).config)
    device = jax.devices()[0]

    def chosen(dtype: str) -> Kernel | None:
        kernel = choose_attention(AttentionTrial.of(model, MeshShape(1, 1, 1, 1), dtype)).kernel
        return None if kernel is TILED else kernel  # A CPU's attention is not checked.

    kernel = chosen("bfloat16")
    float32_kernel = chosen("float32") if kernel else None
    return {
        "platform": device.platform,
        "devices": f"{jax.device_count()} x {device.device_kind}",
        "kernel": kernel.name if kernel else None,
        "float32_kernel": float32_kernel.name if float32_kernel else None,
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(probe(Path(sys.argv[1]))))
