"""Compiles the sharded step for accelerators that this machine lacks, and compares its memory with `tandem check`'s.

For a GPU it also counts the program's operations, memory traffic and collectives. Run it as
`python -m benchmarks.compile_step CASE`, with `jax[tpu]` or `jax[cuda13]` installed.
"""

import argparse
import os
import time
from pathlib import Path
from unittest import mock

import jax
from jax.experimental import topologies

from benchmarks.hlo.report import Step, report
from benchmarks.shapes import PUBLISHED
from bridge.models.architecture import read_architecture
from trainer_jax.engine.engine import Engine
from trainer_jax.engine.memory import GIB, Budget, platform_of, state_memory, usual_capacity
from trainer_jax.kernels.experts.grouped import expert_kernels_for
from trainer_jax.kernels.selection import kernels_for
from trainer_jax.model.precision import Precision
from trainer_jax.model.scans import REMAT
from trainer_jax.model.staged import StagedModel
from trainer_jax.model.weights import EVERYTHING, Runtime
from trainer_jax.packing import Microbatch, row_width
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange, batch_rows, sharding
from trainer_jax.rl import losses
from trainer_jax.rl.algorithms import AlgorithmSettings
from trainer_jax.settings import LoraSettings, TrainerSettings

# The model, the accelerator, its topology, the mesh and the longest sample. A v5p-128 has 64 chips.
CASES = {
    "8b-v5e-16": ("Qwen3-8B", "v5e", "v5e:4x4", (1, 16, 1, 1), 2048),
    "70b-v5p-128": ("Llama-3-70B", "v5p", "v5p:4x4x4", (1, 64, 1, 1), 8192),
    "30b-a3b-v5p-32": ("Qwen3-30B-A3B", "v5p", "v5p:2x2x4", (1, 4, 1, 1, 4), 8192),
    "0.6b-h100": ("Qwen3-0.6B", "h100", "1x1x1", (1, 1, 1, 1), 16384),
    "1.7b-h100": ("Qwen3-1.7B", "h100", "1x1x1", (1, 1, 1, 1), 8192),
    "8b-h100-8": ("Qwen3-8B", "h100", "1x1x8", (1, 8, 1, 1), 16384),
    "8b-h100-8-split": ("Qwen3-8B", "h100", "1x1x8", (1, 2, 2, 2), 32768),
    "3.5-0.8b-h100": ("Qwen3.5-0.8B", "h100", "1x1x1", (1, 1, 1, 1), 16384),
    "3.5-0.8b-h100-4": ("Qwen3.5-0.8B", "h100", "1x1x4", (1, 1, 4, 1), 65536),
    "3.5-35b-a3b-h100-16": ("Qwen3.5-35B-A3B", "h100", "1x2x8", (1, 2, 1, 1, 8), 8192),
    "70b-h100-64": ("Llama-3-70B", "h100", "1x8x8", (1, 64, 1, 1), 8192),
    "moonlight-h100-8": ("Moonlight-16B-A3B", "h100", "1x1x8", (1, 1, 1, 1, 8), 8192),
    "glm-flash-h100-16": ("GLM-4.7-Flash", "h100", "1x2x8", (1, 2, 1, 1, 8), 8192),
    "30b-a3b-h100-16": ("Qwen3-30B-A3B", "h100", "1x2x8", (1, 2, 1, 1, 8), 8192),
    "30b-a3b-h100-16-experts": ("Qwen3-30B-A3B", "h100", "1x2x8", (1, 1, 1, 1, 16), 8192),
}
# The description of the device, which XLA would otherwise get from the driver.
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 85029158912 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
}
"""
# With these, libtpu does not ask a cloud's metadata service where it is.
NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def described_devices(case: str) -> list:
    _, accelerator, topology, *_ = CASES[case]
    if platform_of(accelerator) == "tpu":
        return topologies.get_topology_desc(topology, "tpu").devices
    return topologies.get_topology_desc(accelerator, "cuda", target_config=H100, topology=topology).devices


def trace(case: str, mesh, **changes):
    """Return the traced step, the plan of its memory, and the width of rows and the rematerialisation that it has.

    A `Trainer` would load weights, which described devices cannot hold, so this builds an abstract `Engine` itself.
    """
    name, accelerator, *_, longest = CASES[case]
    model, platform = read_architecture(PUBLISHED[name]), platform_of(accelerator)
    settings, algorithm = TrainerSettings(**changes), AlgorithmSettings(name="grpo").filled()
    state = state_memory(model, MeshShape(**mesh.shape), settings, LoraSettings(), algorithm.extra_state)
    room = usual_capacity(accelerator) - sum(state.values())
    budget = Budget(model, MeshShape(**mesh.shape), settings, room, platform, fused=True)
    precision = Precision("bfloat16", "bfloat16")
    of_experts = expert_kernels_for(platform, "bfloat16", getattr(mesh.devices.flat[0], "compute_capability", None))
    expert_kernel = of_experts[0] if settings.grouped_experts else None
    runtime = Runtime(mesh, precision, platform, kernels_for(platform)[0], budget.remat, budget.unrolls, expert_kernel)
    engine = Engine(StagedModel(model, runtime, EVERYTHING), budget)
    width = row_width(longest - 1, budget.width())
    shape = batch_rows(mesh), width
    whole, real = (
        jax.ShapeDtypeStruct(shape, kind, sharding=sharding(mesh, "batch", "tokens")) for kind in ("i4", "f4")
    )
    batch = Microbatch(
        *[whole] * 4, dict.fromkeys(["mask", "sampled", "sampler", "advantage", "weight"], real), parents=whole
    )
    if model.experts:
        routed = (*shape, model.num_hidden_layers, model.experts.per_token)
        batch = batch._replace(experts=jax.ShapeDtypeStruct(routed, "i2", sharding=whole.sharding))
    plan = state | budget.activations(width, remat := budget.remat(width))
    return engine.trace_gradient(losses.policy_loss(algorithm), batch), plan, width, remat


def compile_case(case: str, remat: str, row: int | None, grouped: bool) -> tuple[str, int]:
    """Compile a case and print its memory. Return its optimized HLO and the width of its rows."""
    began, mesh = time.monotonic(), arrange(MeshShape(*CASES[case][3]), described_devices(case))
    # A Mosaic GPU kernel asks the default device for its number of cores.
    with mock.patch("jax.devices", return_value=list(mesh.devices.flat)):
        traced, plan, width, remat = trace(case, mesh, remat=remat, tokens_per_microbatch=row, grouped_experts=grouped)
    program = traced.lower().compile()
    used = program.memory_analysis()
    step = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes + used.temp_size_in_bytes
    planned, compiled = sum(plan.values()) / GIB, (step + plan["optimizer state"]) / GIB
    print(f"{case} (rows of {width}, {remat}): planned {planned:.1f} GiB, compiled {compiled:.1f} GiB", end=" ")
    print(f"in {time.monotonic() - began:.0f} s", flush=True)
    return program.as_text(), width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--remat", default="auto", choices=["auto", *REMAT])
    parser.add_argument("--row", type=int, help="the width of rows, in place of the one that the memory plan chooses")
    parser.add_argument("--plain-experts", action="store_true", help="compile as with trainer.grouped_experts = false")
    parser.add_argument("--largest", type=int, default=0, metavar="N", help="list the N largest sources of traffic")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each case's optimized HLO to CASE.hlo there")
    parser.add_argument("--hlo", type=Path, metavar="FILE", help="count this optimized HLO, and compile nothing")
    flags = parser.parse_args()
    if flags.hlo and not (len(flags.cases) == 1 and flags.row):
        parser.error("--hlo needs the one case and the --row for which the file was compiled.")
    os.environ.update(NO_CLOUD)
    jax.config.update("jax_platforms", "cpu")
    for case in flags.cases:
        name, accelerator, _, mesh, _ = CASES[case]
        if flags.hlo:
            hlo, width = flags.hlo.read_text(), flags.row
        else:
            hlo, width = compile_case(case, flags.remat, flags.row, not flags.plain_experts)
        if flags.save:
            flags.save.mkdir(parents=True, exist_ok=True)
            (flags.save / f"{case}.hlo").write_text(hlo)
        if platform_of(accelerator) == "gpu":
            print(report(Step(PUBLISHED[name], MeshShape(*mesh), width), hlo, flags.largest), flush=True)


if __name__ == "__main__":
    main()
