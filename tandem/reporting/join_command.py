"""Tells the user the command with which another server joins a run."""

import fcntl
import logging
import os
import shlex
import socket
from contextlib import suppress
from pathlib import Path

from bridge.net import security
from bridge.net.rpc import is_loopback, is_wildcard, split_address
from bridge.redaction import redact_text
from tandem.config import RunConfig

log = logging.getLogger(__name__)

SERVER_PORT = 7701
ROUTES = Path("/proc/net/route")
# Linux's request for an interface's IPv4 address, and where that address is in the answer.
SIOCGIFADDR = 0x8915
ADDRESS_BYTES = slice(20, 24)


def own_host() -> str:
    """Return this machine's address on the interface of its default route, or else its name.

    The address comes first, because a machine's name seldom means anything outside its own cluster.
    """
    with suppress(OSError, ValueError, IndexError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as unconnected:
        routes = [line.split() for line in ROUTES.read_text().splitlines()[1:]]
        _, interface = min((int(route[6]), route[0]) for route in routes if route[1] == route[7] == "00000000")
        answer = fcntl.ioctl(unconnected, SIOCGIFADDR, interface.encode().ljust(256, b"\0"))
        return socket.inet_ntoa(answer[ADDRESS_BYTES])
    return socket.gethostname()


def join_advice(config: RunConfig, registry: str, weights: str | None = None) -> str:
    """Say how a server joins the process that listens at `registry`, and pulls from `weights` if that is another.

    The text names the token's variable, and never its value.
    """
    source = _for_others(config, weights or registry)
    folder = config.weights.folder
    lacks_base = config.lora.rank and not config.weights.write_base
    # Another machine can reach a bucket too, but may lack a local folder.
    if weights and folder and "://" in folder and redact_text(folder) == folder and not lacks_base:
        source = folder
    words = ["tandem", "serve", "--weights", source]
    is_local = is_loopback(registry)
    where = " on this machine" if is_local else ""
    if config.rollout.publish_only:  # No server can join, so it must wait to be dialled.
        host = "127.0.0.1" if is_local else "0.0.0.0"
        words += ["--listen", f"{host}:{SERVER_PORT}"]
        if not (is_local or security.token()):
            words.append("--insecure")
        where += " behind rollout.servers"
    elif (trainer := _for_others(config, registry)) != source:
        words += ["--trainer", trainer]
    if name := os.environ.get(security.NAME):
        words.insert(0, f"{security.NAME}={name}")
    needs = [f"the same {security.TOKEN}"] if security.token() else []
    if security.uses_tls():
        needs.append(f"the trusted certificate in {security.CA}")
        if config.rollout.publish_only:
            needs.append(f"its own in {security.CERT} and {security.KEY}")
    given = f", with {' and '.join(needs)}," if needs else ""
    return f"To add a server{where}{given} run: {shlex.join(words)}"


def log_join_command(config: RunConfig, registry: str, weights: str | None = None) -> None:
    log.info("%s", join_advice(config, registry, weights))


def _for_others(config: RunConfig, address: str) -> str:
    if not is_wildcard(address):
        return address
    return f"{config.trainer.hosts.advertise or own_host()}:{split_address(address)[1]}"
