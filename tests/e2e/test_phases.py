"""Prefill and decode on separate servers, with real vLLM and NIXL."""

import asyncio
import json
import random
import re
import shutil
import socket
import uuid
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import psutil
import pytest

from bridge.versions import Version, to_wire
from rollout.client.pool import ServerPool
from rollout.context import request_context
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.e2e.conftest import METADATA, Served
from tests.support import models, nat
from tests.support.certificates import tls_environment
from tests.support.models import weights_of
from tests.support.processes import Command, read_lines, write_project

GROUPS = """
[server]
engine_args = { kv_cache_memory_bytes = 67108864 }
[server.groups.prompts]
phase = "prefill"
[server.groups.responses]
phase = "decode"
"""
# The run would be over in seconds, so its first step waits for the slower server.
WAITING_REWARD = """
import os, time
def share_of_digits(args, sample):
    while not os.path.exists(os.path.join(os.path.dirname(__file__), "joined")):
        time.sleep(0.1)
    return sum(map(str.isdigit, sample.response)) / args.max_new_tokens
"""
BLOCK = 4  # The tokens in a block of a CPU's cache.


def listening_hosts(processes):
    sockets = [each for process in processes for each in process.net_connections("inet")]
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]


def write_long_prompts(model, folder, groups=""):
    """Write a project whose prompts have just over 200 tokens, and return the flags to train it with."""
    config = write_project(folder, model)
    config.write_text(config.read_text().replace('[eval]\npath = "tasks.jsonl"\n', groups))
    (folder / "reward.py").write_text(WAITING_REWARD)
    draws = random.Random(0)
    rows = [{"prompt": " ".join(draws.choices("abcdefghijklm", k=200 + row % 8)), "label": row} for row in range(64)]
    (folder / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    patience = ("--rollout.server-timeout", 120, "--rollout.rm-timeout", 600)
    return ("--trainer.steps", 10, "--trainer.tokens-per-microbatch", 512, *patience)


def run_with_phases(model, folder, *flags):
    """Train with servers that the run starts. Check their sockets and the steps, and return the rewards."""
    flags = (*write_long_prompts(model, folder, GROUPS), *flags)
    with Command(folder / "log", "run", "config.toml", *flags) as command:
        command._until(lambda: command.output.count(" joined.") == 2 or command.process.poll() is not None)
        engines = [each for each in command.survivors() if "EngineCore" in each.name()]
        assert [bool(listening_hosts([engine])) for engine in engines] == [True, True], command.output
        assert set(listening_hosts(command.survivors())) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        (folder / "joined").touch()
        command.finish()
    return checked_rewards(folder)


def checked_rewards(folder):
    """Check each step's gap and who computed its prompts, and return the rewards."""
    steps = read_lines(folder / "run" / "metrics.jsonl")
    assert all(line["logprob_gap"] < 1e-3 for line in steps)
    # Each of a step's 4 prompts is computed once. Its load and each of its 8 requests compute at most one block.
    handed_over = [
        line
        for line in steps
        if 4 * 200 <= line["prefill_prompt_tokens"] <= 4 * 220 and 0 < line["decode_prompt_tokens"] <= 4 * 9 * BLOCK
    ]
    assert len(handed_over) >= 7, steps  # The decode server may begin alone, and does not wait long for a slow swap.
    return [line["reward"] for line in steps]


def test_a_run_learns_while_its_decode_server_computes_no_prompt_and_all_listens_on_loopback(tiny, tmp_path):
    rewards = run_with_phases(tiny(), tmp_path)
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.4


@pytest.mark.matrix
def test_adapters_and_kept_tokens_work_with_phases(tiny, tmp_path):
    run_with_phases(tiny(), tmp_path, "--lora.rank", 4, "--rollout.top-p", 0.9)


@pytest.mark.matrix
def test_caches_cross_a_router_between_two_network_namespaces(tiny, tmp_path):
    trainer = f"{nat.ROUTER_INSIDE}:7700"
    flags = (*write_long_prompts(tiny(), tmp_path), "--weights.listen", trainer, "--rollout.max-staleness", 0)
    # Two machines share no memory, so UCX may not use that here either.
    variables = tls_environment(tmp_path / "tls", [nat.ROUTER_INSIDE]) | {"UCX_TLS": "tcp"}
    with nat.routed() as sites, ExitStack() as stack:

        def start(name, site, *arguments):
            return stack.enter_context(Command(tmp_path / f"{name}.log", *arguments, prefix=site, **variables))

        train = start("train", sites.router, "train", "config.toml", *flags)
        serve = ("serve", tiny(), "--weights", trainer, "--engine-args", '{"kv_cache_memory_bytes": 67108864}')
        servers = [
            start(phase, site, *serve, "--phase", phase, "--kv-host", host, "--insecure")
            for phase, site, host in (("prefill", sites.public, nat.PUBLIC), ("decode", sites.private, nat.PRIVATE))
        ]
        for server in servers:
            server.wait_for("Taking work from")
        before = nat.bytes_sent(sites.public)
        (tmp_path / "joined").touch()
        train.finish()
        sent = nat.bytes_sent(sites.public) - before
    rewards = checked_rewards(tmp_path)
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.4
    config = json.loads((tiny() / "config.json").read_text())
    floats_per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    assert sent > 7 * 4 * 200 * floats_per_token * 4  # The caches of 7 steps, in float32.


def reserved_address(stack):
    """An address for a source to listen on later. Meanwhile NIXL cannot get it as one of its many random ports."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


class Pair:
    """A prefill and a decode server that are dialled. Each has its own copy of the model, and its own source."""

    def __init__(self, stack, model, folder, certificates):
        self.model, commands, sources = model, [], [reserved_address(stack) for _ in range(2)]
        for phase, source in zip(("prefill", "decode"), sources, strict=True):
            shutil.copytree(model, folder / phase)
            flags = ["--phase", phase, "--weights", source, "--listen", "127.0.0.1:0"]
            flags += ["--engine-args", '{"kv_cache_memory_bytes": 67108864}']
            # Over TCP, as between machines, a transfer needs the prefill server's process to run.
            commands.append(
                stack.enter_context(Command(folder / f"{phase}.log", "serve", phase, *flags, UCX_TLS="tcp"))
            )
        credentials = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())
        served = []
        for command, source in zip(commands, sources, strict=True):
            command.wait_for("Listening on")
            address = re.search(r"Listening on (\S+)\.", command.output)[1]
            channel = stack.enter_context(grpc.secure_channel(address, credentials))
            served.append(Served(model, source, command, address, channel))
        self.prefill, self.decode = served

    def ask(self, served, **fields):
        return RolloutServiceStub(served.channel).Generate(wire.GenerateRequest(**fields), metadata=METADATA)

    def cache_of(self, prompt, version):
        return next(self.ask(self.prefill, tokens=prompt, prefill=True, exact_version=to_wire(version))).cache

    def load(self, prompt, cache):
        return next(self.ask(self.decode, tokens=prompt, load_cache=cache)).cache_result

    def computed_by_decode(self, prompt, weights, version):
        reply = self.decode.assert_samples_from(models.reference(self.model, weights), version, prompt)
        return reply.computed_prompt_tokens

    @contextmanager
    def publishing(self):
        """Gives a function that publishes the next version of a new lineage to some servers, and waits for them."""
        with self.prefill.publishing() as to_prefill, self.decode.publishing() as to_decode:
            lineage = uuid.uuid4().hex

            def publish(weights, *servers):
                for served in servers or (self.prefill, self.decode):
                    version = (to_prefill if served is self.prefill else to_decode)(weights, lineage=lineage)
                    served.generate([1], version)
                return version

            yield publish


def random_prompt(seed, length=150):
    return random.Random(seed).choices(range(3, 60), k=length)


@pytest.mark.matrix
@pytest.mark.parametrize("variant", ["qwen3.5-moe", "gemma3"])
def test_a_group_samples_as_transformers_does_from_a_recurrent_state_or_a_window(tiny, tmp_path, certificates, variant):
    async def sample(pool, prompt):
        with request_context(group=tuple(prompt)):
            params = {"max_new_tokens": 8, "ignore_eos": True}
            return await asyncio.gather(*(pool.generate(prompt, params) for _ in range(4)))

    with ExitStack() as stack:
        pair = Pair(stack, tiny(variant), tmp_path, certificates)
        publish = stack.enter_context(pair.publishing())
        pool = ServerPool([pair.prefill.address, pair.decode.address], timeout=120)
        for seed, length in enumerate((400, 385, 386)):
            folder, prompt = models.write_model(tmp_path / str(seed), variant, seed + 1), random_prompt(0, length)
            pool.router.newest = publish(weights_of(folder))
            reference = models.reference(folder)
            for response in asyncio.run(sample(pool, prompt)):
                expected = models.response_log_probs(reference, prompt + response.tokens, 8)
                np.testing.assert_allclose(response.log_probs, expected.detach(), atol=2e-4, rtol=0)
            counts = pool.prefiller.take_metrics()
            assert length / 2 < counts["prefill_prompt_tokens"] <= length + 1
            assert counts["decode_prompt_tokens"] <= 5 * (length - counts["prefill_prompt_tokens"] + 2)
        if "moe" in variant:
            with pytest.raises(grpc.RpcError, match="Routing replay does not work") as refusal:
                next(pair.ask(pair.decode, tokens=prompt, routing_start=0))
            assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory, certificates):
    with ExitStack() as stack:
        yield Pair(stack, tiny(), tmp_path_factory.mktemp("pair"), certificates)


@pytest.mark.matrix
def test_a_cache_is_used_only_under_the_version_that_made_it(pair):
    first, second, third = (weights_of(pair.model, seed) for seed in (1, 2, 3))
    prompts = [random_prompt(seed) for seed in range(5)]
    with pair.publishing() as publish:
        version = publish(first)
        assert pair.load(prompts[0], pair.cache_of(prompts[0], version)) == wire.CACHE_RESULT_LOADED
        assert pair.computed_by_decode(prompts[0], first, version) == 150 % BLOCK

        # The decode server swaps after one load, and before another.
        assert pair.load(prompts[1], pair.cache_of(prompts[1], version)) == wire.CACHE_RESULT_LOADED
        cache = pair.cache_of(prompts[2], version)
        newer = publish(second, pair.decode)
        assert pair.load(prompts[2], cache) == wire.CACHE_RESULT_OTHER_VERSION
        assert [pair.computed_by_decode(prompt, second, newer) for prompt in prompts[1:3]] == [150, 150]

        # The prefill server can swap only once its blocks are free, and it did not wait for their lease to run out.
        publish(second, pair.prefill)
        assert "expired" not in pair.prefill.command.output
        with pytest.raises(grpc.RpcError, match="not the one requested"):
            pair.cache_of(prompts[3], version)
        assert pair.load(prompts[3], pair.cache_of(prompts[3], newer)) == wire.CACHE_RESULT_LOADED
        assert pair.computed_by_decode(prompts[3], second, newer) == 150 % BLOCK
        cache = pair.cache_of(prompts[4], newer)

    with pair.publishing() as publish:  # A resumed trainer reuses the number.
        publish(first, pair.decode)
        resumed = publish(third, pair.decode)
        assert resumed == Version(resumed.lineage, newer.number)
        assert pair.load(prompts[4], cache) == wire.CACHE_RESULT_OTHER_VERSION
        assert pair.computed_by_decode(prompts[4], third, resumed) == 150


@pytest.mark.matrix
def test_a_damaged_cache_is_refused_or_fails_and_the_decode_server_lives(pair):
    weights, prompt = weights_of(pair.model, 4), random_prompt(5)
    with pair.publishing() as publish:
        version = publish(weights)
        cache = pair.cache_of(prompt, version)

        def damaged(**changes):
            copy = wire.PromptCache.FromString(cache.SerializeToString())
            copy.location_json = json.dumps(json.loads(cache.location_json) | changes)
            return copy

        with pytest.raises(grpc.RpcError, match="of another prompt"):
            pair.load(prompt[::-1], cache)
        with pytest.raises(grpc.RpcError, match="malformed"):
            pair.load(prompt, damaged(remote_port="none"))
        for blocks in ([[10**9] * 38], [[1], [2]], [[1]]):
            assert pair.load(prompt, damaged(remote_block_ids=blocks)) == wire.CACHE_RESULT_FAILED
        assert pair.load(prompt, cache) == wire.CACHE_RESULT_LOADED
        assert pair.computed_by_decode(prompt, weights, version) == 150 % BLOCK


@pytest.mark.matrix
def test_a_prefill_server_that_freezes_during_a_transfer_or_dies_holds_up_neither_requests_nor_swaps(pair):
    first, second = weights_of(pair.model, 5), weights_of(pair.model, 6)
    prompts = [random_prompt(seed) for seed in (6, 7, 8)]
    [engine] = [each for each in pair.prefill.command.survivors() if "EngineCore" in each.name()]
    with pair.publishing() as publish:
        version = publish(first)
        assert pair.load(prompts[0], pair.cache_of(prompts[0], version)) == wire.CACHE_RESULT_LOADED
        caches = [pair.cache_of(prompt, version) for prompt in prompts[1:]]
        engine.suspend()
        stuck = pair.ask(pair.decode, tokens=prompts[1], load_cache=caches[0])
        pair.decode.generate([1], max_new_tokens=32)
        assert pair.computed_by_decode(prompts[1], first, version) == 150
        assert pair.computed_by_decode(prompts[1], second, publish(second, pair.decode)) == 150
    with pair.publishing() as publish:
        version = publish(first, pair.decode)
        assert pair.computed_by_decode(prompts[1], first, version) == 150
        assert not stuck.done()
        engine.kill()
        assert next(stuck).cache_result == wire.CACHE_RESULT_OTHER_VERSION
        caches[1].version.CopyFrom(to_wire(version))
        assert pair.load(prompts[2], caches[1]) == wire.CACHE_RESULT_FAILED
    with pair.publishing() as publish:  # vLLM clears its cache for a new lineage, and fails if a block is still held.
        assert pair.computed_by_decode(prompts[2], second, publish(second, pair.decode)) == 150
