"""`tandem` with a stand-in for vLLM, which starts in a moment. All else in a server is real.

As a program it ignores the `-P -m tandem` that a launcher puts first, so `server.python` may name a wrapper of it.
"""

import asyncio
import os
import random
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from bridge.versions import NO_VERSION, to_wire
from rollout.v1 import rollout_pb2 as wire

TOKEN_SECONDS = 0.01


class Engine:
    responds, is_live, rounds_float32, needs_weights = True, True, False, False
    is_aborted = False
    context = 2**20

    def __init__(self):
        self.version, self.asleep, self._awake = NO_VERSION, False, asyncio.Lock()

    @classmethod
    async def start(cls, model, settings):
        if Path("broken").exists():
            raise SystemExit("The engine is broken.")
        if Path("spawns").exists():
            subprocess.Popen(["sleep", "3600"])  # As vLLM starts its engine's process.
        return cls()

    async def generate(self, request):
        if Path("dies").exists():
            print("The engine met an illegal instruction.", flush=True)
            os._exit(1)
        asked = request.sampling
        draws = random.Random(asked.seed)
        for position in range(asked.max_new_tokens):
            await asyncio.sleep(TOKEN_SECONDS)
            if self.is_aborted:
                yield wire.GenerateResponse(finish_reason=wire.FINISH_REASON_ABORT)
                return
            async with self._awake:
                span = wire.VersionSpan(version=to_wire(self.version), start=position, end=position + 1)
            end = wire.FINISH_REASON_LENGTH if span.end == asked.max_new_tokens else None
            yield wire.GenerateResponse(
                tokens=[draws.randrange(6, 42)], log_probs=[-4], weight_versions=[span], finish_reason=end
            )

    def abort_requests(self):
        self.is_aborted = True

    async def set_version(self, version):
        self.version = version

    async def load(self, update, version, keep_cache):
        async with self._awake:
            self.version = version

    def stage_adapter(self, weights, adapter):
        pass

    async def load_adapter(self, version, keep_cache):
        await self.load(None, version, keep_cache)

    @asynccontextmanager
    async def sleeping(self, may_discard=None):
        async with self._awake:
            self.asleep = True
            yield
            self.asleep = False

    async def watch(self):
        await asyncio.Event().wait()

    def close(self):
        pass


def write_program(folder):
    path = folder / "light-python"
    root = Path(__file__).parents[2]
    path.write_text(f"#!/bin/sh\nPYTHONPATH='{root}' exec '{sys.executable}' -m tests.support.light_server \"$@\"\n")
    path.chmod(0o755)
    return path


if __name__ == "__main__":
    from tandem.cli import main

    sys.modules["rollout.server.engine"] = sys.modules[__name__]
    sys.argv[1:] = sys.argv[sys.argv.index("serve") :]
    main()
