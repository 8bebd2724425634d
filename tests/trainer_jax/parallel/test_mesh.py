import pytest

from benchmarks.shapes import PUBLISHED
from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from trainer_jax.parallel.mesh import choose_mesh
from trainer_jax.settings import TrainerSettings


@pytest.fixture
def model(tiny):
    return read_architecture(ModelFolder(tiny()).config)


@pytest.mark.parametrize(
    ("mesh", "devices", "reason", "nearest"),
    [
        ({"tensor": 4}, 8, "tensor must divide num_key_value_heads = 2", "data = 1, fsdp = 4, context = 1, tensor = 2"),
        ({"fsdp": 3}, 4, "fsdp x context must divide hidden_size = 128", "data = 1, fsdp = 4, context = 1, tensor = 1"),
        ({"fsdp": 8}, 4, "it has 8 devices, and there are 4", "data = 1, fsdp = 4, context = 1, tensor = 1"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest_that_does(model, mesh, devices, reason, nearest):
    with pytest.raises(UserError, match=f"{reason}. The nearest that fits is {{ {nearest} }}"):
        choose_mesh(TrainerSettings(mesh=mesh), model, devices)


def test_fsdp_takes_the_devices_that_are_left(model):
    assert choose_mesh(TrainerSettings(mesh={"data": 2, "tensor": 2}), model, 16) == (2, 4, 1, 2, 1)
    assert choose_mesh(TrainerSettings(), model, 6) == (1, 4, 1, 1, 1)


@pytest.mark.parametrize(
    ("name", "mesh", "devices", "expected"),
    [
        ("Qwen3-30B-A3B", {}, 1, (1, 1, 1, 1, 1)),
        ("Qwen3-30B-A3B", {}, 6, (1, 1, 1, 1, 4)),
        ("Qwen3-30B-A3B", {}, 32, (1, 4, 1, 1, 8)),
        ("Qwen3-30B-A3B", {"data": 1, "tensor": 1, "context": 1}, 8, (1, 1, 1, 1, 8)),  # As a run saves its config.
        ("Qwen3-30B-A3B", {"expert": 1}, 16, (1, 16, 1, 1, 1)),
        ("Qwen3-30B-A3B", {"fsdp": 16}, 16, (1, 16, 1, 1, 1)),
        ("Qwen3-30B-A3B", {"tensor": 2}, 16, (1, 8, 1, 2, 1)),
        ("Qwen3-8B", {}, 16, (1, 16, 1, 1, 1)),
    ],
)
def test_a_mixture_gets_an_expert_axis_only_if_no_mesh_is_given(name, mesh, devices, expected):
    assert choose_mesh(TrainerSettings(mesh=mesh), read_architecture(PUBLISHED[name]), devices) == expected


def test_the_default_expert_axis_divides_the_number_of_experts():
    model = read_architecture(PUBLISHED["Qwen3-30B-A3B"] | {"num_experts": 60})
    assert choose_mesh(TrainerSettings(), model, 16) == (1, 4, 1, 1, 4)
