"""A vLLM engine takes most of a minute to start, so each of these serves many tests."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import grpc
import numpy as np
import pytest
from safetensors.numpy import save_file

from bridge import WEIGHTS_SEQ_NO, WeightStore
from bridge.convert.folders import convert
from bridge.hf.model_folder import ModelFolder
from bridge.net.rpc import Server
from bridge.sync.publisher import FolderPublisher
from bridge.sync.weight_source import is_address
from bridge.transfer.service import WeightService
from bridge.versions import Version, to_wire
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.support import models
from tests.support.certificates import tls_environment
from tests.support.processes import Command, free_address
from tests.support.tiers import repeat

TOKEN = "shared by the tests"
METADATA = [("authorization", f"Bearer {TOKEN}")]
ROOT = Path(__file__).parents[2]
ENGINE_ARGS = {"kv_cache_memory_bytes": 2**26, "worker_extension_cls": "tests.e2e.probe.Probe"}
FIRST_PROMPT = [n % 64 for n in range(256)]
# By name: the model, what it follows, and further flags. vLLM runs Qwen3 natively, and the others through transformers.
SERVERS = {
    "llama": ("llama", free_address, []),
    "qwen3": ("qwen3", free_address, ["--served-model-name", "policy", "--tool-call-parser", "hermes"]),
    "folder": ("qwen2-yarn", lambda: "sync", []),
    "adapting": ("llama", free_address, ["--max-lora-rank", "4"]),
    "fp8": ("glm4-moe-blocks", free_address, ["--quantization", "fp8"]),
    "draining": ("qwen2", free_address, ["--drain", "--tensor-parallel-size", "2"]),
    "gpt-oss": ("gpt-oss", free_address, ["--tensor-parallel-size", "2"]),
    # As on a GPU: the weights stay in bfloat16, and only the head computes in float32.
    "bfloat16": ("qwen3-moe", free_address, ["--engine-args", json.dumps(ENGINE_ARGS | {"dtype": "bfloat16"})]),
}


def whole(replies):
    """A stream's replies as one, with one span for each version."""
    joined, spans = wire.GenerateResponse(), []
    for reply in replies:
        assert [span.start for span in reply.weight_versions][:1] == [len(joined.tokens)][: len(reply.tokens)]
        joined.MergeFrom(reply)
        assert joined.weight_versions[-1].end == len(joined.tokens)
    for _, run in groupby(joined.weight_versions, lambda span: span.version):
        run = list(run)
        spans.append(wire.VersionSpan(version=run[0].version, start=run[0].start, end=run[-1].end))
    joined.ClearField("weight_versions")
    joined.weight_versions.extend(spans)
    return joined


@dataclass
class Served:
    model: Path
    source: str
    command: Command
    address: str
    channel: grpc.Channel
    first_reply: wire.GenerateResponse = None  # To FIRST_PROMPT, before any test has published to it.

    @property
    def url(self):
        return re.search(r"routes are at (\S+)\.", self.command.output)[1]

    def start(self, prompt, minimum=None, exact=None, **sampling):
        request = wire.GenerateRequest(
            tokens=prompt,
            sampling=wire.SamplingParams(**{"max_new_tokens": 8, "ignore_eos": True} | sampling),
            min_version=minimum and to_wire(minimum),
            exact_version=exact and to_wire(exact),
        )
        return RolloutServiceStub(self.channel).Generate(request, metadata=METADATA, timeout=300)

    def generate(self, prompt, minimum=None, **sampling):
        return whole(self.start(prompt, minimum, **sampling))

    def assert_samples_from(self, reference, minimum=None, prompt=range(3, 40), temperature=1.0):
        reply = self.generate(prompt, minimum, temperature=temperature, seed=0)
        expected = models.response_log_probs(reference, [*prompt, *reply.tokens], 8, temperature).detach()
        np.testing.assert_allclose(reply.log_probs, expected, atol=2e-4, rtol=0)
        return reply

    @property
    def swaps(self):
        """How each version so far was loaded, by the server's log."""
        return re.findall(r"after a pause of [\d.]+ s\. \w+ weights were ([\w ]+)\.", self.command.output)

    def assert_equals_cold_load(self, weights):
        """Compare each worker's checksums with those of a model that vLLM builds from `weights` (see `probe.py`)."""
        self.generate([1])  # It is awake, and has no swap under way.
        folder = self.command.log.parent / "cold"
        ranks = 2 if "--tensor-parallel-size" in self.command.process.args else 1
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        for rank in range(ranks):
            (folder / f"{rank}.question").touch()
        self.generate([1])
        for rank in range(ranks):
            live, cold = json.loads((folder / f"{rank}.json").read_text())
            assert live
            assert live == cold

    @contextmanager
    def publishing(self, listen=None):
        """Gives a function that publishes the next version of a new lineage, where this server looks for it."""
        store = WeightStore()

        def publish(weights, **options):
            store.push({WEIGHTS_SEQ_NO: store.get_version() + 1, "weights": weights}, **options)
            version = Version(store.lineage, store.get_version())
            if not is_address(self.source):
                folder = FolderPublisher(self.source, 2, options.get("config", ModelFolder(self.model).config), {})
                folder.publish(version, weights)
                folder.wait()
            return version

        publish.service = WeightService(store)
        listen = listen or (self.source if is_address(self.source) else "127.0.0.1:0")
        with Server(listen, publish.service.as_services()) as server:
            publish.address = server.address
            yield publish


