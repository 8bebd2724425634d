"""A run that trains the multi-token layer, with real vLLM servers that do not draft and so must pass over it."""

import pytest
import torch

from bridge.hf.model_folder import ModelFolder
from tests.support.multi_token import MODELS
from tests.support.processes import Command, assert_learnt, read_lines, write_project
from tests.support.towers import tensors

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize(("name", "flags"), [("mimo", ()), ("glm4-moe-lite", ("--weights.folder", "sync"))])
def test_the_policy_and_the_layer_learn_and_are_exported(with_multi_token, tmp_path, name, flags):
    model, run = with_multi_token(name), tmp_path / "run"
    write_project(tmp_path, model)
    with Command(tmp_path / "log", "run", "config.toml", "--algorithm.mtp-weight", "0.2", *flags) as command:
        command.finish()
    assert_learnt(run)
    _, first, *_, last = read_lines(run / "metrics.jsonl")
    assert last["mtp_loss"] < first["mtp_loss"] - 0.5
    assert last["mtp_accuracy"] > first["mtp_accuracy"]

    before, after = tensors(model), tensors(run / "model")
    assert before.keys() == after.keys()
    assert not torch.equal(before[MODELS[name][1].projection], after[MODELS[name][1].projection])
    ModelFolder(run / "model", multi_token=True).checked_parameters()
