"""gpt-oss on real vLLM, whose loader transposes and splits its experts."""

import pytest

from bridge.hf.model_folder import ModelFolder
from tests.e2e.test_families import train
from tests.e2e.test_patching import check_a_seeded_sequence
from tests.support import models
from tests.support.gpt_oss import write_mxfp4
from tests.support.processes import assert_learnt, read_lines

pytestmark = pytest.mark.matrix


def test_two_ranks_are_patched_to_the_weights_of_a_cold_load(servers):
    served = servers("gpt-oss")
    weights, other = (models.weights_of(served.model, seed) for seed in (30, 31))
    check_a_seeded_sequence(served, weights, other, ModelFolder(served.model).config)
    served.assert_samples_from(models.reference(served.model, weights))


def test_an_adapter_learns_on_a_base_in_mxfp4(tiny, tmp_path):
    model = write_mxfp4(tmp_path / "packed", tiny("gpt-oss"))
    run = train(tmp_path, model, "--lora.rank", "4", "--trainer.learning-rate", "3e-3")
    assert_learnt(run)
    assert all(line["routing_replayed"] == 1 for line in read_lines(run / "metrics.jsonl")[1:])