@pytest.fixture(scope="package", autouse=True)
def certificates(tmp_path_factory):
    """Everything in this folder runs behind a token and TLS."""
    folder = tmp_path_factory.mktemp("tls")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (tls_environment(folder) | {"TANDEM_TOKEN": TOKEN}).items():
            patch.setenv(name, value)
        yield folder


class RunningServers(dict):
    """The servers that tests share, by name."""

    def __init__(self):
        self.stack = ExitStack()

    def stop(self):
        for served in self.values():  # All at once, since each takes some seconds.
            served.command.process.terminate()
        self.clear()
        self.stack.close()


@pytest.fixture(scope="package")
def running_servers(certificates):
    running = RunningServers()
    yield running
    running.stop()


@pytest.fixture(scope="module", autouse=True)
def _free_memory(request, running_servers):
    """The files that use the shared servers run first. Later ones need those gigabytes for servers of their own."""
    if not any("servers" in item.fixturenames for item in request.session.items if item.path == request.path):
        running_servers.stop()


@pytest.fixture(scope="package")
def servers(tiny, certificates, running_servers, tmp_path_factory):
    """Gives a server by its name. It started on a model that went through the converter both ways."""
    running, stack = running_servers, running_servers.stack
    credentials = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())

    def start(variant, source, flags):
        folder, source = tmp_path_factory.mktemp(variant), source()
        convert(str(tiny(variant)), folder / "checkpoint")
        convert(str(folder / "checkpoint"), folder / "export", shard_size="200KB")
        flags = ["--weights", source, "--http", "127.0.0.1:0", "--engine-args", json.dumps(ENGINE_ARGS), *flags]
        flags.append("--colocate")  # So that a test may put it to sleep.
        if is_address(source):  # It is dialled, so that a run which also lists it sees one server.
            flags += ["--trainer", source, "--listen", "127.0.0.1:0"]
        command = stack.enter_context(Command(folder / "serve.log", "serve", "export", *flags, PYTHONPATH=str(ROOT)))
        command.wait_for("Listening on")
        address = re.search(r"Listening on (\S+)\.", command.output)[1]
        channel = stack.enter_context(grpc.secure_channel(address, credentials))
        return Served(tiny(variant), source if is_address(source) else str(folder / source), command, address, channel)

    def server(name):
        if name not in running:
            running[name] = start(*SERVERS[name])
            running[name].first_reply = running[name].generate(FIRST_PROMPT, seed=0)
        return running[name]

    return server


@pytest.fixture(params=["llama", repeat("qwen3"), repeat("folder")])
def served(servers, request):
    return servers(request.param)


@pytest.fixture
def publish(served):
    with served.publishing() as publish:
        yield publish
