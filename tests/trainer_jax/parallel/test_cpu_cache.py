import jax
import pytest

from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange, sharding


@pytest.mark.parametrize(("devices", "is_cached"), [(1, True), (2, False)])
def test_only_a_program_for_one_cpu_device_comes_from_the_cache(devices, is_cached):
    layout, events = sharding(arrange(MeshShape(1, devices, 1, 1), jax.devices()), "batch"), []

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        for _ in range(2):
            jax.jit(lambda x: x / x.sum()).lower(jax.ShapeDtypeStruct((2,), "float32", sharding=layout)).compile()
    finally:
        jax.monitoring.unregister_event_listener(note)
    assert ("/jax/compilation_cache/cache_hits" in events) == is_cached
