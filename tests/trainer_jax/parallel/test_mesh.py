import pytest

from bridge.errors import UserError
from bridge.hf.model_folder import ModelFolder
from bridge.models.architecture import read_architecture
from trainer_jax.parallel.mesh import MeshShape, complete_mesh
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
        complete_mesh(TrainerSettings(mesh=mesh), model, devices)


def test_fsdp_takes_the_devices_that_are_left(model):
    assert complete_mesh(TrainerSettings(mesh={"data": 2, "tensor": 2}), model, 16) == MeshShape(2, 4, 1, 2)
    assert complete_mesh(TrainerSettings(mesh={"data": 1}), model, 6) == MeshShape(1, 4, 1, 1)
