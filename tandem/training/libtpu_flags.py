"""Chooses the flags with which libtpu overlaps collectives with computation. Importing this needs no JAX.

The flags are MaxText's. libtpu refuses to start if a flag is unknown or does not suit the chip, so a generation that is
not listed here gets none.
"""

import os
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE = "0x1ae0"
# The generation of each PCI device ID.
GENERATIONS = {"0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e"}

# Gather the next weights, and reduce the gradients of replicas, while the chip computes.
OVERLAP = (
    "--xla_enable_async_all_gather=true",
    "--xla_tpu_overlap_compute_collective_tc=true",
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
)
# Fuse each gather into the computation beside it. libtpu accepts this only on v5e, though older recipes use it widely.
FUSION = (
    "--xla_tpu_enable_async_collective_fusion=true",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
NO_FUSION = ("--xla_tpu_enable_async_collective_fusion=false",)
FLAGS = {"v5e": OVERLAP + FUSION, "v5p": OVERLAP + NO_FUSION, "v6e": OVERLAP + NO_FUSION}
# Importing JAX on a TPU host adds this to the variable, so it is no sign that the user has chosen flags.
SET_BY_JAX = " --xla_tpu_use_enhanced_launch_barrier=true"


def _generation() -> str | None:
    """Return the generation of this host's TPUs, if it has any of `GENERATIONS`."""
    for vendor in PCI_DEVICES.glob("*/vendor"):
        if vendor.read_text().strip() == GOOGLE:
            device = vendor.with_name("device").read_text().strip()
            if device in GENERATIONS:  # Google's disks and network cards have the same vendor.
                return GENERATIONS[device]
    return None


def set_libtpu_flags() -> None:
    """Set `LIBTPU_INIT_ARGS`, unless the user has. Flags depend on each other, so none are added to the user's."""
    given = os.environ.get("LIBTPU_INIT_ARGS")
    if given in (None, SET_BY_JAX) and (generation := _generation()):
        os.environ["LIBTPU_INIT_ARGS"] = " ".join(FLAGS[generation]) + (given or "")
