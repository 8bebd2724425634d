"""`tandem train` against a server that was there first."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.link import Link
from tests.support.processes import Command, assert_learnt, read_lines, write_project


def train(folder, *flags):
    with Command(folder / "train.log", "train", "config.toml", *flags, JAX_NUM_CPU_DEVICES="2") as command:
        return command.finish()


@pytest.fixture(scope="module")
def trained(servers, tmp_path_factory):
    folder, served = tmp_path_factory.mktemp("project"), servers("qwen3")
    write_project(folder, served.model)
    return folder / "run", train(folder, "--weights.listen", served.source)


def test_the_reward_rises_and_every_step_is_on_policy(trained):
    run, output = trained
    assert_learnt(run)
    assert "Training on 2 x cpu" in output
    assert "Held-out reward on 10 tasks" in output


def test_the_rollouts_are_what_each_step_trained_on(trained):
    run, _ = trained
    for line in read_lines(run / "metrics.jsonl")[1:]:
        samples = read_lines(run / "rollouts" / f"{line['step']}.jsonl")
        assert len(samples) == 32
        assert line["reward"] == pytest.approx(np.mean([sample["reward"] for sample in samples]))
        assert line["trained_tokens"] == sum(sample["response_length"] for sample in samples)
        assert {span["version"] for sample in samples for span in sample["weight_versions"]} == {line["step"] - 1}
        assert line["sync_bytes"] > 0 or line["step"] == 1
    first = read_lines(run / "rollouts" / "1.jsonl")
    assert len({tuple(sample["tokens"]) for sample in first if sample["group_index"] == 0}) > 4
    assert any(token >= len(models.WORDS) for sample in first for token in sample["tokens"])


def test_the_exported_model_gives_the_replies_of_the_last_evaluation(trained):
    run, _ = trained
    exported = models.reference(run / "model")
    for sample in read_lines(run / "evals" / "16.jsonl"):
        length = sample["response_length"]
        scores = models.response_log_probs(exported, sample["tokens"], length).detach()
        np.testing.assert_allclose(sample["rollout_log_probs"], scores, atol=2e-4, rtol=0)


def test_after_a_rollback_the_server_rewinds_and_the_run_repeats_itself(trained, servers, tmp_path):
    original = trained[0]
    run = shutil.copytree(original.parent, tmp_path / "project") / "run"
    shutil.rmtree(run / "checkpoints" / "16")
    (run / "model" / "README.md").write_text("mine")
    assert "Resuming from step 8" in train(run.parent, "--weights.listen", servers("qwen3").source)
    assert_learnt(run)
    assert (run / "checkpoints" / "16").is_dir()
    assert (run / "model" / "README.md").read_text() == "mine"
    for step in range(9, 17):
        again, first = (
            [s["tokens"] for s in read_lines(each / "rollouts" / f"{step}.jsonl")] for each in (run, original)
        )
        assert again == first


def test_replaying_the_rollouts_gives_the_gradient_norms_and_the_model_of_the_run(trained, tmp_path):
    run, _ = trained
    shutil.copy(run.parent / "config.toml", tmp_path)  # Without its tasks and its reward.
    train(tmp_path, "--replay", run / "rollouts")
    again = [line["grad_norm"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")]
    assert again == [line["grad_norm"] for line in read_lines(run / "metrics.jsonl")[1:]]
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()


def test_eval_gives_each_checkpoint_the_score_that_training_saw(trained, servers, tmp_path):
    (run, _), served = trained, servers("qwen3")
    flags = ["--server.count", 0, "--weights.listen", served.source, "--output", "scores"]
    with Command(tmp_path / "log", "eval", run.parent / "config.toml", served.model, *flags, run) as command:
        assert "pass@1" in command.finish()
    seen = [line["eval_reward"] for line in read_lines(run / "metrics.jsonl") if "eval_reward" in line]
    assert [line["eval_reward"] for line in read_lines(tmp_path / "scores" / "metrics.jsonl")] == seen


def test_resuming_with_other_tasks_is_refused_unless_it_is_asked_for(trained, servers, tmp_path):
    project = shutil.copytree(trained[0].parent, tmp_path / "project")
    with (project / "tasks.jsonl").open("a") as file:
        file.write('{"prompt": "z", "label": 0}\n')
    flags = ["--weights.listen", servers("qwen3").source, "--trainer.steps", 17]
    with Command(project / "log", "train", "config.toml", *flags) as command:
        assert re.search("had 10 tasks .* in the set train, which now has 11 tasks", command.finish(status=2))
    assert "Resuming from step 16" in train(project, *flags, "--data.may-change")


def test_a_finished_run_is_not_trained_again(trained, servers):
    run, _ = trained
    before = {path: path.stat().st_mtime_ns for path in (run / "metrics.jsonl", *run.glob("model/*"))}
    assert "has reached step 16 already" in train(run.parent, "--weights.listen", servers("qwen3").source)
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_trainer_that_only_publishes_learns_through_a_folder_and_one_endpoint(servers, tmp_path):
    served = servers("folder")
    write_project(tmp_path, served.model)
    with Link(served.address) as endpoint:
        flags = ["--weights.folder", served.source, "--rollout.publish-only", "--rollout.servers", endpoint.address]
        train(tmp_path, *flags)
    assert_learnt(tmp_path / "run")
    assert {line.get("sync_bytes", 0) for line in read_lines(tmp_path / "run" / "metrics.jsonl")} == {0}
    kept = {"tandem_model", *(f"global_step_{step}" for step in (14, 15, 16))}
    assert {path.name for path in Path(served.source).iterdir()} == kept
    published, exported = Path(served.source, "global_step_16/actor/huggingface"), tmp_path / "run" / "model"
    assert {p.name: p.read_bytes() for p in exported.iterdir()}.items() < {
        p.name: p.read_bytes() for p in published.iterdir()
    }.items()


def test_a_trainer_that_only_publishes_lets_no_server_register(servers, tmp_path):
    served = servers("llama")
    write_project(tmp_path, served.model)
    with Link(served.address) as endpoint:
        flags = ["--weights.listen", served.source, "--rollout.publish-only", "--rollout.servers", endpoint.address]
        assert "joined" not in train(tmp_path, *flags)
    assert_learnt(tmp_path / "run")
