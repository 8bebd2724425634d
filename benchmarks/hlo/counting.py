"""Lists the work that a program does on one device: each launch, with how often it runs and what it costs."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.hlo import traffic
from benchmarks.hlo.parsing import Instruction, Module, Shape

COLLECTIVE = re.compile(r"(all-\w+(-all)?|reduce-scatter|collective-\w+|ragged-all-to-all)(-start)?$")
# These launch nothing.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}


def _attention(products: int) -> Callable[[Instruction], float]:
    """Count a kernel that makes so many products for each pair of a query and an earlier key, in one sequence."""

    def operations(call: Instruction) -> float:
        query, key, *_ = (shape for shape in call.inputs if len(shape.sizes) == 3)
        return products * query.values * key.sizes[0]

    return operations


# The HLO does not say what a kernel computes. These give the operations of a call, by the kernel's name.
KERNELS: dict[str, Callable[[Instruction], float]] = {
    "flash_forward": _attention(2),
    "flash_query_gradient": _attention(3),
    "flash_key_gradients": _attention(4),
}


class Work(NamedTuple):
    """One launch, or one array of a collective. Its operations and bytes are for all the times that it runs."""

    kind: str
    """"product", "kernel" for a custom call, "collective", or "other"."""
    name: str
    """The kernel's name, or else the opcode."""
    times: int
    operations: float
    bytes: float
    shapes: list[Shape]
    source: str
    overlapped: bool = False
    """For a collective, whether a product or a kernel is scheduled between its start and its end."""


class Counter(NamedTuple):
    """Walks through a module. A fusion is one launch, and a loop's body counts once for each trip.

    A conditional takes its costliest branch. In a loop within a loop it does so only on the first trip, and takes its
    cheapest on the others: that is how the rounds of a layer's experts go under an even load.
    """

    module: Module
    unknown_trips: Callable[[Instruction], int] = lambda loop: 1
    """Gives the trips of a loop whose length depends on the data."""

    def count(self) -> list[Work]:
        return self._computation(self.module.entry, ())

    def _computation(self, name: str, loops: tuple[int, ...]) -> list[Work]:
        """`loops` has the trips of the loops around the computation, from the outermost."""
        work: list[Work] = []
        started: dict[str, range] = {}
        for instruction in self.module.computations[name].values():
            if instruction.opcode.endswith("-done"):
                places = started.pop(instruction.operands[0], range(0))
                if any(each.kind in ("product", "kernel") for each in work[places.stop :]):
                    for place in places:
                        work[place] = work[place]._replace(overlapped=True)
                continue
            own = self._instruction(instruction, loops)
            if instruction.opcode.endswith("-start") and '"is_sync":true' not in instruction.attributes:
                started[instruction.name] = range(len(work), len(work) + len(own))
            work += own
        return work

    def _instruction(self, instruction: Instruction, loops: tuple[int, ...]) -> list[Work]:
        opcode = instruction.opcode
        if opcode in FREE:
            return []
        if opcode == "while":
            trips = int(instruction.find(r'"known_trip_count":\{"n":"(\d+)"') or self.unknown_trips(instruction))
            return self._computation(*instruction.called("body"), (*loops, trips))
        if opcode == "conditional":
            return self._conditional(instruction, loops)
        if opcode in ("call", "async-start"):
            work = self._computation(*instruction.called("(?:to_apply|calls)"), loops)
            return [each._replace(source=each.source or instruction.source) for each in work]
        if collective := COLLECTIVE.match(opcode):
            return _collective(instruction, collective[1], math.prod(loops))
        return [self._launch(instruction, math.prod(loops))]

    def _conditional(self, instruction: Instruction, loops: tuple[int, ...]) -> list[Work]:
        def cost(branch: str) -> tuple[float, float]:
            work = self._computation(branch, ())
            return sum(each.operations for each in work), sum(each.bytes for each in work)

        roles = "true_computation", "false_computation", "branch_computations"
        branches = sorted((name for role in roles for name in instruction.called(role)), key=cost)
        if len(loops) < 2:
            return self._computation(branches[-1], loops)
        *outer, trips = loops
        later = self._computation(branches[0], (*outer, trips - 1)) if trips > 1 else []
        return self._computation(branches[-1], (*outer, 1)) + later

    def _launch(self, instruction: Instruction, times: int) -> Work:
        if instruction.opcode == "fusion":
            body = self.module.computations[instruction.called("calls")[0]]
            parts, moved = list(body.values()), traffic.of_fusion(body)
        else:
            parts, moved = [instruction], traffic.of_instruction(instruction)
        kind, name, operations, source = "other", instruction.opcode, 0.0, instruction.source
        for part in parts:
            if part.opcode == "dot" or "cublas" in part.find(r'custom_call_target="([^"]*)"'):
                kind, source = "product", part.source or source
                operations += _product_operations(part)
            elif part.opcode == "custom-call" and "grouped_product" in part.source:
                kind, name = "product", "grouped_product"
                operations += _grouped_operations(part)
            elif part.opcode == "custom-call":
                kind = "kernel"
                name = part.find(r'\bname = "(\w+)"') or part.find(r'custom_call_target="([^"]*)"')
                operations += KERNELS[name](part) if name in KERNELS else 0
        shapes = instruction.results + instruction.inputs
        return Work(kind, name, times, times * operations, times * moved, shapes, source)


def _product_operations(product: Instruction) -> float:
    summed = re.findall(r"\d+", product.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^\]}]*)'))
    return 2 * product.results[0].values * math.prod(product.inputs[0].sizes[int(axis)] for axis in summed)


def _grouped_operations(call: Instruction) -> float:
    """Count a grouped product, or its matrices' gradient, for all the rows of its tile."""
    rows = next(shape for shape in call.inputs if len(shape.sizes) == 2)
    return 2 * rows.values * call.results[0].sizes[-1]


def _collective(instruction: Instruction, name: str, times: int) -> list[Work]:
    """Count each array of a collective at its larger size: after a gather, and before a scatter."""
    arrays = instruction.inputs[:1] if name == "ragged-all-to-all" else instruction.inputs
    if name == "all-gather":
        arrays = instruction.results[-len(arrays) :]
    return [Work("collective", name, times, 0, times * each.bytes, [each], instruction.source) for each in arrays]
