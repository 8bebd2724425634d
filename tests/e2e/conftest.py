"""A vLLM engine takes most of a minute to start, so each of these serves many tests."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import pytest

from bridge.service import to_wire
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tests import models
from tests.processes import Command, free_address

TOKEN = "shared by the tests"


@dataclass
class Served:
    model: Path
    source: str | None
    command: Command
    channel: grpc.Channel

    def start(self, prompt, minimum=None, **sampling):
        sampling = wire.SamplingParams(**{"max_new_tokens": 8, "ignore_eos": True} | sampling)
        request = wire.GenerateRequest(tokens=prompt, sampling=sampling, min_version=minimum and to_wire(minimum))
        return RolloutServiceStub(self.channel).Generate(request, metadata=[("authorization", f"Bearer {TOKEN}")])

    def generate(self, prompt, minimum=None, **sampling):
        [reply] = self.start(prompt, minimum, **sampling)
        return reply

    def assert_samples_from(self, reference, minimum=None, prompt=range(3, 40), temperature=1.0):
        reply = self.generate(prompt, minimum, temperature=temperature, seed=0)
        expected = models.response_log_probs(reference, [*prompt, *reply.tokens], 8, temperature).detach()
        np.testing.assert_allclose(reply.log_probs, expected, atol=2e-4, rtol=0)
        return reply


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", TOKEN)


@pytest.fixture(scope="package")
def servers(tiny, tmp_path_factory):
    """Gives a family's server. It started on a model that went through the converter both ways."""
    with ExitStack() as stack:
        running = {}

        def server(variant):
            if variant not in running:
                folder, source = (
                    tmp_path_factory.mktemp(variant),
                    None if variant.startswith("qwen2") else free_address(),
                )
                for paths in ((tiny(variant), "checkpoint"), ("checkpoint", "export", "--max-shard-size", "200KB")):
                    stack.enter_context(Command(folder / "convert.log", "convert-checkpoint", *paths)).finish()
                flags = [
                    "--engine-args",
                    '{"kv_cache_memory_bytes": 67108864}',
                    *(["--weights", source] if source else []),
                ]
                command = stack.enter_context(
                    Command(folder / "serve.log", "serve", "export", *flags, TANDEM_TOKEN=TOKEN)
                )
                command.wait_for("Listening on")
                channel = grpc.insecure_channel(re.search(r"Listening on (\S+)\.", command.output)[1])
                running[variant] = Served(tiny(variant), source, command, stack.enter_context(channel))
            return running[variant]

        yield server


# vLLM runs Llama through transformers' own modules, and Qwen3 through modules of its own.
@pytest.fixture(params=["llama", "qwen3"])
def served(servers, request):
    return servers(request.param)
