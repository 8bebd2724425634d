"""Tandem's training step for a model's shape alone. It needs only jax, flax, optax and numpy."""

from collections import namedtuple
from functools import partial

import jax
import numpy as np

from benchmarks.workloads import CLIP, episodes
from bridge.families import FAMILIES
from bridge.names import parameter_table
from trainer_jax import losses
from trainer_jax.decoder import Decoder
from trainer_jax.learner import Learner
from trainer_jax.memory import Budget, state_bytes
from trainer_jax.mesh import MeshShape
from trainer_jax.packing import Item
from trainer_jax.precision import Precision

# The defaults of the real settings, whose classes need pydantic. A test compares them.
TRAINER = {
    "learning_rate": 1e-6,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "tokens_per_microbatch": None,
    "remat": "auto",
    "freeze_router": False,
    "offload_optimizer": False,
}
GRPO = {
    "advantage": "standardised",
    "clip_low": CLIP,
    "clip_high": CLIP,
    "correction": "none",
    "kl_weight": 0.0,
    "entropy_weight": 0.0,
}
EXPERTS = {"scoring": "softmax", "biased": False, "groups": 1, "groups_kept": 1, "scale": 1, "shared": 0}
EXPERTS |= {"block": "mlp", "projections": ("gate_proj", "up_proj", "down_proj")}


def _frozen(**fields):
    return namedtuple("Fields", fields)(**fields)


ALGORITHM, NO_LORA = _frozen(**GRPO), _frozen(rank=0)


def architecture(config: dict):
    turned = {"partial_rotary_factor": 1, "interleaved": False}
    rope = _frozen(rope_type="default", rope_theta=config["rope_theta"], factor=1, **turned)
    features = dict.fromkeys(["qkv_bias", "output_bias", "mlp_bias", "qk_norm", "output_norms", "fused_mlp"], False)
    family = FAMILIES[config["model_type"]]
    features |= {"experts": None} | family.features(family.defaults | config)
    if experts := features["experts"]:
        features["experts"] = _frozen(**EXPERTS | experts | {"layers": tuple(experts["layers"])})
    return _frozen(**config, **features, rope=rope, rms_norm_eps=1e-6)


def items(groups, vocabulary: int) -> list[Item]:
    made = []
    for prompt, response, columns in episodes(groups, vocabulary):
        columns |= {"mask": 1, "sampled": 1}
        made.append(Item(prompt + response, {name: np.full(len(response), value) for name, value in columns.items()}))
    return made


def assemble(model, mesh, platform: str, kernel, capacity: int, **changes) -> tuple[Learner, Budget]:
    """As `Trainer` does, but with no weights yet."""
    settings, shape = _frozen(**TRAINER | changes), MeshShape(**mesh.shape)
    state = state_bytes(model, shape, settings, ALGORITHM, NO_LORA)
    budget = Budget(model, shape, settings, capacity - sum(state.values()), platform, kernel is not None)
    precision = Precision("bfloat16", "float32" if platform == "cpu" else "bfloat16")

    def score(params, frozen, batch):
        decoder = Decoder(params, frozen, model, precision, mesh, budget.remat, kernel=kernel, platform=platform)
        return decoder.log_probs(batch, 1.0)

    terms = partial(losses.policy_terms, losses.clip, ALGORITHM)
    return Learner(parameter_table(model), {}, score, terms, mesh, settings, budget), budget


def randomise(learner: Learner) -> None:
    for number, (name, like) in enumerate(learner.layout.items()):
        values = 0.02 * jax.random.normal(jax.random.key(number), like.shape) + ("norm" in name)
        learner.params[name] = jax.device_put(values, like.sharding)
    learner.optimizer.start()
