"""Counts the bytes that one instruction reads from and writes to the device's memory. Caches are ignored."""

from collections import defaultdict

from benchmarks.hlo.parsing import Computation, Instruction

# These read only as much of their first operand as they return.
SLICING = ("slice", "dynamic-slice", "gather")
# These change a part of their first operand in place. The number is the place of the update among the operands.
UPDATING = {"dynamic-update-slice": 1, "scatter": 2}


def _values(instruction: Instruction) -> int:
    return max((shape.values for shape in instruction.results), default=0)


def _written(instruction: Instruction) -> float:
    if instruction.opcode in UPDATING:
        return instruction.inputs[UPDATING[instruction.opcode]].bytes
    return sum(shape.bytes for shape in instruction.results)


def _values_read(instruction: Instruction, place: int, size: int, needed: int) -> int:
    """Count the values that it reads of the operand at `place`, which has `size`, to give `needed` of its own."""
    if place == 0 and instruction.opcode in SLICING:
        return needed
    if place == 0 and instruction.opcode in UPDATING:
        return instruction.inputs[2].values if instruction.opcode == "scatter" else 0
    is_elementwise = size == _values(instruction) and instruction.opcode not in ("sort", "reduce-window")
    return needed if is_elementwise else size


def of_instruction(instruction: Instruction) -> float:
    """Count the bytes of an instruction that is not a fusion."""
    read = sum(
        shape.itemsize * _values_read(instruction, place, shape.values, _values(instruction))
        for place, shape in enumerate(instruction.inputs)
    )
    return read + _written(instruction)


def of_fusion(body: Computation) -> float:
    """Count the bytes of a fusion: its results, and the parts of its operands on which they depend."""
    [root] = [instruction for instruction in body.values() if instruction.is_root]
    needed: dict[str, int] = defaultdict(int, {root.name: _values(root)})
    total = 0.0
    for instruction in reversed(body.values()):
        values = min(needed[instruction.name], _values(instruction))
        if instruction.opcode == "parameter":
            total += sum(values * shape.itemsize for shape in instruction.results)
        for place, operand in enumerate(instruction.operands):
            needed[operand] += _values_read(instruction, place, _values(body[operand]), values)

    for name in root.operands if root.opcode == "tuple" else [root.name]:
        output = body[name]
        while output.opcode == "bitcast":
            output = body[output.operands[0]]
        total += _written(output)
    return total
