"""The sampler and the training step, lowered to StableHLO for a TPU. Nothing here compiles for one, or runs on one."""

import dataclasses

import jax
import pytest

import diffusiongemma_jax as dg
from diffusiongemma_jax.core.config import apply_changes, to_settings
from diffusiongemma_jax.core.sampler_settings import SamplerSettings
from diffusiongemma_jax.profiling.jobs import SAMPLER_LOOP, UPDATE, Subject, sample_job, train_job
from tests.support import MOE, backend

# Two layers, since prefill has no use for the last one's experts.
SUBJECT = Subject(dataclasses.replace(MOE, num_layers=2, layer_types=("sliding",) * 2), SamplerSettings(), False)
LORA = {"lora.rank": 2, "lora.targets": ("attention", "mlp", "experts")}


def settings(changes):
    config = dg.load_config("sft")
    apply_changes(config, list(({"train.batch_size": 2, "data.max_canvases": 2} | changes).items()))
    return to_settings(config)


def tpu():
    """The kernels take their TPU paths, and a CPU device holds the mesh."""
    return dataclasses.replace(backend(), platform="tpu", hopper=False)


def ragged_products(program):
    """Exports it for a TPU, which refuses any operation without a rule for one, and counts the experts' products."""
    exported = jax.export.export(program.function, platforms=["tpu"])(*program.arguments, **program.keywords)
    text = exported.mlir_module()
    assert exported.platforms == ("tpu",) and "bf16" in text
    return text.count("ragged_dot")


@pytest.mark.parametrize("changes", [{}, LORA], ids=["plain", "lora"])
def test_the_sampler_lowers(changes):
    lora = settings(changes).lora if changes else None
    job = sample_job(SUBJECT, tpu(), rows=1, prompt_tokens=16, dtype="auto", lora=lora)
    for name in ("prefill", SAMPLER_LOOP):
        assert ragged_products(job.programs[name])


@pytest.mark.parametrize("changes", [{}, LORA], ids=["plain", "lora"])
def test_the_training_step_lowers(changes):
    assert ragged_products(train_job(SUBJECT, tpu(), settings(changes | {"train.dtype": "bfloat16"})).programs[UPDATE])
