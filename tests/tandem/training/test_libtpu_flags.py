import os
import sys

import pytest
from jax._src import cloud_tpu_init, hardware_utils

from tandem.training import libtpu_flags, process_setup

GOOGLE = hardware_utils._GOOGLE_PCI_VENDOR_ID
DEVICE_IDS = {version.name: device for device, version in hardware_utils._TPU_PCI_DEVICE_IDS.items()}
NETWORK_CARD = GOOGLE, "0x0042"


@pytest.fixture
def flags_on(monkeypatch, tmp_path):
    """Configure the process on a host with these PCI devices, and return `LIBTPU_INIT_ARGS`."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "setswitchinterval", lambda seconds: None)
    monkeypatch.setattr(process_setup, "find_spec", lambda name: name == "libtpu")
    monkeypatch.setattr(libtpu_flags, "PCI_DEVICES", tmp_path)

    def configure(*devices):
        for slot, (vendor, device) in enumerate(devices):
            (tmp_path / str(slot)).mkdir()
            (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
            (tmp_path / str(slot) / "device").write_text(f"{device}\n")
        process_setup.configure_process(several_hosts=True)
        return os.environ.get("LIBTPU_INIT_ARGS")

    return configure


@pytest.mark.parametrize(("generation", "fusion"), [("v5e", "true"), ("v5p", "false"), ("v6e", "false")])
def test_gathers_are_asynchronous_and_only_a_v5e_fuses_them(flags_on, generation, fusion):
    flags = flags_on(NETWORK_CARD, (GOOGLE, DEVICE_IDS[generation]), NETWORK_CARD).split()
    assert "--xla_enable_async_all_gather=true" in flags
    assert f"--xla_tpu_enable_async_collective_fusion={fusion}" in flags


@pytest.mark.parametrize(
    "device", [(GOOGLE, DEVICE_IDS["v4"]), (GOOGLE, DEVICE_IDS["tpu7x"]), NETWORK_CARD, ("0x8086", DEVICE_IDS["v5e"])]
)
def test_other_devices_get_no_flags(flags_on, device):
    assert flags_on(device) is None


@pytest.mark.parametrize("given", ["", "--xla_enable_async_all_gather=false"])
def test_the_users_own_flags_are_left_as_they_are(flags_on, given):
    os.environ["LIBTPU_INIT_ARGS"] = given
    assert flags_on((GOOGLE, DEVICE_IDS["v5e"])) == given


def test_the_flags_are_also_set_in_a_program_that_has_imported_jax(flags_on, monkeypatch):
    monkeypatch.setattr(cloud_tpu_init, "running_in_cloud_tpu_vm", False)
    monkeypatch.setattr(cloud_tpu_init.config, "update", lambda name, value: None)
    os.environ["JAX_FORCE_TPU_INIT"] = "1"
    cloud_tpu_init.cloud_tpu_init()  # Importing JAX calls this. It only sets variables and options.
    from_jax = os.environ["LIBTPU_INIT_ARGS"].split()
    assert {*from_jax, "--xla_enable_async_all_gather=true"} < set(flags_on((GOOGLE, DEVICE_IDS["v5p"])).split())
