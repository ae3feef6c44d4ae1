"""Parses XLA's text for a program into computations and their instructions."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) .*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>[\w.-]+) = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>[^)]*)\)"
)
ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    """An array's dimensions, and the width of its type."""

    dimensions: tuple[int, ...]
    bits: int

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def bytes(self) -> int:
        return -(-self.size * self.bits // 8)


class Instruction(NamedTuple):
    name: str
    opcode: str
    shapes: tuple[Shape, ...]  # of its result; a tuple is flattened
    operands: tuple[str, ...]
    attributes: str  # the rest of its line

    @property
    def size(self) -> int:
        return sum(shape.size for shape in self.shapes)

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    def find(self, pattern: str) -> str:
        """The first group of `pattern` in the attributes, or an empty string."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def called(self, *keys: str) -> list[str]:
        """The names of the computations in the attributes `keys`, such as `body`."""
        return [name for key in keys for name in _NAME.findall(self.find(rf"\b{key}=(\{{[^}}]*|%[\w.-]+)"))]


class Computation(NamedTuple):
    instructions: dict[str, Instruction]  # each after its operands
    root: Instruction


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def shapes_in(text: str) -> tuple[Shape, ...]:
    """The shape of each array whose type, such as `bf16[8,256]`, is in `text`."""
    return tuple(
        Shape(tuple(int(size) for size in dimensions.split(",") if size), int(bits or 8))
        for bits, dimensions in ARRAY.findall(text)
    )


def parse(text: str) -> Module:
    """Reads what `compiled.as_text()` gives."""
    computations = {}
    instructions: dict[str, Instruction] = {}
    name = entry = ""
    for line in text.split("\n"):
        if header := _COMPUTATION.match(line):
            name = header["name"]
            instructions = {}
            if header["entry"]:
                entry = name
        elif match := _INSTRUCTION.match(line):
            operands = tuple(_NAME.findall(match["operands"]))
            instruction = Instruction(
                match["name"], match["opcode"], shapes_in(match["type"]), operands, line[match.end() :]
            )
            instructions[instruction.name] = instruction
            if match["root"]:
                computations[name] = Computation(instructions, instruction)
    if entry not in computations:
        raise ValueError("The text has no ENTRY computation. Pass the optimised HLO, from `compiled.as_text()`.")
    return Module(computations, entry)
