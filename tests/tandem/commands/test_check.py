import io
import json
import re
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from tandem.commands.check import check
from tandem.config import load_config
from tests.support import models
from tests.support.hub import hub
from tests.support.processes import Command, write_project
from tests.support.scripted_server import published_template

EXAMPLES = Path(__file__).parents[3] / "examples"
CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files: socratic/train-*
---
"""


@pytest.fixture
def checked(tiny, tmp_path, capsys):
    config = write_project(tmp_path, tiny())
    config.write_text(config.read_text().replace("steps = 16", "epochs = 3"))

    def run(response=None, file=config, **flags):
        check(load_config(file, flags), response)
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().out

    return run


def test_check_prints_the_steps_a_rendered_prompt_and_rewards(checked):
    output = checked("1 2 b", data={"max_prompt_tokens": 6})
    assert "train: 8 tasks and 2 too long" in output
    assert "Plan: 6 steps of 4 prompts x 8 samples" in output
    assert "\n<s> <user> a <assistant>\n" in output
    assert "Reward for '1 2 b': 0.5" in output


def test_the_memory_plan_counts_the_sets_of_kept_tokens(tiny, tmp_path, capsys):
    def kept_bytes(**rollout):
        check(load_config(write_project(tmp_path, tiny()), {"rollout": rollout}), None, "H100", 1)
        return int(re.search(r"([\d,]+) bytes  activations kept", capsys.readouterr().out)[1].replace(",", ""))

    # Two micro-batches have a set for each of 128 tokens, and an id takes four bytes.
    assert kept_bytes(top_p=0.8) - kept_bytes() == 2 * 128 * 512 * 4
    assert kept_bytes(top_k=20) - kept_bytes() == 2 * 128 * 64 * 4


def test_check_prints_the_memory_of_each_device_and_fails_if_it_is_too_much(tiny, tmp_path, capsys):
    config = write_project(tmp_path, tiny())
    check(load_config(config, {"trainer": {"mesh": {"tensor": 2}}}), None, "H100", 8)
    output, parameters = capsys.readouterr().out, sum(array.size for array in models.weights_of(tiny()).values())
    assert "8 x H100, with the mesh { data = 1, fsdp = 4, context = 1, tensor = 2 }" in output
    masters = int(re.search(r"([\d,]+) bytes  master weights", output)[1].replace(",", ""))
    assert masters == pytest.approx(4 * parameters / 8, rel=0.01)
    with pytest.raises(UserError, match=r"does not fit in the 16 GiB of one v5e\. Lower"):
        check(load_config(config, {"trainer": {"tokens_per_microbatch": 2**22}}), None, "v5e", 1)


def test_check_prints_the_mesh_that_it_chooses_and_why(tiny, tmp_path, capsys):
    def output(*devices, **flags):
        check(load_config(write_project(tmp_path, tiny()), flags), None, *devices)
        return capsys.readouterr().out

    assert "--accelerator NAME --devices N shows the choice" in output()
    assert "Mesh: { data = 1, fsdp = 8, context = 1, tensor = 1 }\n  It was chosen for samples" in output("h100", 8)
    assert "on 16 devices in 2 hosts with 72.7 GiB each" in output("h100", 16)
    assert "on 16 devices in 4 hosts" in output("h100", 16, 4)
    assert "on 8 devices with 59.2 GiB each" in output("h100", 8, server={"colocate": True})
    assert "Mesh: { data = 4, fsdp = 8," in output("v5e", 32, None, 4)
    assert "The stages have 1, 1 layers." in output("h100", 8, trainer={"mesh": {"pipeline": 2}})


@pytest.mark.parametrize(
    ("devices", "problem"),
    [
        ((None, None, 2), "Give --accelerator"),
        (("h100", 0), "at least 1"),
        (("h100", 8, 3), "8 devices cannot be divided evenly among 3 hosts"),
        (("h100", 8, None, 2), "--slices for TPUs"),
        (("v5e", 8, 2), "--hosts is for GPUs"),
    ],
)
def test_check_refuses_devices_that_cannot_be(tiny, tmp_path, devices, problem):
    with pytest.raises(UserError, match=problem):
        check(load_config(write_project(tmp_path, tiny()), {}), None, *devices)


@pytest.mark.parametrize(
    ("devices", "mesh", "problem"),
    [
        (("h100", 24), {"pipeline": 2, "data": 3}, "pipeline = 2 does not fit 3 hosts"),
        (("h100", 16), {"fsdp": 8}, "it has 8 devices, and there are 16"),
        (("v5e", 16, None, 2), {"fsdp": 16}, "trainer.mesh.data to a multiple of 2"),
        (("v5e", 32, None, 4), {"pipeline": 2}, "trainer.mesh.data to a multiple of 2"),
    ],
)
def test_check_refuses_a_mesh_that_the_hosts_would(tiny, tmp_path, devices, mesh, problem):
    with pytest.raises(UserError, match=problem):
        check(load_config(write_project(tmp_path, tiny()), {"trainer": {"mesh": mesh}}), None, *devices)


def test_check_refuses_values_wider_than_keys_where_a_server_would(tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny("glm4-moe-lite"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors*"))
    fields = json.loads((model / "config.json").read_text())
    fields["v_head_dim"] = fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"] + 8
    (model / "config.json").write_text(json.dumps(fields))
    config = load_config(write_project(tmp_path, model), {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("VLLM_MLA_DISABLE", raising=False)
    with pytest.raises(UserError, match=r"v_head_dim .* Set VLLM_MLA_DISABLE=0"):
        check(config, None)
    check(config, None, "h100")
    monkeypatch.setenv("VLLM_MLA_DISABLE", "0")
    check(config, None)
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    with pytest.raises(UserError, match="v_head_dim"):
        check(config, None, "h100")


def test_check_plans_twice_the_activations_for_float32(tiny, tmp_path, capsys):
    config, kept = write_project(tmp_path, tiny()), []
    for dtype in ("bfloat16", "float32"):
        check(load_config(config, {"weights": {"dtype": dtype}}), None, "H100", 1)
        kept.append(int(re.search(r"([\d,]+) bytes  activations kept", capsys.readouterr().out)[1].replace(",", "")))
    assert kept[1] == 2 * kept[0]


def test_check_fails_on_a_reward_that_does(checked, tmp_path):
    (tmp_path / "broken.py").write_text("def reward(args, sample): return sample.metadata['absent']")
    with pytest.raises(UserError, match="KeyError: 'absent'"):
        checked(rollout={"custom_rm_path": f"{tmp_path}/broken.py:reward"})


@pytest.mark.parametrize("example", ["stock", "calculator"])
def test_an_example_rewards_its_label_and_not_a_wrong_reply(checked, tiny, example):
    output = checked(file=EXAMPLES / example / "config.toml", model={"path": str(tiny())})
    assert [line.rpartition(": ")[2] for line in output.splitlines() if line.startswith("Reward")] == ["1.0", "0.0"] * 2


def parquet(rows):
    table = pyarrow.Table.from_pylist([{"question": "a b", "answer": f"So.\n#### 1,00{n % 10}"} for n in range(rows)])
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(("config", "steps"), [("cpu.toml", 8), ("gpu.toml", 2)])
def test_the_gsm8k_examples_take_their_splits_from_a_hub(tiny, tmp_path, config, steps):
    sizes = {"main/train-0.parquet": 130, "main/test-0.parquet": 7, "socratic/train-0.parquet": 1}
    with hub("openai/gsm8k", {"README.md": CARD} | {name: parquet(rows) for name, rows in sizes.items()}) as endpoint:
        arguments = ["check", EXAMPLES / "gsm8k" / config, "--model.path", tiny()]
        home = {"HF_HOME": str(tmp_path), "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        with Command(tmp_path / "log", *arguments, HF_ENDPOINT=endpoint, **home) as command:
            output = command.finish()
    for text in ("train: 130 tasks", "test: 7 tasks", f"Plan: {steps} steps"):
        assert text in output
    assert re.search(r"#### 1,000': (\{'gsm8k': )?1\.0", output)


@pytest.mark.slow
def test_the_qwen3_8b_agent_fits_the_trainers_half_of_eight_h100s(tiny, tmp_path):
    model = {name: (tiny() / name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    model |= {
        "config.json": json.dumps(PUBLISHED["Qwen3-8B"]).encode(),
        "chat_template.jinja": published_template("qwen3").encode(),
    }
    files = {
        "README.md": CARD,
        "main/train-0.parquet": parquet(130),
        "main/test-0.parquet": parquet(7),
        "socratic/train-0.parquet": parquet(1),
    }
    with hub("openai/gsm8k", files, {"Qwen/Qwen3-8B": model}) as endpoint:
        arguments = ["check", EXAMPLES / "agents" / "qwen3-8b.toml", "--accelerator", "h100"]
        home = {"HF_HOME": str(tmp_path), "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        with Command(tmp_path / "log", *arguments, HF_ENDPOINT=endpoint, **home) as command:
            output = command.finish()
    masters = int(re.search(r"([\d,]+) bytes  master weights", output)[1].replace(",", ""))
    assert masters == pytest.approx(8.19e9, rel=0.001)  # Four bytes each, over four devices.
    assert "4 x h100" in output
    assert "The agent gives the reward" in output


def test_an_agents_command_is_relative_to_its_file_and_checked(checked, tmp_path):
    (tmp_path / "my agent.py").write_text("")
    (tmp_path / "bin").mkdir()
    config = tmp_path / "config.toml"
    text = config.read_text()
    for written in ("\"python 'my agent.py' bin\"", '["python", "my agent.py", "bin"]'):
        config.write_text(text.replace("[rollout]", f"[rollout]\nagent_command = {written}"))
        assert load_config(config, {}).rollout.agent_command == f"python '{tmp_path}/my agent.py' bin"
    with pytest.raises(UserError, match="nowhere is not a program"):
        checked(rollout={"agent_command": "nowhere --fast"})
    with pytest.raises(UserError, match="No closing quotation"):
        checked(rollout={"agent_command": "python 'x"})
    with pytest.raises(UserError, match="Set only one"):
        checked(rollout={"agent_function_path": "json.loads"})


def test_check_fails_on_a_reward_that_returns_nothing(checked, tmp_path):
    (tmp_path / "silent.py").write_text("async def reward(args, sample): sample.response == sample.label")
    with pytest.raises(UserError, match="gave None for every reply"):
        checked(rollout={"custom_rm_path": f"{tmp_path}/silent.py:reward"})


def test_check_prints_the_total_of_several_rewards(checked, tmp_path):
    (tmp_path / "parts.py").write_text("async def reward(args, sample): return {'form': 1, 'truth': 2}")
    rollout = {"custom_rm_path": f"{tmp_path}/parts.py:reward", "rewards": {"form": {"weight": 0.25}}}
    assert "Reward for 'a': 2.25 in all" in checked("a", rollout=rollout)


FILTERS = {
    "dynamic_sampling_filter_path": ("args, group", "len(group) == 8"),
    "buffer_filter_path": ("args, step, buffer, n", "buffer[:n]"),
    "rollout_sample_filter_path": ("args, groups", "None"),
    "custom_reward_post_process_path": ("args, samples", "[0] * 32, [0] * 32"),
}


@pytest.mark.parametrize("setting", FILTERS)
def test_check_calls_each_filter_once_and_fails_if_it_does(checked, tmp_path, setting):
    parameters, result = FILTERS[setting]
    calls = tmp_path / "calls"
    sound = f"def sound({parameters}):\n    with open({str(calls)!r}, 'a') as f: f.write('x')\n    return {result}\n"
    (tmp_path / "filters.py").write_text(f"{sound}def broken({parameters}): return {{}}['absent']")
    checked(rollout={setting: f"{tmp_path}/filters.py:sound"})
    assert calls.read_text() == "x"
    with pytest.raises(UserError, match="KeyError: 'absent'"):
        checked(rollout={setting: f"{tmp_path}/filters.py:broken"})
