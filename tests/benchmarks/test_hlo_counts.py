"""The counts of programs that are small enough to count by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from benchmarks.hlo.counting import Counter
from benchmarks.hlo.parsing import parse
from benchmarks.hlo.report import Step, least_seconds, report
from benchmarks.shapes import TINY
from trainer_jax.parallel.mesh import MeshShape

X = jnp.ones((256, 512))
# The forms that XLA writes for a GPU. The first gather has a product beside it, and the scatter only a copy.
ON_A_GPU = """
HloModule step, is_scheduled=true

%scatter (p: f32[8000,1000]) -> f32[1000,1000] {
  %p = f32[8000,1000]{1,0} parameter(0)
  ROOT %r = f32[1000,1000]{1,0} reduce-scatter(%p), dimensions={0}, to_apply=%add
}

ENTRY %main (w: bf16[1000,1000], g: f32[8000,1000], q: bf16[64,4,16], k: bf16[64,2,16]) -> f32[1000,1000] {
  %w = bf16[1000,1000]{1,0} parameter(0)
  %g = f32[8000,1000]{1,0} parameter(1)
  %q = bf16[64,4,16]{2,1,0} parameter(2)
  %k = bf16[64,2,16]{2,1,0} parameter(3)
  %a = (bf16[1000,1000]{1,0}, bf16[8000,1000]{1,0}) all-gather-start(%w), backend_config={"is_sync":false}
  %b = (bf16[1000,1000]{1,0}, bf16[4000,1000]{1,0}) all-gather-start(%w), backend_config={"is_sync":true}
  %y = (f32[1000,1000]{1,0}, s8[0]{0}) custom-call(%g, %g), custom_call_target="__cublas$gemm", \
backend_config={"lhs_contracting_dimensions":["0"],"rhs_contracting_dimensions":["0"]}
  %a.done = bf16[8000,1000]{1,0} all-gather-done(%a)
  %b.done = bf16[4000,1000]{1,0} all-gather-done(%b)
  %o = bf16[64,4,16]{2,1,0} custom-call(%q, %k, /*index=2*/%k), custom_call_target="__gpu$xla.gpu.triton", \
backend_config={name = "flash_forward"}
  %s = ((f32[8000,1000]{1,0}), f32[1000,1000]{1,0}) async-start(%g), calls=%scatter
  %c = bf16[1000,1000]{0,1} copy(%w)
  ROOT %s.done = f32[1000,1000]{1,0} async-done(%s)
}
"""


def compiled(function, *inputs, **options):
    return jax.jit(function, **options).lower(*inputs).compile().as_text()


def totals(hlo, *trips):
    """Return the operations, and the bytes outside products."""
    work = Counter(parse(hlo), *trips).count()
    return sum(each.operations for each in work), sum(each.bytes for each in work if each.kind in ("kernel", "other"))


def test_a_product_counts_its_operations_and_no_traffic():
    hlo = compiled(lambda x: jnp.einsum("bij,bjk->bik", x.reshape(4, 64, 512), x.reshape(4, 512, 64)), X)
    assert totals(hlo) == (2 * 4 * 64 * 512 * 64, 0)


def test_a_fusion_reads_each_operand_once_and_writes_its_result():
    hlo = compiled(lambda x, y: (jnp.sin(x) * x + y).astype("float16"), X, X)
    assert totals(hlo) == (0, X.size * (4 + 4 + 2))


def test_a_slice_and_an_update_in_place_count_only_their_part():
    hlo = compiled(
        lambda x, y, row: jax.lax.dynamic_update_slice(x, jnp.sin(y[:32]), (row, 0)), X, X, 3, donate_argnums=0
    )
    assert totals(hlo)[1] == pytest.approx(2 * 32 * 512 * 4, rel=0.01)


def test_loops_multiply_by_their_trips():
    def repeated(x, weight, trips):
        def outer(x, _):
            return jax.lax.fori_loop(0, trips, lambda _, x: x @ weight, x), None

        return jax.lax.scan(outer, x, length=5)[0]

    hlo = compiled(repeated, X, jnp.ones((512, 512)), 1)
    assert totals(hlo)[0] == 5 * 2 * 256 * 512 * 512
    assert totals(hlo, lambda loop: 3)[0] == 3 * 5 * 2 * 256 * 512 * 512


def test_of_a_layers_rounds_only_the_first_takes_the_costly_branch():
    def layers(x, weight, needed):
        def one_round(x, number):
            return jax.lax.cond(number < needed, lambda x: x @ weight, lambda x: x, x), None

        return jax.lax.scan(lambda x, _: jax.lax.scan(one_round, x, jnp.arange(7)), x, length=5)[0]

    assert totals(compiled(layers, X, jnp.ones((512, 512)), 1))[0] == 5 * 2 * 256 * 512 * 512


def test_collectives_count_their_larger_side():
    @jax.shard_map(
        mesh=Mesh(np.array(jax.devices()[:4]), "d"), in_specs=PartitionSpec("d"), out_specs=PartitionSpec("d")
    )
    def exchange(x):
        return jax.lax.psum_scatter(jnp.sin(jax.lax.all_gather(x, "d", tiled=True)), "d", tiled=True)

    work = Counter(parse(compiled(exchange, X))).count()
    collectives = [(each.name, each.bytes, each.overlapped) for each in work if each.kind == "collective"]
    assert collectives == [("all-gather", X.nbytes, False), ("reduce-scatter", X.nbytes, False)]


def test_a_collective_is_overlapped_only_if_a_product_can_run_before_it_ends():
    work = Counter(parse(ON_A_GPU)).count()
    collectives = [(each.name, each.bytes, each.overlapped) for each in work if each.kind == "collective"]
    assert collectives == [("all-gather", 16e6, True), ("all-gather", 8e6, False), ("reduce-scatter", 32e6, False)]


def test_the_bound_is_the_launches_and_the_exposed_collectives_or_else_all_collectives():
    work = Counter(parse(ON_A_GPU)).count()
    assert least_seconds(work) == pytest.approx(56e6 / 350e9)
    exposed = [each for each in work if not each.overlapped]
    assert least_seconds(exposed) == pytest.approx(16e9 / 650e12 + 4e6 / 3e12 + 40e6 / 350e9, rel=1e-3)


def test_a_kernels_operands_are_traffic_and_those_of_cublas_are_not():
    attention = 2 * 2 * 4 * 16 * 64**2 / 2  # Two products, for each head and for half of the pairs.
    assert totals(ON_A_GPU) == (2 * 1000 * 8000 * 1000 + attention, 2 * 64 * 16 * (4 + 2 + 2 + 4) + 4e6)


def test_the_heads_loop_takes_every_chunk_and_the_time_is_called_an_estimate():
    step, head = Step(TINY, MeshShape(1, 1, 1, 1), 4096), jnp.ones((TINY["vocab_size"], 8))

    def chunks(head, x, count):
        return jax.lax.fori_loop(0, count, lambda _, x: jnp.sin(x @ head.T) @ head, x)

    hlo = compiled(chunks, head, jnp.ones((16, 8)), 1)
    assert sum(each.operations for each in step.count(hlo)) == 4 * 2 * 2 * 16 * head.size
    assert report(step, hlo).splitlines()[-1].startswith("  Estimate, not a measurement")


def test_text_that_is_not_hlo_is_refused():
    with pytest.raises(ValueError, match="not an HLO module"):
        parse("module @jit_step {}")
