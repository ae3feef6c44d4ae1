"""What a compiled GPU program costs, read from its optimised HLO: waits on the host, launches and bytes moved.

These are counts, and no timing. A loop of unknown length counts as one turn, and a conditional as its costlier branch.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from diffusiongemma_jax.profiling.hlo import Computation, Instruction, Module, instructions_in, parse
from diffusiongemma_jax.profiling.traffic import Routing, bytes_moved, target_of

_NO_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element"),
    *("after-all", "add-dependency", "opt-barrier"),
}
_NO_KERNEL_TARGETS = {"AllocateBuffer", "CreateBuffer", "Pin", "Unpin", "NopReturnToken"}
# The host reads a loop's test or a branch's index from the device before it can launch anything more.
_WAITS = {"while", "conditional", "callback", "infeed", "outfeed"}
_BRANCHES = ("true_computation", "false_computation", "branch_computations")
_EXPERTS_SCOPE = re.compile(r"(^|[/(])experts([/)]|$)")


class Operation(NamedTuple):
    """A kernel, or a wait on the host."""

    name: str  # the instruction's, which a profile shows too
    scope: str  # JAX's name stack, such as `jit(run)/while/body/Transformer/layer_0/mlp/dot_general`
    bytes: int  # read and written by one run
    count: int  # type: ignore[assignment]  # its runs
    kind: str  # the opcode, or a custom call's target


class Cost(NamedTuple):
    """One device's work."""

    operations: list[Operation]  # in the order in which they run
    unknown_loops: int = 0  # Each counts as one turn, so with any of them the totals are too low.

    @property
    def host_syncs(self) -> int:
        return sum(operation.count for operation in self.operations if operation.kind in _WAITS)

    @property
    def launches(self) -> int:
        return sum(operation.count for operation in self.operations if operation.kind not in _WAITS)

    @property
    def bytes_moved(self) -> int:
        return sum(operation.bytes * operation.count for operation in self.operations)


def program_cost(text: str, routing: Routing | None = None) -> Cost:
    """The cost of one call of the program whose optimised HLO is `text`.

    With `routing`, a Pallas kernel in the scope `experts` reads only the weights of the experts that are touched.
    """
    module = parse(text)
    return _Reader(module, routing).computation(module.entry)


def turn_cost(text: str, routing: Routing | None = None) -> Cost:
    """The cost of one turn of the program's outermost loop of unknown length, with that loop's own test and wait."""
    module = parse(text)
    reader = _Reader(module, routing)
    turns = [reader.turn(loop) for loop in _outermost_unknown_loops(module, module.entry)]
    if not turns:
        raise ValueError("The program has no loop of unknown length.")
    return _costliest(turns)


def count_unknown_loops(text: str) -> int:
    """The loops in the program, in any branch, whose length the compiler does not know."""
    return sum(map(_is_unknown_loop, instructions_in(text)))


class _Reader(NamedTuple):
    module: Module
    routing: Routing | None

    def computation(self, name: str) -> Cost:
        computation = self.module.computations[name]
        return _total([self.instruction(one, computation) for one in computation.instructions.values()])

    def instruction(self, instruction: Instruction, caller: Computation) -> Cost:
        opcode = instruction.opcode
        if opcode in _NO_KERNEL or target_of(instruction) in _NO_KERNEL_TARGETS:
            return Cost([])
        if opcode.endswith(("-done", "-update")):
            return Cost([])
        if opcode.endswith("-start"):
            return self.instruction(_synchronous(instruction, caller), caller)
        if opcode in ("call", "async"):
            return self.computation(instruction.called("to_apply", "calls")[0])
        if opcode == "conditional":
            branches = [self.computation(name) for name in instruction.called(*_BRANCHES)]
            return _total([self.wait(instruction), _costliest(branches)])
        if opcode == "while":
            return self.loop(instruction)
        return self.kernel(instruction, caller)

    def loop(self, loop: Instruction) -> Cost:
        turns = _trip_count(loop)
        if turns is None:
            turn = self.turn(loop)
            return turn._replace(unknown_loops=turn.unknown_loops + 1)
        body = self.computation(loop.called("body")[0])  # The host counts the turns, and never runs the test.
        return body._replace(operations=[one._replace(count=one.count * turns) for one in body.operations])

    def turn(self, loop: Instruction) -> Cost:
        test, body = loop.called("condition", "body")
        return _total([self.computation(test), self.wait(loop), self.computation(body)])

    def wait(self, instruction: Instruction) -> Cost:
        return Cost([Operation(instruction.name, self.scope(instruction), 0, 1, instruction.opcode)])

    def kernel(self, kernel: Instruction, caller: Computation) -> Cost:
        scope = self.scope(kernel)
        routing = self.routing if _EXPERTS_SCOPE.search(scope) else None
        target = target_of(kernel)
        kind = "callback" if "callback" in target else target or kernel.opcode
        return Cost([Operation(kernel.name, scope, bytes_moved(kernel, caller, self.module, routing), 1, kind)])

    def scope(self, instruction: Instruction) -> str:
        """A fusion that XLA left without a scope takes that of its last instruction that has one."""
        candidates = [instruction]
        for name in instruction.called("calls"):
            candidates += reversed(self.module.computations[name].instructions.values())
        return next(filter(None, (one.scope for one in candidates)), "")


def _synchronous(start: Instruction, caller: Computation) -> Instruction:
    """An asynchronous pair as one instruction: the start has its operands, and the end its result."""
    ends = (one for one in caller.instructions.values() if one.opcode.endswith("-done") and start.name in one.operands)
    return start._replace(opcode=start.opcode.removesuffix("-start"), shapes=next(ends, start).shapes)


def _trip_count(loop: Instruction) -> int | None:
    if "known_trip_count" not in loop.attributes:
        return None
    return int(loop.find(r'"known_trip_count":\{"n":"(\d+)"') or 0)  # Protobuf leaves out a zero.


def _is_unknown_loop(instruction: Instruction) -> bool:
    return instruction.opcode == "while" and _trip_count(instruction) is None


def _outermost_unknown_loops(module: Module, name: str) -> Iterator[Instruction]:
    for instruction in module.computations[name].instructions.values():
        if _is_unknown_loop(instruction):
            yield instruction
        elif instruction.opcode in ("call", "conditional", "while"):
            for called in instruction.called("to_apply", "body", *_BRANCHES):
                yield from _outermost_unknown_loops(module, called)


def _total(costs: list[Cost]) -> Cost:
    operations = [operation for cost in costs for operation in cost.operations]
    return Cost(operations, sum(cost.unknown_loops for cost in costs))


def _costliest(costs: list[Cost]) -> Cost:
    return max(costs, key=lambda cost: (cost.bytes_moved, cost.launches))
