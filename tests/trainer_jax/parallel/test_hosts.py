"""Two real processes, joined over loopback."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import free_address

pytestmark = pytest.mark.slow

PROGRAM = """
import contextlib, json, sys
import jax, numpy as np
from jax.experimental import multihost_utils
from jax._src import cache_key
from trainer_jax.engine import compiling
from trainer_jax.parallel import hosts, lockstep
from trainer_jax.settings import HostSettings

index, coordinator, cache = sys.argv[1:]
hosts.join(HostSettings(count=2, index=index, coordinator=coordinator))
hosts.PIECE_BYTES, sizes, broadcast = 8192, [], multihost_utils.broadcast_one_to_all
multihost_utils.broadcast_one_to_all = lambda array, sends: sizes.append(array.nbytes) or broadcast(array, sends)
values = "small", " " * 8190, list(range(20_000))  # The second fills one piece exactly.
arrived = [hosts.share(None if hosts.index() else value) == value for value in values]

events, hits = [], {}
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def try_cache(case, folder):
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_enable_compilation_cache", True)
    compiling.share_cache(folder)
    for _ in range(2):
        hosts.gather(None)
        events.clear()
        jax.jit(lambda x: 2 * x).lower(jax.ShapeDtypeStruct((8,), "int32", sharding=spread)).compile()
    hits[case] = any(event.endswith("cache_hits") for event in events)

spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
# Whether a program's key depends on the host is up to the backend.
cache_key._hash_accelerator_config = lambda key, devices: key.update(index.encode())
try_cache("own keys", f"{cache}/a")
cache_key._hash_accelerator_config = cache_key._hash_devices
try_cache("own folders", f"{cache}/b{index}")
try_cache("shared", f"{cache}/c")
largest, calls = max(sizes), []
total = lambda: jax.jit(lambda x: x.sum()).lower(jax.ShapeDtypeStruct((8,), "int32", sharding=spread))
program = ((lambda: total())() if hosts.index() else total()).as_text(debug_info=True)
lockstep.register(own := {index})  # A set has no JSON form, so it can arrive only as this host's own.

@lockstep.on_every_host(recoverable=True)
def inner():
    calls.append("inner")

@lockstep.on_every_host(recoverable=True)
def outer(batches, registered, secret, *, rate):
    arrays = [[batch["x"].dtype.name, batch["x"].tolist()] for batch in batches]
    calls.append([arrays, registered is own, secret.value, rate])
    inner()

@lockstep.on_every_host(recoverable=True)
def fail():
    raise ValueError

if hosts.index():
    lockstep.follow()
else:
    with contextlib.suppress(ValueError):
        fail()
    with contextlib.suppress(TypeError):
        outer([], object(), None, rate=0)
    arrays = np.array([[-1, 2, 3]], np.int16), np.arange(3000, dtype=np.float32)
    outer(({"x": array} for array in arrays), own, lockstep.LeaderOnly("secret"), rate=0.5)
    lockstep.release()
print(json.dumps({"arrived": arrived, "largest": largest, "hits": hits, "calls": calls, "program": program}))
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    arguments = free_address(), tmp_path_factory.mktemp("compiled")
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    commands = ([sys.executable, "-c", PROGRAM, index, *arguments] for index in "01")
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for command in commands]
    try:
        return [json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_value_of_any_size_reaches_every_process_in_pieces_of_bounded_size(reports):
    for report in reports:
        assert report["arrived"] == [True] * 3
        assert report["largest"] == 8192


def test_either_every_process_finds_a_program_in_the_cache_or_none_does(reports):
    for report in reports:
        assert report["hits"] == {"own keys": False, "own folders": False, "shared": True}


def test_a_program_is_the_same_on_hosts_that_reach_it_through_different_calls(reports):
    assert reports[0]["program"] == reports[1]["program"]


def test_after_calls_that_failed_every_host_runs_the_next_one_once_with_the_same_arrays(reports):
    arrays = [["int16", [[-1, 2, 3]]], ["float32", list(range(3000))]]
    assert [report["calls"] for report in reports] == [
        [[arrays, True, "secret", 0.5], "inner"],
        [[arrays, True, None, 0.5], "inner"],
    ]
