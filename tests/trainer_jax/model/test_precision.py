"""Which dtype the step sums, exchanges and multiplies in."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.layer_kind import Norm
from trainer_jax.engine.engine import Engine
from trainer_jax.engine.gradient import Loss
from trainer_jax.engine.memory import GIB, Budget
from trainer_jax.model import head
from trainer_jax.model.linear import Linear, RMSNorm
from trainer_jax.model.precision import Precision
from trainer_jax.model.staged import StagedModel
from trainer_jax.model.weights import EVERYTHING, Runtime
from trainer_jax.packing import Item, pack
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange, batch_rows, sharding
from trainer_jax.settings import TrainerSettings

WIDTH = 24  # No weight has an axis of this length, so it tells activations apart.


def in_bfloat16(array):
    return np.asarray(jnp.asarray(array, "bfloat16"))


def test_gradients_of_a_norm_a_bias_and_a_matrix_are_float32_sums_over_many_bfloat16_tokens():
    random = np.random.default_rng(0)
    # The norm leaves a vector of signs as it is, so only the sums can err.
    x, given = in_bfloat16(random.choice([-1, 1], (4, 4096, 8))), in_bfloat16(1 + random.normal(size=(4, 4096, 8)))
    shapes = {"norm.weight": 8, "linear.bias": 8, "linear.weight": (8, 8)}
    params = {name: in_bfloat16(random.normal(size=shape)).astype("float32") for name, shape in shapes.items()}

    def layers(params):
        return RMSNorm(params, "norm", Norm(0))(x), Linear(params, "linear")(x)

    outputs, backward = jax.vjp(layers, params)
    [found], x, given = backward((given, given)), x.astype(float), given.astype(float)
    expected = {
        "norm.weight": (given * x).sum((0, 1)),
        "linear.bias": given.sum((0, 1)),
        "linear.weight": np.einsum("rto,rti->oi", given, x),
    }
    assert [each.dtype for each in outputs] == ["bfloat16"] * 2
    for name, exact in expected.items():  # One rounding to bfloat16 would be off by about 1e-3.
        assert np.linalg.norm(found[name] - exact) < 1e-5 * np.linalg.norm(exact), name


def lowered_step(folder, shape, precision):
    """Lower the gradient's program as a GPU's trainer would trace it, on CPU devices."""
    architecture = read_architecture(ModelFolder(folder).config)
    mesh = arrange(shape, jax.devices())
    model = StagedModel(architecture, Runtime(mesh, precision, "gpu"), EVERYTHING)
    budget = Budget(architecture, shape, TrainerSettings(), GIB, "gpu", False, precision.compute)
    item = Item([1, 2, 3], {"mask": np.ones(2), "weight": np.ones(2)})
    routing = architecture.num_hidden_layers, architecture.experts.per_token
    [(batch, _)] = pack([item], batch_rows(mesh), WIDTH, item.columns, routing=routing)
    batch = jax.device_put(batch, sharding(mesh, "batch", "tokens"))
    return Engine(model, budget).trace_gradient(Loss(lambda scores, columns: {"loss": scores[0]}), batch).lower()


@pytest.mark.slow
def test_devices_gather_weights_in_bfloat16_and_reduce_their_gradients_in_float32(tiny, tmp_path, monkeypatch):
    step = lowered_step(tiny("qwen3-moe"), MeshShape(2, 2, 1, 1), Precision("bfloat16", "bfloat16"))
    # Read the program just after partitioning, since a CPU's compiler goes on to widen every bfloat16.
    monkeypatch.setattr("jax._src.compilation_cache.is_cache_used", lambda backend: False)
    step.compile({"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partitioning"})
    [program] = (file.read_text() for file in tmp_path.glob("*after_spmd-partitioning*.txt"))
    found = re.findall(r"= (b?f\d+)\[([\d,]+)\]\S* (all-gather|all-reduce|reduce-scatter)\(", program)
    of_weights = {(kind, dtype) for dtype, shape, kind in found if str(WIDTH) not in shape.split(",")}
    assert of_weights == {("all-gather", "bf16"), ("all-reduce", "f32"), ("reduce-scatter", "f32")}


@pytest.mark.parametrize(
    ("backend", "published", "compute"),
    [("cpu", "bfloat16", "float32"), ("gpu", "bfloat16", "bfloat16"), ("gpu", "float32", "float32")],
)
def test_an_accelerator_computes_in_the_published_dtype(monkeypatch, backend, published, compute):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert Precision.for_backend(published) == Precision(published, compute)


def test_every_product_of_a_float32_step_on_an_accelerator_is_true_float32(tiny):
    program = lowered_step(tiny("qwen3-moe"), MeshShape(1, 1, 1, 1), Precision("float32", "float32")).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 20
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
    assert "bf16" not in program


def test_the_heads_gradient_travels_in_bfloat16_and_is_summed_in_float32():
    random = np.random.default_rng(0)
    matrix, hidden = random.normal(size=(32, 16)).astype("float32"), in_bfloat16(random.normal(size=(8, 12, 16)))
    targets = random.integers(32, size=(8, 12))

    def gradient_on(shape):
        scoring = head.Scoring(arrange(shape, jax.devices()), 1.0, False)

        def loss(matrix, hidden, targets):
            return head.log_probs(scoring, matrix, hidden, targets, targets >= 0)[0].sum()

        return jax.jit(jax.grad(loss))

    of_each_row = gradient_on(MeshShape(1, 1, 1, 1))
    terms = [of_each_row(matrix, hidden[row : row + 1], targets[row : row + 1]) for row in range(8)]
    expected = in_bfloat16(terms).astype(float).sum(0)
    sharded = gradient_on(MeshShape(2, 4, 1, 1))
    # Without the rounding, or with a sum in bfloat16, it would be off by about 1e-3.
    assert np.linalg.norm(sharded(matrix, hidden, targets) - expected) < 1e-4 * np.linalg.norm(expected)
    [exchange] = re.findall(r"all_to_all.*", sharded.lower(matrix, hidden, targets).as_text())
    assert "bf16" in exchange
