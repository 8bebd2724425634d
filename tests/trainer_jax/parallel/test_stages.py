from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest

from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from bridge.models.architecture import read_architecture
from bridge.models.names import model_parameters, tensor_shapes
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange
from trainer_jax.parallel.stages import divide_layers, layer_costs


def layers_of(name, stages):
    return [len(stage.layers) for stage in divide_layers(read_architecture(PUBLISHED[name]), stages)]


def test_the_last_stage_has_fewer_layers_to_make_up_for_the_head():
    # The head of Qwen3-0.6B has 156 million weights, and each of its 28 layers has 15.7 million.
    assert layers_of("Qwen3-0.6B", 2) == [19, 9]
    assert layers_of("Qwen3-0.6B", 4) == [9, 9, 9, 1]


def test_a_sparse_layer_costs_only_the_experts_that_a_token_meets():
    first, *_ = layer_costs(read_architecture(PUBLISHED["Qwen3-30B-A3B"]))
    attention, experts, router = 2048 * 128 * (2 * 32 + 2 * 4), 8 * 3 * 2048 * 768, 128 * 2048
    assert first == pytest.approx(attention + experts + router, rel=1e-3)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_no_other_division_has_a_faster_slowest_stage(stages):
    model = read_architecture(PUBLISHED["Qwen3-30B-A3B"] | {"num_hidden_layers": 13, "mlp_only_layers": [0, 1, 7]})
    costs = layer_costs(model)
    divisions = (pairwise([0, *cuts, 13]) for cuts in combinations(range(1, 13), stages - 1))
    best = min(max(sum(costs[start:stop]) for start, stop in division) for division in divisions)
    assert max(sum(costs[number] for number in stage.layers) for stage in divide_layers(model, stages)) == best


def test_each_tensor_is_in_one_stage_but_for_a_tied_embedding():
    model = read_architecture(PUBLISHED["Qwen3-0.6B"])
    whole = model_parameters(model)
    held = [name for stage in divide_layers(model, 3) for name in tensor_shapes(stage.parameters(whole, tied=True))]
    assert sorted(held) == sorted([*tensor_shapes(whole), "model.embed_tokens.weight"])


def test_more_stages_than_layers_are_refused():
    with pytest.raises(UserError, match="pipeline = 29 is more than the model's 28 layers"):
        layers_of("Qwen3-0.6B", 29)


def test_a_stage_that_has_parts_of_two_hosts_is_refused():
    devices = [SimpleNamespace(process_index=number // 2) for number in range(6)]
    with pytest.raises(UserError, match="pipeline = 2 does not fit 3 hosts"):
        arrange(MeshShape(1, 3, 1, 1, pipeline=2), devices)
