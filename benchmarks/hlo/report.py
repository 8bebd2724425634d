"""Sums the work of a training step's program, and estimates from it a bound on the step's time."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from benchmarks import timing
from benchmarks.hlo.counting import KERNELS, Counter, Work
from benchmarks.hlo.parsing import Instruction, Shape, parse
from bridge.models.architecture import read_architecture
from bridge.models.experts import Experts, tile_sizes
from trainer_jax.kernels.block_sizes import head_chunk
from trainer_jax.parallel.mesh import MeshShape

# What an H100 is assumed to reach in a second: operations, bytes of its memory, and bytes to other GPUs.
PRODUCT_RATE, MEMORY_RATE, LINK_RATE = 650e12, 3e12, 350e9


class Step(NamedTuple):
    """A micro-batch in which each row is one sequence of `width` tokens, all trained, with an even load on experts."""

    config: dict[str, Any]
    mesh: MeshShape
    width: int

    @property
    def tokens_per_device(self) -> float:
        return self.width / (self.mesh.context * self.mesh.tensor)

    def has_vocabulary(self, shapes: Iterable[Shape]) -> bool:
        """Say whether one of these arrays has an axis for the vocabulary, as the head's and the embedding's do."""
        return any(self.config["vocab_size"] // self.mesh.tensor in shape.sizes for shape in shapes)

    def expert_tiles(self, rows: int) -> int:
        """Count a device's tiles of this size in one layer."""
        experts = read_architecture(self.config).experts
        pairs = self.width // self.mesh.context * self.mesh.expert * experts.per_token
        holds_an_expert = min(size for size in tile_sizes(pairs, experts.count, "gpu") if size >= pairs / experts.count)
        return experts.count // self.mesh.expert if rows == holds_an_expert else 0

    def count(self, hlo: str) -> list[Work]:
        """Count its program. Apart from the head's and the experts', a loop of unknown length runs once."""
        tokens = self.width // self.mesh.context

        def trips(loop: Instruction) -> int:
            if tiles := re.search(r"tiles_of_(\d+)_rows_and_(\d+)_experts", loop.source):
                # A grouped product's first tile is in no loop, and holds all of an even load.
                return self.expert_tiles(int(tiles[1])) if tiles[2] == "1" else 0
            return -(-tokens // head_chunk(tokens)) if self.has_vocabulary(loop.results) else 1

        return Counter(parse(hlo), trips).count()

    def useful_operations(self) -> float:
        return timing.operations(self.config, [([0], [[0] * self.width])]) * self.tokens_per_device / self.width

    def useful_expert_operations(self) -> float:
        model = read_architecture(self.config)
        mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, Experts)]
        return 6 * self.tokens_per_device * sum(3 * each.per_token * each.size * model.hidden_size for each in mixtures)


def _gigabytes(work: Iterable[Work]) -> str:
    return f"{sum(each.bytes for each in work) / 1e9:.1f} GB"


def least_seconds(work: list[Work]) -> float:
    """Estimate a bound on the time. Launches run one after another, and overlapped collectives run beside them."""
    collectives = [each for each in work if each.kind == "collective"]
    seconds = sum(each.bytes for each in collectives if not each.overlapped) / LINK_RATE
    for each in work:
        if each.kind != "collective":
            seconds += max(each.operations / PRODUCT_RATE, each.bytes / MEMORY_RATE)
    return max(seconds, sum(each.bytes for each in collectives) / LINK_RATE)


def _operation_lines(step: Step, work: list[Work]) -> list[str]:
    total, useful = sum(each.operations for each in work), step.useful_operations()
    lines = [f"Operations: {total / 1e12:.1f} T, {total / useful:.2f} times the useful {useful / 1e12:.1f} T"]
    if useful := step.useful_expert_operations():
        # Attention and the routed experts are what each device runs on its own.
        total = sum(each.operations for each in work if "shard_map" in each.source and "flash" not in each.name)
        lines.append(f"  routed experts: {total / 1e12:.1f} T, {total / useful:.2f} times their useful operations")
    kernels = [each for each in work if each.kind == "kernel"]
    for name in dict.fromkeys(each.name for each in kernels):
        calls = sum(each.times for each in kernels if each.name == name)
        lines.append(f"  {name}: {calls} calls{'' if name in KERNELS else ', whose operations are not counted'}")
    return lines


def _traffic_lines(step: Step, work: list[Work], largest: int) -> list[str]:
    outside = [each for each in work if each.kind in ("kernel", "other")]
    lines = [
        f"Memory traffic outside products: {_gigabytes(outside)}",
        f"  in custom calls: {_gigabytes(each for each in outside if each.kind == 'kernel')}",
        f"  in the head and the embedding: {_gigabytes(each for each in outside if step.has_vocabulary(each.shapes))}",
    ]
    for each in sorted(outside, key=lambda each: -each.bytes)[:largest]:
        shapes = " ".join(map(str, each.shapes[:6]))
        lines.append(f"  {_gigabytes([each])} in {each.times} x {each.name} {shapes} {each.source[-60:]}")
    lines.append(f"Memory traffic of products: {_gigabytes(each for each in work if each.kind == 'product')}")
    if grouped := [each for each in work if each.name == "grouped_product"]:
        lines.append(f"  in grouped products: {_gigabytes(grouped)}")
    return lines


def _collective_lines(step: Step, work: list[Work]) -> list[str]:
    collectives = [each for each in work if each.kind == "collective"]
    groups = defaultdict(list)
    for each in collectives:
        groups[each.name, each.shapes[0].dtype].append(each)
    lines = [f"Collectives: {_gigabytes(collectives)}"]
    for (name, dtype), group in sorted(groups.items()):
        if sum(each.bytes for each in group) >= 0.05e9:
            line = f"  {name} of {dtype}: {_gigabytes(group)}"
            line += f", {_gigabytes(each for each in group if not each.overlapped)} with no product beside it"
            lines.append(f"{line}, {_gigabytes(each for each in group if step.has_vocabulary(each.shapes))} the head's")
    return lines


def report(step: Step, hlo: str, largest: int = 0) -> str:
    """Describe the work of one device in one micro-batch, with the `largest` sources of traffic."""
    work = step.count(hlo)
    seconds = least_seconds(work)
    share = step.useful_operations() / seconds / PRODUCT_RATE
    estimate = (
        f"Estimate, not a measurement: at least {seconds:.3f} s, so at most {step.tokens_per_device / seconds:,.0f} "
        f"tokens a second on each device, and {share:.0%} of its product rate"
    )
    lines = [*_operation_lines(step, work), *_traffic_lines(step, work, largest), *_collective_lines(step, work)]
    return "\n".join(f"  {line}" for line in [*lines, estimate])
