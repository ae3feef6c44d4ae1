"""The bytes that one kernel of a compiled program reads from a GPU's memory and writes to it.

An array counts once however often the kernel reads it, and no cache is taken to hold it from an earlier kernel.
"""

from collections import Counter
from typing import NamedTuple

from diffusiongemma_jax.profiling.hlo import Computation, Instruction, Module

_LIBRARIES = ("__cublas", "__cudnn", "__cub$")
_PALLAS = ("mosaic_gpu", "__gpu$xla.gpu.triton", "triton_kernel_call")
_UPDATES = {"dynamic-update-slice", "scatter"}
_RESHAPES = {"bitcast", "bitcast-convert", "reshape"}
# One element of any other operation's result needs at most one element of each operand.
_READS_ALL = {
    *("dot", "ragged-dot", "scaled-dot", "convolution", "reduce", "reduce-window", "select-and-scatter", "sort"),
    *("custom-call", "fusion", "call", "tuple", "get-tuple-element", "reduce-scatter", *_UPDATES),
}


class Routing(NamedTuple):
    """How much of the experts' weights a step reads."""

    experts: int  # of a layer, on one device
    touched: float  # the fraction of them that some token chose


def target_of(instruction: Instruction) -> str:
    """What a custom call runs. It is empty for any other instruction."""
    return instruction.find(r'custom_call_target="([^"]*)"') if instruction.opcode == "custom-call" else ""


def bytes_moved(kernel: Instruction, caller: Computation, module: Module, routing: Routing | None = None) -> int:
    """Bytes read and written by one run of `kernel`, an instruction of `caller`.

    `routing` applies to a Pallas kernel, which can skip an expert. XLA's own kernels and cuBLAS read all that they get.
    """
    operands = [caller.instructions[name] for name in dict.fromkeys(kernel.operands)]
    if routing and target_of(kernel).startswith(_PALLAS):
        return kernel.bytes + sum(_routed_bytes(operand, routing) for operand in operands)
    if kernel.opcode == "fusion":
        body = module.computations[kernel.called("calls")[0]]
    else:
        parameters = {operand.name: operand._replace(opcode="parameter", operands=()) for operand in operands}
        body = Computation(parameters | {kernel.name: kernel}, kernel)
    outputs = _outputs(body.root, body)
    in_place = {output.name for output in outputs if _is_in_place(output, body)}
    written = sum(_written(output, body, output.name in in_place) for output in outputs)
    return written + _read(body, in_place, module)


def _routed_bytes(operand: Instruction, routing: Routing) -> int:
    """Weights, adapters and scales have the experts first. A vector of that length is the groups' sizes."""
    dimensions = operand.shapes[0].dimensions if operand.shapes else ()
    is_by_expert = len(dimensions) > 1 and dimensions[0] == routing.experts
    return round(operand.bytes * routing.touched) if is_by_expert else operand.bytes


def _behind_bitcasts(instruction: Instruction, body: Computation) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = body.instructions[instruction.operands[0]]
    return instruction


def _outputs(root: Instruction, body: Computation) -> list[Instruction]:
    if root.opcode != "tuple":
        return [_behind_bitcasts(root, body)]
    return [output for name in root.operands for output in _outputs(body.instructions[name], body)]


def _targets_and_updates(update: Instruction) -> list[tuple[str, str]]:
    if update.opcode == "dynamic-update-slice":
        return [(update.operands[0], update.operands[1])]
    count = len(update.operands) // 2  # A scatter takes its targets, the indices, and an update for each target.
    return list(zip(update.operands[:count], update.operands[-count:], strict=True))


def _is_in_place(output: Instruction, body: Computation) -> bool:
    """XLA updates an input in its own buffer. Where the old value is still needed, it adds a `copy` beforehand."""
    return output.opcode in _UPDATES and all(
        _behind_bitcasts(body.instructions[target], body).opcode == "parameter"
        for target, _ in _targets_and_updates(output)
    )


def _written(output: Instruction, body: Computation, in_place: bool) -> int:
    if in_place:
        return sum(body.instructions[update].bytes for _, update in _targets_and_updates(output))
    if output.opcode == "get-tuple-element":
        source = body.instructions[output.operands[0]]
        if _has_workspace(source) and int(output.find(r"index=(\d+)")) == len(source.shapes) - 1:
            return 0
    return output.bytes - (output.shapes[-1].bytes if _has_workspace(output) else 0)


def _has_workspace(call: Instruction) -> bool:
    """A library's last result is scratch space of a fixed size, which it seldom touches."""
    if len(call.shapes) < 2 or not target_of(call).startswith(_LIBRARIES):
        return False
    return call.shapes[-1].bits == 8 and len(call.shapes[-1].dimensions) == 1


def _read(body: Computation, in_place: set[str], module: Module) -> int:
    """Follows the number of elements that are needed from the result back to the parameters."""
    needed = Counter({body.root.name: body.root.size})
    total = 0
    for instruction in reversed(body.instructions.values()):
        elements = min(needed[instruction.name], instruction.size)
        if not elements:
            continue
        if instruction.opcode == "parameter":
            total += instruction.bytes * elements // instruction.size
        sizes = {name: body.instructions[name].size for name in instruction.operands}
        if instruction.name in in_place:
            for target, update in _targets_and_updates(instruction):
                sizes[target] = sizes[update] if _accumulates(instruction, module) else 0
        elif instruction.opcode in _RESHAPES:
            sizes = {name: size * elements // instruction.size for name, size in sizes.items()}
        elif instruction.opcode == "gather":
            sizes[instruction.operands[0]] = elements
        elif instruction.opcode not in _READS_ALL:
            sizes = {name: min(size, elements) for name, size in sizes.items()}
        needed.update(sizes)
    return total


def _accumulates(update: Instruction, module: Module) -> bool:
    """Whether it is a scatter that combines each update with the old value, and so reads that."""
    return any(module.computations[name].root.opcode != "parameter" for name in update.called("to_apply"))
