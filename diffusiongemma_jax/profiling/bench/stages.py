"""The stages of `bench --suite`. `python -m` runs one: STAGE FOLDER SIZE json|text.

Compiling is most of their time, so each stage compiles all its programs side by side before it times any.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.util
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from diffusiongemma_jax.checkpoints.hub.released import USUAL_EXPERTS
from diffusiongemma_jax.core.errors import brief
from diffusiongemma_jax.core.settings import LoraSettings, MeshSettings
from diffusiongemma_jax.model import Backend, Transformer
from diffusiongemma_jax.model.quantization import abstract_quantized
from diffusiongemma_jax.parallel.runtime import cache_compilations, resolve_dtype
from diffusiongemma_jax.profiling.bench import checks, subject
from diffusiongemma_jax.profiling.bench.suite import Record
from diffusiongemma_jax.profiling.bench.timings import Clock, Training, Workload, roofline

_SCHEMES = ("int8", "none", "int4")
_SHALLOW = 2  # layers: one sliding and one full. In float32, with gradients and AdamW, little more fits one card.
_MODEL_TOLERANCE = 1.5  # times the error of bfloat16 without the kernels
_SLOWEST = 16  # kernels that are listed


@dataclasses.dataclass
class Stage:
    record: Record
    size: str

    def __post_init__(self) -> None:
        self.backend = Backend.create(MeshSettings(), jax.devices()[:1])
        self.on_cpu = self.backend.platform == "cpu"
        self.size = self.size or ("eighth" if self.on_cpu else "26b")
        self.clock = Clock(3 if self.on_cpu else 5)

    def checks(self) -> None:
        device = jax.devices()[0]
        model = self._model(_SHALLOW)
        flop_rate, byte_rate = roofline(model)
        rates = {"flops_per_second": flop_rate, "bytes_per_second": byte_rate}
        self.record("machine", device=device.device_kind, jax=jax.__version__, size=self.size, **rates)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            trials = checks.kernel_trials(2816, 704) if self.backend.hopper else ()
            errors = {name: pool.submit(checks.kernel_error, *trial) for name, trial in trials}
            for name, error in errors.items():
                with self._part(f"kernel: {name}") as record:
                    self._judge(record, error.result(), checks.KERNEL_TOLERANCE)
        with self._part("model") as record:
            self._check_model(model.clone(dtype=np.dtype("bfloat16")))

    def _check_model(self, model: Transformer) -> None:
        params = subject.random_params(model, "none")
        config = model.config
        tokens = np.random.default_rng(0).integers(0, config.vocab_size, (2, 1, config.canvas_length))
        variants = checks.model_variants(model)
        program = jax.jit(checks.denoise_once, static_argnums=0)
        _compile_together([functools.partial(program.lower, one, params, *tokens) for one in variants.values()])
        results = {name: program(one, params, *tokens) for name, one in variants.items()}
        for index, part in enumerate(("logits", "gradient")):
            found, portable, exact = (result[index] for result in results.values())
            yardstick = float(checks.relative_error(portable, exact))
            record = functools.partial(self.record, f"model: {part}", without_kernels=yardstick)
            self._judge(record, float(checks.relative_error(found, exact)), _MODEL_TOLERANCE * yardstick)

    def sampling(self) -> None:
        model = self._model()
        shapes = {scheme: self._workload(model, abstract_quantized(model, scheme)) for scheme in _SCHEMES}
        seconds = _compile_together([program for work in shapes.values() for program in work.programs()])
        self.record("compiling the samplers", seconds=seconds)
        for scheme in _SCHEMES:
            with self._part(f"step: {scheme}"):
                self._time_step(self._workload(model, subject.random_params(model, scheme)), scheme)

    def _time_step(self, free: Workload, scheme: str) -> None:
        work = dataclasses.replace(free, params=subject.with_experts(free.params, USUAL_EXPERTS))
        for name, one in {"step": work, "step, free routing": free}.items():
            self.record(f"{name}: {scheme}", step_ms=one.step_ms(self.clock), experts_touched=one.experts_touched())
        self.record(f"prefill: {scheme}", prefill_ms=self.clock.milliseconds("prefill", work.prefill, work.start))
        folder = self.record.folder / f"profile_{scheme}"
        work.save_profile(str(folder))
        self.record(f"profile: {scheme}", **_profile_summary(folder, work.steps))

    def training(self) -> None:
        jobs = {
            "LoRA": (self._model(), LoraSettings(8), 2),  # as in `diffusiongemma_26b_sudoku_lora`
            f"SFT of {_SHALLOW} layers": (self._model(_SHALLOW), LoraSettings(), 2 if self.on_cpu else 8),
        }
        trainings = {name: Training(model, lora, rows) for name, (model, lora, rows) in jobs.items()}
        seconds = _compile_together([training.program for training in trainings.values()])
        self.record("compiling the training steps", seconds=seconds)
        for name, training in trainings.items():
            with self._part(name) as record:
                taken = training.step_ms(self.clock, subject.random_params(training.model, "none"))
                rate = 1e3 * training.batch.tokens.size / taken
                record(step_ms=taken, tokens_per_second=rate, batch_size=training.rows)

    def transformers(self) -> None:
        if not importlib.util.find_spec("torch"):
            self.record("transformers", skipped="PyTorch is not installed")
            return
        from diffusiongemma_jax.profiling.bench import rival

        with self._part("transformers") as record:
            record(**rival.time_random(subject.hub_config(self.size), self._prompts(self._model()), self.on_cpu))

    def _model(self, layers: int | None = None) -> Transformer:
        config = subject.config_of(self.size)
        config = dataclasses.replace(config, num_layers=layers, layer_types=()) if layers else config
        return Transformer(config, self.backend, resolve_dtype("auto", self.backend.platform))

    def _prompts(self, model: Transformer) -> list[list[int]]:
        tokens = model.config.canvas_length if self.on_cpu else 4096
        return np.random.default_rng(0).integers(0, model.config.vocab_size, (1, tokens)).tolist()

    def _workload(self, model: Transformer, params: Any) -> Workload:
        return Workload(model, params, self._prompts(model), 3 if self.on_cpu else 24)

    @staticmethod
    def _judge(record: Callable[..., None], error: float, tolerance: float) -> None:
        verdict = {} if error <= tolerance else {"error": f"it is further than {tolerance:.3g} from float32"}
        record(relative_error=error, **verdict)

    @contextlib.contextmanager
    def _part(self, name: str) -> Iterator[Callable[..., None]]:
        """A failure is recorded, and the stage goes on."""
        try:
            yield functools.partial(self.record, name)
        except Exception as error:
            self.record(name, error=f"{type(error).__name__}: {brief(error)}")


def _compile_together(programs: list[Callable[[], Any]]) -> float:
    """Lowers each program, and compiles it in a thread of its own. Returns the seconds that all took.

    JAX keeps the results for the first real call. A program that fails here fails again there, where it is reported.
    """
    began = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(len(programs)) as pool:
        for lower in programs:
            with contextlib.suppress(Exception):
                pool.submit(lower().compile)
    return time.monotonic() - began


def _profile_summary(folder: Path, steps: int) -> dict[str, Any]:
    """From a saved trace: a step's launches, the time in them, and the slowest kernels. A CPU's trace has none."""
    trace = jax.profiler.ProfileData.from_file(str(max(folder.rglob("*.xplane.pb"))))
    streams = [line for plane in trace.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    kernels = collections.defaultdict(list)
    for event in (event for stream in streams for event in stream.events):
        kernels[re.sub(r"[_.\d]+$", "", event.name)].append(event.duration_ns / 1e6)
    rows = [{"kernel": name, "launches": len(each) / steps, "ms": sum(each) / steps} for name, each in kernels.items()]
    return {
        "launches": sum(map(len, kernels.values())) / steps,
        "kernel_ms": sum(map(sum, kernels.values())) / steps,
        "slowest": sorted(rows, key=lambda row: row["ms"], reverse=True)[:_SLOWEST],
    }


if __name__ == "__main__":
    stage, folder, size, form = sys.argv[1:]
    cache_compilations()
    getattr(Stage(Record(Path(folder), form == "json"), size), stage)()
