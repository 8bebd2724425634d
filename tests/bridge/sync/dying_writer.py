"""Writes versions to the sync folder in `sys.argv[1]`, in processes that are killed.

Each line of input starts one such process: its lineage, its first and last version, and how many changes it may make to
the folder before it is killed. The line of output has the versions that it finished.
"""

import itertools
import os
import signal
import sys

import fsspec
import s3fs  # noqa: F401 (it is slow to import, so all the writers share this import)

from bridge.sync.publisher import FolderPublisher
from bridge.versions import Version
from tests.support.states import nudged, random_state

KEEP, WHOLE_EVERY = 2, 3


def weights_of(version):
    state = random_state(int(version.lineage), size=2**13)
    for _ in range(version.number):
        state = nudged(state)
    return state["weights"]


def write(url, lineage, first, last, changes):
    fs, _ = fsspec.url_to_fs(url)
    count = itertools.count()

    def dying_before(change):
        def wrapper(*arguments):
            if next(count) == changes:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments)

        return wrapper

    fs.put_file, fs.rm_file = dying_before(fs.put_file), dying_before(fs.rm_file)
    publisher = FolderPublisher(url, KEEP, {"model_type": "any"}, {"tokenizer.json": b"{}"}, whole_every=WHOLE_EVERY)
    for number in range(first, last + 1):
        version = Version(str(lineage), number)
        publisher.publish(version, weights_of(version))
        publisher.wait()
        print(number, end=" ", flush=True)


if __name__ == "__main__":
    for line in sys.stdin:
        if not os.fork():
            write(sys.argv[1], *map(int, line.split()))
            os._exit(0)
        _, status = os.wait()
        print("killed" if os.waitstatus_to_exitcode(status) == -signal.SIGKILL else f"exit-{status}", flush=True)
