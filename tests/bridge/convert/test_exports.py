"""An export keeps what the trainer never touched, and a merge keeps what the adapter learnt."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bridge.checkpoint.format import Checkpoint, Info, save
from bridge.checkpoint.saver import Saver
from bridge.convert.folders import convert
from bridge.hf import untrained
from bridge.hf.adapter import Adapter, peft_config
from bridge.hf.model_folder import ModelFolder, read_companions
from bridge.transfer.manifest import content_digest
from tests.support import models
from tests.support.processes import Command

MTP = "model.layers.3."


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def bits(tensors):
    return {n: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for n, t in tensors.items()}


def further(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(MTP)}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def with_further_layer(source, folder):
    """As GLM-4.5 has it: one more decoder layer, with a projection, norms, and copies of the embedding and head."""
    shutil.copytree(source, folder)
    own = tensors(folder)
    layer = {MTP + n.removeprefix("model.layers.2."): -t for n, t in own.items() if n.startswith("model.layers.2.")}
    layer |= {
        MTP + "eh_proj.weight": torch.randn(128, 256).bfloat16(),
        MTP + "enorm.weight": torch.rand(128).bfloat16(),
    }
    layer |= {MTP + "embed_tokens.weight": -own["model.embed_tokens.weight"]}
    layer |= {MTP + "shared_head.head.weight": -own["lm_head.weight"]}
    save_file(own | layer, folder / "model.safetensors")
    models.edit_config(folder, drop=["num_mtp_layers"], num_nextn_predict_layers=1)
    return folder


@pytest.fixture(scope="module")
def glm(tiny, tmp_path_factory):
    """A model with a multi-token layer, and its conversion to a checkpoint."""
    folder = tmp_path_factory.mktemp("glm")
    convert(str(with_further_layer(tiny("glm4-moe-blocks"), folder / "model")), folder / "checkpoint")
    return folder / "model", folder / "checkpoint"


def test_multi_token_layers_come_through_a_round_trip_bit_for_bit(glm, tmp_path):
    model, checkpoint = glm
    convert(str(checkpoint), tmp_path / "export", shard_size="500KB")
    assert bits(tensors(tmp_path / "export")) == bits(tensors(model))
    assert config_of(tmp_path / "export")["num_nextn_predict_layers"] == 1
    index = json.loads((tmp_path / "export" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors(model).keys()
    ours, theirs = (models.logits(models.reference(folder), range(32)) for folder in (tmp_path / "export", model))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("options", [{"fuse_experts": True}, {"quantization": "fp8"}])
def test_they_are_neither_fused_nor_quantized(glm, tmp_path, options):
    model, checkpoint = glm
    convert(str(checkpoint), tmp_path / "export", **options)
    assert bits(further(tensors(tmp_path / "export"))) == bits(further(tensors(model)))
    if "quantization" in options:
        plain = config_of(tmp_path / "export")["quantization_config"]["modules_to_not_convert"]
        assert {MTP + "self_attn.q_proj", MTP + "mlp.experts.7.down_proj", MTP + "eh_proj"} <= set(plain)


def test_they_take_the_dtype_that_is_asked_for(glm, tmp_path):
    model, checkpoint = glm
    convert(str(checkpoint), tmp_path / "export", dtype="float32")
    assert bits(tensors(tmp_path / "export")) == bits({name: t.float() for name, t in tensors(model).items()})


def test_a_runs_checkpoint_holds_them_even_if_the_source_is_gone(glm, tmp_path):
    model, checkpoint = glm
    source, converted = ModelFolder(shutil.copytree(model, tmp_path / "source")), Checkpoint(checkpoint)
    saver = Saver(tmp_path / "checkpoints", 1, untrained.of_folder(source))
    shutil.rmtree(source.path)
    saver.save(Info(step=5, dtypes=converted.info.dtypes), converted.files, {"params": converted.restore("params")})
    saver.wait()
    convert(str(tmp_path), tmp_path / "export")
    assert bits(tensors(tmp_path / "export")) == bits(tensors(model))


def test_a_checkpoint_of_the_first_release_takes_them_from_the_model_that_is_named(glm, tmp_path, caplog):
    model, checkpoint = glm
    old = Checkpoint(checkpoint)
    save(tmp_path / "old", old.info, old.files, {"params": old.restore("params")})
    (tmp_path / "old" / "tandem" / "digests").unlink()
    (tmp_path / "old" / "tandem" / "metadata").write_text(old.info.model_dump_json(exclude={"has_digests"}))
    convert(str(tmp_path / "old"), tmp_path / "without")
    assert "give --model" in caplog.text
    assert config_of(tmp_path / "without")["num_nextn_predict_layers"] == 0
    convert(str(tmp_path / "old"), tmp_path / "with", model=str(model))
    assert bits(tensors(tmp_path / "with")) == bits(tensors(model))


def test_fp8_in_them_is_widened_and_other_untrained_tensors_stay_as_they_are(tiny, tmp_path):
    model, name = shutil.copytree(tiny("glm4-moe"), tmp_path / "model"), MTP + "eh_proj.weight"
    values, scales = (30 * torch.randn(96, 128)).to(torch.float8_e4m3fn), torch.rand(2, 4)
    others = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(8), MTP + "updates": torch.tensor(7)}
    save_file(tensors(model) | others | {name: values, f"{name}_scale_inv": scales}, model / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [64, 32]}
    models.edit_config(model, drop=["num_mtp_layers"], num_nextn_predict_layers=1, quantization_config=scheme)
    convert(str(model), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "export")
    widened = (values.float() * scales.repeat_interleave(64, 0)[:96].repeat_interleave(32, 1)).bfloat16()
    assert bits(tensors(tmp_path / "export")) == bits(tensors(tiny("glm4-moe")) | others | {name: widened})


def adapter_checkpoint(model, path, size):
    """An adapter on each `q_proj`, whose change has entries of about `size`. Returns the exact merged weights."""
    base, random = ModelFolder(model), np.random.default_rng(0)
    layers, rows = config_of(model)["num_hidden_layers"], len(tensors(model)["model.layers.0.self_attn.q_proj.weight"])
    a, b = (random.standard_normal(shape, np.float32) for shape in [(layers, 4, 128), (layers, rows, 4)])
    b *= size / 4
    adapter = Adapter(peft_config(str(model), 4, 8, ["q_proj"]), content_digest(base.shapes, base.read))
    params = {"layers.query.lora_a": jnp.array(a), "layers.query.lora_b": jnp.array(b)}
    save(path, Info(step=1, dtypes=base.source_dtypes(), adapter=adapter), read_companions(model), {"params": params})
    changes = {f"model.layers.{n}.self_attn.q_proj.weight": 2 * torch.tensor(b[n] @ a[n]) for n in range(layers)}
    return {name: tensor.float() + changes.get(name, 0) for name, tensor in tensors(model).items()}


def share_lost(exact, base):
    errors = torch.cat([(tensor.bfloat16().float() - tensor).ravel() for tensor in exact.values()])
    return errors.norm() / torch.cat([(tensor - base[name].float()).ravel() for name, tensor in exact.items()]).norm()


@pytest.mark.parametrize(
    ("size", "asked", "written"),
    [(1e-5, None, "float32"), (1.3e-3, None, "float32"), (2.1e-3, None, "bfloat16"), (1e-5, "bfloat16", "bfloat16")],
)
def test_a_merge_is_in_float32_where_rounding_would_lose_a_tenth(tiny, tmp_path, caplog, size, asked, written):
    exact = adapter_checkpoint(tiny(), tmp_path / "checkpoint", size)
    lost = share_lost(exact, tensors(tiny()))
    assert (lost > 0.1) == (size < 2e-3)
    convert(str(tmp_path / "checkpoint"), tmp_path / "merged", merge="", dtype=asked)
    found = tensors(tmp_path / "merged")
    assert config_of(tmp_path / "merged")["dtype"] == written
    for name, tensor in exact.items():
        tolerances = {"atol": 1e-7, "rtol": 0} if written == "float32" else {}
        torch.testing.assert_close(found[name], tensor.to(getattr(torch, written)), **tolerances)
    assert ("Writing the merged model in float32" in caplog.text) == (written == "float32")
    assert (f"{lost:.0%} of the adapter's change" in caplog.text) == (lost > 0.1)


def test_a_merge_keeps_the_multi_token_layers_of_its_base(glm, tmp_path):
    model, _ = glm
    adapter_checkpoint(model, tmp_path / "checkpoint", 0.1)
    convert(str(tmp_path / "checkpoint"), tmp_path / "merged", merge="")
    assert bits(further(tensors(tmp_path / "merged"))) == bits(further(tensors(model)))


@pytest.mark.slow
def test_a_float32_run_of_glm_exports_its_small_changes_and_its_multi_token_layers(tiny, tmp_path):
    model, steps = with_further_layer(tiny("glm4-moe"), tmp_path / "model"), tmp_path / "steps"
    steps.mkdir()
    samples = [{"tokens": [1, 2, n], "response_length": 1, "group_index": 0, "reward": n} for n in (3, 4)]
    (steps / "1.jsonl").write_text("".join(json.dumps(s | {"rollout_log_probs": [-4]}) + "\n" for s in samples))
    (tmp_path / "run.toml").write_text(
        'run_dir = "run"\nmodel.path = "model"\nweights = { listen = "127.0.0.1:0", dtype = "float32" }\n'
        "trainer = { learning_rate = 1e-6, tokens_per_microbatch = 16, mesh.fsdp = 1 }\n"
    )
    with Command(tmp_path / "log", "train", "run.toml", "--replay", "steps") as trainer:
        trainer.finish()
    before, after = tensors(model), tensors(tmp_path / "run" / "model")
    assert bits(further(after)) == bits(further(before))
    assert Checkpoint(tmp_path / "run" / "checkpoints" / "1").has("untrained")
    # Adam's first step moves each weight that has a gradient by the learning rate.
    moved = (after["model.norm.weight"] - before["model.norm.weight"].float()).abs()
    assert moved.median() == pytest.approx(1e-6, rel=0.1)
