"""A server behind NAT joins with one command. It has no model, no TLS key, and no way to be dialled."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import nat
from tests.support.processes import Command, assert_learnt, write_project

GUIDE = Path(__file__).parents[2] / "docs/guides/rented-gpu.md"
TRAINER = f"{nat.PUBLIC}:7700"


def sockets(site, state):
    """The local and the remote address of each of the site's TCP sockets in this state."""
    listed = subprocess.run([*site, "ss", "-Htn", "state", state], check=True, capture_output=True, text=True).stdout
    return [line.replace("[::ffff:", "").replace("]", "").split()[2:4] for line in listed.splitlines()]


def from_the_guide(command):
    """Split one of the guide's commands into its variables and the arguments of `tandem`."""
    variables, _, arguments = command.replace("203.0.113.7", nat.PUBLIC).partition(" tandem ")
    unset = dict.fromkeys(("TANDEM_TLS_CA", "TANDEM_TLS_CERT", "TANDEM_TLS_KEY"), "")
    return unset | dict(each.split("=") for each in variables.split()), arguments.split()


def test_a_run_learns_with_its_only_server_behind_nat(tiny, tmp_path):
    home, rented = tmp_path / "home", tmp_path / "rented"
    home.mkdir(), rented.mkdir()
    write_project(home, tiny("qwen3"))
    certify, *commands = re.findall(r"```sh\n(.*?)\n```", GUIDE.read_text().replace("\\\n", ""), re.DOTALL)
    subprocess.run(certify.split(), cwd=home, check=True, capture_output=True)
    shutil.copy(home / "cert.pem", rented)
    (at_home, train), (remote, serve) = map(from_the_guide, commands)
    train += ["--rollout.max-staleness", "0"]  # So that `logprob_gap` checks every version.
    serve += ["--cache-dir", "cache", "--engine-args", json.dumps({"kv_cache_memory_bytes": 2**26})]
    with (
        nat.behind_nat() as sites,
        Command(rented / "serve.log", *serve, prefix=sites.private, **remote) as server,
        Command(home / "train.log", *train, prefix=sites.public, **at_home) as trainer,
    ):
        server.wait_for("Taking work from")
        callers = {remote for local, remote in sockets(sites.public, "established") if local == TRAINER}
        assert {address.partition(":")[0] for address in callers} == {nat.ROUTER_OUTSIDE}
        assert all(local.startswith(("127.", "[::1")) for local, _ in sockets(sites.private, "listening"))
        dial_back = [sys.executable, "-c", f"import socket; socket.create_connection(('{nat.PRIVATE}', 1))"]
        assert (
            "Network is unreachable" in subprocess.run([*sites.public, *dial_back], capture_output=True).stderr.decode()
        )
        trainer.finish()
    assert_learnt(home / "run")
