"""What a server sets before vLLM starts, and what vLLM makes of it."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from vllm import platforms
from vllm.config import ParallelConfig

from bridge.errors import UserError
from rollout.server import main
from rollout.server.settings import ServeSettings
from tests.support.listed_gpus import list_gpus

CUDA, OUR_CPU = "vllm.platforms.cuda.CudaPlatform", "rollout.server.cpu.platform.TorchCpuPlatform"


@pytest.fixture
def at_start(monkeypatch):
    """Runs `serve` on a machine with two GPUs, and returns the result of a function that replaces the engine."""
    list_gpus(monkeypatch, 46068, 46068)
    monkeypatch.setitem(platforms.builtin_platform_plugins, "cuda", lambda: CUDA)  # It counts hidden GPUs too.
    before = dict(os.environ)

    def at_start(look, variables, **settings):
        async def in_place_of_the_engine(*_):
            seen.append(look())

        seen = []
        monkeypatch.setattr(main, "_serve", in_place_of_the_engine)
        os.environ.update(variables)
        main.serve("model", ServeSettings(**settings))
        return seen[0]

    yield at_start
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize(
    ("visible", "platform", "left"), [("", OUR_CPU, "-1"), ("-1", OUR_CPU, "-1"), ("1", CUDA, "1"), (None, CUDA, None)]
)
def test_hiding_the_gpus_makes_vllm_choose_the_cpu_and_keeps_them_hidden(at_start, visible, platform, left):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert at_start(platforms.resolve_current_platform_cls_qualname, variables) == platform
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == left


def test_a_vllm_that_tandem_did_not_start_keeps_its_gpus_under_rays_blank_value(at_start):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert platforms.resolve_current_platform_cls_qualname() == CUDA


@pytest.mark.parametrize(
    ("variables", "interface"),
    [({}, "lo"), ({"NCCL_SOCKET_IFNAME": "ib0"}, "ib0"), ({"VLLM_HOST_IP": "10.0.0.5"}, None)],
)
def test_nccl_stays_on_loopback_unless_the_user_has_chosen_a_network(at_start, variables, interface):
    for name in ("NCCL_SOCKET_IFNAME", "VLLM_HOST_IP"):
        os.environ.pop(name, None)
    assert at_start(lambda: os.environ.get("NCCL_SOCKET_IFNAME"), variables) == interface


def test_naming_a_gpu_that_does_not_exist_is_not_taken_for_the_cpu(at_start):
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES=7 names none of this machine's GPUs, which are 0, 1"):
        at_start(list, {"CUDA_VISIBLE_DEVICES": "7"})


def test_the_environments_own_ninja_is_found_first_without_activating_it(at_start, tmp_path):
    (tmp_path / "ninja").touch(mode=0o755)
    found = at_start(lambda: shutil.which("ninja"), {"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert found == str(Path(sys.executable).with_name("ninja"))


@pytest.mark.parametrize(
    "ranks",
    [
        {},
        {"pipeline_parallel_size": 3},
        {"data_parallel_size": 3, "pipeline_parallel_size": 2},
        {"prefill_context_parallel_size": 2},
        {"decode_context_parallel_size": 2},
    ],
)
def test_a_server_counts_as_many_gpus_as_vllm_has_ranks(ranks):
    config = ParallelConfig(tensor_parallel_size=2, distributed_executor_backend="mp", **ranks)
    assert ServeSettings(tensor_parallel_size=2, engine_args=ranks).gpus_per_server == config.world_size_across_dp
