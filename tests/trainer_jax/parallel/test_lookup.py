import math
import re

import jax
import numpy as np
import pytest

from tests.support.tiers import repeat
from trainer_jax.parallel.lookup import look_up
from trainer_jax.parallel.mesh import MeshShape
from trainer_jax.parallel.sharding import arrange, batch_rows, laid_out, sharding

VOCABULARY, WIDTH, TOKENS = 20, 48, 56


@pytest.mark.parametrize("shape", [(1, 2, 2, 2), repeat((2, 4, 1, 1)), repeat((1, 1, 2, 1, 4)), repeat((1, 4, 1, 2))])
def test_a_lookup_has_numpys_values_and_gradient_and_no_device_holds_the_whole_batch(shape):
    mesh, random = arrange(MeshShape(*shape), jax.devices()), np.random.default_rng(0)
    of_table, of_tokens = sharding(mesh, "vocab", "embed"), sharding(mesh, "batch", "tokens")
    table = random.normal(size=(VOCABULARY, WIDTH)).astype(np.float32)
    tokens = random.integers(VOCABULARY, size=(batch_rows(mesh), TOKENS))
    d_rows = random.normal(size=(*tokens.shape, WIDTH)).astype(np.float32)

    def both_passes(table, tokens, d_rows):
        rows, backward = jax.vjp(lambda table: laid_out(look_up(table, tokens, mesh), mesh, "batch", "tokens"), table)
        return rows, *backward(d_rows)

    inputs = jax.device_put((table, tokens, d_rows), (of_table, of_tokens, of_tokens))
    program = jax.jit(both_passes, out_shardings=(of_tokens, of_table)).lower(*inputs).compile()
    rows, d_table = program(*inputs)

    expected = np.zeros_like(table)
    np.add.at(expected, tokens, d_rows)
    np.testing.assert_array_equal(rows, table[tokens])
    np.testing.assert_allclose(d_table, expected, atol=2e-5)
    sizes = [math.prod(map(int, each.split(","))) for each in re.findall(r"f32\[([\d,]+)\]", program.as_text())]
    assert max(sizes) <= d_rows.size // MeshShape(*shape).parts("batch", "tokens")
