"""Compiles a step of the released model, cut to a few layers, for a GPU that is not attached, and prints its cost.

python -m tests.released_width HARDWARE sample|train LAYERS [CONFIG_KEY=VALUE ...]

A process of its own, since XLA's GPU compiler needs other flags than the tests have.
"""

import dataclasses
import json
import sys

from diffusiongemma_jax.configs import diffusiongemma_26b_sudoku_lora
from diffusiongemma_jax.core.schema import parse
from diffusiongemma_jax.core.settings import MeshSettings, Settings
from diffusiongemma_jax.model import Backend
from diffusiongemma_jax.profiling import jobs, plan
from diffusiongemma_jax.profiling.hardware import Hardware


def main(hardware, kind, layers, *changes):
    config, hardware = diffusiongemma_26b_sudoku_lora.get_config(), Hardware.parse(hardware)
    config.update_from_flattened_dict({key: json.loads(value) for key, value in (one.split("=") for one in changes)})
    settings = parse(Settings, config.to_dict(), "")
    subject = jobs.Subject.of(settings)
    subject = subject._replace(config=dataclasses.replace(subject.config, num_layers=int(layers), layer_types=()))
    backend = Backend.create(settings.mesh if hardware.count > 1 else MeshSettings(), hardware.devices())
    if kind == "train":
        job = jobs.train_job(subject, backend, settings)
    else:
        lora = settings.lora if settings.lora.rank else None
        job = jobs.sample_job(subject, backend, 1, 4096, "auto", settings.lora.quantize, lora)
        del job.programs["prefill"]
    planned = plan.make_plan(job, hardware.kind.device_bytes)
    ((name, program),) = planned.programs.items()
    summary, kernels = planned.summary(), program.text.count('custom_call_target="mosaic_gpu')
    print(json.dumps(summary | summary["programs"][name] | {"kernels": kernels}))


if __name__ == "__main__":
    main(*sys.argv[1:])
