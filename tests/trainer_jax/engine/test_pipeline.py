"""A pipeline is compared with one device, which other tests compare with transformers."""

import threading
from functools import cache

import jax
import numpy as np
import pytest

from bridge.checkpoint.format import Checkpoint, Info
from bridge.checkpoint.lazy_arrays import OPEN_LAZILY
from bridge.checkpoint.saver import Saver
from bridge.errors import UserError
from bridge.hf.fp8 import quantized_parameters
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.models.architecture import read_architecture
from tests.support import models
from tests.support.algorithm_formulas import assert_same
from tests.support.gradients import joined, policy_gradient, take_gradient
from tests.support.published import own_weights
from tests.support.tiers import repeat
from trainer_jax.engine.gradient import Loss
from trainer_jax.engine.stage import EarlyStage
from trainer_jax.packing import Item, Microbatch
from trainer_jax.rl.step_items import scored_samples

pytestmark = pytest.mark.slow

NORMALISATIONS = ["episodes", "tokens", "constant"]
TWO, FOUR = {"pipeline": 2, "fsdp": 1}, {"pipeline": 4, "fsdp": 1}
# The samples then make several micro-batches, all of one width.
ROWS = {"tokens_per_microbatch": 96}
TRAINING = ROWS | {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.1}
LOG_PROBS = Loss(lambda scores, columns: {"loss": scores[0]})


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model of five layers, whose embedding is tied to its head."""
    folder = tmp_path_factory.mktemp("deep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models.SIZES, "num_hidden_layers", 5)
        return models.write_model(folder)


@pytest.fixture(scope="module")
def samples(make_samples):
    return make_samples()


@pytest.fixture(scope="module")
def trainer_on(make_trainer, deep):
    """Gives trainers for gradients only, so that their weights stay as loaded."""
    return cache(lambda **mesh: make_trainer(deep, mesh=mesh, **ROWS))


def assert_same_totals(ours, theirs):
    assert_same(ours.gradient, theirs.gradient)
    assert ours.sums.keys() == theirs.sums.keys()
    for name, total in theirs.sums.items():
        np.testing.assert_allclose(ours.sums[name], total, rtol=1e-4, atol=1e-5, err_msg=name)


def items(count, length=8):
    return [Item([1] + [token] * length, {"mask": np.ones(length)}) for token in range(count)]


@pytest.mark.parametrize(
    "mesh",
    [
        repeat(TWO),
        FOUR,
        repeat(TWO | {"tensor": 2, "context": 2}),
        repeat(FOUR | {"tensor": 2}),
        repeat(FOUR | {"context": 2}),
        repeat({"pipeline": 2, "data": 2, "fsdp": 2}),
    ],
    ids=str,
)
def test_the_gradient_is_one_devices_under_each_normalisation(trainer_on, samples, monkeypatch, mesh):
    trainers = trainer_on(**mesh), trainer_on(fsdp=1)
    losses = set()
    for normalisation in NORMALISATIONS:
        for trainer in trainers:
            algorithm = trainer._algorithm.model_copy(update={"normalisation": normalisation})
            monkeypatch.setattr(trainer, "_algorithm", algorithm)
        ours, theirs = (policy_gradient(trainer, samples) for trainer in trainers)
        assert_same_totals(ours, theirs)
        losses.add(ours.sums["loss"])
    assert len(losses) == len(NORMALISATIONS)


def test_passes_of_no_one_and_many_micro_batches_add_up(trainer_on, samples):
    gradients = []
    for trainer in trainer_on(**FOUR), trainer_on(fsdp=1):
        prepared = trainer.prepare(scored_samples(samples))
        for some in [], prepared[-1:], prepared * 3:
            trainer.add_policy_gradient(some)
        gradients.append(take_gradient(trainer.policy))
    assert_same(*gradients)


def test_a_stage_holds_only_its_own_layers_state(trainer_on, samples):
    trainer = trainer_on(**FOUR)
    policy, devices = trainer.policy, jax.devices()[:4]
    trainer.add_policy_gradient(trainer.prepare(scored_samples(samples)))
    gradient, _ = policy._take_gradient()

    def values_by_device(*trees):
        shards = [shard for array in jax.tree.leaves(trees) for shard in array.addressable_shards]
        return [sum(shard.data.size for shard in shards if shard.device == device) for device in devices]

    layer, embedding, norm = 128 * (2 * 128 + 2 * 64 + 3 * 96 + 2), 64 * 128, 128
    expected = [layer + embedding, layer, 2 * layer, layer + norm]
    for tree in dict(policy.params), gradient, policy.optimizer.state["mu"], policy.optimizer.state["nu"]:
        assert values_by_device(tree) == expected
    assert values_by_device(dict(policy.model.copies)) == [0, 0, 0, embedding]


def test_a_stage_has_one_more_micro_batch_in_flight_than_there_are_stages_after_it(trainer_on, samples, monkeypatch):
    trainer = trainer_on(**FOUR)
    orders = [[], [], []]

    def noting(program, order, letter):
        return lambda *inputs: order.append(letter) or program(*inputs)

    for stage, order in zip(trainer.policy._pipeline._stages, orders, strict=False):
        monkeypatch.setattr(stage, "_forward", noting(stage._forward, order, "F"))
        monkeypatch.setattr(stage, "_backward", noting(stage._backward, order, "B"))
    policy_gradient(trainer, samples * 2)
    count = orders[0].count("F")
    assert count > 4
    assert ["".join(order) for order in orders] == ["F" * n + "FB" * (count - n) + "B" * n for n in (3, 2, 1)]


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_in_one_stage_stops_the_others_and_the_next_pass_is_right(trainer_on, samples, monkeypatch, failing):
    trainer = trainer_on(**FOUR)

    def run_out_of_memory(*_):
        raise ValueError("RESOURCE_EXHAUSTED")

    with monkeypatch.context() as patch:
        patch.setattr(trainer.policy._pipeline._stages[failing], "_backward", run_out_of_memory)
        with pytest.raises(UserError, match="ran out of memory"):
            policy_gradient(trainer, samples)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("stage")]
    assert_same_totals(policy_gradient(trainer, samples), policy_gradient(trainer_on(fsdp=1), samples))


@pytest.mark.matrix
@pytest.mark.parametrize("remat", ["full", "matmuls"])
def test_the_two_passes_repeat_no_product_and_save_no_weights(make_trainer, remat):
    """The first stage has dense and sparse layers, so its scans take slices of the stacked weights."""
    trainer = make_trainer("qwen3-moe-periodic", mesh=TWO, remat=remat, tokens_per_microbatch=8)
    stage = trainer.policy._pipeline._stages[0]
    assert isinstance(stage, EarlyStage)
    [(packed, *_), _] = trainer.policy._pack(items(1), ["mask"])
    inputs = stage._receive(Microbatch(*packed), None)
    output, saved = stage._forward(*stage._states, *inputs)
    matrices = {like.shape[-2:] for like in stage.model.trained.layout.values() if like.ndim > 2} - {(8, 32)}
    assert not [array.shape for array in jax.tree.leaves(saved) if array.shape[-2:] in matrices]

    def in_one_program(trained, frozen, d_output):
        output, pullback = jax.vjp(lambda trained: stage._run_layers(trained, frozen, *inputs), trained)
        return output, pullback(d_output)

    def products(program, *arguments):
        return program.lower(*stage._states, *arguments).as_text().count("stablehlo.dot_general")

    in_two = products(stage._forward, *inputs) + products(stage._backward, stage.zeros(), output, saved, *inputs)
    assert in_two == products(jax.jit(in_one_program), output)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("variant", "algorithm", "mesh"),
    [
        ("qwen3-moe", {"balance_weight": 0.5}, {"pipeline": 3, "fsdp": 1, "expert": 2}),
        ("qwen3.5-text", {}, TWO),
        ("gemma4-shared-kv", {}, {"pipeline": 3, "fsdp": 1}),
    ],
)
def test_mixed_kinds_of_layer_have_one_devices_gradient(make_trainer, samples, variant, algorithm, mesh):
    algorithm = {"name": "grpo"} | algorithm
    ours, theirs = (make_trainer(variant, algorithm, mesh=each, **ROWS) for each in (mesh, {"fsdp": 1}))
    assert_same_totals(policy_gradient(ours, samples), policy_gradient(theirs, samples))


@pytest.mark.matrix
def test_a_multi_token_layer_has_one_devices_gradient(make_trainer, with_multi_token, samples):
    algorithm = {"name": "grpo", "mtp_weight": 0.3}
    ours, theirs = (make_trainer(with_multi_token("mimo"), algorithm, mesh=each, **ROWS) for each in (TWO, {"fsdp": 1}))
    assert_same_totals(policy_gradient(ours, samples), policy_gradient(theirs, samples))


def weights_of(engine):
    return joined(engine.params, engine.params)


def save(trainer, folder, model, step=1):
    saver, info = Saver(folder, 2), Info(step=step, dtypes=ModelFolder(model).source_dtypes())
    policy, *others = trainer.trained_engines
    policy.save(saver, info, read_companions(model), also=others)
    return saver


def stored(checkpoint):
    stores = {name: checkpoint.restore(name, type_handler_registry=OPEN_LAZILY) for name in ("params", "optimizer")}
    return jax.tree.map(lambda store: store.read().result(), stores)


def test_steps_checkpoints_and_versions_are_those_of_one_device(make_trainer, deep, samples, tmp_path):
    staged, single = (make_trainer(deep, mesh=mesh, **TRAINING) for mesh in (FOUR, {"fsdp": 1}))
    first, second, published = {}, {}, {}
    for name, trainer in {"staged": staged, "single": single}.items():
        first[name] = trainer.step(samples)
        published[name] = own_weights(trainer.policy, "bfloat16")
        saver = save(trainer, tmp_path / name, deep)
        second[name] = trainer.step(samples)  # It runs while the checkpoint is being written.
        saver.wait()
    assert first["staged"] == pytest.approx(first["single"], rel=1e-4, abs=1e-6)
    # A few updated weights round to another bfloat16 value.
    assert second["staged"] == pytest.approx(second["single"], rel=1e-2, abs=1e-4)
    [copy] = staged.policy.model.copies.values()
    np.testing.assert_array_equal(copy, weights_of(staged.policy)["embedding.weight"])

    checkpoints = {name: Checkpoint(tmp_path / name / "1") for name in ("staged", "single")}
    ours, theirs = map(stored, checkpoints.values())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6, strict=True), ours, theirs)

    # Each mesh opens the other's checkpoint, and publishes the same bits from it.
    for reader, name in (single, "staged"), (staged, "single"):
        reader.policy.restore(checkpoints[name])
        np.testing.assert_equal(own_weights(reader.policy, "bfloat16"), published[name])
    save(staged, tmp_path / "again", deep).wait()
    jax.tree.map(np.testing.assert_array_equal, stored(Checkpoint(tmp_path / "again" / "1")), theirs)
    [copy] = staged.policy.model.copies.values()
    np.testing.assert_array_equal(copy, theirs["params"]["embedding.weight"])


@pytest.mark.matrix
def test_lora_a_critic_a_reference_muon_and_offloading_train_as_on_one_device(make_trainer, samples, tmp_path, tiny):
    algorithm = {"name": "ppo", "critic_learning_rate": 1e-3, "kl_weight": 0.1}
    settings = TRAINING | {"lora": {"rank": 2, "targets": ["q_proj"]}, "optimizer": "muon", "offload_optimizer": True}
    staged, single = (make_trainer("llama", algorithm, mesh=mesh, **settings) for mesh in (TWO, {"fsdp": 1}))
    for trainer in staged, single:
        trainer.step(samples)
    staged.move("pinned_host")
    held = [*staged.policy.params.values(), *staged.critic.params.values(), *staged.reference.frozen.values()]
    assert {array.sharding.memory_kind for array in held} == {"pinned_host"}
    staged.move("device")
    save(staged, tmp_path, tiny()).wait()
    for engine in staged.trained_engines:
        engine.restore(Checkpoint(tmp_path / "1"))
    assert staged.step(samples) == pytest.approx(single.step(samples), rel=1e-2, abs=1e-4)
    for ours, theirs in zip(staged.trained_engines, single.trained_engines, strict=True):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), weights_of(ours), dict(theirs.params))


@pytest.mark.matrix
def test_fp8_versions_have_the_bits_of_one_devices(make_trainer, tiny):
    folder = ModelFolder(tiny("glm4-moe-blocks"))
    quantized = quantized_parameters(read_architecture(folder.config))
    meshes = {"pipeline": 2, "fsdp": 2}, {"fsdp": 1}
    ours, theirs = (
        own_weights(make_trainer("glm4-moe-blocks", mesh=each).policy, "bfloat16", quantized) for each in meshes
    )
    assert any(name.endswith("scale_inv") for name in theirs)
    assert {name: array.tobytes() for name, array in ours.items()} == {n: a.tobytes() for n, a in theirs.items()}


@pytest.mark.matrix
def test_after_its_first_pass_no_stage_compiles_for_another_width(make_trainer):
    options = {"compile_ahead": True, "longest": 10}
    engine = make_trainer(mesh=TWO | {"fsdp": 2}, tokens_per_microbatch=8, options=options).policy
    engine.forward_backward(items(1, 8), LOG_PROBS)
    engine.clear_gradient()
    compiled = []

    def note(event, *_, **__):
        compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        engine.forward_backward(items(1, 9), LOG_PROBS)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert "/jax/core/compile/backend_compile_duration" not in compiled
