"""Two network namespaces that a NAT router joins. Neither is connected to the machine's own network."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

# Addresses that are reserved for documentation, and a private one.
PUBLIC, ROUTER_OUTSIDE = "198.51.100.1", "198.51.100.2"
PRIVATE, ROUTER_INSIDE = "10.0.0.2", "10.0.0.1"
RULES = """
table ip router {
    chain out { type nat hook postrouting priority 100; oifname "outside" masquerade; }
    chain through { type filter hook forward priority 0; iifname "outside" ct state new drop; }
}
"""


class Sites(NamedTuple):
    """For each site, the words that run a command there."""

    public: list[str]
    private: list[str]


def _ip(*arguments, **options):
    subprocess.run(["ip", *arguments], check=True, text=True, **options)


def _link(namespace, address, router, device, routers_address):
    _ip("-n", namespace, "link", "add", "eth0", "type", "veth", "peer", "name", device, "netns", router)
    for owner, own_device, own_address in ((namespace, "eth0", address), (router, device, routers_address)):
        _ip("-n", owner, "address", "add", f"{own_address}/24", "dev", own_device)
        _ip("-n", owner, "link", "set", own_device, "up")
    _ip("-n", namespace, "link", "set", "lo", "up")


@contextmanager
def behind_nat():
    """The private site can dial the public one, which has no route back."""
    if not (os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs root, iproute2 and nftables.")
    public, router, private = names = [f"tandem-{uuid.uuid4().hex[:8]}" for _ in range(3)]
    with ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _link(public, PUBLIC, router, "outside", ROUTER_OUTSIDE)
        _link(private, PRIVATE, router, "inside", ROUTER_INSIDE)
        _ip("-n", private, "route", "add", "default", "via", ROUTER_INSIDE)
        _ip("netns", "exec", router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        _ip("netns", "exec", router, "nft", "-f", "-", input=RULES)
        yield Sites(["ip", "netns", "exec", public], ["ip", "netns", "exec", private])
