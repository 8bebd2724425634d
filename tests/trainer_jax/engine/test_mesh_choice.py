"""The default mesh, on the sizes of published models."""

import logging

import pytest

from benchmarks.shapes import KEYS, PUBLISHED, QWEN3, QWEN3_MOE
from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.names import model_parameters
from tests.support.tiers import repeat
from trainer_jax.engine.memory import GIB, ExtraState, platform_of, usual_capacity
from trainer_jax.engine.mesh_choice import Hardware, Job, choose_mesh
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.traffic import TOKENS, TrafficModel
from trainer_jax.settings import LoraSettings, TrainerSettings

CONFIGS = PUBLISHED | {
    "Qwen3-32B": QWEN3 | dict(zip(KEYS, (5120, 25600, 64, 64, False), strict=True)),
    "Qwen3-235B-A22B": QWEN3_MOE | dict(zip(KEYS, (4096, 12288, 94, 64, False), strict=True)),
    "60 experts": PUBLISHED["Qwen3-30B-A3B"] | {"num_experts": 60},
}
CONFIGS["Qwen3-235B-A22B"]["moe_intermediate_size"] = 1536


def job_of(name, longest=4096, rank=0, **settings):
    model = read_architecture(CONFIGS[name])
    return Job(model, TrainerSettings(**settings), LoraSettings(rank=rank), ExtraState(), "bfloat16", longest)


