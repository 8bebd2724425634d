"""Builds the trainer's model without an engine around it, and names its arrays as transformers does."""

import jax
import numpy as np

from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from tests.support.algorithm_formulas import by_tensor
from trainer_jax.engine.loading import load_weights
from trainer_jax.model.precision import Precision
from trainer_jax.model.transformer import Transformer
from trainer_jax.model.weights import EVERYTHING, Runtime
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange


def runtime_on(*shape, **options):
    """Compute in float32 on a mesh of this shape, by default one device."""
    mesh = arrange(MeshShape(*shape or (1, 1, 1, 1)), jax.devices())
    return Runtime(mesh, Precision("bfloat16", "float32"), **options)


def load_model(path, runtime=None):
    folder = ModelFolder(path)
    model = Transformer(read_architecture(folder.config), runtime or runtime_on(), EVERYTHING)
    load_weights(model.trained, folder)
    return model


def as_in_transformers(params, folder):
    """Rename and regroup flat arrays as transformers holds them: its experts are fused, and every block is `mlp`."""
    renamed = {}
    experts = {}
    for name, tensor in by_tensor(params, folder).items():
        block, is_expert, rest = name.replace("block_sparse_moe", "mlp").partition(".experts.")
        if is_expert and not rest[0].isdigit():  # gpt-oss's experts are stored fused.
            renamed[name] = tensor
        elif is_expert:
            projection = rest.split(".")[1]
            experts.setdefault(block, {}).setdefault(projection, []).append(tensor)
        elif not name.endswith(("e_score_correction_bias", "layer_scalar")):  # They are buffers.
            renamed[block] = tensor
    for block, projections in experts.items():
        gate, up, down = map(np.stack, projections.values())
        renamed[f"{block}.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        renamed[f"{block}.experts.down_proj"] = down
    return renamed
