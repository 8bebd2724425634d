"""The checkpoints, and the logits to expect, are Tunix's own: see `make_tunix_fixtures.py`."""

import json
import shutil
import tarfile
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import peft
import pytest

from bridge.convert.folders import convert
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from tandem import cli
from tests.support import models

TOKENS, ALPHA = [3, 11, 0, 7, 13, 5, 5, 9, 1, 12], 7.5
FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe"]
ADAPTERS = [*(f"{family}/lora" for family in FAMILIES), "qwen3/grpo", "qwen2/some"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tunix")
    with tarfile.open(Path(__file__).with_name("tunix.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def export(runs, tmp_path):
    def converted(run, name="out", **options):
        convert(str(runs / run), tmp_path / name, **{"model": str(runs / run.split("/")[0] / "base"), **options})
        return tmp_path / name

    return converted


def reference(folder):
    model = models.reference(folder)
    model.set_experts_implementation("eager")  # The default needs sizes that are multiples of 4.
    return model


def assert_computes_as_tunix(model, runs, run):
    np.testing.assert_allclose(models.logits(model, TOKENS), np.load(runs / f"{run}.npy"), atol=2e-5, rtol=0)


def bits(folder):
    return {name: array.tobytes() for name, array in models.weights_of(folder).items()}


def save_tree(folder, tree):
    ocp.PyTreeCheckpointer().save(folder, tree)
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_full_checkpoint_computes_what_tunix_did(runs, export, family):
    assert_computes_as_tunix(reference(out := export(f"{family}/full")), runs, f"{family}/full")
    assert (out / "tokenizer.json").read_bytes() == (runs / family / "base" / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("run", ADAPTERS)
def test_an_adapter_computes_in_peft_what_tunix_did(runs, export, run):
    out = export(run, lora_alpha=ALPHA)
    base = reference(peft.PeftConfig.from_pretrained(out).base_model_name_or_path)
    assert np.abs(models.logits(base, TOKENS) - np.load(runs / f"{run}.npy")).max() > 1e-3
    assert_computes_as_tunix(peft.PeftModel.from_pretrained(base, out), runs, run)


@pytest.mark.parametrize("run", [*ADAPTERS, "qwen3_moe/router", "qwen2/both"])
def test_a_merged_adapter_computes_what_tunix_did(runs, export, run):
    assert_computes_as_tunix(reference(export(run, lora_alpha=ALPHA, merge="")), runs, run)


def test_an_adapter_of_every_layer_names_its_modules_as_servers_expect(export):
    config = json.loads((export("llama/lora", lora_alpha=ALPHA) / "adapter_config.json").read_text())
    assert config["target_modules"] == ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def test_the_source_is_a_root_a_step_or_its_parameters(export):
    first = bits(export("llama/full", "asked", step=1))
    assert first == bits(export("llama/full/1", "step", step=1)) == bits(export("llama/full/1/model_params", "tree"))
    assert first != bits(export("llama/full/2", "last"))


def test_steps_are_ordered_by_number_and_an_unfinished_one_is_passed_over(runs, export, tmp_path):
    for step, name in ((1, "step_9"), (2, "step_10"), (1, "step_11.orbax-checkpoint-tmp")):
        shutil.copytree(runs / "llama" / "full" / str(step), tmp_path / "root" / name)
    convert(str(tmp_path / "root"), tmp_path / "newest", model=str(runs / "llama" / "base"))
    assert bits(tmp_path / "newest") == bits(export("llama/full/2"))


def test_only_a_merge_downloads_the_weights_of_a_hub_model(runs, export, monkeypatch):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append("model*.safetensors" in allow_patterns)
        return runs / "llama" / "base"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    export("llama/full", model="some/model")
    adapter = export("llama/lora", "adapter", model="some/model", lora_alpha=ALPHA)
    assert not any(asked)
    assert peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path == "some/model"
    export("llama/lora", "merged", model="some/model", lora_alpha=ALPHA, merge="")
    assert any(asked)


@pytest.mark.parametrize(("family", "warned"), [("llama", True), ("qwen2", False)])
def test_a_rope_that_tunix_ignores_is_warned_of(runs, export, tmp_path, caplog, family, warned):
    export(f"{family}/full", "same")
    assert "rope_theta" not in caplog.text
    models.edit_config(base := shutil.copytree(runs / family / "base", tmp_path / "base"), rope_theta=5e5)
    export(f"{family}/full", model=str(base))
    assert ("rope_theta 1000000" in caplog.text) == warned


def test_gates_that_tunix_normalises_against_the_config_are_warned_of(runs, export, tmp_path, caplog):
    export("qwen3_moe/full", "same")
    assert "norm_topk_prob" not in caplog.text
    models.edit_config(base := shutil.copytree(runs / "qwen3_moe/base", tmp_path / "base"), norm_topk_prob=False)
    export("qwen3_moe/full", model=str(base))
    assert "norm_topk_prob false" in caplog.text


def test_the_command_casts_shards_and_fuses(runs, export, tmp_path):
    flags = f"--lora-alpha {ALPHA} --merge --dtype bfloat16 --max-shard-size 4KB --fuse-experts".split()
    source, base, out = runs / "qwen3_moe" / "lora", runs / "qwen3_moe" / "base", tmp_path / "fused"
    args, settings = cli.parse(["convert-checkpoint", str(source), str(out), "--model", str(base), *flags])
    args.handler(args, settings)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert "model.layers.1.mlp.experts.gate_up_proj" in models.weights_of(out)
    for name, array in models.weights_of(export("qwen3_moe/lora", lora_alpha=ALPHA, merge="")).items():
        assert ModelFolder(out).read(name).tobytes() == array.astype(ml_dtypes.bfloat16).tobytes()


def test_fp8_and_the_checkpoints_own_dtype_are_written(runs, tmp_path):
    """Blocks are of 128, so each axis of the model's width grows to that."""
    wider = {8: 128, 10: 128, 6: 64}
    base = shutil.copytree(runs / "llama" / "base", tmp_path / "base")
    models.edit_config(base, hidden_size=128, intermediate_size=128, head_dim=64)
    random = np.random.default_rng(0)

    def widened(node):
        if isinstance(node, dict):
            return {key: widened(branch) for key, branch in node.items()}
        return random.normal(size=[wider.get(size, size) for size in node.shape]).astype(ml_dtypes.bfloat16)

    tree = widened(ocp.PyTreeCheckpointHandler().metadata(runs / "llama" / "full" / "1" / "model_params").tree)
    convert(save_tree(tmp_path / "tree", tree), tmp_path / "out", model=str(base), quantization="fp8")
    out, name = ModelFolder(tmp_path / "out"), "model.layers.1.mlp.up_proj.weight"
    assert (out.stored[name].dtype, out.stored["model.norm.weight"].dtype) == ("F8_E4M3", "BF16")
    expected = tree["layers"]["1"]["mlp"]["up_proj"]["kernel"]["value"].astype(np.float32).T
    np.testing.assert_allclose(out.weight(name), expected, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("llama/full", {"model": None}, "another program's Orbax checkpoint.* Give --model"),
        ("qwen3/grpo", {"model": None}, "Give --model"),
        ("llama/full/1/model_params", {"model": None}, "Give --model"),
        ("llama/base", {}, "are for another program's Orbax checkpoint"),
        ("llama/full", {"step": 3}, r"no checkpoint of step 3\. It has 2, 1"),
        ("llama/full/1", {"step": 2}, "not that of step 2"),
        ("llama/full", {"merge": ""}, "LoRA run"),
        ("llama/full", {"lora_alpha": 1.0}, "LoRA run"),
        ("llama/lora", {}, "of rank 3.* Give --lora-alpha"),
        ("llama/lora", {"lora_alpha": float("nan")}, "positive number"),
        ("qwen3_moe/lora", {"lora_alpha": 1.0, "fuse_experts": True}, "Give --merge too"),
        ("qwen3_moe/router", {"lora_alpha": 1.0}, "routers.* Give --merge"),
        ("llama/full/1/optimizer_state", {}, "no floating-point arrays besides an optimizer's state"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(export, tmp_path, run, options, message):
    with pytest.raises(UserError, match=message):
        export(run, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("run", "fields", "message"),
    [
        ("qwen2/full", {"model_type": "qwen3"}, r"Missing: layers.0.attn.q_norm.w.* Unexpected: layers.0.attn.k_bias"),
        ("qwen2/full", {"tie_word_embeddings": True}, "Unexpected: lm_head.w"),
        ("llama/full", {"vocab_size": 16}, r"embedder.input_embedding is \[14, 8\] instead of \[16, 8\]"),
        ("llama/full", {"num_attention_heads": 2, "head_dim": 12}, r"q_proj.w is \[8, 4, 6\] instead of \[8, 2, 12\]"),
        ("llama/lora", {"intermediate_size": 9}, r"gate_proj.kernel_lora_b is \[3, 10\] instead of \[3, 9\]"),
        ("llama/lora", {"num_hidden_layers": 1}, "Unexpected: layers.1.attn.k_proj.w_lora_a"),
        ("llama/full", {"mlp_bias": True}, "no model of Tunix has: model.layers.0.mlp.gate_proj.bias"),
    ],
)
def test_another_models_config_is_refused_by_name(runs, export, tmp_path, run, fields, message):
    models.edit_config(base := shutil.copytree((runs / run).with_name("base"), tmp_path / "base"), **fields)
    with pytest.raises(UserError, match=message):
        export(run, model=str(base))


def test_a_base_of_another_shape_is_not_merged_into(runs, export):
    with pytest.raises(UserError, match=r"Unexpected: model\.layers\.0\.self_attn\.q_norm"):
        export("llama/lora", lora_alpha=ALPHA, merge=str(runs / "qwen3" / "base"))


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"step": 3, "kernels": [np.ones(2)], "note": "a"}, "does not use HuggingFace's names"),
        ({"lm_head": {"w_lora_a": np.ones((8, 2))}}, r"Missing: lm_head.w_lora_b\.$"),
        ({"lm_head.w_lora_a": np.ones((8, 2)), "layers.0.attn.q_proj.w_lora_a": np.ones((8, 4))}, r"ranks \[2, 4\]"),
    ],
)
def test_an_unknown_tree_is_refused(runs, tmp_path, tree, message):
    with pytest.raises(UserError, match=message):
        convert(save_tree(tmp_path / "tree", tree), tmp_path / "out", model=str(runs / "qwen2" / "base"))


@pytest.mark.parametrize("damaged", ["_METADATA", "manifest.ocdbt", "d/*"])
def test_a_damaged_checkpoint_is_an_error_that_leaves_nothing(runs, tmp_path, damaged):
    tree = shutil.copytree(runs / "llama" / "full" / "1" / "model_params", tmp_path / "tree")
    for file in tree.glob(damaged):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(UserError, match="Cannot read"):
        convert(str(tree), tmp_path / "out", model=str(runs / "llama" / "base"))
    assert list(tmp_path.iterdir()) == [tree]


def test_a_lost_shard_is_not_read_as_zeros(runs, tmp_path):
    root = shutil.copytree(runs / "qwen2" / "both", tmp_path / "root")
    (root / "1" / "model_params" / "lm_head.w.value" / "1.1").unlink()
    with pytest.raises(UserError, match=r"Cannot read model_params\.lm_head\.w from"):
        convert(str(root), tmp_path / "out", model=str(runs / "qwen2" / "base"), lora_alpha=ALPHA, merge="")
    assert list(tmp_path.iterdir()) == [root]