def devices_of(count, accelerator="h100", hosts=None):
    return Hardware(platform_of(accelerator), count, usual_capacity(accelerator), hosts or max(1, count // 8))


def axes(shape):
    return {axis: size for axis, size in shape._asdict().items() if size > 1}


@pytest.mark.parametrize(
    ("name", "devices", "longest", "settings", "expected"),
    [
        ("Qwen3-0.6B", 1, 4096, {}, {}),
        ("Qwen3-0.6B", 8, 131072, {}, {"fsdp": 8}),
        ("Qwen3-0.6B", 64, 4096, {}, {"fsdp": 64}),
        ("Qwen3-8B", 8, 32768, {}, {"fsdp": 8}),
        ("Qwen3-8B", 8, 131072, {}, {"fsdp": 2, "context": 4}),
        ("Qwen3-8B", 8, 4096, {"tokens_per_microbatch": 131072}, {"fsdp": 2, "context": 4}),
        ("Qwen3-8B", 16, 4096, {}, {"fsdp": 16}),
        ("Qwen3-8B", 16, 4096, {"rank": 16}, {"data": 2, "fsdp": 8}),
        ("Qwen3-32B", 16, 4096, {}, {"fsdp": 16}),
        ("Qwen3-32B", 16, 131072, {}, {"fsdp": 2, "context": 8}),
        ("Llama-3-70B", 64, 4096, {}, {"fsdp": 64}),
        ("Llama-3-70B", 64, 4096, {"rank": 16}, {"data": 8, "fsdp": 8}),
        ("Llama-3-70B", 64, 32768, {}, {"fsdp": 32, "context": 2}),
        ("Qwen3-30B-A3B", 16, 4096, {}, {"fsdp": 2, "expert": 8}),
        ("Qwen3-30B-A3B", 16, 131072, {}, {"context": 4, "expert": 4}),
        ("60 experts", 16, 4096, {"rank": 16}, {"data": 2, "fsdp": 2, "expert": 4}),
        ("Qwen3-235B-A22B", 64, 4096, {"offload_optimizer": True}, {"fsdp": 8, "expert": 8}),
        repeat("Qwen3-235B-A22B", 64, 32768, {"offload_optimizer": True}, {"fsdp": 2, "context": 8, "expert": 4}),
    ],
)
def test_h100s_shard_the_state_and_split_rows_only_as_far_as_memory_needs(name, devices, longest, settings, expected):
    job, hardware = job_of(name, longest, **settings), devices_of(devices)
    shape = choose_mesh(job, hardware).shape
    assert axes(shape) == expected
    assert job.least_memory(shape, "gpu").with_margin <= hardware.memory


def test_the_same_devices_in_one_host_keep_no_replicas():
    assert axes(choose_mesh(job_of("Qwen3-8B", rank=16), devices_of(16, hosts=1)).shape) == {"fsdp": 16}


def test_only_replicas_span_tpu_slices():
    shape, reasons = choose_mesh(job_of("Qwen3-8B", 32768), devices_of(32, "v6e", hosts=2))
    assert (shape.data, shape.size) == (2, 32)
    assert "only gradients can cross between slices" in " ".join(reasons)


def test_a_device_stays_idle_only_if_replicas_do_not_fit():
    assert axes(choose_mesh(job_of("Qwen3-0.6B"), devices_of(6)).shape) == {"data": 3, "fsdp": 2}
    shape, reasons = choose_mesh(job_of("Qwen3-8B"), devices_of(6))
    assert axes(shape) == {"fsdp": 4}
    assert "only 4 devices" in " ".join(reasons)
    assert choose_mesh(job_of("Qwen3-8B"), devices_of(6)._replace(use_all=True)).shape.size == 6


def test_a_pipeline_is_chosen_only_where_nothing_else_fits():
    # No size of these models is a multiple of three, so without stages each of three hosts needs a whole replica.
    assert axes(choose_mesh(job_of("Qwen3-8B"), devices_of(24)).shape) == {"data": 3, "fsdp": 8}
    shape, reasons = choose_mesh(job_of("Qwen3-32B"), devices_of(24))
    assert axes(shape) == {"pipeline": 3, "fsdp": 8}
    assert "no mesh without a pipeline fits" in " ".join(reasons)


def test_the_reasons_name_the_mesh_that_did_not_fit_and_say_if_none_does():
    reasons = " ".join(choose_mesh(job_of("Qwen3-8B", 131072), devices_of(8)).reasons)
    assert "up to 131072 tokens, on 8 devices with 72.7 GiB" in reasons
    assert "The usual mesh, { data = 1, fsdp = 8, context = 1, tensor = 1 }, would need" in reasons
    assert "The tokens of each row are split over 4 devices." in reasons
    assert "No mesh fits" in " ".join(choose_mesh(job_of("Llama-3-70B"), devices_of(2)).reasons)


@pytest.mark.parametrize(
    ("mesh", "expected"),
    [
        ({"tensor": 1}, {"fsdp": 16}),
        ({"data": 1, "tensor": 1, "context": 1, "expert": 1}, {"fsdp": 16}),  # As 0c27ef7 saved a run's config.
        ({"tensor": 2}, {"fsdp": 8, "tensor": 2}),
        ({"expert": 4}, {"fsdp": 4, "expert": 4}),
        ({"fsdp": 4}, {"fsdp": 4}),
        ({"pipeline": 2}, {"fsdp": 8, "pipeline": 2}),
    ],
)
def test_a_mesh_that_is_partly_given_is_only_completed_with_fsdp_even_if_it_does_not_fit(mesh, expected):
    assert axes(choose_mesh(job_of("Qwen3-30B-A3B", 2**20, mesh=mesh), devices_of(16)).shape) == expected


def test_more_stages_than_layers_are_refused():
    with pytest.raises(UserError, match="more than the model's 28 layers"):
        choose_mesh(job_of("Qwen3-0.6B", mesh={"pipeline": 32}), devices_of(32))


def test_fsdps_traffic_is_two_gathers_and_a_sum_and_replicas_keep_frozen_weights_off_the_network():
    model = read_architecture(PUBLISHED["Qwen3-0.6B"])
    weights, count = model_parameters(model), 596_049_920  # As the model's page on the hub counts them.
    trained, frozen = TrafficModel(model, weights, [], 2), TrafficModel(model, [], weights, 2)
    assert trained.on(MeshShape(1, 8, 1, 1), 8) == pytest.approx(((2 + 2 + 4) * count * 7 / 8 / TOKENS, 0), rel=1e-4)
    sent = (2 + 2) * count * 15 / 16 / TOKENS
    assert frozen.on(MeshShape(1, 16, 1, 1), 8) == pytest.approx((sent * 7 / 8, sent / 8), rel=1e-4)
    assert frozen.on(MeshShape(2, 8, 1, 1), 8).between_hosts == 0


@pytest.mark.slow
def test_a_trainer_that_is_short_of_memory_splits_its_rows_and_logs_why(make_trainer, caplog):
    def shape(capacity):
        trainer = make_trainer(mesh={}, tokens_per_microbatch=2**16, options={"capacity": capacity})
        return MeshShape(**trainer.plan.runtime.mesh.shape)

    with caplog.at_level(logging.INFO, "trainer_jax"):
        roomy, short = shape(8 * GIB), shape(GIB // 4)
    assert axes(roomy) == {"fsdp": 8}
    assert short.size == 8
    assert short.context > 1
    assert f"The mesh is {short}. " in caplog.text
    assert f"The usual mesh, {roomy}, would need" in caplog.text
