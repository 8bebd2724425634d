import gc
from collections import defaultdict

import jax
import numpy as np
import pytest

from benchmarks.hlo.counting import Counter
from benchmarks.hlo.parsing import parse
from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from bridge.models.layer_kind import Workload
from bridge.models.names import model_parameters
from tests.support.tiers import repeat
from trainer_jax.engine.memory import GIB, Budget, ExtraState, state_memory
from trainer_jax.packing import pack
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import device_memory
from trainer_jax.parallel.stages import divide_layers
from trainer_jax.rl.algorithms import AlgorithmSettings
from trainer_jax.rl.step_items import assign_weights, scored_samples
from trainer_jax.settings import LoraSettings, TrainerSettings


@pytest.fixture
def model(tiny):
    return read_architecture(ModelFolder(tiny()).config)


def bytes_on_first_device(tree, kind="device"):
    arrays = (leaf for leaf in jax.tree.leaves(tree) if leaf.ndim and leaf.sharding.memory_kind == kind)
    return sum(array.addressable_shards[0].data.nbytes for array in arrays)


@pytest.mark.parametrize(("algorithm", "lora"), [({"name": "ppo", "kl_weight": 1}, None), ({}, {"rank": 4})])
def test_the_planned_state_is_what_a_device_holds(make_trainer, model, algorithm, lora):
    trainer = make_trainer(algorithm=algorithm, lora=lora, mesh={"fsdp": 2, "tensor": 2, "context": 2})
    settings = TrainerSettings(), LoraSettings(**lora or {}), AlgorithmSettings(**algorithm).extra_state
    needs = state_memory(model, MeshShape(1, 2, 2, 2), *settings)
    held = {part: [tree for name, tree in trainer.state.items() if part in name] for part in ("params", "optimizer")}
    assert needs["master weights"] == bytes_on_first_device(held["params"])
    assert needs["optimizer state"] == bytes_on_first_device(held["optimizer"])
    assert needs["frozen weights"] == bytes_on_first_device(dict((trainer.reference or trainer.policy).frozen))


def test_offloaded_moments_stay_on_the_host_and_change_no_bit(make_trainer, make_samples):
    plain, offloaded = (make_trainer(devices=2, offload_optimizer=on, learning_rate=1e-2) for on in (False, True))
    for trainer in (plain, offloaded, plain, offloaded):
        trainer.step(make_samples())
    jax.tree.map(np.testing.assert_array_equal, plain.state, offloaded.state)
    moments = offloaded.state["optimizer"]
    assert (bytes_on_first_device(moments), bytes_on_first_device(moments, "pinned_host")) == (
        0,
        bytes_on_first_device(plain.state["optimizer"]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"algorithm": {"name": "ppo", "kl_weight": 0.1}}, {"lora": {"rank": 2}}])
def test_while_moved_to_the_host_the_trainer_holds_nothing_on_its_devices_and_changes_no_bit(
    make_trainer, make_samples, settings
):
    def on_devices():
        gc.collect()
        return sum(each.nbytes for each in jax.live_arrays() if each.sharding.memory_kind == "device")

    plain, samples = make_trainer(**settings), make_samples()
    lines, before = [plain.step(samples) for _ in range(2)], on_devices()
    colocated = make_trainer(**settings)
    for line in lines:
        colocated.move("pinned_host")
        assert on_devices() - before < 1000
        colocated.move("device")
        assert on_devices() - before > 100_000
        assert colocated.step(samples) == line


