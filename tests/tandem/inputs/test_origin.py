"""Starting a run from an adapter, a checkpoint or a run folder, against PEFT and transformers."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bridge.errors import UserError
from bridge.hf import hub
from bridge.hf.adapter import Adapter
from bridge.hf.adapter import write_adapter as write_factors
from bridge.hf.model_folder import ModelFolder
from bridge.models.names import PROJECTIONS
from rollout.buffers import open_buffer
from rollout.episodes.validation import StalenessBound
from rollout.scheduling.buffer_records import BufferLog, StartRecord
from rollout.scheduling.cursor import DataCursor
from rollout.scheduling.replay import read_samples
from tandem.cli import parse
from tandem.commands.check import check
from tandem.commands.evaluate import evaluate
from tandem.commands.explore import _Explorer, explore
from tandem.config import load_config
from tandem.inputs.model import read_model
from tandem.inputs.origin import open_origin
from tests.support import models
from tests.support.adapters import PATTERNS, distance, edit_adapter, load_adapter, write_adapter
from tests.support.light_server import write_program
from tests.support.local_runs import FAIL, train, write_project
from tests.support.processes import read_lines
from tests.support.processes import write_project as write_scored_project
from tests.support.tiers import repeat

FLOAT32 = ("--weights.dtype", "float32")


def config_of(project, *flags):
    arguments, settings = parse(["train", str(project / "config.toml"), *map(str, flags)])
    return load_config(arguments.CONFIG, settings)


def new_project(folder, model):
    folder.mkdir()
    return write_project(folder, model)


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return folder, write_adapter(folder, tiny(), **PATTERNS)


@pytest.fixture
def adapter(written, tmp_path):
    """An adapter with several ranks and scales, which the project in `tmp_path` has as its model."""
    write_project(tmp_path, tmp_path / "adapter")
    return shutil.copytree(written[0], tmp_path / "adapter")


@pytest.mark.parametrize("flags", [(), ("--lora.rank", 16, "--lora.alpha", 5, "--lora.targets", "all-linear")])
def test_the_first_version_computes_what_the_adapter_does(adapter, written, tiny, tmp_path, flags):
    config = config_of(tmp_path, *flags)
    model = read_model(config)
    write_factors(tmp_path / "first", model.folder.adapter_factors, Adapter(model.adapter_config, ""), {})
    assert distance(load_adapter(tmp_path / "first"), written[1]) < 1e-4
    assert distance(models.reference(tiny()), written[1]) > 0.1
    assert config.lora.targets == (list(PROJECTIONS) if flags else PATTERNS["target_modules"])
    # A row of zeros in A, with its column of zeros in B, would never get a gradient.
    assert all(a.any(axis=1).all() for name, a in model.folder.adapter_factors.items() if ".lora_A." in name)


def test_servers_are_planned_for_the_base_and_the_adapters_highest_rank(adapter, tiny, tmp_path):
    config = config_of(tmp_path)
    origin = open_origin(config, with_weights=False)
    assert config.server_groups()["server"].max_lora_rank == 6
    assert origin.name == str(tiny())


def test_all_linear_selects_what_it_does_in_peft(tiny, tmp_path):
    adapted = write_adapter(tmp_path / "adapter", tiny(), target_modules="all-linear")
    write_project(tmp_path, tiny())
    config = load_config(tmp_path / "config.toml", {"lora": {"rank": 4, "targets": "all-linear"}})
    theirs = {name.rpartition(".")[2] for name in adapted.targeted_module_names}
    assert set(read_model(config).adapter_config["target_modules"]) == theirs


def test_the_servers_folder_has_the_adapters_tokenizer_and_the_bases_weights(adapter, tiny, tmp_path):
    shutil.copy(tiny() / "tokenizer.json", adapter)
    tokenizer = json.loads((tiny() / "tokenizer_config.json").read_text()) | {"eos_token": "<unk>"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    model = read_model(config_of(tmp_path))
    assert model.files["chat_template.jinja"] == (model.folder.path / "chat_template.jinja").read_bytes()
    assert model.files["chat_template.jinja"] == b"{{ messages }}"
    assert models.WORDS.index("<unk>") in model.expected.model.stop_tokens
    assert distance(models.reference(model.folder.path), models.reference(tiny())) == 0
    assert model.adapter_config["base_model_name_or_path"] == str(tiny())


def test_an_adapter_and_its_base_may_be_on_the_hub(adapter, tiny, tmp_path, monkeypatch):
    edit_adapter(adapter, base_model_name_or_path="org/base")

    def download(name, patterns):
        source, cache = {"org/adapter": adapter, "org/base": tiny()}[name], tmp_path / "cache" / name
        cache.mkdir(parents=True, exist_ok=True)
        for file in [file for pattern in patterns for file in source.glob(pattern)]:
            shutil.copy(file, cache)
        return cache

    monkeypatch.setattr(hub, "download", download)
    config = config_of(tmp_path, "--model.path", "org/adapter")
    assert read_model(config, with_weights=False).adapter_config["r"] == 6
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    model = read_model(config)
    assert model.folder.adapter_factors
    assert model.adapter_config["base_model_name_or_path"] == "org/base"


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({}, ("--lora.rank", 4), "lora.rank = 4 is below the rank 6"),
        ({}, ("--lora.targets", "q_proj"), "leaves out down_proj, v_proj"),
        ({"peft_type": "LOHA"}, (), "of the kind LOHA"),
        ({"use_dora": True}, (), "DoRA"),
        ({"r": 1024}, (), "over 512"),
        ({"base_model_name_or_path": "/no/such/base"}, (), r"does not exist\. Set lora\.base"),
        ({}, ("--model.path", "gs://bucket/run"), "cannot be the URL"),
    ],
)
def test_what_cannot_be_continued_is_refused(adapter, tmp_path, fields, flags, message):
    edit_adapter(adapter, **fields)
    with pytest.raises(UserError, match=message):
        read_model(config_of(tmp_path, *flags))
    assert not (tmp_path / "run").exists()


def test_an_adapter_that_changes_more_than_the_projections_is_refused_with_a_way_out(tiny, tmp_path):
    write_adapter(tmp_path / "adapter", tiny("qwen2"), modules_to_save=["lm_head"])
    with pytest.raises(UserError, match=r"also changes lm_head\.weight.*set lora\.rank = 0"):
        read_model(config_of(write_project(tmp_path, tmp_path / "adapter")))


def test_lora_base_must_be_the_base_of_an_adapter(adapter, tiny, tmp_path):
    model = read_model(config_of(tmp_path))
    write_factors(tmp_path / "ours", model.folder.adapter_factors, model.adapter, {})
    other = models.write_model(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="other is not the base"):
        read_model(config_of(tmp_path, "--model.path", tmp_path / "ours", "--lora.base", other))
    with pytest.raises(UserError, match="is a whole model"):
        read_model(config_of(tmp_path, "--model.path", tiny(), "--lora.base", other))


def test_a_folder_without_weights_to_start_from_is_refused(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    config = config_of(write_project(tmp_path, source))
    with pytest.raises(UserError, match="Nor is it a PEFT adapter, a run folder"):
        read_model(config)
    (source / "run.json").write_text("{}")
    with pytest.raises(UserError, match="has no checkpoint on this machine, and no exported model"):
        read_model(config)
    (source / "checkpoints/3").mkdir(parents=True)
    with pytest.raises(UserError, match="3 has no tandem/metadata"):
        read_model(config)


@pytest.mark.slow
def test_check_plans_from_a_config_and_a_tokenizer_alone(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = load_config(write_scored_project(tmp_path, model), {})
    check(config, None, "H100", 2)
    output = capsys.readouterr().out
    assert "The weights were not checked" in output
    assert "master weights" in output
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    check(config, None)
    (model / "model.safetensors").write_text("damaged")
    with pytest.raises(UserError, match="Cannot read"):
        check(config, None)


@pytest.mark.slow
def test_a_run_continues_an_adapter_with_it_as_the_reference_and_resumes(adapter, written, tmp_path):
    flags = (*FLOAT32, "--algorithm.kl-weight", 0.1, "--weights.folder", tmp_path / "sync")
    train(tmp_path, *flags, "--trainer.steps", 1)
    assert distance(load_adapter(tmp_path / "sync/global_step_0/actor/huggingface"), written[1]) < 1e-4
    after_one = load_adapter(tmp_path / "run/model")
    assert 1e-3 < distance(after_one, written[1]) < distance(models.reference(after_one.name_or_path), written[1])

    train(tmp_path, *flags, "--trainer.steps", 2)
    first, second = (line["kl"] for line in read_lines(tmp_path / "run/metrics.jsonl") if "kl" in line)
    assert first < 1e-9
    assert second > 1e-6  # The reference is still the first adapter, and not the one that was resumed.

    following = new_project(tmp_path / "following", tmp_path / "run")
    model = read_model(config_of(following))
    write_factors(tmp_path / "first", model.folder.adapter_factors, model.adapter, {})
    assert distance(load_adapter(tmp_path / "first"), load_adapter(tmp_path / "run/model")) == 0

    edit_adapter(adapter, alpha_pattern={})
    with pytest.raises(UserError, match=r"the adapter weights of .* are not those that it started from"):
        train(tmp_path, *flags, "--trainer.steps", 3)


@pytest.mark.slow
def test_rank_zero_merges_the_adapter_to_train_the_whole_model(adapter, written, tmp_path):
    model = read_model(config_of(tmp_path, "--lora.rank", 0, *FLOAT32))
    assert model.adapter is None
    assert distance(models.reference(model.folder.path), written[1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("size", "warns"), [(1e-3, True), repeat(1, False)])
def test_a_merge_warns_if_the_runs_dtype_loses_the_adapters_change(adapter, tmp_path, caplog, size, warns):
    file = adapter / "adapter_model.safetensors"
    save_file({name: each * size if "lora_B" in name else each for name, each in load_file(file).items()}, file)
    read_model(config_of(tmp_path, "--lora.rank", 0))
    assert ("in bfloat16, and that rounding loses" in caplog.text) == warns


@pytest.mark.slow
def test_the_command_in_the_refusal_of_a_pickled_adapter_converts_it(adapter, tmp_path):
    expected = read_model(config_of(tmp_path)).folder.adapter_factors
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(UserError, match=r"adapter_model\.bin") as raised:
        read_model(config_of(tmp_path), with_weights=False)
    subprocess.run([sys.executable, *shlex.split(str(raised.value).partition(": python")[2])], cwd=adapter, check=True)
    np.testing.assert_equal(read_model(config_of(tmp_path)).folder.adapter_factors, expected)


@pytest.mark.parametrize("path", ["run", "run/model", "run/checkpoints", "run/checkpoints/3"])
def test_a_runs_own_output_is_refused_as_its_model_before_it_is_converted(tmp_path, path):
    for folder in ("model", "checkpoints/3/tandem"):
        (tmp_path / "run" / folder).mkdir(parents=True)
    (tmp_path / "run/checkpoints/3/tandem/metadata").write_text("{}")
    with pytest.raises(UserError, match="which this run writes itself"):
        train(write_project(tmp_path, tmp_path / path))
    assert not (tmp_path / "run/initial").exists()


@pytest.mark.slow
def test_a_run_starts_from_anothers_newest_checkpoint_and_outlives_it(tiny, tmp_path, capsys):
    first = new_project(tmp_path / "first", tiny())
    train(first, "--trainer.steps", 2, "--trainer.save-every", 1)
    trained = models.weights_of(first / "run/model")
    second = new_project(tmp_path / "second", "../first/run")

    check(load_config(write_scored_project(tmp_path, first / "run/checkpoints/1"), {}), None)
    assert "Plan: 16 steps" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()

    flags = ("--weights.folder", tmp_path / "sync")
    train(second, *flags, "--trainer.steps", 1)
    published = ModelFolder(tmp_path / "sync/global_step_0/actor/huggingface")
    assert all(np.array_equal(published.read(name), trained[name]) for name in trained)
    assert not any(
        np.array_equal(array, trained[name]) for name, array in models.weights_of(tiny()).items() if array.ndim > 1
    )

    damaged = next(path for path in (first / "run/checkpoints/1/params").rglob("*") if path.is_file())
    damaged.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"Cannot start from .*1\. The checkpoint .* is damaged"):
        read_model(config_of(second, "--model.path", first / "run/checkpoints/1"))

    shutil.rmtree(first)
    train(second, *flags, "--trainer.steps", 2)
    assert json.loads((second / "run/run.json").read_text())["exported_step"] == 2


@pytest.mark.slow
def test_a_run_without_a_checkpoint_does_not_start_again_from_an_outdated_copy(tiny, tmp_path):
    first = new_project(tmp_path / "first", tiny())
    train(first, "--trainer.steps", 1)
    second = new_project(tmp_path / "second", first / "run")
    (second / "rollout-1").write_text(FAIL)
    for _ in range(2):
        with pytest.raises(Exception, match="The service is down"):
            train(second)
    train(first, "--trainer.steps", 2)
    with pytest.raises(UserError, match=r"model\.path now gives .*checkpoints/2\. To start from that, remove"):
        train(second)


@pytest.mark.slow
def test_eval_sends_its_servers_the_adapter_that_is_the_model(adapter, tmp_path):
    flags = {"server": {"python": str(write_program(tmp_path))}}
    evaluate(load_config(write_scored_project(tmp_path, adapter), flags), [], tmp_path / "scores")
    samples = read_samples(tmp_path / "scores/0.jsonl")
    assert {span.version for sample in samples for span in sample.weight_versions} == {0}  # The bare base has -1.


def test_exploring_without_a_trainer_refuses_to_sample_from_an_adapters_base(adapter, tmp_path):
    with pytest.raises(UserError, match="would sample from its base"):
        explore(load_config(write_scored_project(tmp_path, adapter), {}))


def test_an_explorer_with_a_buffer_samples_nothing_until_a_trainer_offers_the_adapter(adapter, tmp_path, monkeypatch):
    url = str(tmp_path / "buffer.jsonl")
    explorer = _Explorer(load_config(write_scored_project(tmp_path, adapter), {"buffer": {"url": url}}))
    monkeypatch.setattr(explorer, "_make_scheduler", lambda *_: pytest.fail("It would sample from the base."))

    def start_trainer(activity):
        assert "publish the adapter" in activity
        with open_buffer(url) as buffer:
            BufferLog(buffer, {}).write(StartRecord(run={}, bound=StalenessBound(max_staleness=0), cursor=DataCursor()))

    with open_buffer(url) as buffer:
        assert not explorer._fill_for_one_trainer(BufferLog(buffer, {}), start_trainer)
