"""Parses XLA's text for a program into computations and their instructions, and finds arrays in it."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) .*\{$")
_INSTRUCTION = re.compile(
    r"\s+(ROOT )?%(?P<name>[\w.-]+) = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>[^)]*)\)"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")  # such as `bf16[8,256]`
_NAME = re.compile(r"%([\w.-]+)")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Shape(NamedTuple):
    """An array's dimensions, and its type."""

    dimensions: tuple[int, ...]
    bits: int
    dtype: str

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

    @property
    def scope(self) -> str:
        return self.find(r'op_name="([^"]*)"')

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


def parse(text: str) -> Module:
    """Reads what `compiled.as_text()` gives."""
    computations = {}
    instructions: dict[str, Instruction] = {}
    name = entry = ""
    for line in text.split("\n"):
        header = _COMPUTATION.match(line)
        if header:
            name = header["name"]
            instructions = {}
            if header["entry"]:
                entry = name
        elif instruction := _instruction(line):
            instructions[instruction.name] = instruction
            if line.lstrip().startswith("ROOT "):
                computations[name] = Computation(instructions, instruction)
    if entry not in computations:
        raise ValueError("The text has no ENTRY computation. Pass the optimised HLO, from `compiled.as_text()`.")
    return Module(computations, entry)


def instructions_in(text: str) -> list[Instruction]:
    """Those of every computation, each once however often it runs."""
    return list(filter(None, map(_instruction, text.split("\n"))))


def _instruction(line: str) -> Instruction | None:
    match = _INSTRUCTION.match(line)
    if not match:
        return None
    shapes = tuple(
        Shape(tuple(int(size) for size in dimensions.split(",") if size), int(bits or 8), dtype)
        for dtype, bits, dimensions in _ARRAY.findall(match["type"])
    )
    operands = tuple(_NAME.findall(match["operands"]))
    return Instruction(match["name"], match["opcode"], shapes, operands, line[match.end() :])


def collectives(text: str) -> dict[str, dict[str, int]]:
    """For each kind, how often it is written, and the largest array in its results. One in a loop counts once."""
    found: dict[str, dict[str, int]] = {}
    for instruction in instructions_in(text):
        kind = instruction.opcode.removesuffix("-start")
        if kind in _COLLECTIVES:
            entry = found.setdefault(kind, {"count": 0, "largest_bytes": 0})
            entry["count"] += 1
            entry["largest_bytes"] = max(entry["largest_bytes"], *(shape.bytes for shape in instruction.shapes))
    return found


def largest_array(text: str, scope: str, floats: bool = False) -> list[int]:
    """The shape of the largest array that an operation in the module or named scope `scope` reads or writes.

    Operands count because the operations that XLA adds, as when it makes a ragged product dense, have no scope.
    The shape is empty if the program has no such scope. With `floats`, arrays of integers do not count.
    """
    instructions = instructions_in(text)
    pattern = re.compile(rf"[/(]{re.escape(scope)}[/)]")
    # Taking one array from a loop's state touches none of the others.
    inside = [one for one in instructions if pattern.search(one.scope) and one.opcode != "get-tuple-element"]
    touched = {name for one in inside for name in (one.name, *one.operands)}
    shapes = (shape for one in instructions if one.name in touched for shape in one.shapes)
    counted = (shape.dimensions for shape in shapes if not floats or shape.dtype.startswith(("f", "bf")))
    return list(max(sorted(counted, key=str), key=math.prod, default=()))
