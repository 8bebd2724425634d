"""Two network namespaces that a router joins, with or without NAT. None is connected to the machine's own network."""

import json
import os
import shutil
import subprocess
import time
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
    router: list[str]


def _ip(*arguments, **options):
    subprocess.run(["ip", *arguments], check=True, text=True, **options)


def _link(namespace, address, router, device, routers_address):
    _ip("-n", namespace, "link", "add", "eth0", "type", "veth", "peer", "name", device, "netns", router)
    for owner, own_device, own_address in ((namespace, "eth0", address), (router, device, routers_address)):
        _ip("-n", owner, "address", "add", f"{own_address}/24", "dev", own_device)
        _ip("-n", owner, "link", "set", own_device, "up")
    _ip("-n", namespace, "link", "set", "lo", "up")
    # Linux may report the carrier a second later, and UCX passes over an interface that has none.
    while _interface(["ip", "netns", "exec", namespace])["operstate"] != "UP":
        time.sleep(0.05)


def _interface(site):
    return json.loads(subprocess.check_output([*site, "ip", "-json", "-stats", "link", "show", "eth0"]))[0]


def bytes_sent(site):
    return _interface(site)["stats64"]["tx"]["bytes"]


@contextmanager
def _sites():
    if not (os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs root, iproute2 and nftables.")
    public, private, router = names = [f"tandem-{uuid.uuid4().hex[:8]}" for _ in range(3)]
    with ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _link(public, PUBLIC, router, "outside", ROUTER_OUTSIDE)
        _link(private, PRIVATE, router, "inside", ROUTER_INSIDE)
        _ip("-n", router, "link", "set", "lo", "up")
        _ip("-n", private, "route", "add", "default", "via", ROUTER_INSIDE)
        _ip("netns", "exec", router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        yield Sites(*(["ip", "netns", "exec", name] for name in names))


@contextmanager
def behind_nat():
    """The private site can dial the public one, which has no route back."""
    with _sites() as sites:
        subprocess.run([*sites.router, "nft", "-f", "-"], input=RULES, check=True, text=True)
        yield sites


@contextmanager
def routed():
    """The sites are on different subnets, and each reaches the other through its default gateway."""
    with _sites() as sites:
        subprocess.run([*sites.public, "ip", "route", "add", "default", "via", ROUTER_OUTSIDE], check=True)
        yield sites
