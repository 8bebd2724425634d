"""Training at top-p on real vLLM. A shared server would not do, since this one must start with a flag."""

import json
import re
import shutil
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from bridge.errors import UserError
from rollout import Sample
from rollout.scheduling.replay import read_samples
from rollout.v1 import rollout_pb2 as wire
from rollout.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.e2e.conftest import METADATA, Served
from tests.e2e.test_agents import AGENT
from tests.support import models
from tests.support.own_loop import small_trainer
from tests.support.processes import Command, assert_learnt, free_address, read_lines, write_project

pytestmark = pytest.mark.matrix

# It is larger than any set that a server reports, as a real one is.
VOCABULARY = 1536
PLUGINS = """
async def play(args, sample, sampling_params):
    for _ in range(2):
        turn = await args.servers.generate(sample.tokens, sampling_params | {"max_new_tokens": 11, "ignore_eos": True})
        sample.append(turn.tokens[:-1], turn.log_probs[:-1])
        sample.append([7, 8])
    return sample

def share_of_even(args, sample):
    return sum(token % 2 == 0 for token in sample.tokens[-sample.response_length :]) / sample.response_length
"""


@pytest.fixture(scope="module")
def served(tiny, certificates, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("top-p"), free_address()
    model = models.random_model("llama")
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    model.save_pretrained(shutil.copytree(tiny(), folder / "model"))
    flags = ["--weights", source, "--report-kept-tokens", "--engine-args", json.dumps({"kv_cache_memory_bytes": 2**26})]
    credentials = grpc.ssl_channel_credentials((certificates / "ca.pem").read_bytes())
    with Command(folder / "serve.log", "serve", "model", *flags) as command:
        command.wait_for("Listening on")
        address = re.search(r"Listening on (\S+)\.", command.output)[1]
        with grpc.secure_channel(address, credentials) as channel:
            yield Served(folder / "model", source, command, address, channel)


def train(served, folder, flags, programs=("train",)):
    flags += f" --weights.listen {served.source} --rollout.custom-rm-path plugins.py:share_of_even"
    write_project(folder, served.model)
    (folder / "plugins.py").write_text(PLUGINS + AGENT)
    with ExitStack() as stack:
        commands = [Command(folder / f"{name}.log", name, "config.toml", *flags.split()) for name in programs]
        for command in list(map(stack.enter_context, commands)):
            command.finish()
    return [line for line in read_lines(folder / "run" / "metrics.jsonl") if line["step"]]


def test_requests_that_keep_every_token_are_served_as_on_any_server(served):
    reference = models.reference(served.model)
    assert not served.assert_samples_from(reference).kept_tokens
    greedy = served.generate([3, 4], temperature=0)
    scores = reference(torch.tensor([[3, 4, *greedy.tokens]])).logits[0, 1:-1].log_softmax(-1).max(-1)
    assert list(greedy.tokens) == scores.indices.tolist()
    np.testing.assert_allclose(greedy.log_probs, scores.values.detach(), atol=2e-4)
    scored = RolloutServiceStub(served.channel).Score(wire.ScoreRequest(tokens=[3, 4, 5], start=1), metadata=METADATA)
    np.testing.assert_allclose(scored.log_probs, models.response_log_probs(reference, [3, 4, 5], 2).detach(), atol=2e-4)


@pytest.mark.parametrize(
    ("sampling", "message"), [({"top_p": 0.5}, "needs a top_k"), ({"top_k": 5, "temperature": 0}, "more than 1024")]
)
def test_sets_without_a_bound_are_refused(served, sampling, message):
    request = wire.GenerateRequest(tokens=[3], sampling=wire.SamplingParams(**sampling), report_kept_tokens=True)
    with pytest.raises(grpc.RpcError, match=message):
        list(RolloutServiceStub(served.channel).Generate(request, metadata=METADATA))


def test_several_turns_through_a_buffer_have_no_gap_and_two_hosts_replay_them(served, tmp_path):
    flags = "--rollout.top-p 0.8 --rollout.custom-generate-function-path plugins.py:play --trainer.steps 4"
    lines = train(
        served, tmp_path, f"{flags} --buffer.url buffer.db --rollout.servers {served.address}", ("train", "explore")
    )
    assert [line["trained_tokens"] for line in lines] == [32 * 20] * 4
    assert max(line["logprob_gap"] for line in lines) < 1e-3
    assert all(line["grad_norm"] > 0 and line["staleness"] == 0 for line in lines)

    reference, differing = models.reference(served.model), 0
    for sample in read_samples(tmp_path / "run" / "rollouts" / "1.jsonl"):
        logits = reference(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1] / 0.8
        truncated = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(512)(None, logits))
        for row, kept, trained in zip(truncated, sample.rollout_kept_tokens, sample.loss_mask, strict=True):
            differing += set(kept.tolist()) != set(np.flatnonzero(row.isfinite()).tolist() * trained)
    assert differing < 8  # Rounding may move a token across the edge of a set.

    replay = "--rollout.top-p 0.8 --trainer.steps 2 --replay run/rollouts --run-dir again --trainer.hosts.count 2"
    command = ["train", "config.toml", *replay.split(), "--trainer.hosts.coordinator", free_address()]
    with (
        Command(tmp_path / "0.log", *command) as first,
        Command(tmp_path / "1.log", *command, "--trainer.hosts.index", 1) as second,
    ):
        first.finish()
        second.finish()
    again = [line["grad_norm"] for line in read_lines(tmp_path / "again" / "metrics.jsonl") if line["step"]]
    assert again == pytest.approx([line["grad_norm"] for line in lines[:2]], rel=1e-2)


