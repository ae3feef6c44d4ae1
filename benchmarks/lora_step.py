"""Times a LoRA step of `convert`'s loss beside PyTorch's, and the time from launch to our first step.

`lora_step.py FILE` needs the `oracle` extra. Both sides take the same examples, canvases and starting weights, in
float32, and their losses and gradient norms are compared. The KL term is left out on both sides.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import huggingface_hub.constants

from diffusiongemma_jax.cli.allocator import reuse_freed_memory

reuse_freed_memory()  # as the command line does, and before JAX starts; it serves PyTorch too

import jax  # noqa: E402
import torch_lora  # noqa: E402

from diffusiongemma_jax.configs import convert  # noqa: E402
from diffusiongemma_jax.core.config import to_settings  # noqa: E402
from diffusiongemma_jax.objectives import TrainStep  # noqa: E402
from diffusiongemma_jax.parallel.runtime import cache_compilations  # noqa: E402
from diffusiongemma_jax.training import stepper  # noqa: E402
from diffusiongemma_jax.training.experiment import build_experiment  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = 4  # The first warms up.


def seconds_to_first_step(path: str) -> float:
    """Of the command line with `convert`'s defaults, with nothing compiled or tokenised."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--config=convert", f"--workdir={folder}/run", f"--config.init={MODEL}", f"--config.data.path={path}"]
        command = [sys.executable, "-m", "diffusiongemma_jax", "train", *flags]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/xla", "XDG_CACHE_HOME": folder}
        environment["HF_HOME"] = huggingface_hub.constants.HF_HOME  # The download is not timed.
        began = time.perf_counter()
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            for line in process.stderr:
                if line.startswith("step 1/"):
                    process.kill()
                    return time.perf_counter() - began
    raise RuntimeError(f"{' '.join(command)} ended before its first step.")


def main(path: str, programs: list[str]) -> None:
    """`programs` are ours to time: `scanned`, `unrolled` or both. The second takes minutes to compile."""
    print(json.dumps({"seconds_to_first_step": seconds_to_first_step(path)}), flush=True)
    cache_compilations()
    config = convert.get_config()
    config.update(init=MODEL)
    config.data.path = path
    config.train.dtype = "float32"
    config.convert.kl_weight = 0.0
    experiment = build_experiment(to_settings(config))
    objective = experiment.objective
    weights, frozen = experiment.starting_weights()
    last = experiment.rate.steps  # whose canvases have their full length
    batches = []
    for items in itertools.islice(objective.data.stream(0), BATCHES):
        (batch,) = objective.batches(items, TrainStep(last, last, 0, 1, lambda: frozen))
        batches.append((batch, objective.totals(batch)))

    def ours(number: int) -> Callable[[Any, Any], dict[str, float]]:
        state = experiment.trainer.init(jax.device_put(weights, may_alias=False))
        steps = stepper.Stepper(experiment.trainer, experiment.rate, state, frozen, None)
        return lambda batch, totals: jax.device_get(steps.update(batch, totals, 0, number))

    numbers = {"scanned": 1, "unrolled": stepper.FIRST_UPDATES + 1}
    sides = {program: ours(numbers[program]) for program in programs}
    start = jax.device_get(weights)
    sides["PyTorch, an example to a row"] = torch_lora.Trainer(MODEL, start, experiment.rate, torch_lora.padded).step
    sides["PyTorch, our packed rows"] = torch_lora.Trainer(MODEL, start, experiment.rate, torch_lora.packed).step

    seconds: dict[str, list[float]] = {name: [] for name in sides}
    first: dict[str, dict[str, float]] = {}
    for batch, totals in batches:  # The sides take turns, so that they meet the same machine.
        for name, step in sides.items():
            began = time.perf_counter()
            metrics = step(batch, totals)
            seconds[name].append(time.perf_counter() - began)
            first.setdefault(name, {key: float(metrics[key]) for key in ("loss", "grad_norm")})
    for name in sides:
        print(json.dumps({"step": name, "seconds": statistics.mean(seconds[name][1:]), **first[name]}))
    for key, expected in first[programs[0]].items():
        if any(abs(side[key] / expected - 1) > 1e-3 for side in first.values()):
            raise RuntimeError(f"The sides differ in {key}, so their times cannot be compared.")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or ["scanned", "unrolled"])
