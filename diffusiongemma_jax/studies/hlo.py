"""Reads what a compiled program makes, and sends between devices, from XLA's text for it."""

import math
import re

from diffusiongemma_jax.studies.hlo_graph import ARRAY, shapes_in

_COLLECTIVE = re.compile(
    r"= (?P<result>[^=\n]*?(?:/\*index=\d+\*/[^=\n]*?)*) "
    r"(?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_NAME = re.compile(r"%[\w.-]+")


def array_bytes(text: str) -> list[int]:
    """Of each array whose type, such as `bf16[8,256]`, is in `text`."""
    return [shape.bytes for shape in shapes_in(text)]


def collectives(text: str) -> dict[str, dict[str, int]]:
    """For each kind, how often it is written, and the largest array in its results. One in a loop counts once."""
    found: dict[str, dict[str, int]] = {}
    for match in _COLLECTIVE.finditer(text):
        entry = found.setdefault(match["kind"], {"count": 0, "largest_bytes": 0})
        entry["count"] += 1
        entry["largest_bytes"] = max(entry["largest_bytes"], *array_bytes(match["result"]))
    return found


def largest_array(text: str, scope: str, floats: bool = False) -> list[int]:
    """The shape of the largest array that an operation in the module or named scope `scope` reads or writes.

    Operands count because the operations that XLA adds, as when it makes a ragged product dense, have no scope.
    The shape is empty if the program has no such scope. With `floats`, arrays of integers do not count.
    """
    inside = re.compile(rf'op_name="[^"]*[/(]{re.escape(scope)}[/)]')
    results, touched = {}, set()
    for line in text.splitlines():
        operation = line.partition(", metadata=")[0].partition(", control-predecessors=")[0]
        if " = " in operation and (names := _NAME.findall(operation)):
            results[names[0]] = operation
            # Taking one array from a loop's state touches none of the others.
            if inside.search(line) and " get-tuple-element(" not in operation:
                touched.update(names)
    arrays = (array for name in touched for array in ARRAY.finditer(results.get(name, "")))
    shapes = {array[2] for array in arrays if not floats or array[0].startswith(("f", "bf"))}
    sizes = ([int(size) for size in shape.split(",") if size] for shape in sorted(shapes))
    return max(sizes, key=math.prod, default=[])