def test_an_agent_trains_at_the_runs_top_k(served, tmp_path):
    lines = train(
        served, tmp_path, "--rollout.top-k 5 --rollout.agent-function-path plugins.py:agent --trainer.steps 2"
    )
    assert max(line["logprob_gap"] for line in lines) < 1e-3
    samples = read_samples(tmp_path / "run" / "rollouts" / "2.jsonl")
    assert all(sample.rollout_kept_tokens.counts.tolist() == [5 * n for n in sample.loss_mask] for sample in samples)


def test_a_loops_importance_ratios_are_one_through_updates(served):
    with small_trainer(served.model, listen=served.source, servers=[served.address], top_p=0.8) as trainer:
        for _ in range(3):
            samples = trainer.sample(["a b", "c"], n=4, max_new_tokens=12)
            sampled = np.concatenate([sample.rollout_log_probs for sample in samples])
            ratios = np.exp(np.concatenate(trainer.forward_backward(samples, "clip").log_probs) - sampled)
            np.testing.assert_allclose(ratios, 1, atol=1e-3)
            bare = [Sample(tokens=sample.tokens, response_length=sample.response_length) for sample in samples]
            assert np.exp(np.concatenate(trainer.forward(bare).log_probs) - sampled).mean() < 0.9
            trainer.optim_step(1e-3)
        with pytest.raises(UserError, match=r"with top_p = 0\.8"):
            trainer.sample(["a"], top_p=0.9)
        greedy = trainer.sample(["a"], evaluation=True, temperature=0, max_new_tokens=3)
        trainer.forward(greedy)
        with pytest.raises(UserError, match="has none for token 0"):
            trainer.forward_backward(greedy, "clip")


def test_a_run_prepares_its_own_server_and_learns(tiny, tmp_path):
    write_project(tmp_path, tiny())
    with Command(tmp_path / "log", "run", "config.toml", "--rollout.top-p", "0.8") as command:
        command.finish()
    assert_learnt(tmp_path / "run")

    reference, ratios, kept_shares = models.reference(tiny()), [], []
    for sample in read_samples(tmp_path / "run" / "rollouts" / "1.jsonl"):
        logits = reference(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1] / 0.8
        response = sample.tokens[-sample.response_length :]
        rows = zip(logits.softmax(-1), response, sample.rollout_kept_tokens, sample.rollout_log_probs, strict=True)
        for probabilities, token, kept, sampled in rows:
            kept_shares.append(probabilities[kept.tolist()].sum().item())
            ratios.append(probabilities[token].item() / kept_shares[-1] / np.exp(sampled))
    assert np.mean(ratios) == pytest.approx(1, abs=1e-3)
    assert 0.8 <= np.mean(kept_shares) < 0.9
