"""Compiles a job for hardware that is not attached, and says whether it fits and what a step costs."""

import dataclasses
import functools
import logging
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from diffusiongemma_jax.core.errors import UsageError
from diffusiongemma_jax.core.memory import USABLE
from diffusiongemma_jax.core.settings import MeshSettings
from diffusiongemma_jax.model.weights import bytes_per_device
from diffusiongemma_jax.objectives.workload import flops
from diffusiongemma_jax.parallel.mesh import Backend, Dimension, dividing_meshes
from diffusiongemma_jax.profiling import hlo
from diffusiongemma_jax.profiling.cost import Cost, count_unknown_loops, program_cost, turn_cost
from diffusiongemma_jax.profiling.jobs import SAMPLER_LOOP, UPDATE, Job, Program
from diffusiongemma_jax.profiling.traffic import Routing

_ROOMY = 2 / 3  # of the usable memory. Resident arrays below this usually leave enough for a step.
# The kernels never run, and their machine code has no bearing on memory or on collectives.
_HASTY_CODE: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
# A real GPU's autotuner gives each product to Triton or to cuBLAS. cuBLAS fuses less, and needs nothing compiled.
_HASTY_CODE |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
# Near a card's limit XLA looks for more to compute again, which at 26B does not end in useful time.
_HASTY_CODE |= {"xla_disable_hlo_passes": "rematerialization"}
_TPU_REFUSAL = re.compile(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMGT] hbm")

log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    """Bytes are a device's, beyond the resident arrays."""

    passing_bytes: int  # other inputs, and outputs that reuse no input
    temp_bytes: int
    text: str  # the optimised HLO; empty if the compiler itself ran out of device memory


@dataclasses.dataclass(frozen=True)
class Plan:
    job: Job
    device_bytes: int
    programs: dict[str, Compiled]
    bandwidth: int | None = None  # of a device's memory, in bytes a second

    @property
    def parts(self) -> dict[str, int]:
        """At the peak, which is in the largest program."""
        peak = max(
            [Compiled(0, 0, ""), *self.programs.values()],
            key=lambda program: program.passing_bytes + program.temp_bytes,
        )
        return resident_bytes(self.job) | {"inputs and outputs": peak.passing_bytes, "temporaries": peak.temp_bytes}

    @property
    def fits(self) -> bool:
        return sum(self.parts.values()) <= USABLE * self.device_bytes

    @functools.cached_property
    def step(self) -> Cost | None:
        """One device's cost for a step. None if nothing was compiled, or for a TPU, which runs a program otherwise."""
        program = self.programs.get(SAMPLER_LOOP) or self.programs.get(UPDATE)
        if program is None or self.job.model.backend.platform == "tpu":
            return None
        return step_cost(self.job, program.text)

    def summary(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        mesh: Any = self.job.model.backend.mesh
        return {
            "fits": self.fits,
            "bytes_per_device": sum(self.parts.values()),
            "temp_bytes": max((program.temp_bytes for program in self.programs.values()), default=0),
            "device_bytes": self.device_bytes,
            "job": self.job.description,
            "mesh": dict(mesh.shape),
            "parts": self.parts,
            "flops_per_step": flops(self.job.model.config, self.job.passes) if self.job.passes else None,
            **self._step_summary(),
            "programs": {name: _program_summary(program) for name, program in self.programs.items()},
        }

    def _step_summary(self) -> dict[str, Any]:
        step = self.step
        return {
            "host_syncs": step.host_syncs if step else None,
            "launches": step.launches if step else None,
            "bytes_moved": step.bytes_moved if step else None,
            "floor_ms": 1e3 * step.bytes_moved / self.bandwidth if step and self.bandwidth else None,
            "unknown_loops_in_step": step.unknown_loops if step else None,
            "bandwidth": self.bandwidth,
            "experts_touched": self.job.experts_touched,
        }


def _program_summary(program: Compiled) -> dict[str, Any]:
    return {
        "temp_bytes": program.temp_bytes,
        "collectives": hlo.collectives(program.text),
        "unknown_loops": count_unknown_loops(program.text) if program.text else None,
    }


def step_cost(job: Job, text: str) -> Cost:
    """The cost of a turn of the sampler's loop, or of an update, with each of its operations.

    `text` is the optimised HLO of the job's `SAMPLER_LOOP` or `UPDATE`.
    """
    experts = job.model.config.num_experts
    on_a_device = experts // job.model.backend.shards("experts")
    routing = Routing(on_a_device, job.experts_touched / experts) if experts else None
    return turn_cost(text, routing) if SAMPLER_LOOP in job.programs else program_cost(text, routing)


def resident_bytes(job: Job) -> dict[str, int]:
    return {part: size for part, arrays in job.resident.items() if (size := bytes_per_device(arrays))}


def make_plan(job: Job, device_bytes: int, bandwidth: int | None = None) -> Plan:
    """If the resident arrays alone are too large, nothing is compiled: that takes minutes, and cannot help."""
    if sum(resident_bytes(job).values()) > USABLE * device_bytes:
        return Plan(job, device_bytes, {}, bandwidth)
    programs = {}
    for name, program in job.programs.items():
        log.info(f"Compiling the {name}…")
        began = time.monotonic()
        programs[name] = _compile(program, job)
        log.info(f"It took {time.monotonic() - began:.0f} s.")
    return Plan(job, device_bytes, programs, bandwidth)


def _compile(program: Program, job: Job) -> Compiled:
    resident = {id(leaf) for leaf in jax.tree.leaves(job.resident)}
    counted = bytes_per_device([leaf for leaf in jax.tree.leaves(program.arguments) if id(leaf) in resident])
    options = _HASTY_CODE if job.model.backend.platform == "gpu" else None
    try:
        compiled = program.function.lower(*program.arguments, **program.keywords).compile(options)
    except RuntimeError as error:
        if not (used := _TPU_REFUSAL.search(str(error))):
            raise
        return Compiled(0, round(float(used[1]) * 1024 ** " KMGT".index(used[2])) - counted, "")
    memory = compiled.memory_analysis()
    # XLA drops an argument that a program never reads, so `counted` can be the larger.
    passing = max(0, memory.argument_size_in_bytes - counted) + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(passing, memory.temp_size_in_bytes, compiled.as_text())


def choose_mesh(
    build: Callable[[Backend], Job],
    devices: Sequence[Any],
    device_bytes: int,
    dimensions: Sequence[Dimension],
    last_resorts: Sequence[str],
) -> Backend:
    """Shards the weights no more than leaves room for a step, and along `last_resorts`, worst first, if it must."""
    meshes = sorted(dividing_meshes(len(devices), dimensions), key=lambda mesh: [mesh[axis] for axis in last_resorts])
    if not meshes:
        raise UsageError(f"No mesh of {len(devices)} devices divides the model and the batch. Change the batch size.")
    sizes = {}
    for mesh in meshes:
        backend = Backend.create(MeshSettings(**mesh), devices)
        sizes[backend] = sum(resident_bytes(build(backend)).values())
        if sizes[backend] <= _ROOMY * USABLE * device_bytes:
            return backend
    return next(backend for backend, size in sizes.items() if size <= 1.02 * min(sizes.values()))
