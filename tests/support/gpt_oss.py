"""A small gpt-oss stored as the hub stores it, with its experts in MXFP4."""

import shutil

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from tests.support import models

KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
MXFP4 = {"modules_to_not_convert": KEPT, "quant_method": "mxfp4"}


def write_mxfp4(folder, plain):
    """Copy the model in `plain`, with random MXFP4 values in place of its experts' matrices."""
    shutil.copytree(plain, folder)
    random, weights = np.random.default_rng(0), models.weights_of(plain)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        weights[f"{name}_scales"] = random.integers(120, 124, (experts, outputs, inputs // 32), dtype=np.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    models.edit_config(folder, drop=["dtype"], quantization_config=MXFP4)
    return folder


def unpacked_by_transformers(folder):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
