"""Shares of a GPU's memory, against the published sizes of real models."""

import json

import pytest

from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from bridge.hf.fp8 import config_for
from bridge.models.architecture import read_architecture
from tandem.config import RunConfig
from tandem.doctor import packages
from tandem.launch.gpu_shares import lone_trainer_environment, share_memory
from tandem.launch.launcher import plan_servers
from tandem.launch.memory_needs import server_needs, trainer_needs, training_job
from tandem.launch.placement import place, place_alone
from tests.bridge.models.test_gpt_oss import PUBLISHED as GPT_OSS
from tests.support.listed_gpus import FakeGpu, install_driver, list_gpus
from trainer_jax.engine.mesh_choice import Hardware, choose_mesh

GIB = 2**30
L4, L40S, H100 = (mebibytes * 2**20 for mebibytes in (23034, 46068, 81559))  # As the driver reports them.
# Parameters, as the models' pages on the hub count them.
QWEN3_8B, QWEN3_30B = 8_190_735_360, 30_532_122_624
EMBEDDING_8B = 151_936 * 4096
CACHE_8B = 2 * 36 * 8 * 128 * 2  # Bytes for a token: keys and values, layers, heads, features, bfloat16.
LORA = {"lora": {"rank": 16}}


@pytest.fixture(autouse=True)
def cuda_plugin(monkeypatch):
    monkeypatch.setattr(packages, "jax_cuda", lambda: 13)


@pytest.fixture
def folder(tmp_path):
    def folder(name, quantization=None):
        (path := tmp_path / f"{name}-{quantization}").mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(config_for(PUBLISHED[name], quantization)))
        return str(path)

    return folder


def configured(path, **sections):
    return RunConfig(run_dir="run", model={"path": path}, **sections)


def needs_of(config, name="server"):
    return server_needs(config, config.server_groups()[name], updates=True)


def divided(config, memory, gpus="0", **environment):
    """The bytes that each process gets, or None where it keeps its default."""
    placement = place(config.server_groups(), list(gpus), environment)
    placement = share_memory(placement, config, environment, memory_of=lambda _: memory)
    shares = {each.name: each.settings.gpu_memory_utilization for each in placement.servers}
    shares["trainer"] = placement.trainer_environment.get("XLA_CLIENT_MEM_FRACTION")
    return {name: share and float(share) * memory for name, share in shares.items()}


@pytest.mark.parametrize(
    ("model", "sections", "weights"),
    [
        ("Qwen3-8B", {}, 2 * QWEN3_8B),
        ("Qwen3-8B", {"weights": {"dtype": "float32"}}, 4 * QWEN3_8B),
        ("Qwen3-8B", {"weights": {"quantization": "fp8"}}, QWEN3_8B + 2 * EMBEDDING_8B),
        ("Qwen3-8B", LORA, 2 * (QWEN3_8B + 43_646_976)),  # PEFT's count at rank 16.
        ("Qwen3-8B", {"server": {"tensor_parallel_size": 4}}, 2 * QWEN3_8B / 4),
        ("Qwen3-8B", {"server": {"engine_args": {"pipeline_parallel_size": 2}}}, QWEN3_8B),
        ("Qwen3-8B", {"server": {"engine_args": {"data_parallel_size": 2}}}, 2 * QWEN3_8B),
        ("Qwen3-30B-A3B", {}, 2 * QWEN3_30B),
        ("Qwen3-30B-A3B", {"server": {"tensor_parallel_size": 2}}, QWEN3_30B),
    ],
)
def test_a_servers_weights_follow_the_model_its_dtype_and_its_ranks(folder, model, sections, weights):
    assert needs_of(configured(folder(model), **sections)).weights == pytest.approx(weights, rel=1e-3)


def test_only_a_server_that_reloads_whole_models_needs_room_for_an_update(folder):
    path = folder("Qwen3-8B")
    config = configured(path, server={"max_model_len": 4096}, models={"judge": {"path": folder("Qwen3-8B", "fp8")}})
    assert (needs_of(config).update, needs_of(config).cache) == (3 * 2 * EMBEDDING_8B, 4096 * CACHE_8B)
    assert needs_of(config, "judge").update == needs_of(configured(path, **LORA)).update == 0
    assert needs_of(config, "judge").weights == pytest.approx(QWEN3_8B + 2 * EMBEDDING_8B, rel=1e-3)


