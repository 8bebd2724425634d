"""A real Slurm cluster on this machine, in namespaces of its own, which have no network beyond loopback."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
PATIENCE_SECONDS = 600

# Each node has a slurmd of its own. A node's name is an address, so that a job can connect to it.
CONFIG = """
ClusterName=tandem
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=127.0.0.[1-{nodes}] Port=[17001-{last_port}] CPUs=8 RealMemory=8000 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""
# The first process of the namespace. When it is killed, the kernel ends all the others.
DAEMONS = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, getaddrinfo would find no IPv4 address for Slurm.
hostname localhost
munged --foreground --force --socket=munge.socket --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
for node in $(seq {nodes}); do mkdir "127.0.0.$node"; slurmd -D -N "127.0.0.$node" & done
touch started
wait
"""


class Slurm:
    def __init__(self, folder, daemons):
        self._folder, self._daemons = folder, daemons

    def run(self, *command, cwd="/", **variables):
        """Run one of Slurm's commands, and return its output."""
        environment = os.environ | {"PATH": PATH, "SLURM_CONF": str(self._folder / "slurm.conf")} | variables
        inside = ["nsenter", f"--target={self._daemons.pid}", "--net", "--uts", *map(str, command)]
        return subprocess.run(inside, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    def job(self, number):
        """The job's fields, such as JobState."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def until(self, condition, explain=lambda: ""):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            is_hopeful = self._daemons.poll() is None and time.monotonic() < deadline
            assert is_hopeful, (self._folder / "daemons.log").read_text() + explain()
            time.sleep(0.3)


@contextmanager
def slurm_cluster(nodes, gpus):
    """Give a cluster whose nodes each claim to have `gpus` GPUs. It skips the test without Slurm or root."""
    if os.geteuid() or not all(shutil.which(program, path=PATH) for program in PROGRAMS):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs root, slurm-wlm, munge and iproute2.")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # A socket's path must be short.
        folder = Path(name)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=name, nodes=nodes, gpus=gpus, last_port=17000 + nodes))
        for gpu in range(gpus):  # Slurm numbers the GPUs by their files, and needs nothing else from them.
            (folder / f"gpu{gpu}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text("".join(f"Name=gpu File={folder}/gpu{gpu}\n" for gpu in range(gpus)))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        namespaces = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with (folder / "daemons.log").open("w") as log:
            daemons = psutil.Popen(
                [*namespaces, "bash", "-ec", DAEMONS.format(nodes=nodes)],
                cwd=folder,
                env={"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")},
                stdout=log,
                stderr=log,
            )
        try:
            slurm = Slurm(folder, daemons)
            slurm.until((folder / "started").exists)
            slurm.until(lambda: slurm.run("sinfo", "--noheader", "--format=%T %D").split() == ["idle", str(nodes)])
            yield slurm
        finally:
            processes = daemons.children(recursive=True) if daemons.poll() is None else []
            daemons.kill()
            psutil.wait_procs([daemons, *processes], timeout=10)