@pytest.mark.parametrize("fused", [True, repeat(False)])
def test_less_rematerialisation_takes_more_memory_and_the_plan_is_near_the_compilers(make_trainer, make_samples, fused):
    compiled, operations = [], []
    for remat in ("full", "attention", "matmuls", "none"):
        trainer = make_trainer(remat=remat, tokens_per_microbatch=1024, fused_attention=fused)
        items = trainer.prepare(scored_samples(make_samples()))
        assign_weights(items, "tokens")
        batch, _ = next(pack(items * 9, 1, 1024, items[0].columns))
        assert batch.tokens.shape == (1, 1024)
        program = trainer.policy.trace_gradient(trainer.policy_loss, batch).lower().compile()
        compiled.append(program.memory_analysis().temp_size_in_bytes)
        operations.append(sum(each.operations for each in Counter(parse(program.as_text())).count()))
        needs = trainer.plan.budget.activations(1024, remat)
        assert 0.7 < (sum(needs.values()) + bytes_on_first_device(dict(trainer.policy.params))) / compiled[-1] < 1.5
    assert compiled[0] < compiled[2] < compiled[3]
    assert compiled[1] < compiled[2]
    assert operations[0] > operations[1] > operations[2]


@pytest.mark.matrix
def test_the_plan_for_kept_tokens_is_near_the_compilers(make_trainer, make_samples):
    def planned_and_compiled(top_k):
        trainer = make_trainer(remat="full", tokens_per_microbatch=1024, options={"top_k": top_k})
        items = trainer.prepare(scored_samples(make_samples()))
        assign_weights(items, "tokens")
        batch, _ = next(pack(items * 9, 1, 1024, items[0].columns))
        batch = batch._replace(kept=np.zeros((1, 1024, top_k), np.int32) if top_k else None)
        memory = trainer.policy.trace_gradient(trainer.policy_loss, batch).lower().compile().memory_analysis()
        planned = sum(trainer.plan.budget.activations(1024, "full").values())
        # The next micro-batch's arguments are on the device too.
        return np.array([planned, memory.temp_size_in_bytes + 2 * memory.argument_size_in_bytes])

    planned, compiled = planned_and_compiled(512) - planned_and_compiled(0)
    assert 0.7 < planned / compiled < 1.5


def test_with_less_memory_rows_narrow_and_then_layers_are_computed_again():
    def chosen(room, fused=True, platform="gpu", **settings):
        model, mesh = read_architecture(PUBLISHED["Qwen3-1.7B"]), MeshShape(1, 1, 1, 1)
        budget = Budget(model, mesh, TrainerSettings(**settings), room * GIB, platform, fused)
        return budget.width(), budget.remat(budget.width()), budget.remat(2**17)

    assert chosen(60) == (16384, "matmuls", "full")
    assert chosen(20) == (8192, "matmuls", "full")
    assert chosen(8)[1:] == ("attention", "full")
    assert chosen(2)[1:] == ("full", "full")
    assert chosen(60, fused=False)[:2] == (1024, "matmuls")
    assert chosen(60, platform="cpu")[:2] == (1024, "matmuls")
    assert chosen(1, tokens_per_microbatch=3000, remat="none") == (3000, "none", "none")


def test_attentions_output_is_kept_where_the_products_do_not_fit_and_a_kernel_is_spared():
    model, mesh = read_architecture(PUBLISHED["Qwen3-8B"]), MeshShape(1, 8, 1, 1)
    budget = Budget(model, mesh, TrainerSettings(), 40 * GIB, "gpu", True)
    assert [budget.remat(width) for width in (4096, 16384, 40960)] == ["matmuls", "attention", "full"]
    assert budget._replace(fused=False).remat(16384) == "full"
    more, less = (sum(budget.activations(16384, remat).values()) for remat in ("attention", "full"))
    assert more - less == 36 * 16384 * 32 * (128 * 2 + 4)