def test_a_frozen_model_that_only_vllm_knows_is_sized_by_its_files(folder, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(3_000_000)
    config = configured(folder("Qwen3-0.6B"), models={"judge": {"path": str(tmp_path), "tensor_parallel_size": 2}})
    assert needs_of(config, "judge").weights == 1_500_000


def test_8b_with_lora_fits_on_48_gb(folder):
    config = configured(folder("Qwen3-8B"), rollout={"max_new_tokens": 1024}, **LORA)
    shares = divided(config, L40S)
    assert shares["server-0"] > 2 * QWEN3_8B + 8192 * CACHE_8B + GIB
    assert shares["trainer"] > sum(trainer_needs(config, 1).values()) > 2 * QWEN3_8B + 4 * GIB
    assert L40S - sum(shares.values()) == pytest.approx(3 * GIB, rel=0.05)


def test_the_room_for_an_update_stays_free_beside_both_shares(folder):
    shares, embedding = divided(configured(folder("Qwen3-1.7B")), H100), 2 * 151_936 * 2048
    assert shares["trainer"] > 20 * 1_720_574_976  # Master weights, Adam's two moments, and two gradients.
    assert H100 - sum(shares.values()) == pytest.approx(3 * GIB + 3 * embedding, rel=0.05)


def test_a_policy_and_a_judge_get_shares_by_their_sizes_and_only_where_they_share(folder):
    judge = {"path": folder("Qwen3-8B"), "devices": [2]}
    groups = {"beside": {"devices": [2]}, "alone": {"devices": [1]}}
    config = configured(folder("Qwen3-0.6B"), server={"groups": groups}, models={"judge": judge})
    shares = divided(config, L40S, "012")
    assert shares["trainer"] is shares["alone-0"] is None
    assert shares["judge-0"] - shares["beside-0"] == pytest.approx(2 * (QWEN3_8B - 596_049_920), rel=0.03)
    assert 0.85 * L40S < shares["judge-0"] + shares["beside-0"] < L40S - 3 * GIB


@pytest.mark.parametrize(
    ("gpus", "environment", "share"),
    [
        ([FakeGpu(81559, used_mebibytes=500)], {}, "0.92"),
        ([FakeGpu(81559), FakeGpu(23034)], {}, "0.82"),  # 4 GiB of the smaller one stay free.
        ([FakeGpu(8192)], {}, "0.75"),
        ([FakeGpu(81559), FakeGpu(81559, used_mebibytes=8000)], {}, None),
        ([FakeGpu(None)], {}, None),  # Its memory is the host's.
        ([], {}, None),
        ([FakeGpu(81559)], {"XLA_CLIENT_MEM_FRACTION": "0.5"}, None),
        ([FakeGpu(81559)], {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, None),
        ([FakeGpu(81559)], {"JAX_PLATFORMS": "cpu"}, None),
    ],
)
def test_a_trainer_takes_nearly_all_of_gpus_that_nobody_else_uses(monkeypatch, gpus, environment, share):
    install_driver(monkeypatch, gpus)
    assert lone_trainer_environment(environment) == ({"XLA_CLIENT_MEM_FRACTION": share} if share else {})


def test_colocation_fits_what_sharing_cannot(folder):
    with pytest.raises(UserError, match=r"server\.colocate"):
        divided(configured(folder("Qwen3-8B"), **LORA), 32 * GIB)
    shares = divided(configured(folder("Qwen3-8B"), server={"colocate": True}, **LORA), 32 * GIB)
    assert shares == {"server-0": 0.85 * 32 * GIB, "trainer": 0.75 * 32 * GIB}


def test_a_colocated_trainer_gets_more_than_jaxs_default_if_it_needs_that(folder):
    config = configured(folder("Qwen3-8B"), server={"colocate": True}, **LORA)
    assert 0.75 * 24 * GIB < sum(trainer_needs(config, 1).values()) < divided(config, 24 * GIB)["trainer"] < 22 * GIB


def test_the_gpus_are_divided_for_the_mesh_that_the_trainer_chooses_within_its_share(folder):
    path, server = folder("Qwen3-1.7B"), {"devices": list(range(8))}

    def with_mesh(**mesh):
        return configured(path, server=server, rollout={"max_total_tokens": 40960}, trainer={"mesh": mesh})

    by_default = divided(with_mesh(), L40S, "01234567")
    job = training_job(with_mesh(), read_architecture(PUBLISHED["Qwen3-1.7B"]), 40960)
    mesh = choose_mesh(job, Hardware("gpu", 8, int(by_default["trainer"]))).shape
    assert mesh.context > 1
    assert divided(with_mesh(**mesh._asdict()), L40S, "01234567") == by_default
    assert divided(with_mesh(fsdp=8), L40S, "01234567") != by_default


def test_long_samples_fit_in_colocation_on_the_default_mesh_and_not_with_fsdp_alone(folder):
    sections = {"server": {"colocate": True}, "rollout": {"max_total_tokens": 40960}}
    assert divided(configured(folder("Qwen3-8B"), **sections), L40S, "01234567")["trainer"] == 0.75 * L40S
    with pytest.raises(UserError, match="no room"):
        divided(configured(folder("Qwen3-8B"), trainer={"mesh": {"fsdp": 8}}, **sections), L40S, "01234567")


def test_a_judge_that_never_sleeps_has_room_beside_either_colocated_side(folder):
    judge = {"path": folder("Qwen3-8B"), "devices": [0]}
    config = configured(folder("Qwen3-1.7B"), server={"colocate": True, "devices": [0]}, models={"judge": judge})
    shares = divided(config, H100)
    assert 2 * QWEN3_8B < shares["judge-0"] < H100 - 3 * GIB - max(shares["server-0"], shares["trainer"])
    assert sum(shares.values()) > H100


def test_a_share_that_the_user_set_is_kept_and_the_other_side_has_the_rest(folder):
    path, rest = folder("Qwen3-0.6B"), pytest.approx(0.75 * H100 - 3 * GIB, rel=0.01)
    shares = divided(configured(path, server={"gpu_memory_utilization": 0.25}, **LORA), H100)
    assert shares == {"server-0": 0.25 * H100, "trainer": rest}
    for variable in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        assert divided(configured(path, **LORA), H100, **{variable: "0.25"}) == {"server-0": rest, "trainer": None}


@pytest.mark.parametrize(
    ("model", "sections", "memory", "message"),
    [
        ("Qwen3-8B", LORA, L4, r"(?s)GPU 0 has 22\.5 GiB.*the trainer: .*row of 2048.*server: .*15\.3 for weights"),
        ("Qwen3-8B", {}, H100, r"152\.6 for weights and optimizer"),
        ("Qwen3-8B", {"server": {"colocate": True}}, H100, r"152\.6 for weights and optimizer"),
        ("Qwen3-8B", {"server": {"gpu_memory_utilization": 0.3}, **LORA}, L40S, r"is 13\.5 GiB.*needs 15\.3 GiB"),
        ("Qwen3-0.6B", {"server": {"gpu_memory_utilization": 0.9}}, H100, r"no room(?s:.*)utilization = 0\.9"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_sizes(folder, model, sections, memory, message):
    with pytest.raises(UserError, match=message):
        divided(configured(folder(model), **sections), memory)


@pytest.mark.parametrize(("share", "fits"), [(0.5, True), (0.6, False)])
def test_shares_that_are_all_the_users_may_add_up_to_the_whole_gpu(folder, share, fits):
    groups = {"a": {}, "b": {"gpu_memory_utilization": share}}
    config = configured(folder("Qwen3-0.6B"), server={"devices": [0], "gpu_memory_utilization": 0.5, "groups": groups})
    placement = place_alone(config.server_groups(), ["0"])
    if fits:
        assert share_memory(placement, config, {}, memory_of=lambda _: H100) == placement
    else:
        with pytest.raises(UserError, match="no room"):
            share_memory(placement, config, {}, memory_of=lambda _: H100)


def test_float32_doubles_the_trainers_frozen_weights(folder):
    path, kinds = folder("Qwen3-8B"), ("bfloat16", "float32")
    narrow, wide = (trainer_needs(configured(path, weights={"dtype": dtype}, **LORA), 1) for dtype in kinds)
    assert wide["weights and optimizer"] - narrow["weights and optimizer"] == 2 * QWEN3_8B
    assert wide["a row of 2048 tokens"] > narrow["a row of 2048 tokens"]


def test_a_trainer_on_the_cpu_leaves_the_gpu_to_the_server(folder, monkeypatch):
    config, alone = configured(folder("Qwen3-8B")), {"server-0": None, "trainer": None}
    assert divided(config, H100, JAX_PLATFORMS="cpu") == alone
    monkeypatch.setattr(packages, "jax_cuda", lambda: None)
    assert divided(config, H100) == alone


def test_the_room_for_an_update_of_a_mixture_follows_one_layers_experts(folder):
    experts_and_router = 2 * 128 * 2048 * (3 * 768 + 1)
    assert needs_of(configured(folder("Qwen3-30B-A3B"))).update == 3 * experts_and_router


@pytest.mark.parametrize(
    ("stored", "sections", "message"),
    [
        (None, {"weights": {"dtype": "float32"}, **LORA}, "LoRA adapters"),
        (None, {"server": {"quantization": "fp8", "engine_args": {"dtype": "float32"}}}, "an FP8 model"),
        ("fp8", {"server": {"engine_args": {"dtype": "float32"}}}, "an FP8 model"),
    ],
)
def test_a_run_refuses_float32_that_its_gpu_cannot_serve_before_it_reads_weights(
    folder, tmp_path, monkeypatch, stored, sections, message
):
    list_gpus(monkeypatch, 81559)
    with pytest.raises(UserError, match=f"{message} in float32"):
        plan_servers(configured(folder("Qwen3-0.6B", stored), **sections), beside_trainer=True)


@pytest.mark.parametrize("ranks", [1, 4])
def test_each_gpu_caches_a_tokens_latent_and_rotary_key_whole(folder, ranks):
    config = configured(folder("Moonlight-16B-A3B"), server={"max_model_len": 4096, "tensor_parallel_size": ranks})
    assert needs_of(config).cache == 4096 * 27 * (512 + 64) * 2


def test_gpt_oss_caches_only_its_windows_and_stays_in_mxfp4_if_it_is_frozen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS))
    server = {"max_model_len": 32768, "engine_args": {"max_num_batched_tokens": 512}}
    config = configured(str(tmp_path), server=server, models={"judge": {"path": str(tmp_path)}})
    # Half of the 24 layers have a window of 128. vLLM also keeps the tokens of the two batches that are running.
    assert needs_of(config).cache == (12 * 32768 + 12 * (128 + 2 * 512)) * 2 * 8 * 64 * 2
    assert needs_of(config).weights == pytest.approx(41.8e9, rel=0.01)
    assert needs_of(config, "judge").weights == pytest.approx(13.76e9, rel=0.01)
