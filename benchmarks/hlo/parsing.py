"""Reads the text of an HLO module into computations and their instructions."""

import math
import re
from typing import NamedTuple

HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*?)\)(, .*)?$")
SHAPE = re.compile(r"\b(pred|bf16|[fsuc]\d\w*)\[([\d,]*)\]")
NAME = re.compile(r"%([\w.\-]+)")


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def values(self) -> int:
        return math.prod(self.sizes)

    @property
    def itemsize(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    @property
    def bytes(self) -> float:
        return self.values * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.sizes))}]"


class Instruction(NamedTuple):
    name: str
    opcode: str
    results: list[Shape]
    """One shape, or all those of a tuple."""
    operands: list[str]
    inputs: list[Shape]
    """The shapes of the operands."""
    attributes: str
    is_root: bool

    def find(self, pattern: str) -> str:
        """Return the first group of `pattern` in the attributes, or an empty string."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def called(self, role: str) -> list[str]:
        """Return the names of the computations that it calls in a role, such as "body"."""
        return NAME.findall(self.find(rf"\b{role}=(\{{.*?\}}|\S+)"))

    @property
    def source(self) -> str:
        """The path of the JAX operation from which it came."""
        return self.find(r'op_name="([^"]*)"')


# A computation's instructions by name, in the order in which they are scheduled.
Computation = dict[str, Instruction]


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    """Parse the result of `Compiled.as_text`, or a file that `--xla_dump_to` has written."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = None
    for line in text.splitlines():
        if header := HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif found := INSTRUCTION.match(line):
            root, name, result, opcode, arguments, attributes = found.groups("")
            results = [
                Shape(dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in SHAPE.findall(result)
            ]
            operands = NAME.findall(arguments)
            inputs = [shape for operand in operands for shape in current[operand].results]
            current[name] = Instruction(name, opcode, results, operands, inputs, attributes, bool(root))
    if entry is None:
        raise ValueError("The text is not an HLO module, since it has no ENTRY computation.")
    return Module(computations, entry)
