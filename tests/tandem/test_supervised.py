"""Whole supervised runs, beside TRL's SFTTrainer."""

import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from markdown_it import MarkdownIt

from benchmarks.sft import TEMPLATE, make_chats, trl_trainer
from bridge.errors import UserError
from tandem.cli import parse
from tandem.commands import check
from tests.support.local_runs import contents, train
from tests.support.models import reference, weights_of

CHATS = make_chats(12)
HELD_OUT = make_chats(5, seed=1)


def write_project(folder, model):
    for name, chats in (("chats", CHATS), ("held_out", HELD_OUT)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    config = {
        "run_dir": "run",
        "model": {"path": str(model), "chat_template": TEMPLATE},
        "algorithm": {"name": "sft"},
        "data": {"path": "chats.jsonl", "prompt_key": "messages", "shuffle": False},
        "eval": {"path": "held_out.jsonl"},
        "rollout": {"prompts_per_step": 4, "temperature": 0.5},  # No temperature applies to supervised training.
        "trainer": {"learning_rate": 1e-3, "tokens_per_microbatch": 256},
        "weights": {"dtype": "float32", "listen": "127.0.0.1:0"},
        "metrics": {"tensorboard": False},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    return folder


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def project(tmp_path, tiny):
    return write_project(tmp_path, tiny())


@pytest.mark.slow
def test_a_sharded_run_has_the_masks_losses_and_weights_of_trl(project, tiny):
    import datasets

    train(project, sharded=True)
    first, *steps = lines(project / "run" / "metrics.jsonl")
    settings = {"learning_rate": 1e-3, "max_steps": 3, "per_device_train_batch_size": 4}
    theirs = trl_trainer(str(tiny()), CHATS, project / "trl", **settings)
    held_out = datasets.Dataset.from_list(HELD_OUT)
    before = theirs.evaluate(held_out)["eval_loss"]
    theirs.train()
    history = [line for line in theirs.state.log_history if "loss" in line]

    samples = [sample for step in (1, 2, 3) for sample in lines(project / "run" / "rollouts" / f"{step}.jsonl")]
    for sample, row in zip(samples, theirs.train_dataset, strict=True):
        mask = [0] * (len(sample["tokens"]) - sample["response_length"]) + sample["loss_mask"]
        assert sample["tokens"] == row["input_ids"]
        assert np.where(mask, sample["tokens"], -100).tolist() == row["labels"]
    for name in ("loss", "grad_norm"):
        assert [step[name] for step in steps] == pytest.approx([line[name] for line in history], rel=1e-4)
    assert first["eval_loss"] == first["eval/test/loss"] == pytest.approx(before, rel=1e-4)
    assert steps[-1]["eval_loss"] == pytest.approx(theirs.evaluate(held_out)["eval_loss"], rel=1e-4)
    for name, weight in weights_of(project / "run" / "model").items():
        assert np.abs(weight - theirs.model.get_parameter(name).detach().numpy()).mean() < 1e-6


@pytest.mark.slow
def test_each_sources_loss_is_what_transformers_gives_for_its_rows(project, tiny):
    import torch

    rows = [chat | {"data_source": source} for chat, source in zip(CHATS, ["a", "b", "a", None], strict=False)]
    (project / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(project)
    model = reference(tiny())
    losses = {"a": [], "b": [], None: []}
    for row, sample in zip(rows, lines(project / "run" / "rollouts" / "1.jsonl"), strict=True):
        tokens = torch.tensor(sample["tokens"])
        of_tokens = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        is_trained = torch.tensor(sample["loss_mask"]) > 0
        losses[row["data_source"]] += of_tokens[-sample["response_length"] :][is_trained].tolist()
    step = lines(project / "run" / "metrics.jsonl")[1]
    expected = {f"source/{source}/loss": np.mean(losses[source]) for source in "ab"}
    assert {name: step[name] for name in step if name.startswith("source/")} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_resumed_lora_run_equals_an_unbroken_one(project):
    flags = ["--lora.rank=4", "--data.shuffle"]
    train(project, *flags, "--trainer.steps=4", f"--run-dir={project / 'whole'}")
    train(project, *flags, "--trainer.steps=2")
    train(project, *flags, "--trainer.steps=4")
    whole, resumed = (lines(project / name / "metrics.jsonl") for name in ("whole", "run"))
    assert [line.get("loss") for line in resumed] == [line.get("loss") for line in whole]
    assert resumed[-1]["eval_loss"] == whole[-1]["eval_loss"] < whole[0]["eval_loss"]
    assert (project / "run" / "model" / "adapter_config.json").exists()

    train(project, *flags, "--trainer.steps=4")
    assert lines(project / "run" / "metrics.jsonl") == resumed
    with pytest.raises(UserError, match="The run so far had 12 tasks"):
        train(project, *flags, "--trainer.steps=5", "--data.max-rows=8")


@pytest.mark.slow
def test_rl_does_not_resume_a_supervised_run(project):
    (project / "pairs.jsonl").write_text('{"prompt": "a", "label": "b"}\n' * 4)
    paths = [f"--{name}.path={project / 'pairs.jsonl'}" for name in ("data", "eval")]
    pairs = [*paths, "--data.prompt-key=prompt", "--data.label-key=label"]
    train(project, *pairs)
    before = contents(project / "run")
    with pytest.raises(UserError, match=r"is a run of sft, which grpo cannot resume.*new run_dir"):
        train(project, *pairs, "--algorithm.name=grpo", "--rollout.rm-type=math")
    assert contents(project / "run") == before


@pytest.mark.parametrize("path", ["*.jsonl", "."])
def test_a_glob_or_a_folder_may_not_include_the_held_out_chats(project, path):
    folder = project / "data"
    folder.mkdir()
    (project / "chats.jsonl").rename(folder / "a.jsonl")
    (project / "held_out.jsonl").rename(folder / "b.jsonl")
    with pytest.raises(UserError, match=r"would train on .*b\.jsonl, which a held-out set reads"):
        train(project, f"--data.path={folder}/{path}", f"--eval.path={folder}/b.jsonl")
    assert not (project / "run").exists()


def test_check_shows_the_plan_and_the_trained_tokens(project, capsys):
    check.main(*parse(["check", str(project / "config.toml")]))
    printed = capsys.readouterr().out
    assert "3 supervised steps of 4 rows" in printed
    assert f"[[{CHATS[0]['messages'][1]['content']} </s>]]" in printed
    with pytest.raises(UserError, match="--response tries a reward"):
        check.main(*parse(["check", str(project / "config.toml"), "--response", "a"]))


@pytest.mark.slow
def test_the_guide_shows_what_check_prints(tmp_path, monkeypatch, capsys):
    guide = Path(__file__).parents[2] / "docs" / "guides" / "supervised.md"
    blocks = {token.info: token.content for token in MarkdownIt().parse(guide.read_text()) if token.type == "fence"}
    monkeypatch.chdir(tmp_path)
    exec(blocks["python"], {})
    Path("sft.toml").write_text(blocks["toml"])
    check.main(*parse(["check", "sft.toml"]))
    assert blocks[""] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--algorithm.kl-weight=0.1", "kl_weight is for RL"),
        ("--algorithm.loss=clip", "loss is for RL"),
        ("--algorithm.clip-high=0.3", "clip_high = 0.3 has no effect"),
        ("--buffer.url=batches.jsonl", "Remove buffer.url"),
        ("--weights.folder=versions", "Remove weights.folder"),
        ("--replay=rollouts", "--replay"),
    ],
)
def test_settings_that_only_rl_has_are_refused_before_anything_is_written(project, flag, cause):
    from tandem.commands import train as command

    with pytest.raises(UserError, match=cause):
        command.main(*parse(["train", str(project / "config.toml"), flag]))
    assert not (project / "run").exists()