def test_layers_are_unrolled_only_for_wide_rows_of_a_dense_model_whose_weights_are_whole_and_fit_once_more():
    def budget(name="Qwen3-0.6B", fsdp=1, room=60, platform="gpu"):
        model, mesh = read_architecture(PUBLISHED[name]), MeshShape(1, fsdp, 1, 1)
        return Budget(model, mesh, TrainerSettings(), room * GIB, platform, True)

    assert [budget().unrolls(width) for width in (4096, 16384, 2**17)] == [False, True, False]
    looped = [budget(fsdp=2), budget(platform="tpu"), budget("Qwen3.5-0.8B"), budget("Qwen3-30B-A3B", room=500)]
    looped.append(budget(room=19))
    assert {(each.remat(16384), each.unrolls(16384)) for each in looped} == {("matmuls", False)}
    more, less = (sum(each.activations(16384, "matmuls").values()) for each in (budget(), budget(room=19)))
    assert more - less == 2 * 440_466_432  # The model's page on the hub has 0.44 billion outside the embedding.


def test_rows_may_double_only_while_they_fit_and_the_user_has_set_no_width():
    model, mesh = read_architecture(PUBLISHED["Qwen3-1.7B"]), MeshShape(1, 1, 1, 1)
    budget = Budget(model, mesh, TrainerSettings(), 20 * GIB, "gpu", True)
    needs = [sum(budget.activations(n * budget.widest(), "full").values()) * 1.3 for n in (1, 2)]
    assert budget.width() < budget.widest()
    assert needs[0] <= 20 * GIB < needs[1]
    assert budget._replace(settings=TrainerSettings(tokens_per_microbatch=512)).widest() == 512


def test_each_layer_keeps_what_its_own_kind_needs():
    def kept(**fields):
        model = read_architecture(PUBLISHED["Qwen3-30B-A3B"] | fields)
        budget = Budget(model, MeshShape(1, 1, 1, 1), TrainerSettings(), 0, "gpu", True)
        return budget.activations(1024, "matmuls")["activations kept for the backward pass"]

    # Routed experts keep nothing. A dense layer keeps its gate's and its up projection's outputs, in bfloat16.
    dense_mlp = 2 * 1024 * PUBLISHED["Qwen3-30B-A3B"]["intermediate_size"] * 2
    assert kept(mlp_only_layers=[0, 5, 9]) - kept() == 3 * dense_mlp


def test_a_pipeline_is_planned_by_its_fullest_stage_with_its_microbatches_in_flight():
    model, mesh = read_architecture(PUBLISHED["Qwen3-0.6B"]), MeshShape(1, 1, 1, 1, pipeline=2)
    first, last = (len(stage.layers) for stage in divide_layers(model, 2))
    embedding, layer = 151_936 * 1024, 440_466_432 // 28
    state = state_memory(model, mesh, TrainerSettings(), LoraSettings(), ExtraState())
    assert first > last
    assert sum(state.values()) == pytest.approx(20 * (embedding + first * layer), rel=1e-4)
    needs = Budget(model, mesh, TrainerSettings(), 0, "gpu", True).activations(65536, "full")
    assert needs["activations kept for the backward pass"] == 2 * (first + 2) * 65536 * 1024 * 2


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["matmuls", repeat("full")])
def test_the_plan_for_stages_is_near_what_the_first_holds_and_saves(make_trainer, make_samples, model, remat):
    trainer = make_trainer(mesh={"pipeline": 2, "fsdp": 2}, remat=remat, tokens_per_microbatch=1024)
    state = state_memory(model, MeshShape(1, 2, 1, 1, pipeline=2), TrainerSettings(), LoraSettings(), ExtraState())
    held = defaultdict(int)
    for array in [*trainer.policy.params.values(), *trainer.policy.model.copies.values()]:
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    assert max(held.values()) == pytest.approx(state["master weights"], rel=0.01)

    items = trainer.prepare(scored_samples(make_samples()))
    batch, _ = next(pack(items * 18, 2, 1024, items[0].columns))
    assert batch.tokens.shape == (2, 1024)
    first = trainer.policy._pipeline._stages[0]
    saved = jax.tree.leaves(first._forward(*first._states, *first._receive(batch, None)))
    in_flight = 2 * sum(array.addressable_shards[0].data.nbytes for array in saved)
    planned = trainer.plan.budget._stage_activations(first.model.stage, 1024, remat, unrolled=False)
    assert 0.7 < planned["activations kept for the backward pass"] / in_flight < 1.5


