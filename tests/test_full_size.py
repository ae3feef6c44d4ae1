"""The released model's programs, compiled by XLA's own back end for GPUs that are not attached."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from diffusiongemma_jax.studies import hlo

pytestmark = [pytest.mark.compiler, pytest.mark.slow]
ONE_LAYERS_MATRICES = 128 * 2816 * 704
RAGGED_DOT = """
import jax
from diffusiongemma_jax.studies.hardware import Hardware

place = jax.NamedSharding(jax.sharding.Mesh(Hardware("h100", 1).devices(), ["one"]), jax.P())
shapes = [((2048, 2816), "bfloat16"), ((128, 2816, 704), "bfloat16"), ((128,), "int32")]
lowered = jax.jit(jax.named_scope("experts")(jax.lax.ragged_dot)).lower(
    *(jax.ShapeDtypeStruct(*shape, sharding=place) for shape in shapes)
)
print(lowered.compile().as_text())
"""


def python(*arguments):
    if not (os.environ.get("CI") or importlib.util.find_spec("jax_cuda13_plugin")):
        pytest.skip("needs the `cuda` or the `plan` extra")
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    return subprocess.check_output([sys.executable, *arguments], env=environment, cwd=Path(__file__).parents[1])


def shallow(hardware, job, layers, *changes):
    """The cost of a step of `diffusiongemma_26b_sudoku_lora`, with fewer layers."""
    return json.loads(python("-m", "tests.released_width", hardware, job, str(layers), *changes))


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hlo")
    flags = ["--config=diffusiongemma_26b_sudoku_lora", "--hardware=h100:1", "--job=sample", f"--hlo={folder}"]
    plan = json.loads(python("-m", "diffusiongemma_jax", "plan", *flags, "--json"))
    return plan, (folder / "prefill.hlo").read_text(), (folder / "sampler_loop.hlo").read_text()


def test_it_fits_with_small_temporaries(sampler):
    plan, _, _ = sampler
    assert plan["fits"] and 50e9 < plan["bytes_per_device"] < 54e9 and 0 < plan["temp_bytes"] < 3e9


def test_one_loop_holds_the_model_and_the_stop_test(sampler):
    _, _, loop = sampler
    assert len(re.findall(r' while\(.*op_name="jit\(run\)/while"', loop)) == 1
    for scope in ("layer_29", "stop_rule"):
        places = re.findall(rf'op_name="(jit\(run\)[^"]*){scope}', loop)
        assert places and all(place.startswith("jit(run)/while/body/") for place in places)
    assert not re.search(r" (infeed|outfeed|send|recv)\(|custom_call_target=\S*callback", loop)


def test_experts_cost_what_is_routed_to_them(sampler):
    """The dense form copies every row for every expert, which is more than the experts' own weights."""
    assert math.prod(hlo.largest_array(python("-c", RAGGED_DOT).decode(), "experts")) > ONE_LAYERS_MATRICES
    for program in sampler[1:]:
        assert math.prod(hlo.largest_array(program, "experts")) == ONE_LAYERS_MATRICES


def test_the_hopper_kernels_run_every_layer(sampler):
    """Three products for the experts, and attention over the canvas and over the cache."""
    assert sampler[2].count('custom_call_target="mosaic_gpu') == 30 * 5