def test_a_context_axis_widens_the_rows_so_that_each_device_has_as_many_tokens():
    model = read_architecture(PUBLISHED["Qwen3-1.7B"])
    budgets = (
        Budget(model, MeshShape(1, 1, context, 1), TrainerSettings(), 60 * GIB, "gpu", True) for context in (1, 4)
    )
    assert [budget.width() for budget in budgets] == [16384, 4 * 16384]


def test_on_a_cpu_only_a_mixtures_rows_widen_with_its_sparsity():
    def width(name, room=500, **fields):
        model = read_architecture(PUBLISHED[name] | fields)
        return Budget(model, MeshShape(1, 1, 1, 1), TrainerSettings(), room * GIB, "cpu", True).width()

    assert [width("Qwen3-30B-A3B", num_experts=count) for count in (8, 24, 128)] == [1024, 2048, 4096]
    assert width("Qwen3-30B-A3B", room=1) == width("Qwen3-8B") == 1024


def test_a_recurrence_whose_heads_do_not_divide_is_planned_for_the_whole_row():
    mixer = read_architecture(PUBLISHED["Qwen3.5-0.8B"]).layers[0].mixer  # It has 16 key heads.

    def recurrence(tokens, tensor=1, context=1):
        work = Workload(tokens // context, 1024, 2, tensor, 1, 0, False, context_devices=context)
        return mixer.footprint(work).other_activations

    whole = recurrence(65536)
    assert recurrence(65536, tensor=2, context=8) == whole / 16
    assert recurrence(65536, tensor=2, context=16) == whole / 2
    assert recurrence(65536, context=32) == whole


def test_a_containers_limit_bounds_the_memory_of_cpu_devices(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "trainer_jax.parallel.sharding.CONTAINER_LIMITS", [tmp_path / "absent", limit := tmp_path / "limit"]
    )
    limit.write_text("max\n")
    assert device_memory() > GIB / 16
    limit.write_text(f"{GIB}\n")
    assert device_memory() == GIB / 16


def test_several_updates_in_a_step_need_room_for_the_published_weights(model):
    def published(dtype="bfloat16", **algorithm):
        settings = TrainerSettings(), LoraSettings(), AlgorithmSettings(**algorithm).extra_state
        return state_memory(model, MeshShape(1, 1, 1, 1), *settings, dtype)["published weights"]

    values = sum(np.prod(row.shape) for row in model_parameters(model))
    assert published() == 0
    assert published(minibatches=2) == published(name="ppo", passes=2) == 2 * values
    assert published("float32", minibatches=2) == 4 * values


def test_the_plan_for_float32_counts_four_bytes_a_value(make_trainer, model):
    trainer = make_trainer(algorithm={"kl_weight": 1}, dtype="float32")
    settings = TrainerSettings(), LoraSettings(), AlgorithmSettings(kl_weight=1).extra_state
    needs = state_memory(model, MeshShape(1, 1, 1, 1), *settings, "float32")
    assert needs["frozen weights"] == bytes_on_first_device(dict(trainer.reference.frozen))
    budget = Budget(model, MeshShape(1, 1, 1, 1), TrainerSettings(), GIB, "gpu", True, "float32")
    inputs_of_layers = model.num_hidden_layers * 1024 * model.hidden_size
    assert budget.activations(1024, "full")["activations kept for the backward pass"] == 4 * inputs_of_layers


def test_running_out_of_memory_names_the_settings_to_change(make_trainer, make_samples):
    with pytest.raises(UserError, match=r"ran out of memory\. Lower trainer\.tokens_per_microbatch"):
        make_trainer(tokens_per_microbatch=2**24).step(make_samples())
